"""What passes from one pipeline stage to the next, as a family declares it."""

from typing import NamedTuple

import torch


class Row(NamedTuple):
    """One token's part of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None = None  # None for the model's


class Crossing(NamedTuple):
    """The tensors that cross a cut, by name. Under decoder replay the two parts have different tokens."""

    body: dict[str, Row]
    tail: dict[str, Row]  # empty unless the cut lies inside the tail
