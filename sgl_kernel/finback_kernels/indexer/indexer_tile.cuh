// A warpgroup's tile of 128 keys, from the cache to its scores. Keys are on M and go straight into registers.
//
// Quad q has keys 4q to 4q + 3, which lie in one page and one candidate block. Key i is row `g + 8 (i % 2)` of product
// `i / 2`. With Q4I, lane t of the quad holds block t of each, and so needs one scale for a key.
#pragma once
#include "indexer/indexer_query.cuh"
#include "gpu/wgmma.cuh"

constexpr int TILE = 128;
constexpr int KEY_CHUNKS = FP8 ? 8 : 4;  // of 16 bytes

struct Cache {
  const uint4* codes;
  const u32* scales;

  DEVICE void prefetch(u32 slot) const {
    prefetch_to_l2(codes + ((u64)slot + threadIdx.x % 4) * KEY_CHUNKS);
    prefetch_to_l2(scales + (FP8 ? slot / 4 : slot));
  }
};

DEVICE int own_column(int tile) { return tile * TILE + threadIdx.x % TILE / 4 * 4; }

// The way from a tile to this thread's first key in it. Past the end it leads to the row's last four.
struct Columns {
  const int *pages, *blocks;  // `blocks` is null unless the row is limited to them
  int count;

  DEVICE u32 column(int tile) const { return min(own_column(tile), (count - 1) & ~3); }
  DEVICE u32 block(int tile) const { return WITHIN && blocks ? blocks[column(tile) / GROUP] : column(tile) / GROUP; }
  DEVICE u32 entry(int tile, u32 block) const { return WITHIN ? block * GROUP + column(tile) % GROUP : column(tile); }
  DEVICE u32 slot(int tile) const { return slot_of(pages, entry(tile, block(tile))); }
};

DEVICE Columns columns_of(const Pass& pass, int row, int request, int num_visible) {
  return {pass.pages(request), is_limited(num_visible) ? pass.blocks_of(row) : nullptr, count_columns(num_visible)};
}

struct RawKeys {
  alignas(16) u32 words[4][KEY_CHUNKS];
  alignas(16) u32 scales[4];

  DEVICE void load(const Cache& cache, u32 slot) {
    const uint4* source = cache.codes + (u64)slot * KEY_CHUNKS + threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < KEY_CHUNKS; ++i) ((uint4*)words)[i] = source[4 * i];
    if (FP8) scales[0] = cache.scales[slot / 4];
    else *(uint4*)scales = *(const uint4*)(cache.scales + slot);
  }

  DEVICE u32 largest_scale(int key) const {
    if (FP8) return scales[0] >> 8 * key & 0xFF;
    const u32 high_bytes = __vmaxu2(scales[key], scales[key] << 8);
    return max(high_bytes, high_bytes << 16) >> 24;
  }

  // The binades from a key's largest scale down to that of this lane's block.
  DEVICE u32 drop(int key) const {
    return largest_scale(key) - permute_bytes(scales[key], 0, 0x4440 + threadIdx.x % 4);
  }

  // Word c of a key's E4M3 codes, for a drop of at most SPAN. They come from two tables that have the drop in them, the
  // second with halves of the negative codes. A selector with its top bit set gives zero, so each serves one sign.
  DEVICE u32 widened(int key, int c, u32 drop) const {
    if constexpr (FP8) return words[key][c];
    const u32 nibbles = words[key][c / 2] >> c % 2 * 16;
    return permute_bytes(0x6C686000 - drop * 0x08080800, 0x7C787470 - drop * 0x08080808, nibbles) +
           permute_bytes(0x76747040 - drop * 0x04040400, 0x7E7C7A78 - drop * 0x04040404, nibbles ^ 0x8888) * 2;
  }
};

struct Keys {
  u32 fragments[2][4][4];  // by product, step of 32 channels and register
  float factors[4];

  // Raises `deepest` to the greatest drop. The codes of a key with one above SPAN are useless.
  DEVICE Keys(const RawKeys& raw, u32& deepest) {
#pragma unroll
    for (int key = 0; key < 4; ++key) {
      const u32 drop = FP8 ? 0 : raw.drop(key);
      factors[key] = power_of(raw.largest_scale(key)), deepest = max(deepest, drop);
#pragma unroll
      for (int c = 0; c < 8; ++c) fragments[key / 2][c / 2][c % 2 * 2 + key % 2] = raw.widened(key, c, drop);
    }
  }

  // Starts product m with the N heads of a descriptor.
  template <int HALF_N>
  DEVICE void multiply(float (&d)[HALF_N], int m, u32 heads) const {
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; ++step) wgmma(d, fragments[m][step], descriptor(heads + 2 * step), step);
    wgmma_commit();
  }
};

// Adds two heads, times two. A sum with the magnitude leaves the integer units, which a maximum takes, to the widening.
DEVICE void add_heads(float& sum, const float* products, float2 weights) {
  sum = fmaf(products[0] + fabsf(products[0]), weights.x, sum);
  sum = fmaf(products[1] + fabsf(products[1]), weights.y, sum);
}

// For a product with one row's heads on N: the sums of its two keys. Lane t has heads 2t and 2t + 1 of each eight.
DEVICE void sum_heads(float* sums, const float (&d)[HEADS / 2], const float2 (&weights)[HEADS / 8]) {
#pragma unroll
  for (int key = 0; key < 2; ++key) {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < HEADS / 8; ++j) add_heads(sum, d + 4 * j + 2 * key, weights[j]);
    sum += __shfl_xor_sync(ALL_LANES, sum, 1);
    sums[key] = sum + __shfl_xor_sync(ALL_LANES, sum, 2);
  }
}

DEVICE void load_weights(float2 (&weights)[HEADS / 8], const Query& query) {
#pragma unroll
  for (int j = 0; j < HEADS / 8; ++j) weights[j] = ((const float2*)query.weights)[4 * j + threadIdx.x % 4];
}

// -0 becomes 0, and NaN the least score, so that a selection is complete whatever the activations are.
DEVICE float finish(float sum, float factor) { return fmaxf(__fmul_rn(sum, factor) + 0.f, -3e38f); }

DEVICE u32 place_of(const Pass& pass, int row, int tile) { return row * pass.score_stride + own_column(tile); }

// Stores four scores and their group's maximum, in the lanes where `wanted` holds.
DEVICE void store_scores(const Pass& pass, int row, int tile, int num_columns, float (&scores)[4], bool wanted) {
#pragma unroll
  for (int i = 0; i < 4; ++i) scores[i] = i < num_columns - own_column(tile) ? scores[i] : __uint_as_float(0xFF800000);
  float best = fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3]));
  best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, 4));
  const u32 place = place_of(pass, row, tile);
  if (wanted) *(float4*)(pass.scores + place) = {scores[0], scores[1], scores[2], scores[3]};
  if (wanted && threadIdx.x % 8 < 4) pass.maxima[place / GROUP] = best;
}
