// Exact top-k over the indexer's scores, a block of threads for each row.
//
// The k-th score is found by histograms of its leading 11, next 11 and last 10 bits, of which two usually settle it.
// The items that reach it are marked in a bitmap, which a scan turns into an ascending list, with ties taken from the
// left. A thread holds OCTETS runs of eight items in registers; a row that is longer than that is read again at each
// step. A long row is narrowed to its best groups first, as in `indexer_select.py`.
#include "indexer/indexer_pass.cuh"

constexpr int BINS = 2048, OWN_BINS = BINS / THREADS;
constexpr int OCTETS = 4, CHUNK = THREADS * OCTETS;  // in registers: of a thread, and of the block
constexpr int UNNARROWED = GROUP * (2 * TOP_K > CHUNK ? 2 * TOP_K : CHUNK);

struct alignas(4 * OWN_BINS) Counts {
  u32 of[OWN_BINS];
};

struct Shared {
  Counts histogram[THREADS + 1];  // zero between uses; one more bin takes all other items, which saves a branch
  u32 above[THREADS], equal[THREADS];  // a bit for each item of a chunk
  u32 warp_sums[THREADS / 32];
  u32 bin, wanted_in_bin, size_of_bin;
  int groups[TOP_K];
  int best[CHOOSE && NUM_BLOCKS > TOP_K ? NUM_BLOCKS : TOP_K];
};

// Numbers the float32 values in order. Scores are neither NaN nor -0, and rank far above 0.
DEVICE u32 rank_of(u32 bits) { return bits ^ ((int)bits >> 31 | 0x80000000); }

struct Items {
  const float* values;
  const int* octets;  // which of the values' octets are the items, or null for all
  int count;

  DEVICE bool fit() const { return count <= 8 * CHUNK; }

  // The ranks of the chunk that starts at octet `first`, and 0 past the end.
  DEVICE void load(u32 (&ranks)[OCTETS][8], int first) const {
#pragma unroll
    for (int j = 0; j < OCTETS; ++j) {
      const int octet = first + j * THREADS + threadIdx.x;
      if (8 * octet >= count) break;
      const uint4* source = (const uint4*)values + 2 * (octets ? octets[octet] : octet);
      *(uint4*)ranks[j] = source[0], *(uint4*)(ranks[j] + 4) = source[1];
    }
#pragma unroll
    for (int j = 0; j < OCTETS; ++j) {
      const int left = count - 8 * (first + j * THREADS + (int)threadIdx.x);
      if (left <= 0) break;
#pragma unroll
      for (int i = 0; i < 8; ++i) ranks[j][i] = i < left ? rank_of(ranks[j][i]) : 0;
    }
  }
};

// The best items are those that rank above `rank`, and the first `num_ties` at it.
struct Threshold {
  u32 rank, num_ties;
};

DEVICE Threshold find_threshold(Shared& shared, const Items& items, u32 (&ranks)[OCTETS][8], u32 wanted) {
  u32 top = 0xFFFFFFFF;  // bins count down from this rank
#pragma unroll 1
  for (int shift = 21;; shift = max(shift - 11, 0)) {
#pragma unroll 1
    for (int first = 0; 8 * first < items.count; first += CHUNK) {
      if (shift == 21 || !items.fit()) items.load(ranks, first);
#pragma unroll
      for (int j = 0; j < OCTETS; ++j) {
        if (8 * (first + j * THREADS + (int)threadIdx.x) >= items.count) break;
#pragma unroll
        for (int i = 0; i < 8; ++i) atomicAdd((u32*)shared.histogram + min((top - ranks[j][i]) >> shift, BINS), 1);
      }
    }
    __syncthreads();
    const Counts counts = shared.histogram[threadIdx.x];
    shared.histogram[threadIdx.x] = {};
    u32 sum = 0, total;
#pragma unroll
    for (int i = 0; i < OWN_BINS; ++i) sum += counts.of[i];
    u32 left = wanted - sum_before(sum, shared.warp_sums, total);
    if (left - 1 < sum) {
#pragma unroll
      for (int i = 0; i < OWN_BINS; left -= counts.of[i++]) {
        if (left - 1 >= counts.of[i]) continue;
        shared.bin = OWN_BINS * threadIdx.x + i, shared.wanted_in_bin = left, shared.size_of_bin = counts.of[i];
      }
    }
    __syncthreads();
    top -= shared.bin << shift, wanted = shared.wanted_in_bin;
    if (wanted == shared.size_of_bin) return {top - (1 << shift), 0};
    if (shift == 0) return {top, wanted};
  }
}

// Lists the numbers of the `wanted` best items in ascending order. There are more items than that.
DEVICE void list_best(Shared& shared, const Items& items, int wanted, int* list) {
  alignas(16) u32 ranks[OCTETS][8];
  const Threshold threshold = find_threshold(shared, items, ranks, wanted);
  int ties_left = threshold.num_ties;
#pragma unroll 1
  for (int first = 0; 8 * first < items.count; first += CHUNK) {
    if (!items.fit()) items.load(ranks, first);
#pragma unroll
    for (int j = 0; j < OCTETS; ++j) {
      const int octet = j * THREADS + threadIdx.x;
      u32 above = 0, equal = 0;
      if (8 * (first + octet) < items.count) {
#pragma unroll
        for (int i = 0; i < 8; ++i) above |= (ranks[j][i] > threshold.rank) << i;
        if (ties_left) {
#pragma unroll
          for (int i = 0; i < 8; ++i) equal |= (ranks[j][i] == threshold.rank) << i;
        }
      }
      ((u8*)shared.above)[octet] = above, ((u8*)shared.equal)[octet] = equal;
    }
    __syncthreads();
    u32 above = shared.above[threadIdx.x], equal = shared.equal[threadIdx.x], total;
    const u32 before = sum_before(__popc(above) | __popc(equal) << 16, shared.warp_sums, total);  // two counts at once
    const int ties_before = min((int)(before >> 16), ties_left);
    while (__popc(equal) > ties_left - ties_before) equal ^= 0x80000000 >> __clz(equal);
    int* place = list + (before & 0xFFFF) + ties_before;
    for (u32 taken = above | equal; taken; taken &= taken - 1) {
      *place++ = 8 * first + 32 * threadIdx.x + __ffs(taken) - 1;
    }
    const int num_ties = min((int)(total >> 16), ties_left);
    list += (total & 0xFFFF) + num_ties, ties_left -= num_ties;
  }
  __syncthreads();
}

// In the layer that chooses candidates, a row has a second block for that. Later rows are longer, and so go first.
extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS) select_best(const Pass pass, int* out) {
  __shared__ Shared shared;
  const int row = gridDim.x - 1 - blockIdx.x;
  // The kernel before this one is a scorer, which does not write these, and has waited for whatever did.
  const int num_visible = pass.num_visible(row), num_columns = count_columns(num_visible);
  const int* pages = pass.pages(pass.request(row));
  const int num_groups = (num_columns + GROUP - 1) / GROUP;
  const bool chooses = CHOOSE && blockIdx.y, narrows = !chooses && num_columns > UNNARROWED;
  const bool searches = chooses ? num_groups > NUM_BLOCKS : num_columns > TOP_K;
  const float* scores = pass.scores + (u64)row * pass.score_stride;
  const float* maxima = pass.maxima + (u64)row * (pass.score_stride / GROUP);
  int* blocks = pass.blocks_of(row);
  shared.histogram[threadIdx.x] = {};
  __syncthreads();
  pdl_wait();
  pdl_trigger();

  // One copy of the search serves all its uses, since a short launch spends much of its time fetching code.
#pragma unroll 1
  for (int rounds_left = searches + narrows; rounds_left > 0; --rounds_left) {
    Items items = {scores, nullptr, num_columns};
    if (chooses || rounds_left == 2) items = {maxima, nullptr, num_groups - chooses};
    else if (narrows) items = {scores, shared.groups, TOP_K * GROUP};
    list_best(shared, items, chooses ? NUM_BLOCKS - 1 : TOP_K, rounds_left == 2 ? shared.groups : shared.best);
  }

  if (chooses) {
    for (int place = threadIdx.x; place < NUM_BLOCKS; place += THREADS) {
      if (searches) blocks[place] = place < NUM_BLOCKS - 1 ? shared.best[place] : num_groups - 1;
      else blocks[place] = place < num_groups ? place : -1;
    }
    return;
  }
  constexpr int OWN = (TOP_K + THREADS - 1) / THREADS;
  int slots[OWN];
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const int place = i * THREADS + threadIdx.x;
    slots[i] = -1;
    if (place >= min(num_columns, TOP_K)) continue;
    u32 entry = searches ? shared.best[place] : place;
    if (narrows) entry = shared.groups[entry / GROUP] * GROUP + entry % GROUP;
    if (is_limited(num_visible)) entry = blocks[entry / GROUP] * GROUP + entry % GROUP;
    slots[i] = slot_of(pages, entry);
  }
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const int place = i * THREADS + threadIdx.x;
    if (place < TOP_K) out[(u64)(pass.first_token + row) * TOP_K + place] = slots[i];
  }
}
