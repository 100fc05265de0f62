"""A layer's routed experts in each format: their times, and what the tensor cores' short sums cost FP8 and MXFP4."""

import sys
from functools import partial
from pathlib import Path

import torch
from timing import DEVICE, OURS, Calls, Row, Table, normal, report

from finback_kernels.formats import Format, Layout, Matrix
from finback_kernels.gemm.linear_gpu import gemm, quantize_rows
from finback_kernels.gemm.tilings import Lists
from finback_kernels.matrices import empty_matrix
from finback_kernels.moe.experts import Experts, routed_experts

sys.path.append(str(Path(__file__).parents[1] / "test"))
from support.kernels import relative_errors
from support.matrices import random_matrix, random_routing, to_tiles

HIDDEN, CHOSEN = 5120, 6
FORMATS = {"MXFP4": Format.Q4I, "FP8": Format.Q8, OURS: Format.Q4C}


def matrix(format: Format, shape: tuple[int, int, int], *, gated: bool) -> Matrix:
    """Bytes that are finite in every format. Only its time counts."""
    layout = Layout.BLOCKS if format is Format.Q4C else Layout.TILES
    made = empty_matrix(layout, format, shape, torch.bfloat16, DEVICE, gated=gated)
    made.data.random_(0, 256 if format is Format.Q4C else 27)
    made.scales.fill_(56 if format is Format.Q4C else 2**-20)
    if made.global_scales is not None:
        made.global_scales.fill_(0.01)
    return made


def calls(format: Format, count: int, width: int, num_tokens: int) -> Calls:
    gate_up = matrix(format, (count, 2 * width, HIDDEN), gated=True)
    experts = Experts(gate_up, matrix(format, (count, HIDDEN, width), gated=False), 10.0)
    x = quantize_rows(normal(num_tokens, HIDDEN))
    routings = (random_routing(num_tokens, count, CHOSEN, DEVICE) for _ in range(8 if num_tokens <= 8 else 2))
    return [partial(routed_experts, x, routing, experts, True) for routing in routings]


def times() -> Table:
    sizes = [*((48, 2304, tokens) for tokens in (1, 8, 64, 256, 2048)), *((384, 288, tokens) for tokens in (1, 64))]
    rows = [
        Row(
            "{} of width {}, {} tokens".format(*size),
            {name: partial(calls, each, *size) for name, each in FORMATS.items()},
        )
        for size in sizes
    ]
    return Table("NVFP4 that does not fold", rows)


def print_errors(format: Format, cosine: float) -> None:
    """With V4-Pro's 7,168 inputs. Each token has about this cosine with one row of the weight."""
    blocks = random_matrix(format, 4, 2304, 7168, DEVICE)
    weight = blocks.dequantize(0).double()
    routing = random_routing(2048, 4, 1, DEVICE)
    x = normal(2048, 7168) + cosine * weight[:2048] / weight[:2048].std(1, keepdim=True)
    rows, own = quantize_rows(x.bfloat16()), routing.experts[:, 0] == 0
    exact = rows.dequantize()[:, 0].double() @ weight.T
    out = gemm(rows, to_tiles(blocks, gated=False), Lists.of(routing))
    summing = relative_errors(out[own], exact[own])
    rounding = relative_errors(exact, x @ weight.T)
    print(f"{format.name}, cosine {cosine}: the GEMM {summing.median():.2%}, FP8 inputs {rounding.median():.2%}")


if __name__ == "__main__":
    report([times()])
    for each in (Format.Q8, Format.Q4I):
        for alignment in (0.0, 0.1, 0.3):
            print_errors(each, alignment)
