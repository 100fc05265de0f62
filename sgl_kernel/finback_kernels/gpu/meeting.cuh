// Blocks of one launch wait for each other's stores, at a counter that is 0 before and after.
//
// They must be able to be resident together. Blocks start in the order of their numbers, so that holds for a run of
// consecutive ones that fits the card.
#pragma once
#include "gpu/hopper.cuh"

// For one thread of each block, between two barriers of those that have stored and will load. The counter goes up
// once as a block arrives and once as it leaves, and the last to leave wraps it.
DEVICE void meet_blocks(u32* counter, u32 num_blocks) {
  const u32 last = 2 * num_blocks - 1;
  asm volatile("red.release.gpu.global.inc.u32 [%0], %1;" ::"l"(counter), "r"(last) : "memory");
  for (u32 seen = 0, tries = 0; seen < num_blocks; ++tries) {
    if (tries == 1 << 25) __trap();  // an error, instead of a hang
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  }
  asm volatile("red.relaxed.gpu.global.inc.u32 [%0], %1;" ::"l"(counter), "r"(last) : "memory");
}
