// Turns the sums that one call of `advance_streams.cu` leaves into the mixes that the next one needs.
#pragma once
#include "mhc/sinkhorn.cuh"

constexpr int THREADS = 128, WARPS = THREADS / 32;
constexpr int MIX = N * (N + 2);
constexpr int SUMS = MIX + 1, PARTS = 8;  // a token's products with the projection, then its squares, each in parts

struct MixWeights {
  const float *base, *scale;
  int sinkhorn_steps;
  float eps, norm_eps;
};

DEVICE bool in_finishing_warp() { return threadIdx.x >= THREADS - 32; }

// A thread's share of the sums of a block's tokens, of which there are at most TOKENS.
template <int TOKENS>
struct Sums {
  static constexpr int COUNT = (TOKENS * SUMS + THREADS - 1) / THREADS;
  float at[COUNT];

  // The loads bypass L1, which would keep what it saw before the wait.
  DEVICE void load(const float* all, int first_token, int num_tokens) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const int index = first_token * SUMS + min(i * THREADS + (int)threadIdx.x, num_tokens * SUMS - 1);
      const float4 *parts = (const float4*)all + index * (PARTS / 4), a = __ldcg(parts), b = __ldcg(parts + 1);
      at[i] = ((a.x + a.y) + (a.z + a.w)) + ((b.x + b.y) + (b.z + b.w));
    }
  }

  DEVICE bool differ_in_block(const Sums& other) const {
    bool differ = false;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) differ |= __float_as_uint(at[i]) != __float_as_uint(other.at[i]);
    return __syncthreads_or(differ);
  }

  // The finishing warp writes the mixes, a lane for each token. The others return early, and must synchronise to read.
  DEVICE void finish(float (*mixes)[MIX], const MixWeights& w) const {
    __shared__ float sums[COUNT * THREADS];
    __shared__ float2 lines[THREADS];
    const int own = min((int)threadIdx.x, MIX - 1), token = threadIdx.x % TOKENS;
    lines[threadIdx.x] = {__ldg(w.scale + min(own / N, 2)), __ldg(w.base + own)};
#pragma unroll
    for (int i = 0; i < COUNT; ++i) sums[i * THREADS + threadIdx.x] = at[i];
    __syncthreads();
    if (!in_finishing_warp()) return;
    const float factor = rsqrtf(sums[token * SUMS + MIX] * (1.0f / (N * WIDTH)) + w.norm_eps);
    float mix[MIX];
#pragma unroll
    for (int i = 0; i < MIX; ++i) mix[i] = sums[token * SUMS + i] * factor * lines[i].x + lines[i].y;
    activate(mix, w.sinkhorn_steps, w.eps);
#pragma unroll
    for (int i = 0; i < MIX; ++i) mixes[token][i] = mix[i];
  }
};
