// Memory shared between the GPUs of a node. Every rank maps every peer's copy of one buffer, laid out alike.
#pragma once
#include "gpu/hopper.cuh"

// Bounds a wait, so that a peer that never answers ends this process with an error, not a hung GPU.
struct Patience {
  float seconds;
  u32 tries = 0;
  u64 started = 0;

  DEVICE void spend() {
    if (++tries % 256) return;  // the clock is slow to read
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    if (!started) started = now;
    if ((float)(now - started) > seconds * 1e9f) __trap();
  }
};

struct Peers {
  const long long* distances;  // [ranks] from an address in this rank's buffer to the same place in each peer's
  int rank, num_ranks;
  float timeout;  // seconds

  template <typename T>
  DEVICE T* at(int peer, T* local) const {
    return (T*)((const u8*)local + distances[peer]);
  }

  // Raises this rank's flag among `flags` [ranks] on every rank, behind one fence. Whoever acquires it sees all that
  // was ordered before this call. Flags hold the number of the call, so none is ever cleared and graphs can replay.
  DEVICE void announce(u32* flags, u32 call) const {
    asm volatile("fence.acq_rel.sys;" ::: "memory");
    for (int peer = 0; peer < num_ranks; ++peer)
      asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(at(peer, flags + rank)), "r"(call) : "memory");
  }

  DEVICE void await(const u32* flag, u32 call) const {
    for (Patience patience = {timeout};; patience.spend()) {
      u32 seen;
      asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
      if ((int)(seen - call) >= 0) return;
    }
  }
};

// Adds to a count of finished work on this GPU, and says whether that made the `total`. If so, what the others have
// written is ordered before the caller's next fence. One that wrote nothing needs no fence of its own.
DEVICE bool completes(u32* counter, u32 count, u32 total, bool wrote) {
  u32 before;
  if (wrote) asm volatile("fence.acq_rel.gpu;" ::: "memory");
  asm volatile("atom.relaxed.gpu.global.add.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(count) : "memory");
  return before + count == total;
}
