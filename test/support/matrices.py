"""Random packed weights and routings for the GEMM tests and benchmarks."""

import torch

from finback_kernels.formats import Format, Layout, Matrix, Records, to_e4m3
from finback_kernels.gemm.tiles import empty_tiles, write_tiles
from finback_kernels.moe.router import group_by_expert


def random_matrix(format, batch, num_outputs, num_inputs, device, *, span=3, gain=1.0):
    """Random codes, with block exponents over `span + 1` values, that map unit inputs to outputs of about `gain`."""
    if format is Format.Q8:
        codes, deviation = to_e4m3(torch.randn(batch, num_outputs, num_inputs, device=device) * 100), 100
    else:
        codes, deviation = (
            torch.randint(256, (batch, num_outputs, num_inputs // 2), dtype=torch.uint8, device=device),
            3,
        )
    top = 128 + round(torch.tensor(gain / deviation / num_inputs**0.5).log2().item())
    scales = torch.randint(
        top - span, top + 1, (batch, num_outputs, num_inputs // 32), dtype=torch.uint8, device=device
    )
    return Matrix(codes, scales, Layout.BLOCKS, format, num_outputs, num_inputs)


def random_routing(num_tokens, num_experts, num_chosen, device, *, num_padding=0):
    experts = torch.rand(num_tokens, num_experts).topk(num_chosen).indices.int()
    experts[num_tokens - num_padding :] = -1
    routing = group_by_expert(experts, torch.rand(num_tokens, num_chosen) + 0.1, num_experts)
    return type(routing)(*(part.to(device) for part in routing))


def to_tiles(matrix, *, gated):
    """A copy in tiles of a matrix of blocks with E8M0 scales, on any device."""
    shape, device = (len(matrix.data), matrix.num_outputs, matrix.num_inputs), matrix.data.device
    tiles = empty_tiles(matrix.format, shape, device, gated=gated)
    rows = torch.arange(len(matrix.data) * matrix.num_outputs, device=device).view(len(matrix.data), -1)
    for own, codes, scales in zip(rows, matrix.data, matrix.scales, strict=True):
        write_tiles(tiles, own, Records(codes, scales))
    return tiles
