// Latent attention between its two up projections, for many queries. Each latent is 512 channels under one scale.
//
// The 64 rotated channels are a ninth slab of the queries. Their keys are BF16, and are not values.
//
// Macros: ALL_HEADS, PLAIN, TOP_K and SHARED_BYTES.
#define ROTATED 64
#define EXTRA_SLABS 1
#include "attention/wide_mixer.cuh"
#include "attention/wide_scorer.cuh"

static_assert(TOP_K <= 32 * TILE && PLAIN % 8 == 0);

struct Arguments {
  const uint4* latents;  // [T, H, 512]: the absorbed queries, which the results replace
  const uint4* q;        // [T, H, PLAIN + ROTATED]
  const float* rope;
  const u8 *codes, *scales;
  const uint4* rotary;
  const int* slots;
  int q_stride, num_items;  // the stride is a token's, in chunks of 16 bytes
  float scale;              // of the logits, in base 2
};

struct LatentScorer : Scorer {
  const Arguments& in;
  Codes codes;
  u32 rotary[2][2][4] = {}, scales[2];  // by row
  int slots[2], next_slots[2];          // this lane's, in this tile and the next

  DEVICE const int* list_of(u32 n) const { return in.slots + (u64)query_of(n) * TOP_K; }

  // The rotated channels of one of an item's heads.
  DEVICE const uint4* turning_of(u32 n, u32 head) const {
    head += item_of(n) % QUERY_ITEMS * HEADS;
    return in.q + (u64)query_of(n) * in.q_stride + head * ((PLAIN + ROTATED) / 8) + PLAIN / 8;
  }

  template <bool INNER>
  DEVICE void find_slots(Ahead at) {
    const u32 key = at.tile * TILE + key_in(0);
    const u32* first = (const u32*)list_of(at.items) + key;
    UNROLL for (int row = 0; row < 2; ++row) {
      next_slots[row] = -1;
      load_global((u32*)&next_slots[row], first + 8 * row, (INNER || exists(at.items)) && key + 8 * row < TOP_K);
    }
    keep_order();
  }

  // Block 0 brings the scales, and block 4 is the rotated channels.
  template <bool INNER>
  DEVICE void load_rows(int block) {
    const u32 rows[2] = {row_of<INNER>(slots[0]), row_of<INNER>(slots[1])};
    if (block < 4) codes.load<true>(block, in.codes, rows, true);
    UNROLL for (int row = 0; row < 2; ++row) {
      if (block == 0) scales[row] = 0, load_global(&scales[row], in.scales + rows[row], INNER || slots[row] >= 0);
      UNROLL for (int v = 0; v < 2 && block == 4; ++v)
        load_global(rotary[row][v], in.rotary + lane % 4 + (u64)rows[row] * (ROTATED / 8) + 4 * v);
    }
  }

  DEVICE void prefetch_item(u32 n) const {
    prefetch_queries(n, in.latents);
    if (thread < HEADS) prefetch_to_l2(turning_of(n, thread));
    if (32 * thread < TOP_K) prefetch_to_l2(list_of(n) + 32 * thread);
  }

  // A quad has one head, as it has one key.
  DEVICE void store_turned(u32 (&pairs)[4], int part, int v) {
    turn(pairs, shared.ropes[items % 4] + 16 * v + 4 * (lane % 4), 1);
    store_matrices(address_of(&shared.queries[8][query_head(part)][(4 * v + lane / 8) ^ lane % 8]), pairs);
  }

  // Counts the item's tiles, and arranges its queries.
  DEVICE void begin_item() {
    forget_addresses();
    const int first_slot = TILE * lane < TOP_K ? list_of(items)[TILE * lane] : -1;
    u32 turning[4][4];
    UNROLL for (int i = 0; i < 4; ++i) load_global(turning[i], turning_of(items, key_in(i / 2)) + i % 2 * 4 + lane % 4);
    keep_order();
    if (exists(items + 1)) prefetch_item(items + 1);
    arrange_queries([](int, u32(&)[2][4][4]) {});
    UNROLL for (int i = 0; i < 4; ++i) store_turned(turning[i], i / 2, i % 2);
    publish_queries(-1e30f);
    num_tiles = max(__popc(__ballot_sync(WARP, first_slot >= 0)), MIN_TILES);
  }

  template <bool INNER>
  DEVICE void take_rows() {
    if (!INNER) forget_addresses();
    const bool seen[2] = {INNER || slots[0] >= 0, INNER || slots[1] >= 0};
    const u32 factors[2] = {q8_factors(scales[0]), q8_factors(scales[1])};
    slots[0] = next_slots[0], slots[1] = next_slots[1];
    auto load = [&](int time) {
      UNROLL for (int block = 0; block < 5; ++block) {
        if (time == load_time(block)) load_rows<INNER>(block), keep_order();
      }
      if (time == AFTER_PRODUCTS) find_slots<INNER>(ahead<INNER>(2));
    };
    auto expand = [&](int step, u32 (&fragment)[4]) {
      if (step < 32) return codes.expand<true>(step, factors, fragment);
      const u32 shrink = pack_bf16(1 / KEY_UNIT, 1 / KEY_UNIT);  // as the latents are
      UNROLL for (int i = 0; i < 4; ++i)
        fragment[i] = multiply_pairs(rotary[i % 2][step / 2 % 2][step % 2 * 2 + i / 2], shrink);
    };
    take_tile<INNER>(in.scale * KEY_UNIT, seen, expand, load);
  }

  DEVICE void run() {
    find_slots<false>({0, 0});
    request_queries(0);
    slots[0] = next_slots[0], slots[1] = next_slots[1];
    find_slots<false>({0, 1});
    UNROLL for (int block = 0; block < 5; ++block) load_rows<false>(block);
    while (exists(items)) {
      begin_item();
      do {
        while (is_inner(1)) take_rows<true>();
        take_rows<false>();
      } while (tile > 0);
    }
  }
};

struct LatentMixer : Mixer {
  const Arguments& in;

  DEVICE void run() {
    for (u32 n = 0; exists(n); ++n) {
      Mixed pairs;
      mix(pairs);
      forget_addresses();
      sync_mixers();
      UNROLL for (int i = 0; i < 16; ++i) {
        const int row = i / 8, own = i / 2 % 4, half = i % 2;
        const u32* words = pairs[row][own] + 4 * half;
        stage(row, 2 * chunk_of(own, lane % 4) + half, {words[0], words[1], words[2], words[3]});
      }
      write_staged<4>(n);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    latent_attention(const __grid_constant__ TensorMap queries, const __grid_constant__ TensorMap output,
                     const __grid_constant__ Arguments in) {
  run_block<LatentScorer, LatentMixer>(queries, output, in);
}
