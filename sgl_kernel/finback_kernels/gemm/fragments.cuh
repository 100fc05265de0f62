// The arithmetic on a thread's fragments that the GEMMs of tiles share. See tiles.py for the layout.
#pragma once
#include "gpu/pairs.cuh"

// A value that all lanes of the warp have, in a form that the compiler knows as such.
DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

// One product's fragment from a thread's part of an FP4 record: a word for each output, and their exponents.
DEVICE void widen_fp4(u32 (&a)[4], const u32* words, u32 exponents, int product) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    // The E5M2 codes of E2M1's eight magnitudes times 2^(exponent - 13).
    const u32 word = words[2 * product + half], sizes = word & 0x77777777;
    const u32 exponent = permute_bytes(exponents, 0, 0x4440 + 2 * product + half);
    const u32 low = 0x0A080400 + exponent * 0x04040400, high = 0x12100E0C + exponent * 0x04040404;
    a[half] = permute_bytes(low, high, sizes) | (word & 0x80808080);
    a[half + 2] = permute_bytes(low, high, sizes >> 16) | (word << 4 & 0x80808080);
  }
}

// Two outputs in BF16, from their sums, their rows' scales and their token's.
DEVICE u32 scaled(float2 sums, float2 scales, float scale) {
  return pack_bf16(sums.x * scales.x * scale, sums.y * scales.y * scale);
}

// Of a BF16 gate and the up value above it.
DEVICE float swiglu(u32 pair, float limit) {
  const float gate = fminf(low_bf16(pair), limit), up = fminf(fmaxf(high_bf16(pair), -limit), limit);
  return __fdividef(gate, 1 + power_of_two(gate * -1.4426950409f)) * up;
}
