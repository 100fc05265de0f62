"""Launches `nvfp4_experts.cu`."""

from typing import NamedTuple

from torch import Tensor
from triton import cdiv

from finback_kernels.formats import Format, Matrix, Rows
from finback_kernels.gemm.few_gemm import Call
from finback_kernels.gemm.tilings import Lists
from finback_kernels.gpu import nvrtc

SOURCE = "nvfp4_experts.cu"


class Problem(NamedTuple):
    """The kernel's parameter."""

    codes: Tensor
    scales: Tensor
    global_scales: Tensor
    x: Tensor
    x_scales: Tensor
    out: Tensor
    counts: Tensor
    pairs: Tensor
    factors: Tensor
    num_tokens: int
    batch: int
    width: int
    num_chosen: int
    limit: float


class Cut(NamedTuple):
    """How a launch is cut into blocks. The fields are the kernel's macros."""

    groups: int
    products: int
    warps: int
    split: int
    ahead: int
    blocks: int


def fits(call: Call) -> bool:
    return call.weight.format is Format.Q4C and call.lists is not None and call.weight.num_outputs % 16 == 0


def _mean_tokens(weight: Matrix, lists: Lists) -> float:
    return lists.factors.numel() / (len(weight.data) * lists.num_shards)


def choose_cut(weight: Matrix, lists: Lists) -> Cut:
    mean, is_short = _mean_tokens(weight, lists), weight.num_inputs <= 512
    if mean <= 2:
        return Cut(1, 2, 4, 1, 3, 4) if is_short else Cut(1, 2, 4, 4, 2, 4)
    return Cut(2, 2, 4, 2, 1, 4) if mean <= 12 else Cut(6, 2, 4, 1, 1, 3)


def nvfp4_experts(x: Rows, weight: Matrix, out: Tensor, lists: Lists, limit: float | None) -> None:
    """See `gemm.linear_gpu.gemm`."""
    assert weight.global_scales is not None
    cut, batch, gated = choose_cut(weight, lists), len(weight.data), limit is not None
    macros = {name.upper(): value for name, value in cut._asdict().items()}
    kernel = nvrtc.load_kernel(
        SOURCE, "nvfp4_experts", GATED=gated, K=weight.num_inputs, LANE_EXPERTS=cdiv(batch, 32), **macros
    )
    problem = Problem(
        codes=weight.data,
        scales=weight.scales,
        global_scales=weight.global_scales,
        x=x.values,
        x_scales=x.scales,
        out=out,
        counts=lists.counts,
        pairs=lists.pairs,
        factors=lists.factors,
        num_tokens=len(lists.factors),
        batch=batch,
        width=out.shape[-1],
        num_chosen=lists.factors.shape[1],
        limit=limit or 0.0,
    )
    num_tiles = max(round(_mean_tokens(weight, lists) / (8 * cut.groups)), 1)
    num_rows = 16 * cut.products * cut.warps // cut.split
    grid = num_tiles, cdiv(weight.num_outputs, num_rows), min(batch, lists.factors.numel())
    kernel.launch(grid, 32 * cut.warps, 0, problem)
