"""MTP: one extra layer takes a position's features with the next token, and guesses the token after that."""

from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from finback.models.drafter import Drafting, Drafts
from finback.models.embedding import VocabParallelEmbedding
from finback.models.step import Step

Cache = TypeVar("Cache", contravariant=True)


class NextLayer(Protocol[Cache]):
    """`embedded` [T, D] is the embedding of each next token, and `cache` the whole model's."""

    def store(self, features: Tensor, embedded: Tensor, step: Step, cache: Cache) -> None:
        """Only writes the KV cache, where a token's entry depends on nothing but its own input."""

    def __call__(self, features: Tensor, embedded: Tensor, step: Step, cache: Cache) -> tuple[Tensor, Tensor]:
        """Returns the head's input, and what stands in for the target's features at the next position."""


Layer = TypeVar("Layer", bound=NextLayer[Any], covariant=True)


@dataclass(frozen=True)
class Mtp(Generic[Layer]):
    layer: Layer
    embedding: VocabParallelEmbedding  # the target's
    head: VocabParallelEmbedding  # the target's
    kept_width: int

    def absorb(self: "Mtp[NextLayer[Cache]]", step: Step, cache: Cache, features: Tensor, next_ids: Tensor) -> None:
        self.layer.store(features, self.embedding.embed(next_ids), step, cache)

    def draft(self: "Mtp[NextLayer[Cache]]", drafting: Drafting, cache: Cache) -> Drafts:
        """The first pass writes the last kept token's KV again, now with the true token after it."""
        features, token_ids, drafts = drafting.features, drafting.anchor_ids, []
        for index in range(drafting.depth):
            hidden, features = self.layer(features, self.embedding.embed(token_ids), drafting.step(index - 1, 1), cache)
            token_ids = drafting.choose(index, self.head.logits(hidden))
            drafts.append(token_ids)
        return Drafts(torch.stack(drafts, 1), None)
