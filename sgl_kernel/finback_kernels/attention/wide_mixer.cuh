// The mixers of `wide_block.cuh`. Heads are the M side of their product: on the N side, operands would take all the
// bandwidth of shared memory. A thread has two heads, and 16 adjacent channels of each of its mixer's four slabs.
#pragma once
#include "attention/wide_block.cuh"

using Mixed = u32[2][4][8];  // [row][own slab]: BF16 pairs, in the channels' order

struct Mixer : Place {
  const u32 side = __shfl_sync(WARP, threadIdx.x / 128, 0) % 2;  // which mixer this is

  DEVICE u32 head_in(int row) const { return 16 * warp + 8 * row + lane / 4; }
  DEVICE void sync_mixers() const { sync_threads(BOTH_MIXERS, 256); }

  // Each mixer also sums half of the rounded weights, in `sums[2 * row]`. Returns whether the item is complete.
  DEVICE bool add_tile(float (&out)[128], float (&sums)[4]) {
    const u32 buffer = tiles % 2;
    barrier_wait(address_of(&shared.scored[buffer][side]), tiles / 2 % 2);
    fence_async_shared();  // in the scorer, it would wait for the next tile's rows
    const u32 news = shared.news[buffer];
    if (uniform(news & RAISED)) {
      UNROLL for (int row = 0; row < 2; ++row) {
        const float shrink = shared.shrinks[buffer][head_in(row)];
        sums[2 * row] *= shrink;
        UNROLL for (int i = 0; i < 64; ++i) out[i / 2 * 4 + 2 * row + i % 2] *= shrink;
      }
    }
    const u32 weights = describe(address_of(shared.weights[buffer]));
    const u32 keys = with_slab_stride(describe(address_of(shared.keys[buffer][4 * side])), sizeof(shared.keys[0][0]));
    pin(out), pin(sums);
    wgmma_fence();
    UNROLL for (int step = 0; step < 4; ++step) multiply_wide(out, weights + 2 * step, keys + 128 * step, true);
    UNROLL for (int step = 0; step < 2; ++step)
      multiply_narrow(sums, weights + 4 * side + 2 * step, describe(address_of(shared.ones)));
    wgmma_commit();
    const bool is_last = uniform(news & LAST_TILE);
    wgmma_wait<0>();
    pin(out), pin(sums);
    __syncwarp();
    barrier_arrive_if(address_of(&shared.mixed[buffer]), lane == 0 && !is_last);  // see `box`
    ++tiles;
    return is_last;
  }

  // The weighted mean of an item's keys. The first reference logit weighs 1, as a sink does.
  DEVICE void mix(Mixed& pairs) {
    float out[128] = {};  // [own slab][v][j][row][e], in the terms of the keys' positions
    const float first = side == 0;
    float sums[4] = {first, 0, first, 0};
    while (!add_tile(out, sums)) {}
    UNROLL for (int row = 0; row < 2; ++row) shared.totals[side][head_in(row)] = sums[2 * row];
    sync_mixers();
    float factors[2];
    UNROLL for (int row = 0; row < 2; ++row)
      factors[row] = __fdividef(KEY_UNIT, shared.totals[0][head_in(row)] + shared.totals[1][head_in(row)]);
    UNROLL for (int i = 0; i < 64; ++i) {
      const int row = i % 2, pair = i / 2, even = 16 * (pair / 4) + 8 * (pair % 2) + 2 * row + pair / 2 % 2;
      pairs[row][pair / 8][pair % 8] = pack_bf16(out[even] * factors[row], out[even + 4] * factors[row]);
    }
  }

  // The output leaves through the keys of the item's last tile, once all warps have added those. Each warp has boxes
  // of its 16 heads and 128 bytes. Stores from registers would hold up the scorer's accesses to shared memory.
  DEVICE uint4* box(int index) const { return shared.keys[~tiles % 2][4 * side + warp][16 * index]; }

  // `chunk` counts 16 bytes of the mixer's half of a head.
  DEVICE void stage(int row, u32 chunk, uint4 words) const {
    box(chunk / 8)[8 * (8 * row + lane / 4) + (chunk % 8 ^ lane / 4)] = words;
  }

  template <int BOXES>
  DEVICE void write_staged(u32 n) const {
    fence_async_shared();
    __syncwarp();
    if (elect_lane()) {
      UNROLL for (int index = 0; index < BOXES; ++index)
        store_box(box(index), map, item_of(n) * HEADS + 16 * warp, 64 * (BOXES * side + index));
      await_bulk_reads();
      barrier_arrive(address_of(&shared.mixed[~tiles % 2]));
    }
    __syncwarp();
  }
};
