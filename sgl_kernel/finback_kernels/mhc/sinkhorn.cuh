// One thread turns the logits of a token into its mix. The including file defines N, the number of streams.
#pragma once
#include "gpu/hopper.cuh"

DEVICE float reciprocal(float v) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(v));
  return v;
}
DEVICE float sigmoid(float v) { return reciprocal(1 + __expf(-v)); }

// Sinkhorn's steps only scale rows and columns, so they run on the 2N divisors and not on the matrix.
DEVICE void balance(float* matrix, int steps, float eps) {
  float row_divisors[N], column_divisors[N], rows[N], columns[N];
  auto normalize = [&](float* divisors, float* factors, const float* others, int stride, int other_stride) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      divisors[i] *= eps;
#pragma unroll
      for (int j = 0; j < N; ++j) divisors[i] += matrix[i * stride + j * other_stride] * others[j];
      factors[i] = reciprocal(divisors[i]);
    }
  };
#pragma unroll
  for (int i = 0; i < N; ++i) row_divisors[i] = column_divisors[i] = rows[i] = 1;
#pragma unroll 1
  while (true) {
    normalize(column_divisors, columns, rows, 1, N);
    if (--steps <= 0) break;
    normalize(row_divisors, rows, columns, N, 1);
  }
#pragma unroll
  for (int i = 0; i < N * N; ++i) matrix[i] *= rows[i / N] * columns[i % N];
}

DEVICE void activate(float* mix, int sinkhorn_steps, float eps) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    mix[i] = sigmoid(mix[i]) + eps;
    mix[N + i] = 2 * sigmoid(mix[N + i]);
    float *row = mix + (2 + i) * N, largest = row[0], total = 0;
#pragma unroll
    for (int j = 1; j < N; ++j) largest = fmaxf(largest, row[j]);
#pragma unroll
    for (int j = 0; j < N; ++j) total += row[j] = __expf(row[j] - largest);
#pragma unroll
    for (int j = 0; j < N; ++j) row[j] = row[j] * reciprocal(total) + eps;
  }
  balance(mix + 2 * N, sinkhorn_steps, eps);
}
