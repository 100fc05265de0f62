// `advance_streams` and `mix_coefficients` for a few tokens, where latency is the whole cost. A thread has eight
// columns of one token's streams, and a launch's clusters have one of two jobs:
//
// - One for each token updates its streams, then norms and quantises the next input, and agrees on both scales in one
//   exchange. Under TP it first does the output's all-reduce.
// - PARTS for each GROUP of tokens project a slice of the columns for the next mix, with weights held in registers.
//   Adding up their sums would take another launch, so that and Sinkhorn's steps are left to the next update, which
//   starts while the sublayer still runs.
//
// Macros: N (streams), WIDTH, CLUSTER (blocks), WRITES (an output is to be written), ROUTED (expert outputs to add to
// it), FLOAT_NORM (the norm's weight is float32, not BF16), FINISHES (the mix comes as sums), PROJECTS, RANKS (whose
// parts of the output are still to be summed), OWN_READ (V4's `hc_post_pre`: a reader first projects the streams for
// its read weights, in an exchange of its own).
#include "exchange/mailboxes.cuh"
#include "gpu/eight.cuh"
#include "gpu/rehearsal.cuh"
#include "mhc/mix_sums.cuh"

constexpr int CLUSTER_WARPS = CLUSTER * WARPS, CHUNKS = WIDTH / 8;
constexpr int GROUP = 8, TILES = (MIX + 7) / 8;
constexpr bool REDUCES = RANKS > 1;
static_assert(!PROJECTS || (!WRITES && !FINISHES && TILES <= 3 && CLUSTER_WARPS >= GROUP));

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
  const float *base, *scale;  // of the read weights, with OWN_READ
  int num_tokens;
  int num_projected;  // the projection's rows: MIX, or only N
  float eps, mix_eps;
};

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
};

// They count the bytes that the cluster sends: of the job's sums, and of the read weights'.
DEVICE u32 barrier(int number) {
  __shared__ u64 barriers[2];
  return shared_address(barriers + number);
}

// That of a reader's token, if it came as sums.
__shared__ __align__(16) float finished_mix[MIX];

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

  DEVICE void load(const Problem& p, const Place& at) {
    auto rows = [&](const uint4* all, int count) { return all + (at.token * count * CHUNKS + at.chunk); };
    if constexpr (WRITES) outputs[0] = __ldcg(rows(p.output, 1));
#pragma unroll
    for (int i = 0; i < ROUTED; ++i) outputs[1 + i] = __ldcg(rows(p.routed, ROUTED) + i * CHUNKS);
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

// V4's read weights, from the first N rows of the projection. A thread holds those at its columns.
struct ReadWeights {
  Eight rows[N][N];  // by logit and stream
  float scale, bases[N];

  static DEVICE const uint4* source(const Problem& p, int chunk, int row, int term) {
    return p.projection + (term * p.num_projected * N + row) * CHUNKS + chunk;
  }

  DEVICE void load(const Problem& p, int chunk) {
#pragma unroll
    for (int row = 0; row < N * N; ++row) {
      rows[row / N][row % N] = widen(*source(p, chunk, row, 0));
      add(rows[row / N][row % N], 1, widen(*source(p, chunk, row, 1)));
      pin(rows[row / N][row % N].at);
    }
    scale = p.scale[0];
#pragma unroll
    for (int i = 0; i < N; ++i) bases[i] = p.base[i];
  }

  DEVICE void compute(const Problem& p, const Place& place, const uint4* streams, float* reads, bool real) const {
    static_assert(!OWN_READ || (N <= 4 && CLUSTER_WARPS <= 32));
    __shared__ float4 received[CLUSTER_WARPS][2];
    const int lane = threadIdx.x % 32;
    float sums[5] = {};  // the logits, and the squares
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const Eight stream = widen(place.inside ? streams[j] : uint4{});
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        sums[4] += stream.at[i] * stream.at[i];
#pragma unroll
        for (int logit = 0; logit < N; ++logit) sums[logit] += stream.at[i] * rows[logit][j].at[i];
      }
    }
#pragma unroll
    for (int step = 16; step; step /= 2)
#pragma unroll
      for (float& sum : sums) sum += __shfl_xor_sync(~0u, sum, step);
    const float4 sent = lane % 2 ? float4{sums[4]} : float4{sums[0], sums[1], sums[2], sums[3]};
    send_if(real && lane < 2 * CLUSTER, lane / 2 % CLUSTER, &received[blockIdx.x * WARPS + threadIdx.x / 32][lane % 2],
            barrier(1), sent);

    barrier_wait(barrier(1), !real);
    float totals[2] = {};  // lane i has the i-th sum
#pragma unroll
    for (int i = 0; i < CLUSTER_WARPS; ++i) totals[i % 2] += ((const float*)received[i])[lane % 8];
    const float total = totals[0] + totals[1];
    const float slope = scale * rsqrtf(__shfl_sync(~0u, total, 4) * (1.0f / (N * WIDTH)) + p.eps);
#pragma unroll
    for (int i = 0; i < N; ++i) reads[i] = sigmoid(slope * __shfl_sync(~0u, total, i) + bases[i]) + p.mix_eps;
  }
};

// Reads, norms and quantises a token's next input, and stores its streams.
struct Reader {
  Place place;
  struct Weights {
    Eight gain;
    ReadWeights read;
  };

  static DEVICE Place place_of(const Problem& p) {
    const int token = blockIdx.y, chunk = blockIdx.x * THREADS + threadIdx.x;
    return {token, 1, token, min(chunk, CHUNKS - 1), chunk < CHUNKS};
  }

  DEVICE Reader(const Problem& p) : place(place_of(p)) {
    prefetch_to_l2(p.norm + place.chunk * (1 + FLOAT_NORM));
#pragma unroll
    for (int i = 0; i < OWN_READ * N * N / 4; ++i)  // eight threads share a line
      prefetch_to_l2(ReadWeights::source(p, place.chunk, 4 * i + threadIdx.x % 8 / 2, threadIdx.x % 2));
  }

  DEVICE Weights load_weights(const Problem& p) const {
    Weights weights;
    weights.gain = FLOAT_NORM ? reinterpret_cast<const Eight*>(p.norm)[place.chunk] : widen(p.norm[place.chunk]);
    if constexpr (OWN_READ) weights.read.load(p, place.chunk);
    return weights;
  }

  DEVICE int expected_bytes() const { return CLUSTER_WARPS * sizeof(float4); }

  DEVICE void operator()(const Problem& p, const Weights& weights, const uint4* streams, Mix mix, bool real) const {
    __shared__ float4 received[CLUSTER_WARPS];
    const int lane = threadIdx.x % 32, own = place.token * CHUNKS + place.chunk;
    const bool stores = real && place.inside, leads = real && blockIdx.x == 0;
    if constexpr (OWN_READ) weights.read.compute(p, place, streams, mix.at, real);
    Eight x = {};
#pragma unroll
    for (int j = 0; j < N; ++j) add(x, mix.at[j], widen(streams[j]));
    x = widen(narrow(x));
    float squares = 0, largest = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      squares += x.at[i] * x.at[i];
      largest = fmaxf(largest, fabsf(x.at[i] *= weights.gain.at[i]));
    }
    squares = place.inside ? squares : 0;
    largest = __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(largest)));
#pragma unroll
    for (int step = 16; step; step /= 2) squares += __shfl_xor_sync(~0u, squares, step);
    send_if(real && lane < CLUSTER, lane % CLUSTER, received + blockIdx.x * WARPS + threadIdx.x / 32, barrier(0),
            {squares, largest});

#pragma unroll
    for (int j = 0; j < N * WRITES; ++j)
      store_if(stores, p.new_values + (place.token * N * CHUNKS + place.chunk) + j * CHUNKS, streams[j]);

    barrier_wait(barrier(0), !real);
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
  Place place;
  struct Weights {
    uint4 at[TILES][2 * N];
  };

  static DEVICE Place place_of(const Problem& p) {
    const int first = blockIdx.y / PARTS * GROUP, row = threadIdx.x % 32 / 4;
    const int warp = blockIdx.y % PARTS * CLUSTER_WARPS + blockIdx.x * WARPS + threadIdx.x / 32;
    const int chunk = 4 * warp + threadIdx.x % 4;
    const int num_tokens = min(p.num_tokens - first, GROUP);
    return {first, num_tokens, first + min(row, num_tokens - 1), min(chunk, CHUNKS - 1), chunk < CHUNKS};
  }

  DEVICE Projector(const Problem& p) : place(place_of(p)) {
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
              &received[token / CLUSTER][blockIdx.x * WARPS + warp][lane / 4], barrier(0),
              {both(0), both(1), both(2), squares[i]});
    }

    const int token = warp * CLUSTER + blockIdx.x, row = lane % 4 * 8 + lane / 4;
    if (token >= place.num_tokens) return;
    barrier_wait(barrier(0), !real);
    float totals[WARPS] = {};
#pragma unroll
    for (int i = 0; i < CLUSTER_WARPS; ++i) totals[i % WARPS] += ((const float*)received[warp][i])[lane];
    store_if(real && (row < MIX || row == 24 + token),
             p.sums + ((place.first + token) * SUMS + min(row, MIX)) * PARTS + blockIdx.y % PARTS,
             (totals[0] + totals[1]) + (totals[2] + totals[3]));
  }
};

// A mix that comes as sums is finished by a warp of a second warpgroup, which gives its registers to the first. They
// meet only when the output is there.
DEVICE void meet_finisher() { sync_threads(1, THREADS + 32); }

DEVICE void finish(const Problem& p, const MixWeights& w) {
  const int token = blockIdx.y, lane = threadIdx.x % 32;
  finish_mix(finished_mix, p.mixes + token * SUMS * PARTS, w);
  meet_finisher();
  if (!OWN_READ && blockIdx.x == 0 && lane < MIX) p.finished[token * MIX + lane] = finished_mix[lane];
}

// While it waits for such a mix, a block has time to rehearse its job on zeros.
template <typename Job>
DEVICE void run(const Problem& p, const Mailboxes& mailboxes) {
  const Job job(p);
  const Place& place = job.place;
  if (threadIdx.x == 0) {
    for (int i = 0; i <= OWN_READ; ++i) {
      barrier_init(barrier(i), 1);
      barrier_arrive_expecting(barrier(i), (1 + i) * job.expected_bytes());
    }
    fence_barrier_init();
  }
  arrive_in_cluster();
  await_cluster();
#pragma unroll 1
  for (int real = !FINISHES; real < 2; ++real) {
    typename Job::Weights weights = {};
    Columns columns;
    Mix mix;
    uint4 output = {};
    if (real) {
      const int chunk = place.token * CHUNKS + place.chunk;
      OneShot shot(mailboxes);
      weights = job.load_weights(p);
      pdl_wait();
      if constexpr (REDUCES) shot.begin();
      columns.load(p, place);
      if constexpr (!FINISHES && (WRITES || !(PROJECTS || OWN_READ))) mix.load(p.mixes + place.token * MIX);
      output = columns.own_output();
      if constexpr (REDUCES) shot.send(chunk, output), output = shot.receive_sum<true>(chunk);
      if constexpr (FINISHES) meet_finisher(), mix.load(finished_mix);
      else if constexpr (REDUCES) __syncthreads();
      if constexpr (REDUCES) shot.count_block();
    }
    if constexpr (WRITES) columns.write_output(output, mix);
    job(p, weights, columns.streams, mix, real);
  }
}

constexpr int JOB_REGISTERS = OWN_READ ? 248 : 168, FINISHER_REGISTERS = 56;

// The grid's x is the cluster. Along y are the tokens, or the parts of each group.
extern "C" __global__ void __maxnreg__(FINISHES ? (JOB_REGISTERS + FINISHER_REGISTERS) / 2 : 255)
    advance_streams(const __grid_constant__ Problem p, const __grid_constant__ MixWeights w,
                    const __grid_constant__ Mailboxes mailboxes) {
  pdl_trigger();
  if (!FINISHES || __shfl_sync(~0u, threadIdx.x < THREADS, 0)) {
    if constexpr (FINISHES) grow_registers<JOB_REGISTERS>();
    if constexpr (PROJECTS) run<Projector>(p, mailboxes);
    else run<Reader>(p, mailboxes);
  } else if constexpr (FINISHES) {
    shrink_registers<FINISHER_REGISTERS>();
    arrive_in_cluster();
    if (threadIdx.x < THREADS + 32) finish(p, w);
  }
}
