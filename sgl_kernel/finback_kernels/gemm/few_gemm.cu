// The GEMM of a few tokens and a small weight, where latency is the whole cost. It reads the layout of tiles.py.
//
// A block has a *slab*: the 16 or 32 outputs that one warp has in `tiled_gemm.cu`, with all their inputs. So no sum
// leaves a block. Its warps share K, STEPS records each, and hold a dense weight in registers before the wait. The next
// launch may start at once, so a chain of these kernels fetches its weights several launches ahead.
//
// The four warps of a product must share its other operand. So that has a column for each of them and each token, and a
// warp keeps only its own.
//
// Weights are FP8, or FP4 for the routed experts' gate and up.
//
// Macros: GATED, LANE_EXPERTS and NORMS, as in `tiled_gemm.cu`; QUANTIZES (x is BF16), TOKENS (2, 4 or 8), PRODUCTS (of
// 16 outputs), WARPS, K.
#define A_IS_E5M2 LANE_EXPERTS
#include "gemm/few_gemm_inputs.cuh"
#include "gpu/wgmma.cuh"

constexpr bool FP4 = ROUTED;
constexpr int CODE_BYTES = FP4 ? 2048 : 4096, RECORD_BYTES = CODE_BYTES + 128 * FP4;
constexpr int PLANES = FP4 ? 1 : PRODUCTS;  // a lane's words of 16 bytes in a record
constexpr int BATCH = 4 / PRODUCTS;         // steps that are widened together
// An expert is known only after the wait, so it is multiplied as it arrives, with so many steps in flight.
constexpr int AHEAD = ROUTED ? 8 : STEPS;
static_assert(!ROUTED || (GATED && PRODUCTS == 2 && !QUANTIZES));

// `few_gemm.py` adds this up.
struct Shared {
  Inputs inputs;
  u32 shifts[WARPS][STEPS][8];               // of a slab that is rescaled
  float2 sums[WARPS][TOKENS][8 * PRODUCTS];  // of two consecutive outputs
};

struct Slab {
  int unit, quarter, first_product;

  DEVICE Slab(int number)
      : unit(number * PRODUCTS / 8), quarter(number * PRODUCTS / 2 % 4), first_product(number * PRODUCTS % 2) {}

  // The first of two consecutive outputs, for i below 8 * PRODUCTS.
  DEVICE int output(int i) const {
    return 128 * unit + 32 * quarter + i / PRODUCTS * 4 + (first_product + i % PRODUCTS) * 2;
  }
};

// A warp's share of a slab. Steps past the end of K repeat its last record, and meet zeros.
class Weights {
  const Problem& p;
  const Slab& slab;
  const u64 unit;  // in the whole batch
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  uint4 words[STEPS][PLANES];
  u32 exponents[STEPS];

  DEVICE int record(int step) const {
    return K == 32 * WARPS * STEPS ? warp * STEPS + step : min(warp * STEPS + step, K / 32 - 1);
  }
  DEVICE const u8* source(int step) const { return p.weights + (unit * (K / 32) + record(step)) * RECORD_BYTES; }

 public:
  DEVICE Weights(const Problem& p, const Slab& slab, int index)
      : p(p), slab(slab), unit(index * p.num_units + slab.unit) {}

  DEVICE void fetch(int first, int last) {
#pragma unroll
    for (int step = first; step < min(last, STEPS); ++step) {
      const uint4* codes = (const uint4*)source(step) + 128 * slab.first_product + 32 * slab.quarter + lane;
      const u32* trailer = (const u32*)(source(step) + CODE_BYTES);
#pragma unroll
      for (int plane = 0; plane < PLANES; ++plane) words[step][plane] = load_once(codes + 128 * plane);
      if constexpr (FP4) exponents[step] = load_once(trailer + 8 * slab.quarter + lane / 4);
    }
  }

  // The word of shifts of the i-th four outputs. It is 0 unless one of them is rescaled.
  DEVICE u32 shifts(int step, int i) const {
    return p.shifts[unit * (K >> p.shift_span) + 32 * (record(step) >> p.shift_span) + 8 * slab.quarter + i];
  }
  DEVICE u32 first_shifts() const { return p.shifts[unit * (K >> p.shift_span) + 8 * slab.quarter + lane % 8]; }

  DEVICE void widen(u32 (&a)[4], int step, int product) const {
    const uint4& own = words[step][product % PLANES];
    if constexpr (FP4) widen_fp4(a, &own.x, exponents[step], product);
    else a[0] = own.x, a[1] = own.y, a[2] = own.z, a[3] = own.w;
  }
};

using Sums = float[PRODUCTS][COLUMNS / 2];

DEVICE u64 tokens_at(u32 tiles, int step) {
  return swizzled_rows(tiles) + (step / 4 * TILE_BYTES + step % 4 * 32) / 16;
}

// A batch of fragments is widened while the tensor cores work on the one before.
DEVICE void multiply(Weights& weights, u32 tiles, Sums& sums) {
  u32 a[8][4];
#pragma unroll
  for (int first = 0; first < STEPS; first += BATCH) {
    const int count = PRODUCTS * min(BATCH, STEPS - first), turn = first / BATCH % 2 * 4;
#pragma unroll
    for (int i = 0; i < count; ++i) weights.widen(a[turn + i], first + i / PRODUCTS, i % PRODUCTS);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < count; ++i)
      wgmma(sums[i % PRODUCTS], a[turn + i], tokens_at(tiles, first + i / PRODUCTS), first + i / PRODUCTS > 0);
    wgmma_commit();
    weights.fetch(first + AHEAD, first + AHEAD + BATCH);
    if constexpr (FP4) wgmma_wait<1>();
  }
  wgmma_wait<0>();
}

// The same for a slab with a rescaled row: each record's product is scaled as it is added.
DEVICE void multiply_rescaled(const Weights& weights, const Slab& slab, const Shared& shared, u32 tiles, Sums& sums) {
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const u32 shifts = shared.shifts[threadIdx.x / 32][step][threadIdx.x % 32 / 4] >> 16 * slab.first_product;
    u32 a[PRODUCTS][4];
    Sums parts;
#pragma unroll
    for (int product = 0; product < PRODUCTS; ++product) weights.widen(a[product], step, product);
    wgmma_fence();
#pragma unroll
    for (int product = 0; product < PRODUCTS; ++product)
      wgmma(parts[product], a[product], tokens_at(tiles, step), false);
    wgmma_commit();
    wgmma_wait<0>();
#pragma unroll
    for (int product = 0; product < PRODUCTS; ++product) {
      pin(parts[product]);
#pragma unroll
      for (int i = 0; i < COLUMNS / 2; ++i) {
        const float factor = __uint_as_float((~shifts >> 8 * (2 * product + i / 2 % 2) & 127) << 23);
        sums[product][i] = parts[product][i] * factor + (step ? sums[product][i] : 0);
      }
    }
  }
}

DEVICE void share_sums(Shared& shared, Sums& sums) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll
  for (int product = 0; product < PRODUCTS; ++product) {
    pin(sums[product]);
#pragma unroll
    for (int i = 0; i < COLUMNS / 4; ++i) {
      const int column = i / 2 * 8 + lane % 4 * 2 + i % 2, at = i / 2 * 4 + i % 2;
      if (column / TOKENS == warp % 4)
        shared.sums[warp][column % TOKENS][lane / 4 * PRODUCTS + product] = {sums[product][at], sums[product][at + 2]};
    }
  }
}

// The thread that adds up two consecutive outputs of a token, and stores them.
struct Finisher {
  const Problem& p;
  int output, row, column;
  bool live;
  float2 weight_scales;
  float x_scale = 1, factor = 1;

  DEVICE Finisher(const Problem& p, const Slab& slab, const Share& share) : p(p) {
    column = threadIdx.x / (8 * PRODUCTS), output = slab.output(threadIdx.x % (8 * PRODUCTS));
    live = column < share.num_tokens && output < p.width * (1 + GATED);
    row = share.out_row(p, column);
    weight_scales = *(const float2*)(p.weight_scales + share.index * p.num_units * 128 + output);
  }

  // After the wait. An expert's columns are all the tokens, not its own alone.
  DEVICE void load_factors() {
    if constexpr (ROUTED) column = row / p.num_chosen, factor = __ldcg(p.factors + row);
    if constexpr (!QUANTIZES) x_scale = __ldcg(p.x_scales + (ROUTED ? column : row));
  }

  DEVICE void store(const Shared& shared) const {
    float2 totals[2] = {};
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) {
      const float2 part = shared.sums[warp][column][threadIdx.x % (8 * PRODUCTS)];
      const float scale = QUANTIZES ? shared.inputs.scales[warp][column] : 1;
      totals[warp % 2] = {totals[warp % 2].x + part.x * scale, totals[warp % 2].y + part.y * scale};
    }
    const u32 pair = scaled({totals[0].x + totals[1].x, totals[0].y + totals[1].y}, weight_scales, x_scale);
    unsigned short* out = p.out + row * p.width;
    if constexpr (GATED) out[output / 2] = pack_bf16(swiglu(pair, p.limit) * factor, 0);
    else *(u32*)(out + output) = pair;
  }
};

// Of this thread's warpgroup. The shuffle shows the compiler that it is the same throughout a warp.
DEVICE u32 own_tiles(const Shared& shared) {
  return shared_address(shared.inputs.tiles[__shfl_sync(~0u, threadIdx.x / 128, 0)]);
}

DEVICE void finish(Shared& shared, const Finisher& finisher, Sums& sums) {
  share_sums(shared, sums);
  __syncthreads();
  if (finisher.live) finisher.store(shared);
}

DEVICE void run_dense(const Problem& p, const Window& w, const Slab& slab, Shared& shared) {
  const int lane = threadIdx.x % 32;
  const Share share = Share::find(p);
  Weights weights(p, slab, share.index);
  const u32 first_shifts = weights.first_shifts(), tiles = own_tiles(shared);
  const Loader loader(p, w, shared.inputs, share.out_row(p, lane));
  Finisher finisher(p, slab, share);
  weights.fetch(0, STEPS);
  const bool is_rescaled = __any_sync(~0u, first_shifts);
  for (int i = lane; is_rescaled && i < 8 * STEPS; i += 32)
    shared.shifts[threadIdx.x / 32][i / 8][i % 8] = weights.shifts(i / 8, i % 8);

  pdl_wait();
  loader.load();
  finisher.load_factors();
  loader.await();
  __syncthreads();
  Sums sums;
  if (is_rescaled) multiply_rescaled(weights, slab, shared, tiles, sums);
  else multiply(weights, tiles, sums);
  finish(shared, finisher, sums);
}

// It loads all the tokens' rows while it learns which expert it has.
DEVICE void run_routed(const Problem& p, const Window& w, const Slab& slab, Shared& shared) {
  const Loader loader(p, w, shared.inputs, min((int)threadIdx.x % 32, p.num_tokens - 1));
  const u32 tiles = own_tiles(shared);
  pdl_wait();
  pdl_trigger();  // only now, which settles the lists for the down projection
  loader.load();
  const Share share = Share::find(p);
  loader.await();
  if (share.num_tokens == 0) return;
  __syncthreads();
  Weights weights(p, slab, share.index);
  Finisher finisher(p, slab, share);
  weights.fetch(0, AHEAD);
  finisher.load_factors();
  Sums sums;
  multiply(weights, tiles, sums);
  finish(shared, finisher, sums);
}

DEVICE void store_window(const Problem& p, const Window& w) {
  const int lane = threadIdx.x % 32;
  const WarpRow<2> gains(w.gain, w.width / 8, lane);
  pdl_wait();
#pragma unroll 1
  for (int token = threadIdx.x / 32; token < p.num_tokens; token += WARPS)
    store_window_row(w, (const uint4*)p.x + (token * (K + w.width) + K) / 8, gains, token, lane);
}

#if LANE_EXPERTS  // a name of its own, for profiles
#define few_gemm few_experts
#endif

// Along x are the slabs, after one block for the window if there is one. Along y are the weights of the batch, or the
// experts that have tokens.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 16 / WARPS)
    few_gemm(const __grid_constant__ Problem p, const __grid_constant__ Window w) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *(Shared*)memory;
  if constexpr (!ROUTED) pdl_trigger();
  if (NORMS && blockIdx.x == 0) return store_window(p, w);

  const Slab slab(blockIdx.x - NORMS);
  if constexpr (ROUTED) run_routed(p, w, slab, shared);
  else run_dense(p, w, slab, shared);
}
