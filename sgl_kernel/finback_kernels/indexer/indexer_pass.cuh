// What the indexer's kernels know of a pass's rows. `indexer_pass.py` says what columns, scores and maxima are.
#pragma once
#include "gpu/hopper.cuh"

constexpr u32 ALL_LANES = 0xFFFFFFFF;
constexpr int GROUP = 8;  // columns under one maximum, and entries in a candidate block
constexpr int CANDIDATES = NUM_BLOCKS * GROUP;

struct Pass {
  const int *positions, *req_indices, *page_table;
  int* blocks;
  float *scores, *maxima;
  int table_stride, first_token, num_rows, score_stride;

  DEVICE int num_visible(int row) const { return (u32)(positions[first_token + row] + 1) / RATIO; }
  DEVICE int request(int row) const { return req_indices[first_token + row]; }
  DEVICE const int* pages(int request) const { return page_table + (u64)request * table_stride; }
  DEVICE int* blocks_of(int row) const { return blocks + (u64)(first_token + row) * NUM_BLOCKS; }
};

DEVICE bool is_limited(int num_visible) { return WITHIN && num_visible > CANDIDATES; }

// The last candidate is the newest block, which may be partly filled.
DEVICE int count_columns(int num_visible) {
  return is_limited(num_visible) ? CANDIDATES - (-num_visible & (GROUP - 1)) : num_visible;
}

DEVICE u32 slot_of(const int* pages, u32 entry) { return pages[entry / PER_PAGE] * PER_PAGE + entry % PER_PAGE; }

// The sum of `value` over the threads before this one. A barrier must lie between two calls.
template <int WARPS>
DEVICE u32 sum_before(u32 value, u32 (&warp_sums)[WARPS], u32& total) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const u32 sum = running_sum(value, lane);
  if (lane == 31) warp_sums[warp] = sum;
  __syncthreads();
  const u32 of_warp = lane < WARPS ? warp_sums[lane] : 0;
  total = __reduce_add_sync(ALL_LANES, of_warp);
  return __reduce_add_sync(ALL_LANES, lane < warp ? of_warp : 0) + sum - value;
}
