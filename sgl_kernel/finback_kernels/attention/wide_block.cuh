// What the two roles of a block of 64 heads share. An item is 64 heads of one query, and a tile is 64 of its keys.
//
// One warpgroup is the *scorer*. It gathers a tile's packed rows, expands them in registers, multiplies them with the
// queries, and leaves keys and softmax weights in one of two buffers. The other two are *mixers*: each holds half of
// the output's channels, and adds every tile to them. They add one tile while the next is weighed, and write an item
// out while the next is scored. The scorer never waits for long, so it sets the pace.
//
// Macros: ALL_HEADS, SHARED_BYTES, ROTATED, and EXTRA_SLABS: the queries' slabs of 64 channels beyond the values' 8.
#pragma once
#include "attention/sparse_attention_keys.cuh"
#include "gpu/tensor_map.cuh"

constexpr int HEADS = 64, TILE = 64, THREADS = 384, QUERY_ITEMS = ALL_HEADS / HEADS;
constexpr int MIN_TILES = 2;  // of an item, since slots are loaded two tiles ahead
constexpr int SCORER_REGISTERS = 184, MIXER_REGISTERS = 160;
static_assert(ROTATED <= 128 && ROTATED % 8 == 0);

enum Barrier : u32 { SCORER = 1, BOTH_MIXERS };
enum News : u32 { RAISED = 1, LAST_TILE = 2 };

// A row of 128 bytes has its chunk c at `c ^ (row % 8)`.
struct alignas(16) Shared {
  uint4 keys[2][8][TILE][8];  // [buffer][slab][key][chunk]
  uint4 queries[8 + EXTRA_SLABS][HEADS][8];
  uint4 weights[2][HEADS][8];
  uint4 ones[8][8];     // whose product with the weights is their sums
  float ropes[4][128];  // by item, since the scorer may be two items ahead
  float references[HEADS], peaks[4][HEADS];
  float shrinks[2][HEADS];     // [buffer]: if RAISED, the factors of all earlier weights
  float totals[2][HEADS];      // [mixer]
  float largest[2][2][HEADS];  // [item % 2][mixer]
  u32 news[4];                 // [buffer]
  u64 scored[2][2], mixed[2], arrived[4];  // barriers: [buffer][mixer], [buffer], and [128 channels of the queries]
};
constexpr u32 SHARED_START = 1024;  // the system reserves the addresses below
static_assert(sizeof(Shared) == SHARED_BYTES);

// Which 16 channels lane `t` of a quad has in a slab.
DEVICE u32 chunk_of(u32 slab, u32 t) { return slab / 2 * 8 + 2 * t + slab % 2; }

struct Place {
  Shared& shared;
  const TensorMap& map;  // of the queries or the output, with a row for each head of each item
  const int num_items;
  u32 thread = threadIdx.x % 128, lane = thread % 32;
  const u32 warp = __shfl_sync(WARP, threadIdx.x / 32, 0) % 4;
  u32 tiles = 0;  // that this warpgroup has finished

  // Addresses that were hoisted out of the loops would spill.
  DEVICE void forget_addresses() { thread = opaque(threadIdx.x) % 128, lane = thread % 32; }

  // Unlike `shared_address`, this is a constant.
  DEVICE u32 address_of(const void* member) const {
    return SHARED_START + (u32)((const u8*)member - (const u8*)&shared);
  }

  // The block's n-th item.
  DEVICE int item_of(u32 n) const { return blockIdx.x + n * gridDim.x; }
  DEVICE bool exists(u32 n) const { return item_of(n) < num_items; }
  DEVICE int query_of(u32 n) const { return item_of(n) / QUERY_ITEMS; }
};

template <class AScorer, class AMixer, class Arguments>
DEVICE void run_block(const TensorMap& queries, const TensorMap& output, const Arguments& in) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *(Shared*)memory;
  if (shared_address(&shared) % 0x40000 != SHARED_START) __trap();
  if (threadIdx.x == 0) {
    for (int i = 0; i < 4; ++i) barrier_init(shared_address(&shared.scored[i / 2][i % 2]), 1);
    for (u64& barrier : shared.mixed) barrier_init(shared_address(&barrier), 8);
    for (u64& barrier : shared.arrived) barrier_init(shared_address(&barrier), 1);
    fence_barrier_init();
  }
  if (threadIdx.x < 256) ((u32*)shared.ones)[threadIdx.x] = pack_bf16(1, 1);
  __syncthreads();
  pdl_wait();
  pdl_trigger();
  if (__shfl_sync(WARP, threadIdx.x / 128, 0) == 2) {
    grow_registers<SCORER_REGISTERS>();
    AScorer{{{shared, queries, in.num_items}, in.rope}, in}.run();
  } else {
    shrink_registers<MIXER_REGISTERS>();
    AMixer{{{shared, output, in.num_items}}, in}.run();
  }
}
