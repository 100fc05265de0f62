"""Linear layers: the row quantiser, and the choice of GEMM by the weight's layout."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback_kernels import providers
from finback_kernels.formats import Layout, Matrix, Rows, empty_rows
from finback_kernels.gemm import few_gemm, few_plain, nvfp4_experts, nvfp4_wide
from finback_kernels.gemm.block_gemm import block_gemm
from finback_kernels.gemm.ordered_gemm import ordered_gemm
from finback_kernels.gemm.scaled_gemm import scaled_gemm
from finback_kernels.gemm.tiled_gemm import tiled_gemm
from finback_kernels.gemm.tilings import Lists, choose_tiling
from finback_kernels.gpu.common import inverse_of_power, launch_options, pdl_wait_and_trigger, q8_scale
from finback_kernels.gpu.e4m3 import to_e4m3
from finback_kernels.libraries import mxfp8
from finback_kernels.libraries.entries import MXFP8


@triton.jit
def quantize_row(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at, inside = row.to(tl.int64) * WIDTH + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < WIDTH
    inputs = tl.load(x + at, inside, 0.0).to(tl.float32)
    scale = q8_scale(tl.max(tl.abs(inputs)))
    tl.store(values + at, to_e4m3(inputs * inverse_of_power(scale)), inside)
    tl.store(scales + row, scale)


@triton.jit
def quantize_rows_kernel(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    pdl_wait_and_trigger()
    quantize_row(x, values, scales, tl.program_id(0), WIDTH, BLOCK)


def quantize_rows(x: Tensor, num_groups: int = 1) -> Rows:
    rows, width = empty_rows(x, num_groups), x.shape[1] // num_groups
    block = triton.next_power_of_2(width)
    warps = min(max(block // 1024, 1), 16)
    quantize_rows_kernel[(len(x) * num_groups,)](x, *rows, width, block, num_warps=warps, **launch_options())
    return rows


def gemm(
    x: Rows | Tensor, weight: Matrix, lists: Lists | None = None, limit: float | None = None, aside: bool = False
) -> Tensor:
    """Returns BF16 products, through a clamped SwiGLU if there is a `limit`. Without one, `x` may be BF16.

    Without `lists`, weight g takes group g of each row. With them, the result has a row for each pair, written only if
    the pair has an expert; a SwiGLU reads its token's row and applies its weight, and the others read the pair's row.
    `aside` says that it runs beside the routed experts, which must not wait for it.
    """
    values, width = x if isinstance(x, Tensor) else x.values, weight.num_outputs // (1 if limit is None else 2)
    shape = (len(values), len(weight.data) * width) if lists is None else (lists.factors.numel(), width)
    out = values.new_empty(shape, dtype=torch.bfloat16)
    call = few_gemm.Call(x, weight, lists, limit)
    provider = providers.choose("gemm", out.device, call)
    if provider == few_gemm.SOURCE:
        few_gemm.few_gemm(call, out)
    elif provider == few_gemm.DOWN_SOURCE:
        few_gemm.few_down(call, out)
    elif provider == nvfp4_wide.SOURCE and lists is not None:
        nvfp4_wide.nvfp4_wide(_as_rows(x, weight), weight, out, lists, limit)
    elif provider == nvfp4_experts.SOURCE and lists is not None:
        nvfp4_experts.nvfp4_experts(_as_rows(x, weight), weight, out, lists, limit)
    elif weight.layout is Layout.TILES:
        tiling = choose_tiling(weight, len(values), lists, limit is not None, aside)
        tiled_gemm(x if tiling.quantizes(weight) else _as_rows(x, weight), weight, out, tiling, lists, limit)
    elif (provider := providers.choose("linear_in_blocks", out.device, weight, len(values), lists, limit)) == MXFP8:
        mxfp8.multiply(_as_rows(x, weight), weight, out)
    else:
        (block_gemm if provider == providers.TRITON else scaled_gemm)(_as_rows(x, weight), weight, out, lists, limit)
    return out


def _as_rows(x: Rows | Tensor, weight: Matrix) -> Rows:
    return quantize_rows(x, x.shape[1] // weight.num_inputs) if isinstance(x, Tensor) else x


def linear(x: Rows, weight: Matrix) -> Tensor:
    return gemm(x, weight)


def quantized_linear(x: Tensor, weight: Matrix) -> Tensor:
    return gemm(x, weight)


def plain_linear(x: Tensor, weight: Tensor) -> Tensor:
    provider = providers.choose("plain_linear", x.device, x, weight)
    if provider == few_plain.SOURCE:
        return few_plain.few_plain(x, weight)
    if provider == providers.CUBLAS:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    out = x.new_empty(len(x), len(weight), dtype=torch.float32)
    ordered_gemm(x[:, None], weight[None], out[:, None])
    return out
