"""BF16 products with few outputs and many inputs, with split-K. The kernel that reads them adds the parts."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback_kernels.gpu import cards
from finback_kernels.gpu.common import launch_options, pdl_wait_and_trigger, prefetch

_BLOCK_K = 128
_DETERMINISTIC_TOKENS = 1024  # deterministic inference gives every launch the tile of this many


@triton.jit(do_not_specialize=["num_tokens"])
def narrow_gemm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    parts: tl.tensor,
    squares: tl.tensor,
    zeros: tl.tensor,
    num_tokens: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    outputs, part = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(1)
    tokens = tl.program_id(2).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
    live, weight_rows = tokens < num_tokens, weight + tl.minimum(outputs, N - 1) * K
    if BLOCK_T == 16:
        prefetch(weight_rows[:, None] + tl.minimum(part * CHUNK + tl.minimum(64 * tl.arange(0, 16), CHUNK - 1), K - 1))
    pdl_wait_and_trigger()
    sums, sums_of_squares = tl.zeros((BLOCK_T, BLOCK_N), tl.float32), tl.zeros((BLOCK_T,), tl.float32)
    for start in range(0, CHUNK, BLOCK_K):
        columns = part * CHUNK + start + tl.arange(0, BLOCK_K)
        inputs = tl.load(x + tokens[:, None] * K + columns, live[:, None] & (columns < K), 0.0)
        sums = tl.dot(inputs, tl.load(weight_rows + columns[:, None], (columns < K)[:, None], 0.0), sums)
        if squares is not None:
            sums_of_squares += tl.sum(inputs.to(tl.float32) * inputs.to(tl.float32), 1)
    at = tokens * tl.num_programs(1) + part
    tl.store(parts + at[:, None] * N + outputs, sums, live[:, None] & (outputs < N))
    if squares is not None:
        tl.store(squares + at, sums_of_squares, live & (tl.program_id(0) == 0))
    if zeros is not None:
        tl.store(zeros + outputs, 0, (outputs < N) & (part + tl.program_id(2) == 0))


def _tile(num_tokens: int, num_outputs: int, with_squares: bool) -> tuple[int, int, int, int]:
    """A block's tokens, outputs and inputs, and its stages. These were measured on an H100 and an H200."""
    if with_squares:
        # Keep these below 64 rows. From there the product is asynchronous, and Triton 3.6 refills a tile that has a
        # second use too early.
        tiles = {64: (16, 64, 640, 3), 256: (32, 64, 640, 5), 1024: (32, 64, 1280, 3), math.inf: (32, 64, 5120, 3)}
        return next(tile for most_tokens, tile in tiles.items() if num_tokens <= most_tokens)
    if num_tokens <= 128:
        return (16, 16, 640, 6) if num_tokens <= 32 else (64, 32, 640, 5)
    num_tiles = triton.cdiv(num_tokens, 64) * triton.cdiv(num_outputs, 64)  # split-K makes about a wave of them
    tiles = {16: (64, 64, 640, 5), 32: (64, 64, 1280, 5), 96: (64, 64, 1280, 3), math.inf: (64, 64, 5120, 3)}
    return next(tile for most_tiles, tile in tiles.items() if num_tiles <= most_tiles)


def narrow_gemm(
    x: Tensor, weight: Tensor, *, with_squares: bool = False, zeros: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Returns float32 parts [T, S, N] of `x` [T, K] times `weight` [N, K], and [T, S] of the sum of `x`'s squares.

    It also clears `zeros` [N], which saves its caller a launch.
    """
    (num_tokens, num_inputs), num_outputs = x.shape, len(weight)
    planned = _DETERMINISTIC_TOKENS if cards.is_deterministic(x.device) else num_tokens
    block_t, block_n, chunk, stages = _tile(planned, num_outputs, with_squares)
    chunk = min(chunk, triton.cdiv(num_inputs, _BLOCK_K) * _BLOCK_K)
    num_parts = triton.cdiv(num_inputs, chunk)
    parts = x.new_empty(num_tokens, num_parts, num_outputs, dtype=torch.float32)
    squares = parts.new_empty(num_tokens, num_parts) if with_squares else None
    grid = (triton.cdiv(num_outputs, block_n), num_parts, triton.cdiv(num_tokens, block_t))
    narrow_gemm_kernel[grid](
        *(x, weight, parts, squares, zeros, num_tokens, num_outputs, num_inputs, chunk, block_t, block_n, _BLOCK_K),
        num_stages=min(stages, cards.card_of(x.device).shared_bytes // ((block_t + block_n) * _BLOCK_K * x.itemsize)),
        **launch_options(),
    )
    return parts, squares
