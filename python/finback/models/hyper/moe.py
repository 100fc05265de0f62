"""The mixture of experts of V4.1 and V4: FP4 or FP8 routed experts and one FP8 shared expert."""

from dataclasses import dataclass

from torch import Tensor

from finback.models.allocator import Allocator
from finback.models.experts import ExpertWeights, FusedMoe
from finback.models.hyper.config import HyperConfig
from finback.models.hyper.formats import routed_encoding
from finback.models.step import Step
from finback.models.weights import Stored
from finback_kernels.moe.hash_router import HashGate, route_by_hash
from finback_kernels.moe.router import Gate, Routing, empty_workspace, route


@dataclass(frozen=True)
class Moe:
    gate: Gate | HashGate
    experts: FusedMoe

    @classmethod
    def allocate(cls, allocator: Allocator, hf_config: HyperConfig, quantize: bool, *, hashed: bool = False) -> "Moe":
        hidden, count, num_chosen = hf_config.hidden_size, hf_config.n_routed_experts, hf_config.num_experts_per_tok
        weight, scale = allocator.values("gate.weight", count, hidden), hf_config.routed_scaling_factor
        normalize = hf_config.normalizes_routing()
        gate: Gate | HashGate
        if hashed:
            table = allocator.choices("gate.tid2eid", hf_config.vocab_size, num_chosen, count)
            gate = HashGate(weight, table, normalize, scale)
        else:
            bias = allocator.float32("gate.bias", count, stored=Stored.BIAS)
            gate = Gate(weight, bias, num_chosen, normalize, scale, workspace=empty_workspace(count, allocator.device))
        shared = ExpertWeights(hidden, hf_config.moe_intermediate_size, hf_config.swiglu_limit, allocator.encoding)
        routed = shared._replace(encoding=routed_encoding(allocator, hf_config))
        return cls(gate, FusedMoe.allocate(allocator, count, num_chosen, routed, shared, quantize))

    def route(self, x: Tensor, step: Step, usage: Tensor) -> Routing:
        if isinstance(self.gate, HashGate):
            return route_by_hash(x, step.token_ids, self.gate, step.num_live, usage)
        return route(x, self.gate, step.num_live, usage, step.images.marks if step.images else None)
