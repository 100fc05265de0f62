"""Allocates a model's weights in the form that the ops take, and declares which tensors of a checkpoint fill them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from finback.errors import StartupError
from finback.models.quantized import MXFP4, NVFP4, Quantized, fp8, matrix_slots, recoding_slot
from finback.models.slots import Slot, Slots
from finback.models.weights import Catalog, Encoding, Part, Stored
from finback.parallel.groups import WHOLE, Ranks, Share
from finback_kernels import matrices
from finback_kernels.formats import SCALE_BLOCK, Layout, Matrix

Convert = Callable[..., Tensor]  # from the parts as they are stored


@dataclass(frozen=True)
class Allocator:
    """For the tensors below one name prefix. Dummy weights are sized so that a layer keeps its input's scale.

    Sizes are always the whole tensor's. After `split`, each method allocates one rank's share of it. What it returns
    has no values yet, so a model must not compute with it: whatever is derived from a weight goes through `place`.
    """

    catalog: Catalog
    slots: Slots
    device: torch.device
    dtype: torch.dtype
    ranks: Ranks
    quantize: bool  # whether the run-time quantisers are on
    prefix: str = ""
    shares: tuple[Share, Share, Share] = (WHOLE, WHOLE, WHOLE)  # by axis
    encoding: Encoding = fp8(SCALE_BLOCK)  # noqa: RUF009 (it is immutable)
    num_redundant_experts: int | None = None  # None if experts stay where they are loaded
    agree: Callable[[bool], bool] = bool  # whether what this rank's scales allow may decide a matrix's layout
    layout: Layout | None = None  # of quantised matrices, if not the device's own

    @property
    def layer(self) -> int | None:
        """The number of the prefix's layer. V3.2's drafter follows its last layer, and other drafters have none."""
        match = re.match(r"(?:model\.)?layers\.(\d+)\.", self.prefix)
        return int(match[1]) if match else None

    def below(self, name: str) -> "Allocator":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def split(self, share: Share, axis: int = 0) -> "Allocator":
        """Cuts each tensor and its block scales along `axis`: for a linear layer 0 is the outputs and 1 the inputs."""
        first, second, third = (share if index == axis else old for index, old in enumerate(self.shares))
        return replace(self, shares=(first, second, third))

    def encoded(self, encoding: Encoding) -> "Allocator":
        return replace(self, encoding=encoding)

    def holds(self, name: str) -> bool:
        return self.prefix + name in self.catalog

    def type_of(self, name: str) -> str | None:
        return self.catalog.type_of(self.prefix + name)

    def part(
        self, name: str, *shape: int, stored: Stored = Stored.VALUES, typical: float | None = None, even: bool = True
    ) -> Part:
        """If the split need not be `even`, the last ranks' parts are short."""
        whole = Part(self.prefix + name, shape, stored, (), typical or shape[-1] ** -0.5)
        if all(share.size == 1 for share in self.shares):
            return whole
        axes = list(zip(self.shares, shape, strict=False))
        if even and any(size % share.size for share, size in axes):
            raise StartupError(f"tensor {whole.name} of shape {list(shape)} does not divide over the ranks; use fewer")
        return whole._replace(span=tuple(share.span(size) for share, size in axes))

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def place(self, target: Tensor, *parts: Part, convert: Convert = lambda tensor: tensor) -> Tensor:
        """Declares that `target`, which may be a view, holds what `convert` makes of the parts. Returns it."""

        def write(given: dict[int, list[Tensor]]) -> None:
            target.copy_(convert(*given[0]))

        self.slots.declared.append(Slot((parts,), write, target))
        return target

    def place_each(self, targets: Tensor, parts: list[Part]) -> None:
        """One part for each index of the first axis, such as a layer's experts. They are read side by side."""

        def write(given: dict[int, list[Tensor]]) -> None:
            for number, (tensor,) in given.items():
                targets[number].copy_(tensor)

        self.slots.declared.append(Slot(tuple((part,) for part in parts), write, targets))

    def place_table(self, table: Tensor, part: Part) -> None:
        """For packed rows that are too many to be held twice. `table` may be in host memory."""
        self.place(table, part)
        self.slots.declared[-1] = self.slots.declared[-1]._replace(is_table=True)

    def joined(self, parts: list[Part], axis: int = 0) -> Tensor:
        """The parts one after another along `axis`."""
        shape, sizes = list(parts[0].own_shape), [part.own_shape[axis] for part in parts]
        shape[axis] = sum(sizes)
        whole = self.empty(*shape)
        for target, part in zip(whole.split(sizes, axis), parts, strict=True):
            self.place(target, part)
        return whole

    def values(self, name: str, *shape: int) -> Tensor:
        return self._plain(self.part(name, *shape), self.dtype)

    def gain(self, name: str, *shape: int) -> Tensor:
        return self._plain(self.part(name, *shape, stored=Stored.GAIN), self.dtype)

    def float32(self, name: str, *shape: int, stored: Stored = Stored.VALUES) -> Tensor:
        return self._plain(self.part(name, *shape, stored=stored), torch.float32)

    def choices(self, name: str, num_rows: int, num_chosen: int, bound: int) -> Tensor:
        """An int32 table whose rows each hold different ids below `bound`."""
        part = self.part(name, num_rows, num_chosen, stored=Stored.CHOICES, typical=bound)

        def checked(table: Tensor) -> Tensor:
            if not (table.min() >= 0) & (table.max() < bound) & table.sort().values.diff().all():
                raise StartupError(
                    f"tensor {part.name} repeats an id in a row, or has one outside 0 to {bound - 1}; "
                    "check that config.json describes these weights"
                )
            return table

        return self.place(self.empty(*part.own_shape, dtype=torch.int32), part, convert=checked)

    def quantized(self, name: str, num_outputs: int, num_inputs: int) -> Quantized:
        """Describes a weight in this allocator's `encoding`, for `matrix`."""
        encoding, is_fp8 = self.encoding, self.encoding.format.is_fp8
        stored, width = (Stored.E4M3, num_inputs) if is_fp8 else (Stored.E2M1_PAIRS, num_inputs // 2)
        codes = self.part(f"{name}.weight", num_outputs, width, stored=stored)._replace(encoding=encoding)
        if num_inputs // SCALE_BLOCK % self.shares[1].size:
            raise StartupError(f"the inputs of {self.prefix}{name} do not divide over the ranks in 32s; use fewer")
        grid = -(-num_outputs // encoding.block[0]), -(-num_inputs // encoding.block[1])
        is_cut = codes.span and encoding.block in (MXFP4.block, NVFP4.block)
        span = (codes.span[0], self.shares[1].span(grid[1])) if is_cut else ()
        typical = num_inputs**-0.5 / (200 if is_fp8 else 6)
        scales = Part(f"{self.prefix}{name}.{encoding.scales_name}", grid, encoding.scales, span, typical)
        outputs = range(num_outputs)[self.shares[0].span(num_outputs)]
        weight = Quantized(encoding, codes, scales, outputs, range(num_inputs)[self.shares[1].span(num_inputs)])
        if encoding == NVFP4:
            return weight._replace(global_scale=Part(f"{scales.name}_2", (), Stored.SCALES, (), typical / 100))
        return weight

    def matrix(self, weights: list[Quantized], count: int = 1, gated: bool = False) -> Matrix:
        """Stacks the rows of `weights` and cuts them into `count` equal weights."""
        encoding, layout = weights[0].encoding, self._layout()
        float_scales, scales = encoding.scales is Stored.SCALES, [each.scales for each in weights]
        if layout is Layout.BLOCKS and float_scales:
            float_scales = not self.agree(self.catalog.fit_bytes(scales))
        elif layout is Layout.TILES and float_scales and not self.agree(self.catalog.fit_tiles(scales)):
            layout = Layout.BLOCKS
        format = encoding.format
        if encoding == NVFP4 and layout is not Layout.VALUES:
            folds = self.catalog.fold([(each.scales, each.global_scale) for each in weights if each.global_scale])
            format, layout = (MXFP4.format, layout) if self.agree(folds) else (format, Layout.BLOCKS)
        matrix = matrices.empty_matrix(
            layout,
            format,
            (count, sum(len(weight.outputs) for weight in weights) // count, len(weights[0].inputs)),
            self.dtype,
            self.device,
            gated=gated,
            float_scales=float_scales,
            wide_blocks=all(weight.has_wide_blocks for weight in weights),
        )
        self.slots.declared += matrix_slots(matrix, weights)
        return matrix

    def linear(self, name: str, num_outputs: int, num_inputs: int, num_groups: int = 1) -> Matrix:
        return self.matrix([self.quantized(name, num_outputs, num_inputs)], self.shares[0].block(num_groups))

    def recoded(self, name: str, num_outputs: int, num_inputs: int, num_groups: int) -> Matrix:
        """`linear`, for an FP8 weight that some checkpoints store multiplied out, without scales."""
        stored = self.type_of(f"{name}.weight")
        if stored not in Stored.VALUES.types if stored else self.holds(f"{name}.scale"):
            return self.linear(name, num_outputs, num_inputs, num_groups)
        values, count = self.part(f"{name}.weight", num_outputs, num_inputs), self.shares[0].block(num_groups)
        shape = count, values.own_shape[0] // count, values.own_shape[1]
        matrix = matrices.empty_matrix(self._layout(), self.encoding.format, shape, self.dtype, self.device)
        self.slots.declared.append(recoding_slot(matrix, values))
        return matrix

    def dequantized(self, name: str, num_outputs: int, num_inputs: int) -> Tensor:
        """A quantised weight that is kept in the model's dtype."""
        weight = self.quantized(name, num_outputs, num_inputs)

        def decode(codes: Tensor, scales: Tensor) -> Tensor:
            return weight.encoding.format.decode(weight.records(codes, scales))

        target = self.empty(len(weight.outputs), len(weight.inputs))
        return self.place(target, weight.codes, weight.scales, convert=decode)

    def _layout(self) -> Layout:
        layout = matrices.choose_layout(self.dtype, self.device)
        return layout if layout is Layout.VALUES else self.layout or self.catalog.planned_layout or layout

    def _plain(self, part: Part, dtype: torch.dtype) -> Tensor:
        return self.place(self.empty(*part.own_shape, dtype=dtype), part)
