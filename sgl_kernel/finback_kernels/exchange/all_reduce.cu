// An all-reduce in one launch, with a thread for each chunk of 16 bytes. A block waits only for the same block of the
// other ranks. See `mailboxes.cuh` for the protocols.
//
// Macros: RANKS, ONE_SHOT, BF16 (otherwise float32), TERMS (BF16 rows to add to each row of x first).
#include "exchange/mailboxes.cuh"

struct Problem {
  const uint4* x;      // [T, row_chunks]
  const uint4* terms;  // [T, TERMS, row_chunks]
  uint4* out;
  int num_chunks, row_chunks;

  DEVICE uint4 own(int chunk) const {
    if constexpr (TERMS == 0) return __ldcg(x + chunk);
    const uint4* first = terms + (u64)(chunk / row_chunks) * TERMS * row_chunks + chunk % row_chunks;
    Eight total = widen(__ldcg(x + chunk));
#pragma unroll
    for (int term = 0; term < TERMS; ++term) add(total, 1, widen(__ldcg(first + term * row_chunks)));
    return narrow(total);
  }
};

extern "C" __global__ void __launch_bounds__(256, ONE_SHOT ? 1 : 4)
    all_reduce(const __grid_constant__ Mailboxes m, const __grid_constant__ Problem p) {
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  pdl_trigger();  // the stream update has work that can be done meanwhile
  if constexpr (ONE_SHOT) {
    OneShot shot(m);
    pdl_wait();
    shot.begin();
    if (thread < p.num_chunks) shot.send(thread, p.own(thread));
    __syncthreads();
    shot.count_block();
    if (thread < p.num_chunks) p.out[thread] = shot.receive_sum<BF16>(thread);
  } else {
    const TwoShot shots(m, thread);
    pdl_wait();
    for (int chunk = thread; chunk - (int)threadIdx.x < p.num_chunks; chunk += gridDim.x * blockDim.x) {
      const uint4 sum = shots.reduce<BF16>(p.own(min(chunk, p.num_chunks - 1)));
      if (chunk < p.num_chunks) p.out[chunk] = sum;
    }
  }
}
