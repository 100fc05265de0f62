// The all-reduce's two protocols, on chunks of 16 bytes. Sums are in rank order and in float32, so all ranks get the
// same bits. A rank has a mailbox for each sender, itself included.
//
// Neither protocol needs a fence or a flag: a receiver polls the data itself, with relaxed accesses at system scope,
// and each word says whether it has arrived. A place is written again only by a sender that has since read something
// which its receiver sent after reading that place.
//
// Macro: RANKS.
#pragma once
#include "exchange/peers.cuh"
#include "gpu/eight.cuh"

struct Mailboxes {
  Peers peers;
  u64* calls;   // of `OneShot`, in units of CALL
  uint4* data;  // [RANKS, 4 * one_shot_chunks + 2 * two_shot_chunks]
  int one_shot_chunks, two_shot_chunks;

  DEVICE uint4* from(int sender) const { return data + sender * (4 * one_shot_chunks + 2 * two_shot_chunks); }
};

template <bool IS_BF16>
DEVICE uint4 sum_chunks(const uint4 (&chunks)[RANKS]) {
  Eight pairs = {};
  float4 singles = {};
#pragma unroll
  for (const uint4& chunk : chunks) {
    const float4 single = (const float4&)chunk;
    add(pairs, 1, widen(chunk));
    singles = {singles.x + single.x, singles.y + single.y, singles.z + single.z, singles.w + single.w};
  }
  return IS_BF16 ? narrow(pairs) : (const uint4&)singles;
}

// One hop: every rank sends its chunk to all. Each 4 bytes travel with the call's number in one 8-byte word, which is
// atomic, so any number of threads may receive a chunk. Calls alternate between two places, since a rank can be one
// call ahead of a peer.
class OneShot {
  static constexpr u64 CALL = 1 << 20;  // each launch adds this to `calls`, in shares from all its blocks
  const Mailboxes& m;
  uint4* targets[RANKS];
  u32 call;

  DEVICE int place(int chunk, int half) const { return (call % 2 * 2 + half) * m.one_shot_chunks + chunk; }

  DEVICE void store(uint4* target, u32 first, u32 second) const {
    const u64 tag = (u64)call << 32;
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(target), "l"(tag | first), "l"(tag | second));
  }

  // Returns nonzero unless both words are of this call.
  DEVICE u32 load(const uint4* source, u32& first, u32& second) const {
    u64 a, b;
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(a), "=l"(b) : "l"(source));
    first = a, second = b;
    return ((u32)(a >> 32) ^ call) | ((u32)(b >> 32) ^ call);
  }

 public:
  // This may come before the wait for the predecessor, and the rest may not.
  DEVICE OneShot(const Mailboxes& m) : m(m) {
    if constexpr (RANKS > 1) {  // otherwise the kernel is given no mailboxes
#pragma unroll
      for (int peer = 0; peer < RANKS; ++peer) targets[peer] = m.peers.at(peer, m.from(m.peers.rank));
    }
  }

  DEVICE void begin() {
    u64 calls;
    asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(calls) : "l"(m.calls) : "memory");
    call = calls / CALL + 1;
  }

  DEVICE void send(int chunk, uint4 own) const {
#pragma unroll
    for (uint4* target : targets) {
      store(target + place(chunk, 0), own.x, own.y);
      store(target + place(chunk, 1), own.z, own.w);
    }
  }

  // Every block calls this after `begin` and a barrier, so the number moves on only when all threads have read it.
  DEVICE void count_block() const {
    const u64 share = blockIdx.x + blockIdx.y == 0 ? CALL + 1 - gridDim.x * gridDim.y : 1;
    if (threadIdx.x == 0) asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(m.calls), "l"(share));
  }

  template <bool IS_BF16>
  DEVICE uint4 receive_sum(int chunk) const {
    uint4 parts[RANKS];
    for (Patience patience = {m.peers.timeout};; patience.spend()) {
      u32 missing = 0;
#pragma unroll
      for (int peer = 0; peer < RANKS; ++peer) {
        missing |= load(m.from(peer) + place(chunk, 0), parts[peer].x, parts[peer].y);
        missing |= load(m.from(peer) + place(chunk, 1), parts[peer].z, parts[peer].w);
      }
      if (!missing) return sum_chunks<IS_BF16>(parts);
    }
  }
};

// Two hops, and 2 / RANKS of the bytes: a chunk goes to its owner, who sends the sum to all. Owners alternate in runs
// of 256 bytes. A chunk is one atomic word. Its first 4 bytes travel inverted, so that 0 means an empty place, and its
// one receiver takes it with an atomic exchange, which the next chunk therefore cannot overtake.
class TwoShot {
  const Mailboxes& m;
  int owner, part_place, sum_place;

  // All ones is a NaN in both types, and becomes another.
  static DEVICE void put(uint4* target, uint4 v) {
    asm volatile("{ .reg .b128 v; mov.b128 v, {%1, %2}; st.relaxed.sys.global.b128 [%0], v; }"
                 ::"l"(target), "l"((u64)v.y << 32 | max(~v.x, 1u)), "l"((u64)v.w << 32 | v.z)
                 : "memory");
  }

  static DEVICE uint4 take(uint4* source) {
    u64 low, high;
    asm volatile("{ .reg .b128 v; mov.b128 v, {%3, %3}; atom.relaxed.sys.global.exch.b128 v, [%2], v;\n"
                 "mov.b128 {%0, %1}, v; }"
                 : "=l"(low), "=l"(high)
                 : "l"(source), "l"(0ull)
                 : "memory");
    return {~(u32)low, (u32)(low >> 32), (u32)high, (u32)(high >> 32)};
  }

  // Until each of COUNT senders has filled the place.
  template <int COUNT>
  DEVICE void await(int first_sender, int place) const {
    for (Patience patience = {m.peers.timeout};; patience.spend()) {
      bool complete = true;
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        u64 low;
        asm volatile("{ .reg .b128 v; ld.relaxed.sys.global.b128 v, [%1]; mov.b128 {%0, _}, v; }"
                     : "=l"(low)
                     : "l"(m.from(first_sender + i) + place)
                     : "memory");
        complete &= low != 0;
      }
      if (complete) return;
    }
  }

 public:
  static constexpr int RUN = 16;  // chunks

  // A thread of the grid has the same places for all its chunks, and works with the same thread of every rank.
  DEVICE TwoShot(const Mailboxes& m, int thread) : m(m), owner(thread / RUN % RANKS) {
    part_place = 4 * m.one_shot_chunks + thread / RUN / RANKS * RUN + thread % RUN;
    sum_place = part_place + m.two_shot_chunks;
  }

  template <bool IS_BF16>
  DEVICE uint4 reduce(uint4 own) const {
    uint4* outbox = m.from(m.peers.rank);
    put(m.peers.at(owner, outbox + part_place), own);
    if (owner == m.peers.rank) {
      uint4 parts[RANKS];
      await<RANKS>(0, part_place);
#pragma unroll
      for (int peer = 0; peer < RANKS; ++peer) parts[peer] = take(m.from(peer) + part_place);
      const uint4 sum = sum_chunks<IS_BF16>(parts);
#pragma unroll
      for (int peer = 0; peer < RANKS; ++peer) put(m.peers.at(peer, outbox + sum_place), sum);
    }
    await<1>(owner, sum_place);
    return take(m.from(owner) + sum_place);
  }
};
