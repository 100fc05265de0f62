// What a launch of `tiled_gemm.cu` computes, and which tiles of it a block takes.
//
// Tokens are cut into rows of tiles, for each weight of the batch in turn. A narrow block (one consumer) takes the tile
// of unit `blockIdx.y` in row `blockIdx.z`. Wide blocks stay resident, and take every `gridDim.y`-th tile.
#pragma once
#include "exchange/exchange.cuh"
#include "gemm/gemm_inputs.cuh"

constexpr bool ROUTED = LANE_EXPERTS > 0, WIDE = CONSUMERS == 2;
constexpr bool DISPATCH = EXCHANGE && GATED, COMBINE = EXCHANGE && !GATED;
constexpr int BAND = 16;  // rows of wide tiles that pass over the weights together, so that both stay in L2

struct Problem {
  const u8* weights;           // [batch, units, K / 32, RECORD_BYTES]
  const float* weight_scales;  // [batch, units * 128]
  const u32* shifts;           // FP8: [batch, units, K / 32 >> shift_span, 32], of four outputs each
  u8* x;                       // dense: [T, batch, K]; routed: [rows, K]
  float* x_scales;             // dense: [T, batch]; routed: [rows]
  unsigned short* out;         // dense: [T, batch, width]; routed: [pairs, width]
  int* counts;                 // routed: [batch]
  int* pairs;                  // routed: [batch, T]
  float* factors;              // routed and gated: [pairs]
  int num_tokens, batch, num_units, num_inputs, width;
  int num_chosen;  // routed and gated: pair p reads row p / num_chosen of x
  int shift_span;  // log2 of the records that have the same shifts
  int stages, once, holds, ahead;  // see `Tiling`
  int settled;                     // routed: the lists may be read before the predecessor has ended
  float limit;

  DEVICE RecvBuffers recv() const { return {x, x_scales, counts, pairs, factors, batch, num_inputs, num_chosen}; }
};

struct Tile {
  int number;  // among the wide tiles
  int index;   // of the weight in the batch
  int first_unit, first_token;
  int num_tokens;  // not positive past the last tile
};

// Each warp has a schedule of its own, which all its lanes ask together. So no warp waits for another to start.
struct Schedule {
  const Problem& p;
  const Exchange& e;
  const Window& w;
  int first_block, last_block;  // this block's share of K, in stages of 128
  int counts[ROUTED ? LANE_EXPERTS : 1], rows_before;  // of this lane's experts
  Tile first;

  DEVICE Schedule(const Problem& p, const Exchange& e, const Window& w) : p(p), e(e), w(w) {
    const u32 blocks = (p.num_inputs + 127) / 128, split = WIDE ? 1 : gridDim.x, rank = WIDE ? 0 : blockIdx.x;
    first_block = blocks * rank / split, last_block = blocks * (rank + 1) / split;
    if constexpr (ROUTED) read_counts();
    first = WIDE ? wide_tile(blockIdx.y) : narrow_tile();
  }

  DEVICE Tile after(const Tile& tile) const { return WIDE ? wide_tile(tile.number + gridDim.y) : Tile{}; }

  DEVICE int out_row(const Tile& tile, int token) const {
    token += tile.first_token;
    return ROUTED ? p.pairs[(u64)tile.index * p.num_tokens + token] : token * p.batch + tile.index;
  }
  DEVICE u32 x_row(u32 out_row) const { return ROUTED && GATED ? out_row / p.num_chosen : out_row; }
  DEVICE const uint4* bf16_row(u64 row) const { return (uint4*)p.x + row * ((p.num_inputs + NORMS * w.width) / 8); }
  DEVICE unsigned short* destination(u32 out_row) const {
    if constexpr (!COMBINE) return p.out + (u64)out_row * p.width;
    const u32 per_rank = e.max_tokens * p.num_chosen;
    return e.peers.at(out_row / per_rank, p.out + (u64)(out_row % per_rank) * p.width);
  }
  DEVICE int records_in(int block) const { return RAGGED ? min(4, p.num_inputs / 32 - 4 * block) : 4; }

 private:
  struct Weight {
    int index, num_tokens, first_row;
  };

  static DEVICE int rows_of(u32 num_tokens) { return (num_tokens + TOKENS - 1) / TOKENS; }

  DEVICE void read_counts() {
    const int lane = threadIdx.x % 32;
    if (!p.settled) pdl_wait();
    if constexpr (DISPATCH) e.await_lists();
    int own = 0;
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i) {
      counts[i] = lane * LANE_EXPERTS + i < p.batch ? p.counts[lane * LANE_EXPERTS + i] : 0;
      own += rows_of(counts[i]);
    }
    int running = own;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const int other = __shfl_up_sync(~0u, running, step);
      if (lane >= step) running += other;
    }
    rows_before = running - own;
  }

  // The weight that a row of tiles belongs to. Past the last row it has no tokens.
  DEVICE Weight weight_of(u32 row) const {
    if constexpr (!ROUTED) {
      const int rows = rows_of(p.num_tokens), index = row / rows;
      return {index, index < p.batch ? p.num_tokens : 0, index * rows};
    }
    Weight own = {};
    int first_row = rows_before;
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i) {
      if (row - first_row < rows_of(counts[i])) own = {(int)threadIdx.x % 32 * LANE_EXPERTS + i, counts[i], first_row};
      first_row += rows_of(counts[i]);
    }
    return {__reduce_max_sync(~0u, own.index), __reduce_max_sync(~0u, own.num_tokens),
            __reduce_max_sync(~0u, own.first_row)};
  }

  DEVICE Tile narrow_tile() const {
    const Weight weight = weight_of(blockIdx.z);
    const int first_token = (blockIdx.z - weight.first_row) * TOKENS;
    return {0, weight.index, (int)blockIdx.y, first_token, min(TOKENS, weight.num_tokens - first_token)};
  }

  DEVICE Tile wide_tile(u32 number) const {
    const u32 columns = (p.num_units + 1) / 2;
    const Weight weight = weight_of(number / columns);
    if (weight.num_tokens == 0) return {};
    const u32 own = number - weight.first_row * columns, band = own / (BAND * columns), within = own % (BAND * columns);
    const u32 height = min(BAND, rows_of(weight.num_tokens) - (int)band * BAND);
    const int first_token = (band * BAND + within % height) * TOKENS, first_unit = within / height * 2;
    return {(int)number, weight.index, first_unit, first_token, min(TOKENS, weight.num_tokens - first_token)};
  }
};
