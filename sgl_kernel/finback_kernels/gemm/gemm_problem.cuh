// What a launch of any GEMM on the layout of tiles.py computes.
#pragma once
#include "gpu/hopper.cuh"

struct ProblemFields {
  const u8* weights;           // [batch, units, K / 32, RECORD_BYTES]
  const float* weight_scales;  // [batch, units * 128]
  const u32* shifts;           // FP8: [batch, units, K / 32 >> shift_span, 32], of four outputs each
  u8* x;                       // dense: [T, batch, K]; routed: [rows, K]
  float* x_scales;             // dense: [T, batch]; routed: [rows]
  unsigned short* out;         // dense: [T, batch, width]; routed: [pairs, width]
  int* counts;                 // routed: [batch]
  int* pairs;                  // routed: [batch, T]
  float* factors;              // routed and gated: [pairs]
  int num_tokens, batch, num_units, num_inputs, width;
  int num_chosen;  // routed and gated: pair p reads row p / num_chosen of x
  int shift_span;  // log2 of the records that have the same shifts
  int stages, once, holds, ahead;  // see `Tiling`
  int settled;                     // routed: the lists may be read before the predecessor has ended
  float limit;
};
