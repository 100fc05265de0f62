// Both GEMMs of FP4 experts as narrow as TP leaves them, in one launch, for tiles of 8 tokens.
//
// A row of the grid is a *team*, with one expert's tile of tokens. Its blocks compute the gate and up projection as
// narrow blocks of `tiled_gemm.cu` do, meet, and then share the units of the down projection. Meanwhile their rings go
// on into that one's weights, and other teams keep the memory busy.
//
// Macros: LANE_EXPERTS, RECORDS (the expert's width over 32).
#define FP4 1
#define GATED 1
#define RAGGED 0
#define TOKENS 8
#define UNITS 1
#define CONSUMERS 1
#define EXCHANGE 0
#define HELD_CHUNKS 0
#define NORMS 0
#include "gemm/narrow_tile.cuh"
#include "gpu/meeting.cuh"

constexpr int CHUNKS = 4 * RECORDS;             // of 8 values, in a hidden row
constexpr int UNIT_STAGES = (RECORDS + 3) / 4;  // the last may have fewer than four records

// A block's part of the down projection.
struct Down {
  const Problem& p;
  const Tile& tile;
  const Memory& m;
  Ring ring;
  const int team_size = gridDim.x * gridDim.y, member = blockIdx.y * gridDim.x + blockIdx.x;
  const int first_unit = p.num_units * member / team_size, last_unit = p.num_units * (member + 1) / team_size;

  DEVICE void stream_weights() {
    for (int unit = first_unit; unit < last_unit; ++unit) {
      const u8* records = p.weights + ((u64)tile.index * p.num_units + unit) * RECORDS * RECORD_BYTES;
      for (int stage = 0; stage < UNIT_STAGES; ++stage, ring.advance()) {
        const u32 bytes = min(4, RECORDS - 4 * stage) * RECORD_BYTES;
        ring.await_empty();
        barrier_arrive_expecting(ring.full(), bytes);
        copy_bulk_once(shared_address(m.weights) + ring.stage * W_STAGE_BYTES, records + stage * UNIT_STAGE_BYTES,
                       bytes, ring.full());
      }
    }
  }

  // These stages have no tokens, but their barriers still count the warp that gathers them.
  DEVICE void skip_tokens() {
    for (int i = 0; i < UNIT_STAGES * (last_unit - first_unit); ++i, ring.advance())
      ring.await_empty(), barrier_arrive(ring.full());
  }

  // Leaves the team's hidden rows in `m.x`. Lane t has token t's row.
  DEVICE void quantize_hidden(int own_row) const {
    for (int token = threadIdx.x / 32; token < tile.num_tokens; token += 4) {
      const uint4* source = (const uint4*)p.x + __shfl_sync(~0u, own_row, token) * CHUNKS;
      const WarpRow<(CHUNKS + 31) / 32> row(source, CHUNKS, threadIdx.x % 32);
      m.x_scales[token] = row.quantize(m.x, token, UNIT_STAGES, threadIdx.x % 32);
    }
    fence_async_shared();
    sync_threads(1, 128);
  }

  // Two records are widened while the tensor cores work on the two before.
  DEVICE void multiply_unit(Sums<TOKENS>& sums) {
    const u64 x = swizzled_rows(shared_address(m.x));
    u32 a[4][2][4];
#pragma unroll
    for (int first = 0; first < RECORDS; first += 2) {
      const int last = min(first + 2, RECORDS);
      if (first % 4 == 0) ring.await_full();
#pragma unroll
      for (int i = first; i < last; ++i) {
        Record record;
        record.load(m.weights, ring.stage * W_STAGE_BYTES + i % 4 * RECORD_BYTES, threadIdx.x);
        record.widen(a[i % 4][0], 0), record.widen(a[i % 4][1], 1);
      }
      wgmma_fence();
#pragma unroll
      for (int i = first; i < last; ++i) {
        const u64 inputs = x + (i / 4 * X_STAGE_BYTES + i % 4 * 32) / 16;
        wgmma(sums[0], a[i % 4][0], inputs, i > 0), wgmma(sums[1], a[i % 4][1], inputs, i > 0);
      }
      wgmma_commit();
      if (last % 4 == 0 || last == RECORDS) release(ring.empty()), ring.advance();
      wgmma_wait<1>();
    }
    wgmma_wait<0>();
    pin(sums);
  }

  DEVICE void consume(u32* counter) {
    const int thread = threadIdx.x, own_row = tile.out_row(p, min(thread % 32, tile.num_tokens - 1));
    const float* scales = p.weight_scales + 128 * tile.index * p.num_units;
    if (thread < 4 * (last_unit - first_unit)) prefetch_to_l2(scales + 128 * first_unit + 32 * thread);
    sync_threads(1, 128);
    if (thread == 0) meet_blocks(counter, team_size);
    sync_threads(1, 128);
    quantize_hidden(own_row);
#pragma unroll 1
    for (int unit = first_unit; unit < last_unit; ++unit) {
      const UnitWriter writer(p, m.columns, tile.index, unit, thread);
      const int output = 128 * unit + first_output(thread);
      Sums<TOKENS> sums;
      multiply_unit(sums);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int token = token_of(i, thread), row = __shfl_sync(~0u, own_row, token);
        const uint2 outputs = writer.rounded(writer.sums_of(sums, i), m.x_scales[token]);
        if (token < tile.num_tokens && output < p.width) *(uint2*)(p.out + row * p.width + output) = outputs;
      }
    }
  }
};

// The grid is that of the gate and up projection `p`, and each team has one of the `counters`.
extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    narrow_experts(const __grid_constant__ Problem p, const __grid_constant__ Problem down, u32* counters) {
  extern __shared__ __align__(1024) u8 memory[];
  const Exchange no_exchange = {};
  const Memory m(memory, p.stages, p.stages, gridDim.x);
  const Ring ring = start_block(p, m);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const Share share(p);
  const Tile tile = own_tile(p, no_exchange);
  const int num_stages = share.last - share.first;
  Down second = {down, tile, m, {ring.barriers, p.stages, num_stages % p.stages, num_stages / p.stages % 2}};
  if (warp < 4) {
    consume(p, no_exchange, Window{}, share, tile, m, ring, OwnRow(nullptr, 0, lane));
    if (tile.num_tokens > 0) second.consume(counters + blockIdx.z);
  } else if (tile.num_tokens > 0 && warp == 4) {
    stream_tokens(p, no_exchange, share, tile, ring, shared_address(m.x), lane);
    second.skip_tokens();
  } else if (tile.num_tokens > 0 && lane == 0) {
    stream_weights(p, share, tile, ring, shared_address(m.weights));
    second.stream_weights();
  }
}
