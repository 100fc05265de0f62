// Routed experts in NVFP4 that does not fold to MXFP4. It reads the weights as they are released.
//
// It multiplies with `mma.sync`, whose 16-row side is the weights.
//
// A lane loads a *piece* of each of its rows: 32 inputs, in 16 bytes with two scales. Four lanes make a *step* of 128
// inputs.
//
// A warp has 32 rows. SPLIT warps share those rows and take turns at the steps. The block widens each step's inputs
// once, into shared memory. They are fetched together with the weights, since a warp's loads return in order.
//
// Macros: GATED, K, LANE_EXPERTS (the experts over 32), GROUPS (of 8 tokens, the most in a tile), WARPS, SPLIT, AHEAD
// (steps in flight), BLOCKS (on an SM).
#include "gemm/nvfp4.cuh"

constexpr int PRODUCTS = 2;
constexpr int PIECES = K / 32, STEPS = (PIECES + 4 * SPLIT - 1) / (4 * SPLIT);  // a warp's
constexpr int OUTPUTS = (GATED ? 8 : 16) * PRODUCTS;                            // a warp's

DEVICE void multiply_add(float (&d)[4], const u32 (&a)[4], uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y));
}

// A step takes only 64 bytes of a row, so the next steps' come along as far as L2.
DEVICE uint4 load_codes(const uint4* source) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(source));
  return v;
}

struct Shared {
  union {
    uint4 x[2][SPLIT][GROUPS][4][32];  // by step's parity, part, group, word of codes and lane
    float4 sums[SPLIT > 1 ? WARPS : 1][GROUPS][PRODUCTS][32];
  };
  Column columns[8 * GROUPS];
};

DEVICE int piece_of(int step, int part) { return 4 * (step * SPLIT + part) + threadIdx.x % 4; }
DEVICE bool exists(int piece) { return PIECES % (4 * SPLIT) == 0 || piece < PIECES; }

// A lane's pieces of one step, two rows for each product.
struct Pieces {
  uint4 codes[2 * PRODUCTS];
  u32 scales[2 * PRODUCTS];
};

// A warp's rows of one expert. In a gated product, eight rows of the gate lie above their eight of the up projection.
// A warp past the last output repeats rows, and stores nothing.
struct Rows {
  const Problem& p;
  u32 first_row;  // the expert's
  int first_output, part;

  DEVICE int output(int i) const { return first_output + 8 * (GATED ? i / 2 : i); }
  DEVICE u32 row(int i) const { return first_row + min(output(i), p.width - 1) + (GATED ? i % 2 * p.width : 0); }

  DEVICE void fetch(Pieces& pieces, int step) const {
    const int piece = piece_of(step, part);
#pragma unroll
    for (int i = 0; i < 2 * PRODUCTS; ++i) {
      const u32 at = row(i) * PIECES + (exists(piece) ? piece : 0);
      pieces.codes[i] = load_codes(p.codes + at), pieces.scales[i] = exists(piece) ? __ldg(p.scales + at) : 0;
    }
  }
};

// Up to 8 GROUPS of an expert's pairs. Its last pair stands in for the places after it.
struct Tile {
  const int* pairs;
  int num_pairs;

  DEVICE int pair(int place) const { return __ldcg(pairs + min(place, num_pairs - 1)); }
};

// A step has inputs for N groups in each of SPLIT parts. The warps take turns at these, and a lane has one piece.
template <int N>
struct Inputs {
  static constexpr int TURNS = (N * SPLIT + WARPS - 1) / WARPS;
  uint4 halves[TURNS][2];

  static DEVICE int number(int turn) { return turn * WARPS + threadIdx.x / 32; }

  DEVICE void fetch(const Problem& p, const u32 (&offsets)[TURNS], int step) {
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      const int piece = piece_of(step, number(turn) % SPLIT);
      const uint4* source = p.x + offsets[turn] + 2 * (exists(piece) ? piece : 0);
      halves[turn][0] = halves[turn][1] = {};
      if (number(turn) < N * SPLIT) halves[turn][0] = __ldca(source), halves[turn][1] = __ldca(source + 1);
    }
  }

  DEVICE void publish(uint4 (&x)[SPLIT][GROUPS][4][32]) const {
#pragma unroll
    for (int i = 0; i < 4 * TURNS; ++i) {
      const int turn = i / 4, word = i % 4;
      if (number(turn) >= N * SPLIT) break;
      x[number(turn) % SPLIT][number(turn) / SPLIT][word][threadIdx.x % 32] = widen_inputs(halves[turn], word);
    }
  }
};

template <int N>
using Sums = float[N][PRODUCTS][4];

template <int N>
DEVICE void multiply_step(Sums<N>& sums, const Pieces& pieces, const uint4 (&x)[GROUPS][4][32]) {
  u32 scales[2 * PRODUCTS];
#pragma unroll
  for (int i = 0; i < 2 * PRODUCTS; ++i) scales[i] = widen_scales(pieces.scales[i]);
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    u32 a[2][PRODUCTS][4];
#pragma unroll
    for (int i = 0; i < 2 * PRODUCTS; ++i)
#pragma unroll
      for (int pair = 0; pair < 4; ++pair)
        a[pair / 2][i / 2][pair % 2 * 2 + i % 2] =
            widen_codes(word_of(pieces.codes[i], word), pair, half_twice(scales[i], word / 2));
#pragma unroll
    for (int group = 0; group < N; ++group) {
      const uint4 b = x[group][word][threadIdx.x % 32];
#pragma unroll
      for (int i = 0; i < 2 * PRODUCTS; ++i)
        multiply_add(sums[group][i % PRODUCTS], a[i / PRODUCTS][i % PRODUCTS],
                     i < PRODUCTS ? uint2{b.x, b.y} : uint2{b.z, b.w});
    }
  }
}

// The first of the warps that share rows gets their totals.
template <int N>
DEVICE void add_parts(Sums<N>& sums, Shared& shared) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < N * PRODUCTS; ++i) {
    const float* own = sums[i / PRODUCTS][i % PRODUCTS];
    shared.sums[warp][i / PRODUCTS][i % PRODUCTS][lane] = {own[0], own[1], own[2], own[3]};
  }
  __syncthreads();
  if (warp % SPLIT) return;
#pragma unroll
  for (int i = 0; i < N * PRODUCTS; ++i)
#pragma unroll
    for (int part = 1; part < SPLIT; ++part) {
      const float4 other = shared.sums[warp + part][i / PRODUCTS][i % PRODUCTS][lane];
      float* own = sums[i / PRODUCTS][i % PRODUCTS];
      own[0] += other.x, own[1] += other.y, own[2] += other.z, own[3] += other.w;
    }
}

template <int N>
DEVICE void store(const Rows& rows, int num_pairs, const Sums<N>& sums, const Shared& shared) {
  const Problem& p = rows.p;
#pragma unroll
  for (int product = 0; product < PRODUCTS; ++product) {
    const int output = rows.output(2 * product);
    const float2 scales = {p.global_scales[rows.row(2 * product)], p.global_scales[rows.row(2 * product + 1)]};
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) {
      const int place = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      if (place >= num_pairs || output >= p.width) continue;
      const Column column = shared.columns[place];
      const float* own = sums[i / 2][product];
      const u32 both = scaled({own[i % 2], own[i % 2 + 2]}, scales, column.scale);
      unsigned short* out = p.out + (u64)column.pair * p.width + output;
      if constexpr (GATED) *out = pack_bf16(swiglu(both, p.limit) * column.factor, 0);
      else out[0] = both, out[8] = both >> 16;
    }
  }
}

// Runs with as few groups as hold the tile.
template <int N>
DEVICE void run(const Rows& rows, const Tile& tile, Shared& shared) {
  if constexpr (N < GROUPS)
    if (tile.num_pairs > 8 * N) return run<N + 1>(rows, tile, shared);
  const Problem& p = rows.p;
  Pieces pieces[AHEAD];
  Inputs<N> x[AHEAD];
  u32 offsets[Inputs<N>::TURNS];
  const int own_pair = tile.pair(threadIdx.x);
#pragma unroll
  for (int turn = 0; turn < Inputs<N>::TURNS; ++turn)
    offsets[turn] = tile.pair(Inputs<N>::number(turn) / SPLIT * 8 + threadIdx.x % 32 / 4);
  rows.fetch(pieces[0], 0);
#pragma unroll
  for (u32& offset : offsets) offset = x_row(p, offset) * (2 * PIECES);
  const Column column = {own_pair, __ldcg(p.x_scales + x_row(p, own_pair)), __ldcg(p.factors + own_pair)};
#pragma unroll
  for (int step = 0; step < min(AHEAD, STEPS); ++step) {
    x[step].fetch(p, offsets, step);
    if (step) rows.fetch(pieces[step], step);
  }
  if (threadIdx.x < 8 * N) shared.columns[threadIdx.x] = {column.pair, column.scale / WIDENED_ONE, column.factor};

  Sums<N> sums = {};
#pragma unroll 1
  for (int first = 0; first < STEPS; first += AHEAD) {
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      const int step = first + i;
      if (STEPS % AHEAD && step >= STEPS) break;
      x[i].publish(shared.x[step % 2]);
      if (step + AHEAD < STEPS) x[i].fetch(p, offsets, step + AHEAD);
      __syncthreads();
      multiply_step<N>(sums, pieces[i], shared.x[step % 2][rows.part]);
      if (step + AHEAD < STEPS) rows.fetch(pieces[i], step + AHEAD);
    }
  }
  if constexpr (SPLIT > 1) add_parts<N>(sums, shared);
  if (rows.part == 0) store<N>(rows, tile.num_pairs, sums, shared);
  __syncthreads();
}

// The expert that is the `number`-th to have tokens, and how many. A whole warp asks.
DEVICE int2 find_expert(const Problem& p, int number, int lane) {
  if (gridDim.z == p.batch) return {number, __ldcg(p.counts + number)};  // each has a place
  int counts[LANE_EXPERTS], index = 0, count = 0;
#pragma unroll
  for (int i = 0; i < LANE_EXPERTS; ++i) counts[i] = 32 * i + lane < p.batch ? __ldcg(p.counts + 32 * i + lane) : 0;
#pragma unroll
  for (int i = 0; i < LANE_EXPERTS; ++i) {
    const u32 used = __ballot_sync(~0u, counts[i]);
    if (counts[i] && __popc(used & ((1u << lane) - 1)) == number) index = 32 * i + lane, count = counts[i];
    number -= __popc(used);
  }
  return {__reduce_max_sync(~0u, index), __reduce_max_sync(~0u, count)};
}

// Along x are an expert's tiles, along y its outputs, and along z the experts that have tokens.
extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS) nvfp4_experts(const __grid_constant__ Problem p) {
  __shared__ Shared shared;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  pdl_wait();
  pdl_trigger();
  const auto [index, count] = find_expert(p, blockIdx.z, lane);
  const int first_output = (blockIdx.y * (WARPS / SPLIT) + warp / SPLIT) * OUTPUTS + lane / 4;
  for (int first = 8 * GROUPS * blockIdx.x; first < count; first += 8 * GROUPS * gridDim.x) {
    Rows rows = {p, u32(index * p.width * (1 + GATED)), first_output, warp % SPLIT};
    asm volatile("" : "+r"(rows.first_output));  // or every size's addresses would be kept throughout
    run<1>(rows, {p.pairs + index * p.num_tokens + first, min(count - first, 8 * GROUPS)}, shared);
  }
}
