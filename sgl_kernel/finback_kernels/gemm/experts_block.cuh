// The blocks of `tiled_gemm.cu` for routed experts with many tokens. They stay resident, and take tiles in turn.
//
// An expert's tokens are dealt evenly to its rows of tiles, 16 at a time, and a tile multiplies only those that it has.
// Widening FP4 takes a warp as long as a product with about 100 tokens. So with fewer tokens more warpgroups, with a
// unit each, hide each other's latencies; and with more, two share one unit, so that a fragment serves up to 256.
//
// One more warpgroup feeds them. Its warps stream weights, gather tokens, and *plan*: they look up all else that a tile
// needs, some tiles ahead.
#pragma once
#include "gemm/gemm_outputs.cuh"
#include "gemm/gemm_rescaling.cuh"

constexpr int GROUP = 16;  // tokens
constexpr int PLANS = PRODUCTS == 1 ? 2 : 4;
constexpr int X_WARPS = DISPATCH ? 1 : 2;
constexpr int CONSUMER_REGISTERS = CONSUMERS == 4 ? 104 : CONSUMERS == 3 ? 152 : 216;
constexpr int PRODUCER_REGISTERS = CONSUMERS == 4 ? 64 : CONSUMERS == 3 ? 56 : 72;

struct Plan {
  Column columns[TOKENS];
  u32 x_offsets[TOKENS];  // in chunks of 16 bytes
  int index, first_unit, num_tokens;
  bool rescales[CONSUMERS];
};

// The parts of shared memory, which `tilings.py` adds up.
struct Memory {
  struct Rest {
    Plan plans[PLANS];
    u64 stage_barriers[2 * MAX_STAGES], plan_barriers[2 * MAX_STAGES];
    HalvesWriter::Staging staging;  // only where warpgroups share a unit
  };
  u8 *x, *weights;
  Rest& rest;

  DEVICE Memory(u8* start, int num_stages)
      : x(start), weights(x + num_stages * X_STAGE_BYTES), rest(*(Rest*)(weights + num_stages * W_STAGE_BYTES)) {}
};

// A block's tiles. Those with fewer than UNITS units are the cheapest, and so come after all others.
struct Schedule {
  const Problem& p;
  const TileRows rows;
  u32 number = blockIdx.x;

  DEVICE Schedule(const Problem& p, const Exchange& e) : p(p), rows(p, e) {}

  DEVICE Tile next() {
    if (number >= rows.num_rows * ((p.num_units + UNITS - 1) / UNITS)) return {};
    const u32 columns = p.num_units / UNITS, num_whole = rows.num_rows * columns;
    const bool is_whole = number < num_whole;
    const auto weight = rows.weight_of(is_whole ? number / columns : number - num_whole);
    const u32 num_rows = rows_of(weight.num_tokens);
    const auto [row, column] = is_whole ? place_of(number - weight.first_row * columns, num_rows, columns)
                                        : uint2{number - num_whole - weight.first_row, columns};
    number += gridDim.x;
    const u32 num_groups = (weight.num_tokens + GROUP - 1) / GROUP;
    const int first = num_groups * row / num_rows * GROUP, last = num_groups * (row + 1) / num_rows * GROUP;
    return {weight.index, UNITS * (int)column, first, min(last, weight.num_tokens) - first, num_rows == 1};
  }
};

// Lane i copies the tile's i-th unit. Where the lists are settled, the ring fills while the kernel before still runs.
DEVICE void stream_weights(const Problem& p, const Exchange& e, Ring ring, u32 stages, int lane) {
  const Share share(p);
  Schedule schedule(p, e);
  int issued = 0;
  for (Tile tile = schedule.next(); tile.num_tokens > 0; tile = schedule.next()) {
    const Unit unit(p, tile.index, tile.first_unit + lane);
    const bool copies = lane < UNITS && tile.first_unit + lane < p.num_units;
    const u32 record_bytes = __reduce_add_sync(~0u, copies ? unit.bytes(1) : 0);
    for (int block = 0; block < share.last; ++block, ring.advance()) {
      if (issued++ == ring.stages) pdl_wait();  // so that the bounded wait does not time that kernel
      const u32 target = stages + ring.stage * W_STAGE_BYTES + lane * UNIT_STAGE_BYTES, count = p.records_in(block);
      ring.await_empty();
      if (lane == 0) barrier_arrive_expecting(ring.full(), count * record_bytes);
      if (copies) unit.request(target, block, count, ring.full(), tile.once);
      __syncwarp();
    }
  }
}

// Eight lanes copy four rows, and a warp a GROUP. Rows past the tile's tokens keep stale bytes, which reach only their
// own, unstored, columns.
DEVICE void stream_tokens(const Problem& p, const Memory& m, Ring ring, Ring plans, int thread) {
  const Share share(p);
  const int chunk = thread % 8, first_row = thread / 8 * 4;
  pdl_wait();
  for (;; plans.advance()) {
    plans.await_full();
    const Plan& plan = m.rest.plans[plans.stage];
    const int num_tokens = plan.num_tokens;
    if (num_tokens <= 0) return await_copies();
    for (int block = 0; block < share.last; ++block, ring.advance()) {
      const bool inside = chunk < 2 * p.records_in(block);
      const uint4* source = (const uint4*)p.x + 8 * block + chunk;
      const u32 stage = shared_address(m.x) + ring.stage * X_STAGE_BYTES + (chunk ^ first_row % 8) * 16;
      ring.await_empty();
#pragma unroll 2
      for (int row = first_row; inside && row < num_tokens; row += GROUP * X_WARPS) {
        const uint4 four = (const uint4&)plan.x_offsets[row];
        const u32 offsets[] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) copy_16((stage ^ 16 * i) + (row + i) * 128, source + offsets[i]);
      }
      barrier_arrive_after_copies(ring.full());
    }
  }
}

// The last plan has no tokens. A tile's last token stands in for the rows after it.
DEVICE void plan_tiles(const Problem& p, const Exchange& e, const Memory& m, Ring plans, int lane) {
  constexpr int PASSES = (TOKENS + 31) / 32;
  Schedule schedule(p, e);
  for (bool is_first = true;; is_first = false, plans.advance()) {
    const Tile tile = schedule.next();
    u32 rows[PASSES], shifts[CONSUMERS];
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass)
      rows[pass] = 32 * pass < tile.num_tokens ? tile.out_row(p, min(lane + 32 * pass, tile.num_tokens - 1)) : 0;
#pragma unroll
    for (int group = 0; group < CONSUMERS; ++group) {
      const int unit = min(tile.first_unit + group * PRODUCTS / 2, p.num_units - 1);
      shifts[group] = first_shifts(p, tile.index * p.num_units + unit, group);
    }
    if (is_first) pdl_wait(), pdl_trigger();
    if (DISPATCH && tile.num_tokens > 0) e.await_rows(tile.index, p.batch);
    float2 factors[PASSES];
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const Column column = 32 * pass < tile.num_tokens ? column_of(p, e, rows[pass]) : Column{};
      factors[pass] = {column.scale, column.factor};
    }

    plans.await_empty();
    Plan& plan = m.rest.plans[plans.stage];
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const int token = lane + 32 * pass;
      if (token >= TOKENS) break;
      unsigned short* const out = token < tile.num_tokens ? destination(p, e, rows[pass]) : nullptr;
      plan.columns[token] = {out, factors[pass].x, factors[pass].y};
      plan.x_offsets[token] = p.x_row(rows[pass]) * (p.num_inputs / 16);
    }
    __syncwarp();
    plan.index = tile.index, plan.first_unit = tile.first_unit, plan.num_tokens = tile.num_tokens;
#pragma unroll
    for (int group = 0; group < CONSUMERS; ++group) plan.rescales[group] = is_rescaled(shifts[group]);
    barrier_arrive(plans.full());
    if (tile.num_tokens <= 0) return;
  }
}

// Multiplies with the least N from LEAST to MOST that holds the tokens. The sums beyond become zeros only afterwards,
// so that a small N has their registers for its fragments.
template <int LEAST, int MOST, int STRIDE, bool RESCALES>
DEVICE void multiply_tile(const Operands& o, Ring& ring, u32 unit, int num_tokens, Sums<TOKENS>& sums) {
  if constexpr (LEAST < MOST) {
    constexpr int MIDDLE = (LEAST + MOST) / 2 / STRIDE * STRIDE;
    if (num_tokens <= MIDDLE) multiply_tile<LEAST, MIDDLE, STRIDE, RESCALES>(o, ring, unit, num_tokens, sums);
    else multiply_tile<MIDDLE + STRIDE, MOST, STRIDE, RESCALES>(o, ring, unit, num_tokens, sums);
  } else {
    constexpr int N = MOST, SPARE = CONSUMER_REGISTERS - N * PRODUCTS / 2;
    constexpr int STEP = SPARE >= 72 ? FRAGMENTS / 2 : 1;
    Sums<N> own = {};
    if constexpr (RESCALES) multiply_rescaled<N>(o, ring, 0, o.share.last, unit, own);
    else multiply<N, STEP>(o, ring, 0, o.share.last, own);
#pragma unroll
    for (int product = 0; product < PRODUCTS; ++product)
#pragma unroll
      for (int i = 0; i < TOKENS / 2; ++i) sums[product][i] = i < N / 2 ? own[product][i % (N / 2)] : 0;
  }
}

DEVICE void consume(const Problem& p, const Memory& m, Ring ring, Ring plans) {
  constexpr int LEAST = PRODUCTS == 1 ? 2 * GROUP : GROUP, RARE_STRIDE = 4 * GROUP;
  static_assert(FP4 || PRODUCTS == 1);
  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0), own_unit = group * PRODUCTS / 2;
  const int thread = threadIdx.x % (256 / PRODUCTS);
  const u8* const w_stages = m.weights + own_unit * UNIT_STAGE_BYTES;
  const Operands operands = {p, Share(p), shared_address(m.x), w_stages, thread};
  pdl_wait();
  for ([[maybe_unused]] int buffer = 0;; __syncwarp(), release(plans.empty()), plans.advance()) {
    plans.await_full();
    const Plan& plan = m.rest.plans[plans.stage];
    auto uniform = [](int value) { return __shfl_sync(~0u, value, 0); };
    const int num_tokens = uniform(plan.num_tokens), index = uniform(plan.index);
    const int unit = uniform(plan.first_unit) + own_unit, number = index * p.num_units + unit;
    if (num_tokens <= 0) return;
    if (unit >= p.num_units) {
      for (int block = 0; block < operands.share.last; ++block, ring.advance())
        ring.await_full(), release(ring.empty());
      continue;
    }
#if UNITS == CONSUMERS
    const UnitWriter writer(p, plan.columns, index, unit, thread);
#else
    const HalvesWriter writer(p, plan.columns, index, unit, thread);
#endif
    Sums<TOKENS> sums;
    if (FP4 || !uniform(plan.rescales[group]))
      multiply_tile<LEAST, TOKENS, GROUP, false>(operands, ring, number, num_tokens, sums);
    else if constexpr (!FP4)
      multiply_tile<RARE_STRIDE, TOKENS, RARE_STRIDE, true>(operands, ring, number, num_tokens, sums);
#if UNITS == CONSUMERS
    writer.store_all(sums, num_tokens);
#else
    writer.store_all(sums, num_tokens, m.rest.staging, buffer);
#endif
  }
}

extern "C" __global__ void __launch_bounds__(128 * (CONSUMERS + 1), 1)
    tiled_experts(const __grid_constant__ Problem p, const __grid_constant__ Exchange e) {
  extern __shared__ __align__(1024) u8 memory[];
  const Memory m(memory, p.stages);
  const Ring ring = {shared_address(m.rest.stage_barriers), p.stages};
  const Ring plans = {shared_address(m.rest.plan_barriers), PLANS};
  ring.init(1 + 32 * X_WARPS, 4 * CONSUMERS);
  plans.init(32, 4 * CONSUMERS);
  fence_barrier_init();
  if (!p.holds) pdl_trigger();
  __syncthreads();

  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0) - 4 * CONSUMERS, lane = threadIdx.x % 32;
  if (warp < 0) {
    grow_registers<CONSUMER_REGISTERS>();
    consume(p, m, ring, plans);
    if constexpr (COMBINE) {
      sync_threads(1, 128 * CONSUMERS);
      if (threadIdx.x < 32) finish_exchange(e, p.recv(), gridDim.x, true, lane);
    }
    return;
  }
  shrink_registers<PRODUCER_REGISTERS>();
  if (warp < X_WARPS) {
    stream_tokens(p, m, ring, plans, threadIdx.x - 128 * CONSUMERS);
  } else if (warp == 1) {
    if constexpr (DISPATCH) pdl_wait(), dispatch_tokens(e, p.recv(), lane);
  } else if (warp == 2) {
    stream_weights(p, e, ring, shared_address(m.weights), lane);
  } else {
    plan_tiles(p, e, m, plans, lane);
  }
}
