"""Each token's experts and selected entries, kept in the main pool beside its KV.

They are declared like the rest of the cache, so whatever shares, copies or transfers a page takes them along.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from finback.config.choices import ChoiceShape


@dataclass(frozen=True)
class ChoiceLog:
    shape: ChoiceShape
    page_size: int
    experts: Tensor  # [slots, layers, k] int16, as the router chose them; 0 in a dense layer
    entries: Tensor  # [slots, indexed layers, K] int32: their numbers in the sequence, ascending, then -1
    page_numbers: Tensor  # [pages] int64: which of its sequence's pages each is. Empty without `entries`
    rows: Tensor | None = None  # [T] int64: where one step's tokens write

    def begin(self, slots: Tensor, positions: Tensor) -> "ChoiceLog":
        """For one step. Its tokens that write nowhere write to page 0, which no request has."""
        rows = slots.clamp(min=0).long()
        if self.shape.indexed_layers:
            self.page_numbers.index_copy_(0, rows // self.page_size, positions.long() // self.page_size)
        return replace(self, rows=rows)

    def write_experts(self, layer: int | None, experts: Tensor) -> None:
        """A drafter's layers have no number, or one after the target's, and are not recorded."""
        if self.shape.num_chosen and layer in range(self.shape.num_layers):
            assert self.rows is not None
            self.experts[:, layer].index_copy_(0, self.rows, experts.to(torch.int16))

    def write_entries(self, layer: int | None, slots: Tensor, ratio: int) -> None:
        """`slots` [T, K] are those of entries for `ratio` tokens each. Unlike numbers, they change with the page."""
        if layer in self.shape.indexed_layers:
            assert self.rows is not None
            per_page = self.page_size // ratio
            pages = self.page_numbers.int().index_select(0, slots.clamp(min=0).flatten() // per_page).view_as(slots)
            numbers = torch.where(slots >= 0, pages * per_page + slots % per_page, -1)
            self.entries[:, self.shape.indexed_layers.index(layer)].index_copy_(0, self.rows, numbers)
