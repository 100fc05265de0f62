"""A rank's share of a quantised weight, and the slots that put such weights into the rows of a matrix."""

import itertools
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from finback.errors import StartupError
from finback.models.slots import Slot
from finback.models.weights import Encoding, Part, Span, Stored
from finback_kernels.formats import SCALE_BLOCK, Format, Layout, Matrix, Records
from finback_kernels.matrices import UnfitScalesError, byte_scales, fold_scales, split_scales, write_rows

MXFP4 = Encoding(Format.Q4I, (1, SCALE_BLOCK))
NVFP4 = Encoding(Format.Q4C, (1, 16), Stored.E4M3, "weight_scale")  # and one global scale, `weight_scale_2`


def fp8(block: int) -> Encoding:
    """With an E8M0 scale for each square of this side."""
    return Encoding(Format.Q8, (block, block))


class Quantized(NamedTuple):
    """The share may cut through blocks, so unless a block lies in one row, `scales` is the whole tensor."""

    encoding: Encoding
    codes: Part
    scales: Part
    outputs: range  # this rank's
    inputs: range
    reorder: Callable[[Tensor], Tensor] | None = None  # of the rows
    global_scale: Part | None = None

    @property
    def parts(self) -> tuple[Part, ...]:
        return (self.codes, self.scales, self.global_scale) if self.global_scale else (self.codes, self.scales)

    @property
    def has_wide_blocks(self) -> bool:
        return not any(size % 128 for size in (self.encoding.block[1], self.inputs.start, self.inputs.stop))

    def records(self, codes: Tensor, scales: Tensor) -> Records:
        """Rows with their own scales, from the parts of one weight like this one, or a stack of them."""
        if not self.scales.span and self.encoding.block not in (MXFP4.block, NVFP4.block):
            (height, width), device = self.encoding.block, scales.device
            rows = torch.arange(self.outputs.start, self.outputs.stop, device=device) // height
            columns = torch.arange(self.inputs.start, self.inputs.stop, SCALE_BLOCK, device=device) // width
            scales = scales.index_select(-1, columns).index_select(-2, rows)
        rows_of = (part.flatten(0, -2) for part in (codes, scales.float() if scales.is_floating_point() else scales))
        return Records(*(map(self.reorder, rows_of) if self.reorder else rows_of))


def stack(tensors: list[Tensor]) -> Tensor:
    return tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)


def matrix_slots(matrix: Matrix, weights: list[Quantized]) -> list[Slot]:
    """For weights whose rows follow each other. Neighbours of one shape share a slot, and so the kernels that write."""
    slots, first_row = [], 0
    for _, group in itertools.groupby(weights, _geometry):
        alike = list(group)
        write = _write_nvfp4 if alike[0].encoding == NVFP4 else _write
        slots.append(Slot(tuple(weight.parts for weight in alike), partial(write, matrix, first_row, alike), matrix))
        first_row += len(alike) * len(alike[0].outputs)
    return slots


def recoding_slot(matrix: Matrix, values: Part) -> Slot:
    """For an FP8 weight that a converter has multiplied out. Its codes are found again, and nothing is rounded."""

    def write(given: dict[int, list[Tensor]]) -> None:
        (weight,) = given[0]
        records = Format.Q8.encode(weight)
        if not torch.equal(Format.Q8.decode(records), weight.float()):
            raise StartupError(
                f"tensor {values.name} has no scales, and values that FP8 would round; finback multiplies it in FP8, "
                "so use a checkpoint in which it is quantised"
            )
        write_rows(matrix, torch.arange(len(weight), device=weight.device), records)

    return Slot(((values,),), write, matrix)


def _geometry(weight: Quantized) -> tuple[Hashable | Span, ...]:
    return weight.encoding, weight.codes.shape, weight.codes.span, weight.reorder


def _rows(matrix: Matrix, first_row: int, num_rows: int, numbers: Iterable[int]) -> Tensor:
    starts = torch.tensor([first_row + number * num_rows for number in numbers], device=matrix.data.device)
    return (starts[:, None] + torch.arange(num_rows, device=starts.device)).flatten()


def _write_nvfp4(matrix: Matrix, first_row: int, alike: list[Quantized], given: dict[int, list[Tensor]]) -> None:
    rows = _rows(matrix, first_row, len(alike[0].outputs), given)
    codes, scales, global_scales = (stack(list(each)) for each in zip(*given.values(), strict=True))
    if matrix.global_scales is not None:
        write_rows(matrix, rows, alike[0].records(codes, scales))
        matrix.global_scales.view(-1)[rows] = global_scales.float().repeat_interleave(codes.shape[1])
    elif (folded := fold_scales(scales, global_scales[:, None, None])) is not None:
        write_rows(matrix, rows, alike[0].records(codes, folded))
    else:
        unfit = next(alike[number] for number, parts in given.items() if fold_scales(*parts[1:]) is None)
        raise StartupError(
            f"tensor {unfit.scales.name} holds scales that do not fold to MXFP4, unlike those that the server started "
            "with, and its matrix's layout would round them; start a server from these weights"
        )


def _write(matrix: Matrix, first_row: int, alike: list[Quantized], given: dict[int, list[Tensor]]) -> None:
    rows = _rows(matrix, first_row, len(alike[0].outputs), given)
    codes, scales = (stack(list(each)) for each in zip(*given.values(), strict=True))
    try:
        write_rows(matrix, rows, alike[0].records(codes, scales))
    except UnfitScalesError:
        convert = split_scales if matrix.layout is Layout.TILES else byte_scales
        unfit = next(alike[number] for number, parts in given.items() if convert(parts[1].float()) is None)
        raise StartupError(
            f"tensor {unfit.scales.name} holds scales that are not powers of two, unlike those that the server started "
            "with, and its matrix's layout would round them; start a server from these weights"
        ) from None
