// The blocks of `tiled_gemm.cu` for a dense GEMM of many tokens. They stay resident, and take tiles in turn.
//
// Shared memory's bandwidth bounds such a GEMM. A weight passes through it twice, on its way to registers, and a token
// once and then once for each 64 outputs. So the cheapest tile is one unit by many tokens, of which two warpgroups take
// half the outputs each. One thread streams the weights, and one the tokens.
#pragma once
#include "gemm/gemm_outputs.cuh"
#include "gemm/gemm_rescaling.cuh"
#include "gpu/tensor_map.cuh"

// The tensor cores cut their running sums short. So each RUN of stages has sums of its own, unless RUN is 0, and
// those are added in float32. That doubles their registers.
constexpr bool PROMOTES = RUN > 0;
constexpr bool BORROWS_REGISTERS = TOKENS * (1 + PROMOTES) > 208;

// The parts of shared memory, which `tilings.py` adds up.
struct Memory {
  struct Rest {
    HalvesWriter::Staging staging;
    Column columns[256];
    u64 barriers[2 * MAX_STAGES];
  };
  u8 *x, *weights;
  Rest& rest;

  DEVICE Memory(u8* start, int num_stages)
      : x(start), weights(x + num_stages * X_STAGE_BYTES), rest(*(Rest*)(weights + num_stages * W_STAGE_BYTES)) {}
};

// The block's tile of this turn.
DEVICE Tile tile_of(const Problem& p, int turn) {
  const u32 number = turn * gridDim.x + blockIdx.x, num_rows = rows_of(p.num_tokens);
  const u32 index = number / (num_rows * p.num_units);
  if (index >= p.batch) return {};
  const auto [row, unit] = place_of(number - index * num_rows * p.num_units, num_rows, p.num_units);
  return {(int)index, (int)unit, (int)row * TOKENS, min(TOKENS, p.num_tokens - (int)row * TOKENS)};
}

// Weights do not depend on the kernel before, so the ring fills with them while that one still runs.
DEVICE void stream_weights(const Problem& p, Tile tile, Ring ring, u32 stages) {
  const Share share(p);
  for (int turn = 0, issued = 0; tile.num_tokens > 0; tile = tile_of(p, ++turn)) {
    const Unit unit(p, tile.index, tile.first_unit);
    for (int block = 0; block < share.last; ++block, ring.advance()) {
      if (issued++ == ring.stages) pdl_wait();  // so that the bounded wait does not time that kernel
      ring.await_empty();
      barrier_arrive_expecting(ring.full(), unit.bytes(p.records_in(block)));
      unit.request(stages + ring.stage * W_STAGE_BYTES, block, p.records_in(block), ring.full(), false);
    }
  }
}

DEVICE void stream_tokens(const Problem& p, const TensorMap& x, Tile tile, Ring ring, u8* stages) {
  const Share share(p);
  pdl_wait();
  for (int turn = 0; tile.num_tokens > 0; tile = tile_of(p, ++turn)) {
    for (int block = 0; block < share.last; ++block, ring.advance()) {
      const int column = (tile.index * p.num_inputs + 128 * block) / 2;
      ring.await_empty();
      barrier_arrive_expecting(ring.full(), X_STAGE_BYTES);
      load_box(stages + ring.stage * X_STAGE_BYTES, x, tile.first_token, column, ring.full());
    }
  }
}

DEVICE void consume(const Problem& p, const Exchange& e, Tile next, const Memory& m, Ring ring) {
  const int thread = threadIdx.x;
  const Operands operands = {p, Share(p), shared_address(m.x), m.weights, thread};
  auto unit_of = [&](const Tile& tile) { return tile.index * p.num_units + tile.first_unit; };
  u32 next_shifts = first_shifts(p, unit_of(next), thread / 128);
  pdl_wait();
  for (int turn = 0; next.num_tokens > 0;) {
    const Tile tile = next;
    const HalvesWriter writer(p, m.rest.columns, tile.index, tile.first_unit, thread, m.rest.staging);
    const Column own = thread < tile.num_tokens ? column_of(p, e, tile.out_row(p, thread)) : Column{};
    __syncwarp();
    const bool rescales = is_rescaled(next_shifts);
    next = tile_of(p, ++turn);  // a tile ahead, so that no product waits for its shifts
    next_shifts = first_shifts(p, unit_of(next), thread / 128);

    Sums<TOKENS> totals = {};
    auto multiply_run = [&](int first, int last, Sums<TOKENS>& sums) {
      if (rescales) multiply_rescaled<TOKENS>(operands, ring, first, last, unit_of(tile), sums);
      else multiply<TOKENS>(operands, ring, first, last, sums);
    };
    if constexpr (!PROMOTES) multiply_run(0, operands.share.last, totals);
    for (int first = 0; PROMOTES && first < operands.share.last; first += RUN) {
      Sums<TOKENS> sums = {};
      multiply_run(first, min(first + RUN, operands.share.last), sums);
#pragma unroll
      for (int i = 0; i < TOKENS / 2; ++i) totals[0][i] += sums[0][i];
    }

    m.rest.columns[thread] = own;
    writer.store_all(totals, tile.num_tokens);
  }
}

extern "C" __global__ void __launch_bounds__(384, 1)
    tiled_gemm(const __grid_constant__ Problem p, const __grid_constant__ Exchange e,
               const __grid_constant__ TensorMap x) {
  extern __shared__ __align__(1024) u8 memory[];
  if (threadIdx.x == 256) prefetch_map(x);
  const Memory m(memory, p.stages);
  const Ring ring = {shared_address(m.rest.barriers), p.stages};
  ring.init(2, 8);
  fence_barrier_init();
  pdl_trigger();
  const Tile first = tile_of(p, 0);
  __syncthreads();

  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0) - 8;
  if (warp < 0) {
    if constexpr (BORROWS_REGISTERS) grow_registers<PROMOTES ? 240 : 232>();
    consume(p, e, first, m, ring);
    return;
  }
  if constexpr (BORROWS_REGISTERS) shrink_registers<PROMOTES ? 24 : 40>();
  if (threadIdx.x % 32 > 0) return;
  if (warp == 0) stream_tokens(p, x, first, ring, m.x);
  if (warp == 1) stream_weights(p, first, ring, shared_address(m.weights));
}
