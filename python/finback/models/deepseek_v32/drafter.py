"""V3.2's MTP drafter: one more layer, numbered after the last, with an indexer and caches of its own."""

from dataclasses import dataclass

import torch
from torch import Tensor

from finback.config import Config
from finback.models.allocator import Allocator
from finback.models.common import Common
from finback.models.deepseek_v32.attention import Cache
from finback.models.deepseek_v32.checkpoint import allocate_gain
from finback.models.deepseek_v32.config import DeepseekV32Config
from finback.models.deepseek_v32.layer import Layer, finish_residual, start_residual
from finback.models.drafter_checks import require_drafter
from finback.models.embedding import VocabParallelEmbedding
from finback.models.mtp import Mtp
from finback.models.step import Step
from finback_kernels.elementwise.norm import rms_norm
from finback_kernels.gemm.linear import plain_linear
from finback_kernels.kv_cache.kv_store import rope_table
from finback_kernels.mhc.streams import Streams


@dataclass(frozen=True)
class NextLayer:
    """Its features are the head's input, after the final norm. Its cache is the model's last."""

    token_norm: Tensor
    feature_norm: Tensor
    projection: Tensor  # [D, 2 D], the token's columns first
    layer: Layer
    norm: Tensor
    frequencies: Tensor

    def store(self, features: Tensor, embedded: Tensor, step: Step, cache: tuple[Cache, ...]) -> None:
        self.layer.store(self._join(features, embedded), step, rope_table(step.positions, self.frequencies), cache[-1])

    def __call__(
        self, features: Tensor, embedded: Tensor, step: Step, cache: tuple[Cache, ...]
    ) -> tuple[Tensor, Tensor]:
        rope = rope_table(step.positions, self.frequencies)
        residual = self.layer(self._join(features, embedded), step, rope, cache[-1])
        hidden = finish_residual(residual, self.norm, self.layer.eps)
        return hidden, hidden

    def _join(self, features: Tensor, embedded: Tensor) -> Streams:
        eps = self.layer.eps
        both = torch.cat([rms_norm(embedded, self.token_norm, eps), rms_norm(features, self.feature_norm, eps)], 1)
        return start_residual(plain_linear(both, self.projection).to(both.dtype))


def allocate_drafter(
    config: Config,
    root: Allocator,
    common: Common[DeepseekV32Config],
    embedding: VocabParallelEmbedding,
    head: VocabParallelEmbedding,
) -> Mtp[NextLayer] | None:
    """The layer's own copies of the embedding and the head are not read."""
    if config.speculation is None:
        return None
    index, hidden = common.hf_config.num_hidden_layers, common.hf_config.hidden_size
    allocator = root.below(f"model.layers.{index}")
    require_drafter(config.speculation, root.catalog, mtp=f"{allocator.prefix}eh_proj.weight")
    layer = NextLayer(
        token_norm=allocate_gain(allocator, "enorm", hidden),
        feature_norm=allocate_gain(allocator, "hnorm", hidden),
        projection=allocator.values("eh_proj.weight", hidden, 2 * hidden),
        layer=Layer.allocate(allocator, index, common.for_drafter()),
        norm=allocate_gain(allocator, "shared_head.norm", hidden),
        frequencies=common.hf_config.frequencies().to(root.device),
    )
    return Mtp(layer, embedding, head, hidden)
