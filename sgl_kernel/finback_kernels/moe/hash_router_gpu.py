"""The hash router: the learned router's logits, then a warp for each token that weighs the table's experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback_kernels.gemm.narrow_gemm import narrow_gemm
from finback_kernels.gpu.common import launch_options, pdl_wait_and_trigger
from finback_kernels.moe.hash_router import HashGate
from finback_kernels.moe.router import Routing
from finback_kernels.moe.router_gpu import softplus


@triton.jit
def _route_by_hash_kernel(
    parts: tl.tensor,
    token_ids: tl.tensor,
    table: tl.tensor,
    num_live: tl.tensor,
    usage: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    scale: float,
    NORMALIZE: tl.constexpr,
    PARTS: tl.constexpr,
    E: tl.constexpr,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, places = tl.program_id(0), tl.arange(0, BLOCK)
    pdl_wait_and_trigger()
    real, live = places < CHOSEN, token < tl.load(num_live)
    chosen, logits = (
        tl.load(table + tl.load(token_ids + token) * CHOSEN + places, real, 0),
        tl.zeros([BLOCK], tl.float32),
    )
    for part in tl.static_range(PARTS):
        logits += tl.load(parts + (token * PARTS + part) * E + chosen)
    shares = tl.where(real, tl.sqrt(softplus(logits)), 0.0)
    if NORMALIZE:
        shares /= tl.sum(shares) + 1e-20
    pair, enlists = token * CHOSEN + places, real & live
    arrivals = tl.atomic_add(counts + chosen, 1, enlists, sem="relaxed")
    tl.store(experts + pair, tl.where(live, chosen, -1), real)
    tl.store(weights + pair, shares * scale, real)
    tl.store(pairs + chosen * tl.num_programs(0) + arrivals, pair, enlists)
    tl.atomic_add(usage + 0 * places, 1, enlists & (arrivals == 0), sem="relaxed")
    tl.atomic_add(usage + 1, 1, token == 0, sem="relaxed")


def route_by_hash(x: Tensor, token_ids: Tensor, gate: HashGate, num_live: Tensor, usage: Tensor) -> Routing:
    num_tokens, num_experts, num_chosen = len(x), len(gate.weight), gate.table.shape[1]
    experts, counts = token_ids.new_empty(num_tokens, num_chosen), token_ids.new_empty(num_experts)
    weights, pairs = torch.empty_like(experts, dtype=torch.float32), token_ids.new_empty(num_experts, num_tokens)
    routing = Routing(experts, weights, counts, pairs)
    parts, _ = narrow_gemm(x, gate.weight, zeros=counts)
    _route_by_hash_kernel[(num_tokens,)](
        *(parts, token_ids, gate.table, num_live, usage, *routing, gate.scale, gate.normalize),
        *(parts.shape[1], num_experts, num_chosen, triton.next_power_of_2(num_chosen)),
        num_warps=1,
        **launch_options(),
    )
    return routing
