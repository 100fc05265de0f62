// `advance_streams` and `mix_coefficients` for many tokens, in one pass over four streams.
//
// The projection is 2 MB, so it must be shared by many tokens, while the norm must see a whole token before any of x is
// written. A cluster therefore takes a tile of tokens, and each of its blocks an eighth of the columns, 64 at a step:
//
// 1. TMA brings a stage: those columns of the streams and of the projection.
// 2. A team of eight threads updates each token's streams in place, and keeps its part of x in registers.
// 3. TMA writes the stage's streams out, while the last warpgroup multiplies them by the projection.
//
// After a tile's last step the blocks add up their sums, norm and quantise x, and each balances an eighth of the mixes.
// Meanwhile the next tile's first stages arrive.
//
// Macros: WIDTH, TOKENS (the most in a tile), STAGES, TERM_STAGES, WRITES (an output is to be written), ROUTED (expert
// outputs to add to it), COMPUTES_PRE (x is read with the new mix, so the streams wait in registers instead of x).

constexpr int N = 4;  // streams
#include "gpu/eight.cuh"
#include "mhc/sinkhorn.cuh"
#include "mhc/wide_boundary_ptx.cuh"

constexpr int MIX = N * (N + 2), CLUSTER = 8, TEAM = 8, THREADS = TEAM * TOKENS, WARPS = THREADS / 32;
constexpr int CHUNKS = WIDTH / 8, STEPS = CHUNKS / (TEAM * CLUSTER), TERMS = WRITES + ROUTED;
constexpr int KEPT = COMPUTES_PRE ? N : 1, SHARE = TOKENS / CLUSTER;
// Registers hold the streams of so many steps. Those of the later ones are read again, from L2.
constexpr int KEPT_STEPS = COMPUTES_PRE && STEPS > 8 ? 3 : STEPS;
// A token's sums come in fours: the projection's, the first of which are the read logits, and then `Statistics`.
constexpr int QUADS = MIX / 4, STATISTICS = QUADS, LATE_STATISTICS = QUADS + 1;

struct Problem {
  const uint4* streams;  // as they are after the update
  const float4* mixes;
  const uint4* norm;
  const float *base, *scale;
  uint4* out;
  uint2* codes;
  float* scales;
  float4* new_mixes;
  int num_tokens, tile_size, sinkhorn_steps;
  float norm_eps, eps;
};

// Squares of the streams' even and odd columns, squares of x, and the largest magnitude of x times its gain.
using Statistics = float4;

// What a block has added up, and copies of what the cluster's blocks have.
struct Sums {
  float4 own[QUADS + 2][TOKENS];
  float4 share[TOKENS][CLUSTER];  // by quad, then by the SHARE tokens whose mixes this block balances
  float4 all[1 + COMPUTES_PRE][TOKENS][CLUSTER];
};

struct Stage {
  uint4 streams[N][THREADS];
  union {
    uint4 weights[N][2 * MIX * TEAM];
    Sums sums;  // in a tile's last stage, which is not refilled until the next tile's first step
  };
};

struct Shared {
  Stage stages[STAGES];
  uint4 terms[TERM_STAGES][WRITES ? TERMS : 1][THREADS];  // the output, then the experts'
  uint4 gains[STEPS][TEAM];
  float2 affine[MIX];  // each logit's scale and base
  u64 stage_full[STAGES], terms_full[TERM_STAGES];
};

DEVICE int row() { return threadIdx.x / TEAM; }
DEVICE int member() { return threadIdx.x % TEAM; }
DEVICE int column_of(int step) { return (step * CLUSTER + blockIdx.x) * TEAM * 8; }
// A turn counts a cluster's steps through all its tiles.
DEVICE int first_token(const Problem& p, u32 turn) { return (turn / STEPS * gridDim.y + blockIdx.y) * p.tile_size; }
DEVICE u32& pair_of(uint4& v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }
DEVICE float stream_factor(const Problem& p, Statistics s) { return rsqrtf((s.x + s.y) / (N * WIDTH) + p.norm_eps); }

template <bool OF_STATISTICS>
DEVICE float4 combine(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, OF_STATISTICS ? fmaxf(a.w, b.w) : a.w + b.w};
}
template <bool OF_STATISTICS>
DEVICE float4 over_team(float4 v) {
#pragma unroll
  for (int step = TEAM / 2; step; step /= 2) {
    auto other = [&](float part) { return __shfl_xor_sync(~0u, part, step); };
    v = combine<OF_STATISTICS>(v, {other(v.x), other(v.y), other(v.z), other(v.w)});
  }
  return v;
}

// A warp reads from one block only, since scattered reads from other blocks are several times slower.
DEVICE float4 fetch(const float4& own) {
  return load_cluster(cluster_address(shared_address(&own), threadIdx.x / TOKENS));
}
DEVICE void file(float4 (&copies)[TOKENS][CLUSTER], float4 fetched) {
  copies[threadIdx.x % TOKENS][threadIdx.x / TOKENS ^ threadIdx.x % CLUSTER] = fetched;
}

// Writes `y` into a thread's streams, and returns what the old mix reads from them. Going pair by pair keeps few
// values in float32 at a time.
DEVICE uint4 update(uint4 (&streams)[N], uint4 y, const float (&mix)[MIX], Statistics& statistics) {
  uint4 x;
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    u32 sources[N];
#pragma unroll
    for (int i = 0; i < N; ++i) sources[i] = pair_of(streams[i], pair);
    float2 read = {};
#pragma unroll
    for (int j = 0; j < N; ++j) {
      u32& packed = pair_of(streams[j], pair);
      if constexpr (WRITES) {
        float low = mix[N + j] * low_bf16(pair_of(y, pair)), high = mix[N + j] * high_bf16(pair_of(y, pair));
#pragma unroll
        for (int i = 0; i < N; ++i) {
          low += mix[(2 + i) * N + j] * low_bf16(sources[i]);
          high += mix[(2 + i) * N + j] * high_bf16(sources[i]);
        }
        packed = pack_bf16(low, high);
      }
      const float low = low_bf16(packed), high = high_bf16(packed);
      statistics.x += low * low, statistics.y += high * high;
      read.x += mix[j] * low, read.y += mix[j] * high;
    }
    pair_of(x, pair) = pack_bf16(read.x, read.y);
  }
  return x;
}

DEVICE void measure(uint4 packed, uint4 packed_gain, Statistics& statistics) {
  const Eight x = widen(packed), gain = widen(packed_gain);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    statistics.z += x.at[i] * x.at[i];
    statistics.w = fmaxf(statistics.w, fabsf(x.at[i] * gain.at[i]));
  }
}

DEVICE void project(const Stage& stage, float (&products)[MIX]) {
  wgmma_fence();
#pragma unroll
  for (int j = 0; j < N; ++j) {
    const u64 tokens = swizzled_rows(shared_address(stage.streams[j]));
    const u64 weights = swizzled_rows(shared_address(stage.weights[j]));
#pragma unroll
    for (int k = 0; k < 4; ++k) multiply_add(products, tokens + 2 * k, weights + 2 * k);
  }
  wgmma_commit();
}

// Adds the products with the projection's two terms.
DEVICE void publish(const float (&products)[MIX], Sums& sums) {
  const int lane = threadIdx.x % 32, token = threadIdx.x / 32 % 4 * 16 + lane / 4;
  if (token >= TOKENS) return;
#pragma unroll
  for (int i = 0; i < MIX / 2; i += 2)
    reinterpret_cast<float2*>(&sums.own[i / 4 * 2 + lane % 4 / 2][token + i % 4 * 4])[lane % 2] = {
        products[i] + products[MIX / 2 + i], products[i + 1] + products[MIX / 2 + i + 1]};
}

// Returns the statistics of the thread's whole token. The first exchange also brings the projection's sums.
template <int QUAD>
DEVICE Statistics exchange(Sums& sums, Statistics statistics) {
  statistics = over_team<true>(statistics);
  if (member() == 0) sums.own[QUAD][row()] = statistics;
  release_shared(), arrive_in_cluster(), await_cluster();
  const int item = threadIdx.x % TOKENS;
  statistics = fetch(sums.own[QUAD][item]);
  if constexpr (QUAD == STATISTICS) {
    const float4 share = fetch(sums.own[item / SHARE][blockIdx.x * SHARE + item % SHARE]);
    if constexpr (COMPUTES_PRE) file(sums.all[COMPUTES_PRE], fetch(sums.own[0][item]));
    file(sums.share, share);
  }
  file(sums.all[0], statistics);
  __syncthreads();
  return over_team<true>(sums.all[0][row()][member()]);
}

DEVICE void write_input(const Problem& p, const Shared& shared, const uint4 (&kept)[STEPS][KEPT], Statistics whole,
                        int token) {
  const float factor = rsqrtf(whole.z / WIDTH + p.norm_eps);
  const u32 scale = q8_scale(pack_bf16(0, whole.w * factor));
  if (blockIdx.x + member() == 0) p.scales[token] = __uint_as_float(scale);
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    Eight x = widen(kept[step][0]);
    const Eight gain = widen(shared.gains[step][member()]);
#pragma unroll
    for (int i = 0; i < 8; ++i) x.at[i] = x.at[i] * gain.at[i] * factor;
    const uint4 rounded = narrow(x);
    const u64 at = (u64)token * CHUNKS + column_of(0) / 8 + member() + step * CLUSTER * TEAM;
    p.out[at] = rounded;
    p.codes[at] = q8_codes(widen(rounded), scale);
  }
}

// One thread's work for token `index` of the block's share.
DEVICE void write_mix(const Problem& p, const Shared& shared, const Sums& sums, int index, int token) {
  float4 quads[QUADS + 1] = {};
#pragma unroll 2
  for (int block = 0; block < CLUSTER; ++block)
#pragma unroll
    for (int i = 0; i <= QUADS; ++i) quads[i] = combine<false>(quads[i], sums.share[i * SHARE + index][block ^ index]);
  float* const mix = &quads[0].x;
  const float factor = stream_factor(p, quads[STATISTICS]);
#pragma unroll
  for (int i = 0; i < MIX; ++i) mix[i] = mix[i] * factor * shared.affine[i].x + shared.affine[i].y;
  activate(mix, p.sinkhorn_steps, p.eps);
#pragma unroll
  for (int i = 0; i < QUADS; ++i) p.new_mixes[token * QUADS + i] = quads[i];
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER, 1, 1)
    wide_boundary(const __grid_constant__ TensorMap values, const __grid_constant__ TensorMap output,
                  const __grid_constant__ TensorMap routed, const __grid_constant__ TensorMap new_values,
                  const __grid_constant__ TensorMap projection, const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int slot = threadIdx.x ^ row() % 8, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  // The last warps have other jobs, since a small tile leaves them without tokens.
  const u32 stream = warp - (WARPS - 4 - N);
  const bool copies_stream = stream < N && threadIdx.x % 32 == 0, copies_terms = WRITES && threadIdx.x == THREADS - 64;
  const bool projects = warp >= WARPS - 4, balances = warp == WARPS - 1;

  auto request_stream = [&](u32 turn) {
    if (first_token(p, turn) >= p.num_tokens) return;
    Stage& stage = shared.stages[turn % STAGES];
    const u32 full = shared_address(shared.stage_full + turn % STAGES);
    const int column = stream * WIDTH + column_of(turn % STEPS);
    barrier_arrive_expecting(full, (p.tile_size + 2 * MIX) * 128);
    load_box(stage.streams[stream], values, first_token(p, turn), column, full);
    load_box(stage.weights[stream], projection, 0, column, full);
  };
  auto request_terms = [&](u32 turn) {
    if (first_token(p, turn) >= p.num_tokens) return;
    const u32 full = shared_address(shared.terms_full + turn % TERM_STAGES);
    barrier_arrive_expecting(full, TERMS * p.tile_size * 128);
#pragma unroll
    for (int i = 0; i < TERMS; ++i)
      load_box(shared.terms[turn % TERM_STAGES][i], i ? routed : output, first_token(p, turn),
               max(i - 1, 0) * WIDTH + column_of(turn % STEPS), full);
  };
  auto add_terms = [&](u32 turn) {
    barrier_wait(shared_address(shared.terms_full + turn % TERM_STAGES), turn / TERM_STAGES % 2);
    const auto& terms = shared.terms[turn % TERM_STAGES];
    if (!ROUTED || row() >= p.tile_size) return terms[0][slot];
    Eight total = widen(terms[0][slot]);
#pragma unroll
    for (int i = 1; i < TERMS; ++i) add(total, 1, widen(terms[i][slot]));
    return narrow(total);
  };
  float mix[MIX] = {};
  auto load_mix = [&](u32 turn) {
    const int token = min(first_token(p, turn) + row(), p.num_tokens - 1);
#pragma unroll
    for (int i = COMPUTES_PRE; i < (WRITES ? QUADS : 1); ++i) ((float4*)mix)[i] = p.mixes[token * QUADS + i];
  };

  if (threadIdx.x < STAGES) barrier_init(shared_address(shared.stage_full + threadIdx.x), N);
  if (threadIdx.x < TERM_STAGES) barrier_init(shared_address(shared.terms_full + threadIdx.x), 1);
  fence_barrier_init();
  if (row() < STEPS) shared.gains[row()][member()] = p.norm[column_of(row()) / 8 + member()];
  if (const int i = THREADS - 1 - threadIdx.x; i < MIX) shared.affine[i] = {p.scale[min(i / N, 2)], p.base[i]};
  __syncthreads();
  pdl_wait();
  pdl_trigger();
#pragma unroll 1
  for (int turn = 0; turn < STAGES; ++turn) {
    if (copies_terms && turn < TERM_STAGES) request_terms(turn);
    if (copies_stream && turn < STAGES - 1) request_stream(turn);
  }
  release_shared(), arrive_in_cluster();
  load_mix(0);

  for (u32 turn = 0; first_token(p, turn) < p.num_tokens;) {
    const int first = first_token(p, turn), count = min(p.tile_size, p.num_tokens - first);
    uint4 kept[STEPS][KEPT];
    float products[MIX] = {};
    Statistics statistics = {};
#pragma unroll 1
    for (int step = 0; step < STEPS; ++step, ++turn) {
      Stage& stage = shared.stages[turn % STAGES];
      uint4 y, streams[N], x;
      if constexpr (WRITES) y = add_terms(turn);
      if constexpr (TERM_STAGES == 1) {  // their only buffer cannot wait for the end of the step
        __syncthreads();
        if (copies_terms) request_terms(turn + 1);
      }
      barrier_wait(shared_address(shared.stage_full + turn % STAGES), turn / STAGES % 2);
      if (row() < count) {
#pragma unroll
        for (int j = 0; j < N; ++j) streams[j] = stage.streams[j][slot];
        x = update(streams, y, mix, statistics);
#pragma unroll
        for (int j = 0; j < N * WRITES; ++j) stage.streams[j][slot] = streams[j];
        if (!COMPUTES_PRE) measure(x, shared.gains[step][member()], statistics);
      }
#pragma unroll
      for (int i = 0; i < KEPT_STEPS * KEPT; ++i)  // registers take no index
        if (i / KEPT == step) kept[i / KEPT][i % KEPT] = COMPUTES_PRE ? streams[i % KEPT] : x;
      fence_async_shared();
      wgmma_wait<0>();
      if (step == 0) await_cluster();  // nobody reads the last tile's sums any more
      __syncthreads();
      if (copies_stream) {
        if (WRITES) store_box(stage.streams[stream], new_values, first, stream * WIDTH + column_of(step));
        request_stream(turn + STAGES - 1);
      }
      if (TERM_STAGES > 1 && copies_terms) request_terms(turn + TERM_STAGES);
      __syncwarp();
      if (projects) project(stage, products);
    }

    Sums& sums = shared.stages[(turn - 1) % STAGES].sums;
    wgmma_wait<0>();
    pin(products);
    if (KEPT_STEPS < STEPS && copies_stream) await_stores();
    __syncthreads();
    if (projects) publish(products, sums);
    Statistics whole = exchange<STATISTICS>(sums, statistics);
    if constexpr (COMPUTES_PRE) {
      const float4 logits = over_team<false>(sums.all[COMPUTES_PRE][row()][member()]);
      float reads[N] = {logits.x, logits.y, logits.z, logits.w};
#pragma unroll
      for (int j = 0; j < N; ++j)
        reads[j] = sigmoid(reads[j] * stream_factor(p, whole) * shared.affine[j].x + shared.affine[j].y) + p.eps;
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        const uint4* again = p.streams + (u64)(first + min(row(), count - 1)) * N * CHUNKS + column_of(step) / 8;
        Eight x = {};
#pragma unroll
        for (int j = 0; j < N; ++j)
          add(x, reads[j], widen(step < KEPT_STEPS ? kept[step][j] : __ldcg(again + j * CHUNKS + member())));
        measure(kept[step][0] = narrow(x), shared.gains[step][member()], statistics);
      }
      whole = exchange<LATE_STATISTICS>(sums, statistics);
    }
    release_shared(), arrive_in_cluster();
    const int index = threadIdx.x % 32, balanced = blockIdx.x * SHARE + index;
    if (balances && index < SHARE && balanced < count) write_mix(p, shared, sums, index, first + balanced);
    __syncwarp();
    load_mix(turn);
    if (row() < count) write_input(p, shared, kept, whole, first + row());
  }
  await_cluster();
  await_stores();
}
