"""Symmetric memory for the ranks of one node, and what runs on it: MegaMoE and the small all-reduce."""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from finback.parallel.mapping import map_buffer
from finback_kernels.exchange.peers import (
    BLOCK_BYTES,
    AllReduceBuffers,
    Peers,
    RecvBuffers,
    exchange_experts,
    small_all_reduce,
)
from finback_kernels.formats import Rows
from finback_kernels.moe.experts import Experts
from finback_kernels.moe.router import Routing

# Every rank sends its whole tensor to every peer, which beats a ring only while latency is most of the cost.
MAX_SMALL_BYTES = 512 * 1024
_ALIGNMENT = 256


def _allocate(
    group: dist.ProcessGroup, device: torch.device, timeout: float, *parts: tuple[torch.dtype, tuple[int, ...]]
) -> tuple[Peers, list[Tensor]]:
    """Cuts zeroed tensors from one symmetric buffer. Every rank of the group must call this."""
    sizes = [math.prod(shape) * dtype.itemsize for dtype, shape in parts]
    rooms = [size + -size % _ALIGNMENT for size in sizes]
    buffer, addresses = map_buffer(sum(rooms), group, device)
    distances = torch.tensor([address - addresses[group.rank()] for address in addresses], device=device)
    pieces = zip(buffer.split(rooms), sizes, parts, strict=True)
    tensors = [room[:size].view(dtype).view(shape) for room, size, (dtype, shape) in pieces]
    return Peers(distances, group.rank(), group.size(), float(timeout), group), tensors


@dataclass(frozen=True)
class SmallAllReduce:
    buffers: AllReduceBuffers

    @classmethod
    def create(cls, group: dist.ProcessGroup, device: torch.device, timeout: float) -> "SmallAllReduce":
        num_blocks, ranks = MAX_SMALL_BYTES // BLOCK_BYTES, group.size()
        peers, tensors = _allocate(
            group,
            device,
            timeout,
            (torch.int32, (num_blocks,)),
            (torch.int32, (num_blocks, ranks)),
            (torch.uint8, (num_blocks, 2, ranks, BLOCK_BYTES)),
        )
        return cls(AllReduceBuffers(peers, *tensors))

    def takes(self, x: Tensor) -> bool:
        return x.dtype in (torch.bfloat16, torch.float32) and 0 < x.nbytes <= MAX_SMALL_BYTES and x.nbytes % 16 == 0

    def __call__(self, x: Tensor) -> Tensor:
        return small_all_reduce(x, self.buffers)


@dataclass(frozen=True)
class MegaMoe:
    """One set of receive buffers, which all layers of the same geometry use in turn."""

    recv: RecvBuffers

    @classmethod
    def create(
        cls, group: dist.ProcessGroup, experts: Experts, num_chosen: int, max_tokens: int, timeout: float
    ) -> "MegaMoe":
        """`experts` are this rank's, and `max_tokens` the most that any rank will send in one call."""
        ranks, num_local, hidden = group.size(), len(experts.down.data), experts.down.num_outputs
        num_rows = ranks * max_tokens
        peers, (counters, enlisted, finished, arrived, values, scales, *rest) = _allocate(
            group,
            experts.down.data.device,
            timeout,
            *((torch.int32, (size,)) for size in (4, ranks, ranks, num_rows)),
            (torch.float8_e4m3fn, (num_rows, hidden)),
            (torch.float32, (num_rows, 1)),
            (torch.int32, (num_local,)),
            (torch.int32, (num_local * num_rows,)),
            (torch.float32, (num_rows, num_chosen)),
            (torch.bfloat16, (max_tokens, num_chosen, hidden)),
        )
        return cls(RecvBuffers(peers, counters, enlisted, finished, arrived, Rows(values, scales), *rest))

    def __call__(self, x: Rows, routing: Routing, experts: Experts, max_tokens: int) -> Tensor:
        """Each choice's weighted output [T, k, D], valid until the next call. `max_tokens` bounds every rank's T."""
        exchange_experts(x, routing, experts, self.recv, max_tokens, True)
        return self.recv.results[: len(x.values)]
