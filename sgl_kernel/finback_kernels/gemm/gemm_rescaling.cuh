// The slower loops of `tiled_gemm.cu`, for FP8 outputs among which a row's scales are too far apart to be folded.
//
// They rescale the sums from record to record. Such rows are rare, so their shifts take no room in the ring: they are
// read from L2, a stage ahead.
#pragma once
#include "gemm/gemm_products.cuh"

constexpr u32 RESCALED = 0x80808080;  // four shifts of 0, in rows that are rescaled

// A warp loads this for one of a unit's warpgroups, and gives it to `is_rescaled`.
DEVICE u32 first_shifts(const Problem& p, u32 unit, int group) {
  if constexpr (FP4) return 0;
  return p.shifts_of(unit)[PRODUCTS == 2 ? threadIdx.x % 32 : group % 2 * 16 + threadIdx.x % 16];
}
DEVICE bool is_rescaled(u32 first_shifts) { return !FP4 && __any_sync(~0u, first_shifts & RESCALED); }

// A thread's shifts, a byte for each of its outputs.
struct Shifts {
  const u32* words;
  int span, last_record, output;

  DEVICE Shifts(const Operands& o, u32 unit, int first, int last)
      : words(o.p.shifts_of(unit)),
        span(o.p.shift_span),
        last_record(min(4 * last, o.p.num_inputs / 32) - 1),
        output(first_output(o.thread)) {
    for (int record = 4 * first + o.thread; record <= last_record; record += 128) prefetch_to_l2(row(record));
    __syncwarp();
  }

  DEVICE const u32* row(int record) const { return words + 32 * (min(record, last_record) >> span); }
  DEVICE u32 of(int record) const {
    if constexpr (PRODUCTS == 2) return __ldg(row(record) + output / 4);
    return __ldg((const unsigned short*)row(record) + output / 2);
  }
};

// Takes the sums of one of a thread's outputs from the scale of a record with the shifts `from` to that of one with the
// shifts `to`.
template <int N>
DEVICE void rescale(Sums<N>& sums, int output, u32 from, u32 to) {
  const u32 exponents = (to | RESCALED) + 0x7F7F7F7F - (from | RESCALED);  // no byte of the result carries
  const float factor = __uint_as_float(permute_bytes(exponents, 0, 0x4440 + output) << 23);
#pragma unroll
  for (int i = 0; i < N / 4; ++i) sums[output / 2][i / 2 * 4 + output % 2 * 2 + i % 2] *= factor;
}

// A narrow block rescales one product's sums while the tensor cores work on the other's.
template <int N>
DEVICE void multiply_rescaled_alone(const Operands& o, Ring& ring, int first, int last, u32 unit, Sums<N>& sums) {
  const Shifts shifts(o, unit, first, last);
  auto rescale_product = [&](int product, u32 from, u32 to) {
    pin(sums[product]);
    rescale<N>(sums, 2 * product, from, to), rescale<N>(sums, 2 * product + 1, from, to);
    pin(sums[product]);
  };
  u32 a[FRAGMENTS][4], ahead[4], finished = 0, current = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) ahead[i] = shifts.of(4 * first + i);
  for (int block = first; block < last; ++block, ring.advance()) {
    const u64 x = o.await_tokens(ring, block);
    Record record;
#pragma unroll
    for (int j = 0; j < FRAGMENTS; ++j) {
      const bool present = j / 2 < o.p.records_in(block);
      if (j % 2 == 0) record = o.record(ring, j / 2);
      record.widen(a[j], j % 2);
#pragma unroll
      for (u32& word : a[j]) word = present ? word : 0;
      const u32 next = ahead[j / 2];
      if (j % 2) ahead[j / 2] = shifts.of(4 * block + 4 + j / 2);
      wgmma_wait<1>();
      if (j == 1 && finished) release(finished);
      rescale_product(j % 2, current, next);
      if (j % 2) current = next;
      start_products<N>(sums, a, j, 1, x);
    }
    finished = ring.empty();
  }
  wgmma_wait<0>();
  release(finished);
  rescale_product(0, current, 0), rescale_product(1, current, 0);
}

// With the products ended, a warp rescales only the outputs that need it.
template <int N>
DEVICE void rescale_changed(Sums<N>& sums, u32 from, u32 to, u32 changed) {
  pin(sums);
#pragma unroll
  for (int output = 0; output < 2 * PRODUCTS; ++output)
    if (changed >> 8 * output & 0xFF) rescale<N>(sums, output, from, to);
  pin(sums);
}
DEVICE u32 changed_in_warp(u32 from, u32 to) { return __reduce_or_sync(~0u, (from ^ to) & ~RESCALED); }

// In a wide block the other warpgroups fill the pauses, so this waits for each record's products.
template <int N>
DEVICE void multiply_rescaled_among(const Operands& o, Ring& ring, int first, int last, u32 unit, Sums<N>& sums) {
  const Shifts shifts(o, unit, first, last);
  u32 ahead[5], later[4];  // from this stage's first record to the next one's, and the four after those
#pragma unroll
  for (int i = 0; i < 5; ++i) ahead[i] = shifts.of(4 * first + i);
  for (int block = first; block < last; ++block, ring.advance()) {
    const u64 x = o.await_tokens(ring, block);
    u32 a[FRAGMENTS][4];
#pragma unroll
    for (int j = 0; j < FRAGMENTS; ++j) o.record(ring, j / PRODUCTS).widen(a[j], j % PRODUCTS);
#pragma unroll
    for (int i = 0; i < 4; ++i) later[i] = shifts.of(4 * block + 5 + i);
#pragma unroll
    for (int number = 0; number < 4; ++number) {
      if (number >= o.p.records_in(block)) break;
      start_products<N>(sums, a, number * PRODUCTS, PRODUCTS, x);
      const u32 to = 4 * block + number == shifts.last_record ? 0 : ahead[number + 1];
      const u32 changed = changed_in_warp(ahead[number], to);
      wgmma_wait<0>();
      rescale_changed<N>(sums, ahead[number], to, changed);
    }
    release(ring.empty());
    ahead[0] = ahead[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) ahead[i + 1] = later[i];
  }
}

// Where a stage's records share their shifts, as in V4 and V3.2, only the ends of stages need a pause.
template <int N>
DEVICE void multiply_rescaled_by_stage(const Operands& o, Ring& ring, int first, int last, u32 unit, Sums<N>& sums) {
  const Shifts shifts(o, unit, first, last);
  u32 from = shifts.of(4 * first), next = shifts.of(4 * first + 4);
  for (int block = first; block < last; ++block, ring.advance()) {
    const u64 x = o.await_tokens(ring, block);
    u32 a[FRAGMENTS][4];
#pragma unroll
    for (int j = 0; j < FRAGMENTS; ++j) o.record(ring, j / PRODUCTS).widen(a[j], j % PRODUCTS);
    start_products<N>(sums, a, 0, FRAGMENTS, x);
    const u32 to = block + 1 == last ? 0 : next, changed = changed_in_warp(from, to);
    next = shifts.of(4 * block + 8);
    wgmma_wait<0>();
    release(ring.empty());
    rescale_changed<N>(sums, from, to, changed);
    from = to;
  }
}

// As `multiply`, but `sums` must start as zeros.
template <int N>
DEVICE void multiply_rescaled(const Operands& o, Ring& ring, int first, int last, u32 unit, Sums<N>& sums) {
  if (!RAGGED && N > 16 && o.p.shift_span) multiply_rescaled_by_stage<N>(o, ring, first, last, unit, sums);
  else if constexpr (WIDE) multiply_rescaled_among<N>(o, ring, first, last, unit, sums);
  else multiply_rescaled_alone<N>(o, ring, first, last, unit, sums);
}
