// The instructions that only attention and the indexer use.
#pragma once
#include "gpu/pairs.cuh"

// Tells the compiler that a branch takes whole warps, so that descriptors stay in uniform registers.
DEVICE bool uniform(bool condition) { return __any_sync(0xFFFFFFFF, condition); }
DEVICE u32 opaque(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}
// `sync_threads`, which also tells whether any of them has the condition.
DEVICE bool any_of_threads(u32 id, u32 count, bool condition) {
  u32 any;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(id), "r"(count), "r"((u32)condition)
               : "memory");
  return any;
}
// An arrival that needs no branch between products.
DEVICE void barrier_arrive_if(u32 barrier, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(barrier),
               "r"((u32)wanted)
               : "memory");
}
DEVICE void pin(u32 (&fragment)[4]) {
  asm volatile("" : "+r"(fragment[0]), "+r"(fragment[1]), "+r"(fragment[2]), "+r"(fragment[3]));
}
// Stops the assembler from sinking loads towards their first use.
DEVICE void keep_order() { __syncwarp(); }

// Loads that need no branch, and stay between the products that hide their latency.
DEVICE void load_global(u32* words, const uint4* source, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
               : "l"(source), "r"((u32)wanted));
}
DEVICE void load_global(u32* words, const uint4* source) {
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(source));
}
DEVICE void load_global(u32* word, const u32* source) {
  asm volatile("ld.global.u32 %0, [%1];" : "=r"(*word) : "l"(source));
}
DEVICE void load_global(u32* word, const u32* source, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u32 %0, [%1]; }"
               : "+r"(*word)
               : "l"(source), "r"((u32)wanted));
}
DEVICE void load_global(u32* words, const uint2* source, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.v2.u32 {%0, %1}, [%2]; }"
               : "+r"(words[0]), "+r"(words[1])
               : "l"(source), "r"((u32)wanted));
}
DEVICE void load_global(u32* byte, const u8* source, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u8 %0, [%1]; }"
               : "+r"(*byte)
               : "l"(source), "r"((u32)wanted));
}
DEVICE void prefetch_to_l2(const void* source, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
}
DEVICE void await_bulk_reads() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Stores 8 x 8 matrices from their fragments. Lane 8m + r gives the address of row r of matrix m.
DEVICE void store_transposed(u32 address, u32 first, u32 second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(address), "r"(first), "r"(second)
               : "memory");
}

// The same object in the shared memory of another block of the cluster.
template <class T>
DEVICE T* in_block(T* object, u32 rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(object) : "r"(rank));
  return object;
}

DEVICE void meet_cluster() { arrive_in_cluster(), await_cluster(); }
DEVICE void sync_cluster_shared() { release_shared(), meet_cluster(); }

// Stores into the same object of block `rank` of the cluster, and counts the bytes at that block's `barrier`.
DEVICE void send(u32 rank, const uint4* object, uint4 words, u32 barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                   cluster_address(shared_address(object), rank)),
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(cluster_address(barrier, rank))
               : "memory");
}
DEVICE void send(u32 rank, const u32* object, u32 word, u32 barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                   cluster_address(shared_address(object), rank)),
               "r"(word), "r"(cluster_address(barrier, rank))
               : "memory");
}

// The fragment of an 8 x 8 matrix's transpose.
DEVICE u32 transposed(u32 fragment) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(fragment));
  return fragment;
}

DEVICE u32 select_bits(u32 mask, u32 ones, u32 zeros) {
  asm("lop3.b32 %0, %1, %0, %2, 0xCA;" : "+r"(ones) : "r"(mask), "r"(zeros));
  return ones;
}
DEVICE u32 multiply_pairs(u32 a, u32 b) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// One half of a pair, twice. A product takes this form of operand without an instruction.
DEVICE u32 twice(u32 pair, int half) {
  if (half) asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(pair));
  else asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(pair));
  return pair;
}
DEVICE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// The half of a descriptor that varies, in units of 16 bytes.
DEVICE u32 describe(u32 address) { return swizzled_rows(address); }
// For a transposed operand of more than 64 columns: the distance from one slab to the next.
DEVICE u32 with_slab_stride(u32 low, u32 bytes) { return low + ((bytes / 16 - 1) << 16); }
DEVICE u64 descriptor(u32 low) {
  u64 whole;
  asm("mov.b64 %0, {%1, %2};" : "=l"(whole) : "r"(low), "r"((u32)(swizzled_rows(0) >> 32)));
  return whole;
}

// BF16 products of shape 64 x N x 16.
#define FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define NAMES_4 "%0, %1, %2, %3"
#define NAMES_8 NAMES_4 ", %4, %5, %6, %7"
#define NAMES_16 NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define PRODUCTS(N, NAMES, X0, X1, X2, X3, X4, X5, ...)                                                          \
  /* d = a b + (accumulate ? d : 0), with `a` in registers. */                                                   \
  DEVICE void multiply(float (&d)[N / 2], const u32 (&a)[4], u32 b, u32 accumulate) {                            \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, " X5 ", 0; wgmma.mma_async.sync.aligned.m64n" #N                \
                 "k16.f32.bf16.bf16 {" NAMES "}, {" X0 ", " X1 ", " X2 ", " X3 "}, " X4 ", p, 1, 1, 0; }"        \
                 : __VA_ARGS__                                                                                   \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor(b)), "r"(accumulate));             \
  }                                                                                                              \
  /* The same, with `a` transposed in shared memory. */                                                          \
  DEVICE void multiply_transposed(float (&d)[N / 2], u32 a, u32 b, u32 accumulate) {                             \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, " X2 ", 0; wgmma.mma_async.sync.aligned.m64n" #N                \
                 "k16.f32.bf16.bf16 {" NAMES "}, " X0 ", " X1 ", p, 1, 1, 1, 0; }"                               \
                 : __VA_ARGS__                                                                                   \
                 : "l"(descriptor(a)), "l"(descriptor(b)), "r"(accumulate));                                     \
  }
PRODUCTS(8, NAMES_4, "%4", "%5", "%6", "%7", "%8", "%9", FOUR(0))
PRODUCTS(16, NAMES_8, "%8", "%9", "%10", "%11", "%12", "%13", FOUR(0), FOUR(4))
PRODUCTS(32, NAMES_16, "%16", "%17", "%18", "%19", "%20", "%21", SIXTEEN(0))
PRODUCTS(64, NAMES_32, "%32", "%33", "%34", "%35", "%36", "%37", SIXTEEN(0), SIXTEEN(16))

// The product of shape 64 x 8 x 16: d += a b.
DEVICE void multiply_narrow(float (&d)[4], u32 a, u32 b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {" NAMES_4 "}, %4, %5, 1, 1, 1, 0, 0;"
               : FOUR(0)
               : "l"(descriptor(a)), "l"(descriptor(b)));
}

// The product of shape 64 x 256 x 16, with `b` transposed.
DEVICE void multiply_wide(float (&d)[128], u32 a, u32 b, u32 accumulate) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %130, 0;"
               "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {" NAMES_32
               ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
               ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
               ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
               ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
               ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
               ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
               "}, %128, %129, p, 1, 1, 0, 1; }"
               : SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48), SIXTEEN(64), SIXTEEN(80), SIXTEEN(96), SIXTEEN(112)
               : "l"(descriptor(a)), "l"(descriptor(b)), "r"(accumulate));
}
