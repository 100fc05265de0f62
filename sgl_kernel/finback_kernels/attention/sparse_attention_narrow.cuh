// The output of 8 to 32 heads, which are the N side of its product. It is merged and quantised through shared memory.
#pragma once
#include "attention/sparse_attention_block.cuh"

struct Output : Place {
  float out[OWN_SLABS][HEADS / 2];

  // Adds 16 keys. Both operands are descriptors, `keys` of this warpgroup's first slab.
  DEVICE void add_product(u32 keys, u32 weights) {
    UNROLL for (int own = 0; own < OWN_SLABS; ++own)
      multiply_transposed(out[own], keys + WARPGROUPS * own * 512, weights, true);
  }

  DEVICE void pin_output() {
    UNROLL for (int own = 0; own < OWN_SLABS; ++own) pin(out[own]);
  }

  DEVICE void shrink_output() {
    UNROLL for (int i = 0; i < HEADS / 2; ++i) {
      UNROLL for (int slab = 0; slab < OWN_SLABS; ++slab) out[slab][i] *= shared.factors[head_of(i)];
    }
  }

  DEVICE void clear_output() {
    UNROLL for (int i = 0; i < OWN_SLABS * HEADS / 2; ++i) out[i % OWN_SLABS][i / OWN_SLABS] = 0;
  }

  // Normalises and rotates back. An accumulator's two rows are adjacent channels.
  DEVICE void normalize(const float* rope) {
    float2 factors[OCTETS];
    UNROLL for (int octet = 0; octet < OCTETS; ++octet) factors[octet] = *(float2*)&shared.factors[head_of(4 * octet)];
    UNROLL for (int own = 0; own < OWN_SLABS; ++own) {
      const int slab = WARPGROUPS * own + warpgroup, g = lane / 4, w = warp % 4;
      const int channel = slab / 2 * 128 + g / 2 * 32 + slab % 2 * 16 + w / 2 * 8 + g % 2 * 4 + w % 2 * 2;
      const int turned = (channel - (DIM - ROTATED)) / 2;
      const bool may_turn = WARPGROUPS * own >= 6;
      const float cos = may_turn && turned >= 0 ? rope[turned] : 1;
      const float sin = may_turn && turned >= 0 ? -rope[ROTATED / 2 + turned] : 0;
      UNROLL for (int i = 0; i < HEADS / 2; ++i) {
        if (i % 4 >= 2) continue;
        const float factor = i % 2 ? factors[i / 4].y : factors[i / 4].x;
        const u32 pair = pack_bf16(out[own][i] * factor, out[own][i + 2] * factor);
        shared.outputs[head_of(i)][64 * w + 8 * slab + g] = may_turn ? turn(pair, cos, sin) : pair;
      }
    }
  }

  DEVICE const Shared& shared_of(u32 rank) const { return SPLITS > 1 ? *in_block(&shared, rank) : shared; }

  // This lane's 16 channels of a head, merged over the splits.
  DEVICE void merge(int head, u32 (&pairs)[8]) const {
    uint2 parts[SPLITS][4];
    float weights[SPLITS], peak = -3e38f, total = 0;
    UNROLL for (int rank = 0; rank < SPLITS; ++rank) {
      const Shared& source = shared_of(rank);
      UNROLL for (int w = 0; w < 4; ++w) parts[rank][w] = *(const uint2*)&source.outputs[head][64 * w + 2 * lane];
      peak = fmaxf(peak, weights[rank] = source.log_sums[head]);
    }
    UNROLL for (float& weight : weights) total += weight = power_of_two(weight - peak);
    UNROLL for (int i = 0; i < 8; ++i) {
      auto part = [&](int rank) { return i & 2 ? parts[rank][i / 4 * 2 + i % 2].y : parts[rank][i / 4 * 2 + i % 2].x; };
      float low = 0, high = 0;
      UNROLL for (int rank = 0; rank < SPLITS; ++rank) {
        low += weights[rank] * low_bf16(part(rank));
        high += weights[rank] * high_bf16(part(rank));
      }
      pairs[i] = SPLITS > 1 ? pack_bf16(__fdividef(low, total), __fdividef(high, total)) : part(0);
    }
  }

  // A warp takes whole heads. The heads of a group, which share a scale, are spread over the splits.
  DEVICE void quantize(int item) {
    constexpr int TURNS = (HEADS + SPLITS * WARPS - 1) / (SPLITS * WARPS);
    u32 pairs[TURNS][8];
    UNROLL for (int k = 0; k < TURNS; ++k) {
      const int head = split + SPLITS * (TURNS * warp + k);
      if (HEADS % (SPLITS * WARPS) && head >= HEADS) continue;
      merge(head, pairs[k]);
      const u32 largest = __reduce_max_sync(WARP, largest_of(pairs[k]));
      if (lane == 0) shared.largest[head] = largest;
    }
    sync_splits();
    UNROLL for (int k = 0; k < TURNS; ++k) {
      const int head = split + SPLITS * (TURNS * warp + k), first = head / GROUP_HEADS * GROUP_HEADS;
      if (HEADS % (SPLITS * WARPS) && head >= HEADS) continue;
      u32 largest = 0;
      UNROLL for (int i = 0; i < GROUP_HEADS; i += 32) {
        const u32 other = first + (i + lane) % GROUP_HEADS;
        largest = max(largest, shared_of(other % SPLITS).largest[other]);
      }
      const u32 scale = q8_scale(__reduce_max_sync(WARP, largest));
      const u64 row = (u64)item * HEADS + head;
      in.values[row * 32 + lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2] = to_e4m3(pairs[k], scale);
      if (head == first && lane == 0) in.scales[row / GROUP_HEADS] = __uint_as_float(scale);
    }
    SPLITS > 1 ? meet_cluster() : publish();  // no block may end while another reads its memory
  }
};
