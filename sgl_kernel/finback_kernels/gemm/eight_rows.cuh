// A block's product of eight rows of a BF16 weight with four tokens at a time. It has the rows in registers before its
// predecessor ends, with split-K over its warps.
//
// Macro: K (inputs, a multiple of 8).
#pragma once
#include "gpu/rehearsal.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS;  // 16 would leave a GEMM's block no registers beside this one

class EightRows {
  static constexpr int STEPS = (K + THREADS - 1) / THREADS;  // of 32 inputs, for each warp
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, first_run = warp * STEPS * 4 + lane % 4;
  uint4 weights[STEPS] = {};

  DEVICE bool inside(int step) const { return K % THREADS == 0 || first_run + 4 * step < K / 8; }

 public:
  // Lanes 4 r to 4 r + 3 give the block's r-th row.
  DEVICE EightRows(const uint4* row) {
#pragma unroll
    for (int step = 0; step < STEPS; ++step)
      if (inside(step)) weights[step] = load_once(row + first_run + 4 * step);
  }

  // Lane 4 r + t of each warp gets row r's product with token t of `x`. A rehearsal has no tokens.
  DEVICE float times(const u32* x, int num_tokens) const {
    __shared__ float parts[WARPS][32];
    const u32* own = x + lane / 8 * (K / 2) + 4 * first_run + lane / 4 % 2;
    uint2 inputs[STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; ++step)
      inputs[step] = lane / 8 < num_tokens && inside(step) ? uint2{own[16 * step], own[16 * step + 2]} : uint2{};

    // Rows r and 8 + r of the product are the even and the odd words of weight row r, which fills it and takes them as
    // they were loaded. Columns 2 t and 2 t + 1 are those of token t.
    float sums[2][4] = {}, halves[2] = {};
#pragma unroll
    for (int step = 0; step < STEPS; ++step) multiply_in_warp(sums[step % 2], weights[step], inputs[step]);
    __syncthreads();  // the last call's parts have been read
    parts[warp][lane] = (sums[0][0] + sums[0][3]) + (sums[1][0] + sums[1][3]);
    __syncthreads();
#pragma unroll
    for (int part = 0; part < WARPS; ++part) halves[part % 2] += parts[part][lane];
    return halves[0] + halves[1];
  }
};
