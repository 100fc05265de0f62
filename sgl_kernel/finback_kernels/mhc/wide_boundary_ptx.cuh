// The instructions that only `wide_boundary.cu` uses.
#pragma once
#include "gpu/hopper.cuh"
#include "gpu/tensor_map.cuh"

// d += a b, of shape 64 x 48 x 16 in BF16.
DEVICE void multiply_add(float (&d)[24], u64 a, u64 b) {
#define SIX(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5])
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n48k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, "
      "%12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23}, %24, %25, 1, 1, 1, 0, 0;"
      : SIX(0), SIX(6), SIX(12), SIX(18)
      : "l"(a), "l"(b));
}
