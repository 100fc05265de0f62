// Moves boxes of a BF16 matrix with TMA.
#pragma once
#include "gpu/hopper.cuh"

// From `nvrtc.TensorMap`.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }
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
