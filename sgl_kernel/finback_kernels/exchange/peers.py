"""Collectives over symmetric memory: a buffer that every rank of a node lays out alike and maps from every peer.

The twins do the same through the process group. Every rank of the group must make each call, idle or not.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from finback_kernels.formats import Rows
from finback_kernels.moe.experts import Experts, routed_experts
from finback_kernels.moe.router import Routing, group_by_expert
from finback_kernels.op import any_dtype_op, op

BLOCK_BYTES = 4096  # of a tensor, for each block of the all-reduce kernel


class Peers(NamedTuple):
    distances: Tensor  # [R] int64: bytes from an address in this rank's buffer to the same place in each peer's
    rank: int
    num_ranks: int
    timeout: float  # seconds that a kernel waits for a peer before it fails
    group: dist.ProcessGroup


class AllReduceBuffers(NamedTuple):
    """For tensors of up to B blocks. All are zero at first."""

    peers: Peers
    calls: Tensor  # [B] int32
    flags: Tensor  # [B, R] int32
    data: Tensor  # [B, 2, R, BLOCK_BYTES] uint8


class RecvBuffers(NamedTuple):
    """For up to C tokens from each rank to this rank's B experts. All are zero at first."""

    peers: Peers
    counters: Tensor  # [4] int32
    enlisted: Tensor  # [R] int32
    finished: Tensor  # [R] int32
    arrived: Tensor  # [R * C] int32
    rows: Rows  # [R * C, D] E4M3
    counts: Tensor  # [B] int32
    pairs: Tensor  # [B * R * C] int32
    factors: Tensor  # [R * C, k] float32
    results: Tensor  # [C, k, D] BF16, for this rank's own tokens


@any_dtype_op
def small_all_reduce(x: Tensor, buffers: AllReduceBuffers) -> Tensor:
    """Adds the ranks' contiguous BF16 or float32 tensors, a multiple of 16 bytes long, in rank order and in float32."""
    parts: list[Tensor] = [x] * buffers.peers.num_ranks
    dist.all_gather_object(parts, x.cpu(), buffers.peers.group)
    return sum((part.float() for part in parts[1:]), parts[0].float()).to(x)


@op
def exchange_experts(
    x: Rows, routing: Routing, experts: Experts, recv: RecvBuffers, max_tokens: int, quantize: bool
) -> None:
    """`routed_experts` over the experts of all ranks, into the first T rows of `recv.results`.

    Rank r holds the r-th share of the experts. `max_tokens` is at least every rank's T, and the same on all.
    """
    peers, num_local, device = recv.peers, len(recv.counts), x.values.device
    sent: list[tuple[Tensor, ...]] = [()] * peers.num_ranks
    own = (x.dequantize()[:, 0].to(x.dtype), routing.experts, routing.weights)
    dist.all_gather_object(sent, tuple(part.cpu() for part in own), peers.group)
    values, ids, weights = (torch.cat(parts).to(device) for parts in zip(*sent, strict=True))
    local = group_by_expert(torch.where(ids // num_local == peers.rank, ids % num_local, -1), weights, num_local)
    results = (
        routed_experts.twin(Rows(values, weights.new_ones(len(values), 1)), local, experts, quantize).float().cpu()
    )
    dist.all_reduce(results, group=peers.group)
    recv.results[: len(x.values)] = results.split([len(parts[0]) for parts in sent])[peers.rank]
