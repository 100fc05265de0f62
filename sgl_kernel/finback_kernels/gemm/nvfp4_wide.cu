// The experts of `nvfp4_experts.cu` on Hopper, where they have enough tiles to fill the card. Blocks stay resident, and
// take tiles of 256 rows by at most TOKENS tokens in turn.
//
// One warp has TMA fetch the codes and scales as they are released, 256 inputs to a stage. Three gather the tokens and
// widen them into a second ring, a *step* of 128 inputs to a stage. Four warpgroups widen 64 rows each in registers and
// multiply. A lane has one *piece* of 32 inputs of each step, in both roles.
//
// Macros: GATED, K, WIDTH (of the output), EXPERTS, TOKENS (48 or 96), SHARED_BYTES.
#define BOTH_ARE_FP16 1
#include "gemm/nvfp4.cuh"
#include "gpu/ring.cuh"
#include "gpu/tensor_map.cuh"
#include "gpu/wgmma.cuh"

constexpr int CONSUMER_WARPS = 16, X_WARPS = 3, ROWS = 16 * CONSUMER_WARPS, GROUP = 16;
constexpr int OUTPUTS = GATED ? ROWS / 2 : ROWS, COLUMNS = (WIDTH + OUTPUTS - 1) / OUTPUTS;  // of a tile; and of tiles
constexpr int STEPS = K / 128, LANE_EXPERTS = (EXPERTS + 31) / 32;
constexpr int W_STAGES = 4, X_STAGES = 288 / TOKENS;
// Steps of tokens in flight, and products in a group: as many as the registers hold.
constexpr int AHEAD = 192 / TOKENS, BATCH = 192 / TOKENS;
static_assert(K % 256 == 0 && TOKENS % (8 * X_WARPS) == 0 && TOKENS % GROUP == 0);

// Under SwiGLU, the upper half of the rows is the gate's.
struct WeightStage {
  uint4 codes[ROWS][8];
  unsigned short scales[ROWS][8];
};

struct Shared {
  WeightStage weights[W_STAGES];
  uint4 x[X_STAGES][2][TOKENS][8];   // chunk 4 w + p of a token's 16 has pair p of word w, of each of the four pieces
  Column columns[X_STAGES][TOKENS];  // with a tile's last step
  int counts[32 * LANE_EXPERTS], rows_through[32 * LANE_EXPERTS];  // the rows of tiles, up to each expert's last
  u64 weight_barriers[2 * MAX_STAGES], x_barriers[2 * MAX_STAGES];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

DEVICE u32 rows_of(u32 num_tokens) { return (num_tokens + TOKENS - 1) / TOKENS; }

// One warp's work.
DEVICE void count_rows(const Problem& p, Shared& shared, int lane) {
  int counts[LANE_EXPERTS], before = 0;
#pragma unroll
  for (int i = 0; i < LANE_EXPERTS; ++i) counts[i] = 32 * i + lane < EXPERTS ? __ldcg(p.counts + 32 * i + lane) : 0;
#pragma unroll
  for (int i = 0; i < LANE_EXPERTS; ++i) {
    const int running = running_sum<int>(rows_of(counts[i]), lane);
    shared.counts[32 * i + lane] = counts[i], shared.rows_through[32 * i + lane] = before + running;
    before += __shfl_sync(~0u, running, 31);
  }
}

struct Tile {
  int index, first_output, first_token;
  int num_tokens;  // 0 past the last tile
};

// A whole warp asks. An expert's tokens are dealt evenly to its rows of tiles, GROUP at a time.
DEVICE Tile find_tile(const Shared& shared, u32 turn) {
  const u32 number = turn * gridDim.x + blockIdx.x, row = number / COLUMNS;
  int index = 0;
#pragma unroll
  for (int i = 0; i < LANE_EXPERTS; ++i) index += shared.rows_through[32 * i + threadIdx.x % 32] <= row;
  index = __reduce_add_sync(~0u, index);
  if (index >= EXPERTS) return {};
  const u32 count = shared.counts[index], num_rows = rows_of(count), num_groups = (count + GROUP - 1) / GROUP;
  const u32 own = row + num_rows - shared.rows_through[index];
  const u32 first = num_groups * own / num_rows * GROUP, last = num_groups * (own + 1) / num_rows * GROUP;
  return {index, int(number % COLUMNS * OUTPUTS), (int)first, uniform(min(last, count) - first)};
}

// Rows past an expert's last are another's, or zeros, and reach only their own, unstored, outputs.
DEVICE void stream_weights(const TensorMap& codes, const TensorMap& scales, Shared& shared, Ring ring) {
  for (u32 turn = 0;; ++turn) {
    const Tile tile = find_tile(shared, turn);
    if (!tile.num_tokens) return;
#pragma unroll 1
    for (int block = 0; block < K / 256; ++block, ring.advance()) {
      ring.await_empty();
      if (!elect_lane()) continue;
      WeightStage& stage = shared.weights[ring.stage];
      barrier_arrive_expecting(ring.full(), sizeof(stage));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = tile.index * WIDTH * (1 + GATED) + tile.first_output + half * (GATED ? WIDTH : ROWS / 2);
        load_box(stage.codes[half * ROWS / 2], codes, row, 64 * block, ring.full());
        load_box(stage.scales[half * ROWS / 2], scales, row, 8 * block, ring.full());
      }
    }
  }
}

// The warps take turns at octets of tokens, and a quad of lanes has one token of each. Places after a tile's last token
// keep stale bytes or repeat it, and reach only their own, unstored, columns.
DEVICE void stream_tokens(const Problem& p, Shared& shared, Ring ring, int warp, int lane) {
  constexpr int OCTETS = TOKENS / 8 / X_WARPS;
  for (u32 turn = 0;; ++turn) {
    const Tile tile = find_tile(shared, turn);
    if (!tile.num_tokens) return;
    auto first_of = [&](int octet) { return 8 * (octet * X_WARPS + warp); };
    auto pair_of = [&](int octet) {
      const int token = min(first_of(octet) + lane / 4, tile.num_tokens - 1);
      return __ldcg(p.pairs + tile.index * p.num_tokens + tile.first_token + token);
    };
    const int own_pair = pair_of(lane % OCTETS);
    u32 offsets[OCTETS];
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet)
      offsets[octet] = x_row(p, __shfl_sync(~0u, own_pair, octet, 4)) * (K / 16) + lane % 4 * 2;
    uint4 pieces[AHEAD][OCTETS][2];
    auto fetch = [&](uint4(&piece)[2], int octet, int step) {
      const uint4* source = p.x + offsets[octet] + 8 * step;
      if (step < STEPS && first_of(octet) < tile.num_tokens) piece[0] = __ldca(source), piece[1] = __ldca(source + 1);
    };
#pragma unroll
    for (int i = 0; i < AHEAD * OCTETS; ++i) fetch(pieces[i / OCTETS][i % OCTETS], i % OCTETS, i / OCTETS);
    const Column column = {own_pair, __ldcg(p.x_scales + x_row(p, own_pair)), GATED ? __ldcg(p.factors + own_pair) : 0};

#pragma unroll 1
    for (int first = 0; first < STEPS; first += AHEAD) {
#pragma unroll
      for (int i = 0; i < AHEAD; ++i) {
        const int step = first + i;
        if (STEPS % AHEAD && step >= STEPS) break;
        const u32 target = shared_address(&shared.x[ring.stage][0][8 * warp + lane % 8][lane / 8 ^ lane % 8]);
        ring.await_empty();
#pragma unroll
        for (int octet = 0; octet < OCTETS; ++octet) {
          if (first_of(octet) >= tile.num_tokens) break;
#pragma unroll
          for (int word = 0; word < 4; ++word) {
            const uint4 v = widen_inputs(pieces[i][octet], word);
            store_matrices((target ^ word % 2 * 64) + (word / 2 * TOKENS + 8 * X_WARPS * octet) * 128,
                           {v.x, v.y, v.z, v.w});
          }
        }
        if (step == STEPS - 1) shared.columns[ring.stage][first_of(lane % OCTETS) + lane / 4] = column;
        __syncwarp();
        release(ring.full());
        ring.advance();
#pragma unroll
        for (int octet = 0; octet < OCTETS; ++octet) fetch(pieces[i][octet], octet, step + AHEAD);
      }
    }
  }
}

// A thread has two rows of the tile: a gate's and its up projection's, or two adjacent ones. They are dealt so that
// the loads of their codes meet no bank conflict.
struct Consumer {
  const Problem& p;
  Shared& shared;
  Ring weights, x;

  static DEVICE int row(int i) {
    const u32 warp = threadIdx.x / 32, quad = threadIdx.x / 4 % 8;
    return GATED ? ROWS / 2 * i + 8 * warp + quad % 2 * 4 + quad / 2
                 : 16 * warp + quad / 4 * 8 + quad % 2 * 4 + (quad & 2) + i;
  }

  // The tile's last stage of tokens is not released, since it has the columns.
  template <int N>
  DEVICE void multiply(float (&sums)[N / 2]) {
#pragma unroll 1
    for (int block = 0; block < K / 256; ++block, weights.advance()) {
      const WeightStage& stage = shared.weights[weights.stage];
      weights.await_full();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int piece = 4 * half + threadIdx.x % 4;
        uint4 codes[2];
        u32 scales[2], a[8][4];
#pragma unroll
        for (int i = 0; i < 2; ++i)
          codes[i] = stage.codes[row(i)][piece ^ row(i) % 8], scales[i] = widen_scales(stage.scales[row(i)][piece]);
        const u64 tokens = swizzled_rows(shared_address(shared.x[x.stage]));
#pragma unroll
        for (int first = 0; first < 8; first += BATCH) {
#pragma unroll
          for (int j = first; j < first + BATCH; ++j)
#pragma unroll
            for (int i = 0; i < 4; ++i)
              a[j][i] = widen_codes(word_of(codes[i % 2], j / 2), j % 2 * 2 + i / 2, half_twice(scales[i % 2], j / 4));
          if (first == 0) x.await_full(), fence_async_shared();
          wgmma_fence();
#pragma unroll
          for (int j = first; j < first + BATCH; ++j) wgmma(sums, a[j], tokens + j / 4 * TOKENS * 8 + j % 4 * 2, true);
          wgmma_commit();
          if (half == 1 && first == 0) release(weights.empty());
          if (first + BATCH < 8) wgmma_wait<1>();
        }
        wgmma_wait<0>();
        if (half == 0 || block < K / 256 - 1) release(x.empty()), x.advance();
      }
    }
    pin(sums);
  }

  template <int N>
  DEVICE void store(const Tile& tile, const float (&sums)[N / 2], float2 scales) const {
    const int output = tile.first_output + row(0);
    if (WIDTH % OUTPUTS && output >= WIDTH) return;
#pragma unroll
    for (int i = 0; i < N / 4; ++i) {
      const int token = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, own = i / 2 * 4 + i % 2;
      const Column column = shared.columns[x.stage][token];
      const u32 both = scaled({sums[own], sums[own + 2]}, scales, column.scale / WIDENED_ONE);
      unsigned short* out = p.out + (u64)column.pair * WIDTH + output;
      if (token >= N - GROUP && token >= tile.num_tokens) continue;
      if constexpr (GATED) *out = pack_bf16(swiglu(both, p.limit) * column.factor, 0);
      else *(u32*)out = both;
    }
  }

  // Runs with the least N that holds the tokens.
  template <int N>
  DEVICE void take(const Tile& tile) {
    if constexpr (N < TOKENS)
      if (tile.num_tokens > N) return take<N + GROUP>(tile);
    const float* global =
        p.global_scales + tile.index * WIDTH * (1 + GATED) + min(tile.first_output + row(0), WIDTH - 2 + GATED);
    const float2 scales = {__ldg(global), __ldg(global + (GATED ? WIDTH : 1))};
    float sums[N / 2] = {};
    multiply<N>(sums);
    store<N>(tile, sums, scales);
    __syncwarp();
    release(x.empty()), x.advance();
  }

  // For a warpgroup whose rows all lie past the expert's last.
  DEVICE void pass() {
    for (int step = 0; step < STEPS; ++step) {
      if (step % 2 == 0) weights.await_full(), release(weights.empty()), weights.advance();
      x.await_full(), release(x.empty()), x.advance();
    }
  }

  DEVICE void run() {
    for (u32 turn = 0;; ++turn) {
      const Tile tile = find_tile(shared, turn);
      if (!tile.num_tokens) return;
      if (WIDTH % OUTPUTS && uniform(tile.first_output + threadIdx.x / 128 * OUTPUTS / 4) >= WIDTH) pass();
      else take<GROUP>(tile);
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * (CONSUMER_WARPS + X_WARPS + 1), 1)
    nvfp4_wide(const __grid_constant__ TensorMap codes, const __grid_constant__ TensorMap scales,
               const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *(Shared*)memory;
  const int warp = uniform(threadIdx.x / 32) - CONSUMER_WARPS, lane = threadIdx.x % 32;
  const Ring weights = {shared_address(shared.weight_barriers), W_STAGES},
             x = {shared_address(shared.x_barriers), X_STAGES};
  weights.init(1, CONSUMER_WARPS), x.init(X_WARPS, CONSUMER_WARPS);
  fence_barrier_init();
  if (warp == X_WARPS) prefetch_map(codes), prefetch_map(scales);
  pdl_wait();
  pdl_trigger();
  if (warp == X_WARPS) count_rows(p, shared, lane);
  __syncthreads();
  if (warp < 0) Consumer{p, shared, weights, x}.run();
  else if (warp < X_WARPS) stream_tokens(p, shared, x, warp, lane);
  else stream_weights(codes, scales, shared, weights);
}
