// What a launch of `tiled_gemm.cu` computes. Tokens are cut into rows of tiles, for each weight of the batch in turn.
#pragma once
#include "exchange/exchange.cuh"
#include "gemm/gemm_problem.cuh"

constexpr bool ROUTED = LANE_EXPERTS > 0, WIDE = CONSUMERS > 1;
constexpr int PRODUCTS = 2 * UNITS / CONSUMERS;  // of 64 outputs, for each warpgroup
constexpr bool DISPATCH = EXCHANGE && GATED, COMBINE = EXCHANGE && !GATED;

struct Problem : ProblemFields {
  DEVICE RecvBuffers recv() const { return {x, x_scales, counts, pairs, factors, batch, num_inputs, num_chosen}; }
  DEVICE u32 x_row(u32 out_row) const { return ROUTED && GATED ? out_row / num_chosen : out_row; }
  DEVICE int records_in(int block) const { return RAGGED ? min(4, num_inputs / 32 - 4 * block) : 4; }
  // Units are numbered through the whole batch.
  DEVICE const u32* shifts_of(u32 unit) const { return shifts + (u64)unit * (num_inputs >> shift_span); }
};

struct Tile {
  int index;  // of the weight in the batch
  int first_unit, first_token;
  int num_tokens;  // not positive past the last tile
  bool once;       // no other tile reads its weights

  DEVICE int out_row(const Problem& p, int token) const {
    token += first_token;
    return ROUTED ? p.pairs[(u64)index * p.num_tokens + token] : token * p.batch + index;
  }
};

DEVICE unsigned short* destination(const Problem& p, const Exchange& e, u32 out_row) {
  if constexpr (!COMBINE) return p.out + (u64)out_row * p.width;
  const u32 per_rank = e.max_tokens * p.num_chosen;
  return e.peers.at(out_row / per_rank, p.out + (u64)(out_row % per_rank) * p.width);
}

// A block's share of K, in stages of 128 inputs. Under split-K the grid's x counts the shares.
struct Share {
  int first, last;

  DEVICE Share(const Problem& p) {
    const u32 blocks = (p.num_inputs + 127) / 128, split = WIDE ? 1 : gridDim.x, rank = WIDE ? 0 : blockIdx.x;
    first = blocks * rank / split, last = blocks * (rank + 1) / split;
  }
};

DEVICE u32 rows_of(u32 num_tokens) { return (num_tokens + TOKENS - 1) / TOKENS; }

// The row and column of a weight's tile. BAND rows pass over its columns together, so that both operands stay in L2.
DEVICE uint2 place_of(u32 number, u32 num_rows, u32 num_columns) {
  constexpr u32 BAND = TOKENS > 160 ? 8 : 16;
  const u32 top = number / (BAND * num_columns) * BAND, within = number - top * num_columns;
  const u32 height = min(BAND, num_rows - top);
  return {top + within % height, within / height};
}

// Which weight each row of tiles belongs to. A warp has a copy of its own, which all its lanes ask together, so no
// warp waits for another to start.
struct TileRows {
  struct Weight {
    int index, num_tokens, first_row;
  };

  // Resident blocks get equal work if the tallest tiles come first. Many experts would take too long to sort, and those
  // of an exchange arrive in their own order.
  static constexpr bool SORTS = WIDE && ROUTED && LANE_EXPERTS <= 2 && !DISPATCH;

  const Problem& p;
  int sorted_rows_before[2] = {};
  int counts[ROUTED ? LANE_EXPERTS : 1], rows_before;  // of this lane's experts
  int num_rows;                                        // of all experts

  DEVICE TileRows(const Problem& p, const Exchange& e) : p(p) {
    if constexpr (ROUTED) read_counts(e);
    if constexpr (SORTS) sort();
  }

  // Past the last row it has no tokens.
  DEVICE Weight weight_of(u32 row) const {
    if constexpr (!ROUTED) {
      const int rows = rows_of(p.num_tokens), index = row / rows;
      return {index, index < p.batch ? p.num_tokens : 0, index * rows};
    }
    Weight own = {};
    int first_row = rows_before;
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i) {
      if constexpr (SORTS) first_row = sorted_rows_before[i];
      if (row - first_row < rows_of(counts[i])) own = {(int)threadIdx.x % 32 * LANE_EXPERTS + i, counts[i], first_row};
      first_row += rows_of(counts[i]);
    }
    auto found = [](int field) { return __reduce_max_sync(~0u, field); };
    return {found(own.index), found(own.num_tokens), found(own.first_row)};
  }

 private:
  DEVICE void read_counts(const Exchange& e) {
    const int lane = threadIdx.x % 32;
    if (!p.settled) pdl_wait();
    if constexpr (DISPATCH) e.await_lists();
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i)
      counts[i] = lane * LANE_EXPERTS + i < p.batch ? p.counts[lane * LANE_EXPERTS + i] : 0;
    int own = 0;
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i) own += rows_of(counts[i]);
    const int running = running_sum(own, lane);
    rows_before = running - own;
    if constexpr (WIDE) num_rows = __shfl_sync(~0u, running, 31);
  }

  DEVICE void sort() {
    u32 keys[2] = {};  // from the top bit down: the tiles' height, the expert, and its number of rows
#pragma unroll
    for (int i = 0; i < min(LANE_EXPERTS, 2); ++i) {
      const u32 rows = rows_of(counts[i]);
      keys[i] = counts[i] / max(rows, 1u) << 22 | (threadIdx.x % 32 * 2 + i) << 16 | rows;
    }
#pragma unroll 8
    for (int expert = 0; expert < 64; ++expert) {
      const u32 other = __shfl_sync(~0u, keys[expert % 2], expert / 2);
#pragma unroll
      for (int i = 0; i < 2; ++i) sorted_rows_before[i] += other > keys[i] ? other & 0xFFFF : 0;
    }
  }
};
