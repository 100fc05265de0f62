"""V3.2's own formats: FP8 weights under float32 block scales, and float32 norms."""

from dataclasses import dataclass

import torch
from torch import Tensor

from finback.models.weight_loader import WeightLoader
from finback.models.weights import Stored
from finback_kernels.formats import SCALE_BLOCK, Records


@dataclass(frozen=True)
class Fp8Reader:
    block: tuple[int, int]  # the outputs and inputs under one stored scale

    def __call__(self, loader: WeightLoader, name: str, num_outputs: int, num_inputs: int) -> Records:
        """A rank's share of a weight, with a scale for every 32 inputs of a row. The share may cut stored blocks."""
        name, shape, device = f"{loader.prefix}{name}.weight", (num_outputs, num_inputs), loader.device
        part = tuple(share.span(size) for share, size in zip(loader.shares, shape, strict=False))
        is_whole = all(share.size == 1 for share in loader.shares)
        codes = loader.weights.read(name, shape, Stored.E4M3, device, part=() if is_whole else part)
        grid = tuple(-(-size // block) for size, block in zip(shape, self.block, strict=True))
        scales = loader.weights.read(f"{name}_scale_inv", grid, Stored.SCALES, device, typical=num_inputs**-0.5 / 200)
        if scales.is_meta:  # where indexing is slow enough to cost `finback plan` a minute
            return Records(codes, scales.new_empty(len(codes), codes.shape[1] // SCALE_BLOCK, dtype=torch.float32))
        rows = torch.arange(part[0].start, part[0].stop, device=device) // self.block[0]
        columns = torch.arange(part[1].start, part[1].stop, SCALE_BLOCK, device=device) // self.block[1]
        return Records(codes, scales.float()[rows[:, None], columns])


def read_gain(loader: WeightLoader, name: str, width: int) -> Tensor:
    """A norm's weight, which stays float32 whatever the activations are."""
    return loader.float32(f"{name}.weight", width, stored=Stored.GAIN)
