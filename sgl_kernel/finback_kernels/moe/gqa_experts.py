"""Softmax routing, and SwiGLU experts on unquantised weights."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from finback_kernels.elementwise.gqa_layer import swiglu
from finback_kernels.moe.router import Routing, group_by_expert
from finback_kernels.op import any_dtype_op, op


@any_dtype_op
def softmax_route(logits: Tensor, num_chosen: int, normalize: bool, num_live: Tensor) -> Routing:
    """Chooses the experts of highest `logits` (float32 [T, E]), lower ids first on a tie.

    The weights are the softmax over the chosen experts if `normalize`, and over all of them otherwise.
    """
    experts = logits.argsort(dim=-1, descending=True, stable=True)[:, :num_chosen]
    weights = logits.gather(1, experts).softmax(-1) if normalize else logits.softmax(-1).gather(1, experts)
    live = torch.arange(len(logits), device=logits.device)[:, None] < num_live
    return group_by_expert(torch.where(live, experts, -1).int(), weights, logits.shape[1])


@op
def plain_experts(x: Tensor, routing: Routing, gate_up: Tensor, down: Tensor) -> Tensor:
    """Returns each choice's weighted output [T, k, D]; those of padding rows are unspecified.

    `x` [T, D], `gate_up` [E, 2I, D] and `down` [E, D, I] are contiguous.
    """
    num_tokens, num_chosen = routing.experts.shape
    out = x.new_zeros(num_tokens * num_chosen, x.shape[1])
    for expert, count in enumerate(routing.counts.tolist()):
        if count:
            pairs = routing.pairs[expert, :count]
            out[pairs] = linear(swiglu.twin(linear(x[pairs // num_chosen], gate_up[expert])), down[expert])
    return (out.view(num_tokens, num_chosen, -1) * routing.weights[..., None]).to(x.dtype)
