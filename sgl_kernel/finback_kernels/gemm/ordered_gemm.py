"""BF16 products for deterministic inference, where cuBLAS would choose its order of summation by the number of rows.

An output is one running sum over its inputs, in their order, so the size of a tile does not change its bits.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from finback_kernels.gpu import cards
from finback_kernels.gpu.common import launch_options, pdl_wait_and_trigger

NAME = "ordered_gemm"
# Tokens, outputs, inputs, warps and stages. A launch takes the first that gives every SM a tile.
_TILES = ((128, 128, 64, 4, 3), (64, 64, 128, 4, 3), (64, 16, 256, 4, 4))


@triton.jit(do_not_specialize=["num_tokens"])
def ordered_gemm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.tensor,
    X_STRIDES: tl.constexpr,
    WEIGHT_STRIDES: tl.constexpr,
    G: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    outputs, group = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(1).to(tl.int64)
    tokens = tl.program_id(2).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    x += tokens * X_STRIDES[0] + group * X_STRIDES[1]
    weight += group * WEIGHT_STRIDES[0] + outputs.to(tl.int64) * WEIGHT_STRIDES[1]
    pdl_wait_and_trigger()
    sums = tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)
        inputs = tl.load(x + columns, (tokens < num_tokens) & (columns < K), 0.0)
        weights = tl.load(weight + columns[:, None] * WEIGHT_STRIDES[2], (columns < K)[:, None] & (outputs < N), 0.0)
        sums = tl.dot(inputs, weights, sums)
    tl.store(out + (tokens * G + group) * N + outputs, sums, (tokens < num_tokens) & (outputs < N))


def ordered_gemm(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """Fills contiguous `out` [T, G, N] with `x` [T, G, K] times `weight` [G, N, K], group by group."""
    assert x.stride(2) == 1 and out.is_contiguous()
    num_tokens, (num_groups, num_outputs, _) = len(x), weight.shape
    for block_t, block_n, block_k, warps, stages in _TILES:  # noqa: B007
        grid = cdiv(num_outputs, block_n), num_groups, cdiv(num_tokens, block_t)
        if block_t <= max(num_tokens, 64) and grid[0] * grid[1] * grid[2] >= cards.card_of(x.device).num_sms:
            break
    ordered_gemm_kernel[grid](
        *(x, weight, out, num_tokens, x.stride()[:2], weight.stride(), *weight.shape, block_t, block_n, block_k),
        num_warps=warps,
        num_stages=stages,
        **launch_options(),
    )
