// A thread's eight columns of a BF16 row, in float32.
#pragma once
#include "gpu/pairs.cuh"

struct Eight {
  float at[8];
};

DEVICE Eight widen(uint4 packed) {
  return {{low_bf16(packed.x), high_bf16(packed.x), low_bf16(packed.y), high_bf16(packed.y), low_bf16(packed.z),
           high_bf16(packed.z), low_bf16(packed.w), high_bf16(packed.w)}};
}
DEVICE uint4 narrow(const Eight& v) {
  return {pack_bf16(v.at[0], v.at[1]), pack_bf16(v.at[2], v.at[3]), pack_bf16(v.at[4], v.at[5]),
          pack_bf16(v.at[6], v.at[7])};
}
DEVICE void add(Eight& total, float weight, const Eight& v) {
#pragma unroll
  for (int i = 0; i < 8; ++i) total.at[i] += weight * v.at[i];
}
// `scale` is from `q8_scale`.
DEVICE uint2 q8_codes(const Eight& v, u32 scale) {
  const float by = __uint_as_float(0x7F000000 - scale);
  return {pack_e4m3(v.at[0] * by, v.at[1] * by, v.at[2] * by, v.at[3] * by),
          pack_e4m3(v.at[4] * by, v.at[5] * by, v.at[6] * by, v.at[7] * by)};
}
