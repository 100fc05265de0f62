// RoPE and the Q8 quantiser, on pairs of BF16 values.
#pragma once
#include "gpu/hopper.cuh"

// The larger magnitudes, ignoring NaN, with arbitrary signs.
DEVICE u32 larger_pairs(u32 a, u32 b) {
  asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE u32 pack_e4m3(float a, float b, float c, float d) {
  u32 bytes;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(bytes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return bytes;
}

DEVICE u32 turn(u32 pair, float cos, float sin) {
  const float even = low_bf16(pair), odd = high_bf16(pair);
  return pack_bf16(even * cos - odd * sin, even * sin + odd * cos);
}

// The bits of Q8's scale for a group, from those of its largest magnitude.
DEVICE u32 q8_scale(u32 largest) {
  return (__float_as_uint(fmaxf(__uint_as_float(largest), 1e-4f) * (1.0f / 448)) + 0x7FFFFF) & 0x7F800000;
}

DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
