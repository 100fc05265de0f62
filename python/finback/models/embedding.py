"""The embedding and the head, each cut by token id over an attention group.

Logits thus need nothing of other groups: each computes them for the tokens that need them, and an idle one never.
"""

from dataclasses import dataclass

from torch import Tensor

from finback.models.weight_loader import WeightLoader
from finback.parallel.collectives import all_reduce, gather_rows
from finback.parallel.groups import Group
from finback_kernels.gemm.linear import plain_linear


@dataclass(frozen=True)
class VocabParallelEmbedding:
    """A weight with a row for each token. A rank holds one block of rows, and the last blocks end in zeros."""

    weight: Tensor  # [block, D]
    size: int
    group: Group

    @classmethod
    def load(
        cls, loader: WeightLoader, name: str, size: int, width: int, typical: float | None = None
    ) -> "VocabParallelEmbedding":
        group = loader.ranks.attention
        return cls(loader.split(group.share, padded=True).values(name, size, width, typical=typical), size, group)

    def embed(self, token_ids: Tensor) -> Tensor:
        """[T] to [T, D]."""
        if self.group.size == 1:
            return all_reduce(self.weight.index_select(0, token_ids), self.group)
        offsets = token_ids - self.group.rank * len(self.weight)
        held = offsets.clamp(0, len(self.weight) - 1)
        return all_reduce(self.weight.index_select(0, held) * (held == offsets)[:, None], self.group)

    def logits(self, hidden: Tensor) -> Tensor:
        """[N, D] to float32 [N, V]."""
        logits = plain_linear(hidden, self.weight)
        if self.group.size == 1:
            return logits
        blocks = gather_rows(logits[None], (1,) * self.group.size, self.group)
        return blocks.transpose(0, 1).flatten(1)[:, : self.size].contiguous()
