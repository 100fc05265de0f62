"""The KV cache, as families declare it: which tensors each pool has, what a page takes of each, and whose they are.

A family's `declare_cache` asks `Pools` for every tensor, and arranges them as its layers want them. Everything else
(sizing, planning, zeroing, copying pages) works from the declarations, and knows no family.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, NewType

import torch
from torch import Tensor

from finback.config.choices import ChoiceShape
from finback.config.window import Pool
from finback.messages.identity import Column
from finback.models.choice_log import ChoiceLog
from finback_kernels.formats import Format, Records
from finback_kernels.libraries import joined_records
from finback_kernels.op import tensors_in

META = torch.device("meta")

# What `declare_cache` returns and the stages take: a tree of tensors that only its family looks into.
ModelCache = NewType("ModelCache", object)


class PagedTensor(NamedTuple):
    pool: Pool
    layer: int  # the one that writes it; a drafter's are numbered after the target's
    pages: Tensor  # uint8 [pages, bytes of a page], on the memory of the tensor that kernels see
    # If ranks hold different heads: a page's rows, each of which has these of the model's heads side by side.
    rows: int = 1
    heads: range = range(1)


@dataclass(frozen=True)
class LayerPool:
    """One layer's part of one pool. Its tensors start zeroed, and each page has a run of their first axis."""

    pools: "Pools"
    pool: Pool
    layer: int

    @property
    def page_size(self) -> int:
        return self.pools.page_size

    def tensor(self, rows_per_page: int, *row_shape: int, dtype: torch.dtype) -> Tensor:
        return self._declare(torch.zeros(self._num_pages * rows_per_page, *row_shape, dtype=dtype, device=self._device))

    def split_by_heads(self, rows_per_page: int, parts: int, heads: range, width: int, dtype: torch.dtype) -> Tensor:
        """[rows, `parts`, heads, `width`], of a model whose ranks hold different `heads`."""
        shape = self._num_pages * rows_per_page, parts, len(heads), width
        return self._declare(torch.zeros(shape, dtype=dtype, device=self._device), rows_per_page * parts, heads)

    def records(self, format: Format, width: int, dtype: torch.dtype, *, ratio: int = 1) -> Records:
        """A record for every `ratio` tokens."""
        assert self.page_size % ratio == 0, f"a record of {ratio} tokens would straddle pages of {self.page_size}"
        if joined_records.should_join(format, width, dtype, self._device):
            row_bytes = sum(part.shape[1] for part in format.allocate(0, width, dtype, META))
            return joined_records.split(self.tensor(self.page_size // ratio, row_bytes, dtype=torch.uint8), format)
        records = format.allocate(self._num_pages * self.page_size // ratio, width, dtype, self._device)
        return Records(*map(self._declare, records))

    @property
    def _num_pages(self) -> int:
        return self.pools.num_pages[self.pool]

    @property
    def _device(self) -> torch.device:
        return self.pools.device

    def _declare(self, tensor: Tensor, rows: int = 1, heads: range = range(1)) -> Tensor:
        if tensor.numel():
            pages = tensor.view(self._num_pages, -1).view(torch.uint8)
            self.pools.declared.append(PagedTensor(self.pool, self.layer, pages, rows, heads))
        return tensor


class Pools:
    """Takes a family's declarations."""

    def __init__(self, page_size: int, num_pages: dict[Pool, int], device: torch.device) -> None:
        self.page_size = page_size
        self.num_pages = num_pages
        self.device = device
        self.declared: list[PagedTensor] = []

    def main(self, layer: int) -> LayerPool:
        return LayerPool(self, Pool.MAIN, layer)

    def window(self, layer: int) -> LayerPool:
        return LayerPool(self, Pool.WINDOW, layer)


def _declare_choices(shape: ChoiceShape, pool: LayerPool) -> ChoiceLog:
    """All layers' are in one tensor, so that one call reads a token's."""
    experts = pool.tensor(pool.page_size, shape.num_layers, shape.num_chosen, dtype=torch.int16)
    entries = pool.tensor(pool.page_size, len(shape.indexed_layers), shape.index_topk, dtype=torch.int32)
    page_numbers = pool.tensor(1 if shape.indexed_layers else 0, dtype=torch.int64)
    return ChoiceLog(shape, pool.page_size, experts, entries, page_numbers)


Declare = Callable[[Pools], ModelCache]  # a model's `declare_cache`


@dataclass(frozen=True)
class KVCache:
    tensors: ModelCache
    declared: tuple[PagedTensor, ...]
    choices: ChoiceLog | None = None

    @classmethod
    def allocate(
        cls,
        declare: Declare,
        page_size: int,
        num_pages: int,
        num_window_pages: int,
        device: torch.device,
        recorded: ChoiceShape | None = None,
    ) -> "KVCache":
        """The counts include any page for padding."""
        pools = Pools(page_size, {Pool.MAIN: num_pages, Pool.WINDOW: num_window_pages}, device)
        tensors = declare(pools)
        choices = _declare_choices(recorded, pools.main(0)) if recorded else None
        cache = cls(tensors, tuple(pools.declared), choices)
        storages = {paged.pages.untyped_storage()._cdata for paged in cache.declared}
        for tensor in tensors_in(cache.tensors):
            if tensor.numel() and tensor.untyped_storage()._cdata not in storages:
                raise TypeError(f"the KV cache has a tensor of shape {tuple(tensor.shape)} that is in no pool")
        return cache

    @classmethod
    def describe(cls, declare: Declare, page_size: int, recorded: ChoiceShape | None = None) -> "KVCache":
        """The declarations alone, with no memory behind them."""
        return cls.allocate(declare, page_size, 1, 1, META, recorded)

    @property
    def nbytes(self) -> int:
        return sum(paged.pages.nbytes for paged in self.declared)

    def page_bytes(self, pool: Pool) -> int:
        return sum(pages.shape[1] for pages in self._pages(pool))

    def columns(self) -> list[Column]:
        """What another rank needs to know to take a packed page apart."""
        columns, counts = [], Counter[tuple[Pool, int]]()
        for pool, layer, pages, rows, heads in self.declared:
            head_bytes = pages.shape[1] // (rows * len(heads))
            columns.append(Column(pool, layer, counts[pool, layer], rows, head_bytes, heads.start, len(heads)))
            counts[pool, layer] += 1
        return columns

    def zero(self) -> None:
        for paged in self.declared:
            paged.pages.zero_()

    def read_pages(self, pool: Pool, page_ids: Tensor, out: Tensor) -> None:
        """Packs pages into uint8 `out` [pages, `page_bytes`]: a page's tensors side by side, in declared order."""
        word = self._word(pool)
        torch.cat([pages.view(word).index_select(0, page_ids) for pages in self._pages(pool)], 1, out=out.view(word))

    def write_pages(self, pool: Pool, page_ids: Tensor, packed: Tensor) -> None:
        """The inverse of `read_pages`. The ids are int64 and distinct."""
        word = self._word(pool)
        targets = [pages.view(word) for pages in self._pages(pool)]
        for target, part in zip(targets, packed.view(word).split([t.shape[1] for t in targets], 1), strict=True):
            target.index_copy_(0, page_ids, part)

    def _pages(self, pool: Pool) -> list[Tensor]:
        return [paged.pages for paged in self.declared if paged.pool == pool]

    def _word(self, pool: Pool) -> torch.dtype:
        """The widest integer that divides every tensor's page, since torch's index kernels move an element a thread."""
        sizes = {pages.shape[1] for pages in self._pages(pool)}
        words = (torch.int64, torch.int32, torch.int16, torch.uint8)
        return next(word for word in words if not any(size % word.itemsize for size in sizes))
