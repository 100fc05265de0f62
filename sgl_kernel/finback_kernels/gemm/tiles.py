"""The weight layout of `tiled_gemm.cu`: fragment order, with the block scales folded in.

Outputs are padded to units of 128. A *record* holds one unit by 32 inputs. Thread t of a warpgroup owns the four
outputs from `t // 4 * 4` and the inputs `4 (t % 4) + 0..3` and `16 + 4 (t % 4) + 0..3`. A block's *shift* is how far
its exponent lies below the largest of its row. Sizes depend on the matrix's shape alone, and an output's bytes on its
own row alone, so any rows can be written again in place.

FP4: a word for each of the thread's outputs, then a byte for each output of the unit, 26 less its block's shift. A
word's nibbles hold the eight magnitudes in order; input i's sign is bit `8 (i % 4) + 7 - 4 (i // 4)`. The kernel widens
them to E5M2, which is exact. A block with a greater shift is below float32's precision in its row, and becomes zero.

FP8: two planes of 16 bytes a thread. Values are shifted down to their row's largest scale, which rounds only those
that become subnormal: for shifts up to 8, by at most 2^-10 of their block's range. A row with a greater shift keeps its
codes, and the kernel rescales its unit's sums from block to block. `Matrix.shifts` has a byte for each output and
record, or four records if they share their scales: 128 plus the shift in such a row, and 0 in the others. Of any other
unit the kernel reads only the first 128.
"""

import torch
from torch import Tensor

from finback_kernels.formats import (
    SCALE_BLOCK,
    Format,
    Layout,
    Matrix,
    Records,
    from_e2m1,
    from_e4m3,
    from_e8m0,
    to_e4m3,
)

UNIT = 128
FP8_RECORD_BYTES, FP4_RECORD_BYTES = UNIT * SCALE_BLOCK, UNIT * (SCALE_BLOCK // 2 + 1)
MAX_FP4_SHIFT, MAX_FOLDED_SHIFT = 26, 8
_MAX_KEPT_SHIFT = 63  # the rest is folded, so that rescaled sums stay inside float32's range
_RESCALED = 128
_FP4_ONE = 2.0**13  # what 1 is widened to in a row's largest block


def empty_tiles(
    format: Format, shape: tuple[int, int, int], device: torch.device, *, gated: bool, wide_blocks: bool = False
) -> Matrix:
    """Zeros [B, N, K]. A `gated` matrix has its two halves' rows interleaved; `wide_blocks` have 128 inputs."""
    count, num_outputs, num_inputs = shape
    is_fp8, records = format is Format.Q8, (count, -(-num_outputs // UNIT), num_inputs // SCALE_BLOCK)
    data = torch.zeros(*records, FP8_RECORD_BYTES if is_fp8 else FP4_RECORD_BYTES, dtype=torch.uint8, device=device)
    scales = data.new_zeros(count, records[1] * UNIT, dtype=torch.float32)
    shifts = data.new_zeros(*records[:2], records[2] // (4 if wide_blocks else 1), UNIT) if is_fp8 else None
    return Matrix(data, scales, Layout.TILES, format, num_outputs, num_inputs, gated, shifts)


def block_shifts(scales: Tensor, used: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's top exponent [N, 1] and each block's shift, from E8M0 scales. Only the `used` blocks count."""
    top = (scales * used).amax(-1, keepdim=True)
    return top, (top - scales) * used


def needs_rescaling(shifts: Tensor) -> Tensor:
    """Whether each FP8 row [N, 1] takes its unit through the kernel's slower loop."""
    return shifts.amax(-1, keepdim=True) > MAX_FOLDED_SHIFT


def write_tiles(tiles: Matrix, rows: Tensor, blocks: Records, factors: Tensor | float = 1.0) -> None:
    """Writes rows of codes with E8M0 scales, each times its factor. Row `b N + n` is output n of weight b."""
    index, output = rows // tiles.num_outputs, rows % tiles.num_outputs
    if tiles.gated:
        half = tiles.num_outputs // 2
        output = output % half * 2 + output // half
    unit, place = index * tiles.data.shape[1] + output // UNIT, output % UNIT
    sizes = blocks.codes.view(torch.int64) & (0x7F7F7F7F7F7F7F7F if tiles.format is Format.Q8 else 0x7777777777777777)
    top, shifts = block_shifts(blocks.scales, sizes.unflatten(1, (blocks.scales.shape[1], -1)).any(-1))
    write, one = (_write_fp8, 1.0) if tiles.format is Format.Q8 else (_write_fp4, _FP4_ONE)
    write(tiles, unit, place, blocks.codes, shifts)
    tiles.scales[index, output] = from_e8m0(top[:, 0]) * (1 / one) * factors


def _write_fp8(tiles: Matrix, unit: Tensor, place: Tensor, codes: Tensor, shifts: Tensor) -> None:
    assert tiles.shifts is not None
    is_rescaled = needs_rescaling(shifts)
    kept = shifts.clamp(max=_MAX_KEPT_SHIFT) * is_rescaled
    factors = from_e8m0(127 - (shifts - kept).clamp(max=127))
    values = from_e4m3(codes).unflatten(1, (-1, SCALE_BLOCK)).mul_(factors[..., None])
    words = to_e4m3(values).view(torch.int32).unflatten(2, (2, 4))  # row, record, input half, thread in the group
    # unit, record, product, group of four outputs, thread in the group, input half, row half
    records = tiles.data.flatten(0, 1).view(torch.int32).unflatten(2, (2, 32, 4, 2, 2))
    records[unit, :, place // 2 % 2, place // 4, :, :, place % 2] = words.mT
    stored = kept.unflatten(1, (tiles.shifts.shape[2], -1)).amax(2)  # records of zeros take any shift
    tiles.shifts.flatten(0, 1)[unit, :, place] = (_RESCALED + stored) * is_rescaled


def _sign_bit(index: int) -> int:
    return 8 * (index % 4) + 7 - 4 * (index // 4)


def _write_fp4(tiles: Matrix, unit: Tensor, place: Tensor, codes: Tensor, shifts: Tensor) -> None:
    codes = codes.unflatten(1, (shifts.shape[1], -1)) * (shifts <= MAX_FP4_SHIFT)[..., None]
    halves = codes.view(torch.int16).unflatten(2, (2, 4))  # row, record, input half, thread in the group
    words = halves.mT.flatten(2).view(torch.int32)
    moved = words & 0x77777777
    for index in range(8):
        moved |= (words >> (4 * index + 3) & 1) << _sign_bit(index)
    records = tiles.data.flatten(0, 1)
    # unit, record, group of four outputs, thread in the group, output
    records[..., :-UNIT].view(torch.int32).unflatten(2, (32, 4, 4))[unit, :, place // 4, :, place % 4] = moved
    records[..., -UNIT:][unit, :, place] = MAX_FP4_SHIFT - shifts.clamp(max=MAX_FP4_SHIFT)


def _fp8_values(records: Tensor, shifts: Tensor) -> Tensor:
    """[U, K / 32, 4096] to [U, 128, K / 32, 32]."""
    words = records.unflatten(-1, (2, 32, 4, 2, 2, 4)).permute(0, 3, 2, 6, 1, 5, 4, 7)
    values = from_e4m3(words.reshape(len(records), UNIT, -1, SCALE_BLOCK))
    factors = from_e8m0(127 - shifts.mT % _RESCALED).repeat_interleave(records.shape[1] // shifts.shape[1], -1)
    return values * factors[..., None]


def _fp4_values(records: Tensor) -> Tensor:
    """[U, K / 32, 2176] to [U, 128, K / 32, 32]."""
    moved = records[..., :-UNIT].contiguous().view(torch.int32)
    words = moved & 0x77777777
    for index in range(8):
        words |= (moved >> _sign_bit(index) & 1) << (4 * index + 3)
    halves = words.view(torch.int16).unflatten(-1, (32, 4, 4, 2)).permute(0, 2, 4, 1, 5, 3)
    values = from_e2m1(halves.reshape(len(records), UNIT, -1, SCALE_BLOCK // 4).view(torch.uint8))
    return values * (_FP4_ONE * from_e8m0(127 - MAX_FP4_SHIFT + records[..., -UNIT:].mT))[..., None]


def from_tiles(tiles: Matrix, index: int) -> Tensor:
    """Weight `index` as float32 [N, K], with its rows in the released order."""
    records = tiles.data[index]
    values = _fp4_values(records) if tiles.shifts is None else _fp8_values(records, tiles.shifts[index])
    rows = (values.reshape(-1, tiles.num_inputs) * tiles.scales[index][:, None])[: tiles.num_outputs]
    return rows.unflatten(0, (-1, 2)).transpose(0, 1).flatten(0, 1) if tiles.gated else rows
