// The indexer's scores, on FP8 tensor cores. ReLU commutes with positive factors, so a query's scale goes into its head
// weight and a key's multiplies the finished score.
//
// `score_rows` prepares every query and scores the rows that are on their own. Adjacent rows of a request are left to
// `score_runs`, which widens a tile of keys once for all of them. Both add the heads in one order, so a score has the
// same bits in any batch.
#include "indexer/indexer_exact.cuh"

struct Sharing {
  Query* queries;  // by row; null if `score_runs` does not follow
  int least_visible;
};

// Tells the compiler that all lanes have this value, so that the loops that it bounds keep to uniform registers.
DEVICE int same(int value) { return __reduce_max_sync(ALL_LANES, value); }

DEVICE int count_tiles(int num_columns) { return (num_columns + TILE - 1) / TILE; }

// For a warp with a row in each lane: the lanes of this one's run, or none. A run lies within an aligned BLOCK_ROWS.
DEVICE u32 find_run(int request, int num_visible, int least_visible) {
  const int lane = threadIdx.x % 32;
  const bool may_share = num_visible > UNSCORED && num_visible >= least_visible && !is_limited(num_visible);
  const u32 run = __match_any_sync(ALL_LANES, may_share ? request * 32 + lane / BLOCK_ROWS : ~lane);
  return __popc(run) >= LEAST_RUN ? run : 0;
}

namespace alone {

constexpr int PREPARING = 4;  // takes about as long as this many tiles
constexpr bool PREFETCHES = !FP8 && !WITHIN;  // a tile of Q8R keys fills the memory's queue, and candidates are in L2

struct Work {
  int start, end;  // in tiles' times, from the first row's start
  int request, num_visible;
  bool shares;
};

struct Shared {
  Query query;
  Staged staged[1 + BASIS];
  Work work[128];
  u32 warp_sums[4];
};

// Prepares a row's query and scores its tiles from `first` to `stop`. Each step of the chain from candidate block to
// page, L2 and registers runs a tile ahead of the next.
DEVICE void score_tiles(const Pass& pass, const Inputs& inputs, const Cache& cache, Shared& shared, int row,
                        const Columns& columns, int first, int stop) {
  const RawQuery raw_query(inputs, pass.first_token + row);
  RawKeys raw;
  u32 slot, entry, page, block;
  if (first < stop) {
    const u32 first_slot = columns.slot(first);
    entry = columns.entry(first + 2, columns.block(first + 2)), block = columns.block(first + 3);
    slot = columns.slot(first + 1), page = columns.pages[entry / PER_PAGE];
    raw.load(cache, first_slot);
    if (PREFETCHES && first + 1 < stop) cache.prefetch(slot);
  }
  prepare(raw_query, inputs, shared.staged, shared.query);
  float2 weights[HEADS / 8];
  load_weights(weights, shared.query);
  const u32 heads = describe(shared_address(shared.query.codes));
  u32 deepest = 0;
#pragma unroll 1
  for (int tile = first; tile < stop; ++tile) {
    const u32 later_slot = page * PER_PAGE + entry % PER_PAGE;
    if (PREFETCHES && tile + 2 < stop) cache.prefetch(later_slot);
    const Keys keys(raw, deepest);
    if (tile + 1 < stop) raw.load(cache, slot);
    slot = later_slot, entry = columns.entry(tile + 3, block), block = columns.block(tile + 4);
    page = columns.pages[entry / PER_PAGE];
    keep_order();

    float d[2][HEADS / 2], scores[4];
    keys.multiply(d[0], 0, heads), keys.multiply(d[1], 1, heads);
    wgmma_wait<1>(), pin(d[0]), sum_heads(scores, d[0], weights);
    wgmma_wait<0>(), pin(d[1]), sum_heads(scores + 2, d[1], weights);
#pragma unroll
    for (int key = 0; key < 4; ++key) scores[key] = finish(scores[key], keys.factors[key]);
    store_scores(pass, row, tile, columns.count, scores, threadIdx.x % 4 == 0);
  }
  if (!FP8 && __any_sync(ALL_LANES, shared.query.is_wide || deepest > SPAN)) {
    rescore_wide(pass, cache, shared.query, row, first, stop, 1);
  }
}

// The blocks along x take equal shares of the work of 128 rows, whatever their lengths.
extern "C" __global__ void __launch_bounds__(128, ROW_BLOCKS)
    score_rows(const __grid_constant__ Pass pass, const __grid_constant__ Cache cache, Sharing sharing, Inputs inputs) {
  __shared__ __align__(1024) Shared shared;
  if (BASIS && blockIdx.x + blockIdx.y + threadIdx.x == 0) prefetch_to_l2(inputs.basis, 2 * WIDTH * WIDTH);
  pdl_wait();
  pdl_trigger();

  const int first_row = 128 * blockIdx.y, own_row = first_row + threadIdx.x;
  Work own = {};
  if (own_row < pass.num_rows) own.request = pass.request(own_row), own.num_visible = pass.num_visible(own_row);
  own.shares = sharing.queries && find_run(own.request, own.num_visible, sharing.least_visible);
  const int num_columns = count_columns(own.num_visible);
  const u32 cost = num_columns > UNSCORED ? PREPARING + (own.shares ? 0 : count_tiles(num_columns)) : 0;
  u32 total;
  own.start = sum_before(cost, shared.warp_sums, total), own.end = own.start + cost;
  shared.work[threadIdx.x] = own;
  const int share = (total + gridDim.x - 1) / gridDim.x, start = blockIdx.x * share, end = min(start + share, total);

#pragma unroll 1
  for (int index = same(__syncthreads_count(own.end <= start)); index < 128; ++index) {
    const Work& stored = shared.work[index];
    const Work work = {same(stored.start), same(stored.end), same(stored.request), same(stored.num_visible),
                       uniform(stored.shares)};
    if (work.start >= end) break;
    const int first = max(start - work.start - PREPARING, 0), stop = min(end, work.end) - work.start - PREPARING;
    if (work.shares ? work.start < start : first >= stop) continue;
    const int row = first_row + index;
    score_tiles(pass, inputs, cache, shared, row, columns_of(pass, row, work.request, work.num_visible), first, stop);
    if (work.shares) {
      for (int i = threadIdx.x; i < sizeof(Query) / 16; i += 128) {
        ((uint4*)(sharing.queries + row))[i] = ((const uint4*)&shared.query)[i];
      }
    }
  }
}

}  // namespace alone

namespace runs {

// N is 16 heads of four rows, placed so that lane t of a quad gets those of row t and needs no other lane's.
constexpr int PANELS = HEADS / 16;

struct Shared {
  uint4 codes[BLOCK_ROWS / 4][PANELS][64][8];
  float weights[BLOCK_ROWS][HEADS + 4];  // padded against bank conflicts
};
static_assert(sizeof(Shared) == SHARED_BYTES);

DEVICE void copy_query(Shared& shared, int row, const Query& query) {
  for (int i = threadIdx.x; i < HEADS * 8; i += 128 * WARPGROUPS) {
    const int head = i / 8, c = i % 8, n = head % 16 / 2 * 8 + row % 4 * 2 + head % 2;
    copy_16(shared_address(&shared.codes[row / 4][head / 16][n][c ^ n % 8]), query.codes[head][c ^ head % 8]);
  }
  if (const int head = 4 * threadIdx.x; head < HEADS) {
    copy_16(shared_address(shared.weights[row] + head), query.weights + head);
  }
}

// The scores of this lane's row among the four from `first`.
DEVICE void score_four(float (&scores)[4], const Keys& keys, const Shared& shared, int first) {
  const u32 heads = describe(shared_address(shared.codes[first / 4]));
  constexpr int PANEL = sizeof(shared.codes[0][0]) / 16;
  float parts[4][4] = {};  // by key, and by the lane that has these heads in `sum_heads`
  float d[2][32];
#pragma unroll
  for (int panel = 0; panel < PANELS; ++panel) {
    keys.multiply(d[0], 0, heads + panel * PANEL), keys.multiply(d[1], 1, heads + panel * PANEL);
    alignas(16) float2 weights[8];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      ((float4*)weights)[i] = ((const float4*)shared.weights[first + threadIdx.x % 4])[4 * panel + i];
    }
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      m == 0 ? wgmma_wait<1>() : wgmma_wait<0>();
      pin(d[m]);
#pragma unroll
      for (int i = 0; i < 16; ++i) add_heads(parts[2 * m + i % 2][i / 2 % 4], d[m] + 2 * i, weights[i / 2]);
      pin(parts[2 * m]), pin(parts[2 * m + 1]);
    }
  }
#pragma unroll
  for (int key = 0; key < 4; ++key) {
    scores[key] = finish((parts[key][0] + parts[key][1]) + (parts[key][2] + parts[key][3]), keys.factors[key]);
  }
}

// Scores every `stride`-th tile for the rows of `run`. Lane r has row r's `num_visible`. Returns the deepest drop.
DEVICE u32 score_run(const Pass& pass, const Cache& cache, const Shared& shared, const Columns& columns, int first_row,
                     u32 run, int num_visible, int tile, int stride) {
  u32 slot = columns.slot(tile), page = columns.pages[columns.column(tile + stride) / PER_PAGE], deepest = 0;
#pragma unroll 1
  for (; tile < count_tiles(columns.count); tile += stride) {
    RawKeys raw;
    raw.load(cache, slot);
    slot = page * PER_PAGE + columns.column(tile + stride) % PER_PAGE;
    cache.prefetch(slot);
    const Keys keys(raw, deepest);
    page = columns.pages[columns.column(tile + 2 * stride) / PER_PAGE];
#pragma unroll 1
    for (int first = (__ffs(run) - 1) & ~3; first < 32 - __clz(run); first += 4) {
      const int row = first + threadIdx.x % 4;
      float scores[4];
      score_four(scores, keys, shared, first);
      store_scores(pass, first_row + row, tile, __shfl_sync(ALL_LANES, num_visible, row), scores, run >> row & 1);
    }
  }
  return deepest;
}

// The warpgroups along x take the tiles of BLOCK_ROWS rows in turn. Later rows are longer, and so go first.
extern "C" __global__ void __launch_bounds__(128 * WARPGROUPS, 1)
    score_runs(const __grid_constant__ Pass pass, const __grid_constant__ Cache cache, Sharing sharing) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *(Shared*)memory;
  const int lane = threadIdx.x % 32, first_row = (gridDim.y - 1 - blockIdx.y) * BLOCK_ROWS;
  const int first_tile = blockIdx.x * WARPGROUPS + same(threadIdx.x / 128);
  const int stride = gridDim.x * WARPGROUPS;
  // `score_rows` does not write these, and has waited for whatever did.
  const bool has_row = lane < BLOCK_ROWS && first_row + lane < pass.num_rows;
  const int request = has_row ? pass.request(first_row + lane) : 0;
  const int num_visible = has_row ? pass.num_visible(first_row + lane) : 0;
  const u32 own_run = find_run(request, num_visible, sharing.least_visible);
  u32 rows_left = __ballot_sync(ALL_LANES, own_run);
  pdl_wait();
  pdl_trigger();
  if (blockIdx.x * WARPGROUPS * TILE >= __reduce_max_sync(ALL_LANES, own_run ? num_visible : 0)) return;

  const Query* queries = sharing.queries + first_row;
  for (u32 rows = rows_left; rows; rows &= rows - 1) copy_query(shared, __ffs(rows) - 1, queries[__ffs(rows) - 1]);
  const u32 wide_rows = FP8 ? 0 : __ballot_sync(ALL_LANES, own_run && queries[lane].is_wide);
  asm volatile("cp.async.wait_all;" ::: "memory");
  fence_async_shared();
  __syncthreads();

#pragma unroll 1
  while (rows_left) {
    const int oldest = __ffs(rows_left) - 1;
    const u32 run = __ballot_sync(ALL_LANES, own_run >> oldest & 1);
    rows_left &= ~run;
    const int longest = __reduce_max_sync(ALL_LANES, own_run == run ? num_visible : 0);
    const Columns columns = {pass.pages(__shfl_sync(ALL_LANES, request, oldest)), nullptr, longest};
    const u32 deepest = score_run(pass, cache, shared, columns, first_row, run, num_visible, first_tile, stride);
    if constexpr (!FP8) {
#pragma unroll 1
      for (u32 rows = __any_sync(ALL_LANES, deepest > SPAN) ? run : run & wide_rows; rows; rows &= rows - 1) {
        const int row = __ffs(rows) - 1;
        rescore_wide(pass, cache, queries[row], first_row + row, first_tile, count_tiles(longest), stride);
      }
    }
  }
}

}  // namespace runs
