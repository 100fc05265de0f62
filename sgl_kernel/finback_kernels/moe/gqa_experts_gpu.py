"""Softmax routing and grouped BF16 experts. The counts stay on the device.

A grouped product is launched with enough row tiles for any routing. Each program works out from the counts which
expert its tile belongs to, gathers that expert's rows, and scatters the results to their pairs' places.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback_kernels.gpu import cards
from finback_kernels.gpu.common import launch_options, pdl_wait_and_trigger, round_bf16
from finback_kernels.moe.router import Routing

_PAIR_BLOCK = 2048
_TALL_FROM_ROWS = 32  # rows for the average expert; below this, reading the weights is the cost
LOWEST = tl.constexpr(-3e38)
INF = tl.constexpr(float("inf"))


def softmax_route(logits: Tensor, num_chosen: int, normalize: bool, num_live: Tensor) -> Routing:
    num_tokens, num_experts = logits.shape
    assert logits.is_contiguous()
    routing = Routing(
        experts=logits.new_empty(num_tokens, num_chosen, dtype=torch.int32),
        weights=logits.new_empty(num_tokens, num_chosen),
        counts=logits.new_empty(num_experts, dtype=torch.int32),
        pairs=logits.new_empty(num_experts, num_tokens, dtype=torch.int32),
    )
    sizes = (num_experts, triton.next_power_of_2(num_experts), num_chosen)
    _choose_kernel[(num_tokens,)](
        routing.experts, routing.weights, logits, num_live, *sizes, normalize, num_warps=1, **launch_options()
    )
    _group_kernel[(num_experts,)](
        routing.counts,
        routing.pairs,
        routing.experts,
        num_tokens,
        num_chosen,
        _PAIR_BLOCK,
        num_warps=8,
        **launch_options(),
    )
    return routing


def plain_experts(x: Tensor, routing: Routing, gate_up: Tensor, down: Tensor) -> Tensor:
    hidden = _grouped_product(x, routing, gate_up, gated=True)
    return _grouped_product(hidden, routing, down, gated=False)


def _grouped_product(x: Tensor, routing: Routing, weight: Tensor, gated: bool) -> Tensor:
    """Gated, token rows [T, K] to their SwiGLU [T, k, N / 2]; otherwise pair rows [T, k, K] to weighted [T, k, N]."""
    assert x.is_contiguous() and weight.is_contiguous()
    (num_tokens, num_chosen), (num_experts, num_outputs, num_inputs) = routing.experts.shape, weight.shape
    num_pairs, num_outputs = num_tokens * num_chosen, num_outputs // 2 if gated else num_outputs
    tall = num_pairs >= _TALL_FROM_ROWS * num_experts
    rows, columns, depth = (128, 128, 64) if tall else (16, 32, 128)
    if tall and gated and cards.card_of(x.device).shared_bytes < 192 * 1024:  # four stages of rows, gate and up
        columns //= 2
    out = x.new_empty(num_tokens, num_chosen, num_outputs)
    num_tiles = num_pairs // rows + min(num_experts, num_pairs)
    routes = (routing.counts, routing.pairs, routing.weights, num_tokens)
    sizes = (num_experts, triton.next_power_of_2(num_experts), num_chosen, num_outputs, num_inputs)
    _product_kernel[num_tiles, triton.cdiv(num_outputs, columns)](
        out, x, weight, *routes, *sizes, gated, rows, columns, depth, num_warps=8 if tall else 4, **launch_options()
    )
    return out


@triton.jit(do_not_specialize_on_alignment=["num_live"])
def _choose_kernel(
    experts: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    num_live: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:
    pdl_wait_and_trigger()
    token, ids = tl.program_id(0), tl.arange(0, PADDED_EXPERTS)
    values = tl.load(logits + token.to(tl.int64) * EXPERTS + ids, ids < EXPERTS, -INF)
    # A row of NaN must still choose distinct experts, or it could overrun an expert's list of pairs.
    remaining = tl.where(ids < EXPERTS, tl.where(values > LOWEST, values, LOWEST), -INF)
    masses = tl.exp(values - tl.max(remaining))
    ranks = tl.full([PADDED_EXPERTS], -1, tl.int32)
    for rank in range(CHOSEN):
        best = ids == tl.argmax(remaining, 0)
        ranks, remaining = tl.where(best, rank, ranks), tl.where(best, -INF, remaining)
    total = tl.sum(tl.where(ranks >= 0, masses, 0.0) if NORMALIZE else masses)
    tl.store(experts + token * CHOSEN + ranks, tl.where(token < tl.load(num_live), ids, -1), ranks >= 0)
    tl.store(weights + token * CHOSEN + ranks, masses / total, ranks >= 0)


@triton.jit(do_not_specialize=["num_tokens"])
def _group_kernel(
    counts: tl.tensor,
    pairs: tl.tensor,
    experts: tl.tensor,
    num_tokens: tl.tensor,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait_and_trigger()
    expert, count = tl.program_id(0), 0
    for first in range(0, num_tokens * CHOSEN, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        own = tl.load(experts + ids, ids < num_tokens * CHOSEN, -1) == expert
        tl.store(pairs + expert * num_tokens + count + tl.cumsum(own.to(tl.int32), 0) - 1, ids, own)
        count += tl.sum(own.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["num_tokens"])
def _product_kernel(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    factors: tl.tensor,
    num_tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    pdl_wait_and_trigger()
    # Programs that run together share both rows and weights through the L2 cache.
    column_tile, tile = tl.swizzle2d(tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), 8)
    ids = tl.arange(0, PADDED_EXPERTS)
    num_tiles = tl.cdiv(tl.load(counts + ids, ids < EXPERTS, 0), ROWS)
    earlier = tl.cumsum(num_tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    members = (tile - tl.sum(tl.where(earlier, num_tiles, 0))) * ROWS + tl.arange(0, ROWS)
    live = members < tl.load(counts + expert)
    pair = tl.load(pairs + expert * num_tokens + members, live, 0).to(tl.int64)

    columns, depths = column_tile * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    inputs = x + (pair // CHOSEN if GATED else pair)[:, None] * INPUTS + depths[None, :]
    first_row = expert.to(tl.int64) * (2 * OUTPUTS if GATED else OUTPUTS)
    weights = weight + (first_row + columns % OUTPUTS)[None, :] * INPUTS + depths[:, None]
    result, up = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in tl.range(0, INPUTS, DEPTH, num_stages=4):
        inside = first + depths < INPUTS
        block = tl.load(inputs + first, live[:, None] & inside[None, :], 0.0)
        result = tl.dot(block, tl.load(weights + first, inside[:, None], 0.0), result)
        if GATED:
            up = tl.dot(block, tl.load(weights + OUTPUTS * INPUTS + first, inside[:, None], 0.0), up)
    result = round_bf16(result)
    if GATED:
        result = result * tl.sigmoid(result) * round_bf16(up)
    else:
        result *= tl.load(factors + pair, live, 0.0)[:, None]
    tl.store(out + pair[:, None] * OUTPUTS + columns[None, :], result, live[:, None] & (columns < OUTPUTS)[None, :])
