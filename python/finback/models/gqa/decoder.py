"""The forward pass. No launch depends on a context length, so a graph holds all of it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from finback.config.layout import PipelineStage
from finback.models.crossing import Crossing, Row
from finback.models.embedding import VocabParallelEmbedding
from finback.models.gqa.config import GqaConfig
from finback.models.gqa.rope import Rope
from finback.models.kv_cache import Pools
from finback.models.step import Step
from finback.parallel.collectives import all_reduce
from finback.parallel.exchange import Exchange, Inputs, sum_terms
from finback.parallel.groups import Group
from finback_kernels.attention.paged_attention import Sequences, paged_attention
from finback_kernels.elementwise.gqa_layer import HeadNorms, add_rms_norm, rotate_and_store, swiglu
from finback_kernels.gemm.linear import plain_linear
from finback_kernels.moe.gqa_experts import plain_experts, softmax_route
from finback_kernels.moe.router import Routing


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, self.weight, self.bias)


@dataclass(frozen=True)
class Attention:
    qkv: Linear
    norms: HeadNorms | None
    out: Linear
    scale: float
    group: Group

    def __call__(self, x: Tensor, step: Step, rotations: Tensor, cache: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(1, (-1, cache.shape[-1]))
        queries = rotate_and_store(qkv, self.norms, rotations, step.slots, cache)
        sequences = Sequences(
            step.positions, step.req_indices, step.segment_starts, step.page_table, step.page_size, step.decoding
        )
        heads = paged_attention(queries, cache, sequences, self.scale)
        return all_reduce(self.out(heads.flatten(1)), self.group)[:, None]


@dataclass(frozen=True)
class DenseMlp:
    gate_up: Linear
    down: Linear
    group: Group

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return all_reduce(self.down(swiglu(self.gate_up(x))), self.group)[:, None]


@dataclass(frozen=True)
class HeldExperts:
    gate_up: Tensor  # [E, 2I, D]
    down: Tensor  # [E, D, I]

    def __call__(self, inputs: Inputs, routing: Routing) -> Tensor:
        return plain_experts(inputs[0], routing, self.gate_up, self.down)


@dataclass(frozen=True)
class ExpertMlp:
    router: Tensor  # [E, D]
    exchange: Exchange
    num_chosen: int
    normalize: bool
    group: Group
    layer: int | None

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        routing = softmax_route(plain_linear(x, self.router), self.num_chosen, self.normalize, step.num_live)
        if step.choices is not None:
            step.choices.write_experts(self.layer, routing.experts)
        return sum_terms(self.exchange((x,), routing, step.dp, step.host.between_segments), self.group)


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    attention: Attention
    mlp_norm: Tensor
    mlp: DenseMlp | ExpertMlp


class Carried(NamedTuple):
    residual: Tensor
    updates: Tensor  # the last block's


@dataclass(frozen=True)
class Decoder:
    """Each block returns updates [T, k, D], which the next norm sums into the residual stream."""

    hf_config: GqaConfig
    dtype: torch.dtype
    stage: PipelineStage
    embedding: VocabParallelEmbedding | None  # on the first stage
    rope: Rope
    layers: tuple[Layer, ...]  # the stage's
    norm: Tensor | None  # on the last stage, as is the head
    head: VocabParallelEmbedding | None
    kv_heads: range  # on this rank

    def declare_cache(self, pools: Pools) -> tuple[Tensor, ...]:
        page = (pools.page_size, 2, self.kv_heads, self.hf_config.head_size)
        return tuple(pools.main(index).split_by_heads(*page, dtype=self.dtype) for index in self.stage.layers)

    def declare_crossing(self, cut: int) -> Crossing:
        return Crossing({"residual": Row((self.hf_config.hidden_size,))}, {})

    def body(self, step: Step, cache: tuple[Tensor, ...]) -> Carried:
        eps, residual_scale = self.hf_config.rms_norm_eps, self.hf_config.residual_multiplier
        rotations = self.rope.rotations(step.positions)
        if self.embedding is None:
            start, scale = step.received["residual"], 1.0
        else:
            start = self.embedding.embed(step.token_ids).to(self.dtype)
            scale = self.hf_config.embedding_multiplier
        residual, updates = torch.zeros_like(start), start[:, None]
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            residual, x = add_rms_norm(residual, updates, scale, layer.attention_norm, eps)
            updates = layer.attention(x, step, rotations, layer_cache)
            residual, x = add_rms_norm(residual, updates, residual_scale, layer.mlp_norm, eps)
            updates, scale = layer.mlp(x, step), residual_scale
        if not self.stage.is_last:
            step.hand_on(residual=add_rms_norm(residual, updates, scale, self.layers[-1].mlp_norm, eps)[0])
        return Carried(residual, updates)

    def tail(self, step: Step, cache: tuple[Tensor, ...], carried: Carried) -> Tensor:
        scale, eps = self.hf_config.residual_multiplier, self.hf_config.rms_norm_eps
        assert self.norm is not None
        _, hidden = add_rms_norm(carried.residual, carried.updates, scale, self.norm, eps)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        assert self.head is not None
        logits = self.head.logits(hidden)
        return logits if self.hf_config.logits_scaling == 1 else logits.div_(self.hf_config.logits_scaling)

    def counters(self) -> dict[str, int]:
        return {}
