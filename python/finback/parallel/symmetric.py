"""Symmetric memory for the ranks that NVLink joins, and what runs on it: MegaMoE and the custom all-reduce."""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from finback.parallel.mapping import map_buffer
from finback_kernels.exchange.all_reduce import CHUNK_BYTES, Mailboxes, custom_all_reduce, mailbox_bytes
from finback_kernels.exchange.peers import MAX_WAVES, Peers, RecvBuffers, exchange_experts
from finback_kernels.formats import Rows
from finback_kernels.gpu import cards
from finback_kernels.libraries.mega_moe import Geometry, MegaBuffer
from finback_kernels.moe.experts import Experts
from finback_kernels.moe.router import Routing

# Of a prefill's all-reduce. Beyond this the links' rate is the whole cost, and NCCL is known to reach it.
MAX_PREFILL_BYTES = 8 * 2**20
_ALIGNMENT = 256
_LOOPBACK_TIMEOUT = 10.0  # seconds


def _allocate(
    group: dist.ProcessGroup, device: torch.device, timeout: float, *parts: tuple[torch.dtype, tuple[int, ...]]
) -> tuple[Peers, list[Tensor]]:
    """Cuts zeroed tensors from one symmetric buffer. Every rank of the group must call this."""
    sizes = [math.prod(shape) * dtype.itemsize for dtype, shape in parts]
    rooms = [size + -size % _ALIGNMENT for size in sizes]
    buffer, addresses = map_buffer(sum(rooms), group, device)
    pieces = zip(buffer.split(rooms), sizes, parts, strict=True)
    tensors = [room[:size].view(dtype).view(shape) for room, size, (dtype, shape) in pieces]
    return _peers(group, addresses, device, timeout), tensors


def _peers(group: dist.ProcessGroup, addresses: list[int], device: torch.device, timeout: float) -> Peers:
    distances = torch.tensor([address - addresses[group.rank()] for address in addresses], device=device)
    return Peers(distances, group.rank(), group.size(), float(timeout), group)


def map_mega_buffer(group: dist.ProcessGroup, device: torch.device, timeout: float, geometry: Geometry) -> MegaBuffer:
    """For DeepGEMM's MegaMoE. Every rank of the group must call this."""
    from finback_kernels.libraries.mega_moe_gpu import buffer_bytes  # imports Triton

    memory, addresses = map_buffer(buffer_bytes(geometry, group.size()), group, device)
    return MegaBuffer(_peers(group, addresses, device, timeout), memory, tuple(addresses), geometry)


@dataclass(frozen=True)
class CustomAllReduce:
    mailboxes: Mailboxes
    max_decode_tokens: int  # it takes so many rows of any width

    @classmethod
    def create(
        cls, group: dist.ProcessGroup, device: torch.device, timeout: float, max_decode_tokens: int
    ) -> "CustomAllReduce":
        shape = (group.size(), mailbox_bytes(group.size()))
        peers, (calls, data) = _allocate(group, device, timeout, (torch.int64, (1,)), (torch.uint8, shape))
        return cls(Mailboxes(peers, calls, data), max_decode_tokens)

    @classmethod
    def looped_back(cls, num_ranks: int, device: torch.device, max_decode_tokens: int) -> "CustomAllReduce":
        """For timing one rank alone: what it sends to a peer arrives in its own mailbox for that peer.

        The kernels then store and poll all that they would among `num_ranks`, but their sums mean nothing.
        """
        data = torch.zeros(num_ranks, mailbox_bytes(num_ranks), dtype=torch.uint8, device=device)
        distances = torch.arange(num_ranks, device=device) * data.stride(0)
        peers = Peers(distances, 0, num_ranks, _LOOPBACK_TIMEOUT, None)
        return cls(Mailboxes(peers, distances.new_zeros(1), data), max_decode_tokens)

    def takes(self, x: Tensor) -> bool:
        """`x` has a row for each token."""
        fits = len(x) <= self.max_decode_tokens or x.nbytes <= MAX_PREFILL_BYTES or cards.is_deterministic(x.device)
        return fits and x.dtype in (torch.bfloat16, torch.float32) and x.nbytes > 0 and x.nbytes % CHUNK_BYTES == 0

    def __call__(self, x: Tensor) -> Tensor:
        return custom_all_reduce(x, self.mailboxes)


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
        peers, (counters, arrived, finished, values, scales, *rest) = _allocate(
            group,
            experts.down.data.device,
            timeout,
            *((torch.int32, (size,)) for size in (3 + MAX_WAVES, MAX_WAVES * ranks, ranks)),
            (torch.float8_e4m3fn, (num_rows, hidden)),
            (torch.float32, (num_rows, 1)),
            (torch.int32, (num_local,)),
            (torch.int32, (num_local * num_rows,)),
            (torch.float32, (num_rows, num_chosen)),
            (torch.bfloat16, (max_tokens, num_chosen, hidden)),
        )
        return cls(RecvBuffers(peers, counters, arrived, finished, Rows(values, scales), *rest))

    def __call__(self, x: Rows, routing: Routing, experts: Experts, max_tokens: int) -> Tensor:
        """Each choice's weighted output [T, k, D], valid until the next call. `max_tokens` bounds every rank's T."""
        exchange_experts(x, routing, experts, self.recv, max_tokens, True)
        return self.recv.results[: len(x.values)]
