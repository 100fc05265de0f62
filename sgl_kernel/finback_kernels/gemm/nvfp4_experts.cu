// Routed experts in NVFP4 that does not fold to MXFP4. It reads the weights as they are released.
//
// A code times its E4M3 scale has six significant bits, which FP8 cannot hold and FP16 can. So both operands are
// widened to FP16 in registers, exactly, for `mma.sync`. The weights are the 16-row side of its products.
//
// A lane loads a *piece* of each of its rows: 32 inputs, in 16 bytes with two scales. Four lanes make a *step* of 128
// inputs. A product does not care in which order it meets its inputs, so each operand is paired as is cheapest.
//
// A warp has PRODUCTS times 16 rows. SPLIT warps share those rows and take turns at the steps.
//
// Macros: GATED, K, GROUPS (of 8 tokens, the most in a tile), PRODUCTS, WARPS, SPLIT, AHEAD (steps in flight).
#include "gemm/fragments.cuh"

constexpr int PIECES = K / 32, STEPS = (PIECES + 4 * SPLIT - 1) / (4 * SPLIT);  // a warp's
constexpr int OUTPUTS = (GATED ? 8 : 16) * PRODUCTS;                            // a warp's
constexpr float WIDENED_ONE = 0x1p-7f;  // codes come out 2^14 too small, and scales are made 2^7 larger

struct Problem {
  const uint4* codes;
  const unsigned short* scales;
  const float* global_scales;
  const uint4* x;
  const float* x_scales;
  unsigned short* out;
  const int *counts, *pairs;
  const float* factors;
  int num_tokens, batch, width, num_chosen;
  float limit;
};

DEVICE u32 multiply_halves(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Four E4M3 values as two pairs in FP16.
DEVICE uint2 widen_e4m3(u32 bytes) {
  uint2 pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(bytes));
  return pairs;
}

// Of a word's eight codes, 0 and 4, 1 and 5, 2 and 6, or 3 and 7, each times `scale`.
DEVICE u32 widen_codes(u32 word, int pair, u32 scale) {
  const u32 signs = pair % 2 ? word : word << 4, sizes = pair % 2 ? word >> 3 : word << 1;
  u32 bytes;  // each has FP16's sign, and the low end of its exponent, with stray bits between
  asm("lop3.b32 %0, 0x80808080, %1, %2, 0xCA;" : "=r"(bytes) : "r"(signs), "r"(sizes));
  return multiply_halves((pair < 2 ? bytes << 8 : bytes) & 0x8E008E00, scale);
}

DEVICE void multiply_add(float (&d)[4], const u32 (&a)[4], uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y));
}

DEVICE u32 word_of(const uint4& v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

// A lane's pieces of one step, two rows for each product.
struct Pieces {
  uint4 codes[2 * PRODUCTS];
  u32 scales[2 * PRODUCTS];
};

// A warp's rows of one expert. In a gated product, eight rows of the gate lie above their eight of the up projection.
struct Rows {
  const Problem& p;
  u64 first_row;  // the expert's
  int first_output, part, lane;

  DEVICE int output(int i) const { return first_output + 8 * (GATED ? i / 2 : i) + lane / 4; }
  DEVICE u64 row(int i) const { return first_row + min(output(i), p.width - 1) + (GATED ? i % 2 * p.width : 0); }
  DEVICE int piece(int step) const { return 4 * (step * SPLIT + part) + lane % 4; }
  DEVICE bool has(int step) const { return PIECES % (4 * SPLIT) == 0 || piece(step) < PIECES; }

  DEVICE void fetch(Pieces& pieces, int step) const {
#pragma unroll
    for (int i = 0; i < 2 * PRODUCTS; ++i) {
      const u64 at = row(i) * PIECES + (has(step) ? piece(step) : 0);
      pieces.codes[i] = load_once(p.codes + at);
      pieces.scales[i] = has(step) ? __ldg(p.scales + at) : 0;
    }
  }
};

// A lane's piece of one token in each of N groups.
template <int N>
struct Inputs {
  uint4 halves[N][2];

  DEVICE void fetch(const uint4* const (&tokens)[N], int piece) {
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) halves[i / 2][i % 2] = __ldca(tokens[i / 2] + 2 * piece + i % 2);
  }

  // The inputs that meet two pairs of a word of codes: the first two, or the last two.
  DEVICE uint2 widen(int group, int word, int half) const {
    const uint4& own = halves[group][word / 2];
    const u32 low = word_of(own, word % 2 * 2), high = word_of(own, word % 2 * 2 + 1);
    return widen_e4m3(permute_bytes(low, high, half ? 0x7362 : 0x5140));
  }
};

template <int N>
DEVICE void multiply_step(float (&sums)[N][PRODUCTS][4], const Pieces& pieces, const Inputs<N>& x) {
  u32 scales[2 * PRODUCTS];
#pragma unroll
  for (int i = 0; i < 2 * PRODUCTS; ++i) scales[i] = multiply_halves(widen_e4m3(pieces.scales[i]).x, 0x58005800);
#pragma unroll
  for (int turn = 0; turn < 8; ++turn) {
    const int word = turn / 2, half = turn % 2;
    u32 a[PRODUCTS][4];
#pragma unroll
    for (int i = 0; i < 2 * PRODUCTS; ++i) {
      u32 scale;
      if (word < 2) asm("{ .reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l}; }" : "=r"(scale) : "r"(scales[i]));
      else asm("{ .reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h}; }" : "=r"(scale) : "r"(scales[i]));
      a[i / 2][i % 2] = widen_codes(word_of(pieces.codes[i], word), 2 * half, scale);
      a[i / 2][i % 2 + 2] = widen_codes(word_of(pieces.codes[i], word), 2 * half + 1, scale);
    }
#pragma unroll
    for (int group = 0; group < N; ++group) {
      const uint2 b = x.widen(group, word, half);
#pragma unroll
      for (int product = 0; product < PRODUCTS; ++product) multiply_add(sums[group][product], a[product], b);
    }
  }
}

// Up to 8 GROUPS of an expert's pairs. Its last pair stands in for the places after it.
struct Tile {
  const int* pairs;
  int num_pairs;

  DEVICE int pair(int place) const { return __ldcg(pairs + min(place, num_pairs - 1)); }
};

DEVICE int x_row(const Problem& p, int pair) { return GATED ? pair / p.num_chosen : pair; }

using Parts = float4[WARPS][GROUPS][PRODUCTS][32];

// The warps that share rows take turns at adding up a group's product, and storing it.
template <int N>
DEVICE void store(const Rows& rows, const Tile& tile, const float (&sums)[N][PRODUCTS][4], Parts& parts) {
  const Problem& p = rows.p;
  const int warp = threadIdx.x / 32, lane = rows.lane;
#pragma unroll
  for (int i = 0; i < N * PRODUCTS; ++i) {
    const float* own = sums[i / PRODUCTS][i % PRODUCTS];
    parts[warp][i / PRODUCTS][i % PRODUCTS][lane] = {own[0], own[2], own[1], own[3]};
  }
  __syncthreads();
#pragma unroll
  for (int turn = 0; turn < (2 * N * PRODUCTS + SPLIT - 1) / SPLIT; ++turn) {
    const int i = turn * SPLIT + rows.part, group = i / 2 / PRODUCTS, product = i / 2 % PRODUCTS;
    const int place = 8 * group + lane % 4 * 2 + i % 2, output = rows.output(2 * product);
    if (group >= N || place >= tile.num_pairs || output >= p.width) continue;
    float2 total = {};
#pragma unroll
    for (int other = 0; other < SPLIT; ++other) {
      const float2 part = ((const float2*)&parts[warp - rows.part + other][group][product][lane])[i % 2];
      total = {total.x + part.x, total.y + part.y};
    }
    const int pair = tile.pair(place);
    const float2 scales = {p.global_scales[rows.row(2 * product)], p.global_scales[rows.row(2 * product + 1)]};
    const u32 both = scaled(total, scales, __ldcg(p.x_scales + x_row(p, pair)) / WIDENED_ONE);
    unsigned short* out = p.out + (u64)pair * p.width + output;
    if constexpr (GATED) *out = pack_bf16(swiglu(both, p.limit) * __ldcg(p.factors + pair), 0);
    else out[0] = both, out[8] = both >> 16;
  }
  __syncthreads();
}

// Runs with as few groups as hold the tile.
template <int N>
DEVICE void run(const Rows& rows, const Tile& tile, Parts& parts) {
  if constexpr (N < GROUPS)
    if (tile.num_pairs > 8 * N) return run<N + 1>(rows, tile, parts);
  Pieces pieces[AHEAD];
#pragma unroll
  for (int step = 0; step < min(AHEAD, STEPS); ++step) rows.fetch(pieces[step], step);
  const uint4* tokens[N];
#pragma unroll
  for (int group = 0; group < N; ++group)
    tokens[group] = rows.p.x + (u64)x_row(rows.p, tile.pair(8 * group + rows.lane / 4)) * (2 * PIECES);
  float sums[N][PRODUCTS][4] = {};
#pragma unroll 1
  for (int first = 0; first < STEPS; first += AHEAD) {
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      const int step = first + i;
      if (STEPS % AHEAD && step >= STEPS) break;
      Inputs<N> x;
      x.fetch(tokens, rows.has(step) ? rows.piece(step) : 0);
      multiply_step<N>(sums, pieces[i], x);
      if (step + AHEAD < STEPS) rows.fetch(pieces[i], step + AHEAD);
    }
  }
  store<N>(rows, tile, sums, parts);
}

// The expert that is the `number`-th to have tokens, and how many. A whole warp asks.
DEVICE int2 find_expert(const Problem& p, int number, int lane) {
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
  __shared__ Parts parts;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  pdl_wait();
  pdl_trigger();
  const auto [index, count] = find_expert(p, blockIdx.z, lane);
  const int first_output = (blockIdx.y * (WARPS / SPLIT) + warp / SPLIT) * OUTPUTS;
  const Rows rows = {p, (u64)index * p.width * (1 + GATED), first_output, warp % SPLIT, lane};
  for (int first = 8 * GROUPS * blockIdx.x; first < count; first += 8 * GROUPS * gridDim.x)
    run<1>(rows, {p.pairs + index * p.num_tokens + first, min(count - first, 8 * GROUPS)}, parts);
}
