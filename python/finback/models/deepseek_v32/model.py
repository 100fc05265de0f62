"""The layer stack. Every layer writes the main pool, so the body is all of it."""

from dataclasses import dataclass

from torch import Tensor

from finback.config import Config
from finback.config.layout import PipelineStage
from finback.models.allocator import Allocator
from finback.models.common import Common, make_common
from finback.models.crossing import Crossing, Row
from finback.models.deepseek_v32.attention import Cache
from finback.models.deepseek_v32.checkpoint import allocate_gain, encoding_of
from finback.models.deepseek_v32.config import DeepseekV32Config, read_hf_config
from finback.models.deepseek_v32.drafter import NextLayer, allocate_drafter
from finback.models.deepseek_v32.layer import Layer, finish_residual, start_residual
from finback.models.embedding import VocabParallelEmbedding, allocate_ends
from finback.models.kv_cache import Pools
from finback.models.mtp import Mtp
from finback.models.step import Step
from finback_kernels.kv_cache.kv_store import rope_table


@dataclass(frozen=True)
class DeepseekV32:
    common: Common[DeepseekV32Config]
    stage: PipelineStage
    embedding: VocabParallelEmbedding | None  # on the first stage, and with a drafter on the last
    layers: tuple[Layer, ...]  # the stage's
    norm: Tensor | None  # on the last stage, as are the head and the drafter
    head: VocabParallelEmbedding | None
    frequencies: Tensor
    drafter: Mtp[NextLayer] | None

    def declare_cache(self, pools: Pools) -> tuple[Cache, ...]:
        layers = (*self.layers, self.drafter.layer.layer) if self.drafter else self.layers
        numbered = enumerate(layers, self.stage.layers.start)
        return tuple(layer.attention.declare_cache(pools.main(index)) for index, layer in numbered)

    def declare_crossing(self, cut: int) -> Crossing:
        return Crossing({"residual": Row((self.common.hf_config.hidden_size,))}, {})

    def body(self, step: Step, cache: tuple[Cache, ...]) -> Tensor | None:
        rope = rope_table(step.positions, self.frequencies)
        if self.stage.is_first:
            assert self.embedding is not None
            residual = start_residual(self.embedding.embed(step.token_ids))
        else:
            residual = start_residual(step.received["residual"])
        for index, layer in enumerate(self.layers):
            residual = layer(residual, step, rope, cache[index])
        if self.norm is None:
            step.hand_on(residual=self.layers[-1].written(residual))
            return None
        return finish_residual(residual, self.norm, self.common.hf_config.rms_norm_eps)

    def tail(self, step: Step, cache: tuple[Cache, ...], hidden: Tensor) -> Tensor:
        return hidden

    def tail_with_features(self, step: Step, cache: tuple[Cache, ...], hidden: Tensor) -> tuple[Tensor, Tensor]:
        return hidden, hidden

    def logits(self, hidden: Tensor) -> Tensor:
        assert self.head is not None
        return self.head.logits(hidden)

    def counters(self) -> dict[str, int]:
        return self.common.counters()


def skipped_patterns(config: Config) -> dict[str, str]:
    drafter = rf"model\.layers\.{config.model.settings['num_hidden_layers']}\."
    copies = {"a copy of the target's": rf"{drafter}(embed_tokens|shared_head\.head)\.weight$"}
    return copies if config.speculation else copies | {"the drafter's": drafter}


def allocate(config: Config, root: Allocator) -> DeepseekV32:
    hf_config = read_hf_config(config.model.settings)
    root = root.encoded(encoding_of(hf_config))
    common, vocabulary, hidden = make_common(hf_config, root), hf_config.vocab_size, hf_config.hidden_size
    stage = PipelineStage.of(config, root.ranks.pipeline.rank)
    names = ("model.embed_tokens.weight", "lm_head.weight")
    embedding, head = allocate_ends(root, names, vocabulary, hidden, stage, drafts=config.speculation is not None)
    return DeepseekV32(
        drafter=allocate_drafter(config, root, common, embedding, head) if embedding and head else None,
        common=common,
        stage=stage,
        embedding=embedding,
        layers=tuple(Layer.allocate(root.below(f"model.layers.{index}"), index, common) for index in stage.layers),
        norm=allocate_gain(root, "model.norm", hidden) if stage.is_last else None,
        head=head,
        frequencies=hf_config.frequencies().to(root.device),
    )
