"""Clamped SwiGLU experts on quantised weights."""

from typing import NamedTuple

import torch
from torch import Tensor

from finback_kernels.formats import Format, Matrix, Rows
from finback_kernels.moe.router import Routing
from finback_kernels.op import op


class Experts(NamedTuple):
    gate_up: Matrix  # N = 2I: the gate's rows, then the up projection's
    down: Matrix
    limit: float  # the gate is clamped from above, the up projection from both sides
    num_shards: int = 1  # tokens choose among this many times as many experts; it only sizes the kernels' tiles
    workspace: Tensor | None = None  # from `empty_counters`, to run narrow experts in one launch; one call at a time


def empty_counters(num_experts: int, device: torch.device) -> Tensor:
    """Where the kernel's blocks meet. Every call leaves them at zero again."""
    return torch.zeros(2 * num_experts, dtype=torch.int32, device=device)


def swiglu(x: Tensor, factors: Tensor | float, experts: Experts, index: int, dtype: torch.dtype) -> Tensor:
    """The hidden rows of expert `index` for float32 `x`, times `factors`."""
    gate, up = (x @ experts.gate_up.dequantize(index).T).to(dtype).float().chunk(2, -1)
    hidden = torch.nn.functional.silu(gate.clamp(max=experts.limit)) * up.clamp(-experts.limit, experts.limit)
    return (factors * hidden).to(dtype)


def project_down(hidden: Tensor, experts: Experts, index: int, quantize: bool) -> Tensor:
    return (Format.Q8.round(hidden, quantize).float() @ experts.down.dequantize(index).T).to(hidden.dtype)


@op
def shared_expert(x: Rows, experts: Experts, quantize: bool) -> Tensor:
    """Runs the one expert on every row: [T, D] to [T, D]."""
    return project_down(swiglu(x.dequantize()[:, 0], 1.0, experts, 0, x.dtype), experts, 0, quantize)


@op
def routed_experts(x: Rows, routing: Routing, experts: Experts, quantize: bool) -> Tensor:
    """Returns each choice's weighted output [T, k, D]; those of padding rows are unspecified.

    The routing weight is applied before the down projection's quantiser.
    """
    num_tokens, num_chosen = routing.experts.shape
    values = x.dequantize()[:, 0]
    out = values.new_zeros(num_tokens * num_chosen, experts.down.num_outputs, dtype=x.dtype)
    for index, count in enumerate(routing.counts.tolist()):
        if count:
            pairs = routing.pairs[index, :count]
            factors = routing.weights.flatten()[pairs, None]
            hidden = swiglu(values[pairs // num_chosen], factors, experts, index, x.dtype)
            out[pairs] = project_down(hidden, experts, index, quantize)
    return out.view(num_tokens, num_chosen, -1)
