"""Allocates matrices in the layout that their device computes with, and writes released FP8 and FP4 rows into them."""

import torch
from torch import Tensor

from finback_kernels.formats import SCALE_BLOCK, Format, Layout, Matrix, Records, from_e4m3
from finback_kernels.gemm import tiles
from finback_kernels.gpu import cards
from finback_kernels.libraries import mega_layout

_CHUNK_BYTES = 1 << 27  # of codes written at a time, to bound the temporaries


class UnfitScalesError(ValueError):
    """The matrix would have to round these float32 scales."""


def has_tiles(capability: tuple[int, int]) -> bool:
    """Whether such a card's GEMM reads tiles, unless the self-test withdraws it."""
    return cards.Feature.WGMMA in cards.FEATURES.get(capability, cards.Feature.NONE)


def choose_layout(dtype: torch.dtype, device: torch.device) -> Layout:
    """The twins get values, and the kernels packed weights. With no card to ask, those are tiles."""
    if device.type == "cpu" or dtype == torch.float32:
        return Layout.VALUES
    if cards.capability(device) == cards.NO_CARD:
        return Layout.TILES
    from finback_kernels import providers  # needs CUDA's bindings

    return Layout.BLOCKS if providers.choose("linear", device) == providers.TRITON else Layout.TILES


def empty_matrix(
    layout: Layout,
    format: Format,
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    device: torch.device,
    *,
    gated: bool = False,
    float_scales: bool = False,
    wide_blocks: bool = False,
) -> Matrix:
    """`shape` is [B, N, K], and `dtype` the activations'. A `gated` matrix is a gate above an up projection.

    `wide_blocks` promises that every run of 128 inputs has one scale.
    """
    count, num_outputs, num_inputs = shape
    if layout is Layout.TILES:
        return tiles.empty_tiles(format, shape, device, gated=gated, wide_blocks=wide_blocks)
    if layout is Layout.MEGA:
        return mega_layout.empty_matrix(shape, device, gated)
    global_scales = torch.empty(shape[:2], dtype=torch.float32, device=device) if format is Format.Q4C else None
    if layout is Layout.VALUES:
        data = torch.empty(shape, dtype=dtype, device=device)
        return Matrix(data, data.new_empty(0), layout, format, num_outputs, num_inputs, global_scales=global_scales)
    num_bytes = num_inputs if format.is_fp8 else num_inputs // 2
    data = torch.empty(count, num_outputs, num_bytes, dtype=torch.uint8, device=device)
    scale_type = torch.float32 if float_scales else torch.uint8
    scales = data.new_empty(count, num_outputs, format.num_blocks(num_inputs), dtype=scale_type)
    return Matrix(data, scales, layout, format, num_outputs, num_inputs, global_scales=global_scales)


def write_rows(matrix: Matrix, rows: Tensor, blocks: Records) -> None:
    """Writes codes [n, K or K / 2] with scales [n, K / 32] in place. Row `b N + n` is output n of weight b.

    Scales are E8M0 or float32, and are never rounded: see `split_scales`. An NVFP4 matrix takes its own [n, K / 16].
    """
    count = max(_CHUNK_BYTES // blocks.codes.shape[1], 1)
    for own, codes, scales in zip(rows.split(count), *(part.split(count) for part in blocks), strict=True):
        if matrix.layout is Layout.VALUES:
            matrix.data.flatten(0, 1)[own] = matrix.format.decode(Records(codes, scales)).to(matrix.data.dtype)
        elif matrix.layout is Layout.BLOCKS:
            if (stored := byte_scales(scales) if matrix.scales.dtype == torch.uint8 else scales) is None:
                raise UnfitScalesError("these scales are not powers of two, which bytes cannot hold")
            matrix.data.flatten(0, 1).view(torch.int64)[own] = codes.view(torch.int64)
            matrix.scales.flatten(0, 1)[own] = stored
        elif matrix.layout is Layout.MEGA:
            mega_layout.write_rows(matrix, own, Records(codes, scales))
        elif split := split_scales(scales):
            tiles.write_tiles(matrix, own, Records(codes, split[0]), split[1])
        else:
            raise UnfitScalesError("the scales of a row differ by more than powers of two, which tiles cannot hold")


def split_scales(scales: Tensor) -> tuple[Tensor, Tensor | float] | None:
    """E8M0 scales, and a factor for each row. None if that would round a scale."""
    if scales.dtype == torch.uint8:
        return scales, 1.0
    bits = scales.view(torch.int32)
    exponents, rest = (bits >> 23).to(torch.uint8), bits & ~0x7F800000
    if not ((rest == rest[..., :1]) & (exponents > 0)).all():
        return None
    return exponents, (rest[..., 0] | 0x3F800000).view(torch.float32)


def fold_scales(scales: Tensor, global_scale: Tensor) -> Tensor | None:
    """MXFP4's scales [..., K / 32] from NVFP4's [..., K / 16]. None if that would change a value."""
    if not torch.equal(scales[..., 0::2], scales[..., 1::2]):
        return None
    bits = (from_e4m3(scales[..., 0::2]) * global_scale.float()).view(torch.int32)
    exponents = bits >> 23
    is_power_of_two = (exponents << 23 == bits) & (exponents > 0) & (exponents < 255)
    return exponents.to(torch.uint8) if is_power_of_two.all() else None


def byte_scales(scales: Tensor) -> Tensor | None:
    """E8M0 scales. None if that would round a scale."""
    if scales.dtype == torch.uint8:
        return scales
    split = split_scales(scales)
    return split[0] if split and torch.as_tensor(split[1]).eq(1).all() else None


def prepare_matrix(blocks: Records, format: Format, dtype: torch.dtype, *, gated: bool = False) -> Matrix:
    """A new matrix of codes [B, N, K or K / 2] with scales [B, N, K / 32]. It is in blocks if tiles cannot hold it."""
    (count, num_outputs, num_scales), device = blocks.scales.shape, blocks.codes.device
    layout, shape = choose_layout(dtype, device), (count, num_outputs, num_scales * SCALE_BLOCK)
    if layout is Layout.TILES and not split_scales(blocks.scales):
        layout = Layout.BLOCKS
    float_scales = blocks.scales.dtype == torch.float32
    matrix = empty_matrix(layout, format, shape, dtype, device, gated=gated, float_scales=float_scales)
    if device.type != "meta":
        rows = torch.arange(count * num_outputs, device=device)
        write_rows(matrix, rows, Records(*(part.flatten(0, 1) for part in blocks)))
    return matrix
