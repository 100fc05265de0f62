// MegaMoE inside `tiled_gemm.cu`: the gate-and-up launch dispatches tokens, the down launch returns results (combine).
//
// Token t of rank r has row `r * max_tokens + t` in every rank's receive buffer, and its choice j the pair
// `row * k + j`. One dispatch warp in each block first enlists this rank's pairs with their experts' owners, then sends
// the rows, each once to a rank, in the order in which the owners need them. Blocks start on tiles once every rank has
// enlisted, and a tile waits for its own rows only. Dispatch warps draw tickets, so it does not matter which blocks are
// resident.
//
// The down launch stores each row into its source's results. Its last block then tells every rank, and waits for
// theirs. So when a launch ends, its results are whole and every receive buffer is free for the next call.
#pragma once
#include "exchange/peers.cuh"

struct Counters {
  u32 calls, tickets, enlisted, finished;
};

struct Exchange {
  Peers peers;
  Counters* counters;
  u32 *enlisted, *finished;  // flags, [ranks]
  u32* arrived;              // flags, by received row
  // What this rank sends: its rows, and their routing over all experts.
  const u8* x;
  const float* x_scales;
  const int* experts;
  const float* weights;
  const int *counts, *pairs;
  int num_tokens, max_tokens;

  DEVICE u32 call() const { return counters->calls + 1; }
  DEVICE int count(int expert) const { return num_tokens ? counts[expert] : 0; }
};

// An owner's receive buffers, at this rank's addresses.
struct RecvBuffers {
  u8* x;
  float* x_scales;
  int *counts, *pairs;
  float* factors;
  int num_experts, num_inputs, num_chosen;
};

DEVICE void enlist(const Exchange& e, const RecvBuffers& recv, int owner, int local, int lane) {
  const int expert = owner * recv.num_experts + local, count = e.count(expert);
  if (count == 0) return;
  int place = lane == 0 ? atomicAdd_system(e.peers.at(owner, recv.counts + local), count) : 0;
  place = __shfl_sync(~0u, place, 0);
  int* list = e.peers.at(owner, recv.pairs + local * e.peers.num_ranks * e.max_tokens + place);
  float* factors = e.peers.at(owner, recv.factors);
  const int first_pair = e.peers.rank * e.max_tokens * recv.num_chosen;
  for (int i = lane; i < count; i += 32) {
    const int pair = e.pairs[(u64)expert * e.num_tokens + i];
    list[i] = first_pair + pair;
    factors[first_pair + pair] = e.weights[pair];
  }
}

// Sends every `step`th of an expert's tokens, unless the token also chose an earlier expert of the same owner.
DEVICE void send_rows(const Exchange& e, const RecvBuffers& recv, int owner, int local, int first, int step, u32 call,
                      int lane) {
  const int expert = owner * recv.num_experts + local, count = e.count(expert), chunks = recv.num_inputs / 16;
  for (int i = first; i < count; i += step) {
    const int token = e.pairs[(u64)expert * e.num_tokens + i] / recv.num_chosen;
    const int other = lane < recv.num_chosen ? e.experts[token * recv.num_chosen + lane] : expert;
    if (__any_sync(~0u, other >= expert - local && other < expert)) continue;
    const u64 row = e.peers.rank * e.max_tokens + token;
    const uint4* source = (const uint4*)e.x + (u64)token * chunks;
    uint4* target = e.peers.at(owner, (uint4*)recv.x + row * chunks);
    for (int start = lane; start < chunks; start += 5 * 32) {
      uint4 held[5];
#pragma unroll
      for (int j = 0; j < 5; ++j) held[j] = source[min(start + 32 * j, chunks - 1)];
#pragma unroll
      for (int j = 0; j < 5; ++j)
        if (start + 32 * j < chunks) target[start + 32 * j] = held[j];
    }
    if (lane == 0) *e.peers.at(owner, recv.x_scales + row) = e.x_scales[token];
    __syncwarp();
    if (lane == 0) release(e.peers.at(owner, e.arrived + row), call);
  }
}

DEVICE void dispatch_tokens(const Exchange& e, const RecvBuffers& recv, int lane) {
  const int ranks = e.peers.num_ranks, experts = ranks * recv.num_experts;
  const int shares = 1 + e.num_tokens * recv.num_chosen / (8 * experts);  // of an expert's rows: about 8 in each
  const u32 call = e.call();
  for (;;) {
    const int ticket = __shfl_sync(~0u, lane == 0 ? atomicAdd(&e.counters->tickets, 1) : 0, 0);
    if (ticket >= experts * (1 + shares)) return;
    const int place = ticket < experts ? ticket : (ticket - experts) / shares;
    const int owner = (place + e.peers.rank) % ranks, local = place / ranks;
    if (ticket >= experts) {
      send_rows(e, recv, owner, local, (ticket - experts) % shares, shares, call, lane);
      continue;
    }
    enlist(e, recv, owner, local, lane);
    __syncwarp();
    const int before = __shfl_sync(~0u, lane == 0 ? arrive(&e.counters->enlisted) : 0, 0);
    __syncwarp();
    if (before == experts - 1 && lane < ranks) release(e.peers.at(lane, e.enlisted + e.peers.rank), call);
  }
}

// One warp of each block of the down launch calls this once the block's results are stored.
DEVICE void finish_exchange(const Exchange& e, const RecvBuffers& recv, int num_blocks, int lane) {
  const u32 call = e.call();
  __syncwarp();
  if (__shfl_sync(~0u, lane == 0 ? arrive(&e.counters->finished) : 0, 0) != num_blocks - 1) return;
  __syncwarp();
  for (int expert = lane; expert < recv.num_experts; expert += 32) recv.counts[expert] = 0;
  if (lane == 0) *e.counters = {call, 0, 0, 0};
  __syncwarp();
  if (lane >= e.peers.num_ranks) return;
  release(e.peers.at(lane, e.finished + e.peers.rank), call);
  e.peers.await(e.finished + lane, call);
}
