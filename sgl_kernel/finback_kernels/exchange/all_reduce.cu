// A small all-reduce in one launch: each block pushes its part into every rank's buffer, then adds what it was sent,
// in rank order and in float32, so that all ranks get the same bits.
//
// A block counts its own calls and alternates between two buffers. It cannot be two calls ahead of a peer, because it
// waits for that peer's flag in each. Macro: BF16 (otherwise float32).
#include "exchange/peers.cuh"

constexpr int THREADS = 256;  // each moves 16 bytes

extern "C" __global__ void __launch_bounds__(THREADS)
    all_reduce(const Peers peers, u32* calls, u32* flags, uint4* buffers, const uint4* x, uint4* out,
               int num_chunks) {
  const int chunk = blockIdx.x * THREADS + threadIdx.x, ranks = peers.num_ranks;
  pdl_trigger();  // the stream update has work that can be done meanwhile
  pdl_wait();
  const u32 call = calls[blockIdx.x] + 1;
  uint4* buffer = buffers + (2 * blockIdx.x + call % 2) * ranks * THREADS + threadIdx.x;
  flags += blockIdx.x * ranks;
  if (chunk < num_chunks) {
    const uint4 own = x[chunk];
    for (int peer = 0; peer < ranks; ++peer) *peers.at(peer, buffer + peers.rank * THREADS) = own;
  }
  __syncthreads();
  if (threadIdx.x == 0) calls[blockIdx.x] = call;
  if (threadIdx.x < ranks) {
    release(peers.at(threadIdx.x, flags + peers.rank), call);
    peers.await(flags + threadIdx.x, call);
  }
  __syncthreads();
  if (chunk >= num_chunks) return;

  float sums[8] = {};
#pragma unroll 8
  for (int peer = 0; peer < ranks; ++peer) {
    const uint4 part = buffer[peer * THREADS];
    const u32 words[4] = {part.x, part.y, part.z, part.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[2 * i] += BF16 ? low_bf16(words[i]) : __uint_as_float(words[i]);
      sums[2 * i + 1] += high_bf16(words[i]);
    }
  }
  auto word = [&](int i) { return BF16 ? pack_bf16(sums[2 * i], sums[2 * i + 1]) : __float_as_uint(sums[2 * i]); };
  out[chunk] = {word(0), word(1), word(2), word(3)};
}
