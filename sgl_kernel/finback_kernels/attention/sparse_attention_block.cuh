// What all parts of the sparse attention kernel share: sizes, shared memory, arguments and a thread's place.
#pragma once
#include "attention/sparse_attention_arguments.cuh"

constexpr int THREADS = 128 * WARPGROUPS, WARPS = 4 * WARPGROUPS, OCTETS = HEADS / 8, QUERY_ITEMS = ALL_HEADS / HEADS;
constexpr int ROUND_KEYS = 64 * WARPGROUPS, WINDOW_ROUNDS = (WINDOW + ROUND_KEYS - 1) / ROUND_KEYS;
constexpr int ROUNDS = WINDOW_ROUNDS + (ENTRIES + ROUND_KEYS - 1) / ROUND_KEYS;
constexpr int OWN_SLABS = 8 / WARPGROUPS;      // a slab is 64 positions; warpgroups take turns
constexpr int HEAD_LANES = THREADS / HEADS;    // lanes that share the sum of a head's weights
constexpr int QUERY_PARTS = (4 * OCTETS + WARPS - 1) / WARPS;  // a warp's blocks of 8 heads and 128 channels
static_assert(SPLITS <= ROUNDS && ROUNDS <= 32 && ROTATED <= 128 && ROTATED % 8 == 0);

// A row of 128 bytes has its chunk c at `c ^ (row % 8)`.
struct alignas(16) Shared {
  union {
    uint4 keys[WARPGROUPS][8][64][8];  // [warpgroup][slab][key][chunk]
    u32 outputs[HEADS][260];           // BF16 pairs by [warp % 4][slab][lane / 4], padded against bank conflicts
  };
  union {
    uint4 weights[WARPGROUPS][HEADS][8];
    float peaks[WARPS][HEADS];
  };
  union {
    uint4 queries[8][HEADS][8];
    uint4 arrived[HEADS][65];  // the queries as given, padded likewise; the last padding is their barrier
  };
  float ropes[2][128];  // items take turns
  float references[HEADS], factors[HEADS];
  float squares[4][HEADS];  // of each 128 channels of the queries
  float log_sums[HEADS];
  u32 largest[HEADS];
};
constexpr u32 SHARED_START = 1024;  // the system reserves the addresses below
static_assert(sizeof(Shared) == SHARED_BYTES);

struct Place {
  const Arguments& in;
  Shared& shared;
  u32 thread = threadIdx.x, lane = thread % 32;
  const u32 warp = __shfl_sync(WARP, thread / 32, 0) % WARPS, warpgroup = warp / 4;
  const u32 split = blockIdx.x % SPLITS;

  // Addresses that were hoisted out of the loops would spill.
  DEVICE void forget_addresses() { thread = opaque(threadIdx.x), lane = thread % 32; }

  // The head of element i of accumulators whose N side is the heads.
  DEVICE int head_of(int i) const { return i / 4 * 8 + lane % 4 * 2 + i % 2; }

  // As a constant, a descriptor costs no arithmetic.
  DEVICE u32 describe_member(const void* member) const {
    return describe(SHARED_START + (u32)((const u8*)member - (const u8*)&shared));
  }

  // Makes all stores to shared memory visible to the tensor cores and TMA.
  DEVICE void publish() const { fence_async_shared(), __syncthreads(); }

  DEVICE void sync_splits() const { SPLITS > 1 ? sync_cluster_shared() : __syncthreads(); }
};
