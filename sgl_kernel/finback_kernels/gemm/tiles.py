"""The weight layout of `tiled_gemm.cu`: fragment order, with the block scales folded in.

Outputs are padded to units of 128. A *record* holds one unit by 32 inputs. Thread t of a warpgroup owns the four
outputs from `t // 4 * 4` and the inputs `4 (t % 4) + 0..3` and `16 + 4 (t % 4) + 0..3`. A block's *shift* is how far
its exponent lies below the largest of its row.

FP4: a word for each of the thread's outputs, then a byte for each output of the unit, 26 less its block's shift. A
word's nibbles hold the eight magnitudes in order; input i's sign is bit `8 (i % 4) + 7 - 4 (i // 4)`. The kernel widens
them to E5M2, which is exact. A block with a greater shift is below float32's precision in its row, and becomes zero.

FP8: two planes of 16 bytes a thread. Values are shifted down to their row's largest scale, which rounds only those
that become subnormal: for shifts up to 8, by at most 2^-10 of their block's range. A unit with a greater shift keeps
its codes, and the kernel rescales its sums from block to block. If a matrix has such a unit, each of its records ends
in a byte for each output: 128 plus the shift in such a unit, and 0 in the others.
"""

import torch
from torch import Tensor

from finback_kernels.formats import SCALE_BLOCK, Format, Layout, Matrix, from_e2m1, from_e4m3, from_e8m0, to_e4m3

UNIT = 128
FP8_RECORD_BYTES, FP4_RECORD_BYTES = UNIT * SCALE_BLOCK, UNIT * (SCALE_BLOCK // 2 + 1)
MAX_FP4_SHIFT, MAX_FOLDED_SHIFT = 26, 8
_MAX_KEPT_SHIFT = 63  # the rest is folded, so that rescaled sums stay inside float32's range
_RESCALED = 128
_FP4_ONE = 2.0**13  # what 1 is widened to in a row's largest block
_CHUNK_BYTES = 1 << 27  # repacked at a time, to bound the temporaries


def _shifts(codes: Tensor, scales: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """Each row's top exponent [..., N, 1] and each block's shift. Blocks of zeros do not count."""
    sizes = codes.view(torch.int64) & (0x7F7F7F7F7F7F7F7F if format is Format.Q8 else 0x7777777777777777)
    used = sizes.unflatten(-1, (scales.shape[-1], -1)).any(-1)
    top = (scales * used).amax(-1, keepdim=True)
    return top, (top - scales) * used


def _chunks(matrix: Matrix) -> list[tuple[Tensor, Tensor]]:
    count = max(_CHUNK_BYTES // matrix.data[0].numel(), 1)
    return list(zip(matrix.data.split(count), matrix.scales.split(count), strict=True))


def _needs_rescaling(matrix: Matrix) -> bool:
    spans = [_shifts(codes, scales, matrix.format)[1].max() for codes, scales in _chunks(matrix)]
    return int(torch.stack(spans).max()) > MAX_FOLDED_SHIFT


def rescales(tiles: Matrix) -> bool:
    return tiles.data.shape[-1] > FP8_RECORD_BYTES


def _fp8_records(codes: Tensor, shifts: Tensor) -> Tensor:
    """[U, 128, K] to [U, K / 32, 4096]."""
    values = from_e4m3(codes).unflatten(-1, (-1, SCALE_BLOCK)).mul_(from_e8m0(127 - shifts.clamp(max=127))[..., None])
    # unit, group of four outputs, product, row half, record, input half, thread in the group
    words = to_e4m3(values).view(torch.int32).view(len(codes), 32, 2, 2, -1, 2, 4)
    return words.permute(0, 4, 2, 1, 6, 5, 3).contiguous().flatten(2).view(torch.uint8)


def _rescaled_fp8_records(codes: Tensor, shifts: Tensor) -> Tensor:
    """[U, 128, K] to [U, K / 32, 4224]."""
    is_wide = shifts.amax((1, 2), keepdim=True) > MAX_FOLDED_SHIFT
    kept = shifts.clamp(max=_MAX_KEPT_SHIFT) * is_wide
    return torch.cat([_fp8_records(codes, shifts - kept), ((_RESCALED + kept) * is_wide).mT], -1)


def _sign_bit(index: int) -> int:
    return 8 * (index % 4) + 7 - 4 * (index // 4)


def _fp4_records(codes: Tensor, shifts: Tensor) -> Tensor:
    """[U, 128, K / 2] to [U, K / 32, 2176]."""
    codes = codes.unflatten(-1, (shifts.shape[-1], -1)) * (shifts <= MAX_FP4_SHIFT)[..., None]
    # unit, group of four outputs, output, record, input half, thread in the group
    halves = codes.view(torch.int16).view(len(codes), 32, 4, -1, 2, 4)
    words = halves.permute(0, 3, 1, 5, 2, 4).contiguous().flatten(2).view(torch.int32)
    moved = words & 0x77777777
    for index in range(8):
        moved |= (words >> (4 * index + 3) & 1) << _sign_bit(index)
    return torch.cat([moved.view(torch.uint8), MAX_FP4_SHIFT - shifts.clamp(max=MAX_FP4_SHIFT).mT], -1)


def to_tiles(matrix: Matrix, *, gated: bool) -> Matrix:
    """Repacks a matrix of blocks with E8M0 scales. A `gated` one has its two halves' rows interleaved."""
    pack, factor = _fp4_records, 1 / _FP4_ONE
    if matrix.format is Format.Q8:
        pack, factor = _rescaled_fp8_records if _needs_rescaling(matrix) else _fp8_records, 1.0
    records, row_scales = [], []
    for chunk in _chunks(matrix):
        if gated:
            chunk = tuple(part.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2) for part in chunk)
        codes, scales = (torch.nn.functional.pad(part, (0, 0, 0, -matrix.num_outputs % UNIT)) for part in chunk)
        top, shifts = _shifts(codes, scales, matrix.format)
        units = pack(*(part.reshape(-1, UNIT, part.shape[-1]) for part in (codes, shifts)))
        records.append(units.unflatten(0, (len(codes), -1)))
        row_scales.append(from_e8m0(top[..., 0]) * factor)
    return matrix._replace(data=torch.cat(records), scales=torch.cat(row_scales), layout=Layout.TILES, gated=gated)


def _fp8_values(records: Tensor) -> Tensor:
    """[U, K / 32, 4096 or 4224] to [U, 128, K / 32, 32]."""
    words = records[..., :FP8_RECORD_BYTES].unflatten(-1, (2, 32, 4, 2, 2, 4)).permute(0, 3, 2, 6, 1, 5, 4, 7)
    values = from_e4m3(words.reshape(len(records), UNIT, -1, SCALE_BLOCK))
    shifts = records[..., FP8_RECORD_BYTES:].mT % _RESCALED
    return values * from_e8m0(127 - shifts)[..., None] if shifts.numel() else values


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
    values = (_fp8_values if tiles.format is Format.Q8 else _fp4_values)(tiles.data[index])
    rows = (values.reshape(-1, tiles.num_inputs) * tiles.scales[index][:, None])[: tiles.num_outputs]
    return rows.unflatten(0, (-1, 2)).transpose(0, 1).flatten(0, 1) if tiles.gated else rows


def empty_tiles(matrix: Matrix) -> Matrix:
    """The shapes that `to_tiles` would give a matrix that needs no rescaling."""
    count, num_units = len(matrix.data), -(-matrix.num_outputs // UNIT)
    record_bytes = FP8_RECORD_BYTES if matrix.format is Format.Q8 else FP4_RECORD_BYTES
    records = matrix.data.new_empty(count, num_units, matrix.num_inputs // SCALE_BLOCK, record_bytes, dtype=torch.uint8)
    scales = records.new_empty(count, num_units * UNIT, dtype=torch.float32)
    return matrix._replace(data=records, scales=scales, layout=Layout.TILES)
