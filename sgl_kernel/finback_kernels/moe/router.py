"""DeepSeek's expert router."""

from typing import NamedTuple

import torch
from torch import Tensor

from finback_kernels.op import op

WORKSPACE_TOKENS = 32


class Routing(NamedTuple):
    """Each token's k experts, and each expert's tokens. Choice j of token t is the pair `t * k + j`."""

    experts: Tensor  # [T, k] int32, best first; -1 for padding rows
    weights: Tensor  # [T, k] float32
    counts: Tensor  # [E] int32
    pairs: Tensor  # [E, T] int32; the first `counts[e]` are expert e's, in any order


class Gate(NamedTuple):
    weight: Tensor  # [E, D]
    bias: Tensor  # [E] float32
    num_chosen: int
    normalize: bool
    scale: float
    sigmoid: bool = False  # scores are `sigmoid(logit)`, not `sqrt(softplus(logit))`
    num_groups: int = 1  # equal runs of experts, each ranked by the sum of its two best
    num_kept_groups: int = 1  # the best groups, within which a token chooses
    workspace: Tensor | None = None  # from `empty_workspace`, to route a few tokens in one launch; one call at a time
    marked_bias: Tensor | None = None  # takes the place of `bias` for marked tokens, which are those of images


def empty_workspace(num_experts: int, device: torch.device) -> Tensor:
    """Where the kernel's blocks pass each other scores. Every call leaves it empty again."""
    return torch.zeros(WORKSPACE_TOKENS, num_experts, dtype=torch.int32, device=device)


def group_by_expert(experts: Tensor, weights: Tensor, num_experts: int) -> Routing:
    counts = torch.zeros(num_experts, dtype=torch.int32, device=experts.device)
    pairs = torch.zeros(num_experts, len(experts), dtype=torch.int32, device=experts.device)
    for expert in experts[experts >= 0].unique().tolist():
        own = (experts.flatten() == expert).nonzero()[:, 0]
        counts[expert], pairs[expert, : len(own)] = len(own), own
    return Routing(experts, weights, counts, pairs)


def _within_best_groups(ranked: Tensor, gate: Gate) -> Tensor:
    groups = ranked.unflatten(1, (gate.num_groups, -1))
    dropped = groups.topk(2).values.sum(-1).argsort(dim=-1, descending=True, stable=True)[:, gate.num_kept_groups :]
    return groups.scatter(1, dropped[..., None].expand(-1, -1, groups.shape[2]), -torch.inf).flatten(1)


@op
def route(x: Tensor, gate: Gate, num_live: Tensor, usage: Tensor, marks: Tensor | None = None) -> Routing:
    """Chooses the k experts of highest score plus bias, lower ids first on a tie.

    The bias has no part in the weights. `usage` [2] int64 gains the number of experts chosen at all, and 1.
    `marks` [T, 1] is bool.
    """
    logits = x.float() @ gate.weight.float().T
    scores = logits.sigmoid() if gate.sigmoid else torch.nn.functional.softplus(logits).sqrt()
    ranked = scores + gate.bias
    if marks is not None and gate.marked_bias is not None:
        ranked = torch.where(marks, scores + gate.marked_bias, ranked)
    if gate.num_kept_groups < gate.num_groups:
        ranked = _within_best_groups(ranked, gate)
    experts = ranked.argsort(dim=-1, descending=True, stable=True)[:, : gate.num_chosen]
    weights = scores.gather(1, experts)
    if gate.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    live = torch.arange(len(x), device=x.device)[:, None] < num_live
    routing = group_by_expert(torch.where(live, experts, -1).int(), weights * gate.scale, len(gate.bias))
    usage[0] += routing.counts.count_nonzero()
    usage[1] += 1
    return routing
