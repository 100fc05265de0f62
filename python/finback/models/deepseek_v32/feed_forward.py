"""V3.2's two feed-forward blocks."""

import math
from dataclasses import dataclass

from torch import Tensor

from finback.models.allocator import Allocator
from finback.models.common import Common
from finback.models.deepseek_v32.checkpoint import encoding_of
from finback.models.deepseek_v32.config import DeepseekV32Config
from finback.models.experts import ExpertWeights, FusedMoe
from finback.models.side_stream import SideStream
from finback.models.step import Step
from finback.models.weights import Stored
from finback.parallel.exchange import Output, sum_output
from finback.parallel.groups import Group
from finback_kernels.formats import Rows
from finback_kernels.moe.experts import Experts, shared_expert
from finback_kernels.moe.router import Gate, route


def _unclamped(hf_config: DeepseekV32Config, width: int) -> ExpertWeights:
    names = ("gate_proj", "up_proj", "down_proj")
    return ExpertWeights(hf_config.hidden_size, width, math.inf, encoding_of(hf_config), names)


@dataclass(frozen=True)
class Dense:
    """One wide expert, whose width the attention group divides."""

    expert: Experts
    group: Group
    quantize: bool

    @classmethod
    def allocate(cls, layer: Allocator, hf_config: DeepseekV32Config, quantize: bool) -> "Dense":
        group = layer.ranks.attention
        return cls(
            _unclamped(hf_config, hf_config.intermediate_size).allocate(layer, ["mlp"], group.share), group, quantize
        )

    def __call__(self, x: Tensor, quantized: Rows, step: Step) -> Output:
        return sum_output(shared_expert(quantized, self.expert, self.quantize), self.group)


@dataclass(frozen=True)
class Moe:
    gate: Gate
    experts: FusedMoe
    side: SideStream
    usage: Tensor

    @classmethod
    def allocate(cls, layer: Allocator, common: Common[DeepseekV32Config]) -> "Moe":
        hf_config = common.hf_config
        allocator, count, width = layer.below("mlp"), hf_config.n_routed_experts, hf_config.moe_intermediate_size
        gate = Gate(
            weight=allocator.values("gate.weight", count, hf_config.hidden_size),
            bias=allocator.float32("gate.e_score_correction_bias", count, stored=Stored.BIAS),
            num_chosen=hf_config.num_experts_per_tok,
            normalize=hf_config.norm_topk_prob,
            scale=hf_config.routed_scaling_factor,
            sigmoid=True,
            num_groups=hf_config.n_group,
            num_kept_groups=hf_config.topk_group,
        )
        routed, shared = _unclamped(hf_config, width), _unclamped(hf_config, hf_config.n_shared_experts * width)
        experts = FusedMoe.allocate(allocator, count, gate.num_chosen, routed, shared, common.quantize)
        return cls(gate, experts, common.side, common.expert_usage)

    def __call__(self, x: Tensor, quantized: Rows, step: Step) -> Output:
        self.side.fork()
        routed = self.experts.run_routed(quantized, route(x, self.gate, step.num_live, self.usage), step, self.side)
        with self.side.join():
            shared = self.experts.run_shared(quantized)
        return self.experts.combine(shared, routed)
