// Sparse attention for so few queries that only latency counts. The keys wait in registers for the queries.
//
// A cluster of 8 blocks takes 8 heads of one query. Of each list, block b has the b-th eighth, in tiles of 16 keys, and
// its warp w has their channels 64w to 64w + 63. The work is dealt out anew three times:
//   1. the warps' shares of head h's logits go to warp h, which makes the weights, relative to the block's own peak;
//   2. warp w's output goes to block w, where warp h merges head h;
//   3. each warp's largest magnitude goes to every block, for the quantiser's scale.
//
// Lane 4g + t has keys 2g and 2g + 1 of each tile, head g's query, and of both the warp's channels 16t to 16t + 15.
//
// If `settled`, the entries are gathered and expanded while the kernel before still runs. The next launch follows the
// wait, in all of the op's kernels, so whatever was written before the op's last call is complete by then.
//
// Macros: ALL_HEADS, GROUP_HEADS, NORMED, ROTATED, WINDOW, ENTRIES, Q8_ENTRIES, JOINED, and a RATIO of 0.
#include "attention/sparse_attention_arguments.cuh"

constexpr int WINDOW_TILES = (WINDOW + 127) / 128, TILES = WINDOW_TILES + (ENTRIES + 127) / 128;
constexpr u32 ONES = 0x3F803F80;
static_assert(TILES <= 5 && 8 % GROUP_HEADS == 0 && ROTATED <= 128 && ROTATED % 8 == 0);

struct Shared {
  float4 logits[8][8][21];  // [warp][head][key / 4], padded against bank conflicts
  uint2 weights[TILES][8][4];
  uint4 parts[8][8][9];  // [block][head][lane / 4]: BF16, not normalised; padded likewise
  float2 totals[8][8];   // [block][head]: the peak, and the sum of the weights
  float peaks[8];
  alignas(16) float squares[8][8];  // [head][warp]
  u32 largest[8][8];  // [head][block]
  alignas(16) float rope[ROTATED];
  u64 parts_barrier, largest_barrier;
};

// A lane's 16 channels of its two keys of a tile.
struct PackedTile {
  u32 codes[2][4] = {}, scales[2] = {};

  // `chunk` counts 16 channels. A slot of -1 gives zeros.
  template <bool IS_Q8>
  DEVICE void load(Cache cache, const int (&slots)[2], u32 chunk) {
    UNROLL for (int row = 0; row < 2; ++row) {
      // A joined row's scales make it 33 or 36 chunks long.
      const u64 slot = (u32)slots[row], at = slot * (!JOINED ? 32 : IS_Q8 ? 33 : 36) + chunk;
      const u64 scale_at = JOINED ? slot * (IS_Q8 ? 528 : 288) + (chunk >> IS_Q8) : at >> IS_Q8;
      if (IS_Q8) load_global(codes[row], (const uint4*)cache.codes + at, slots[row] >= 0);
      else load_global(codes[row], (const uint2*)cache.codes + at, slots[row] >= 0);
      load_global(&scales[row], (const u8*)cache.scales + scale_at, slots[row] >= 0);
    }
  }

  template <bool IS_Q8>
  DEVICE void expand(uint4 (&fragments)[4]) const {
    auto pair = [&](int row, int i) {
      const u32 factors = IS_Q8 ? q8_factors(scales[row]) : q4_factors(scales[row] * 0x10001);
      return multiply_pairs(unscaled_pair<IS_Q8>(codes[row], i / 4, i % 4), factors);
    };
    UNROLL for (int k = 0; k < 4; ++k)
      fragments[k] = {pair(0, 2 * k), pair(1, 2 * k), pair(0, 2 * k + 1), pair(1, 2 * k + 1)};
  }
};

DEVICE uint4 transposed(uint4 a) { return {transposed(a.x), transposed(a.z), transposed(a.y), transposed(a.w)}; }

// Keeps the compiler from putting off a fragment's arithmetic until its use.
DEVICE void pin(uint4& a) { asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)); }

DEVICE float largest_in_warp(float x) {
  return __int_as_float(ordered(__reduce_max_sync(WARP, ordered(__float_as_int(x)))));
}

struct Block {
  const Arguments& in;
  Shared& shared;
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, rank = blockIdx.x % 8;
  const u32 query = blockIdx.x / ALL_HEADS, first_row = blockIdx.x / 8 * 8;  // of `q`, by head
  const u32 chunk = 4 * warp + lane % 4;
  int slots[TILES][2];
  bool seen[4];  // keys `4 * lane` and on
  float sink;    // of head `warp`
  uint4 keys[TILES][4];

  // `key` counts through the block's tiles.
  DEVICE int find_slot(int key) const {
    const bool in_window = key < 16 * WINDOW_TILES;
    const int count = in_window ? WINDOW : ENTRIES, first = in_window ? 0 : WINDOW_TILES;
    const int at = key + 16 * (rank * (in_window ? WINDOW_TILES : TILES - WINDOW_TILES) - first);
    const int* list = (in_window ? in.window_slots : in.entry_slots) + query * count;
    return key < 16 * TILES && at < count ? list[at] : -1;
  }

  // Does all that needs neither the queries nor the window's rows.
  DEVICE void prepare() {
    UNROLL for (int i = 0; i < 2 * TILES; ++i) slots[i / 2][i % 2] = find_slot(i / 2 * 16 + lane / 4 * 2 + i % 2);
    UNROLL for (int i = 0; i < 4; ++i) seen[i] = find_slot(4 * lane + i) >= 0;
    sink = fmaxf(in.sink[first_row % ALL_HEADS + warp] * LOG2_E, -1e30f);
    const float angle = in.rope[query * ROTATED + threadIdx.x % ROTATED];
    keep_order();
    UNROLL for (int i = 0; i < 2 * WINDOW_TILES; ++i) {
      const u64 slot = max(slots[i / 2][i % 2], 0);
      prefetch_to_l2(in.window.codes + slot * (JOINED ? 528 : DIM) + 16 * chunk);
      if (warp == 0) prefetch_to_l2(in.window.scales + slot * (JOINED ? 528 / 4 : 4));
    }
    PackedTile packed[TILES];
    UNROLL for (int tile = WINDOW_TILES; tile < TILES; ++tile)
      packed[tile].load<Q8_ENTRIES>(in.entries, slots[tile], chunk);
    keep_order();
    if (threadIdx.x < ROTATED) shared.rope[threadIdx.x] = angle;
    UNROLL for (int tile = WINDOW_TILES; tile < TILES; ++tile) {
      packed[tile].expand<Q8_ENTRIES>(keys[tile]);
      UNROLL for (uint4& fragment : keys[tile]) pin(fragment);
    }
  }

  DEVICE void norm(u32 (&q)[2][4]) {
    float own = sum_of_squares(q[0]) + sum_of_squares(q[1]), squares = 0;
    UNROLL for (int lanes = 1; lanes < 4; lanes *= 2) own += __shfl_xor_sync(WARP, own, lanes);
    shared.squares[lane / 4][warp] = own;
    __syncthreads();
    UNROLL for (int other = 0; other < 8; ++other) squares += shared.squares[lane / 4][other];
    UNROLL for (int v = 0; v < 2; ++v) scale_pairs(q[v], rsqrtf(squares / DIM + in.norm_eps));
  }

  // Leaves this warp's share of the logits.
  DEVICE void score() {
    u32 q[2][4] = {};
    UNROLL for (int v = 0; v < 2; ++v) load_global(q[v], in.q + (first_row + lane / 4) * 64 + 2 * chunk + v, true);
    PackedTile packed[WINDOW_TILES];
    UNROLL for (int tile = 0; tile < WINDOW_TILES; ++tile) packed[tile].load<true>(in.window, slots[tile], chunk);
    if (NORMED) norm(q);
    UNROLL for (int v = 0; v < 2; ++v) {
      const int first = 8 * chunk + 4 * v - (DIM - ROTATED) / 2;
      if (first >= 0) turn(q[v], shared.rope + first, 1);
    }
    UNROLL for (int tile = TILES - 1; tile >= 0; --tile) {
      if (tile < WINDOW_TILES) packed[tile].expand<true>(keys[tile]);
      float logits[4] = {};
      UNROLL for (int k = 0; k < 4; ++k) {
        const u32 low = q[k / 2][k % 2], high = q[k / 2][k % 2 + 2];
        multiply_in_warp(logits, keys[tile][k], {permute_bytes(low, high, 0x5410), permute_bytes(low, high, 0x7632)});
      }
      UNROLL for (int e = 0; e < 2; ++e)
        ((float2*)shared.logits[warp][lane % 4 * 2 + e])[8 * tile + lane / 4] = {logits[e], logits[e + 2]};
    }
  }

  // The weights of head `warp`, as fragments.
  DEVICE void weigh() {
    float logits[4] = {}, peak = sink;
    UNROLL for (int other = 0; other < 8; ++other) {
      const float4 part = shared.logits[other][warp][min(lane, 4 * TILES - 1)];
      logits[0] += part.x, logits[1] += part.y, logits[2] += part.z, logits[3] += part.w;
    }
    UNROLL for (int i = 0; i < 4; ++i) peak = fmaxf(peak, logits[i] = seen[i] ? logits[i] * LOGIT_SCALE : -3e38f);
    peak = largest_in_warp(peak);
    auto pair = [&](int i) { return pack_bf16(power_of_two(logits[i] - peak), power_of_two(logits[i + 2] - peak)); };
    if (lane < 4 * TILES) shared.weights[lane / 4][warp][lane % 4] = {pair(0), pair(1)};
    if (lane == 0) shared.peaks[warp] = peak;
  }

  // Sends the weighted sum of this warp's channels to the block that merges them.
  DEVICE void send_part() {
    float out[4][4] = {}, sums[4] = {};
    UNROLL for (int tile = 0; tile < TILES; ++tile) {
      const uint2 weights = shared.weights[tile][lane / 4][lane % 4];
      UNROLL for (int k = 0; k < 4; ++k) multiply_in_warp(out[k], transposed(keys[tile][k]), weights);
      multiply_in_warp(sums, {ONES, ONES, ONES, ONES}, weights);
    }
    const u32 barrier = shared_address(&shared.parts_barrier), head = lane % 4 * 2;
    UNROLL for (int e = 0; e < 2; ++e) {
      auto pair = [&](int k) { return pack_bf16(out[k][e], out[k][e + 2]); };
      send(warp, &shared.parts[rank][head + e][lane / 4], {pair(0), pair(1), pair(2), pair(3)}, barrier);
    }
    const float4 totals = {shared.peaks[head], sums[0], shared.peaks[head + 1], sums[1]};
    if (lane < 4) send(warp, (const uint4*)&shared.totals[rank][head], (const uint4&)totals, barrier);
  }

  // This lane's pair of channels of head `warp`.
  DEVICE u32 merge() const {
    float peak = sink;
    UNROLL for (int other = 0; other < 8; ++other) peak = fmaxf(peak, shared.totals[other][warp].x);
    float total = power_of_two(sink - peak), low = 0, high = 0;
    UNROLL for (int other = 0; other < 8; ++other) {
      const float weight = power_of_two(shared.totals[other][warp].x - peak);
      const u32 part = ((const u32*)shared.parts[other][warp])[lane];
      total += weight * shared.totals[other][warp].y, low += weight * low_bf16(part), high += weight * high_bf16(part);
    }
    const float factor = __fdividef(KEY_UNIT, total);
    return pack_bf16(low * factor, high * factor);
  }

  DEVICE void finish() {
    const int place = 32 * rank + lane / 8 * 8 + lane / 2 % 2 * 4 + lane / 4 % 2 * 2 + lane % 2;  // of the pair
    const int turned = place - (DIM - ROTATED) / 2;
    const float cos = turned < 0 ? 1 : shared.rope[turned], sin = turned < 0 ? 0 : shared.rope[ROTATED / 2 + turned];
    barrier_wait(shared_address(&shared.parts_barrier), 0);
    const u32 pair = turn(merge(), cos, -sin), barrier = shared_address(&shared.largest_barrier);
    u32 largest = __reduce_max_sync(WARP, larger_pairs(pair, pair << 16) & 0x7FFF0000);
    if (lane < 8) send(lane, &shared.largest[warp][rank], largest, barrier);
    barrier_wait(barrier, 0);
    const u32* group = shared.largest[warp / GROUP_HEADS * GROUP_HEADS];
    largest = max(group[lane % (8 * GROUP_HEADS)], group[(lane + 32) % (8 * GROUP_HEADS)]);
    const u32 scale = q8_scale(__reduce_max_sync(WARP, largest)), row = first_row + warp;
    const float inverse = __uint_as_float(0x7F000000 - scale);
    unsigned short* pairs = (unsigned short*)in.values;
    pairs[row * (DIM / 2) + place] = pack_e4m3(low_bf16(pair) * inverse, high_bf16(pair) * inverse, 0, 0);
    if (rank == 0 && lane == 0 && warp % GROUP_HEADS == 0) in.scales[row / GROUP_HEADS] = __uint_as_float(scale);
  }
};

// Two blocks' registers fit an SM, or one's beside the matrix products before and after.
extern "C" __global__ void __launch_bounds__(256, 2)
    sparse_attention_few(const __grid_constant__ Arguments in, int settled) {
  __shared__ Shared shared;
  if (threadIdx.x == 0) {
    const u32 parts = shared_address(&shared.parts_barrier), largest = shared_address(&shared.largest_barrier);
    barrier_init(parts, 1), barrier_arrive_expecting(parts, 64 * (8 * sizeof(uint4) + sizeof(float2)));
    barrier_init(largest, 1), barrier_arrive_expecting(largest, sizeof(shared.largest));
    fence_barrier_init();
  }
  arrive_in_cluster();
  Block block{in, shared};
  if (!settled) pdl_wait();
  block.prepare();
  await_cluster();
  __syncthreads();
  pdl_wait();
  pdl_trigger();
  block.score();
  __syncthreads();
  block.weigh();
  __syncthreads();
  block.send_part();
  block.finish();
}
