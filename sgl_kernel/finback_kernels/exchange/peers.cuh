// Flags between the GPUs of a node. Every rank maps every peer's copy of one buffer, laid out alike.
//
// A writer stores its data, then releases a flag; a reader acquires the flag, then loads. Both are at system scope.
// Flags hold the number of the call, so none is ever cleared and graphs can replay.
#pragma once
#include "gpu/hopper.cuh"

struct Peers {
  const long long* distances;  // [ranks] from an address in this rank's buffer to the same place in each peer's
  int rank, num_ranks;
  float timeout;  // seconds

  template <typename T>
  DEVICE T* at(int peer, T* local) const {
    return (T*)((const u8*)local + distances[peer]);
  }

  // A peer that never answers ends this process with an error, not a hung GPU.
  DEVICE void await(const u32* flag, u32 call) const {
    u64 started = 0, now;
    for (u32 seen;;) {
      asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
      if ((int)(seen - call) >= 0) return;
      asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
      if (!started) started = now;
      if ((float)(now - started) > timeout * 1e9f) __trap();
    }
  }
};

DEVICE void release(u32* flag, u32 call) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(flag), "r"(call) : "memory");
}

// Counts an arrival. Whoever sees the last count has the writes of all earlier arrivals ordered before its own.
DEVICE u32 arrive(u32* counter) {
  u32 before;
  asm volatile("atom.acq_rel.sys.global.add.u32 %0, [%1], 1;" : "=r"(before) : "l"(counter) : "memory");
  return before;
}
