// The down launch's epilogue under MegaMoE, where outputs cross NVLink.
//
// A thread holds four outputs of a token, and a warp 64 bytes of its row. Small stores would waste most of a link on
// packet headers, so eight tokens at a time go through shared memory, and leave as a unit's 256 bytes from 16 lanes.
#pragma once
#include "gpu/hopper.cuh"

class RunWriter {
  static constexpr int ROW_WORDS = 32 + 2;  // of 8 bytes, padded against bank conflicts
  uint2 (*rounds)[8][ROW_WORDS];            // two, so that one barrier a round is enough
  int thread, barrier, round = 0;

 public:
  // For one of CONSUMERS warpgroups.
  DEVICE RunWriter(int group, int thread) : thread(thread), barrier(2 + group) {
    __shared__ __align__(16) uint2 staged[CONSUMERS][2][8][ROW_WORDS];
    rounds = staged[group];
  }

  // Takes this thread's outputs of a round's token.
  DEVICE void put(int token, uint2 outputs) { rounds[round][token][thread / 4] = outputs; }

  // Stores the round. `row` is where token `thread / 16` goes, or null.
  DEVICE void flush(unsigned short* row, int unit, int width) {
    sync_threads(barrier, 128);
    const int output = 128 * unit + thread % 16 * 8;
    const uint4 outputs = ((const uint4*)rounds[round][thread / 16])[thread % 16];
    __builtin_assume(__isGlobal(row));
    if (row && output < width) *(uint4*)(row + output) = outputs;
    round ^= 1;
  }
};
