"""MegaMoE over symmetric memory: a buffer that every rank of a node lays out alike and maps from every peer.

The twin does the same through the process group. Every rank of the group must make each call, idle or not.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from finback_kernels.formats import Rows
from finback_kernels.moe.experts import Experts, routed_experts
from finback_kernels.moe.router import Routing, group_by_expert
from finback_kernels.op import op

MAX_WAVES = 8  # as in `exchange.cuh`


class Peers(NamedTuple):
    distances: Tensor  # [R] int64: bytes from an address in this rank's buffer to the same place in each peer's
    rank: int
    num_ranks: int
    timeout: float  # seconds that a kernel waits for a peer before it fails
    group: dist.ProcessGroup | None  # for the twins


class RecvBuffers(NamedTuple):
    """For up to C tokens from each rank to this rank's B experts. All are zero at first."""

    peers: Peers
    counters: Tensor  # [3 + MAX_WAVES] int32
    arrived: Tensor  # [MAX_WAVES * R] int32
    finished: Tensor  # [R] int32
    rows: Rows  # [R * C, D] E4M3
    counts: Tensor  # [B] int32
    pairs: Tensor  # [B * R * C] int32
    factors: Tensor  # [R * C, k] float32
    results: Tensor  # [C, k, D] BF16, for this rank's own tokens


@op
def exchange_experts(
    x: Rows, routing: Routing, experts: Experts, recv: RecvBuffers, max_tokens: int, quantize: bool
) -> None:
    """`routed_experts` over the experts of all ranks, into the first T rows of `recv.results`.

    Rank r holds the r-th share of the experts. `max_tokens` is at least every rank's T, and the same on all.
    """
    recv.results[: len(x.values)] = exchanged_results(x, routing, experts, recv.peers, quantize)


def exchanged_results(x: Rows, routing: Routing, experts: Experts, peers: Peers, quantize: bool) -> Tensor:
    """Each choice's weighted output [T, k, D], through the process group."""
    if peers.num_ranks == 1:
        return routed_experts.twin(x, routing, experts, quantize)
    num_local, device = len(experts.down.data), x.values.device
    sent: list[tuple[Tensor, ...]] = [()] * peers.num_ranks
    own = (x.dequantize()[:, 0].to(x.dtype), routing.experts, routing.weights)
    dist.all_gather_object(sent, tuple(part.cpu() for part in own), peers.group)
    values, ids, weights = (torch.cat(parts).to(device) for parts in zip(*sent, strict=True))
    local = group_by_expert(torch.where(ids // num_local == peers.rank, ids % num_local, -1), weights, num_local)
    results = (
        routed_experts.twin(Rows(values, weights.new_ones(len(values), 1)), local, experts, quantize).float().cpu()
    )
    dist.all_reduce(results, group=peers.group)
    return results.split([len(parts[0]) for parts in sent])[peers.rank].to(device, x.dtype)
