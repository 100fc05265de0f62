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

// Warpgroups that share a unit meet at their writer's barriers, so both must choose one size. A rescaled one might not.
static_assert(FP4 || PRODUCTS == 2);

constexpr int GROUP = 16;  // tokens
constexpr int PLANS = FP4 && PRODUCTS == 2 ? 4 : 2;
constexpr int X_WARPS = DISPATCH ? 1 : 2;
constexpr int CONSUMER_REGISTERS = CONSUMERS == 4 ? 104 : CONSUMERS == 3 ? 152 : FP4 ? 216 : 224;
constexpr int PRODUCER_REGISTERS = CONSUMERS == 4 ? 64 : CONSUMER_REGISTERS == 216 ? 72 : 56;

#if UNITS == CONSUMERS
using Writer = UnitWriter;
#else
using Writer = HalvesWriter;
#endif

struct Plan {
  Column columns[TOKENS];
  u32 x_rows[TOKENS];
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

// A block's tiles. Those with fewer than UNITS units are the cheapest, and so come after all others. Odd turns deal
// them to the blocks in reverse, since `TileRows` may put the tallest first.
struct Schedule {
  const Problem& p;
  const TileRows rows;
  u32 turn = 0;

  DEVICE Schedule(const Problem& p, const Exchange& e) : p(p), rows(p, e) {}

  DEVICE Tile next() {
    const u32 number = turn * gridDim.x + (turn % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    ++turn;
    if (number >= rows.num_rows * ((p.num_units + UNITS - 1) / UNITS)) return {};
    const u32 columns = p.num_units / UNITS, num_whole = rows.num_rows * columns;
    const bool is_whole = number < num_whole;
    const auto weight = rows.weight_of(is_whole ? number / columns : number - num_whole);
    const u32 num_rows = rows_of(weight.num_tokens);
    const auto [row, column] = is_whole ? place_of(number - weight.first_row * columns, num_rows, columns)
                                        : uint2{number - num_whole - weight.first_row, columns};
    const u32 num_groups = (weight.num_tokens + GROUP - 1) / GROUP;
    const int first = num_groups * row / num_rows * GROUP, last = num_groups * (row + 1) / num_rows * GROUP;
    return {weight.index, UNITS * (int)column, first, min(last, weight.num_tokens) - first, num_rows == 1};
  }
};

// Where the lists are settled, the ring fills while the kernel before still runs.
DEVICE void stream_weights(const Problem& p, const Exchange& e, Ring ring, u32 stages) {
  const Share share(p);
  Schedule schedule(p, e);
  int issued = 0;
  for (Tile tile = schedule.next(); tile.num_tokens > 0; tile = schedule.next()) {
    const int num_units = min(UNITS, p.num_units - tile.first_unit);
    const Unit last(p, tile.index, tile.first_unit + num_units - 1);
    const u32 record_bytes = (num_units - 1) * RECORD_BYTES + last.bytes(1);
#pragma unroll 1
    for (int block = 0; block < share.last; ++block, ring.advance()) {
      if (issued++ == ring.stages) pdl_wait();  // so that the bounded wait does not time that kernel
      const u32 target = stages + ring.stage * W_STAGE_BYTES, count = p.records_in(block);
      ring.await_empty();
      if (!elect_lane()) continue;
      barrier_arrive_expecting(ring.full(), count * record_bytes);
#pragma unroll
      for (int i = 0; i < UNITS; ++i) {
        const Unit unit(p, tile.index, tile.first_unit + i);
        if (i < num_units) unit.request(target + i * UNIT_STAGE_BYTES, block, count, ring.full(), tile.once);
      }
    }
  }
}

DEVICE void stream_tokens(const Problem& p, const Memory& m, Ring ring, Ring plans, int thread) {
  constexpr int ROWS = 4 * X_WARPS;
  pdl_wait();
  for (;; plans.advance()) {
    plans.await_full();
    const Plan& plan = m.rest.plans[plans.stage];
    const int num_tokens = __shfl_sync(~0u, plan.num_tokens, 0);
    if (num_tokens <= 0) return await_copies();
    u32 rows[TOKENS / ROWS];
#pragma unroll
    for (int pass = 0; pass < TOKENS / ROWS; ++pass) rows[pass] = plan.x_rows[thread / 8 + ROWS * pass];
    gather_tokens<ROWS>(p, Share(p), ring, shared_address(m.x), rows, num_tokens, thread);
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
      plan.x_rows[token] = p.x_row(rows[pass]);
    }
    __syncwarp();
    plan.index = tile.index, plan.first_unit = tile.first_unit, plan.num_tokens = tile.num_tokens;
#pragma unroll
    for (int group = 0; group < CONSUMERS; ++group) plan.rescales[group] = is_rescaled(shifts[group]);
    barrier_arrive(plans.full());
    if (tile.num_tokens <= 0) return;
  }
}

// One unit of a tile, or half of it, as its warpgroup sees it.
struct Job {
  const Operands& operands;
  const Writer& writer;
  u32 unit;  // in the whole batch
  int num_tokens;

  // Runs with the least N from LEAST to MOST that holds the tokens. Each N has an epilogue without branches.
  template <int LEAST, int MOST, int STRIDE, bool RESCALES>
  DEVICE void run(Ring& ring) const {
    if constexpr (LEAST < MOST) {
      constexpr int MIDDLE = (LEAST + MOST) / 2 / STRIDE * STRIDE;
      if (num_tokens <= MIDDLE) run<LEAST, MIDDLE, STRIDE, RESCALES>(ring);
      else run<MIDDLE + STRIDE, MOST, STRIDE, RESCALES>(ring);
    } else {
      constexpr int N = MOST;
      Sums<N> sums = {};
      if constexpr (RESCALES) multiply_rescaled<N>(operands, ring, 0, operands.share.last, unit, sums);
      else multiply<N>(operands, ring, 0, operands.share.last, sums);
      writer.store_all(sums);
    }
  }
};

DEVICE void consume(const Problem& p, const Memory& m, Ring ring, Ring plans) {
  constexpr int LEAST = PRODUCTS == 1 ? 6 * GROUP : FP4 ? GROUP : 2 * GROUP, RARE_STRIDE = TOKENS / 2;
  const int group = uniform(threadIdx.x / 128), own_unit = group * PRODUCTS / 2;
  const int thread = threadIdx.x % (256 / PRODUCTS);
  const Operands operands = {p, Share(p), shared_address(m.x), m.weights + own_unit * UNIT_STAGE_BYTES, thread};
  pdl_wait();
  for (;; plans.advance()) {
    plans.await_full();
    const Plan& plan = m.rest.plans[plans.stage];
    const int num_tokens = uniform(plan.num_tokens), index = uniform(plan.index);
    const int unit = uniform(plan.first_unit) + own_unit;
    if (num_tokens <= 0) break;
    if (unit < p.num_units) {
#if UNITS == CONSUMERS
      const Writer writer(p, plan.columns, index, unit, thread);
#else
      const Writer writer(p, plan.columns, index, unit, thread, m.rest.staging);
#endif
      const Job job = {operands, writer, u32(index * p.num_units + unit), num_tokens};
      if (FP4 || !uniform(plan.rescales[group])) job.run<LEAST, TOKENS, GROUP, false>(ring);
      else if constexpr (!FP4) job.run<RARE_STRIDE, TOKENS, RARE_STRIDE, true>(ring);
    } else {
      for (int block = 0; block < operands.share.last; ++block, ring.advance())
        ring.await_full(), release(ring.empty());
    }
    __syncwarp();
    release(plans.empty());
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
    stream_weights(p, e, ring, shared_address(m.weights));
  } else {
    plan_tiles(p, e, m, plans, lane);
  }
}
