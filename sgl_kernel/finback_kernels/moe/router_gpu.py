"""The router: logits in parts, then a warp for each token that chooses its experts and enlists with them.

An expert's pairs are in arrival order, which no result depends on: each row of a GEMM is computed alone.
On Hopper, `route_few.cu` does all of this in one launch for a few tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from finback_kernels import providers
from finback_kernels.gemm.narrow_gemm import narrow_gemm
from finback_kernels.gpu.common import launch_options, pdl_wait_and_trigger
from finback_kernels.moe import route_few
from finback_kernels.moe.router import Gate, Routing


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Keeps its relative accuracy for very negative logits, where `log(1 + e^x)` would round to zero."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small * (1 / 3 - small * 0.25)))
    return tl.maximum(x, 0.0) + tl.where(small < 1 / 32, series, tl.log(1 + small))


@triton.jit
def _flip(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and an integer in the floats' order, which a warp reduces in one instruction."""
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _key(value: tl.tensor) -> tl.tensor:
    """Above -2^31, which marks what cannot be chosen. So NaN still chooses distinct real experts."""
    return tl.maximum(_flip(value.to(tl.int32, bitcast=True)), -(2**31) + 1)


@triton.jit
def _within_best_groups(
    keys: tl.tensor, ids: tl.tensor, E: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr
) -> tl.tensor:
    groups, group_keys = ids // (E // GROUPS), tl.full(keys.shape, -(2**31), tl.int32)
    for group in tl.static_range(GROUPS):
        members = tl.where(groups == group, keys, -(2**31))
        first = tl.max(members)
        second = tl.max(tl.where(ids == tl.min(tl.where(members == first, ids, E)), -(2**31), members))
        total = _flip(first).to(tl.float32, bitcast=True) + _flip(second).to(tl.float32, bitcast=True)
        group_keys = tl.where(groups == group, _key(total), group_keys)
    for _ in tl.static_range(KEPT):
        best = tl.min(tl.where(group_keys == tl.max(group_keys), groups, GROUPS))
        group_keys = tl.where(groups == best, -(2**31), group_keys)
    return tl.where(group_keys == -(2**31), keys, -(2**31))


@triton.jit
def route_kernel(
    parts: tl.tensor,
    bias: tl.tensor,
    marked_bias: tl.tensor,
    marks: tl.tensor,
    num_live: tl.tensor,
    usage: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    SCALE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    PARTS: tl.constexpr,
    E: tl.constexpr,
    CHOSEN: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_CHOSEN: tl.constexpr,
) -> None:
    token, ids, places = tl.program_id(0), tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_CHOSEN)
    biases = tl.load(bias + ids, ids < E, -float("inf"))
    pdl_wait_and_trigger()
    if marks is not None:
        biases = tl.where(tl.load(marks + token), tl.load(marked_bias + ids, ids < E, -float("inf")), biases)
    live, logits = token < tl.load(num_live), tl.zeros((BLOCK_E,), tl.float32)
    for part in tl.static_range(PARTS):
        logits += tl.load(parts + (token * PARTS + part) * E + ids, ids < E, 0.0)
    scores = tl.sigmoid(logits) if SIGMOID else tl.sqrt(softplus(logits))
    keys = tl.where(ids < E, _key(scores + biases), -(2**31))
    if KEPT_GROUPS < GROUPS:
        keys = _within_best_groups(keys, ids, E, GROUPS, KEPT_GROUPS)
    score_bits = scores.to(tl.int32, bitcast=True)
    chosen, chosen_bits = tl.zeros((BLOCK_CHOSEN,), tl.int32), tl.zeros((BLOCK_CHOSEN,), tl.int32)
    for place in tl.static_range(CHOSEN):
        best = tl.min(tl.where(keys == tl.max(keys), ids, BLOCK_E))
        chosen = tl.where(places == place, best, chosen)
        chosen_bits = tl.where(places == place, tl.sum(tl.where(ids == best, score_bits, 0)), chosen_bits)
        keys = tl.where(ids == best, -(2**31), keys)
    own, real = token * CHOSEN + places, places < CHOSEN
    arrivals = tl.atomic_add(counts + chosen, 1, real & live, sem="relaxed")
    shares = chosen_bits.to(tl.float32, bitcast=True)
    if NORMALIZE:
        shares /= tl.sum(shares) + 1e-20
    tl.store(weights + own, shares * SCALE, real)
    tl.store(experts + own, tl.where(live, chosen, -1), real)
    tl.store(pairs + chosen * tl.num_programs(0) + arrivals, own, real & live)
    tl.atomic_add(usage + 0 * places, 1, real & live & (arrivals == 0), sem="relaxed")
    tl.atomic_add(usage + 1, 1, token == 0, sem="relaxed")


def route(x: Tensor, gate: Gate, num_live: Tensor, usage: Tensor, marks: Tensor | None = None) -> Routing:
    marks = None if gate.marked_bias is None else marks
    num_tokens, num_experts, num_chosen = len(x), len(gate.bias), gate.num_chosen
    routing = Routing(
        experts=num_live.new_empty(num_tokens, num_chosen),
        weights=num_live.new_empty(num_tokens, num_chosen, dtype=torch.float32),
        counts=num_live.new_empty(num_experts),
        pairs=num_live.new_empty(num_experts, num_tokens),
    )
    if providers.choose("route", x.device, x, gate) == route_few.SOURCE:
        route_few.launch(x, gate, num_live, usage, routing, marks)
        return routing
    parts, _ = narrow_gemm(x, gate.weight, zeros=routing.counts)
    route_kernel[(num_tokens,)](
        *(parts, gate.bias, None if marks is None else gate.marked_bias, marks),
        *(num_live, usage, *routing, gate.scale, gate.normalize),
        *(gate.sigmoid, gate.num_groups, gate.num_kept_groups),
        *(parts.shape[1], num_experts, num_chosen, next_power_of_2(num_experts), next_power_of_2(num_chosen)),
        num_warps=1,
        **launch_options(),
    )
    return routing
