"""What surrounds the layers, and what a drafter therefore shares with its target."""

from dataclasses import dataclass

import torch
from torch import Tensor

from finback.models.hyper.geometry import BaseGeometry
from finback.models.hyper.heads import Positioning
from finback.models.tensors import Tensors
from finback.models.vocabulary import Vocabulary
from finback_kernels.mhc.streams import Streams


@dataclass(frozen=True)
class Shell:
    embedding: Vocabulary
    head: Vocabulary
    positioning: Positioning
    num_streams: int
    first_mix: Tensor | None  # [1, n(n + 2)], which reads stream 0; None if each sublayer reads with weights of its own

    @classmethod
    def load(cls, root: Tensors, geometry: BaseGeometry, *, computes_pre: bool) -> "Shell":
        vocabulary, hidden, n = geometry.vocab_size, geometry.hidden_size, geometry.hc_mult
        return cls(
            embedding=Vocabulary.load(root, "embed.weight", vocabulary, hidden, typical=1.0),
            head=Vocabulary.load(root, "head.weight", vocabulary, hidden),
            positioning=Positioning.of(geometry, root.device),
            num_streams=n,
            first_mix=None if computes_pre else torch.eye(1, n * (n + 2), device=root.device),
        )

    def start(self, token_ids: Tensor) -> Streams:
        """Equal streams, each the token's embedding."""
        values = self.embedding.embed(token_ids)[:, None].repeat(1, self.num_streams, 1)
        return unmixed(values) if self.first_mix is None else Streams(values, self.first_mix.repeat(len(values), 1))


def unmixed(values: Tensor) -> Streams:
    """Streams [T, n, D] with nothing pending, for a sublayer that reads with its own weights and so needs no mix."""
    return Streams(values, values[:, 0, :0])
