// The output of 64 heads, which are the M side of its product. On the N side, operands would take all the bandwidth of
// shared memory and starve the loads. A thread has heads `lane / 4` and 8 more of its warp's 16, and of each slab 16
// adjacent channels, so it is quantised in registers.
#pragma once
#include "attention/sparse_attention_block.cuh"

static_assert(WARPGROUPS == 2 && SPLITS == 1);

struct Output : Place {
  float out[128];      // [own slab][v % 2][j][row][e], in the terms of the keys' positions
  u32 pairs[2][4][8];  // [row][own slab]: BF16, in the channels' order

  DEVICE u32 head_in(int row) const { return 16 * (warp % 4) + 8 * row + lane / 4; }

  // Adds 16 keys. Both operands are descriptors, `keys` of this warpgroup's first slab.
  DEVICE void add_product(u32 keys, u32 weights, bool accumulate) {
    multiply_wide(out, weights, with_slab_stride(keys, 2 * sizeof(shared.keys[0][0])), accumulate);
  }

  DEVICE void pin_output() { pin(out); }

  DEVICE void shrink_output() {
    UNROLL for (int i = 0; i < 128; ++i) out[i] *= shared.factors[head_in(i / 2 % 2)];
  }

  DEVICE void clear_output() {
    UNROLL for (int i = 0; i < 128; ++i) out[i] = 0;
  }

  // Normalises, rotates back, and leaves this warpgroup's largest magnitude of each head.
  DEVICE void normalize(const float* rope) {
    UNROLL for (int row = 0; row < 2; ++row) {
      const float factor = shared.factors[head_in(row)];
      UNROLL for (int i = 0; i < 32; ++i) {
        const int even = 16 * (i / 4) + 8 * (i % 2) + 2 * row + i / 2 % 2;
        pairs[row][i / 8][i % 8] = pack_bf16(out[even] * factor, out[even + 4] * factor);
      }
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      const int first = (int)(16 * (lane % 4) + 8 * warpgroup) + 4 * half - (128 - ROTATED) / 2;
      if (first < 0) continue;
      UNROLL for (int row = 0; row < 2; ++row) turn(pairs[row][3] + 4 * half, rope + first, -1);
    }
    UNROLL for (int row = 0; row < 2; ++row) {
      u32 largest = 0;
      UNROLL for (int own = 0; own < 4; ++own) largest = largest_of(pairs[row][own], largest);
      UNROLL for (int lanes = 1; lanes < 4; lanes *= 2) largest = max(largest, __shfl_xor_sync(WARP, largest, lanes));
      shared.largest[warpgroup][head_in(row)] = __uint_as_float(largest);
    }
  }

  // TMA writes the values. Stores from registers would hold up the next item.
  DEVICE void quantize(int item) {
    u32 scales[2];
    UNROLL for (int row = 0; row < 2; ++row) {
      const u32 head = head_in(row), first = head / GROUP_HEADS * GROUP_HEADS;
      float largest = 0;
      UNROLL for (int i = 0; i < GROUP_HEADS; ++i)
        largest = fmaxf(largest, fmaxf(shared.largest[0][first + i], shared.largest[1][first + i]));
      scales[row] = q8_scale(__float_as_uint(largest));
      UNROLL for (int own = 0; own < 4; ++own)
        shared.staged[head][8 * own + 2 * (lane % 4) + warpgroup] = to_e4m3(pairs[row][own], scales[row]);
    }
    publish();
    if (thread == 0) store_bulk(in.values + (u64)item * HEADS * 32, shared_address(shared.staged), HEADS * DIM);
    UNROLL for (int row = 0; row < 2; ++row) {
      if (head_in(row) % GROUP_HEADS == 0 && warpgroup == 0 && lane % 4 == 0)
        in.scales[((u64)item * HEADS + head_in(row)) / GROUP_HEADS] = __uint_as_float(scales[row]);
    }
  }

  // Waits until the last item's output has left shared memory.
  DEVICE void await_output() const { await_bulk_reads(), __syncthreads(); }
};
