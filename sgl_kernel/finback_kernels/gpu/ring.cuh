// A ring of stages in shared memory, with a barrier for each that says it is full, and one that says it is empty.
#pragma once
#include "gpu/hopper.cuh"

constexpr int MAX_STAGES = 16;

// A ring, as one role walks it.
struct Ring {
  u32 barriers;
  int stages, stage = 0, parity = 0;
  DEVICE u32 full() const { return barriers + 8 * stage; }
  DEVICE u32 empty() const { return barriers + 8 * (MAX_STAGES + stage); }
  DEVICE void await_full() const { barrier_wait(full(), parity); }
  DEVICE void await_empty() const { barrier_wait(empty(), parity ^ 1); }
  DEVICE void advance() {
    if (++stage == stages) stage = 0, parity ^= 1;
  }

  // All threads of the block call this, and then synchronise.
  DEVICE void init(u32 num_fillers, u32 num_readers) const {
    if (threadIdx.x >= stages) return;
    barrier_init(full() + 8 * threadIdx.x, num_fillers);
    barrier_init(empty() + 8 * threadIdx.x, num_readers);
  }
};

// A warp has finished with the stage whose barrier this is. With a branch for the predicate, the compiler would take
// the warp to have diverged, and keep the ring and the products' descriptors out of its uniform registers.
DEVICE void release(u32 empty) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
               ::"r"(empty), "r"(threadIdx.x % 32)
               : "memory");
}
