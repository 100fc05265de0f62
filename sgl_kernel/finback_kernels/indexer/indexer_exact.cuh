// The scores of wide queries and keys, whose block scales span more than E4M3 can hold. BF16 has the range for them.
#pragma once
#include "indexer/indexer_tile.cuh"

// Four E4M3 codes that are normal or zero, times 2^-drop, as two pairs of BF16.
DEVICE uint2 lowered(u32 codes, int drop) {
  const u32 factor = max(247 - drop, 0) * 0x00800080;  // with the difference of the formats' biases
  const auto pair = [&](u32 selectors) {
    const u32 high_bytes = permute_bytes(codes, 0, selectors);
    return multiply_pairs((high_bytes & 0x80008000) | (high_bytes >> 4 & 0x07F007F0), factor);
  };
  return {pair(0x1404), pair(0x3424)};
}

// A warp goes over its part of a row's tiles again, and replaces the scores that it stored for a wide query or key.
// The others stay, so that no score depends on its neighbours. As a call, this stays out of the scorers' loops.
__device__ __noinline__ void rescore_wide(const Pass& pass, const Cache& cache, const Query& query, int row, int first,
                                          int stop, int stride) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, num_visible = pass.num_visible(row);
  const Columns columns = columns_of(pass, row, pass.request(row), num_visible);
  __syncwarp();
#pragma unroll 1
  for (int tile = first; tile < stop; tile += stride) {
    RawKeys raw;
    raw.load(cache, columns.slot(tile));
    alignas(16) float scores[4];
    *(float4*)scores = *(const float4*)(pass.scores + place_of(pass, row, tile));
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      const u32 drops[2] = {raw.drop(2 * m), raw.drop(2 * m + 1)};
      const u32 wide[2] = {__ballot_sync(ALL_LANES, query.is_wide || drops[0] > SPAN),
                           __ballot_sync(ALL_LANES, query.is_wide || drops[1] > SPAN)};
      if (!(wide[0] | wide[1])) continue;
      float d[HEADS / 2] = {}, sums[2];
#pragma unroll
      for (int c = 0; c < 8; ++c) {
        const uint2 upper = lowered(raw.widened(2 * m, c, 0), drops[0]);
        const uint2 lower = lowered(raw.widened(2 * m + 1, c, 0), drops[1]);
#pragma unroll
        for (int j = 0; j < HEADS / 8; ++j) {
          const uint2 head = lowered(query.codes[8 * j + g][c ^ g][t], query.excess[8 * j + g][t]);
          multiply_in_warp(d + 4 * j, {upper.x, lower.x, upper.y, lower.y}, head);
        }
      }
      float2 weights[HEADS / 8];
      load_weights(weights, query);
      sum_heads(sums, d, weights);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (wide[i] >> 4 * g & 15) scores[2 * m + i] = finish(sums[i], power_of(raw.largest_scale(2 * m + i)));
      }
    }
    store_scores(pass, row, tile, columns.count, scores, t == 0);
  }
}
