"""The plainest GEMM on weights as released. It serves float32 and E4M3 scales, and succeeds `scaled_gemm`."""

import math

import triton
import triton.language as tl
from torch import Tensor

from finback_kernels.formats import Matrix, Rows
from finback_kernels.gemm.tilings import Lists
from finback_kernels.gpu.common import launch_options, pdl_wait_and_trigger, round_bf16
from finback_kernels.gpu.e4m3 import from_e4m3
from finback_kernels.gpu.pairs import unpack_e2m1


@triton.jit
def _load_weights(
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    K: tl.constexpr,
    FP4: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """Inputs `start : start + BLOCK_K` of `rows`, which are exact in BF16 unless their scales are float32."""
    if FP4:
        values = unpack_e2m1(tl.load(codes + rows[:, None] * (K // 2) + start // 2 + tl.arange(0, BLOCK_K // 2)))
    else:
        values = tl.load(codes + rows[:, None] * K + start + tl.arange(0, BLOCK_K))
        values = from_e4m3(values)
    factors = tl.load(scales + rows[:, None] * (K // GROUP) + start // GROUP + tl.arange(0, BLOCK_K // GROUP))
    if GROUP == 16:
        factors = from_e4m3(factors)
    elif factors.dtype == tl.uint8:
        factors = (factors.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    values = values.reshape(rows.shape[0], BLOCK_K // GROUP, GROUP) * factors[:, :, None]
    return values.reshape(rows.shape[0], BLOCK_K).to(tl.bfloat16)


@triton.jit(do_not_specialize=["num_tokens"])
def block_gemm_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    global_scales: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    factors: tl.tensor,
    num_tokens: tl.tensor,
    LIMIT: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    FP4: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = 32 if global_scales is None else 16
    pdl_wait_and_trigger()
    index, outputs = tl.program_id(2).to(tl.int64), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = index * (WIDTH if LIMIT is None else 2 * WIDTH) + tl.minimum(outputs, WIDTH - 1)
    count = num_tokens if counts is None else tl.load(counts + index)
    first = tl.program_id(0) * BLOCK_T
    while first < count:
        tokens = first + tl.arange(0, BLOCK_T)
        live = tokens < count
        if counts is None:
            out_rows = tokens * tl.num_programs(2) + index
        else:
            out_rows = tl.load(pairs + index * num_tokens + tokens, live, 0).to(tl.int64)
        x_rows = out_rows // PAIRS_PER_ROW
        sums, ups = tl.zeros((BLOCK_N, BLOCK_T), tl.float32), tl.zeros((BLOCK_N, BLOCK_T), tl.float32)
        for start in range(0, K, BLOCK_K):
            inputs = tl.load(x + x_rows * K + start + tl.arange(0, BLOCK_K)[:, None], live[None, :], 0.0)
            inputs = from_e4m3(inputs, tl.bfloat16)
            sums = tl.dot(_load_weights(codes, scales, rows, start, K, FP4, BLOCK_K, GROUP), inputs, sums)
            if LIMIT is not None:
                ups = tl.dot(_load_weights(codes, scales, rows + WIDTH, start, K, FP4, BLOCK_K, GROUP), inputs, ups)
        if global_scales is not None:
            sums *= tl.load(global_scales + rows)[:, None]
            if LIMIT is not None:
                ups *= tl.load(global_scales + rows + WIDTH)[:, None]
        x_scale = tl.load(x_scales + x_rows, live, 0.0)[None, :]
        sums *= x_scale
        if LIMIT is not None:
            gate = tl.minimum(round_bf16(sums), LIMIT)
            sums = gate * tl.sigmoid(gate) * tl.minimum(tl.maximum(round_bf16(ups * x_scale), -LIMIT), LIMIT)
            if counts is not None:
                sums *= tl.load(factors + out_rows, live, 0.0)[None, :]
        tl.store(out + out_rows * WIDTH + outputs[:, None], sums, live[None, :] & (outputs < WIDTH)[:, None])
        first += tl.num_programs(0) * BLOCK_T


def block_gemm(x: Rows, weight: Matrix, out: Tensor, lists: Lists | None, limit: float | None) -> None:
    """See `gemm.linear_gpu.gemm`."""
    batch, width = len(weight.data), weight.num_outputs // (1 if limit is None else 2)
    num_tokens = len(x.values) if lists is None else len(lists.factors)
    mean = num_tokens if lists is None else math.ceil(lists.mean_tokens(weight))
    block = 16 if mean <= 16 else 64
    block_gemm_kernel[(triton.cdiv(mean, block), triton.cdiv(width, 64), batch)](
        weight.data,
        weight.scales,
        weight.global_scales,
        *x,
        out,
        *((None, None, None) if lists is None else lists[:3]),
        num_tokens,
        LIMIT=limit,
        PAIRS_PER_ROW=1 if lists is None or limit is None else lists.factors.shape[1],
        WIDTH=width,
        K=weight.num_inputs,
        FP4=not weight.format.is_fp8,
        BLOCK_T=block,
        BLOCK_N=64,
        BLOCK_K=next(size for size in (128, 64, 32) if weight.num_inputs % size == 0),
        **launch_options(),
    )
