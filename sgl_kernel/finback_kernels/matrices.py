"""Puts released FP8 and FP4 weights into the layout that their device computes with."""

import torch
from torch import Tensor

from finback_kernels.formats import SCALE_BLOCK, Format, Layout, Matrix, Records


def prepare_matrix(blocks: Records, format: Format, dtype: torch.dtype, *, gated: bool = False) -> Matrix:
    """Takes codes [B, N, K or K / 2] with scales [B, N, K / 32]. A `gated` matrix is a gate above an up projection.

    The twins get values. The kernels get packed weights: tiles on Hopper, and otherwise blocks. Scales are E8M0 or
    float32, and are never rounded: a matrix stays in blocks if a row's scales differ by more than powers of two.
    """
    num_outputs, num_inputs = blocks.scales.shape[1], blocks.scales.shape[2] * SCALE_BLOCK
    matrix = Matrix(*blocks, Layout.BLOCKS, format, num_outputs, num_inputs)
    if blocks.codes.is_meta and dtype != torch.float32:  # only its size matters, which is that of tiles
        from finback_kernels.gemm.tiles import empty_tiles

        return empty_tiles(matrix)
    if not blocks.codes.is_cuda or dtype == torch.float32:
        values = torch.stack([matrix.dequantize(index).to(dtype) for index in range(len(blocks.codes))])
        return matrix._replace(data=values, scales=values.new_empty(0), layout=Layout.VALUES)

    from finback_kernels import providers  # needs CUDA's bindings
    from finback_kernels.gemm import tiles

    split = split_scales(matrix) if providers.choose("linear", blocks.codes.device) != providers.TRITON else None
    if split is None:
        return matrix
    tiled, factors = tiles.to_tiles(split[0], gated=gated), split[1]
    tiled.scales[:, :num_outputs] *= factors.unflatten(1, (2, -1)).mT.flatten(1) if gated else factors
    return tiled


def split_scales(matrix: Matrix) -> tuple[Matrix, Tensor] | None:
    """The matrix with E8M0 scales, and a factor [B, N] for each output. None if that would round a scale."""
    if matrix.scales.dtype == torch.uint8:
        return matrix, torch.ones(matrix.scales.shape[:2], device=matrix.scales.device)
    bits = matrix.scales.view(torch.int32)
    exponents, rest = (bits >> 23).to(torch.uint8), bits & ~0x7F800000
    if not int(((rest == rest[..., :1]) & (exponents > 0)).all()):
        return None
    return matrix._replace(scales=exponents), (rest[..., 0] | 0x3F800000).view(torch.float32)
