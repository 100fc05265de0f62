"""What surrounds the layers, and what a drafter therefore shares with its target."""

from dataclasses import dataclass

import torch
from torch import Tensor

from finback.config.layout import PipelineStage
from finback.models.allocator import Allocator
from finback.models.embedding import VocabParallelEmbedding, allocate_ends
from finback.models.hyper.config import HyperConfig
from finback.models.hyper.heads import MetadataBuilder
from finback.models.step import StepImages
from finback_kernels.mhc.streams import Streams


@dataclass(frozen=True)
class Shell:
    embedding: VocabParallelEmbedding | None  # None on a pipeline stage that has no use for it, as is the head
    head: VocabParallelEmbedding | None
    metadata_builder: MetadataBuilder
    num_streams: int
    first_mix: Tensor | None  # [1, n(n + 2)], which reads stream 0; None if each sublayer reads with weights of its own

    @classmethod
    def allocate(
        cls, root: Allocator, hf_config: HyperConfig, stage: PipelineStage, *, drafts: bool, computes_pre: bool
    ) -> "Shell":
        vocabulary, hidden, n = hf_config.vocab_size, hf_config.hidden_size, hf_config.hc_mult
        return cls(
            *allocate_ends(root, ("embed.weight", "head.weight"), vocabulary, hidden, stage, drafts=drafts),
            metadata_builder=MetadataBuilder.of(hf_config, root.device),
            num_streams=n,
            first_mix=None if computes_pre else torch.eye(1, n * (n + 2)).to(root.device),
        )

    def start(self, token_ids: Tensor, images: StepImages | None = None) -> Streams:
        """Equal streams, each the token's embedding."""
        assert self.embedding is not None
        embedded = self.embedding.embed(token_ids)
        if images is not None:
            embedded = torch.where(images.marks, images.vectors, embedded)
        values = embedded[:, None].repeat(1, self.num_streams, 1)
        return unmixed(values) if self.first_mix is None else Streams(values, self.first_mix.repeat(len(values), 1))

    def logits(self, hidden: Tensor) -> Tensor:
        assert self.head is not None
        return self.head.logits(hidden)


def unmixed(values: Tensor) -> Streams:
    """Streams [T, n, D] with nothing pending, for a sublayer that reads with its own weights and so needs no mix."""
    return Streams(values, values[:, 0, :0])
