"""Hyper-connections: one pass that writes, reads, norms and quantises, and the coefficients in two small launches."""

# Triton reads an annotated local as a constant, so the tuples that these kernels grow cannot be annotated.
# mypy: disable-error-code="assignment,misc,var-annotated"

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from finback_kernels import providers
from finback_kernels.formats import empty_rows
from finback_kernels.gemm.narrow_gemm import narrow_gemm
from finback_kernels.gpu.common import inverse_of_power, launch_options, pdl_wait_and_trigger, q8_scale, round_bf16
from finback_kernels.gpu.e4m3 import to_e4m3
from finback_kernels.libraries import hc_gemm
from finback_kernels.libraries.entries import HC_GEMM
from finback_kernels.mhc import advance_streams as few_tokens
from finback_kernels.mhc import wide_boundary
from finback_kernels.mhc.streams import Advanced, MixSums, MixWeights, Streams

_BLOCK = 1024  # columns


@triton.jit
def _write_and_read(
    values: tl.tensor,
    mix: tl.tensor,
    output: tl.tensor,
    routed: tl.tensor,
    new_values: tl.tensor,
    token: tl.tensor,
    columns: tl.tensor,
    N: tl.constexpr,
    D: tl.constexpr,
    ROUTED: tl.constexpr,
) -> tl.tensor:
    """Some columns of a token's next input, before its norm."""
    inside, sources, x = columns < D, (), tl.zeros(columns.shape, tl.float32)
    for i in tl.static_range(N):
        sources += (tl.load(values + (token * N + i) * D + columns, inside, 0.0),)
    if output is not None:
        y = tl.load(output + token * D + columns, inside, 0.0).to(tl.float32)
        for choice in tl.static_range(ROUTED):
            y += tl.load(routed + (token * ROUTED + choice) * D + columns, inside, 0.0).to(tl.float32)
        y = round_bf16(y)
    for j in tl.static_range(N):
        stream = sources[j]
        if output is not None:
            total = mix[N + j] * y
            for i in tl.static_range(N):
                total += mix[2 * N + i * N + j] * sources[i].to(tl.float32)
            stream = total.to(tl.bfloat16)
            tl.store(new_values + (token * N + j) * D + columns, stream, inside)
        x += mix[j] * stream.to(tl.float32)
    return round_bf16(x)


@triton.jit
def advance_streams_kernel(
    values: tl.tensor,
    mixes: tl.tensor,
    output: tl.tensor,
    routed: tl.tensor,
    norm: tl.tensor,
    new_values: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    eps: float,
    N: tl.constexpr,
    D: tl.constexpr,
    ROUTED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    NUM_BLOCKS: tl.constexpr = (D + BLOCK - 1) // BLOCK
    token, first = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    pdl_wait_and_trigger()
    mix, blocks, normed = (), (), ()
    for i in tl.static_range(N * (N + 2)):
        mix += (tl.load(mixes + token * N * (N + 2) + i),)
    squares, largest = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for block in tl.static_range(NUM_BLOCKS):
        x = _write_and_read(values, mix, output, routed, new_values, token, block * BLOCK + first, N, D, ROUTED)
        blocks += (x.to(tl.bfloat16),)
        squares += x * x
    factor = tl.rsqrt(tl.sum(squares) / D + eps)
    for block in tl.static_range(NUM_BLOCKS):
        gain = tl.load(norm + block * BLOCK + first, block * BLOCK + first < D, 0.0).to(tl.float32)
        normed += ((blocks[block].to(tl.float32) * factor * gain).to(tl.bfloat16),)
        largest = tl.maximum(largest, tl.abs(normed[block].to(tl.float32)))
    scale = q8_scale(tl.max(largest))
    tl.store(scales + token, scale)
    for block in tl.static_range(NUM_BLOCKS):
        at, inside = token * D + block * BLOCK + first, block * BLOCK + first < D
        tl.store(out + at, normed[block], inside)
        tl.store(codes + at, to_e4m3(normed[block].to(tl.float32) * inverse_of_power(scale)), inside)


def advance_streams(streams: Streams, norm: Tensor, eps: float, weights: MixWeights | None = None) -> Advanced:
    provider = providers.choose("advance_streams", norm.device, streams, norm, weights)
    if provider != few_tokens.SOURCE or not few_tokens.reduces(streams):
        streams = streams.reduced()
    if provider == few_tokens.SOURCE:
        return few_tokens.advance(streams, norm, eps)
    if provider == wide_boundary.SOURCE:
        assert weights is not None
        return wide_boundary.advance(streams, norm, eps, weights, computes_pre=False)
    num_tokens, n, width = streams.values.shape
    values = None if streams.output is None else torch.empty_like(streams.values)
    x = streams.values.new_empty(num_tokens, width)
    rows, block = empty_rows(x), min(next_power_of_2(width), _BLOCK)
    advance_streams_kernel[(num_tokens,)](
        *(*streams[:4], norm, values, x, *rows, eps, n, width, streams.num_routed, block),
        num_warps=max(block // 256, 1),
        **launch_options(),
    )
    return Advanced(values, x, rows)


@triton.jit
def _logits(
    parts: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    at: tl.tensor,
    real: tl.tensor,
    N: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tensor:
    """Adds up a token's parts, which hold the products with both terms of the projection."""
    total = tl.zeros(at.shape, tl.float32)
    for term in tl.static_range(2 * PARTS):
        total += tl.load(parts + term * N * (N + 2) + at, real, 0.0)
    return total * scale + tl.load(base + at, real, 0.0)


@triton.jit
def mix_coefficients_kernel(
    parts: tl.tensor,
    squares: tl.tensor,
    base: tl.tensor,
    scales: tl.tensor,
    mixes: tl.tensor,
    norm_eps: float,
    eps: float,
    STEPS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
) -> None:
    pdl_wait_and_trigger()
    token, streams, numbers = tl.program_id(0), tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_PARTS)
    factor = tl.rsqrt(tl.sum(tl.load(squares + token * PARTS + numbers, numbers < PARTS, 0.0)) / K + norm_eps)
    parts, mix = parts + token * PARTS * 2 * N * (N + 2), mixes + token * N * (N + 2)

    sides = tl.arange(0, 2)[:, None]  # read, write
    vectors, real = sides * N + streams, (sides < 2) & (streams < N)
    gates = tl.sigmoid(_logits(parts, base, factor * tl.load(scales + sides), vectors, real, N, PARTS))
    cells, inside = 2 * N + streams[:, None] * N + streams, (streams < N)[:, None] & (streams < N)
    matrix = _logits(parts, base, factor * tl.load(scales + 2), cells, inside, N, PARTS)
    tl.store(mix + vectors, tl.where(sides == 0, gates + eps, 2 * gates), real)

    matrix = tl.where(streams < N, matrix, -float("inf"))
    matrix = tl.exp(matrix - tl.max(matrix, 1, keep_dims=True))
    matrix = tl.where(inside, matrix / tl.sum(matrix, 1, keep_dims=True) + eps, 0.0)
    matrix /= tl.sum(matrix, 0, keep_dims=True) + eps
    for _ in range(STEPS - 1):
        matrix /= tl.sum(matrix, 1, keep_dims=True) + eps
        matrix /= tl.sum(matrix, 0, keep_dims=True) + eps
    tl.store(mix + cells, matrix, inside)


def mix_coefficients(values: Tensor, weights: MixWeights, norm_eps: float) -> Tensor | MixSums:
    provider = providers.choose("mix_coefficients", values.device, values)
    if provider == few_tokens.SOURCE:
        return few_tokens.begin_mix(values, weights, norm_eps)
    num_tokens, n, width = values.shape
    squares: Tensor | None
    if provider == HC_GEMM:
        parts, squares = hc_gemm.project(values.flatten(1), weights.projection)
    else:
        parts, squares = narrow_gemm(values.flatten(1), weights.projection.flatten(0, 1), with_squares=True)
    mixes, num_parts = parts.new_empty(num_tokens, n * (n + 2)), parts.shape[1]
    mix_coefficients_kernel[(num_tokens,)](
        *(parts, squares, weights.base, weights.scale, mixes, norm_eps, weights.eps, weights.sinkhorn_steps),
        *(n, n * width, num_parts, next_power_of_2(n), next_power_of_2(num_parts)),
        num_warps=1,
        **launch_options(),
    )
    return mixes
