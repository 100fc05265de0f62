"""Reads a DeepSeek checkpoint's tensors by name, in the form that the ops take."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from finback.config import Config
from finback.errors import StartupError
from finback.models.packing import Packer
from finback.models.weights import BATCH_SIZE, Result, Stored, Weights
from finback.parallel.groups import ALONE, WHOLE, Ranks, Share
from finback_kernels.formats import SCALE_BLOCK, Format, Matrix, Records
from finback_kernels.matrices import prepare_matrix


@dataclass(frozen=True)
class WeightLoader:
    """The tensors below one name prefix. Dummy weights are sized so that a layer keeps its input's scale.

    Sizes are always the whole tensor's. After `split`, each method reads and returns one rank's share of it.
    """

    weights: Weights
    device: torch.device
    dtype: torch.dtype
    packer: Packer
    prefix: str = ""
    ranks: Ranks = ALONE
    shares: tuple[Share, Share, Share] = (WHOLE, WHOLE, WHOLE)  # by axis
    padded: bool = False
    fp8_block: int = SCALE_BLOCK  # an FP8 weight has a scale for each square of this side

    @classmethod
    def open(
        cls, config: Config, weights: Weights, device: torch.device, ranks: Ranks, fp8_block: int = SCALE_BLOCK
    ) -> "WeightLoader":
        dtype = torch.float32 if config.dtype == "float32" else torch.bfloat16
        return cls(weights, device, dtype, Packer(device), ranks=ranks, fp8_block=fp8_block)

    def below(self, name: str) -> "WeightLoader":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def split(self, share: Share, axis: int = 0, *, padded: bool = False) -> "WeightLoader":
        """Cuts each tensor, and its block scales, along `axis`: for a linear layer 0 is the outputs and 1 the inputs.

        The axis must divide evenly, unless it is `padded` with zeros.
        """
        first, second, third = (share if index == axis else old for index, old in enumerate(self.shares))
        return replace(self, shares=(first, second, third), padded=padded)

    def each(self, read: Callable[[str], Result], names: list[str]) -> list[Result]:
        """Reads many weights of one shape side by side, such as a layer's experts. `read` takes one of `names`."""
        results = []
        for start in range(0, len(names), BATCH_SIZE):
            batch = names[start : start + BATCH_SIZE]
            self.weights.share([self.prefix + name for name in batch], self.shares[0])
            results += self.weights.map(read, batch)
        return results

    def gain(self, name: str, *shape: int) -> Tensor:
        return self._read(name, shape, Stored.GAIN).to(self.dtype)

    def values(self, name: str, *shape: int, typical: float | None = None) -> Tensor:
        return self._read(name, shape, Stored.VALUES, typical or shape[-1] ** -0.5).to(self.dtype)

    def float32(self, name: str, *shape: int, stored: Stored = Stored.VALUES) -> Tensor:
        return self._read(name, shape, stored, shape[-1] ** -0.5).float()

    def fp8(self, name: str, num_outputs: int, num_inputs: int) -> Records:
        """An FP8 weight, with a scale for every 32 inputs of each row. A rank's share may cut through blocks."""
        codes = self._read(f"{name}.weight", (num_outputs, num_inputs), Stored.E4M3)
        block, num_scales, whole = self.fp8_block, num_inputs // SCALE_BLOCK, replace(self, shares=(WHOLE,) * 3)
        shape = (-(-num_outputs // block), -(-num_inputs // block))
        scales = whole._read(f"{name}.scale", shape, Stored.E8M0, num_inputs**-0.5 / 200)
        if num_scales % self.shares[1].size:
            raise StartupError(f"the inputs of {self.prefix}{name} do not divide over the ranks in 32s; use fewer")
        scales = scales.repeat_interleave(block // SCALE_BLOCK, 1)[:, self.shares[1].span(num_scales)]
        return Records(codes, scales.repeat_interleave(block, 0)[self.shares[0].span(num_outputs)])

    def choices(self, name: str, num_rows: int, num_chosen: int, bound: int) -> Tensor:
        """An int32 table whose rows each hold different ids below `bound`."""
        table = self._read(name, (num_rows, num_chosen), Stored.CHOICES, bound)
        if not table.is_meta and not int((table.min() >= 0) & (table.max() < bound) & table.sort().values.diff().all()):
            raise StartupError(
                f"tensor {self.prefix}{name} repeats an id in a row, or has one outside 0 to {bound - 1}; "
                "check that config.json describes these weights"
            )
        return table.int()

    def fp4(self, name: str, num_outputs: int, num_inputs: int) -> Records:
        codes = self._read(f"{name}.weight", (num_outputs, num_inputs // 2), Stored.E2M1_PAIRS)
        shape = (num_outputs, num_inputs // SCALE_BLOCK)
        return Records(codes, self._read(f"{name}.scale", shape, Stored.E8M0, num_inputs**-0.5 / 6))

    def matrix(self, parts: list[Records], format: Format = Format.Q8, count: int = 1, gated: bool = False) -> Matrix:
        """Stacks the rows of `parts` and cuts them into `count` equal weights."""
        stacked = (torch.cat(pieces).unflatten(0, (count, -1)) for pieces in zip(*parts, strict=True))
        matrix = prepare_matrix(Records(*stacked), format, self.dtype, gated=gated)
        self.packer.move(matrix)
        return matrix

    def linear(self, name: str, num_outputs: int, num_inputs: int, num_groups: int = 1) -> Matrix:
        return self.matrix([self.fp8(name, num_outputs, num_inputs)], count=-(-num_groups // self.shares[0].size))

    def _read(self, name: str, shape: tuple[int, ...], stored: Stored, typical: float = 1.0) -> Tensor:
        name = self.prefix + name
        if all(share.size == 1 for share in self.shares):
            return self.weights.read(name, shape, stored, self.device, typical=typical)
        axes = list(zip(self.shares, shape, strict=False))
        if not self.padded and any(size % share.size for share, size in axes):
            raise StartupError(f"tensor {name} of shape {list(shape)} does not divide over the ranks; use fewer")
        part = tuple(share.span(size) for share, size in axes)
        own = self.weights.read(name, shape, stored, self.device, typical=typical, part=part)
        if not self.padded:
            return own.contiguous()
        block = own.new_zeros([share.block(size) for share, size in axes])
        block[tuple(map(slice, own.shape))] = own
        return block
