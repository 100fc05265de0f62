// Which weight a block of `few_gemm.cu` or `few_down.cu` takes, and which tokens.
//
// Macro: LANE_EXPERTS (the routed experts over 32, or 0).
#pragma once
#include "gemm/fragments.cuh"
#include "gemm/gemm_inputs.cuh"
#include "gemm/gemm_problem.cuh"

constexpr bool ROUTED = LANE_EXPERTS > 0;

using Problem = ProblemFields;

// A weight of the batch, and its tokens.
struct Share {
  int index = 0, num_tokens = 0;

  // A whole warp asks. Block y has weight y, or the y-th expert that has any tokens.
  static DEVICE Share find(const Problem& p) {
    if constexpr (!ROUTED) return {(int)blockIdx.y, p.num_tokens};
    const int lane = threadIdx.x % 32;
    int counts[ROUTED ? LANE_EXPERTS : 1], before = 0, found = 0;
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i) counts[i] = 32 * i + lane < p.batch ? __ldcg(p.counts + 32 * i + lane) : 0;
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i) {
      const u32 used = __ballot_sync(~0u, counts[i]);
      const bool is_own = counts[i] && before + __popc(used & ((1u << lane) - 1)) == blockIdx.y;
      if (is_own) found = (32 * i + lane) * 16 + counts[i];
      before += __popc(used);
    }
    found = __reduce_max_sync(~0u, found);
    return {found / 16, found % 16};
  }

  // Of the last token, for a place past it.
  DEVICE int out_row(const Problem& p, int place) const {
    place = min(place, num_tokens - 1);
    return ROUTED ? __ldcg(p.pairs + index * p.num_tokens + place) : place * p.batch + index;
  }
};
