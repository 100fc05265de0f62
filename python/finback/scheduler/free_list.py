"""A pool's free pages."""

from array import array
from typing import TypeAlias

import numpy as np

Pages: TypeAlias = "array[int]"  # of int32, which a million tokens' worth is copied as in microseconds


class FreeList:
    """Pages 1 to `size`, of which the last to be freed are taken first. Those never taken are only counted."""

    def __init__(self, size: int) -> None:
        self._size = self._num_untouched = self.num_pages = size
        self._freed = array("i")

    def take(self, count: int) -> Pages:
        assert 0 <= count <= self.num_pages, f"{count} pages are asked of {self.num_pages}"
        self.num_pages -= count
        first = max(0, len(self._freed) - count)
        pages = self._freed[first:]
        del self._freed[first:]
        pages.reverse()
        if missing := count - len(pages):
            lowest = self._size - self._num_untouched + 1
            pages.frombytes(np.arange(lowest, lowest + missing, dtype=np.int32).tobytes())
            self._num_untouched -= missing
        return pages

    def take_one(self) -> int:
        self.num_pages -= 1
        if self._freed:
            return self._freed.pop()
        assert self._num_untouched, "no page is free"
        self._num_untouched -= 1
        return self._size - self._num_untouched

    def give(self, pages: Pages) -> None:
        self._freed += pages
        self.num_pages += len(pages)

    def give_one(self, page: int) -> None:
        self._freed.append(page)
        self.num_pages += 1

    @property
    def last_freed(self) -> int:
        """0 if there is none."""
        return self._freed[-1] if self._freed else 0
