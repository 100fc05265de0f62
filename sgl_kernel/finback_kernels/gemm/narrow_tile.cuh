// How a narrow block computes its tile.
//
// A block takes one tile: unit `blockIdx.y` in row `blockIdx.z`. It has one warp that streams weights, one that gathers
// tokens, and a warpgroup that multiplies. A cluster shares the tile by split-K, and adds its parts in rank order.
#pragma once
#include "gemm/gemm_inputs.cuh"
#include "gemm/gemm_outputs.cuh"
#include "gemm/gemm_rescaling.cuh"

static_assert(!QUANTIZES || (TOKENS == 8 && !GATED));
using OwnRow = WarpRow<QUANTIZES ? HELD_CHUNKS : 1>;
constexpr int X_WARPS = QUANTIZES ? NORMS : 1;
constexpr int THREADS = 128 + 32 * (X_WARPS + 1 + DISPATCH);
constexpr int MIN_BLOCKS = TOKENS > 16 ? 2 : DISPATCH || NORMS ? 3 : 4;

// The parts of shared memory, which `tilings.py` adds up.
struct Memory {
  u8 *x, *weights;  // stages; a block that quantises keeps all its x
  float4* parts;    // of a cluster's sums
  Column* columns;
  u64* barriers;  // full, empty, and one for each warp's parts
  float* x_scales;

  DEVICE Memory(u8* start, int num_x_stages, int num_stages, int split)
      : x(start),
        weights(x + num_x_stages * X_STAGE_BYTES),
        parts((float4*)(weights + num_stages * W_STAGE_BYTES)),
        columns((Column*)(parts + (split == 1 ? 0 : (TOKENS / 4 + split - 1) / split * split * 128))),
        barriers((u64*)(columns + TOKENS)),
        x_scales((float*)(barriers + 2 * MAX_STAGES + 4)) {}
};

// All its threads call this.
DEVICE Ring start_block(const Problem& p, const Memory& m) {
  const Ring ring = {shared_address(m.barriers), p.stages};
  ring.init(QUANTIZES ? 1 : 33, 4);
  if (threadIdx.x < 4) barrier_init(shared_address(m.barriers + 2 * MAX_STAGES + threadIdx.x), 1);
  fence_barrier_init();
  if (!p.holds) pdl_trigger();
  gridDim.x > 1 ? cluster_sync() : __syncthreads();
  return ring;
}

DEVICE Tile own_tile(const Problem& p, const Exchange& e) {
  const auto weight = TileRows(p, e).weight_of(blockIdx.z);
  const int first_token = (blockIdx.z - weight.first_row) * TOKENS;
  return {weight.index, (int)blockIdx.y, first_token, min(TOKENS, weight.num_tokens - first_token), (bool)p.once};
}

DEVICE const uint4* bf16_row(const Problem& p, const Window& w, u64 row) {
  return (uint4*)p.x + row * ((p.num_inputs + NORMS * w.width) / 8);
}

// Weights do not depend on the kernel before, so a dense GEMM fills its ring while that one still runs.
DEVICE void stream_weights(const Problem& p, const Share& share, const Tile& tile, Ring ring, u32 stages) {
  const Unit unit(p, tile.index, tile.first_unit);
  for (int block = share.first; block < share.last; ++block, ring.advance()) {
    if (block == share.first + ring.stages) {
      const int last = min(4 * min(block + p.ahead, share.last), p.num_inputs / 32);
      if (p.ahead) prefetch_once(unit.stage(block), (last - 4 * block) * RECORD_BYTES);
      pdl_wait();  // so that the bounded wait does not time that kernel
    }
    ring.await_empty();
    barrier_arrive_expecting(ring.full(), unit.bytes(p.records_in(block)));
    unit.request(stages + ring.stage * W_STAGE_BYTES, block, p.records_in(block), ring.full(), tile.once);
  }
}

DEVICE void stream_tokens(const Problem& p, const Exchange& e, const Share& share, const Tile& tile, Ring ring,
                          u32 stages, int lane) {
  constexpr int PASSES = TOKENS / 4;
  if constexpr (DISPATCH) e.await_rows(tile.index, p.batch);
  u32 rows[PASSES];
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass) rows[pass] = tile.out_row(p, min(lane / 8 + 4 * pass, tile.num_tokens - 1));
#pragma unroll
  for (u32& row : rows) row = p.x_row(row);
  pdl_wait();
  gather_tokens<4>(p, share, ring, stages, rows, tile.num_tokens, lane);
  await_copies();
}

// Leaves the codes of this block's share of its tile's rows in `m.x`, and their scales in `m.x_scales`.
// Lane t of each warp has token t's row.
DEVICE void quantize_tokens(const Problem& p, const Window& w, const Memory& m, const Share& share, int num_tokens,
                            int row, const OwnRow& gains) {
  const int lane = threadIdx.x % 32, first = 16 * share.first;
  const int num_chunks = min(16 * share.last, p.num_inputs / 8) - first;
  for (int token = threadIdx.x / 32; token < num_tokens; token += 4) {
    OwnRow held(bf16_row(p, w, __shfl_sync(~0u, row, token)) + first, num_chunks, lane);
    if constexpr (NORMS) held.norm(gains, num_chunks, w.eps);
    m.x_scales[token] = held.quantize(m.x, token, share.last - share.first, lane);
  }
  fence_async_shared();
  sync_threads(1, 128);
}

// Each warp deals its sums out to the same warp of the cluster's blocks, then adds and stores those that it gets.
// Given the cluster's size as SPLIT, it overlaps the loads of a thread's tokens: 0.5 us for a tile of 64.
template <int SPLIT = 0>
DEVICE void add_and_store(const Memory& m, const UnitWriter& writer, const Sums<TOKENS>& sums, int thread) {
  const int split = SPLIT ? SPLIT : gridDim.x, warp = thread / 32, first = (blockIdx.x + 2 * warp) % split;
  const u32 barrier = shared_address(m.barriers + 2 * MAX_STAGES + warp);
  if (thread % 32 == 0) barrier_arrive_expecting(barrier, (TOKENS / 4 - first + split - 1) / split * split * 512);
  int owner = (8 * split - 2 * warp) % split, turn = 0;
  u32 target = shared_address(m.parts + 128 * blockIdx.x + thread);
#pragma unroll
  for (int i = 0; i < TOKENS / 4; ++i) {
    send_cluster(cluster_address(target, owner), writer.sums_of(sums, i), cluster_address(barrier, owner));
    if (++owner == split) owner = 0;
    if (++turn == split) turn = 0, target += 2048 * split;
  }
  barrier_wait(barrier, 0);
#pragma unroll(SPLIT ? TOKENS / 4 : 1)
  for (int base = 0; base < TOKENS / 4; base += split) {
    if (base + first >= TOKENS / 4) break;
    float4 total = {0, 0, 0, 0};
#pragma unroll
    for (int rank = 0; rank < (SPLIT ? SPLIT : 8); ++rank) {
      const float4 part = rank < split ? m.parts[128 * (base + rank) + thread] : float4{};
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    writer.store(base + first, total);
  }
}

// Multiplies and stores the first N tokens of a tile, without split-K.
template <int N>
DEVICE void compute_first(const Operands& o, Ring ring, const Memory& m, const UnitWriter& writer, const Column& own) {
  Sums<N> sums = {};
  multiply<N>(o, ring, o.share.first, o.share.last, sums);
  if (o.thread < TOKENS) m.columns[o.thread] = own;
  sync_threads(1, 128);
  writer.store_all(sums);
}

DEVICE void consume(const Problem& p, const Exchange& e, const Window& w, const Share& share, const Tile& tile,
                    const Memory& m, Ring ring, const OwnRow& gains) {
  const int thread = threadIdx.x, token = QUANTIZES ? thread % 32 : thread;
  const int unit = tile.index * p.num_units + tile.first_unit;
  const int row = token < tile.num_tokens ? tile.out_row(p, token) : 0;
  const u32 shifts = first_shifts(p, unit, 0);
  pdl_wait();
  if (p.holds) pdl_trigger();
  if (tile.num_tokens <= 0) return;
  if constexpr (QUANTIZES) quantize_tokens(p, w, m, share, tile.num_tokens, row, gains);
  const Operands operands = {p, share, shared_address(m.x), m.weights, thread};
  const UnitWriter writer(p, m.columns, tile.index, tile.first_unit, thread);
  if constexpr (DISPATCH) e.await_rows(tile.index, p.batch);
  const Column own = thread < tile.num_tokens ? column_of(p, e, row) : Column{};
  __syncwarp();

  if constexpr (ROUTED && FP4 && TOKENS >= 32) {  // most experts fill only part of such a tile
    const int count = gridDim.x > 1 ? TOKENS : __shfl_sync(~0u, tile.num_tokens, 0);
    if (count <= TOKENS / 2) return compute_first<TOKENS / 2>(operands, ring, m, writer, own);
    if (TOKENS == 64 && count <= 48) return compute_first<48>(operands, ring, m, writer, own);
  }
  Sums<TOKENS> sums = {};
  if (is_rescaled(shifts)) multiply_rescaled<TOKENS>(operands, ring, share.first, share.last, unit, sums);
  else multiply<TOKENS>(operands, ring, share.first, share.last, sums);
  if constexpr (QUANTIZES) {  // each block of a cluster has scales of its own
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i / 4][i % 4] *= m.x_scales[token_of(i % 2, thread)];
  }

  if (thread < TOKENS) m.columns[thread] = own;
  sync_threads(1, 128);
  if constexpr (TOKENS > 16 && !EXCHANGE) {
    if (gridDim.x == 2) return add_and_store<2>(m, writer, sums, thread);
    if (gridDim.x == 4) return add_and_store<4>(m, writer, sums, thread);
  }
  if (!EXCHANGE && gridDim.x > 1) return add_and_store(m, writer, sums, thread);
  writer.store_all(sums);
}
