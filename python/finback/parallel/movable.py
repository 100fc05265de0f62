"""A layer's experts in slots that can be filled again while serving.

The router chooses among the checkpoint's experts, and a table on the device turns each choice into a slot. A move
overwrites slots and that table in place, in the order of the stream, so captured graphs stay valid.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from finback.config.memory import MOVE_BYTES
from finback.parallel.collectives import gather_rows, send_rows
from finback.parallel.groups import Group, Ranks
from finback.parallel.placement import sources
from finback_kernels.exchange.choices import ExpertMap, place_choices
from finback_kernels.moe.experts import Experts
from finback_kernels.moe.router import Routing
from finback_kernels.op import tensors_in


@dataclass(frozen=True, eq=False)
class MovableExperts:
    name: str  # in the checkpoint
    layer: int | None  # as `Allocator.layer`
    home: np.ndarray  # the placement that the weights' slots describe
    held: Experts
    table: ExpertMap
    ranks: Ranks

    @classmethod
    def create(cls, name: str, layer: int | None, home: np.ndarray, held: Experts, ranks: Ranks) -> "MovableExperts":
        device = held.down.data.device
        starts, slots = (part.to(device) for part in _tabulate(home))
        loads = torch.zeros(home.size, dtype=torch.int64, device=device)
        return cls(name, layer, home, held, ExpertMap(starts, slots, loads), ranks)

    def place(self, routing: Routing) -> Routing:
        """The ranks of an attention group route the same rows, so they must take the same copies."""
        return place_choices(routing.experts, routing.weights, self.table, self.ranks.dp.rank)

    def move(self, old: np.ndarray, new: np.ndarray) -> int:
        """Every rank of the replica must make the same call. Returns the slots that changed, without a wait."""
        if not (moves := sources(old, new)):
            return 0
        num_slots, own = old.shape[1], self.ranks.experts.number
        by_source = [(divmod(source, num_slots), divmod(target, num_slots)) for source, target in moves]
        outgoing = sorted((to, to_slot, slot) for (rank, slot), (to, to_slot) in by_source if rank == own)
        incoming = sorted((rank, to_slot, to_slot) for (rank, _), (to, to_slot) in by_source if to == own)
        most = max(np.bincount(side // num_slots).max() for side in np.transpose(moves))
        for tensor in tensors_in(self.held):
            for columns in _pieces(tensor, MOVE_BYTES // most):
                self._trade(columns, outgoing, incoming)
        for table, values in zip(self.table[:2], _tabulate(new), strict=True):
            table.copy_(values, non_blocking=True)
        self.table.loads.zero_()
        return len(moves)

    def _trade(self, piece: Tensor, outgoing: list[tuple[int, int, int]], incoming: list[tuple[int, int, int]]) -> None:
        """Each move is a peer, the slot that is filled, and this rank's slot. All reads come before any write."""
        outbox, inbox = (piece.new_empty(len(moves), *piece.shape[1:]) for moves in (outgoing, incoming))
        for row, (_, _, slot) in zip(outbox, outgoing, strict=True):
            row.copy_(piece[slot])
        send_rows(outbox, self._counts(outgoing), inbox, self._counts(incoming), self.ranks.replica)
        for row, (_, _, slot) in zip(inbox, incoming, strict=True):
            piece[slot].copy_(row)

    def _counts(self, moves: list[tuple[int, int, int]]) -> tuple[int, ...]:
        """By rank of the replica. A rank trades with those that hold the same slice of the experts' width."""
        width, counts = self.ranks.expert_width, [0] * self.ranks.replica.size
        for peer, _, _ in moves:
            counts[peer * width.size + width.number] += 1
        return tuple(counts)


def holds_everywhere(replica: Group, device: torch.device, holds: bool) -> bool:
    """Experts move as bytes, so a layout that depends on their scales must suit those of all ranks."""
    if replica.process_group is None:  # a rank that is only planned or traced
        return holds
    return bool(gather_rows(torch.tensor([int(holds)], device=device), (1,) * replica.size, replica).all())


def _tabulate(placement: np.ndarray) -> tuple[Tensor, Tensor]:
    """`ExpertMap.starts` and `slots`."""
    experts = torch.tensor(placement).flatten()
    starts = torch.nn.functional.pad(experts.bincount().cumsum(0), (1, 0))
    return starts.int(), experts.argsort(stable=True).int()


def _pieces(tensor: Tensor, max_bytes: int) -> tuple[Tensor, ...]:
    """Views of a tensor [slots, ...], each with at most about so many bytes of every slot."""
    if not tensor.numel():
        return ()
    if tensor.dim() == 1:
        return (tensor,)
    return tensor.split(max(1, int(max_bytes) // tensor[0, 0].nbytes), 1)
