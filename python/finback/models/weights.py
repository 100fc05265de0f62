"""Where a model's tensors come from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable
from enum import Enum
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from finback.config import Config
from finback.errors import StartupError
from finback_kernels.formats import Format, Layout

Item = TypeVar("Item")
Result = TypeVar("Result")
Span = tuple[slice, ...]  # of a tensor's first axes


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

    @property
    def types(self) -> tuple[str, ...]:
        """Those that a checkpoint may give it, by safetensors' names."""
        if self is Stored.E2M1_PAIRS:
            return "I8", "U8"
        return (self.value,) if self in FIXED_DTYPES else ("BF16", "F16", "F32")


# The kinds that have one type. The others have the checkpoint's choice of float.
FIXED_DTYPES = dict.fromkeys((Stored.E4M3, Stored.E2M1_PAIRS, Stored.E8M0), torch.uint8) | {Stored.CHOICES: torch.int64}


class Encoding(NamedTuple):
    """How a checkpoint stores a quantised weight: codes in `STEM.weight`, and a scale for each block beside them."""

    format: Format  # of the codes: Q8, Q4I or Q4C
    block: tuple[int, int]  # the outputs and inputs under one scale
    scales: Stored = Stored.E8M0
    scales_name: str = "scale"


class Part(NamedTuple):
    """What a rank takes of one tensor of the checkpoint."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    stored: Stored
    span: Span = ()
    typical: float = 1.0  # the size of a dummy's values or scales
    encoding: Encoding | None = None  # if it holds codes

    @property
    def own_shape(self) -> tuple[int, ...]:
        return part_shape(self.shape, self.span)


def part_shape(shape: tuple[int, ...], part: Span) -> tuple[int, ...]:
    return *(len(range(size)[span]) for size, span in zip(shape, part, strict=False)), *shape[len(part) :]


class Catalog:
    """What allocation may know of a checkpoint. This one holds the `names` of an index, or else every name."""

    def __init__(self, names: Container[str] | None = None, planned_layout: Layout | None = None) -> None:
        self._names = names
        self.planned_layout = planned_layout  # of packed weights, where the device is not the card that is meant

    def __contains__(self, name: str) -> bool:
        return self._names is None or name in self._names

    def lists(self, name: str) -> bool:
        """Whether a real checkpoint is known to have it."""
        return self._names is not None and name in self._names

    def type_of(self, name: str) -> str | None:
        """By safetensors' name for it. None if the tensor is missing, or there are no shards to say."""
        return None

    def fold(self, scales: list[tuple[Part, Part]]) -> bool:
        """Whether these NVFP4 block scales, each with its global scale, are exactly MXFP4's."""
        return True

    def fit_tiles(self, scales: list[Part]) -> bool:
        """Whether these float scales are powers of two, up to a factor for each row. No config says so reliably."""
        return True

    def fit_bytes(self, scales: list[Part]) -> bool:
        """Whether they are powers of two outright."""
        return True

    def check(self, config: Config, parts: list[Part], pp_rank: int = 0) -> None:
        """Raises `StartupError` unless the checkpoint is one of a model whose pipeline stage has these parts."""
        if missing := next((part.name for part in parts if part.name not in self), None):
            raise StartupError(
                f"tensor {missing} is missing from the checkpoint's index; use the checkpoint in its released format, "
                "and check that config.json and any --json-model-override-args describe it"
            )


class Weights(Catalog, ABC):
    """A catalog with the tensors themselves."""

    @abstractmethod
    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        stored: Stored,
        device: torch.device,
        *,
        typical: float = 1.0,
        part: Span = (),
    ) -> Tensor:
        """Returns `part` of the tensor, or raises `StartupError` if it is missing or of another shape or type."""

    def read_part(self, part: Part, device: torch.device) -> Tensor:
        return self.read(part.name, part.shape, part.stored, device, typical=part.typical, part=part.span)

    def read_into(self, target: Tensor, part: Part) -> None:
        """For a packed table that is too large to be held twice."""
        target.copy_(self.read_part(part, target.device))

    def share(self, parts: list[Part]) -> None:
        """Announces the reads of the next `map`.

        Every rank of the node calls it at the same point, so that what several of them want is read once.
        """
        return

    def map(self, load: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Loads each item, several at a time if that is faster. `load` may read, but not call `map`."""
        return [load(item) for item in items]
