// How a warpgroup of `tiled_gemm.cu` multiplies its outputs' weights by the first N tokens of a tile.
//
// With two PRODUCTS it has a whole unit, and a thread four consecutive outputs. With one it has half a unit, and a
// thread two. `thread` counts among the unit's 128 or 256.
#pragma once
#define A_IS_E5M2 FP4
#include "gemm/fragments.cuh"
#include "gemm/gemm_stages.cuh"
#include "gpu/wgmma.cuh"

constexpr bool QUANTIZES = HELD_CHUNKS > 0;
constexpr bool GATHERS = !QUANTIZES && (ROUTED || !WIDE);
constexpr int FRAGMENTS = 4 * PRODUCTS;  // a thread's, in a stage

template <int N>
using Sums = float[PRODUCTS][N / 2];

// A thread's first output in its unit. In half a unit, the order is that in which loads meet no bank conflict.
DEVICE int first_output(int thread) {
  if constexpr (PRODUCTS == 2) return thread / 4 * 4;
  return FP4 ? thread / 4 * 2 : thread / 32 * 16 + thread / 4 % 4 * 4 + thread / 16 % 2 * 2;
}

// Keeps a thread's `own` shared address in one register. The compiler would add up its parts again for each load.
DEVICE const u8* plus(const u8* own, u32 offset) {
  u32 address = shared_address(own);
  asm("" : "+r"(address));
  return (const u8*)__cvta_shared_to_generic(address + offset);
}

// A thread's part of one record, which holds its fragment of each product.
struct Record {
  u32 words[(FP4 ? 2 : 4) * PRODUCTS], exponents;

  // The record is `offset` bytes into a unit's stages.
  DEVICE void load(const u8* stages, u32 offset, int thread) {
    const int output = first_output(thread), product = output % 4 / 2;
    const u8* codes = plus(stages + (output / 4 * 4 + thread % 4) * 16 + product * (FP4 ? 8 : 2048), offset);
    const u8* bytes = plus(stages + CODE_BYTES + output, offset);
    if constexpr (!FP4) {
#pragma unroll
      for (int i = 0; i < PRODUCTS; ++i) ((uint4*)words)[i] = *(const uint4*)(codes + i * 2048);
    } else if constexpr (PRODUCTS == 2) {
      *(uint4*)words = *(const uint4*)codes, exponents = *(const u32*)bytes;
    } else {
      *(uint2*)words = *(const uint2*)codes, exponents = *(const unsigned short*)bytes;
    }
  }

  DEVICE void widen(u32 (&a)[4], int product) const {
    if constexpr (FP4) {
      widen_fp4(a, words, exponents, product);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = words[4 * product + i];
    }
  }
};

// Where a warpgroup finds its operands.
struct Operands {
  const Problem& p;
  Share share;
  u32 x_stages;        // a block that quantises keeps all its x, and so has a stage for each of its share
  const u8* w_stages;  // of its own unit
  int thread;

  // Waits for a stage, and describes its tokens.
  DEVICE u64 await_tokens(const Ring& ring, int block) const {
    ring.await_full();
    if constexpr (GATHERS) fence_async_shared();
    return swizzled_rows(x_stages + (QUANTIZES ? block - share.first : ring.stage) * X_STAGE_BYTES);
  }
  DEVICE Record record(const Ring& ring, int number) const {
    Record record;
    record.load(w_stages, ring.stage * W_STAGE_BYTES + number * RECORD_BYTES, thread);
    return record;
  }
};

template <int COUNT>
DEVICE void pin(float (&sums)[PRODUCTS][COUNT]) {
#pragma unroll
  for (auto& product : sums) pin(product);
}

// Starts the products of a stage's fragments from `first` on, as one group.
template <int N>
DEVICE void start_products(Sums<N>& sums, const u32 (&a)[FRAGMENTS][4], int first, int count, u64 x) {
  wgmma_fence();
#pragma unroll
  for (int j = first; j < first + count; ++j) wgmma(sums[j % PRODUCTS], a[j], x + j / PRODUCTS * 2, true);
  wgmma_commit();
}

// Widens half a stage while the tensor cores work on the half before, and releases a stage once its last product is
// known to have ended.
template <int N>
DEVICE void multiply_halves(const Operands& o, Ring& ring, int first, int last, Sums<N>& sums) {
  constexpr int HALF = FRAGMENTS / 2;
  u32 a[FRAGMENTS][4], finished = 0;
  for (int block = first; block < last; ++block, ring.advance()) {
    const u64 x = o.await_tokens(ring, block);
#pragma unroll
    for (int start = 0; start < FRAGMENTS; start += HALF) {
#pragma unroll
      for (int j = start; j < start + HALF; ++j) o.record(ring, j / PRODUCTS).widen(a[j], j % PRODUCTS);
      start_products<N>(sums, a, start, HALF, x);
      wgmma_wait<1>();
      if (start == 0 && finished) release(finished);
    }
    finished = ring.empty();
  }
  wgmma_wait<0>();
  if (finished) release(finished);
}

// For a kernel with many sizes. It leaves no product in flight from one stage to the next, since the compiler would
// reserve that fragment's registers throughout the kernel, for each size. Instead it widens the next stage's first STEP
// fragments before it waits, and the other warpgroups fill the pause.
template <int N>
DEVICE void multiply_stages(const Operands& o, Ring& ring, int first, int last, Sums<N>& sums) {
  constexpr int STEP = PRODUCTS == 2 ? 1 : 2;     // fragments in a group of products
  constexpr int AHEAD = PRODUCTS == 1 ? 3 : FP4;  // records that are loaded before their turn
  if (first >= last) return;
  u32 a[FRAGMENTS][4];
  Record records[4];
  u64 x;
  auto widen = [&](int j) {
    const int number = j / PRODUCTS;
#pragma unroll
    for (int i = 0; j == 0 && i < AHEAD; ++i) records[i] = o.record(ring, i);
    if (j % PRODUCTS == 0 && number + AHEAD < 4) records[number + AHEAD] = o.record(ring, number + AHEAD);
    records[number].widen(a[j], j % PRODUCTS);
  };
  auto begin_stage = [&](int block) {
    x = o.await_tokens(ring, block);
#pragma unroll
    for (int j = 0; j < STEP; ++j) widen(j);
  };
  begin_stage(first);
  for (int block = first; block < last;) {
#pragma unroll
    for (int j = 0; j < FRAGMENTS; ++j) {
      if (j >= STEP) widen(j);
      if (j % STEP < STEP - 1) continue;
      start_products<N>(sums, a, j + 1 - STEP, STEP, x);
      if (j >= (STEP == 1 ? 2 : STEP)) wgmma_wait<STEP == 1 ? 2 : 1>();
    }
    const u32 finished = ring.empty();
    ring.advance();
    if (++block < last) begin_stage(block);
    wgmma_wait<0>();
    release(finished);
  }
}

// Adds the products of the stages `first` to `last` to `sums`. A ragged last stage goes record by record.
template <int N>
DEVICE void multiply(const Operands& o, Ring& ring, int first, int last, Sums<N>& sums) {
  const int last_whole = RAGGED ? min(last, o.p.num_inputs / 128) : last;
  if constexpr (WIDE && ROUTED) multiply_stages<N>(o, ring, first, last_whole, sums);
  else multiply_halves<N>(o, ring, first, last_whole, sums);
  if (RAGGED && last_whole < last) {
    const u64 x = o.await_tokens(ring, last_whole);
#pragma unroll 1
    for (int number = 0; number < o.p.records_in(last_whole); ++number) {
      const Record record = o.record(ring, number);
      u32 a[FRAGMENTS][4];
#pragma unroll
      for (int j = 0; j < PRODUCTS; ++j) record.widen(a[j], j);
      start_products<N>(sums, a, 0, PRODUCTS, x + number * 2);
      wgmma_wait<0>();
    }
    release(ring.empty());
    ring.advance();
  }
  pin(sums);
}
