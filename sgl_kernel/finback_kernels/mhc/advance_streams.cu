// `advance_streams` for a few tokens, where latency is the whole cost. A thread updates eight columns of one token's
// streams, and clusters have one of two jobs:
//
// - One for each token norms and quantises the next input, and agrees on both scales in one exchange.
// - PARTS for each GROUP of tokens project a slice of the columns for the next mix, with weights held in registers.
//   Adding up their sums would take a second launch, so that and Sinkhorn's steps are left to the next call, which
//   starts while the sublayer still runs.
//
// Macros: N (streams), WIDTH, CLUSTER (blocks), WRITES (an output is to be written), ROUTED (expert outputs to add to
// it), FLOAT_NORM (the norm's weight is float32, not BF16), FINISHES (the mix comes as sums), PROJECTS, RANKS (if
// more than 1, the output is this rank's part of a sum: the readers send it, and both jobs receive the total).
#include "exchange/mailboxes.cuh"
#include "gpu/eight.cuh"
#include "mhc/mix_sums.cuh"

constexpr int CLUSTER_WARPS = CLUSTER * WARPS, CHUNKS = WIDTH / 8;
constexpr int GROUP = 8, TILES = (MIX + 7) / 8;
constexpr bool REDUCES = RANKS > 1;
static_assert(!PROJECTS || (TILES <= 3 && CLUSTER_WARPS >= GROUP));

struct Problem {
  const uint4* values;      // [T, N, CHUNKS]
  const float* mixes;       // [T, MIX], or [T, SUMS, PARTS]
  const uint4* output;      // [T, CHUNKS]
  const uint4* routed;      // [T, ROUTED, CHUNKS]
  const uint4* norm;        // [CHUNKS]
  const uint4* projection;  // [2, MIX, N, CHUNKS]
  uint4* new_values;
  uint4* out;
  uint2* codes;
  float* scales;
  float* finished;  // [T, MIX]
  float* sums;      // [T, SUMS, PARTS]
  int num_tokens;
  float eps;
};

// Stores under a predicate: with a branch, a rehearsal would skip the code that computes their values.
#define IF_FIRST_OPERAND(instruction) "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p " instruction "; }"
DEVICE void store_if(u32 wanted, uint4* target, uint4 v) {
  asm volatile(IF_FIRST_OPERAND("st.global.v4.u32 [%1], {%2, %3, %4, %5}")
               ::"r"(wanted), "l"(target), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
}
DEVICE void store_if(u32 wanted, uint2* target, uint2 v) {
  asm volatile(IF_FIRST_OPERAND("st.global.v2.u32 [%1], {%2, %3}")::"r"(wanted), "l"(target), "r"(v.x), "r"(v.y));
}
DEVICE void store_if(u32 wanted, float* target, float v) {
  asm volatile(IF_FIRST_OPERAND("st.global.f32 [%1], %2")::"r"(wanted), "l"(target), "f"(v));
}
// Into the shared memory of a block of the cluster, whose barrier counts the bytes.
DEVICE void send_if(u32 wanted, int block, float4* target, u32 barrier, float4 v) {
  asm volatile(
      IF_FIRST_OPERAND("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%1], {%3, %4, %5, %6}, [%2]")
      ::"r"(wanted), "r"(cluster_address(shared_address(target), block)), "r"(cluster_address(barrier, block)),
      "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
      : "memory");
}

// The work of a thread. Its block has `num_tokens` tokens from `first`.
struct Place {
  int first, num_tokens, token, chunk;
  bool inside;
  u32 barrier;
};

// The finished mixes of a block's tokens.
__shared__ __align__(16) float mixes[GROUP][MIX];

struct Mix {
  float at[MIX] = {};

  DEVICE void load(const float* source) {
#pragma unroll
    for (int i = 0; i < MIX; ++i) at[i] = source[i];
  }
};

// A thread's columns of a token.
struct Columns {
  uint4 streams[N] = {}, outputs[1 + ROUTED] = {};

  DEVICE void load(const Problem& p, const Place& at, bool with_outputs) {
    auto rows = [&](const uint4* all, int count) { return all + (at.token * count * CHUNKS + at.chunk); };
    if (WRITES && with_outputs) outputs[0] = __ldcg(rows(p.output, 1));
#pragma unroll
    for (int i = 0; i < ROUTED * with_outputs; ++i) outputs[1 + i] = __ldcg(rows(p.routed, ROUTED) + i * CHUNKS);
#pragma unroll
    for (int i = 0; i < N; ++i) streams[i] = __ldcg(rows(p.values, N) + i * CHUNKS);
  }

  DEVICE uint4 own_output() const {
    Eight y = widen(outputs[0]);
#pragma unroll
    for (int i = 0; i < ROUTED; ++i) add(y, 1, widen(outputs[1 + i]));
    return ROUTED > 0 ? narrow(y) : outputs[0];
  }

  DEVICE void write_output(uint4 output, const Mix& mix) {
    Eight y = widen(output), sources[N];
#pragma unroll
    for (int i = 0; i < N; ++i) sources[i] = widen(streams[i]);
#pragma unroll
    for (int j = 0; j < N; ++j) {
      Eight stream = {};
      add(stream, mix.at[N + j], y);
#pragma unroll
      for (int i = 0; i < N; ++i) add(stream, mix.at[2 * N + i * N + j], sources[i]);
      streams[j] = narrow(stream);
    }
  }
};

// Reads, norms and quantises a token's next input, and stores its streams.
struct Reader {
  static constexpr int TOKENS = 1;
  static constexpr bool SENDS = true;
  Place place;
  using Weights = Eight;  // the norm's

  DEVICE Reader(const Problem& p, u32 barrier) {
    const int token = blockIdx.y, chunk = blockIdx.x * THREADS + threadIdx.x;
    place = {token, 1, token, min(chunk, CHUNKS - 1), chunk < CHUNKS, barrier};
    prefetch_to_l2(p.norm + place.chunk * (1 + FLOAT_NORM));
  }

  DEVICE Weights load_weights(const Problem& p) const {
    return FLOAT_NORM ? reinterpret_cast<const Eight*>(p.norm)[place.chunk] : widen(p.norm[place.chunk]);
  }

  DEVICE int expected_bytes() const { return CLUSTER_WARPS * sizeof(float4); }

  DEVICE void operator()(const Problem& p, const Eight& gain, const uint4* streams, const Mix& mix, bool real) const {
    __shared__ float4 received[CLUSTER_WARPS];
    const int lane = threadIdx.x % 32, own = place.token * CHUNKS + place.chunk;
    const bool stores = real && place.inside, leads = real && blockIdx.x == 0;
    Eight x = {};
#pragma unroll
    for (int j = 0; j < N; ++j) add(x, mix.at[j], widen(streams[j]));
    x = widen(narrow(x));
    float squares = 0, largest = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      squares += x.at[i] * x.at[i];
      largest = fmaxf(largest, fabsf(x.at[i] *= gain.at[i]));
    }
    squares = place.inside ? squares : 0;
    largest = __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(largest)));
#pragma unroll
    for (int step = 16; step; step /= 2) squares += __shfl_xor_sync(~0u, squares, step);
    send_if(real && lane < CLUSTER, lane % CLUSTER, received + blockIdx.x * WARPS + threadIdx.x / 32, place.barrier,
            {squares, largest});

#pragma unroll
    for (int j = 0; j < N * WRITES; ++j)
      store_if(stores, p.new_values + (place.token * N * CHUNKS + place.chunk) + j * CHUNKS, streams[j]);
    if (FINISHES && leads && threadIdx.x < MIX) p.finished[place.token * MIX + threadIdx.x] = mixes[0][threadIdx.x];

    barrier_wait(place.barrier, !real);
    float2 totals[WARPS] = {};
#pragma unroll
    for (int i = 0; i < CLUSTER_WARPS; ++i)
      totals[i % WARPS] = {totals[i % WARPS].x + received[i].x, fmaxf(totals[i % WARPS].y, received[i].y)};
    squares = (totals[0].x + totals[1].x) + (totals[2].x + totals[3].x);
    largest = fmaxf(fmaxf(totals[0].y, totals[1].y), fmaxf(totals[2].y, totals[3].y));

    const float factor = rsqrtf(squares * (1.0f / WIDTH) + p.eps);
    const u32 scale = q8_scale(pack_bf16(0, largest * factor));
    Eight normed = {};
    add(normed, factor, x);
    const uint4 rounded = narrow(normed);
    store_if(stores, p.out + own, rounded);
    store_if(stores, p.codes + own, q8_codes(widen(rounded), scale));
    store_if(leads && threadIdx.x == 0, p.scales + place.token, __uint_as_float(scale));
  }
};

// Projects a slice of a group's streams. Four lanes hold 32 columns of a token, as the tensor cores take them, and a
// tile's rows are the high and the low terms of eight rows of the projection.
struct Projector {
  static constexpr int TOKENS = GROUP;
  static constexpr bool SENDS = false;
  Place place;
  int part;
  struct Weights {
    uint4 at[TILES][2 * N];
  };

  DEVICE Projector(const Problem& p, u32 barrier) {
    const int index = blockIdx.y - p.num_tokens, first = index / PARTS * GROUP, row = threadIdx.x % 32 / 4;
    part = index % PARTS;
    const int chunk = (part * CLUSTER_WARPS + blockIdx.x * WARPS + threadIdx.x / 32) * 4 + threadIdx.x % 4;
    const int num_tokens = min(p.num_tokens - first, GROUP);
    place = {first, num_tokens, first + min(row, num_tokens - 1), min(chunk, CHUNKS - 1), chunk < CHUNKS, barrier};
#pragma unroll
    for (int i = 0; i < TILES * 2; ++i) prefetch_to_l2(source(p, i / 2, threadIdx.x % N, i % 2));
  }

  DEVICE const uint4* source(const Problem& p, int tile, int stream, int term) const {
    const int row = min(8 * tile + (int)threadIdx.x % 32 / 4, MIX - 1);
    return p.projection + (row * N * CHUNKS + place.chunk) + (term * MIX * N + stream) * CHUNKS;
  }

  // Masking also puts the terms in alternate registers here, which the compiler would otherwise do after the wait.
  DEVICE Weights load_weights(const Problem& p) const {
    Weights weights;
    auto masked = [&](u32 pair) { return permute_bytes(pair, 0, place.inside ? 0x3210 : 0x4444); };
#pragma unroll
    for (int i = 0; i < TILES * N; ++i) {
      const uint4 high = __ldcs(source(p, i / N, i % N, 0)), low = __ldcs(source(p, i / N, i % N, 1));
      weights.at[i / N][i % N * 2] = {masked(high.x), masked(low.x), masked(high.y), masked(low.y)};
      weights.at[i / N][i % N * 2 + 1] = {masked(high.z), masked(low.z), masked(high.w), masked(low.w)};
    }
    return weights;
  }

  // The group's tokens are dealt to the blocks, and then to their warps, to be added up.
  DEVICE int expected_bytes() const {
    return (place.num_tokens + CLUSTER - 1 - blockIdx.x) / CLUSTER * CLUSTER_WARPS * 8 * sizeof(float4);
  }

  DEVICE void operator()(const Problem& p, const Weights& weights, const uint4* streams, const Mix&, bool real) const {
    __shared__ float4 received[(GROUP + CLUSTER - 1) / CLUSTER][CLUSTER_WARPS][8];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    float products[3][4] = {}, squares[4] = {};  // a token's squares are on the diagonal of the group's own products
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) {
      const uint4 stream = streams[i / 2];
      const uint2 own = i % 2 ? uint2{stream.z, stream.w} : uint2{stream.x, stream.y};
      multiply_in_warp(squares, place.inside ? uint4{own.x, 0, own.y, 0} : uint4{}, own);
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) multiply_in_warp(products[tile], weights.at[tile][i], own);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = lane % 4 * 2 + i;
      auto both = [&](int tile) { return products[tile][i] + products[tile][i + 2]; };
      send_if(real && token < place.num_tokens, token % CLUSTER,
              &received[token / CLUSTER][blockIdx.x * WARPS + warp][lane / 4], place.barrier,
              {both(0), both(1), both(2), squares[i]});
    }

    const int token = warp * CLUSTER + blockIdx.x, row = lane % 4 * 8 + lane / 4;
    if (token >= place.num_tokens) return;
    barrier_wait(place.barrier, !real);
    float totals[WARPS] = {};
#pragma unroll
    for (int i = 0; i < CLUSTER_WARPS; ++i) totals[i % WARPS] += ((const float*)received[warp][i])[lane];
    store_if(real && (row < MIX || row == 24 + token),
             p.sums + ((place.first + token) * SUMS + min(row, MIX)) * PARTS + part,
             (totals[0] + totals[1]) + (totals[2] + totals[3]));
  }
};

// A mix that comes as sums is finished before the wait. They may still be being written then, so they are read again
// after it. Meanwhile the other warps rehearse the job on zeros, storing nothing, to bring its code into the caches.
template <typename Job>
DEVICE void run(const Problem& p, const MixWeights& w, const Mailboxes& mailboxes, u32 barrier) {
  const Job job(p, barrier);
  const Place& place = job.place;
  Sums<Job::TOKENS> early, late;
  if constexpr (FINISHES) early.load(p.mixes, place.first, place.num_tokens);
  if (threadIdx.x == 0) {
    barrier_init(barrier, 1);
    barrier_arrive_expecting(barrier, job.expected_bytes());
    fence_barrier_init();
  }
  arrive_in_cluster();
  if constexpr (FINISHES) early.finish(mixes, w);
  await_cluster();
#pragma unroll 1
  for (int real = !FINISHES || in_finishing_warp(); real < 2; ++real) {
    typename Job::Weights weights = {};
    Columns columns;
    Mix mix;
    uint4 total = {};  // over the ranks
    if (real) {
      const int chunk = place.token * CHUNKS + place.chunk;
      OneShot shot(mailboxes);
      const float* own = FINISHES ? mixes[place.token - place.first] : p.mixes + place.token * MIX;
      weights = job.load_weights(p);
      if constexpr (FINISHES) __syncthreads(), mix.load(own);
      pdl_wait();
      if constexpr (REDUCES) shot.begin();
      columns.load(p, place, !REDUCES || Job::SENDS);
      if constexpr (FINISHES) late.load(p.mixes, place.first, place.num_tokens);
      else mix.load(own);
      if constexpr (REDUCES && Job::SENDS) shot.send(chunk, columns.own_output());
      if (FINISHES && late.differ_in_block(early)) late.finish(mixes, w), __syncthreads(), mix.load(own);
      if constexpr (REDUCES) shot.count_block(), total = shot.receive_sum<true>(chunk);
    }
    if constexpr (WRITES) columns.write_output(REDUCES ? total : columns.own_output(), mix);
    job(p, weights, columns.streams, mix, real);
  }
}

// The grid's x is the cluster. Along y come the tokens, and then the parts of each group.
extern "C" __global__ void __launch_bounds__(THREADS)
    advance_streams(const __grid_constant__ Problem p, const __grid_constant__ MixWeights w,
                    const __grid_constant__ Mailboxes mailboxes) {
  __shared__ u64 barrier;
  pdl_trigger();
  if (PROJECTS && blockIdx.y >= p.num_tokens) run<Projector>(p, w, mailboxes, shared_address(&barrier));
  else run<Reader>(p, w, mailboxes, shared_address(&barrier));
}
