// FP8 activations times FP8 or FP4 weights on Hopper, for dense GEMMs, output groups and routed experts.
//
// The weights are the 64-row side of the tensor core's product and the tokens its N side, so a few tokens waste
// nothing. They arrive in fragment order (see tiles.py), 128 outputs to a unit, and FP4 is widened to E5M2 in
// registers with its block's exponent added: no scale is left inside the loop. The rare FP8 unit whose scales are too
// far apart for that takes a slower loop, which rescales its sums from record to record.
//
// A block has one warp that streams weights, X_WARPS that gather token rows, and CONSUMERS warpgroups, each with one
// unit of outputs. A tile is TOKENS rows by CONSUMERS units. A cluster shares one tile by split-K, and adds its parts
// in rank order.
//
// Macros: FP4, GATED (SwiGLU on interleaved rows), LANE_EXPERTS (the routed experts over 32, or 0), RAGGED (K is no
// multiple of 128), TOKENS, CONSUMERS, EXCHANGE (the experts' tokens come from all ranks; see exchange.cuh),
// HELD_CHUNKS (if not 0, x is BF16 and a lane holds this many chunks of a row; see gemm_inputs.cuh), NORMS (x is the
// latents of `store_window`).
#define A_IS_E5M2 FP4
#include "exchange/combine.cuh"
#include "gemm/gemm_schedule.cuh"
#include "gpu/wgmma_fp8.cuh"

constexpr bool QUANTIZES = HELD_CHUNKS > 0;
static_assert(!QUANTIZES || (TOKENS == 8 && !GATED));
using OwnRow = WarpRow<QUANTIZES ? HELD_CHUNKS : 1>;
constexpr int X_WARPS = QUANTIZES ? NORMS : CONSUMERS;
constexpr int THREADS = WIDE ? 384 : 128 + 32 * (X_WARPS + 1 + DISPATCH);
constexpr int CODE_BYTES = FP4 ? 2048 : 4096;
constexpr int RECORD_BYTES = CODE_BYTES + (FP4 ? 128 : 0);  // one unit by 32 inputs; a stage holds four
constexpr u32 RESCALED = 0x80808080;                        // four shifts of 0, in rows that are rescaled
constexpr int X_STAGE_BYTES = TOKENS * 128;
constexpr int W_STAGE_BYTES = CONSUMERS * 4 * RECORD_BYTES;
constexpr int MAX_STAGES = 16;
constexpr int SHORT_TILE = ROUTED && TOKENS >= 128 ? TOKENS / 2 : TOKENS;  // an expert's last tile is often half empty

// What the epilogue needs of a token.
struct alignas(16) Column {
  unsigned short* out;  // null past the tile's tokens
  float scale, factor;
};

// The parts of shared memory, which `tiled_gemm.py` adds up.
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
        barriers((u64*)(columns + 2 * TOKENS)),
        x_scales((float*)(barriers + 2 * MAX_STAGES + 4)) {}
};

// The ring of stages, as one role walks it.
struct Ring {
  u32 barriers;
  int stages, stage = 0, parity = 0;
  DEVICE u32 full() const { return barriers + 8 * stage; }
  DEVICE u32 empty() const { return barriers + 8 * (MAX_STAGES + stage); }
  DEVICE void advance() {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

// Weights do not depend on the kernel before, so a dense GEMM fills its ring while that one still runs.
DEVICE void stream_weights(const Schedule& s, Ring ring, u32 stages, int lane) {
  const u64 unit_bytes = (u64)(s.p.num_inputs / 32) * RECORD_BYTES;
  int issued = 0;
  for (Tile tile = s.first; tile.num_tokens > 0; tile = s.after(tile)) {
    const u8* source = s.p.weights + ((u64)tile.index * s.p.num_units + tile.first_unit) * unit_bytes;
    const int units = WIDE ? min(2, s.p.num_units - tile.first_unit) : 1;
    for (int block = s.first_block; lane == 0 && block < s.last_block; ++block, ring.advance()) {
      if (issued++ == ring.stages) {
        const int last = min(4 * min(block + s.p.ahead, s.last_block), s.p.num_inputs / 32);
        if (!WIDE && s.p.ahead) prefetch_once(source + block * 4 * RECORD_BYTES, (last - 4 * block) * RECORD_BYTES);
        pdl_wait();  // so that the bounded wait does not time that kernel
      }
      barrier_wait(ring.empty(), ring.parity ^ 1);
      const u32 bytes = s.records_in(block) * RECORD_BYTES;
      barrier_arrive_expecting(ring.full(), units * bytes);
      for (int unit = 0; unit < units; ++unit) {
        const u32 target = stages + ring.stage * W_STAGE_BYTES + unit * 4 * RECORD_BYTES;
        const u8* records = source + unit * unit_bytes + block * 4 * RECORD_BYTES;
        if (s.p.once) copy_bulk_once(target, records, bytes, ring.full());
        else copy_bulk(target, records, bytes, ring.full());
      }
    }
    __syncwarp();
  }
}

// Rows past a tile's tokens keep stale bytes, which reach only their own, unstored, columns.
DEVICE void gather_tokens(const Schedule& s, Ring ring, u32 stages, int thread) {
  constexpr int ROWS = 4 * CONSUMERS, PASSES = TOKENS / ROWS;
  const int chunk = thread % 8, first_row = thread / 8;
  for (Tile tile = s.first; tile.num_tokens > 0; tile = s.after(tile)) {
    if constexpr (DISPATCH) s.e.await_rows(tile.index, s.p.batch);
    u32 offsets[PASSES];  // in chunks of 16 bytes
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass)
      offsets[pass] = s.out_row(tile, min(first_row + pass * ROWS, tile.num_tokens - 1));
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) offsets[pass] = s.x_row(offsets[pass]) * (s.p.num_inputs / 16);
    if (tile.number == s.first.number) pdl_wait();
    for (int block = s.first_block; block < s.last_block; ++block, ring.advance()) {
      const bool inside = chunk < 2 * s.records_in(block);
      const uint4* source = (const uint4*)s.p.x + (inside ? 8 * block + chunk : 0);
      u32 target = stages + ring.stage * X_STAGE_BYTES + first_row * 128 + (chunk ^ first_row) * 16;
      asm("" : "+l"(source), "+r"(target));  // or each copy's addresses are worked out from the start
      barrier_wait(ring.empty(), ring.parity ^ 1);
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        if (pass * ROWS < tile.num_tokens - first_row)
          copy_16((target ^ pass * ROWS % 8 * 16) + pass * ROWS * 128, source + offsets[pass], inside ? 16 : 0);
      }
      barrier_arrive_after_copies(ring.full());
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// A thread's part of one record, which holds its fragments of two products of 64 rows.
struct Record {
  uint4 words[2];
  u32 exponents;

  DEVICE void load(const u8* record, int thread) {
    words[0] = ((const uint4*)record)[thread];
    if constexpr (!FP4) words[1] = ((const uint4*)record)[128 + thread];
    if constexpr (FP4) exponents = ((const u32*)(record + CODE_BYTES))[thread / 4];
  }

  DEVICE void widen(u32 (&a)[4], int product, bool present) const {
    if constexpr (FP4) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        // The E5M2 codes of E2M1's eight magnitudes times 2^(exponent - 13).
        const u32 word = ((const u32*)words)[2 * product + half], sizes = word & 0x77777777;
        const u32 exponent = permute_bytes(exponents, 0, 0x4440 + 2 * product + half);
        const u32 low = 0x0A080400 + exponent * 0x04040400, high = 0x12100E0C + exponent * 0x04040404;
        a[half] = permute_bytes(low, high, sizes) | (word & 0x80808080);
        a[half + 2] = permute_bytes(low, high, sizes >> 16) | (word << 4 & 0x80808080);
      }
    } else {
      a[0] = words[product].x, a[1] = words[product].y, a[2] = words[product].z, a[3] = words[product].w;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = present ? a[i] : 0;
  }
};

using Sums = float[2][TOKENS / 2];

// Multiplies the tile's first N tokens. STEP fragments are widened while the tensor cores work on those before, and a
// stage is released once its last product is known to have ended.
template <int N>
DEVICE void multiply(const Schedule& s, Ring& ring, u32 x_stages, const u8* w_stages, int thread, Sums& sums) {
  constexpr int STEP = WIDE ? 1 : 4, PENDING = STEP == 1 ? 2 : 1;
  u32 a[8][4], finished = 0;
  for (int block = s.first_block; block < s.last_block; ++block, ring.advance()) {
    barrier_wait(ring.full(), ring.parity);
    if constexpr (!QUANTIZES) fence_async_shared();
    const u64 x = swizzled_rows(x_stages + (QUANTIZES ? block - s.first_block : ring.stage) * X_STAGE_BYTES);
    Record record;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      if (j % 2 == 0) record.load(w_stages + ring.stage * W_STAGE_BYTES + j / 2 * RECORD_BYTES, thread);
      record.widen(a[j], j % 2, j / 2 < s.records_in(block));
      if (j % STEP < STEP - 1) continue;
      wgmma_fence();
#pragma unroll
      for (int i = j + 1 - STEP; i <= j; ++i)
        wgmma_fp8((float(&)[N / 2])sums[i % 2], a[i], x + i / 2 * 2, i > 1 || block > s.first_block);
      wgmma_commit();
      wgmma_wait<PENDING>();
      if (j + 1 == PENDING * STEP && finished && thread % 32 == 0) barrier_arrive(finished);
    }
    finished = ring.empty();
  }
  wgmma_wait<0>();
  pin(sums[0]), pin(sums[1]);
  if (thread % 32 == 0) barrier_arrive(finished);
}

// Takes one product's sums from the scale of a record with the shifts `from` to that of one with the shifts `to`.
DEVICE void rescale(float (&sums)[TOKENS / 2], int product, u32 from, u32 to) {
  const u32 exponents = to + 0x7F7F7F7F - from;  // no byte of the result carries
  pin(sums);
#pragma unroll
  for (int i = 0; i < TOKENS / 2; ++i)
    sums[i] *= __uint_as_float(permute_bytes(exponents, 0, 0x4440 + 2 * product + i / 2 % 2) << 23);
  pin(sums);
}

// `multiply` for a unit with a row that is rescaled. One product's sums are rescaled while the tensor cores work on the
// other's. Such units are rare, so their shifts take no room in the ring: they are read from L2, a stage ahead.
DEVICE void multiply_rescaled(const Schedule& s, Ring& ring, u32 x_stages, const u8* w_stages, const u32* unit_shifts,
                              int thread, Sums& sums) {
  const int last_record = min(4 * s.last_block, s.p.num_inputs / 32) - 1;
  auto shifts_of = [&](int record) { return unit_shifts + 32 * (min(record, last_record) >> s.p.shift_span); };
  u32 ahead[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) ahead[i] = __ldg(shifts_of(4 * s.first_block + i) + thread / 4);
  for (int record = 4 * s.first_block + thread; record <= last_record; record += 128) prefetch_to_l2(shifts_of(record));
  __syncwarp();
  u32 a[8][4], finished = 0, shifts = RESCALED;
#pragma unroll
  for (int i = 0; i < TOKENS / 2; ++i) sums[0][i] = sums[1][i] = 0;
  for (int block = s.first_block; block < s.last_block; ++block, ring.advance()) {
    barrier_wait(ring.full(), ring.parity);
    if constexpr (!QUANTIZES) fence_async_shared();
    const u64 x = swizzled_rows(x_stages + (QUANTIZES ? block - s.first_block : ring.stage) * X_STAGE_BYTES);
    Record record;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const bool present = j / 2 < s.records_in(block);
      if (j % 2 == 0) record.load(w_stages + ring.stage * W_STAGE_BYTES + j / 2 * RECORD_BYTES, thread);
      record.widen(a[j], j % 2, present);
      const u32 next = present ? ahead[j / 2] | RESCALED : shifts;
      if (j % 2) ahead[j / 2] = __ldg(shifts_of(4 * block + 4 + j / 2) + thread / 4);
      wgmma_wait<1>();
      if (j == 1 && finished && thread % 32 == 0) barrier_arrive(finished);
      rescale(sums[j % 2], j % 2, shifts, next);
      if (j % 2) shifts = next;
      wgmma_fence();
      wgmma_fp8(sums[j % 2], a[j], x + j / 2 * 2, true);
      wgmma_commit();
    }
    finished = ring.empty();
  }
  wgmma_wait<0>();
  if (thread % 32 == 0) barrier_arrive(finished);
  rescale(sums[0], 0, shifts, RESCALED), rescale(sums[1], 1, shifts, RESCALED);
}

DEVICE uint2 scaled(float4 sums, float4 scales, float scale) {
  return {pack_bf16(sums.x * scales.x * scale, sums.y * scales.y * scale),
          pack_bf16(sums.z * scales.z * scale, sums.w * scales.w * scale)};
}

// Stores a thread's four consecutive outputs of one token.
DEVICE void store(const Problem& p, const Column column, u32 output, float4 scales, float4 sums) {
  const bool live = column.out;
  const auto [first, second] = scaled(sums, scales, column.scale);
  __builtin_assume(__isGlobal(column.out));  // or each store would hold up the next column's load
  if constexpr (GATED) {
    auto swiglu = [&](u32 pair) {
      const float gate = fminf(low_bf16(pair), p.limit), up = fminf(fmaxf(high_bf16(pair), -p.limit), p.limit);
      return __fdividef(gate, 1 + power_of_two(gate * -1.4426950409f)) * up * column.factor;
    };
    const u32 hidden = pack_bf16(swiglu(first), swiglu(second));
    if (live && output < 2 * p.width) *(u32*)(column.out + output / 2) = hidden;
  } else {
    if (live && output < p.width) *(uint2*)(column.out + output) = {first, second};
  }
}

// A thread's outputs for the i-th of its TOKENS / 4 tokens, and that token's place in the tile.
DEVICE float4 sums_of(const Sums& sums, int i) {
  const int at = i / 2 * 4 + i % 2;
  return {sums[0][at], sums[0][at + 2], sums[1][at], sums[1][at + 2]};
}
DEVICE int token_of(int i, int thread) { return i / 2 * 8 + thread % 4 * 2 + i % 2; }

// Each warp deals its sums out to the same warp of the cluster's blocks, then adds and stores those that it gets.
// Given the cluster's size as SPLIT, it overlaps the loads of a thread's tokens: 0.5 us for a tile of 64.
template <int SPLIT = 0>
DEVICE void add_and_store(const Problem& p, const Memory& m, const Column* columns, int output, float4 scales,
                          const Sums& sums, int thread) {
  const int split = SPLIT ? SPLIT : gridDim.x, warp = thread / 32, first = (blockIdx.x + 2 * warp) % split;
  const u32 barrier = shared_address(m.barriers + 2 * MAX_STAGES + warp);
  if (thread % 32 == 0) barrier_arrive_expecting(barrier, (TOKENS / 4 - first + split - 1) / split * split * 512);
  int owner = (8 * split - 2 * warp) % split, turn = 0;
  u32 target = shared_address(m.parts + 128 * blockIdx.x + thread);
#pragma unroll
  for (int i = 0; i < TOKENS / 4; ++i) {
    send_cluster(cluster_address(target, owner), sums_of(sums, i), cluster_address(barrier, owner));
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
    store(p, columns[token_of(base + first, thread)], output, scales, total);
  }
}

// Sends a tile's outputs to their tokens' ranks.
DEVICE void combine(const Problem& p, const Column* columns, int unit, float4 scales, const Sums& sums, int group,
                    int thread) {
  RunWriter writer(group, thread);
#pragma unroll
  for (int i = 0; i < TOKENS / 4; ++i) {
    const int token = token_of(i, thread);
    writer.put(token % 8, scaled(sums_of(sums, i), scales, columns[token].scale));
    if (i % 2) writer.flush(columns[i / 2 * 8 + thread / 16].out, unit, p.width);
  }
}

// Leaves the codes of this block's share of its tile's rows in `m.x`, and their scales in `m.x_scales`.
// Lane t of each warp has token t's row.
DEVICE void quantize_tokens(const Schedule& s, const Memory& m, int row, const OwnRow& gains) {
  const int lane = threadIdx.x % 32, first = 16 * s.first_block;
  const int num_chunks = min(16 * s.last_block, s.p.num_inputs / 8) - first;
  for (int token = threadIdx.x / 32; token < s.first.num_tokens; token += 4) {
    OwnRow held(s.bf16_row(__shfl_sync(~0u, row, token)) + first, num_chunks, lane);
    if constexpr (NORMS) held.norm(gains, num_chunks, s.w.eps);
    m.x_scales[token] = held.quantize(m.x, token, s.last_block - s.first_block, lane);
  }
  fence_async_shared();
  sync_threads(1, 128);
}

DEVICE void consume(const Schedule& s, const Memory& m, Ring ring, const OwnRow& gains) {
  const Problem& p = s.p;
  const int group = WIDE ? __shfl_sync(~0u, threadIdx.x / 128, 0) : 0, thread = threadIdx.x % 128;
  const int token = QUANTIZES ? thread % 32 : threadIdx.x;
  auto own_row = [&](const Tile& tile) { return token < tile.num_tokens ? s.out_row(tile, token) : 0; };
  auto shifts_of = [&](const Tile& tile) {
    const u64 unit = tile.index * p.num_units + min(tile.first_unit + group, p.num_units - 1);
    return p.shifts + unit * (p.num_inputs >> p.shift_span);
  };
  auto first_shifts = [&](const Tile& tile) { return !FP4 && tile.num_tokens > 0 ? shifts_of(tile)[thread % 32] : 0; };
  Tile next = s.first;
  int next_row = own_row(next), buffer = 0;
  u32 next_shifts = first_shifts(next);
  pdl_wait();
  if (p.holds) pdl_trigger();
  while (next.num_tokens > 0) {
    const Tile tile = next;
    if constexpr (QUANTIZES) quantize_tokens(s, m, next_row, gains);
    Column* columns = m.columns + (buffer ^= 1) * TOKENS;
    const int unit = tile.first_unit + group, output = 128 * unit + thread / 4 * 4;
    const float4 scales =
        ((const float4*)p.weight_scales)[(tile.index * p.num_units + min(unit, p.num_units - 1)) * 32 + thread / 4];
    Column own = {};
    if constexpr (DISPATCH) s.e.await_rows(tile.index, p.batch);
    if (const int row = next_row; threadIdx.x < tile.num_tokens) {
      own = {s.destination(row), QUANTIZES ? 1.0f : p.x_scales[s.x_row(row)], ROUTED && GATED ? p.factors[row] : 1.0f};
    }
    __syncwarp();
    const bool is_rescaled = !FP4 && __any_sync(~0u, next_shifts & RESCALED);
    next = s.after(tile);  // a tile ahead, so that no product waits for these loads
    next_row = own_row(next), next_shifts = first_shifts(next);

    Sums sums;
    __syncwarp();
    const u8* w_stages = m.weights + group * 4 * RECORD_BYTES;
    if (is_rescaled) multiply_rescaled(s, ring, shared_address(m.x), w_stages, shifts_of(tile), thread, sums);
    else if (SHORT_TILE < TOKENS && __any_sync(~0u, tile.num_tokens <= SHORT_TILE))
      multiply<SHORT_TILE>(s, ring, shared_address(m.x), w_stages, thread, sums);
    else multiply<TOKENS>(s, ring, shared_address(m.x), w_stages, thread, sums);
    if constexpr (QUANTIZES) {  // each block of a cluster has scales of its own
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i / 4][i % 4] *= m.x_scales[token_of(i % 2, thread)];
    }

    if (threadIdx.x < TOKENS) columns[threadIdx.x] = own;
    sync_threads(1, 128 * CONSUMERS);
    if constexpr (COMBINE) {
      combine(p, columns, unit, scales, sums, group, thread);
      continue;
    }
    if constexpr (!WIDE && TOKENS > 16) {
      if (gridDim.x == 2) return add_and_store<2>(p, m, columns, output, scales, sums, thread);
      if (gridDim.x == 4) return add_and_store<4>(p, m, columns, output, scales, sums, thread);
    }
    if (!WIDE && gridDim.x > 1) return add_and_store(p, m, columns, output, scales, sums, thread);
#pragma unroll
    for (int i = 0; i < TOKENS / 4; ++i) store(p, columns[token_of(i, thread)], output, scales, sums_of(sums, i));
  }
}

DEVICE void store_window(const Schedule& s, int lane) {
  if (blockIdx.z > 0 || blockIdx.y >= s.p.num_tokens) return;
  const WarpRow<2> gains(s.w.gain, s.w.width / 8, lane);
  pdl_wait();
  for (int token = blockIdx.y; token < s.p.num_tokens; token += gridDim.y)
    store_window_row(s.w, s.bf16_row(token) + s.p.num_inputs / 8, gains, token, lane);
}

constexpr int MIN_BLOCKS = WIDE ? 1 : TOKENS > 16 ? 2 : DISPATCH || NORMS ? 3 : 4;

#if LANE_EXPERTS  // a name of its own, for profiles
#define tiled_gemm tiled_experts
#endif

// The grid's x is the cluster.
extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    tiled_gemm(const __grid_constant__ Problem p, const __grid_constant__ Exchange e,
               const __grid_constant__ Window w) {
  extern __shared__ __align__(1024) u8 memory[];
  const int blocks = (p.num_inputs + 127) / 128, split = WIDE ? 1 : gridDim.x, lane = threadIdx.x % 32;
  // Asked for first, so that they do not queue behind the weights.
  const OwnRow gains(w.query_gain, NORMS && threadIdx.x < 32 * p.num_tokens ? p.num_inputs / 8 : 0, lane);
  const Memory m(memory, QUANTIZES ? (blocks + split - 1) / split : p.stages, p.stages, split);

  const Ring ring = {shared_address(m.barriers), p.stages};
  if (threadIdx.x < p.stages) {
    barrier_init(ring.full() + 8 * threadIdx.x, QUANTIZES ? 1 : 1 + 32 * X_WARPS);
    barrier_init(ring.empty() + 8 * threadIdx.x, 4 * CONSUMERS);
  }
  if (threadIdx.x < 4) barrier_init(shared_address(m.barriers + 2 * MAX_STAGES + threadIdx.x), 1);
  fence_barrier_init();
  if (!p.holds) pdl_trigger();
  split > 1 ? cluster_sync() : __syncthreads();

  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0) - 4 * CONSUMERS;
  if (warp < 0) {
    if constexpr (WIDE) grow_registers<216>();
    const Schedule s(p, e, w);
    consume(s, m, ring, gains);
    if constexpr (COMBINE) {
      sync_threads(1, 128 * CONSUMERS);
      if (threadIdx.x < 32) finish_exchange(e, p.recv(), gridDim.y * gridDim.z, s.first.num_tokens > 0, lane);
    }
    return;
  }
  if constexpr (WIDE) shrink_registers<72>();
  if (warp > X_WARPS) {
    if constexpr (DISPATCH) pdl_wait(), dispatch_tokens(e, p.recv(), lane);
    return;
  }
  const Schedule s(p, e, w);
  if (warp == X_WARPS) stream_weights(s, ring, shared_address(m.weights), lane);
  else if constexpr (NORMS) store_window(s, lane);
  else if constexpr (!QUANTIZES) gather_tokens(s, ring, shared_address(m.x), threadIdx.x - 128 * CONSUMERS);
}
