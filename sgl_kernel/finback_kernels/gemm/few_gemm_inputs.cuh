// How the tokens' rows reach the shared memory of a block of `few_gemm.cu`.
#pragma once
#include "gemm/few_problem.cuh"

constexpr int STEPS = (K / 32 + WARPS - 1) / WARPS;
constexpr int COLUMNS = 4 * TOKENS, TILE_BYTES = COLUMNS * 128;  // a tile has four steps, as swizzled rows
static_assert(!QUANTIZES || (STEPS <= 8 && !GATED));

struct Inputs {
  u8 tiles[WARPS / 4][(STEPS + 3) / 4][TILE_BYTES];
  float scales[WARPS][TOKENS];   // if it quantises: each warp has scales of its own
  float squares[TOKENS][WARPS];  // if it norms
};

// Each warp brings in its own share of K, with zeros past the end. Columns without a token keep stale bytes.
class Loader {
  static constexpr int LANE_BYTES = QUANTIZES ? 8 : 16;  // of codes. A lane loads 16 bytes either way
  static constexpr int WARP_CHUNKS = STEPS * 32 / LANE_BYTES, CHUNKS = K / LANE_BYTES;
  const Problem& p;
  const Window& w;
  Inputs& inputs;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, chunk = WARP_CHUNKS * warp + lane;
  const uint4* sources[TOKENS];
  u32 targets[TOKENS];
  uint4 gain;

  DEVICE bool has_chunk(int first = 0) const { return first + lane < WARP_CHUNKS && first + chunk < CHUNKS; }

 public:
  // Lane t has token t's row of x. Addresses are worked out here, before the wait.
  DEVICE Loader(const Problem& p, const Window& w, Inputs& inputs, int own_row) : p(p), w(w), inputs(inputs) {
    const int byte = lane * LANE_BYTES, row_chunks = CHUNKS + NORMS * w.width / 8;
#pragma unroll
    for (int token = 0; token < TOKENS; ++token) {
      const int column = warp % 4 * TOKENS + token;
      sources[token] = (const uint4*)p.x + __shfl_sync(~0u, own_row, token) * row_chunks + min(chunk, CHUNKS - 1);
      targets[token] = shared_address(inputs.tiles[warp / 4]) + byte / 128 * TILE_BYTES + column * 128 +
                       (byte % 128 ^ column % 8 * 16);
      asm volatile("" : "+l"(sources[token]), "+r"(targets[token]));
    }
    if constexpr (NORMS) gain = w.query_gain[min(chunk, CHUNKS - 1)];
  }

  DEVICE void load() const {
    if constexpr (QUANTIZES) quantize();
    else copy();
  }

  // Leaves the block only to synchronise.
  DEVICE void await() const {
    if constexpr (!QUANTIZES) asm volatile("cp.async.wait_all;" ::: "memory");
    fence_async_shared();
  }

 private:
  DEVICE void copy() const {
#pragma unroll
    for (int token = 0; token < TOKENS; ++token) {
#pragma unroll
      for (int first = 0; first < WARP_CHUNKS; first += 32) {
        const bool inside = has_chunk(first);
        if (token < p.num_tokens && first + lane < WARP_CHUNKS)
          copy_16(targets[token] + first / 8 * TILE_BYTES, sources[token] + first * inside, 16 * inside);
      }
    }
  }

  DEVICE void quantize() const {
    uint4 chunks[TOKENS];
#pragma unroll
    for (int token = 0; token < TOKENS; ++token)
      chunks[token] = has_chunk() && token < p.num_tokens ? __ldcg(sources[token]) : uint4{};
    if constexpr (NORMS) norm(chunks);
#pragma unroll
    for (int token = 0; token < TOKENS; ++token) {
      const u32 scale = q8_scale(__reduce_max_sync(~0u, largest_in(chunks[token])));
      const uint2 codes = q8_codes(widen(chunks[token]), scale);
      if (lane < WARP_CHUNKS) *(uint2*)__cvta_shared_to_generic(targets[token]) = codes;
      inputs.scales[warp][token] = __uint_as_float(scale);
    }
  }

  DEVICE void norm(uint4 (&chunks)[TOKENS]) const {
#pragma unroll
    for (int token = 0; token < TOKENS; ++token) {
      float sum = 0;
#pragma unroll
      for (float value : widen(chunks[token]).at) sum += value * value;
#pragma unroll
      for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
      inputs.squares[token][warp] = sum;
    }
    __syncthreads();
    const Eight gains = widen(gain);
#pragma unroll
    for (int token = 0; token < TOKENS; ++token) {
      float sum = 0;
#pragma unroll
      for (float part : inputs.squares[token]) sum += part;
      const float factor = rsqrtf(sum * (1.0f / K) + w.eps);
      Eight values = widen(chunks[token]);
#pragma unroll
      for (int i = 0; i < 8; ++i) values.at[i] = values.at[i] * factor * gains.at[i];
      chunks[token] = narrow(values);
    }
  }
};
