// Sparse attention for many queries of 64 heads, with both rotations, the sink and the output's quantiser.
//
// Macros: ALL_HEADS, GROUP_HEADS, SHARED_BYTES, NORMED, ROTATED, WINDOW, ENTRIES, Q8_ENTRIES, RATIO and PAGE_ENTRIES.
#define EXTRA_SLABS 0
#include "attention/sparse_attention_arguments.cuh"
#include "attention/wide_mixer.cuh"
#include "attention/wide_scorer.cuh"

constexpr int WINDOW_TILES = WINDOW > MIN_TILES * TILE ? (WINDOW + TILE - 1) / TILE : MIN_TILES;
constexpr bool ALL_Q8 = Q8_ENTRIES || !ENTRIES;
static_assert(ENTRIES <= 32 * TILE);

struct SparseScorer : Scorer {
  const Arguments& in;
  Codes codes;
  u32 scales[2][2];          // [row]: words t and, for Q4C, 4 + t
  int slots[2], places[2];   // this lane's in this tile; and in the next, or their pages
  int request, num_visible;  // of paged entries

  template <bool INNER>
  DEVICE void find_places(Ahead at) {
    const bool in_window = !INNER && at.tile < WINDOW_TILES, is_paged = RATIO && !in_window;
    const u32 count = !INNER && !exists(at.items) ? 0 : in_window ? WINDOW : RATIO ? num_visible : ENTRIES;
    const int* list = in_window ? in.window_slots + (u64)query_of(at.items) * WINDOW
                      : RATIO   ? in.entry_slots + (u64)request * in.table_stride
                                : in.entry_slots + (u64)query_of(at.items) * ENTRIES;
    const u32 key = (in_window ? at.tile : at.tile - WINDOW_TILES) * TILE + key_in(0);
    const u32* first = (const u32*)list + key;
    UNROLL for (int row = 0; row < 2; ++row) {
      places[row] = -1;
      const u32 own = key + 8 * row;
      const u32* source = RATIO ? (const u32*)list + (is_paged ? own / PER_PAGE : own) : first + 8 * row;
      load_global((u32*)&places[row], source, own < count);
    }
    keep_order();
  }

  DEVICE void take_places(int tile, bool in_window) {
    UNROLL for (int row = 0; row < 2; ++row) {
      const u32 key = (tile - WINDOW_TILES) * TILE + key_in(row);
      slots[row] = RATIO && !in_window ? places[row] * PER_PAGE + key % PER_PAGE : places[row];
    }
  }

  // Block 0 brings the scales.
  template <bool INNER>
  DEVICE void load_rows(int block, bool in_window) {
    const Cache cache = in_window || !ENTRIES ? in.window : in.entries;
    const bool is_q8 = in_window || ALL_Q8;
    const u32 rows[2] = {row_of<INNER>(slots[0]), row_of<INNER>(slots[1])};
    UNROLL for (int row = 0; row < 2 && block == 0; ++row) {
      const u32* source = (const u32*)((const u8*)(cache.scales + lane % 4) + (u64)rows[row] * (32u >> is_q8));
      UNROLL for (int i = 0; i < (ALL_Q8 ? 1 : 2); ++i) {
        if (INNER) load_global(&scales[row][i], source + 4 * i);
        else scales[row][i] = 0, load_global(&scales[row][i], source + 4 * i, slots[row] >= 0 && !(is_q8 && i));
      }
    }
    codes.load<ALL_Q8 || INNER>(block, cache.codes, rows, is_q8);
  }

  // This lane's scale for each slab of a row, four to a word.
  template <bool IS_Q8>
  DEVICE void deal_scales(int row, u32 (&own)[2]) const {
    const u32 t = lane % 4;
    const u32 bytes = 0x4400 + 0x0101 * ((chunk_of(0, t) >> IS_Q8) % 4 + (chunk_of(1, t) >> IS_Q8) % 4 * 16);
    auto word = [&](int block) {
      return __shfl_sync(WARP, scales[row][IS_Q8 ? 0 : block / 2], IS_Q8 ? block : block % 2 * 2 + t / 2, 4);
    };
    UNROLL for (int i = 0; i < 2; ++i) own[i] = permute_bytes(word(2 * i), word(2 * i + 1), bytes);
  }

  DEVICE void prefetch_item(u32 n) const {
    prefetch_queries(n, in.q);
    if (32 * thread < WINDOW) prefetch_to_l2(in.window_slots + (u64)query_of(n) * WINDOW + 32 * thread);
    if (!RATIO && 32 * thread < ENTRIES) prefetch_to_l2(in.entry_slots + (u64)query_of(n) * ENTRIES + 32 * thread);
  }

  // The factors that norm this lane's heads.
  DEVICE void measure_queries(float (&factors)[2]) const {
    float squares[2][4] = {};
    UNROLL for (int block = 0; block < 4; ++block) {
      u32 pairs[2][4][4];
      await_queries(block);
      read_queries(block, pairs);
      UNROLL for (int i = 0; i < 8; ++i) squares[i / 4][i % 4] += sum_of_squares(pairs[i / 4][i % 4]);
    }
    UNROLL for (int part = 0; part < 2; ++part) {
      float sum = (squares[part][0] + squares[part][1]) + (squares[part][2] + squares[part][3]);
      UNROLL for (int lanes = 8; lanes < 32; lanes *= 2) sum += __shfl_xor_sync(WARP, sum, lanes);
      factors[part] = rsqrtf(sum / DIM + in.norm_eps);
    }
  }

  // Counts the item's tiles, and norms, rotates and arranges its queries.
  DEVICE void begin_item() {
    forget_addresses();
    const int query = query_of(items);
    int first_slot = -1;  // of tile `lane` of the entries
    if (RATIO) request = in.req_indices[query], num_visible = in.positions[query];
    else if (TILE * lane < ENTRIES) first_slot = in.entry_slots[(u64)query * ENTRIES + TILE * lane];
    const float sink = in.sink[item_of(items) % QUERY_ITEMS * HEADS + thread % HEADS];
    keep_order();
    if (exists(items + 1)) prefetch_item(items + 1);
    float factors[2];
    if (NORMED) measure_queries(factors);
    arrange_queries([&](int block, u32 (&pairs)[2][4][4]) {
      UNROLL for (int i = 0; i < 8; ++i) {
        if (NORMED) scale_pairs(pairs[i % 2][i / 2], factors[i % 2]);
        const int first = 4 * (int)query_octet(block, i / 2) - (DIM - ROTATED) / 2;
        if (block == 3 && first >= 0) turn(pairs[i % 2][i / 2], shared.ropes[items % 4] + first, 1);
      }
    });
    publish_queries(sink * LOG2_E);
    if (RATIO) {
      request = __shfl_sync(WARP, request, 0), num_visible = (__shfl_sync(WARP, num_visible, 0) + 1) / TOKENS_PER_ENTRY;
      num_tiles = WINDOW_TILES + (num_visible + TILE - 1) / TILE;
    } else {
      num_tiles = WINDOW_TILES + __popc(__ballot_sync(WARP, first_slot >= 0));
    }
  }

  template <bool IS_Q8, bool INNER>
  DEVICE void take_rows() {
    if (!INNER) forget_addresses();
    const bool seen[2] = {INNER || slots[0] >= 0, INNER || slots[1] >= 0};
    const int next = ahead<INNER>(1).tile;
    const bool next_in_window = !INNER && next < WINDOW_TILES;
    u32 own_scales[2][2];
    UNROLL for (int row = 0; row < 2; ++row) deal_scales<IS_Q8>(row, own_scales[row]);
    keep_order();
    take_places(next, next_in_window);
    auto expand = [&](int step, u32 (&fragment)[4]) {
      const int block = step / 8;
      auto factors = [&](int row) {
        const u32 word = own_scales[row][block / 2];
        if (IS_Q8) return q8_factors(permute_bytes(word, 0, 0x4440 + block % 2 * 2));
        const u32 both = q4_factors(permute_bytes(word, 0, 0x4140 + block % 2 * 0x0202));
        return twice(both, step / 4 % 2);
      };
      codes.expand<IS_Q8>(step, {factors(0), factors(1)}, fragment);
    };
    auto load = [&](int time) {
      UNROLL for (int block = 0; block < 4; ++block) {
        if (time == load_time(block)) load_rows<INNER>(block, next_in_window), keep_order();
      }
      if (time == (ALL_Q8 ? 0 : AFTER_PRODUCTS)) find_places<INNER>(ahead<INNER>(2));
    };
    take_tile<INNER>(LOGIT_SCALE, seen, expand, load);
  }

  DEVICE void run() {
    find_places<false>({0, 0});
    request_queries(0);
    take_places(0, true);
    find_places<false>({0, 1});
    UNROLL for (int block = 0; block < 4; ++block) load_rows<false>(block, true);
    while (exists(items)) {
      begin_item();
      do {
        while (ENTRIES && is_inner(WINDOW_TILES)) take_rows<ALL_Q8, true>();
        ALL_Q8 || tile < WINDOW_TILES ? take_rows<true, false>() : take_rows<false, false>();
      } while (tile > 0);
    }
  }
};

struct SparseMixer : Mixer {
  const Arguments& in;

  DEVICE void turn_back(Mixed& pairs, const float* rope) const {
    UNROLL for (int octet = 4; octet < 8; ++octet) {
      const int first = 8 * (int)chunk_of(4 * side + octet / 2, lane % 4) + 4 * (octet % 2) - (DIM - ROTATED) / 2;
      UNROLL for (int row = 0; row < 2; ++row) {
        u32* own = pairs[row][octet / 2] + 4 * (octet % 2);
        u32 turned[4] = {own[0], own[1], own[2], own[3]};
        turn(turned, rope + max(first, 0), -1);
        UNROLL for (int i = 0; i < 4; ++i) own[i] = first < 0 ? own[i] : turned[i];
      }
    }
  }

  DEVICE void quantize(const Mixed& pairs, u32 n) {
    auto& peaks = shared.largest[n % 2];
    UNROLL for (int row = 0; row < 2; ++row) {
      u32 largest = 0;
      UNROLL for (int own = 0; own < 4; ++own) largest = largest_of(pairs[row][own], largest);
      UNROLL for (int lanes = 1; lanes < 4; lanes *= 2) largest = max(largest, __shfl_xor_sync(WARP, largest, lanes));
      peaks[side][head_in(row)] = __uint_as_float(largest);
    }
    sync_mixers();
    UNROLL for (int row = 0; row < 2; ++row) {
      const u32 first = head_in(row) / GROUP_HEADS * GROUP_HEADS;
      float largest = 0;
      UNROLL for (int i = 0; i < GROUP_HEADS; ++i)
        largest = fmaxf(largest, fmaxf(peaks[0][first + i], peaks[1][first + i]));
      const u32 scale = q8_scale(__float_as_uint(largest));
      const u64 head = (u64)item_of(n) * HEADS + head_in(row);
      UNROLL for (int own = 0; own < 4; ++own) stage(row, chunk_of(own, lane % 4), to_e4m3(pairs[row][own], scale));
      if (head_in(row) == first && side == 0 && lane % 4 == 0) in.scales[head / GROUP_HEADS] = __uint_as_float(scale);
    }
  }

  DEVICE void run() {
    for (u32 n = 0; exists(n); ++n) {
      Mixed pairs;
      mix(pairs);
      forget_addresses();
      if (side == 1) turn_back(pairs, shared.ropes[n % 4]);
      quantize(pairs, n);
      write_staged<2>(n);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    sparse_attention_wide(const __grid_constant__ TensorMap queries, const __grid_constant__ TensorMap output,
                          const __grid_constant__ Arguments in) {
  run_block<SparseScorer, SparseMixer>(queries, output, in);
}
