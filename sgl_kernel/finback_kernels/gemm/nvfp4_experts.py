"""Launches `nvfp4_experts.cu`."""

from typing import NamedTuple

from torch import Tensor
from triton import cdiv

from finback_kernels.formats import Format, Matrix, Rows
from finback_kernels.gemm.few_gemm import Call
from finback_kernels.gemm.tilings import Lists
from finback_kernels.gpu import nvrtc

SOURCE = "nvfp4_experts.cu"
_SHORT_INPUTS, _FEW_OUTPUTS = 512, 1024  # of the down projection under TP, and of its gate and up


class Problem(NamedTuple):
    """`Problem` in `nvfp4.cuh`."""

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

    @classmethod
    def of(cls, x: Rows, weight: Matrix, out: Tensor, lists: Lists, limit: float | None) -> "Problem":
        assert weight.global_scales is not None
        return cls(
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
            batch=len(weight.data),
            width=out.shape[-1],
            num_chosen=lists.factors.shape[1],
            limit=limit or 0.0,
        )


class Cut(NamedTuple):
    """How a launch is cut into blocks. The fields are the kernel's macros."""

    groups: int
    warps: int
    split: int
    ahead: int
    blocks: int


def fits(call: Call) -> bool:
    """The kernel counts pieces of 16 bytes in 32 bits."""
    weight = call.weight
    is_served = weight.format is Format.Q4C and call.lists is not None
    return is_served and weight.num_outputs % 16 == 0 and weight.data.nbytes < 2**36


def choose_cut(weight: Matrix, lists: Lists) -> Cut:
    """A tile holds nearly every expert's tokens, since a second tile would widen the weights again."""
    mean = lists.mean_tokens(weight)
    if mean > 12:
        return Cut(groups=6, warps=4, split=1, ahead=2, blocks=3)
    groups = 1 if mean <= 2 else 2
    if weight.num_inputs <= _SHORT_INPUTS:
        return Cut(groups, warps=4, split=1, ahead=2, blocks=6 - groups)
    if weight.num_outputs <= _FEW_OUTPUTS and groups == 1:
        is_one_wave = len(lists.factors) == 1
        return (
            Cut(1, warps=8, split=8, ahead=2, blocks=2) if is_one_wave else Cut(1, warps=4, split=4, ahead=2, blocks=4)
        )
    return Cut(groups, warps=4, split=2, ahead=2, blocks=4)


def nvfp4_experts(x: Rows, weight: Matrix, out: Tensor, lists: Lists, limit: float | None) -> None:
    """See `gemm.linear_gpu.gemm`."""
    cut, batch, gated = choose_cut(weight, lists), len(weight.data), limit is not None
    macros = {name.upper(): value for name, value in cut._asdict().items()}
    kernel = nvrtc.load_kernel(
        SOURCE, "nvfp4_experts", GATED=gated, K=weight.num_inputs, LANE_EXPERTS=cdiv(batch, 32), **macros
    )
    num_tiles = max(round(lists.mean_tokens(weight) / (8 * cut.groups)), 1)
    num_rows = 32 * cut.warps // cut.split
    grid = num_tiles, cdiv(weight.num_outputs, num_rows), min(batch, lists.factors.numel())
    kernel.launch(grid, 32 * cut.warps, 0, Problem.of(x, weight, out, lists, limit))
