// The routed experts' down projection of a few tokens under TP, where K is so short that a warpgroup can hold a whole
// unit of FP4 weights in registers, already widened, by the time that its inputs exist.
//
// Macros: LANE_EXPERTS, RECORDS (K / 32).
#define A_IS_E5M2 1
#include "gemm/few_problem.cuh"
#include "gpu/wgmma.cuh"

constexpr int UNITS = 2;  // of a block
constexpr int CODE_BYTES = 2048, RECORD_BYTES = CODE_BYTES + 128;
constexpr int CHUNKS = 4 * RECORDS, TILES = (RECORDS + 3) / 4;  // of a row: 8 inputs each, and 128

// Along x are the units, and along y the experts that have tokens.
extern "C" __global__ void __launch_bounds__(128 * UNITS, 4 / UNITS) few_down(const __grid_constant__ Problem p) {
  __shared__ __align__(1024) u8 tiles[TILES * 1024];
  __shared__ float x_scales[8];
  const int thread = threadIdx.x % 128, lane = threadIdx.x % 32;
  pdl_trigger();
  if (!p.settled) pdl_wait();
  const Share share = Share::find(p);
  if (share.num_tokens == 0) return pdl_wait();

  const int own_unit = blockIdx.x * UNITS + threadIdx.x / 128, output = 128 * own_unit + thread / 4 * 4;
  const u64 unit = share.index * p.num_units + min(own_unit, p.num_units - 1);
  const int own_row = share.out_row(p, lane);
  const float4 scales = ((const float4*)p.weight_scales)[32 * unit + thread / 4];
  uint4 words[RECORDS];
  u32 exponents[RECORDS], a[RECORDS][2][4];
#pragma unroll
  for (int i = 0; i < RECORDS; ++i) {
    const u8* record = p.weights + (unit * RECORDS + i) * RECORD_BYTES;
    words[i] = __ldcs((const uint4*)record + thread);
    exponents[i] = __ldcs((const u32*)(record + CODE_BYTES) + thread / 4);
  }
#pragma unroll
  for (int i = 0; i < 2 * RECORDS; ++i) {
    widen_fp4(a[i / 2][i % 2], &words[i / 2].x, exponents[i / 2], i % 2);
#pragma unroll
    for (u32& fragment : a[i / 2][i % 2]) asm volatile("" : "+r"(fragment));  // or it would be put off
  }

  pdl_wait();
  for (int token = threadIdx.x / 32; token < share.num_tokens; token += 4 * UNITS) {
    const WarpRow<(CHUNKS + 31) / 32> row((const uint4*)p.x + __shfl_sync(~0u, own_row, token) * CHUNKS, CHUNKS, lane);
    x_scales[token] = row.quantize(tiles, token, TILES, lane);
  }
  fence_async_shared();
  __syncthreads();

  float sums[2][4];
  const u64 x = swizzled_rows(shared_address(tiles));
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < 2 * RECORDS; ++i) wgmma(sums[i % 2], a[i / 2][i % 2], x + i / 8 * 64 + i / 2 % 4 * 2, i > 1);
  wgmma_commit();
  wgmma_wait<0>();
  pin(sums[0]), pin(sums[1]);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = lane % 4 * 2 + i, row = __shfl_sync(~0u, own_row, token);
    const uint2 outputs = {scaled({sums[0][i], sums[0][i + 2]}, {scales.x, scales.y}, x_scales[token]),
                           scaled({sums[1][i], sums[1][i + 2]}, {scales.z, scales.w}, x_scales[token])};
    if (token < share.num_tokens && output < p.width) *(uint2*)(p.out + row * p.width + output) = outputs;
  }
}
