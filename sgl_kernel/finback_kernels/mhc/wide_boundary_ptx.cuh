// The instructions that only `wide_boundary.cu` uses.
#pragma once
#include "gpu/hopper.cuh"

// From `nvrtc.TensorMap`.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

DEVICE void load_box(void* target, const TensorMap& map, int row, int column, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               ::"r"(shared_address(target)), "l"(&map), "r"(column), "r"(row), "r"(barrier)
               : "memory");
}
// Returns once the store before this one has read its box.
DEVICE void store_box(const void* source, const TensorMap& map, int row, int column) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%1, {%2, %3}], [%0];\n"
      "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 1;" ::"r"(shared_address(source)),
      "l"(&map), "r"(column), "r"(row)
      : "memory");
}
DEVICE void await_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// d += a b, of shape 64 x 48 x 16 in BF16.
DEVICE void multiply_add(float (&d)[24], u64 a, u64 b) {
#define SIX(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5])
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n48k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, "
      "%12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23}, %24, %25, 1, 1, 1, 0, 0;"
      : SIX(0), SIX(6), SIX(12), SIX(18)
      : "l"(a), "l"(b));
}
