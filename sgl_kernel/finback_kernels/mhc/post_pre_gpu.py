"""Two launches, which keep the rest of the mix and its Sinkhorn steps off a layer's critical path.

The first writes a block of columns and takes its share of the read logits and of the squares. The second adds the
shares, and reads, norms and quantises a token.
"""

# Triton builds its tuples by concatenation, and takes no annotation for them.
# mypy: disable-error-code="assignment,var-annotated"

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback_kernels import providers
from finback_kernels.formats import empty_rows
from finback_kernels.gpu import cards
from finback_kernels.gpu.common import (
    inverse_of_power,
    launch_options,
    pdl_wait_and_trigger,
    prefetch,
    q8_scale,
    round_bf16,
)
from finback_kernels.gpu.e4m3 import to_e4m3
from finback_kernels.mhc import advance_streams as few_tokens
from finback_kernels.mhc import wide_boundary
from finback_kernels.mhc.streams import Advanced, MixWeights, Streams

FEW_TOKENS = 256  # beyond this, the tokens of a program share its weights
FEW_TILE, MANY_TILE = (1, 256), (4, 512)  # tokens and columns


@triton.jit(do_not_specialize=["num_tokens"])
def _write_streams_kernel(
    values: tl.tensor,
    mixes: tl.tensor,
    output: tl.tensor,
    routed: tl.tensor,
    projection: tl.tensor,
    written: tl.tensor,
    shares: tl.tensor,
    num_tokens: int,
    TERM_STRIDE: tl.constexpr,
    N: tl.constexpr,
    D: tl.constexpr,
    ROUTED: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.minimum(tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], num_tokens - 1).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = column < D
    if TOKENS == 1:
        lines = tl.minimum(tl.program_id(1) * BLOCK + 64 * tl.arange(0, BLOCK // 64), D - 1)
        rows = tl.minimum(tl.arange(0, 16), N * N - 1)[:, None] * D
        prefetch(projection + rows + lines)
        prefetch(projection + TERM_STRIDE + rows + lines)
    pdl_wait_and_trigger()
    streams = ()
    for j in tl.static_range(N):
        streams += (tl.load(values + (token * N + j) * D + column, inside, 0.0).to(tl.float32),)
    if output is not None:
        pending, mix = tl.load(output + token * D + column, inside, 0.0).to(tl.float32), mixes + token * N * (N + 2)
        for term in tl.static_range(ROUTED):
            pending += tl.load(routed + (token * ROUTED + term) * D + column, inside, 0.0).to(tl.float32)
        sources, streams = streams, ()
        for j in tl.static_range(N):
            stream = tl.load(mix + N + j) * round_bf16(pending)
            for i in tl.static_range(N):
                stream += tl.load(mix + (2 + i) * N + j) * sources[i]
            streams += (round_bf16(stream),)

    sums = ()
    for logit in tl.static_range(N + 1):  # the last is the sum of squares
        products = tl.zeros((TOKENS, BLOCK), tl.float32)
        for j in tl.static_range(N):
            factor = streams[j]
            if logit < N:
                at = projection + (logit * N + j) * D + tl.broadcast_to(column, (TOKENS, BLOCK))
                factor = tl.load(at, inside, 0.0).to(tl.float32) + tl.load(at + TERM_STRIDE, inside, 0.0).to(tl.float32)
            products += streams[j] * factor
        sums += (products,)
    if output is not None:  # after the loads, which a store would otherwise hold back
        for j in tl.static_range(N):
            tl.store(written + (token * N + j) * D + column, streams[j].to(tl.bfloat16), inside)
    for logit in tl.static_range(N + 1):
        target = shares + (token * (N + 1) + logit) * tl.num_programs(1) + tl.program_id(1)
        tl.store(target, tl.sum(sums[logit], 1, keep_dims=True))


@triton.jit
def _add_shares(shares: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """Every thread adds them all, which is quicker than an exchange."""
    total = tl.load(shares)
    for part in tl.static_range(1, PARTS):
        total += tl.load(shares + part)
    return total


@triton.jit
def _read_streams_kernel(
    values: tl.tensor,
    shares: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    norm_eps: float,
    eps: float,
    N: tl.constexpr,
    D: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, biases = column < D, ()
    gain, slope = tl.load(norm + column, inside, 0.0).to(tl.float32), tl.load(scale)
    for j in tl.static_range(N):
        biases += (tl.load(base + j),)
    pdl_wait_and_trigger()
    shares += token * (N + 1) * PARTS
    slope *= tl.rsqrt(_add_shares(shares + N * PARTS, PARTS) / (N * D) + norm_eps)
    x = tl.zeros((BLOCK,), tl.float32)
    for j in tl.static_range(N):
        read = tl.sigmoid(slope * _add_shares(shares + j * PARTS, PARTS) + biases[j]) + eps
        x += read * tl.load(values + (token * N + j) * D + column, inside, 0.0).to(tl.float32)
    x = round_bf16(x)
    x = round_bf16(x * tl.rsqrt(tl.sum(x * x) / D + norm_eps) * gain)
    row_scale = q8_scale(tl.max(tl.abs(x)))
    tl.store(out + token * D + column, x.to(tl.bfloat16), inside)
    tl.store(codes + token * D + column, to_e4m3(x * inverse_of_power(row_scale)), inside)
    tl.store(scales + token, row_scale)


def hc_post_pre(streams: Streams, weights: MixWeights, norm: Tensor, eps: float) -> Advanced:
    provider = providers.choose("hc_post_pre", norm.device, streams, norm, weights)
    if provider != few_tokens.SOURCE or not few_tokens.reduces(streams):
        streams = streams.reduced()
    if provider == few_tokens.SOURCE:
        return few_tokens.advance(streams, norm, eps, weights)
    if provider == wide_boundary.SOURCE:
        return wide_boundary.advance(streams, norm, eps, weights, computes_pre=True)
    num_tokens, n, width = streams.values.shape
    tokens, columns = FEW_TILE if num_tokens <= FEW_TOKENS and not cards.is_deterministic(norm.device) else MANY_TILE
    num_parts = triton.cdiv(width, columns)
    written = None if streams.output is None else torch.empty_like(streams.values)
    shares = weights.base.new_empty(num_tokens, n + 1, num_parts)
    _write_streams_kernel[triton.cdiv(num_tokens, tokens), num_parts](
        *(streams.values, None if written is None else streams.mix, streams.output, streams.routed),
        *(weights.projection, written, shares, num_tokens, weights.projection.stride(0)),
        *(n, width, streams.num_routed, tokens, columns),
        num_warps=tokens * columns // 256,
        **launch_options(),
    )
    x, block = streams.values.new_empty(num_tokens, width), triton.next_power_of_2(width)
    rows = empty_rows(x)
    _read_streams_kernel[(num_tokens,)](
        *(streams.values if written is None else written, shares, weights.base, weights.scale, norm, x, *rows),
        *(eps, weights.eps, n, width, num_parts, block),
        num_warps=min(max(block // 512, 1), 16),
        **launch_options(),
    )
    return Advanced(written, x, rows)
