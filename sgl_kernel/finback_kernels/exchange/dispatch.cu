// `exchange.cuh`'s protocol as kernels of their own, around GEMMs that know nothing of it.
//
// When `dispatch` ends, every rank's rows and lists are in this rank's receive buffers. The down GEMM stores each result
// at its source, and when `finish` ends, this rank's results are whole and its buffers are free for the next call.
#include "exchange/exchange.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) dispatch(const Exchange e, const RecvBuffers recv) {
  pdl_wait();
  pdl_trigger();
  dispatch_tokens(e, recv, threadIdx.x % 32);
  if (blockIdx.x == 0 && threadIdx.x < 32)
    e.await_waves(0, (recv.num_experts - 1) / e.wave_experts(recv.num_experts));
}

// One warp. The GEMM's stores are complete after the wait, so the announcement's fence covers them.
extern "C" __global__ void __launch_bounds__(32) finish(const Exchange e, const RecvBuffers recv) {
  pdl_wait();
  pdl_trigger();
  finish_exchange(e, recv, 1, true, threadIdx.x);
}
