// Attention without a mask for heads of 64, on Hopper.
//
// A block has one head, and each of its CONSUMERS warpgroups 64 queries. One more thread streams keys and values
// through a ring. At this head size the exponentials take as long as the products. So a warpgroup starts a stage's
// scores together with the product of the stage before, and takes the softmax while the next has the tensor cores.
#include "gpu/pairs.cuh"
#include "gpu/tensor_map.cuh"

constexpr int CONSUMERS = 3, STAGES = 4, KEYS = 128, ROW_CHUNKS = 8;

struct Problem {
  u32* out;
  int num_patches;
  float scale;  // of a score, for a power of two
};

struct Shared {
  uint4 queries[CONSUMERS][64 * ROW_CHUNKS];
  uint4 keys[STAGES][KEYS * ROW_CHUNKS], values[STAGES][KEYS * ROW_CHUNKS];
  u64 full[STAGES], empty[STAGES];
};

#define FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define EIGHT(i) FOUR(i), FOUR(i + 4)
#define THIRTY_TWO(i) EIGHT(i), EIGHT(i + 8), EIGHT(i + 16), EIGHT(i + 24)
#define FIRST_NAMES                                                        \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"

DEVICE void start_scores(float (&d)[KEYS / 2], const void* queries, const void* keys) {
  const u64 a = swizzled_rows(shared_address(queries)), b = swizzled_rows(shared_address(keys));
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < 4; ++k)
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %66, 0;"
                 "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" FIRST_NAMES
                 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
                 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
                 "}, %64, %65, p, 1, 1, 0, 0; }"
                 : THIRTY_TWO(0), THIRTY_TWO(32)
                 : "l"(a + 2 * k), "l"(b + 2 * k), "r"(k));
  wgmma_commit();
}

// d += weights times values, whose rows are the product's inner axis.
DEVICE void start_mixing(float (&d)[32], const u32 (&weights)[KEYS / 4], const void* values) {
  const u64 b = swizzled_rows(shared_address(values));
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < KEYS / 16; ++k) {
    const u32* a = weights + 4 * k;
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" FIRST_NAMES
                 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                 : THIRTY_TWO(0)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b + 16 * ROW_CHUNKS * k));
  }
  wgmma_commit();
}

// The running softmax of a thread's two queries. Element i of a fragment belongs to query i / 2 % 2.
struct Softmax {
  float largest[2] = {-1e30f, -1e30f}, totals[2] = {}, decays[2];

  // Turns scores into weights, in place.
  DEVICE void weigh(float (&scores)[KEYS / 2], float scale) {
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      float top = largest[query];
#pragma unroll
      for (int i = 2 * query; i < KEYS / 2; i += 4) top = fmaxf(top, fmaxf(scores[i], scores[i + 1]));
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
      decays[query] = power_of_two((largest[query] - top) * scale);
      largest[query] = top;
      totals[query] *= decays[query];
    }
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i) {
      scores[i] = power_of_two(fmaf(scores[i], scale, -largest[i / 2 % 2] * scale));
      totals[i / 2 % 2] += scores[i];
    }
  }
};

DEVICE void narrow(u32 (&weights)[KEYS / 4], const float (&scores)[KEYS / 2]) {
#pragma unroll
  for (int i = 0; i < KEYS / 4; ++i) weights[i] = pack_bf16(scores[2 * i], scores[2 * i + 1]);
}

// The warpgroups take the tensor cores in turn, each at a barrier of its own.
DEVICE void await_turn(int group) { sync_threads(1 + group, 256); }
DEVICE void pass_turn(int group) {
  asm volatile("bar.arrive %0, 256;" ::"r"(group + 1 < CONSUMERS ? 2 + group : 1) : "memory");
}

DEVICE void store(const Problem& p, const float (&sums)[32], const Softmax& softmax, int group) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int query = 0; query < 2; ++query) {
    float total = softmax.totals[query];
    total += __shfl_xor_sync(~0u, total, 1);
    total += __shfl_xor_sync(~0u, total, 2);
    const int patch = (blockIdx.x * CONSUMERS + group) * 64 + threadIdx.x / 32 % 4 * 16 + 8 * query + lane / 4;
    if (patch >= p.num_patches) continue;
    u32* out = p.out + ((u64)patch * gridDim.y + blockIdx.y) * 32 + lane % 4;
    const float factor = 1 / total;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      out[4 * i] = pack_bf16(sums[4 * i + 2 * query] * factor, sums[4 * i + 2 * query + 1] * factor);
  }
}

// The keys come last stage first, since that one alone needs a mask.
DEVICE void consume(const Problem& p, Shared& shared, int group, int num_turns) {
  float scores[KEYS / 2], sums[32] = {};
  u32 weights[KEYS / 4];
  Softmax softmax;
  if (group == CONSUMERS - 1) pass_turn(group);
  barrier_wait(shared_address(shared.full), 0);
  start_scores(scores, shared.queries[group], shared.keys[0]);
  wgmma_wait<0>();
  pin(scores);
  const int num_keys = p.num_patches - (num_turns - 1) * KEYS - threadIdx.x % 4 * 2;
#pragma unroll
  for (int i = 0; i < KEYS / 2; ++i) scores[i] = i / 4 * 8 + i % 2 < num_keys ? scores[i] : -1e30f;
  softmax.weigh(scores, p.scale);
  narrow(weights, scores);

#pragma unroll 1
  for (u32 turn = 1; turn < num_turns; ++turn) {
    const u32 stage = turn % STAGES, before = (turn - 1) % STAGES;
    barrier_wait(shared_address(shared.full + stage), turn / STAGES % 2);
    await_turn(group);
    start_scores(scores, shared.queries[group], shared.keys[stage]);
    start_mixing(sums, weights, shared.values[before]);
    pass_turn(group);
    wgmma_wait<1>();
    pin(scores);
    softmax.weigh(scores, p.scale);
    pin(scores);
    wgmma_wait<0>();
    pin(sums);
    if (threadIdx.x % 32 == 0) barrier_arrive(shared_address(shared.empty + before));
    narrow(weights, scores);
#pragma unroll
    for (int i = 0; i < 32; ++i) sums[i] *= softmax.decays[i / 2 % 2];
    pin(sums);
  }
  start_mixing(sums, weights, shared.values[(num_turns - 1) % STAGES]);
  wgmma_wait<0>();
  pin(sums);
  store(p, sums, softmax, group);
}

extern "C" __global__ void __launch_bounds__(128 * (CONSUMERS + 1), 1)
    patch_attention(const __grid_constant__ TensorMap queries, const __grid_constant__ TensorMap keys,
                    const __grid_constant__ TensorMap values, const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < STAGES) {
    barrier_init(shared_address(shared.full + threadIdx.x), 1);
    barrier_init(shared_address(shared.empty + threadIdx.x), 4 * CONSUMERS);
  }
  fence_barrier_init();
  __syncthreads();
  pdl_wait();
  pdl_trigger();

  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0), num_turns = (p.num_patches + KEYS - 1) / KEYS;
  if (group < CONSUMERS) {
    grow_registers<160>();
    return consume(p, shared, group, num_turns);
  }
  shrink_registers<32>();
  if (threadIdx.x % 128) return;
  const int column = 64 * blockIdx.y;
#pragma unroll 1
  for (u32 turn = 0; turn < num_turns; ++turn) {
    const u32 stage = turn % STAGES, full = shared_address(shared.full + stage), first = (num_turns - 1 - turn) * KEYS;
    barrier_wait(shared_address(shared.empty + stage), turn / STAGES % 2 ^ 1);
    barrier_arrive_expecting(full, 2 * sizeof(shared.keys[0]) + (turn ? 0 : sizeof(shared.queries)));
    for (int i = 0; turn == 0 && i < CONSUMERS; ++i)
      load_box(shared.queries[i], queries, (blockIdx.x * CONSUMERS + i) * 64, column, full);
    load_box(shared.keys[stage], keys, first, column, full);
    load_box(shared.values[stage], values, first, column, full);
  }
}
