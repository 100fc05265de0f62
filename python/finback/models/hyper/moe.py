"""The mixture of experts of V4.1 and V4: FP4 routed experts and one FP8 shared expert."""

from dataclasses import dataclass

from torch import Tensor

from finback.models.experts import ExpertWeights, Mixture
from finback.models.hyper.geometry import BaseGeometry
from finback.models.step import Step
from finback.models.tensors import Tensors
from finback.models.weights import Stored
from finback_kernels.formats import Format
from finback_kernels.moe.hash_router import HashGate, route_by_hash
from finback_kernels.moe.router import Gate, Routing, empty_workspace, route


@dataclass(frozen=True)
class Moe:
    gate: Gate | HashGate
    experts: Mixture

    @classmethod
    def load(cls, tensors: Tensors, geometry: BaseGeometry, quantize: bool, *, hashed: bool = False) -> "Moe":
        hidden, count, num_chosen = geometry.hidden_size, geometry.n_routed_experts, geometry.num_experts_per_tok
        weight, scale = tensors.values("gate.weight", count, hidden), geometry.routed_scaling_factor
        normalize = geometry.normalizes_routing()
        gate: Gate | HashGate
        if hashed:
            table = tensors.choices("gate.tid2eid", geometry.vocab_size, num_chosen, count)
            gate = HashGate(weight, table, normalize, scale)
        else:
            bias = tensors.float32("gate.bias", count, stored=Stored.BIAS)
            gate = Gate(weight, bias, num_chosen, normalize, scale, workspace=empty_workspace(count, tensors.device))
        routed = ExpertWeights(hidden, geometry.moe_intermediate_size, geometry.swiglu_limit, Tensors.fp4, Format.Q4I)
        shared = routed._replace(read=Tensors.fp8, format=Format.Q8)
        return cls(gate, Mixture.load(tensors, count, num_chosen, routed, shared, quantize))

    def route(self, x: Tensor, step: Step, usage: Tensor) -> Routing:
        if isinstance(self.gate, HashGate):
            return route_by_hash(x, step.token_ids, self.gate, step.num_live, usage)
        return route(x, self.gate, step.num_live, usage)
