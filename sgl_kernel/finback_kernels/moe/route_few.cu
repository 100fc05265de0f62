// The router of a few tokens in one launch.
//
// A scoring block has eight experts' weights in registers before its predecessor ends, with split-K over its warps. It
// takes four tokens at a time, and posts their scores in the gate's workspace. The last block, with a warp for each
// token, polls the scores themselves, which spares a fence and a flag. It empties the workspace and writes the routing.
// Both kinds of block rehearse before their wait.
//
// Macros: E (experts, a multiple of 4), K (inputs, a multiple of 8), CHOSEN, MARKS (marked tokens have another bias).
#include "gemm/eight_rows.cuh"

constexpr int SCORERS = (E + 7) / 8;                // the grid has one or more teams of them, which share the tokens
constexpr int SLOTS = (E + 127) / 128 * 4;          // consecutive experts, for each lane that chooses
constexpr u32 POSTED = 0x80000000;                  // no score is negative, so the sign tells one from an empty place
constexpr int BARRED = 0x80000000;                  // below every key

struct Problem {
  const u32* x;         // [T, K]
  const uint4* weight;  // [E, K]
  const float *bias, *marked_bias;
  const bool* marks;
  u32* workspace;  // [T, E]
  const int* num_live;
  u64* usage;
  int* experts;  // this and the next three are the `Routing`
  float* weights;
  int* counts;
  int* pairs;
  int num_tokens, normalize;
  float scale;
};

DEVICE void post_if(u32 wanted, u32* place, float score) {
  asm volatile(IF_FIRST_OPERAND("st.relaxed.gpu.global.u32 [%1], %2")
               ::"r"(wanted), "l"(place), "r"(__float_as_uint(score) | POSTED)
               : "memory");
}
DEVICE void peek_four(u32* words, const u32* places) {
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(places)
               : "memory");
}

// `sqrt(softplus(logit))`, with the softplus of router.py.
DEVICE float score(float logit) {
  const float small = __expf(-fabsf(logit)), series = small * (1 - small * (0.5f - small * (1.0f / 3 - small * 0.25f)));
  float root = fmaxf(logit, 0) + (small < 1.0f / 32 ? series : __logf(1 + small));
  asm("sqrt.approx.f32 %0, %0;" : "+f"(root));
  return root;
}

DEVICE void post_scores(const Problem& p) {
  const int expert = blockIdx.x % SCORERS * 8 + threadIdx.x % 32 / 4;
  const EightRows rows(p.weight + min(expert, E - 1) * (K / 8));
  const int stride = (gridDim.x - 1) / SCORERS * 4, start = blockIdx.x / SCORERS * 4;
#pragma unroll 1
  for (int first = start - stride; first < p.num_tokens; first += stride) {  // from a rehearsal on
    if (first == start) pdl_wait(), pdl_trigger();
    const int token = first + threadIdx.x % 4;
    const float logit = rows.times(p.x + first * (K / 2), first < start ? 0 : p.num_tokens - first);
    const bool posts = first >= start && threadIdx.x < 32 && token < p.num_tokens && expert < E;
    post_if(posts, p.workspace + token * E + expert, score(logit));
  }
}

// The bound turns a lost score into an error instead of a hang.
DEVICE void collect_scores(u32* workspace, float (&scores)[SLOTS], int lane, bool real) {
  u32 words[SLOTS], all, tries = 0;
  do {
    if (++tries == 1 << 25) __trap();
#pragma unroll
    for (int slot = 0; slot < SLOTS; slot += 4) peek_four(words + slot, workspace + min(lane * SLOTS + slot, E - 4));
    all = POSTED;
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) all &= words[slot];
  } while (!__all_sync(~0u, all) && real);
  __syncwarp();
#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot) {
    scores[slot] = fabsf(__uint_as_float(words[slot]));
    if (slot % 4 == 0) store_if(real && lane * SLOTS + slot < E, (uint4*)(workspace + lane * SLOTS + slot), {});
  }
}

// An integer in the floats' order, which a warp reduces in one instruction. A sum's NaN is positive, so it is not
// BARRED, and still chooses distinct real experts.
DEVICE int key(float score, float bias) { return ordered(__float_as_int(score + bias)); }

// Lane j gets the expert with the j-th best key, the lower id first on a tie.
DEVICE u32 choose(int (&keys)[SLOTS], int lane) {
  u32 chosen = 0;
#pragma unroll
  for (int place = 0; place < CHOSEN; ++place) {
    int best = BARRED, own = 0;
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) best = max(best, keys[slot]);
#pragma unroll
    for (int slot = SLOTS - 1; slot >= 0; --slot) own = keys[slot] == best ? slot : own;
    const int winner = __ffs(__ballot_sync(~0u, best == __reduce_max_sync(~0u, best))) - 1;
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) keys[slot] = lane == winner && own == slot ? BARRED : keys[slot];
    const u32 expert = __shfl_sync(~0u, lane * SLOTS + own, winner);
    if (lane == place) chosen = expert;
  }
  return chosen;
}

DEVICE void route_token(const Problem& p, int token, bool live, const float (&biases)[SLOTS], int* counts, int lane,
                        bool real) {
  float scores[SLOTS];
  int keys[SLOTS];
  collect_scores(p.workspace + token * E, scores, lane, real);
#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot)
    keys[slot] = lane * SLOTS + slot < E ? key(scores[slot], biases[slot]) : BARRED;
  const u32 expert = choose(keys, lane), pair = token * CHOSEN + lane;
  const int arrival = lane < CHOSEN && live ? atomicAdd(counts + expert, 1) : 0;

  float share = 0, total = 0;
#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot) {
    const float offered = __shfl_sync(~0u, scores[slot], expert / SLOTS);
    if (expert % SLOTS == slot) share = offered;
  }
#pragma unroll
  for (int place = 0; place < CHOSEN; ++place) total += __shfl_sync(~0u, share, place);
  const bool stores = real && lane < CHOSEN;
  store_if(stores, (u32*)p.experts + pair, live ? expert : ~0u);
  store_if(stores, p.weights + pair, (p.normalize ? __fdividef(share, total + 1e-20f) : share) * p.scale);
  store_if(stores && live, (u32*)p.pairs + expert * p.num_tokens + arrival, pair);
}

DEVICE void write_routing(const Problem& p) {
  __shared__ int counts[E];
  const int lane = threadIdx.x % 32;
  float biases[SLOTS];
  auto load_biases = [&](const float* bias) {
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) biases[slot] = bias[min(lane * SLOTS + slot, E - 1)];
  };
  load_biases(p.bias);
  for (int expert = threadIdx.x; expert < E; expert += THREADS) counts[expert] = 0;
  __syncthreads();
  pdl_trigger();

#pragma unroll 1
  for (int real = 0; real < 2; ++real) {
    if (real) pdl_wait();
    const int num_live = real ? *p.num_live : 0;
#pragma unroll 1
    for (int token = threadIdx.x / 32; token < p.num_tokens; token += WARPS) {
      if constexpr (MARKS) load_biases(real && p.marks[token] ? p.marked_bias : p.bias);
      route_token(p, token, token < num_live, biases, counts, lane, real);
    }
    __syncthreads();
    int num_used = 0;
#pragma unroll
    for (int first = 0; first < E; first += THREADS) {
      const int expert = first + threadIdx.x, count = expert < E ? counts[expert] : 0;
      store_if(real && expert < E, (u32*)p.counts + expert, count);
      num_used += __syncthreads_count(count);
    }
    if (real && threadIdx.x < 2) atomicAdd(p.usage + threadIdx.x, threadIdx.x == 0 ? num_used : 1);
  }
}

// The scorers wait for nothing in this grid and are scheduled first, so the grid need not be resident all at once.
extern "C" __global__ void __launch_bounds__(THREADS, 1) route_few(const __grid_constant__ Problem p) {
  if (blockIdx.x + 1 < gridDim.x) post_scores(p);
  else write_routing(p);
}
