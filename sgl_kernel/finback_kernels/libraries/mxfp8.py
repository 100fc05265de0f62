"""FP8 linear layers of many rows, by flashinfer's CuTe DSL kernel.

It reads the weight's codes as they lie. It wants scales in tiles of 128 rows by 4, which each call makes anew: they are
a thirty-second of the weight, and so the weight is held once and can be overwritten under graphs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback_kernels.formats import Format, Matrix, Rows
from finback_kernels.gemm.tilings import Lists
from finback_kernels.gpu.common import launch_options, pdl_wait_and_trigger
from finback_kernels.gpu.pairs import to_e8m0
from finback_kernels.libraries import entries

_LEAST_TOKENS = 512  # from here a product is bound by arithmetic, not by reading its weight
_TILE = 128  # rows, and inputs: a word of four scales
_BLOCK_WORDS = 8


@triton.jit(do_not_specialize=["num_rows"])
def _tile_scales_kernel(
    scales: tl.tensor, tiles: tl.tensor, num_rows: int, WORDS: tl.constexpr, BY_ROW: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """`scales` has a word for each 128 inputs or, with BY_ROW, one power of two a row. Row 32i + j goes to 4j + i."""
    place, word = tl.arange(0, 128)[None, :], tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    row = tl.minimum(tl.program_id(0) * 128 + place % 4 * 32 + place // 4, num_rows - 1)
    pdl_wait_and_trigger()
    if BY_ROW:
        words = to_e8m0(tl.load(scales + row)).to(tl.int32) * 0x01010101
    else:
        words = tl.load(scales + row * WORDS + word, word < WORDS)
    tl.store(tiles + (tl.program_id(0) * WORDS + word) * 128 + place, words, word < WORDS)


def fits(weight: Matrix, num_tokens: int, lists: Lists | None, limit: float | None) -> bool:
    """One plain FP8 weight with E8M0 scales."""
    is_plain = lists is None and limit is None and len(weight.data) == 1
    is_mxfp8 = weight.format is Format.Q8 and weight.scales.dtype == torch.uint8
    has_tiles = weight.num_inputs % _TILE == weight.num_outputs % _TILE == 0
    return is_plain and is_mxfp8 and has_tiles and num_tokens >= _LEAST_TOKENS


def _tiled(scales: Tensor, num_words: int) -> Tensor:
    tiles = scales.new_empty(triton.cdiv(len(scales), _TILE), num_words, _TILE, dtype=torch.int32)
    _tile_scales_kernel[len(tiles), triton.cdiv(num_words, _BLOCK_WORDS)](
        scales, tiles, len(scales), num_words, scales.is_floating_point(), _BLOCK_WORDS, **launch_options()
    )
    return tiles.view(torch.uint8).flatten()


def multiply(x: Rows, weight: Matrix, out: Tensor) -> None:
    num_words, codes = weight.num_inputs // _TILE, weight.data[0].view(torch.float8_e4m3fn)
    weight_scales = _tiled(weight.scales[0].view(torch.int32), num_words)  # first, as if they were a weight to prefetch
    scales = _tiled(x.scales, num_words), weight_scales
    entries.load(entries.MXFP8).mm_mxfp8(x.values, codes.T, *scales, out=out, backend="cute-dsl")
