"""V3.2's two feed-forward blocks. Each returns [T, D], and any terms [T, n, D] that are still to be added to it."""

import math
from dataclasses import dataclass

from torch import Tensor

from finback.models.common import Common
from finback.models.deepseek_v32.checkpoint import Fp8Reader
from finback.models.deepseek_v32.geometry import Geometry
from finback.models.experts import ExpertWeights, Mixture
from finback.models.side_stream import SideStream
from finback.models.step import Step
from finback.models.tensors import Tensors
from finback.models.weights import Stored
from finback.parallel.collectives import all_reduce
from finback.parallel.groups import Group
from finback_kernels.formats import Format, Rows
from finback_kernels.moe.experts import Experts, shared_expert
from finback_kernels.moe.router import Gate, route


def _unclamped(geometry: Geometry, width: int) -> ExpertWeights:
    read = Fp8Reader(geometry.quantization_config.weight_block_size)
    return ExpertWeights(geometry.hidden_size, width, math.inf, read, Format.Q8, ("gate_proj", "up_proj", "down_proj"))


@dataclass(frozen=True)
class Dense:
    """One wide expert, whose width the attention group divides."""

    expert: Experts
    group: Group
    quantize: bool

    @classmethod
    def load(cls, layer: Tensors, geometry: Geometry, quantize: bool) -> "Dense":
        group = layer.ranks.attention
        return cls(_unclamped(geometry, geometry.intermediate_size).load(layer, ["mlp"], group.share), group, quantize)

    def __call__(self, x: Tensor, rows: Rows, step: Step) -> tuple[Tensor, Tensor | None]:
        return all_reduce(shared_expert(rows, self.expert, self.quantize), self.group), None


@dataclass(frozen=True)
class Moe:
    gate: Gate
    experts: Mixture
    side: SideStream
    usage: Tensor

    @classmethod
    def load(cls, layer: Tensors, common: Common[Geometry]) -> "Moe":
        geometry = common.geometry
        tensors, count, width = layer.below("mlp"), geometry.n_routed_experts, geometry.moe_intermediate_size
        gate = Gate(
            weight=tensors.values("gate.weight", count, geometry.hidden_size),
            bias=tensors.float32("gate.e_score_correction_bias", count, stored=Stored.BIAS),
            num_chosen=geometry.num_experts_per_tok,
            normalize=geometry.norm_topk_prob,
            scale=geometry.routed_scaling_factor,
            sigmoid=True,
            num_groups=geometry.n_group,
            num_kept_groups=geometry.topk_group,
        )
        routed, shared = _unclamped(geometry, width), _unclamped(geometry, geometry.n_shared_experts * width)
        experts = Mixture.load(tensors, count, gate.num_chosen, routed, shared, common.quantize)
        return cls(gate, experts, common.side, common.expert_usage)

    def __call__(self, x: Tensor, rows: Rows, step: Step) -> tuple[Tensor, Tensor | None]:
        self.side.fork()
        routed = self.experts.run_routed(rows, route(x, self.gate, step.num_live, self.usage), step)
        with self.side.join():
            shared = self.experts.run_shared(rows)
        return self.experts.combine(shared, routed)
