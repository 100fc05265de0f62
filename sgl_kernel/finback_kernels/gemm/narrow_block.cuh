// The blocks of `tiled_gemm.cu` for a few tokens, where the weights' bytes and latency are the whole cost.
#pragma once
#include "gemm/narrow_tile.cuh"

DEVICE void store_window(const Problem& p, const Window& w, int lane) {
  if (blockIdx.z > 0 || blockIdx.y >= p.num_tokens) return;
  const WarpRow<2> gains(w.gain, w.width / 8, lane);
  pdl_wait();
  for (int token = blockIdx.y; token < p.num_tokens; token += gridDim.y)
    store_window_row(w, bf16_row(p, w, token) + p.num_inputs / 8, gains, token, lane);
}

// The grid's x is the cluster.
extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    tiled_gemm(const __grid_constant__ Problem p, const __grid_constant__ Exchange e,
               const __grid_constant__ Window w) {
  extern __shared__ __align__(1024) u8 memory[];
  const int blocks = (p.num_inputs + 127) / 128, split = gridDim.x, lane = threadIdx.x % 32;
  // Asked for first, so that they do not queue behind the weights.
  const OwnRow gains(w.query_gain, NORMS && threadIdx.x < 32 * p.num_tokens ? p.num_inputs / 8 : 0, lane);
  const Memory m(memory, QUANTIZES ? (blocks + split - 1) / split : p.stages, p.stages, split);
  const Ring ring = start_block(p, m);

  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0) - 4;
  if (warp > X_WARPS) {
    if constexpr (DISPATCH) pdl_wait(), dispatch_tokens(e, p.recv(), lane);
    return;
  }
  const Share share(p);
  const Tile tile = own_tile(p, e);
  if (warp < 0) {
    consume(p, e, w, share, tile, m, ring, gains);
    if constexpr (COMBINE) {
      sync_threads(1, 128);
      if (threadIdx.x < 32) finish_exchange(e, p.recv(), gridDim.y * gridDim.z, tile.num_tokens > 0, lane);
    }
  } else if (tile.num_tokens > 0) {
    if (warp == X_WARPS) {
      if (lane == 0) stream_weights(p, share, tile, ring, shared_address(m.weights));
    } else if constexpr (NORMS) {
      store_window(p, w, lane);
    } else if constexpr (!QUANTIZES) {
      stream_tokens(p, e, share, tile, ring, shared_address(m.x), lane);
    }
  }
}
