"""Seeded random weights, made on the device that will hold them.

They must not flatter a benchmark or a test: codes are random and block scales vary, as in a trained checkpoint.
"""

import hashlib
import math

import torch
from torch import Tensor

from finback.models.weights import Part, Stored, Weights, part_shape
from finback_kernels.formats import from_e8m0

_E4M3_DEVIATION = 100.0
_E4M3_MAX = 448.0
_E8M0_BIAS = 127
_PIECE_ELEMENTS = 1 << 26  # bounds the temporary behind a large FP8 table
_MAX_WHOLE_ELEMENTS = 1 << 30  # a part of a larger tensor is drawn alone, so its values depend on the layout


class DummyWeights(Weights):
    """Holds every name. A tensor depends on the seed and its name alone, not on the order of reading or the rank."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed

    def fold(self, scales: list[tuple[Part, Part]]) -> bool:
        return False

    def read_into(self, target: Tensor, part: Part) -> None:
        """A large table is drawn in runs of rows, so that it is not held twice."""
        if math.prod(part.shape) <= _MAX_WHOLE_ELEMENTS:
            return super().read_into(target, part)
        for number, rows in enumerate(target.split(_MAX_WHOLE_ELEMENTS // target.shape[1])):
            name = f"{part.name} {part.span} {number}"
            rows.copy_(self.read(name, rows.shape, part.stored, rows.device, typical=part.typical))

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
        if part and math.prod(shape) > _MAX_WHOLE_ELEMENTS:
            return self.read(f"{name} {part}", part_shape(shape, part), stored, device, typical=typical)
        if part:
            return self.read(name, shape, stored, device, typical=typical)[part].clone()
        digest = hashlib.blake2b(f"{self._seed} {name}".encode(), digest_size=7).digest()
        generator = torch.Generator(device).manual_seed(int.from_bytes(digest))
        match stored:
            case Stored.GAIN:
                return torch.ones(shape, dtype=torch.bfloat16, device=device)
            case Stored.BIAS:
                return torch.zeros(shape, dtype=torch.bfloat16, device=device)
            case Stored.VALUES:
                return _normal(shape, typical, generator)
            case Stored.SCALES:
                return from_e8m0(self.read(name, shape, Stored.E8M0, device, typical=typical))
            case Stored.CHOICES:
                return torch.rand(shape[0], int(typical), generator=generator, device=device).topk(shape[1]).indices
            case Stored.E4M3:
                return _e4m3_codes(math.prod(shape), generator).view(shape)
            case Stored.E2M1_PAIRS:
                return _random_bytes(math.prod(shape), generator).view(shape)
            case Stored.E8M0:
                middle = _E8M0_BIAS + round(math.log2(typical))
                scales = torch.empty(shape, dtype=torch.uint8, device=device)
                return scales.random_(middle - 2, middle + 2, generator=generator)


def _normal(shape: tuple[int, ...], deviation: float, generator: torch.Generator) -> Tensor:
    values = torch.empty(shape, dtype=torch.bfloat16, device=generator.device)
    return values.normal_(0.0, deviation, generator=generator)


def _e4m3_codes(count: int, generator: torch.Generator) -> Tensor:
    codes = torch.empty(count, dtype=torch.float8_e4m3fn, device=generator.device)
    for piece in codes.split(_PIECE_ELEMENTS):
        piece.copy_(_normal((len(piece),), _E4M3_DEVIATION, generator).clamp_(-_E4M3_MAX, _E4M3_MAX))
    return codes.view(torch.uint8)


def _random_bytes(count: int, generator: torch.Generator) -> Tensor:
    """Drawn as whole 64-bit words, since a draw costs the same whatever its width."""
    words = torch.empty(-(-count // 8), dtype=torch.int64, device=generator.device)
    return words.random_(-(2**63), None, generator=generator).view(torch.uint8)[:count]
