// MegaMoE inside `tiled_gemm.cu`: the gate-and-up launch dispatches tokens, the down launch returns results (combine).
//
// Token t of rank r has row `r * max_tokens + t` in every rank's receive buffer, and its choice j the pair
// `row * k + j`. The call is cut into *waves*, each an equal share of every owner's experts; a decode step has one.
// One dispatch warp in each block first enlists this rank's pairs with their experts' owners, then sends the rows, each
// once to a rank, wave by wave. Whichever warp ends a wave announces it to all ranks, behind the wave's one system
// fence. Blocks start on tiles once every rank has announced the first wave, and a tile waits for its expert's wave, so
// the later ones travel while it is multiplied. Dispatch warps draw tickets, so it does not matter which blocks are
// resident.
//
// The down launch stores each row into its source's results. Its last block then tells every rank, and waits for
// theirs. So when a launch ends, its results are whole and every receive buffer is free for the next call.
#pragma once
#include "exchange/peers.cuh"

constexpr int MAX_WAVES = 8, WAVE_TOKENS = 512;  // a wave carries at least so many of a rank's tokens

struct Counters {
  u32 calls, tickets, finished, sent[MAX_WAVES];
};

struct Exchange {
  Peers peers;
  Counters* counters;
  u32* arrived;   // flags, [MAX_WAVES, ranks]
  u32* finished;  // flags, [ranks]
  // What this rank sends: its rows, and their routing over all experts.
  const u8* x;
  const float* x_scales;
  const int* experts;
  const float* weights;
  const int *counts, *pairs;
  int num_tokens, max_tokens;

  DEVICE u32 call() const { return counters->calls + 1; }
  DEVICE int count(int expert) const { return num_tokens ? counts[expert] : 0; }

  // How many of an owner's `num_experts` are in a wave. All ranks agree on it.
  DEVICE int wave_experts(int num_experts) const {
    const int num_waves = min(max(max_tokens / WAVE_TOKENS, 1), MAX_WAVES);
    return (num_experts + num_waves - 1) / num_waves;
  }

  // A whole warp waits for every rank's waves from `first` to `last`.
  DEVICE void await_waves(int first, int last) const {
    for (int i = first * peers.num_ranks + threadIdx.x % 32; i < (last + 1) * peers.num_ranks; i += 32)
      peers.await(arrived + i, call());
    __syncwarp();
  }

  // The lists come with the first wave. A row may have come with any wave up to its expert's.
  DEVICE void await_lists() const { await_waves(0, 0); }
  DEVICE void await_rows(int expert, int num_experts) const { await_waves(1, expert / wave_experts(num_experts)); }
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
DEVICE void send_rows(const Exchange& e, const RecvBuffers& recv, int owner, int local, int first, int step, int lane) {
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
  }
}

// Each expert has one ticket for its list, and then `shares` for its rows.
DEVICE void dispatch_tokens(const Exchange& e, const RecvBuffers& recv, int lane) {
  const int ranks = e.peers.num_ranks, experts = ranks * recv.num_experts;
  const int shares = 1 + e.num_tokens * recv.num_chosen / (8 * experts);  // of an expert's rows: about 8 in each
  const int num_tickets = experts * (1 + shares), wave_tickets = e.wave_experts(recv.num_experts) * ranks * shares;
  auto end_of = [&](int wave) { return wave < 0 ? 0 : min(experts + (wave + 1) * wave_tickets, num_tickets); };
  const u32 call = e.call();
  int wave = 0, num_done = 0;  // this warp's tickets of the wave
  bool wrote = false;
  for (;;) {
    const int ticket = __shfl_sync(~0u, lane == 0 ? atomicAdd(&e.counters->tickets, 1) : 0, 0);
    if (num_done > 0 && ticket >= end_of(wave)) {
      __syncwarp();
      if (lane == 0 && completes(e.counters->sent + wave, num_done, end_of(wave) - end_of(wave - 1), wrote))
        e.peers.announce(e.arrived + wave * ranks, call);
      num_done = 0, wrote = false;
    }
    if (ticket >= num_tickets) return;
    wave = max(ticket - experts, 0) / wave_tickets, ++num_done;

    const bool enlists = ticket < experts;
    const int place = enlists ? ticket : (ticket - experts) / shares;
    const int owner = (place + e.peers.rank) % ranks, local = place / ranks;
    if (e.count(owner * recv.num_experts + local) == 0) continue;
    if (enlists) enlist(e, recv, owner, local, lane);
    else send_rows(e, recv, owner, local, (ticket - experts) % shares, shares, lane);
    wrote = true;
  }
}

// One warp of each block of the down launch calls this once the block's results, if it had any, are stored.
DEVICE void finish_exchange(const Exchange& e, const RecvBuffers& recv, int num_blocks, bool wrote, int lane) {
  const u32 call = e.call();
  __syncwarp();
  if (!__shfl_sync(~0u, lane == 0 && completes(&e.counters->finished, 1, num_blocks, wrote), 0)) return;
  for (int expert = lane; expert < recv.num_experts; expert += 32) recv.counts[expert] = 0;
  if (lane == 0) *e.counters = {call};
  __syncwarp();
  if (lane == 0) e.peers.announce(e.finished, call);
  __syncwarp();
  if (lane < e.peers.num_ranks) e.peers.await(e.finished + lane, call);
}
