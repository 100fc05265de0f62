// Gathers packed cache rows of 512 channels and expands them into the BF16 fragments of a matrix product.
//
// A quad of lanes holds two rows. Of each block of 128 channels, lane t has channels 32t to 32t + 31. They are expanded
// in the order that costs least: position 128i + 32v + 8j + 2t + e holds channel 128i + 32t + 8v + 4e + j. The queries
// are stored in that order too, and the output is put back.
//
// A code's exponent and mantissa, laid over the low exponent bits of a BF16, give its value times a tiny power of two,
// subnormals included. One exact product then applies the block's scale and most of that power.
#pragma once
#include "attention/sparse_attention_ptx.cuh"

#define UNROLL _Pragma("unroll")

constexpr int DIM = 512;
constexpr u32 WARP = 0xFFFFFFFF;
constexpr float KEY_UNIT = 0x1p48f;  // expanded keys are this much too small, which keeps their factors within BF16
constexpr float LOG2_E = 1.4426950409f, LOGIT_SCALE = LOG2_E * 0.04419417382f * KEY_UNIT;

struct Cache {
  const u8* codes;
  const u32* scales;
};

// Turns 4 adjacent pairs. `rope` points at the first one's cosine.
DEVICE void turn(u32* pairs, const float* rope, float sign) {
  const float4 cos = *(const float4*)rope, sin = *(const float4*)(rope + ROTATED / 2);
  pairs[0] = turn(pairs[0], cos.x, sign * sin.x), pairs[1] = turn(pairs[1], cos.y, sign * sin.y);
  pairs[2] = turn(pairs[2], cos.z, sign * sin.z), pairs[3] = turn(pairs[3], cos.w, sign * sin.w);
}

DEVICE float sum_of_squares(const u32 (&pairs)[4]) {
  float sum = 0;
  UNROLL for (u32 pair : pairs) sum = fmaf(low_bf16(pair), low_bf16(pair), fmaf(high_bf16(pair), high_bf16(pair), sum));
  return sum;
}

// The factor is taken to 16 bits, as the sum of two BF16 numbers.
DEVICE void scale_pairs(u32 (&pairs)[4], float factor) {
  const u32 high = pack_bf16(factor, factor), low = pack_bf16(factor - low_bf16(high), factor - low_bf16(high));
  UNROLL for (u32& pair : pairs) pair = multiply_add_pairs(pair, high, multiply_pairs(pair, low));
}

// The bits of the largest magnitude among a thread's 8 BF16 pairs, or among those and earlier ones.
DEVICE u32 largest_of(const u32 (&pairs)[8], u32 largest = 0) {
  UNROLL for (u32 pair : pairs) largest = larger_pairs(largest, pair);
  return larger_pairs(largest, largest << 16) & 0x7FFF0000;
}

DEVICE uint4 to_e4m3(const u32 (&pairs)[8], u32 scale) {
  const u32 inverse = permute_bytes(0x7F000000 - scale, 0, 0x3232);
  auto word = [&](int i) {
    const u32 a = multiply_pairs(pairs[2 * i], inverse), b = multiply_pairs(pairs[2 * i + 1], inverse);
    return pack_e4m3(low_bf16(a), high_bf16(a), low_bf16(b), high_bf16(b));
  };
  return {word(0), word(1), word(2), word(3)};
}

// Channels j and j + 4 of the v-th 8 channels in `words`, unscaled.
template <bool IS_Q8>
DEVICE u32 unscaled_pair(const u32* words, int v, int j) {
  if (IS_Q8) return permute_bytes(words[2 * v], words[2 * v + 1], 0xC480 + 0x1111 * j) << 4 & 0x87F087F0;
  // Two codes of each half at once: magnitudes go to bits 2 to 4 and 6 to 8, signs to bits 11 and 15.
  const u32 word = words[v], mask = 0x01DC01DC;
  const u32 spread = j < 2 ? select_bits(mask, word << 2, word << 8) : select_bits(mask, word >> 6, word);
  return (j % 2 ? spread : spread << 4) & 0x81C081C0;
}

// A Q8 block's BF16 factor, twice.
DEVICE u32 q8_factors(u32 exponent) { return min(exponent + (120 - 48), 255u) * 0x00800080; }

// The BF16 factors of two Q4C blocks, from a scale in the low byte of each half. Twice 2^99 is 2^(120 + 126 - 48).
DEVICE u32 q4_factors(u32 scales) { return multiply_pairs(multiply_pairs(scales << 4, 0x71007100), 0x71007100); }

struct PackedRows {
  u32 codes[2][4][8];  // [row][block][word]; a Q4C block has 4 words
  u32 scales[2][2];    // words t and, for Q4C, 4 + t of each row's scales

  // Block 0 brings the scales. A slot of -1 loads nothing.
  DEVICE void load(int block, Cache cache, const int (&slots)[2], bool is_q8) {
    const u32 t = threadIdx.x % 4, wide = is_q8;
    UNROLL for (int row = 0; row < 2; ++row) {
      const u32 slot = slots[row];
      const bool seen = slots[row] >= 0;
      if (block == 0) {
        const u32* source = cache.scales + t + (u64)slot * (8 >> wide);
        load_global(scales[row], source, seen);
        load_global(scales[row] + 1, source + 4, seen && !is_q8);
      }
      const u8* source = cache.codes + (16 * t << wide) + (u64)slot * (256 << wide) + (64 * block << wide);
      load_global(codes[row][block], (const uint4*)source, seen);
      load_global(codes[row][block] + 4, (const uint4*)source + 1, seen && is_q8);
    }
  }

  // The BF16 factors of the two halves of this lane's part of a block.
  template <bool IS_Q8>
  DEVICE u32 factors(int row, int block) const {
    const int t = threadIdx.x % 4;
    if (IS_Q8) return q8_factors(permute_bytes(__shfl_sync(WARP, scales[row][0], block, 4), 0, 0x4440 + t));
    const u32 word = __shfl_sync(WARP, scales[row][block / 2], 2 * (block % 2) + t / 2, 4);
    return q4_factors(permute_bytes(word, 0, 0x4140 + 0x0202 * (t % 2)));
  }

  // The fragments of positions 64 * slab to 64 * slab + 63.
  template <bool IS_Q8>
  DEVICE void expand(int slab, const u32 (&factors)[2], u32 (&fragments)[4][4]) const {
    UNROLL for (int row = 0; row < 2; ++row) {
      const u32 factor = IS_Q8 ? factors[row] : __byte_perm(factors[row], 0, slab % 2 ? 0x3232 : 0x1010);
      UNROLL for (int chunk = 0; chunk < 8; ++chunk) {
        const u32 values = unscaled_pair<IS_Q8>(codes[row][slab / 2], 2 * (slab % 2) + chunk / 4, chunk % 4);
        fragments[chunk / 2][2 * (chunk % 2) + row] = multiply_pairs(values, factor);
      }
    }
  }
};
