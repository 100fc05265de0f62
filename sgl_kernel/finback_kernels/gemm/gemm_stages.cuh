// The ring of stages in `tiled_gemm.cu`, and how it is filled. A stage holds 128 inputs of a tile's tokens and units.
#pragma once
#include "gemm/gemm_schedule.cuh"
#include "gpu/ring.cuh"

constexpr int CODE_BYTES = FP4 ? 2048 : 4096;
constexpr int RECORD_BYTES = CODE_BYTES + (FP4 ? 128 : 0);  // one unit by 32 inputs
constexpr int UNIT_STAGE_BYTES = 4 * RECORD_BYTES, W_STAGE_BYTES = UNITS * UNIT_STAGE_BYTES;
constexpr int X_STAGE_BYTES = TOKENS * 128;

// One unit's records, as the thread that copies them sees them.
struct Unit {
  const u8* records;
  // Its second half is padding, as in a tenth of an expert's gate and up projection under TP. Those codes are not read:
  // stale bytes reach only their own, unstored, outputs.
  bool is_half;

  DEVICE Unit(const Problem& p, int index, int unit)
      : records(p.weights + ((u64)index * p.num_units + unit) * (p.num_inputs / 32) * RECORD_BYTES),
        is_half(FP4 && GATED && 2 * p.width <= 128 * unit + 64) {}

  DEVICE const u8* stage(int block) const { return records + block * UNIT_STAGE_BYTES; }
  DEVICE u32 bytes(int num_records) const { return num_records * (RECORD_BYTES - is_half * CODE_BYTES / 2); }

  DEVICE void request(u32 target, int block, int num_records, u32 barrier, bool once) const {
    auto copy = [&](int start, int end) {
      if (once) copy_bulk_once(target + start, stage(block) + start, end - start, barrier);
      else copy_bulk(target + start, stage(block) + start, end - start, barrier);
    };
    const int end = num_records * RECORD_BYTES;
    if (!is_half) return copy(0, end);
#pragma unroll 1
    for (int at = 0; at <= end; at += RECORD_BYTES)  // one record's exponents and the next one's codes adjoin
      copy(max(at - 128, 0), min(at + CODE_BYTES / 2, end));
  }
};

// `first + row * row_bytes`. Only in this form does it become one instruction, and not three.
DEVICE const u8* row_at(const u8* first, u32 row, u32 row_bytes) {
  asm volatile(
      "{ .reg .u32 low, high; mov.b64 {low, high}, %0; mad.lo.cc.u32 low, %1, %2, low;\n"
      "madc.hi.u32 high, %1, %2, high; mov.b64 %0, {low, high}; }"
      : "+l"(first)
      : "r"(row), "r"(row_bytes));
  return first;
}

// The gather's instructions hold up the products, so it runs without predicates, at the least size that holds a tile's
// tokens. But two warpgroups cannot hide the delay of their loads behind such a burst of copies: with one unit they
// would be 10% slower than with the copies spaced out by their predicates and address arithmetic.
constexpr bool SPACES_COPIES = CONSUMERS == 2;
constexpr int GATHER_STEP = TOKENS > 32 ? 16 : TOKENS / 2;  // tokens

// Copies a tile's tokens into each of its stages. Eight threads take a row, and ROWS rows make a pass; `x_rows` has the
// thread's row of x in each. Rows that are left out keep stale bytes, which reach only their own, unstored, columns.
template <int ROWS, int LEAST = SPACES_COPIES ? TOKENS : GATHER_STEP, int MOST = TOKENS>
DEVICE void gather_tokens(const Problem& p, const Share& share, Ring& ring, u32 stages,
                          const u32 (&x_rows)[TOKENS / ROWS], int num_tokens, u32 thread) {
  if constexpr (LEAST < MOST) {
    constexpr int MIDDLE = (LEAST + MOST) / 2 / GATHER_STEP * GATHER_STEP;
    if (num_tokens <= MIDDLE) gather_tokens<ROWS, LEAST, MIDDLE>(p, share, ring, stages, x_rows, num_tokens, thread);
    else gather_tokens<ROWS, MIDDLE + GATHER_STEP, MOST>(p, share, ring, stages, x_rows, num_tokens, thread);
  } else {
    const int chunk = thread % 8, first_row = thread / 8;
    u32 offsets[MOST / ROWS];  // in chunks
#pragma unroll
    for (int pass = 0; SPACES_COPIES && pass < MOST / ROWS; ++pass) {
      offsets[pass] = x_rows[pass] * (p.num_inputs / 16);
      asm volatile("" : "+r"(offsets[pass]));
    }
#pragma unroll 1
    for (int block = share.first; block < share.last; ++block, ring.advance()) {
      const int bytes = chunk < 2 * p.records_in(block) ? 16 : 0;
      const u8* source = p.x + (bytes ? 128 * block + 16 * chunk : 0);
      u32 target = stages + ring.stage * X_STAGE_BYTES + first_row * 128 + (chunk ^ first_row) * 16;
      asm("" : "+l"(source), "+r"(target));  // or each copy's addresses are worked out from the start
      ring.await_empty();
#pragma unroll
      for (int row = 0; row < MOST; row += ROWS) {
        const u32 place = (target ^ row % 8 * 16) + row * 128;
        if constexpr (!SPACES_COPIES) copy_16(place, row_at(source, x_rows[row / ROWS], p.num_inputs), bytes);
        else if (row < num_tokens - first_row) copy_16(place, (const uint4*)source + offsets[row / ROWS], bytes);
      }
      barrier_arrive_after_copies(ring.full());
    }
  }
}

DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
