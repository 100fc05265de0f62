// How the warpgroups of `tiled_gemm.cu` scale and store their sums.
#pragma once
#include "exchange/combine.cuh"
#include "gemm/gemm_products.cuh"

// What the epilogue needs of a token.
struct alignas(16) Column {
  unsigned short* out;  // null past the tile's tokens
  float scale, factor;
};

DEVICE Column column_of(const Problem& p, const Exchange& e, u32 out_row) {
  const float scale = QUANTIZES ? 1.0f : p.x_scales[p.x_row(out_row)];
  return {destination(p, e, out_row), scale, ROUTED && GATED ? p.factors[out_row] : 1.0f};
}

// A thread has a quarter of the tile's tokens. This is the place of the i-th, and its two sums in one product.
DEVICE int token_of(int i, int thread) { return i / 2 * 8 + thread % 4 * 2 + i % 2; }
template <int COUNT>
DEVICE float2 pair_of(const float (&sums)[COUNT], int i) {
  return {sums[i / 2 * 4 + i % 2], sums[i / 2 * 4 + i % 2 + 2]};
}

// For a warpgroup with a whole unit, whose warps store runs of 64 bytes from their registers.
struct UnitWriter {
  const Problem& p;
  const Column* columns;
  int unit, thread;  // `unit` counts within its weight
  float4 scales;

  DEVICE UnitWriter(const Problem& p, const Column* columns, int index, int unit, int thread)
      : p(p),
        columns(columns),
        unit(unit),
        thread(thread),
        scales(((const float4*)p.weight_scales)[(index * p.num_units + unit) * 32 + thread / 4]) {}

  template <int COUNT>
  static DEVICE float4 sums_of(const float (&sums)[2][COUNT], int i) {
    const float2 low = pair_of(sums[0], i), high = pair_of(sums[1], i);
    return {low.x, low.y, high.x, high.y};
  }
  DEVICE uint2 rounded(float4 sums, float scale) const {
    return {scaled({sums.x, sums.y}, {scales.x, scales.y}, scale),
            scaled({sums.z, sums.w}, {scales.z, scales.w}, scale)};
  }

  // Stores the thread's i-th token.
  DEVICE void store(int i, float4 sums) const {
    const Column column = columns[token_of(i, thread)];
    const bool live = column.out;
    const uint2 pairs = rounded(sums, column.scale);
    const u32 output = 128 * unit + thread / 4 * 4;
    __builtin_assume(__isGlobal(column.out));  // or each store would hold up the next column's load
    if constexpr (GATED) {
      const u32 hidden = pack_bf16(swiglu(pairs.x, p.limit) * column.factor, swiglu(pairs.y, p.limit) * column.factor);
      if (live && output < 2 * p.width) *(u32*)(column.out + output / 2) = hidden;
    } else {
      if (live && output < p.width) *(uint2*)(column.out + output) = pairs;
    }
  }

  template <int COUNT>
  DEVICE void store_all(const float (&sums)[2][COUNT]) const {
    if constexpr (COMBINE) {
      combine(sums);
    } else {
#pragma unroll
      for (int i = 0; i < COUNT / 2; ++i) store(i, sums_of(sums, i));
    }
  }

  // Sends the outputs to their tokens' ranks. A wide tile has an even number of rounds, so the next can start at once.
  template <int COUNT>
  DEVICE void combine(const float (&sums)[2][COUNT]) const {
    RunWriter writer(threadIdx.x / 128, thread);
#pragma unroll
    for (int i = 0; i < COUNT / 2; ++i) {
      const int token = token_of(i, thread);
      writer.put(token % 8, rounded(sums_of(sums, i), columns[token].scale));
      if (i % 2) writer.flush(columns[i / 2 * 8 + thread / 16].out, unit, p.width);
    }
  }
};

// For two warpgroups that share a unit. A warp has only 32 bytes of a token's row, so ROUND tokens at a time go through
// shared memory, and leave as the unit's whole runs. The width must be a multiple of 8.
struct HalvesWriter {
  static constexpr int ROUND = 32, CHUNKS = GATED ? 8 : 16;  // of 16 bytes, in a token's run
  using Staging = uint4[2][ROUND][CHUNKS + 1];  // padded against bank conflicts; with two, a round needs one barrier

  const Problem& p;
  const Column* columns;  // as many as fill whole rounds
  int unit, thread;
  Staging& staging;
  float2 scales;

  DEVICE HalvesWriter(const Problem& p, const Column* columns, int index, int unit, int thread, Staging& staging)
      : p(p),
        columns(columns),
        unit(unit),
        thread(thread),
        staging(staging),
        scales(((const float2*)p.weight_scales)[(index * p.num_units + unit) * 64 + first_output(thread) / 2]) {}

  // Its first barrier also publishes the columns, and none is read after the last.
  template <int COUNT>
  DEVICE void store_all(const float (&sums)[1][COUNT], int num_tokens = 2 * COUNT) const {
    constexpr int OWN = ROUND / 4, ROWS = 256 / CHUNKS;
    const int pair = first_output(thread) / 2, output = (unit * CHUNKS + thread % CHUNKS) * 8;
    sync_threads(2, 256);
#pragma unroll
    for (int first = 0; first < 2 * COUNT; first += ROUND) {
      if (first >= num_tokens) break;
      auto& rows = staging[first / ROUND % 2];
      float2 factors[OWN];
      unsigned short* targets[ROUND / ROWS];
#pragma unroll
      for (int i = 0; i < OWN; ++i) factors[i] = (const float2&)columns[first + token_of(i, thread)].scale;
#pragma unroll
      for (int i = 0; i < ROUND / ROWS; ++i) targets[i] = columns[first + i * ROWS + thread / CHUNKS].out;
#pragma unroll
      for (int i = 0; i < OWN && first / 4 + i < COUNT / 2; ++i) {
        const u32 both = scaled(pair_of(sums[0], first / 4 + i), scales, factors[i].x);
        void* const row = rows[token_of(i, thread)];
        if constexpr (GATED) ((unsigned short*)row)[pair] = pack_bf16(swiglu(both, p.limit) * factors[i].y, 0);
        else ((u32*)row)[pair] = both;
      }
      sync_threads(2, 256);
#pragma unroll
      for (int i = 0; i < ROUND / ROWS; ++i) {
        const uint4 chunk = rows[i * ROWS + thread / CHUNKS][thread % CHUNKS];
        __builtin_assume(__isGlobal(targets[i]));
        if (targets[i] && output < p.width) *(uint4*)(targets[i] + output) = chunk;
      }
    }
  }
};
