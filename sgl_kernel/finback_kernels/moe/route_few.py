"""Launches `route_few.cu`."""

from typing import NamedTuple

from torch import Tensor
from triton import cdiv

from finback_kernels.gpu import nvrtc
from finback_kernels.gpu.arguments import Pointer
from finback_kernels.moe.router import Gate, Routing

SOURCE = "route_few.cu"
_THREADS = 256
_MAX_EXPERTS, _MAX_INPUTS = 512, 7168  # more would not fit in registers


class Problem(NamedTuple):
    """The kernel's parameter."""

    x: Tensor
    weight: Tensor
    bias: Tensor
    marked_bias: Pointer
    marks: Pointer
    workspace: Pointer
    num_live: Tensor
    usage: Tensor
    experts: Tensor
    weights: Tensor
    counts: Tensor
    pairs: Tensor
    num_tokens: int
    normalize: bool
    scale: float


def fits(x: Tensor, gate: Gate) -> bool:
    num_experts, num_inputs = gate.weight.shape
    few = gate.workspace is not None and len(x) <= len(gate.workspace)
    plain = not gate.sigmoid and gate.num_kept_groups == gate.num_groups
    aligned = num_experts % 4 == 0 and num_inputs % 8 == 0
    small = num_experts <= _MAX_EXPERTS and num_inputs <= _MAX_INPUTS and gate.num_chosen <= 32
    return few and plain and aligned and small


def launch(x: Tensor, gate: Gate, num_live: Tensor, usage: Tensor, routing: Routing, marks: Tensor | None) -> None:
    """Fills `routing`. An SM holds one block, and there are no more teams than can start at once."""
    num_experts, num_inputs = gate.weight.shape
    num_scorers = cdiv(num_experts, 8)
    num_teams = max(min(cdiv(len(x), 4), (nvrtc.num_sms(x.device) - 1) // num_scorers), 1)
    kernel = nvrtc.load_kernel(
        SOURCE, "route_few", E=num_experts, K=num_inputs, CHOSEN=gate.num_chosen, MARKS=marks is not None
    )
    problem = Problem(
        x=x,
        weight=gate.weight,
        bias=gate.bias,
        marked_bias=gate.marked_bias,
        marks=marks,
        workspace=gate.workspace,
        num_live=num_live,
        usage=usage,
        **routing._asdict(),
        num_tokens=len(x),
        normalize=gate.normalize,
        scale=gate.scale,
    )
    kernel.launch((num_teams * num_scorers + 1,), _THREADS, 0, problem, most_shared=True)
