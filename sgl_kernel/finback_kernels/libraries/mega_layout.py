"""`Layout.MEGA`: FP4 experts in the order that DeepGEMM's MegaMoE reads. It holds the released bytes, and no more.

Gate and up rows alternate in eights. Scales are [B, K / 128, N, 4], and within each 128 of their rows, row 32i + j
lies at 4j + i. Rows are written in place, so these weights can be updated under graphs like any others.
"""

import torch
from torch import Tensor

from finback_kernels.formats import Format, Layout, Matrix, Records

_RUN, _TILE = 8, 128


def fits(hidden_size: int, width: int, num_held: int, num_ranks: int) -> bool:
    return hidden_size % 512 == width % _TILE == 0 and num_held <= 512 and num_held * num_ranks <= 2048


def empty_matrix(shape: tuple[int, int, int], device: torch.device, gated: bool) -> Matrix:
    count, num_outputs, num_inputs = shape
    data = torch.empty(count, num_outputs, num_inputs // 2, dtype=torch.uint8, device=device)
    scales = data.new_empty(count, num_inputs // _TILE, num_outputs, 4)
    return Matrix(data, scales, Layout.MEGA, Format.Q4I, num_outputs, num_inputs, gated)


def _places(matrix: Matrix, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Where these outputs' codes are, and their scales."""
    places = outputs
    if matrix.gated:
        half, own = outputs // (matrix.num_outputs // 2), outputs % (matrix.num_outputs // 2)
        places = (own // _RUN * 2 + half) * _RUN + own % _RUN
    return places, places // _TILE * _TILE + places % 32 * 4 + places % _TILE // 32


def write_rows(matrix: Matrix, rows: Tensor, blocks: Records) -> None:
    """See `matrices.write_rows`. The scales are E8M0."""
    experts, (code_rows, scale_rows) = rows // matrix.num_outputs, _places(matrix, rows % matrix.num_outputs)
    matrix.data.view(torch.int64)[experts, code_rows] = blocks.codes.view(torch.int64)
    scale_words(matrix)[experts, scale_rows] = blocks.scales.contiguous().view(torch.int32)


def read_rows(matrix: Matrix, index: int) -> Records:
    """Expert `index` as released."""
    code_rows, scale_rows = _places(matrix, torch.arange(matrix.num_outputs, device=matrix.data.device))
    return Records(matrix.data[index, code_rows], matrix.scales[index].transpose(0, 1)[scale_rows].flatten(1))


def scale_words(matrix: Matrix) -> Tensor:
    """int32 [B, N, K / 128], with N as the fastest axis."""
    return matrix.scales.view(torch.int32)[..., 0].mT


def from_blocks(matrix: Matrix, gated: bool) -> Matrix:
    """A copy of FP4 experts that lie as released."""
    count, device = len(matrix.data), matrix.data.device
    copy = empty_matrix((count, matrix.num_outputs, matrix.num_inputs), device, gated)
    rows = torch.arange(count * matrix.num_outputs, device=device)
    write_rows(copy, rows, Records(matrix.data.flatten(0, 1), matrix.scales.flatten(0, 1)))
    return copy
