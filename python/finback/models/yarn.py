"""RoPE's frequencies in DeepSeek's models."""

import math
from typing import Literal

import msgspec
import torch
from torch import Tensor

from finback.models.settings import Count, check_rules


class Yarn(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    factor: float
    original_max_position_embeddings: Count
    beta_fast: float = 32
    beta_slow: float = 1
    rope_type: Literal["yarn"] = "yarn"
    type: Literal["yarn"] = "yarn"  # its older name
    attention_factor: float = 1.0
    truncate: Literal[True] = True

    def __post_init__(self) -> None:
        check_rules({"attention_factor must be 1": self.attention_factor == 1})


def rope_frequencies(width: int, theta: float, yarn: Yarn | None) -> Tensor:
    plain = 1 / theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
    if yarn is None:
        return plain

    def pair_with(turns: float) -> float:
        return width * math.log(yarn.original_max_position_embeddings / (2 * math.pi * turns)) / (2 * math.log(theta))

    low = max(math.floor(pair_with(yarn.beta_fast)), 0)
    high = min(math.ceil(pair_with(yarn.beta_slow)), width - 1)
    ramp = ((torch.arange(width // 2) - low) / max(high - low, 0.001)).clamp(0, 1)
    return (1 - ramp) * plain + ramp * plain / yarn.factor
