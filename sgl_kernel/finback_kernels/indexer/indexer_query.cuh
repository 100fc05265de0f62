// A row's query for the tensor cores: RoPE, the change of basis and the quantiser, by one warpgroup.
//
// A Q4I vector becomes E4M3 values under the scale of its largest block, times LIFT. A block whose scale is more than
// SPAN binades below that is stored as if it were just SPAN below, which keeps its codes, and the rest is its excess.
// A vector with such a block is wide, and `indexer_exact.cuh` scores it.
#pragma once
#include "indexer/indexer_pass.cuh"
#include "attention/sparse_attention_ptx.cuh"

constexpr int WIDTH = 128;
constexpr int SPAN = 11;
constexpr float LIFT = 64;  // takes E2M1's largest value to the top of E4M3's range

struct alignas(16) Query {
  // Lane t of a quad holds 32 channels of a key as eight words. Chunk c of a head has the channels of each lane's word
  // c, and is stored at `c ^ (head % 8)`.
  u32 codes[HEADS][8][4];
  float weights[HEADS];  // with the head's scale
  u8 excess[HEADS][4];
  u32 is_wide;
};

struct Inputs {
  const uint4* values;
  const float *head_weights, *rope;
  const uint2* basis;
  int value_stride, weight_stride;
};

using Staged = uint4[HEADS][WIDTH / 8 + 1];  // BF16 heads, padded against bank conflicts

DEVICE float power_of(int biased_exponent) { return __int_as_float(biased_exponent << 23); }

// A thread's share of the inputs: eight channels of every eighth head, and their angles.
struct RawQuery {
  uint4 values[HEADS / 8];
  float4 cos = {1, 1, 1, 1}, sin = {};
  float weights[HEADS / 32];

  DEVICE RawQuery(const Inputs& inputs, u64 token) {
    const uint4* source = inputs.values + token * (inputs.value_stride / 8) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < HEADS / 8; ++i) values[i] = source[128 * i];
    if (const int angle = 4 * (threadIdx.x % 16) - (WIDTH / 2 - ANGLES); angle >= 0) {
      const float* rope = inputs.rope + token * 2 * ANGLES + angle;
      cos = *(const float4*)rope, sin = *(const float4*)(rope + ANGLES);
    }
#pragma unroll
    for (int i = 0; i < HEADS / 32; ++i) {
      weights[i] = inputs.head_weights[token * inputs.weight_stride + 32 * i + threadIdx.x / 4];
    }
  }
};

DEVICE void rotate(const RawQuery& raw, Staged& staged) {
#pragma unroll
  for (int i = 0; i < HEADS / 8; ++i) {
    const uint4 x = raw.values[i];
    staged[8 * i + threadIdx.x / 16][threadIdx.x % 16] = {
        turn(x.x, raw.cos.x, raw.sin.x), turn(x.y, raw.cos.y, raw.sin.y), turn(x.z, raw.cos.z, raw.sin.z),
        turn(x.w, raw.cos.w, raw.sin.w)};
  }
}

// Each warp makes 32 channels of every head. Column g of its product n is channel 4g + n of those, and lane t sums over
// channels 4t to 4t + 3 of each 16, so that all accesses are vectors.
DEVICE void change_basis(const uint2* basis, const Staged& from, Staged& to) {
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  uint2 rows[WIDTH / 16][4];
#pragma unroll
  for (int k = 0; k < WIDTH / 4; ++k) rows[k / 4][k % 4] = basis[(k / 4 * 16 + 4 * t + k % 4) * 32 + 8 * warp + g];
  u32 b[WIDTH / 16][4][2];
#pragma unroll
  for (int k = 0; k < WIDTH / 8; ++k) {
    const uint2 even = rows[k / 2][k % 2 * 2], odd = rows[k / 2][k % 2 * 2 + 1];
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      b[k / 2][n][k % 2] = permute_bytes(n < 2 ? even.x : even.y, n < 2 ? odd.x : odd.y, n % 2 ? 0x7632 : 0x5410);
    }
  }
  __syncthreads();
#pragma unroll 1
  for (int head = g; head < HEADS; head += 16) {
    float d[4][4] = {};
#pragma unroll
    for (int k = 0; k < WIDTH / 16; ++k) {
      const uint2 upper = ((const uint2*)from[head])[4 * k + t], lower = ((const uint2*)from[head + 8])[4 * k + t];
#pragma unroll
      for (int n = 0; n < 4; ++n)
        multiply_in_warp(d[n], {upper.x, lower.x, upper.y, lower.y}, {b[k][n][0], b[k][n][1]});
    }
    const auto pair = [&](int n, int i) {
      constexpr float NORM = 0.08838834764831845;  // WIDTH^-1/2
      return pack_bf16(d[n][i] * NORM, d[n + 1][i] * NORM);
    };
    to[head][4 * warp + t] = {pair(0, 0), pair(2, 0), pair(0, 1), pair(2, 1)};
    to[head + 8][4 * warp + t] = {pair(0, 2), pair(2, 2), pair(0, 3), pair(2, 3)};
  }
}

// Rounds a value within [-6, 6] by adding a number whose last place is E2M1's step at that size.
DEVICE float round_e2m1(float x) {
  const float binade = fmaxf(__uint_as_float(__float_as_uint(x) & 0x7F800000), 1);
  return fmaf(binade, -0x1.8p22f, fmaf(binade, 0x1.8p22f, x));
}

// The exponent of Q4I's scale for a block whose largest magnitude is `size`.
DEVICE int q4i_exponent(float size) { return (__float_as_uint(fmaxf(size, 0x6p-126f) * (1.f / 6)) + 0x7FFFFF) >> 23; }

// A quad takes a head. Returns whether this thread's block has an excess.
DEVICE bool quantize(const Staged& staged, int head, float weight, Query& query) {
  const int t = threadIdx.x % 4;
  alignas(16) u32 pairs[16];
#pragma unroll
  for (int i = 0; i < 4; ++i) ((uint4*)pairs)[i] = staged[head][FP8 ? i / 2 * 8 + 2 * t + i % 2 : 4 * t + i];
  u32 sizes = 0;
#pragma unroll
  for (int i = 0; i < 16; ++i) sizes = larger_pairs(sizes, pairs[i]);
  const float size = fmaxf(fabsf(low_bf16(sizes)), fabsf(high_bf16(sizes)));
  const int own = FP8 ? q8_scale(__float_as_uint(size)) >> 23 : q4i_exponent(size);
  int largest = max(own, __shfl_xor_sync(ALL_LANES, own, 1));
  largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, 2));
  const int drop = FP8 || size == 0 ? 0 : largest - own;
  const float inverse = power_of(254 - (FP8 ? largest : own)), lift = LIFT * power_of(127 - min(drop, SPAN));
  const auto code = [&](float x) { return FP8 ? x * inverse : round_e2m1(x * inverse) * lift; };
#pragma unroll
  for (int c = 0; c < 8; ++c) {
    const u32 first = pairs[2 * c], second = pairs[2 * c + 1];
    query.codes[head][c ^ head % 8][t] =
        pack_e4m3(code(low_bf16(first)), code(high_bf16(first)), code(low_bf16(second)), code(high_bf16(second)));
  }
  // The scorers' ReLU doubles its result.
  query.weights[head] = weight * power_of(largest) * (FP8 ? 0.5f : 0.5f / (LIFT * LIFT));
  query.excess[head][t] = max(drop - SPAN, 0);
  return drop > SPAN;
}

// Fills `query` for the tensor cores and every thread to read, once all have finished with the last one.
DEVICE void prepare(const RawQuery& raw, const Inputs& inputs, Staged (&staged)[1 + BASIS], Query& query) {
  rotate(raw, staged[0]);
  if constexpr (BASIS) change_basis(inputs.basis, staged[0], staged[BASIS]);
  __syncthreads();
  bool is_wide = false;
#pragma unroll
  for (int i = 0; i < HEADS / 32; ++i) {
    is_wide |= quantize(staged[BASIS], 32 * i + threadIdx.x / 4, raw.weights[i], query);
  }
  fence_async_shared();
  query.is_wide = __syncthreads_or(is_wide);  // every thread writes it, so none need wait again
}
