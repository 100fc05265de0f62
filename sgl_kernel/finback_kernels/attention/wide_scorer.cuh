// The scorer of `wide_block.cuh`. Keys are the M side of the logits, so they go from registers to the tensor cores.
//
// Weights are taken relative to a reference logit. They have BF16's range, so the reference need not follow the
// maximum: it is raised only when a weight passes 2^64, and a usual tile has no reduction over keys.
#pragma once
#include "attention/wide_block.cuh"

// A slot of -1 reads row 0, whose codes expand to finite values, whatever they are, and weigh nothing.
template <bool IS_SEEN>
DEVICE u32 row_of(int slot) { return IS_SEEN ? slot : max(slot, 0); }

// A quad's two rows of a tile. Each block of 128 channels is replaced by the next tile's once it has been expanded.
struct Codes {
  u32 words[2][8][4] = {};  // [row][slab]; a Q4C block lies in its first slab

  // IS_KNOWN says that `is_q8` is a constant.
  template <bool IS_KNOWN>
  DEVICE void load(int block, const u8* pool, const u32 (&rows)[2], bool is_q8) {
    const u32 lane_bytes = 16 << is_q8;
    const u8* first = pool + threadIdx.x % 4 * lane_bytes;
    UNROLL for (int row = 0; row < 2; ++row) {
      const uint4* source = (const uint4*)(first + (u64)rows[row] * (16 * lane_bytes)) + (4 * block << is_q8);
      load_global(words[row][2 * block], source);
      if (!IS_KNOWN) load_global(words[row][2 * block + 1], source + 1, is_q8);
      else if (is_q8) load_global(words[row][2 * block + 1], source + 1);
    }
  }

  // `factors` are each row's, twice in BF16.
  template <bool IS_Q8>
  DEVICE void expand(int step, const u32 (&factors)[2], u32 (&fragment)[4]) const {
    UNROLL for (int i = 0; i < 4; ++i) {
      const int row = i % 2, j = step % 2 * 2 + i / 2;
      const u32 values = IS_Q8 ? unscaled_pair<true>(words[row][step / 4], step / 2 % 2, j)
                               : unscaled_pair<false>(words[row][step / 8 * 2], step / 2 % 4, j);
      fragment[i] = multiply_pairs(values, factors[row]);
    }
  }
};

// A step is one product over 16 positions, and a slab is four steps.
constexpr int STEPS = 4 * (8 + EXTRA_SLABS);
constexpr int LEAD = 8;  // steps by which the expansion is ahead of the products
constexpr int HELD = 4;  // steps that are multiplied before the buffer is needed
constexpr int BATCH = EXTRA_SLABS ? 1 : 4;  // products in a row; 4 would spill registers beside an extra slab
constexpr int HAND_OVER[2] = {STEPS - 4, STEPS - 2};  // steps after which each mixer starts on the tile before

// The slab after which a block of the next tile is loaded. More loads at once would overfill L1, and stall.
constexpr int AFTER_PRODUCTS = 9;
DEVICE constexpr int load_time(int block) { return block < 4 ? 2 * block + 2 : AFTER_PRODUCTS; }

struct Scorer : Place {
  const float* rope;
  u32 items = 0;            // the block's items before this one
  int tile = 0, num_tiles;  // of this item

  // Where this lane stores its row of a matrix, in the first buffer. The compiler would compute them for every tile.
  const u32 key_address = opaque(address_of(shared.keys) + 128 * (16 * warp + lane % 16) + 16 * (lane / 16 ^ lane % 8));
  const u32 weight_address =
      opaque(address_of(shared.weights) + 128 * (lane % 8) + 16 * ((2 * warp + lane / 8 % 2) ^ lane % 8));

  struct Ahead {
    u32 items;
    int tile;
  };

  // An *inner* tile is from `first` on, and has two of its item after it. It and the next are full, and need no masks.
  DEVICE bool is_inner(int first) const { return tile >= first && tile + 2 < num_tiles; }

  // The tile that comes `count` after this one.
  template <bool INNER>
  DEVICE Ahead ahead(int count) const {
    const bool leaves = !INNER && tile + count >= num_tiles;
    return {items + leaves, tile + count - (leaves ? num_tiles : 0)};
  }

  // The key of a tile that is this lane's `row`.
  DEVICE int key_in(int row) const { return 16 * warp + 8 * row + lane / 4; }

  // The head of element i of the logits.
  DEVICE int head_of(int i) const { return i / 4 * 8 + lane % 4 * 2 + i % 2; }

  DEVICE void sync_scorer() const { sync_threads(SCORER, 128); }

  DEVICE const float* rope_of(u32 n) const { return rope + (u64)query_of(n) * ROTATED; }

  // Has TMA fetch the queries and angles of the block's n-th item. Each warp asks for 128 channels.
  DEVICE void request_queries(u32 n) const {
    const u32 barrier = address_of(&shared.arrived[warp]), rope_bytes = warp == 3 ? ROTATED * 4 : 0;
    if (elect_lane()) {
      barrier_arrive_expecting(barrier, 2 * sizeof(shared.queries[0]) + rope_bytes);
      UNROLL for (u32 i = 0; i < 2; ++i)
        load_box(shared.queries[2 * warp + i], map, item_of(n) * HEADS, 128 * warp + 64 * i, barrier);
      if (rope_bytes) copy_bulk(address_of(shared.ropes[n % 4]), rope_of(n), rope_bytes, barrier);
    }
    __syncwarp();
  }

  // `all` is the matrix that the map describes.
  DEVICE void prefetch_queries(u32 n, const uint4* all) const {
    if (elect_lane()) prefetch_to_l2(all + ((u64)item_of(n) * HEADS + 16 * warp) * 64, 16 * DIM * 2);
    if (32 * thread < ROTATED) prefetch_to_l2(rope_of(n) + 32 * thread);
  }

  DEVICE void await_queries(int block) const { barrier_wait(address_of(&shared.arrived[block]), items % 2); }

  // A warp arranges two parts of 8 heads. Of 128 channels, a lane takes the same half of four chunks.
  DEVICE u32 query_head(int part) const { return 16 * warp + 8 * part + lane % 8; }
  DEVICE u32 query_octet(int block, int t) const { return 2 * chunk_of(2 * block + lane / 16, t) + lane / 8 % 2; }

  DEVICE void read_queries(int block, u32 (&pairs)[2][4][4]) const {
    UNROLL for (int i = 0; i < 8; ++i) {
      const u32 octet = query_octet(block, i % 4);
      (uint4&)pairs[i / 4][i % 4] = shared.queries[octet / 8][query_head(i / 4)][octet % 8 ^ lane % 8];
    }
  }

  // Puts them back in the order of the keys' positions.
  DEVICE void write_queries(int block, const u32 (&pairs)[2][4][4]) {
    __syncwarp();
    UNROLL for (int i = 0; i < 8; ++i) {
      const int part = i / 4, j = i % 4;
      auto word = [&](int t) {
        return permute_bytes(pairs[part][t][j / 2], pairs[part][t][j / 2 + 2], j % 2 ? 0x7632 : 0x5410);
      };
      const u32 chunk = 4 * (lane / 8 % 2) + j;
      shared.queries[2 * block + lane / 16][query_head(part)][chunk ^ lane % 8] = {word(0), word(1), word(2), word(3)};
    }
  }

  // Arranges the queries as they arrive, after `change` has seen each block's.
  template <class Change>
  DEVICE void arrange_queries(Change change) {
    constexpr int LAG = !EXTRA_SLABS;  // in blocks, where the registers allow it
    u32 pairs[4][2][4][4];
    UNROLL for (int block = 0; block < 4 + LAG; ++block) {
      if (block < 4) await_queries(block), read_queries(block, pairs[block]);
      if (const int read = block - LAG; read >= 0) change(read, pairs[read]), write_queries(read, pairs[read]);
    }
  }

  DEVICE void publish_queries(float reference) {
    if (thread < HEADS) shared.references[thread] = fmaxf(reference, -1e30f);
    fence_async_shared();
    sync_scorer();
  }

  // Lets a mixer add the block's n-th tile.
  DEVICE void hand_over(u32 n, int mixer, bool wanted) const {
    barrier_arrive_if(address_of(&shared.scored[n % 2][mixer]), wanted && thread == 0);
  }

  // Starts the keys' products with the queries, and stores the keys that are also values. `expand` gives a step's
  // fragment. `load` is told each number of slabs that have been started, and fetches what later tiles need.
  template <bool INNER, class Expand, class Load>
  DEVICE void score(float (&logits)[32], Expand expand, Load load) {
    const u32 keys = key_address + tiles % 2 * (u32)sizeof(shared.keys[0]);
    const u32 queries = describe(address_of(shared.queries));
    u32 fragments[STEPS][4];
    auto prepare = [&](int step) {
      expand(step, fragments[step]);
      if (BATCH == 1 || step < LEAD) pin(fragments[step]);
    };
    auto store = [&](int step) {
      store_matrices((keys ^ 32 * (step % 4)) + step / 4 * sizeof(shared.keys[0][0]), fragments[step]);
    };
    UNROLL for (int step = 0; step < LEAD; ++step) prepare(step);
    load(0);
    UNROLL for (int step = 0; step < STEPS; ++step) {
      if (step == HELD) {
        barrier_wait(address_of(&shared.mixed[tiles % 2]), ~tiles / 2 % 2);
        UNROLL for (int held = 0; held < HELD; ++held) store(held);
      }
      if (step % BATCH == 0) wgmma_fence();
      multiply(logits, fragments[step], queries + step / 4 * HEADS * 8 + step % 4 * 2, step);
      if (step % 4 == 3) wgmma_commit();
      if (step + 1 == HAND_OVER[0]) hand_over(tiles - 1, 0, INNER || tile > 0);
      if (step + 1 == HAND_OVER[1]) hand_over(tiles - 1, 1, INNER || tile > 0);
      if (step % BATCH != BATCH - 1) continue;
      UNROLL for (int own = step + 1 - BATCH; own <= step; ++own) {
        if (own >= HELD && own < 32) store(own);
        if (own + LEAD < STEPS) prepare(own + LEAD);
      }
      if (step % 4 == 3 && step < 32) load(step / 4 + 1);
      if (step % 4 == 3) wgmma_wait<1>();
    }
  }

  // A lane's 16 heads, in the order of the logits.
  DEVICE void read_references(float2 (&references)[8]) const {
    UNROLL for (int octet = 0; octet < 8; ++octet) references[octet] = *(float2*)&shared.references[head_of(4 * octet)];
  }

  // Returns whether any weight of the tile is too large.
  DEVICE bool store_weights(const float (&logits)[32], const float2 (&references)[8], float scale,
                            const bool (&seen)[2]) {
    const u32 target = weight_address + tiles % 2 * (u32)sizeof(shared.weights[0]);
    u32 largest = 0;
    UNROLL for (int octet = 0; octet < 8; ++octet) {
      const float2 reference = references[octet];
      u32 pairs[2];
      UNROLL for (int row = 0; row < 2; ++row) {
        const float low = power_of_two(fmaf(logits[4 * octet + 2 * row], scale, -reference.x));
        const float high = power_of_two(fmaf(logits[4 * octet + 2 * row + 1], scale, -reference.y));
        pairs[row] = seen[row] ? pack_bf16(low, high) : 0;
        largest = larger_pairs(largest, pairs[row]);
      }
      store_transposed(target + octet * 1024, pairs[0], pairs[1]);
    }
    return uniform(any_of_threads(SCORER, 128, fmaxf(low_bf16(largest), high_bf16(largest)) > 0x1p64f));
  }

  // Raises each head's reference to its largest logit.
  DEVICE void raise_references(const float (&logits)[32], float scale, const bool (&seen)[2]) {
    UNROLL for (int i = 0; i < 32; ++i) {
      if (i % 4 >= 2) continue;
      float peak = fmaxf(seen[0] ? logits[i] : -1e20f, seen[1] ? logits[i + 2] : -1e20f);
      UNROLL for (int lanes = 4; lanes < 32; lanes *= 2) peak = fmaxf(peak, __shfl_xor_sync(WARP, peak, lanes));
      if (lane < 4) shared.peaks[warp][head_of(i)] = peak * scale;
    }
    sync_scorer();
    if (const int head = thread; head < HEADS) {
      float peak = shared.references[head];
      UNROLL for (int other = 0; other < 4; ++other) peak = fmaxf(peak, shared.peaks[other][head]);
      shared.shrinks[tiles % 2][head] = power_of_two(shared.references[head] - peak);
      shared.references[head] = peak;
    }
    sync_scorer();
  }

  // Scores and weighs a tile, and moves on. `scale` takes the logits to base 2.
  template <bool INNER, class Expand, class Load>
  DEVICE void take_tile(float scale, const bool (&seen)[2], Expand expand, Load load) {
    float logits[32] = {};
    float2 references[8];
    const bool is_last = !INNER && tile == num_tiles - 1, requests = is_last && exists(items + 1);
    score<INNER>(logits, expand, load);
    read_references(references);
    wgmma_wait<0>();
    pin(logits);
    load(AFTER_PRODUCTS);
    if (requests) sync_scorer(), request_queries(items + 1);
    const bool overflows = store_weights(logits, references, scale, seen);
    if (overflows) {
      raise_references(logits, scale, seen);
      read_references(references);
      store_weights(logits, references, scale, seen);
    }
    if (thread == 0) shared.news[tiles % 2] = overflows * RAISED | is_last * LAST_TILE;
    if (!INNER) hand_over(tiles, 0, is_last), hand_over(tiles, 1, is_last);
    const Ahead next = ahead<INNER>(1);
    ++tiles, items = next.items, tile = next.tile;
  }
};
