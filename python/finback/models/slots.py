"""The places that a model's weights are written to.

Allocation declares a slot for everything that comes from a checkpoint. Writing to one changes no address, shape or
launch, so it may happen at start-up or between any two steps, with graphs intact.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from finback.models.weights import Part, Weights
from finback.parallel.movable import MovableExperts
from finback_kernels.formats import Matrix

BATCH_SIZE = 64  # the most weights that are read and written together

Weight = tuple[Part, ...]  # tensors that are of no use without each other, such as codes and their scales


class Slot(NamedTuple):
    """One weight, or several of one shape, such as a layer's experts. Any of them can be written without the others."""

    weights: tuple[Weight, ...]
    write: Callable[[dict[int, list[Tensor]]], None]  # takes the parts of some of `weights`, by their number
    target: Tensor | Matrix  # what `write` changes. Slots may share it, or its storage
    is_table: bool = False  # the one part lies in `target` as it is stored, and is too large to be held twice


@dataclass
class Slots:
    """One rank's, in the order of allocation, in which the ranks of a node read them together."""

    declared: list[Slot] = field(default_factory=list)
    # Each replaces something that dummy weights made up and no tensor brings. They must run before real weights serve.
    stand_ins: list[Callable[[], object]] = field(default_factory=list)
    # The layers whose experts may leave the places that their slots describe. They must be back before those are used.
    movable: list[MovableExperts] = field(default_factory=list)

    def parts(self) -> list[Part]:
        return [part for slot in self.declared for weight in slot.weights for part in weight]

    def fill(self, weights: Weights, device: torch.device) -> None:
        for slot in self.declared:
            if slot.is_table:
                assert isinstance(slot.target, Tensor)
                weights.read_into(slot.target, slot.weights[0][0])
            elif len(slot.weights) == 1:
                slot.write({0: [weights.read_part(part, device) for part in slot.weights[0]]})
            else:
                for start in range(0, len(slot.weights), BATCH_SIZE):
                    batch = slot.weights[start : start + BATCH_SIZE]
                    slot.write(dict(enumerate(_read_together(batch, weights, device), start)))


def _read_together(batch: tuple[Weight, ...], weights: Weights, device: torch.device) -> list[list[Tensor]]:
    weights.share([part for weight in batch for part in weight])
    return weights.map(lambda weight: [weights.read_part(part, device) for part in weight], batch)
