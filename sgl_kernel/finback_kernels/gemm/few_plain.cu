// A BF16 linear layer of a few tokens and a small weight. cuBLAS takes two launches for it, and neither starts early.
//
// Macro: K.
#include "gemm/eight_rows.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    few_plain(const u32* x, const uint4* weight, float* out, int num_tokens, int num_outputs) {
  const int output = blockIdx.x * 8 + threadIdx.x % 32 / 4;
  const EightRows rows(weight + min(output, num_outputs - 1) * (K / 8));
#pragma unroll 1
  for (int first = -4; first < num_tokens; first += 4) {  // the first round is a rehearsal
    if (first == 0) pdl_wait(), pdl_trigger();
    const int token = first + threadIdx.x % 4;
    const float product = rows.times(x + first * (K / 2), first < 0 ? 0 : num_tokens - first);
    const bool stores = first >= 0 && threadIdx.x < 32 && token < num_tokens && output < num_outputs;
    store_if(stores, out + token * num_outputs + output, product);
  }
}
