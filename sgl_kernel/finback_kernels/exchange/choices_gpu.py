"""Enlists choices with the experts that a rank holds, and sums what those return."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback_kernels.exchange.choices import ExpertMap
from finback_kernels.gpu.common import launch_options, pdl_wait_and_trigger
from finback_kernels.moe.router import Routing

_PAIR_BLOCK, _COLUMN_BLOCK = 256, 1024


@triton.jit(do_not_specialize=["num_tokens", "start", "stop"])
def _regroup_kernel(
    experts: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    num_tokens: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """As in the router, an expert's pairs are in arrival order, which no result depends on."""
    pdl_wait_and_trigger()
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(experts + pair, pair < num_tokens * CHOSEN, -1)
    held = (expert >= start) & (expert < stop)
    arrival = tl.atomic_add(counts + (expert - start), 1, held, sem="relaxed")
    tl.store(pairs + (expert - start).to(tl.int64) * num_tokens + arrival, pair, held)


def regroup(experts: Tensor, weights: Tensor, start: int, stop: int) -> Routing:
    assert experts.is_contiguous() and weights.is_contiguous()
    num_tokens, num_chosen = experts.shape
    counts, pairs = experts.new_zeros(stop - start), experts.new_empty(stop - start, num_tokens)
    _regroup_kernel[(triton.cdiv(experts.numel(), _PAIR_BLOCK),)](
        experts, counts, pairs, num_tokens, start, stop, num_chosen, _PAIR_BLOCK, **launch_options()
    )
    return Routing(experts, weights, counts, pairs)


@triton.jit(do_not_specialize=["num_tokens", "turn"])
def _place_kernel(
    experts: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    loads: tl.tensor,
    placed: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    num_tokens: tl.tensor,
    turn: tl.tensor,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait_and_trigger()
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = pair < num_tokens * CHOSEN
    expert = tl.load(experts + pair, inside, -1)
    live = expert >= 0
    first, end = tl.load(starts + expert, live, 0), tl.load(starts + expert + 1, live, 1)
    slot = tl.load(slots + first + (pair // CHOSEN + turn) % (end - first), live, -1)
    tl.store(placed + pair, slot, inside)
    arrival = tl.atomic_add(counts + slot, 1, live, sem="relaxed")
    tl.store(pairs + slot.to(tl.int64) * num_tokens + arrival, pair, live)
    tl.atomic_add(loads + slot, 1, live, sem="relaxed")


def place_choices(experts: Tensor, weights: Tensor, table: ExpertMap, turn: int) -> Routing:
    assert experts.is_contiguous() and weights.is_contiguous()
    (num_tokens, num_chosen), num_slots = experts.shape, len(table.slots)
    placed, counts, pairs = (
        torch.empty_like(experts),
        experts.new_zeros(num_slots),
        experts.new_empty(num_slots, num_tokens),
    )
    _place_kernel[(triton.cdiv(experts.numel(), _PAIR_BLOCK),)](
        experts, *table, placed, counts, pairs, num_tokens, turn, num_chosen, _PAIR_BLOCK, **launch_options()
    )
    return Routing(placed, weights, counts, pairs)


@triton.jit(do_not_specialize=["start", "stop"])
def _sum_kernel(
    terms: tl.tensor,
    addend: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    TERMS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait_and_trigger()
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, total = columns < WIDTH, tl.zeros((BLOCK,), tl.float32)
    for term in tl.static_range(TERMS):
        wanted = inside
        if experts is not None:
            expert = tl.load(experts + token * TERMS + term)
            wanted = inside & (expert >= start) & (expert < stop)
        total += tl.load(terms + (token * TERMS + term) * WIDTH + columns, wanted, 0.0).to(tl.float32)
    if addend is not None:
        total += tl.load(addend + token * WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, total, inside)


def sum_choices(
    terms: Tensor, addend: Tensor | None = None, experts: Tensor | None = None, start: int = 0, stop: int = 0
) -> Tensor:
    assert terms.is_contiguous()
    num_tokens, num_terms, width = terms.shape
    out = terms.new_empty(num_tokens, width)
    _sum_kernel[(num_tokens, triton.cdiv(width, _COLUMN_BLOCK))](
        terms, addend, experts, out, start, stop, num_terms, width, _COLUMN_BLOCK, **launch_options()
    )
    return out
