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

// One of a token's sums. The loads bypass L1, which would keep what it saw before the wait.
DEVICE float load_sum(const float* sums, int index) {
  const float4 *parts = (const float4*)sums + index * (PARTS / 4), a = __ldcg(parts), b = __ldcg(parts + 1);
  return ((a.x + a.y) + (a.z + a.w)) + ((b.x + b.y) + (b.z + b.w));
}

// A warp finishes a token's mix before the wait. The sums may still be being written then, so it reads them again after
// the wait, and starts over if they differ.
DEVICE void finish_mix(float* finished, const float* token_sums, const MixWeights& w) {
  static_assert(!FINISHES || SUMS <= 32);
  __shared__ float sums[32];
  __shared__ float2 lines[32];  // each logit's slope and bias
  const int lane = threadIdx.x % 32, logit = min(lane, MIX - 1);
  const float2 line = {__ldg(w.scale + min(logit / N, 2)), __ldg(w.base + logit)};
  float own = load_sum(token_sums, min(lane, SUMS - 1));
  lines[lane] = line;
#pragma unroll 1
  for (;;) {
    sums[lane] = own;
    __syncwarp();
    const float factor = rsqrtf(sums[MIX] * (1.0f / (N * WIDTH)) + w.norm_eps);
    float mix[MIX];
#pragma unroll
    for (int i = 0; i < MIX; ++i) mix[i] = sums[i] * factor * lines[i].x + lines[i].y;
    activate(mix, w.sinkhorn_steps, w.eps);
#pragma unroll
    for (int i = 0; i < MIX; ++i) finished[i] = mix[i];
    __syncwarp();

    pdl_wait();
    const float settled = load_sum(token_sums, min(lane, SUMS - 1));
    if (!__any_sync(~0u, __float_as_uint(settled) != __float_as_uint(own))) return;
    own = settled;
  }
}
