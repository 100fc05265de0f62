"""Where a model's tensors come from."""

from collections.abc import Callable, Iterable
from enum import Enum
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from finback.parallel.groups import Share

Item = TypeVar("Item")
Result = TypeVar("Result")

BATCH_SIZE = 64  # the most stems in one call of `Weights.share`


class Stored(Enum):
    """What a checkpoint tensor holds. The packed kinds are returned as their bytes, in uint8."""

    VALUES = "values"  # any of BF16, F16 and F32, returned as stored
    GAIN = "gain"  # the same; a dummy is all ones
    BIAS = "bias"  # the same; a dummy is all zeros
    SCALES = "scales"  # the same; a dummy holds powers of two
    CHOICES = "I64"  # ids; a row of a dummy holds different ones below `typical`
    E4M3 = "F8_E4M3"
    E2M1_PAIRS = "I8"
    E8M0 = "F8_E8M0"


# The kinds that have one type. The others have the checkpoint's choice of float.
FIXED_DTYPES = dict.fromkeys((Stored.E4M3, Stored.E2M1_PAIRS, Stored.E8M0), torch.uint8) | {Stored.CHOICES: torch.int64}


def part_shape(shape: tuple[int, ...], part: tuple[slice, ...]) -> tuple[int, ...]:
    return *(len(range(size)[span]) for size, span in zip(shape, part, strict=False)), *shape[len(part) :]


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        stored: Stored,
        device: torch.device,
        *,
        typical: float = 1.0,
        part: tuple[slice, ...] = (),
    ) -> Tensor:
        """Returns the tensor, or raises `StartupError` if it is missing or of another shape or type.

        `shape` is the whole tensor's, of which only `part` is read. `typical` is the size of a dummy's values
        or scales.
        """

    def read_into(
        self, target: Tensor, name: str, shape: tuple[int, ...], stored: Stored, typical: float, part: tuple[slice, ...]
    ) -> None:
        """`read` for a packed table that is too large to be held twice."""
        target.copy_(self.read(name, shape, stored, target.device, typical=typical, part=part))

    def share(self, stems: list[str], rows: Share) -> None:
        """Announces the reads of the next `map`: `rows` of the tensors such as `STEM.weight` and `STEM.scale`.

        Every rank of the node calls it at the same point, so that what several of them want is read once.
        """
        return

    def map(self, load: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Loads each item, several at a time if that is faster. `load` may read, but not call `map`."""
        return [load(item) for item in items]
