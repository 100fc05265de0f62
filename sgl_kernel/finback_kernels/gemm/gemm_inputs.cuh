// For a few tokens `tiled_gemm.cu` takes BF16 rows and quantises them itself, which spares a launch before it.
//
// A warp holds a row, or its block's share of one, in registers: lane l has the chunks of 8 inputs l, l + 32 and so on.
// The query projection also norms its rows, and one more warp stores the window row that follows each of them.
#pragma once
#include "gpu/eight.cuh"

// What `store_window` takes. A row of `latents` is the query latent, and then `width` values for the window.
struct Window {
  const uint4 *query_gain, *gain;
  const float* rope;  // [T, 2, num_angles]
  uint2* codes;
  u8* scales;
  const int* slots;
  int width, num_angles;
  float eps;
};

// The float32 bits of the largest magnitude among a chunk's values.
DEVICE u32 largest_in(uint4 v) {
  const u32 pair = larger_pairs(larger_pairs(v.x, v.y), larger_pairs(v.z, v.w));
  return larger_pairs(pair, pair << 16) & 0x7FFF0000;
}

// Keeps the compiler from holding a chunk's values widened between two uses, which would spill.
DEVICE uint4 afresh(uint4 v) {
  asm volatile("" : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w));
  return v;
}

template <int COUNT>
struct WarpRow {
  uint4 chunks[COUNT];

  DEVICE WarpRow(const uint4* source, int num_chunks, int lane) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) chunks[i] = lane + 32 * i < num_chunks ? source[lane + 32 * i] : uint4{};
  }

  DEVICE void norm(const WarpRow& gains, int num_chunks, float eps) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      float own = 0;
#pragma unroll
      for (float value : widen(chunks[i]).at) own += value * value;
      sum += own;
    }
#pragma unroll
    for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
    const float factor = rsqrtf(__fdividef(sum, 8 * num_chunks) + eps);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      Eight chunk = widen(afresh(chunks[i]));
      const Eight gain = widen(afresh(gains.chunks[i]));
#pragma unroll
      for (int j = 0; j < 8; ++j) chunk.at[j] = chunk.at[j] * factor * gain.at[j];
      chunks[i] = narrow(chunk);
    }
  }

  // Writes the codes as row `row` of tiles of 8 swizzled rows, and returns the scale.
  DEVICE float quantize(u8* tiles, int row, int num_tiles, int lane) const {
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) largest = max(largest, largest_in(chunks[i]));
    const u32 scale = q8_scale(__reduce_max_sync(~0u, largest));
    u8* own = tiles + lane / 16 * 1024 + row * 128 + (lane % 16 / 2 ^ row) * 16 + lane % 2 * 8;
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      if (2 * i + lane / 16 < num_tiles) *(uint2*)(own + 2048 * i) = q8_codes(widen(chunks[i]), scale);
    return __uint_as_float(scale);
  }
};

// Norms, rotates and stores a token's window row of up to 512 values, with a scale for each 32.
DEVICE void store_window_row(const Window& w, const uint4* source, const WarpRow<2>& gains, int token, int lane) {
  const int num_chunks = w.width / 8, slot = w.slots[token];
  WarpRow<2> row(source, num_chunks, lane);
  float4 cos[2], sin[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int angle = 4 * (lane + 32 * i) - (w.width / 2 - w.num_angles);
    const float* angles = w.rope + 2 * token * w.num_angles + angle;
    const bool turns = angle >= 0 && angle < w.num_angles;
    cos[i] = turns ? *(const float4*)angles : float4{1, 1, 1, 1};
    sin[i] = turns ? *(const float4*)(angles + w.num_angles) : float4{};
  }
  row.norm(gains, num_chunks, w.eps);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const uint4 v = row.chunks[i];
    const uint4 turned = {turn(v.x, cos[i].x, sin[i].x), turn(v.y, cos[i].y, sin[i].y), turn(v.z, cos[i].z, sin[i].z),
                          turn(v.w, cos[i].w, sin[i].w)};
    u32 largest = largest_in(turned);
    for (int step = 1; step < 4; step *= 2) largest = max(largest, __shfl_xor_sync(~0u, largest, step));
    const u32 scale = q8_scale(largest);
    const u64 chunk = (u64)slot * num_chunks + lane + 32 * i;
    if (slot < 0 || lane + 32 * i >= num_chunks) continue;
    w.codes[chunk] = q8_codes(widen(turned), scale);
    if (lane % 4 == 0) w.scales[chunk / 4] = scale >> 23;
  }
}
