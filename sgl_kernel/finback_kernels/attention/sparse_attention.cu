// Sparse attention on Hopper for 512 channels, with both rotations, the sink and the output's quantiser.
//
// An item is HEADS heads of one query. Heads are the N side of the logits, so 8 of them need no padding. In a round,
// each warpgroup expands 64 keys in registers, multiplies them with the queries, and leaves them in shared memory; then
// each multiplies its share of the channels of all those keys with the softmax weights, while the next rows are loaded.
//
// Weights are taken relative to a reference logit, at first the sink. They have BF16's range, so the reference need not
// follow the maximum: it is raised only when a weight passes 2^64, and a usual round has no reduction over keys.
//
// With SPLITS of 1, a block takes one item after another. Otherwise the blocks of a cluster share one item's rounds,
// and then merge its heads through each other's shared memory.
//
// Macros: HEADS (8, 16 or 32), ALL_HEADS, GROUP_HEADS, WARPGROUPS, SPLITS, RESIDENT_BLOCKS, SHARED_BYTES, NORMED,
// ROTATED, WINDOW, ENTRIES, Q8_ENTRIES, RATIO and PAGE_ENTRIES.
#include "attention/sparse_attention_narrow.cuh"

// One round's place, and this thread's slots in it.
struct Round {
  int item, index, slots[2];
  int first_slot;  // of this block's round of the item that comes `lane + 1` after this one
};

// A thread's share of an item's queries, on their way into the order of the keys' positions.
struct Query {
  u32 pairs[QUERY_PARTS][4][4];
};

struct Block : Output {
  Round round;
  PackedRows rows;
  u32 parity = 0;  // of the items taken
  float sum;       // this lane's share of the weights of head `thread / HEAD_LANES`

  DEVICE int find_paged_slot(int query, int entry) const {
    const int* pages = in.entry_slots + (u64)in.req_indices[query] * in.table_stride;
    const int num_visible = (in.positions[query] + 1) / TOKENS_PER_ENTRY;
    return entry < num_visible ? pages[entry / PER_PAGE] * PER_PAGE + entry % PER_PAGE : -1;
  }

  DEVICE int find_slot(int item, int index, int key) const {
    const bool in_window = index < WINDOW_ROUNDS;
    const int count = in_window ? WINDOW : ENTRIES, at = (in_window ? index : index - WINDOW_ROUNDS) * ROUND_KEYS + key;
    if (RATIO && !in_window) return item < in.num_items ? find_paged_slot(item / QUERY_ITEMS, at) : -1;
    const int* list = (in_window ? in.window_slots : in.entry_slots) + (u64)(item / QUERY_ITEMS) * count;
    return item < in.num_items && at < count ? list[at] : -1;
  }

  DEVICE Round find_round(int item, int index) const {
    const int key = 16 * warp + lane / 4, later = index + SPLITS * (lane + 1);
    return {item, index, {find_slot(item, index, key), find_slot(item, index, key + 8)}, find_slot(item, later, 0)};
  }

  // Skips empty rounds, but never a block's first of an item, whose rows can thus be fetched one latency sooner.
  DEVICE Round find_next_round() const {
    const u32 later = __ballot_sync(WARP, round.first_slot >= 0);
    const int index = later ? round.index + SPLITS * __ffs(later) : split;
    return find_round(later ? round.item : round.item + gridDim.x / SPLITS, index);
  }

  DEVICE void load_rows() {
    const bool in_window = round.index < WINDOW_ROUNDS;
    UNROLL for (int block = 0; block < 4; ++block)
      rows.load(block, in_window ? in.window : in.entries, round.slots, in_window || Q8_ENTRIES);
    keep_order();
  }

  // Of a part, a lane takes one head's v-th 8 channels of every 32. The order avoids bank conflicts.
  DEVICE int query_head(int part) const { return (warp + WARPS * part) % OCTETS * 8 + lane % 8; }
  DEVICE int query_block(int part) const { return (warp + WARPS * part) / OCTETS % 4; }

  DEVICE u32 query_barrier() const { return shared_address(&shared.arrived[HEADS - 1][64]); }

  // Has TMA fetch an item's queries and angles, once no product reads the last ones.
  DEVICE void request_query(int item) {
    const u32 barrier = query_barrier();
    if (thread == 0) {
      barrier_arrive_expecting(barrier, HEADS * DIM * 2 + ROTATED * 4);
      const float* rope = in.rope + (u64)(item / QUERY_ITEMS) * ROTATED;
      copy_bulk(shared_address(shared.ropes[parity]), rope, ROTATED * 4, barrier);
    }
    if (lane != 0) return;
    UNROLL for (int i = 0; i < HEADS / WARPS; ++i) {
      const u32 head = HEADS / WARPS * warp + i;
      copy_bulk(shared_address(shared.arrived[head]), in.q + ((u64)item * HEADS + head) * 64, DIM * 2, barrier);
    }
  }

  DEVICE void measure_query(const Query& query) {
    UNROLL for (int part = 0; part < QUERY_PARTS; ++part) {
      float squares = 0;
      UNROLL for (int t = 0; t < 4; ++t) squares += sum_of_squares(query.pairs[part][t]);
      UNROLL for (int lanes = 8; lanes < 32; lanes *= 2) squares += __shfl_xor_sync(WARP, squares, lanes);
      shared.squares[query_block(part)][query_head(part)] = squares;
    }
  }

  DEVICE void norm_query(u32 (&pairs)[4][4], int head) const {
    float squares = 0;
    UNROLL for (int block = 0; block < 4; ++block) squares += shared.squares[block][head];
    UNROLL for (int t = 0; t < 4; ++t) scale_pairs(pairs[t], rsqrtf(squares / DIM + in.norm_eps));
  }

  DEVICE Query read_query() {
    barrier_wait(query_barrier(), parity);
    Query query;
    UNROLL for (int i = 0; i < 4 * QUERY_PARTS; ++i) {
      const int part = i / 4, t = i % 4;
      const uint4 words = shared.arrived[query_head(part)][16 * query_block(part) + 4 * t + lane / 8];
      u32* pairs = query.pairs[part][t];
      pairs[0] = words.x, pairs[1] = words.y, pairs[2] = words.z, pairs[3] = words.w;
    }
    if (NORMED) measure_query(query);
    return query;
  }

  DEVICE float load_sink(int item) const { return in.sink[item % QUERY_ITEMS * HEADS + thread % HEADS]; }

  // Overwrites what `read_query` read, so a barrier comes between them.
  DEVICE void store_query(Query& query, float sink) {
    if (thread < HEADS) shared.references[thread] = fmaxf(sink * LOG2_E, -1e30f);
    sum = split == 0 && thread % HEAD_LANES == 0;  // the sink's own weight
    UNROLL for (int part = 0; part < QUERY_PARTS; ++part) {
      const int head = query_head(part), block = query_block(part), v = lane / 8;
      auto& pairs = query.pairs[part];
      if (NORMED) norm_query(pairs, head);
      UNROLL for (int t = (128 - ROTATED) / 32; t < 4; ++t) {
        const int first = (32 * t + 8 * v - (128 - ROTATED)) / 2;
        if (block == 3 && first >= 0) turn(pairs[t], shared.ropes[parity] + first, 1);
      }
      UNROLL for (int j = 0; j < 4; ++j) {
        auto word = [&](int t) { return permute_bytes(pairs[t][j / 2], pairs[t][j / 2 + 2], j % 2 ? 0x7632 : 0x5410); };
        shared.queries[2 * block + v / 2][head][(4 * (v % 2) + j) ^ head % 8] = {word(0), word(1), word(2), word(3)};
      }
    }
    parity ^= 1;
  }

  // Multiplies this warpgroup's keys with the queries, and stores them for the second product.
  template <bool IS_Q8>
  DEVICE void score(float (&logits)[HEADS / 2]) {
    const u32 keys = shared_address(&shared.keys[warpgroup][0][16 * (warp % 4) + lane % 16][lane / 16 ^ lane % 8]);
    const u32 queries = describe_member(shared.queries);
    u32 factors[2];
    UNROLL for (int slab = 0; slab < 8; ++slab) {
      if (slab % 2 == 0) factors[0] = rows.factors<IS_Q8>(0, slab / 2), factors[1] = rows.factors<IS_Q8>(1, slab / 2);
      u32 fragments[4][4];
      rows.expand<IS_Q8>(slab, factors, fragments);
      UNROLL for (int k = 0; k < 4; ++k) store_matrices((keys ^ 32 * k) + slab * 8192, fragments[k]);
      wgmma_fence();
      UNROLL for (int k = 0; k < 4; ++k) multiply(logits, fragments[k], queries + slab * HEADS * 8 + 2 * k, slab + k);
      wgmma_commit();
      wgmma_wait<1>();
    }
    wgmma_wait<0>();
    pin(logits);
  }

  // Returns whether any weight of the block is too large.
  DEVICE bool store_weights(const float (&logits)[HEADS / 2]) {
    const u32 target = shared_address(&shared.weights[warpgroup][lane % 8][(2 * (warp % 4) + lane / 8 % 2) ^ lane % 8]);
    u32 largest = 0;
    UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
      const float2 reference = *(float2*)&shared.references[head_of(4 * octet)];
      u32 pairs[2];
      UNROLL for (int row = 0; row < 2; ++row) {
        const float low = power_of_two(fmaf(logits[4 * octet + 2 * row], LOGIT_SCALE, -reference.x));
        const float high = power_of_two(fmaf(logits[4 * octet + 2 * row + 1], LOGIT_SCALE, -reference.y));
        pairs[row] = pack_bf16(low, high) & (round.slots[row] >= 0 ? ~0u : 0);
        largest = larger_pairs(largest, pairs[row]);
      }
      store_transposed(target + octet * 1024, pairs[0], pairs[1]);
    }
    fence_async_shared();
    return uniform(__syncthreads_or(fmaxf(low_bf16(largest), high_bf16(largest)) > 0x1p64f));
  }

  // Raises each head's reference to its largest logit, and leaves the factors by which earlier weights shrink.
  DEVICE void raise_references(const float (&logits)[HEADS / 2]) {
    UNROLL for (int i = 0; i < HEADS / 2; ++i) {
      if (i % 4 >= 2) continue;
      float peak = fmaxf(round.slots[0] >= 0 ? logits[i] : -1e20f, round.slots[1] >= 0 ? logits[i + 2] : -1e20f);
      UNROLL for (int lanes = 4; lanes < 32; lanes *= 2) peak = fmaxf(peak, __shfl_xor_sync(WARP, peak, lanes));
      if (lane < 4) shared.peaks[warp][head_of(i)] = peak * LOGIT_SCALE;
    }
    __syncthreads();
    if (const int head = thread; head < HEADS) {
      float peak = shared.references[head];
      UNROLL for (int other = 0; other < WARPS; ++other) peak = fmaxf(peak, shared.peaks[other][head]);
      shared.factors[head] = power_of_two(shared.references[head] - peak);
      shared.references[head] = peak;
    }
    __syncthreads();
  }

  // Sums the rounded weights as the product sees them. Their order within a head is of no account.
  DEVICE void add_weights() {
    constexpr int LANES = HEAD_LANES / WARPGROUPS;
    const uint2* source = (uint2*)shared.weights[thread / LANES % WARPGROUPS][thread / HEAD_LANES];
    UNROLL for (int i = 0; i < OCTETS; ++i) {
      const uint2 pairs = source[thread % LANES * OCTETS + (i ^ thread / LANES % OCTETS)];
      sum += (low_bf16(pairs.x) + high_bf16(pairs.x)) + (low_bf16(pairs.y) + high_bf16(pairs.y));
    }
  }

  DEVICE void store_totals() {
    UNROLL for (int lanes = 1; lanes < HEAD_LANES; lanes *= 2) sum += __shfl_xor_sync(WARP, sum, lanes);
    // The floor spares a split without weight a division by zero. All splits together weigh at least 1.
    const float total = fmaxf(sum, 0x1p-60f);
    if (const int head = thread / HEAD_LANES; thread % HEAD_LANES == 0) {
      shared.factors[head] = __fdividef(KEY_UNIT, total);
      if (SPLITS > 1) shared.log_sums[head] = shared.references[head] + __log2f(total);
    }
  }

  // Attends to `rows` and replaces them by the next round's. Returns whether that round is of the same item.
  DEVICE bool attend() {
    forget_addresses();
    const Round next = find_next_round();
    const bool continues = uniform(next.item == round.item);
    keep_order();
    float logits[HEADS / 2] = {};
    round.index < WINDOW_ROUNDS || Q8_ENTRIES ? score<true>(logits) : score<false>(logits);
    if (store_weights(logits)) {
      raise_references(logits);
      sum *= shared.factors[thread / HEAD_LANES];
      shrink_output();
      store_weights(logits);
    }
    round = next;
    if (SPLITS == 1 && !continues && uniform(next.item < in.num_items)) request_query(next.item);
    const u32 keys = describe_member(shared.keys) + 512 * warpgroup;
    const u32 weights = describe_member(shared.weights);
    rows = {};
    load_rows();
    pin_output();
    wgmma_fence();
    UNROLL for (int step = 0; step < 4 * WARPGROUPS; ++step) {
      const int tile = step / 4, k = step % 4;
      add_product(keys + 4096 * tile + 128 * k, weights + tile * HEADS * 8 + 2 * k);
    }
    wgmma_commit();
    add_weights();
    if (!continues) store_totals();
    wgmma_wait<0>();
    pin_output();
    __syncthreads();
    return continues;
  }

  DEVICE void prepare() {
    if (shared_address(&shared) % 0x40000 != SHARED_START) __trap();
    if (thread == 0) barrier_init(query_barrier(), 1), fence_barrier_init();
    __syncthreads();
  }

  DEVICE void run() {
    round = find_round(blockIdx.x / SPLITS, split);
    const float first_sink = load_sink(round.item);
    request_query(round.item);
    rows = {};
    load_rows();
    Query first = read_query();
    __syncthreads();
    store_query(first, first_sink);
    publish();
    while (true) {
      const int item = round.item, next = item + gridDim.x;
      if (SPLITS == 1 && thread == 0 && next < in.num_items)
        prefetch_to_l2(in.q + (u64)next * HEADS * 64, HEADS * DIM * 2);
      clear_output();
      while (attend()) {}
      forget_addresses();
      const bool is_last = SPLITS > 1 || uniform(round.item >= in.num_items);
      const float sink = is_last ? 0 : load_sink(round.item);
      normalize(shared.ropes[parity ^ 1]);
      Query query = {};
      if (!is_last) query = read_query();
      sync_splits();
      if (!is_last) store_query(query, sink);
      quantize(item);  // publishes the queries too
      if (is_last) return;
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    sparse_attention(const __grid_constant__ Arguments in) {
  extern __shared__ __align__(1024) u8 memory[];
  Block block{{{in, *(Shared*)memory}}};
  block.prepare();
  pdl_wait();
  pdl_trigger();
  block.run();
}
