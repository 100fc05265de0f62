"""Rotary frequencies. They are float32 throughout, since checkpoints were trained on angles rounded that way."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from finback.errors import StartupError
from finback.models.gqa.config import GqaConfig, Positive, parse
from finback.models.settings import REMEDY


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor  # [head size / 2] radians per position
    amplitude: float

    def rotations(self, positions: Tensor) -> Tensor:
        """Cosines and sines [T, 2, head size / 2]."""
        angles = positions[:, None] * self.frequencies
        return torch.stack([angles.cos(), angles.sin()], 1) * self.amplitude


class _Plain(Struct, frozen=True, kw_only=True):
    rope_theta: Positive

    def stretch(self, frequencies: Tensor) -> Tensor:
        return frequencies

    def amplitude(self) -> float:
        return 1.0


class _Linear(_Plain, frozen=True, kw_only=True):
    factor: Positive

    def stretch(self, frequencies: Tensor) -> Tensor:
        return frequencies / self.factor


class _Llama3(_Plain, frozen=True, kw_only=True):
    """Slows the pairs that turn few times over the original context, and blends by the number of turns."""

    factor: Positive
    original_max_position_embeddings: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive

    def stretch(self, frequencies: Tensor) -> Tensor:
        turns = self.original_max_position_embeddings / (2 * math.pi / frequencies)
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return (1 - kept) * frequencies / self.factor + kept * frequencies


class _Yarn(_Plain, frozen=True, kw_only=True):
    """Likewise, but blends by the pair's index, and sharpens attention."""

    factor: Positive
    original_max_position_embeddings: Positive
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0
    mscale_all_dim: float = 0

    def stretch(self, frequencies: Tensor) -> Tensor:
        num_pairs = len(frequencies)
        first, last = (self._pair_turning(turns, num_pairs) for turns in (self.beta_fast, self.beta_slow))
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * num_pairs - 1)
        slowed = ((torch.arange(num_pairs) - first) / (last - first or 1e-3)).clamp(0, 1)
        return slowed * frequencies / self.factor + (1 - slowed) * frequencies

    def amplitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + self.mscale * growth) / (1 + self.mscale_all_dim * growth)
        return 1 + growth

    def _pair_turning(self, turns: float, num_pairs: int) -> float:
        """The fractional index of the pair that makes this many turns over the original context."""
        return num_pairs * math.log(self.original_max_position_embeddings / (2 * math.pi * turns), self.rope_theta)


_TYPES: dict[str, type[_Plain]] = {"default": _Plain, "linear": _Linear, "llama3": _Llama3, "yarn": _Yarn}
_ORIGINAL = "original_max_position_embeddings"
_IDLE_KEYS = ("rope_type", "type", "finetuned", _ORIGINAL)  # allowed beside any type's own


def read_rope(settings: dict[str, Any], hf_config: GqaConfig, device: torch.device) -> Rope:
    given = settings.get("rope_scaling") or {}
    name = str(given.get("rope_type") or given.get("type") or "default")
    if name not in _TYPES:
        raise StartupError(f"rope type {name!r} is not supported; use a checkpoint with one of {', '.join(_TYPES)}")
    if unknown := given.keys() - {*_TYPES[name].__struct_fields__, *_IDLE_KEYS}:
        raise StartupError(f"rope type {name!r} has no {', '.join(sorted(unknown))}; {REMEDY}")
    original = settings.get(_ORIGINAL) or given.get(_ORIGINAL) or settings["max_position_embeddings"]
    values = given | {"rope_theta": settings.get("rope_theta") or hf_config.default_theta, _ORIGINAL: original}
    scaling = parse(values, _TYPES[name], f"{name} rope parameters")
    frequencies = 1.0 / scaling.rope_theta ** (torch.arange(0, hf_config.head_size, 2) / hf_config.head_size)
    return Rope(scaling.stretch(frequencies).to(device), scaling.amplitude())
