"""The embedding and the head, each cut by token id over an attention group.

Logits thus need nothing of other groups: each computes them for the tokens that need them, and an idle one never.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from finback.config.layout import PipelineStage
from finback.models.allocator import Allocator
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
    def allocate(
        cls,
        allocator: Allocator,
        name: str,
        size: int,
        width: int,
        typical: float | None = None,
        dtype: torch.dtype | None = None,
    ) -> "VocabParallelEmbedding":
        """With a wider `dtype`, the values are still rounded to the model's."""
        group = allocator.ranks.attention
        table = cls(allocator.empty(group.share.block(size), width, dtype=dtype).zero_(), size, group)
        table.take_from(allocator, name, typical)
        return table

    def take_from(self, allocator: Allocator, name: str, typical: float | None = None) -> None:
        """Declares a tensor that fills the weight."""
        rows, dtype = allocator.split(self.group.share), allocator.dtype
        part = rows.part(name, self.size, self.weight.shape[1], typical=typical, even=False)
        rows.place(self.weight[: part.own_shape[0]], part, convert=lambda values: values.to(dtype))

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


def allocate_ends(
    root: Allocator, names: tuple[str, str], size: int, width: int, stage: PipelineStage, *, drafts: bool
) -> tuple[VocabParallelEmbedding | None, VocabParallelEmbedding | None]:
    """The embedding and the head, if this pipeline stage uses them. A drafter, on the last, embeds too."""
    embeds = stage.is_first or (stage.is_last and drafts)
    embedding = VocabParallelEmbedding.allocate(root, names[0], size, width, typical=1.0) if embeds else None
    return embedding, VocabParallelEmbedding.allocate(root, names[1], size, width) if stage.is_last else None
