"""The router of DeepSeek-V4's first layers, where a token's id fixes its experts."""

from typing import NamedTuple

import torch
from torch import Tensor

from finback_kernels.moe.router import Routing, group_by_expert
from finback_kernels.op import op


class HashGate(NamedTuple):
    weight: Tensor  # [E, D]
    table: Tensor  # [V, k] int32: each token's experts, all different
    normalize: bool
    scale: float


@op
def route_by_hash(x: Tensor, token_ids: Tensor, gate: HashGate, num_live: Tensor, usage: Tensor) -> Routing:
    """Like `route`, with the table's experts in the table's order."""
    experts = gate.table[token_ids]
    weights = torch.nn.functional.softplus((x.float() @ gate.weight.float().T).gather(1, experts.long())).sqrt()
    divisor = weights.sum(-1, keepdim=True) + 1e-20 if gate.normalize else 1
    experts[int(num_live) :] = -1
    routing = group_by_expert(experts, weights / divisor * gate.scale, len(gate.weight))
    usage += usage.new_tensor([int(routing.counts.count_nonzero()), 1])
    return routing
