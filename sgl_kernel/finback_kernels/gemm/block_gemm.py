"""The portable sibling of `tiled_gemm.cu`: it reads weights as released, widens them to BF16 and keeps every scale."""

import triton
import triton.language as tl
from torch import Tensor

from finback_kernels.formats import Format, Matrix, Rows
from finback_kernels.gemm.tilings import Lists
from finback_kernels.gpu.common import pdl_wait_and_trigger, round_bf16


@triton.jit
def _load_weights(
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    K: tl.constexpr,
    FP4: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Inputs `start : start + BLOCK_K` of `rows`, which are exact in BF16 under scales that are powers of two."""
    if FP4:
        pairs = tl.load(codes + rows[:, None] * (K // 2) + start // 2 + tl.arange(0, BLOCK_K // 2)).to(tl.uint16)
        nibbles = tl.interleave(pairs & 15, pairs >> 4)
        # E2M1's bits, placed in a float16, give its value times 2^-14.
        bits = ((nibbles & 7) << 9 | (nibbles & 8) << 12).to(tl.uint16)
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    else:
        values = tl.load(codes + rows[:, None] * K + start + tl.arange(0, BLOCK_K))
        values = values.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    factors = tl.load(scales + rows[:, None] * (K // 32) + start // 32 + tl.arange(0, BLOCK_K // 32))
    if factors.dtype == tl.uint8:
        factors = (factors.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    values = values.reshape(rows.shape[0], BLOCK_K // 32, 32) * factors[:, :, None]
    return values.reshape(rows.shape[0], BLOCK_K).to(tl.bfloat16)


@triton.jit(do_not_specialize=["num_tokens"])
def block_gemm_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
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
            inputs = tl.load(x + x_rows * K + start + tl.arange(0, BLOCK_K)[:, None], live[None, :], 0.0).to(
                tl.bfloat16
            )
            sums = tl.dot(_load_weights(codes, scales, rows, start, K, FP4, BLOCK_K), inputs, sums)
            if LIMIT is not None:
                ups = tl.dot(_load_weights(codes, scales, rows + WIDTH, start, K, FP4, BLOCK_K), inputs, ups)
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
    mean = num_tokens if lists is None else triton.cdiv(lists.factors.numel(), batch * lists.num_shards)
    block = 16 if mean <= 16 else 64
    block_gemm_kernel[(triton.cdiv(mean, block), triton.cdiv(width, 64), batch)](
        weight.data,
        weight.scales,
        *x,
        out,
        *((None, None, None) if lists is None else lists[:3]),
        num_tokens,
        LIMIT=limit,
        PAIRS_PER_ROW=1 if lists is None or limit is None else lists.factors.shape[1],
        WIDTH=width,
        K=weight.num_inputs,
        FP4=weight.format is Format.Q4I,
        BLOCK_T=block,
        BLOCK_N=64,
        BLOCK_K=next(size for size in (128, 64, 32) if weight.num_inputs % size == 0),
        launch_pdl=True,
    )
