// What the GEMMs of NVFP4 experts share.
//
// A code times its E4M3 scale has six significant bits, which FP8 cannot hold and FP16 can. So both operands are
// widened to FP16, exactly. A product does not care in which order it meets its inputs, so each operand is paired as is
// cheapest.
#pragma once
#include "gemm/fragments.cuh"

constexpr float WIDENED_ONE = 0x1p-7f;  // codes come out 2^14 too small, and scales are made 2^7 larger

struct Problem {
  const uint4* codes;
  const unsigned short* scales;
  const float* global_scales;
  const uint4* x;
  const float* x_scales;
  unsigned short* out;
  const int *counts, *pairs;
  const float* factors;
  int num_tokens, batch, width, num_chosen;
  float limit;
};

DEVICE u32 multiply_halves(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Four E4M3 values as two pairs in FP16.
DEVICE uint2 widen_e4m3(u32 bytes) {
  uint2 pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(bytes));
  return pairs;
}

// Of a word's eight codes, 0 and 4, 1 and 5, 2 and 6, or 3 and 7, each times `scale`.
DEVICE u32 widen_codes(u32 word, int pair, u32 scale) {
  const u32 signs = pair % 2 ? word : word << 4, sizes = pair % 2 ? word >> 3 : word << 1;
  u32 bytes;  // each has FP16's sign, and the low end of its exponent, with stray bits between
  asm("lop3.b32 %0, 0x80808080, %1, %2, 0xCA;" : "=r"(bytes) : "r"(signs), "r"(sizes));
  return multiply_halves((pair < 2 ? bytes << 8 : bytes) & 0x8E008E00, scale);
}

// One half of a pair, twice. A product takes this form of operand without an instruction.
DEVICE u32 half_twice(u32 pair, int half) {
  if (half) asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(pair));
  else asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(pair));
  return pair;
}

DEVICE u32 word_of(const uint4& v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

// What the stores need to know of a token.
struct Column {
  int pair;
  float scale, factor;
};

DEVICE int x_row(const Problem& p, int pair) { return GATED ? pair / p.num_chosen : pair; }

// The two scales of a piece of 32 inputs.
DEVICE u32 widen_scales(u32 bytes) { return multiply_halves(widen_e4m3(bytes).x, 0x58005800); }

// The eight inputs of a piece that go with one word of its codes, paired as `widen_codes` pairs those.
DEVICE uint4 widen_inputs(const uint4 (&piece)[2], int word) {
  const u32 low = word_of(piece[word / 2], word % 2 * 2), high = word_of(piece[word / 2], word % 2 * 2 + 1);
  const uint2 a = widen_e4m3(permute_bytes(low, high, 0x5140)), b = widen_e4m3(permute_bytes(low, high, 0x7362));
  return {a.x, a.y, b.x, b.y};
}
