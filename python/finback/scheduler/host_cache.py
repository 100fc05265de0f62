"""The host tier's books: which evicted pages host memory holds, and the copies that plans have to carry.

A worker runs copies in the order of their numbers, beside its steps. A step waits for the last copy that touches any
page which its plan hands out, so no result depends on how long a copy takes, on any rank.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, NamedTuple

from finback.config.window import Pool
from finback.messages.plans import Capacity, Copies, Copy, Direction

# Pages are stored about this far ahead of their eviction, so that the step which reuses one need not wait for it.
WRITE_AHEAD_TOKENS = 4096


class _Queued(NamedTuple):
    number: int
    pool: Pool
    direction: Direction
    sources: dict[int, int]  # by destination, which only its last writer matters to

    def message(self) -> Copy:
        targets, sources = array("i", self.sources).tobytes(), array("i", self.sources.values()).tobytes()
        device_pages, host_pages = (sources, targets) if self.direction is Direction.STORE else (targets, sources)
        return Copy(self.number, self.pool, self.direction, device_pages, host_pages)


class CopyQueue:
    """The copies that the next plan will carry. They are numbered from 1."""

    def __init__(self) -> None:
        self.num_queued = 0  # ever
        self._copies: list[_Queued] = []
        self._newest: dict[Pool, _Queued] = {}

    def add(self, pool: Pool, direction: Direction, source: int, destination: int) -> int:
        """Returns the number of the copy that the page joins."""
        copy = self._newest.get(pool)
        if copy is None or copy.direction is not direction:
            self.num_queued += 1
            copy = self._newest[pool] = _Queued(self.num_queued, pool, direction, {})
            self._copies.append(copy)
        copy.sources[destination] = source
        return copy.number

    def take(self) -> list[Copy]:
        copies, self._copies, self._newest = self._copies, [], {}
        return [copy.message() for copy in copies]


class HostPool:
    """Host pages 1 to `size` behind one device pool, by content hash. The least recently stored goes first."""

    def __init__(self, pool: Pool, size: int, num_device_pages: int, page_size: int, queue: CopyQueue) -> None:
        self.size = size
        self.write_ahead = min(WRITE_AHEAD_TOKENS // page_size, size // 4, num_device_pages // 8)  # pages
        self.last_copy = [0] * (num_device_pages + 1)  # for each device page, the last copy that touches it
        self._pool = pool
        self._queue = queue
        self._free = list(range(size, 0, -1))
        self._pages: OrderedDict[bytes, int] = OrderedDict()
        self._num_evictions = self._num_stored = self._num_loaded = 0

    def __contains__(self, page_hash: bytes) -> bool:
        return page_hash in self._pages

    def counts(self) -> dict[str, int]:
        return {
            "size": self.size,
            "free": len(self._free),
            "cached": len(self._pages),
            "num_stored": self._num_stored,
            "num_loaded": self._num_loaded,
        }

    def note_eviction(self) -> int:
        """Returns how many of the next victims to store now. It is seldom any, so that copies come in batches."""
        self._num_evictions += 1
        return 2 * self.write_ahead if self.write_ahead and (self._num_evictions - 1) % self.write_ahead == 0 else 0

    def store(self, page_hash: bytes, page: int) -> None:
        """Keeps a device page, unless every host page is about to be loaded."""
        if page_hash in self._pages:
            self._pages.move_to_end(page_hash)
        elif self._free or self._pages:
            host_page = self._free.pop() if self._free else self._pages.popitem(last=False)[1]
            self._pages[page_hash] = host_page
            self.last_copy[page] = self._queue.add(self._pool, Direction.STORE, page, host_page)
            self._num_stored += 1

    def claim(self, page_hash: bytes) -> int:
        """Returns a host page for `load`, and until then hides it from the stores that make room on the device."""
        return self._pages.pop(page_hash)

    def load(self, page_hash: bytes, host_page: int, page: int) -> None:
        """The host page stays, but is the first to go: the device has it now."""
        self._pages[page_hash] = host_page
        self._pages.move_to_end(page_hash, last=False)
        self.last_copy[page] = self._queue.add(self._pool, Direction.LOAD, host_page, page)
        self._num_loaded += 1

    def discard(self, page_hash: bytes) -> bool:
        """For a page that has been computed again, perhaps with other rounding. Returns whether it was here."""
        if host_page := self._pages.pop(page_hash, 0):
            self._free.append(host_page)
        return bool(host_page)

    def flush(self) -> None:
        self._pages.clear()
        self._free = list(range(self.size, 0, -1))


class HostCache:
    """One attention group's. Each of its ranks has the same host pages."""

    def __init__(self, capacity: Capacity, page_size: int) -> None:
        self._queue = queue = CopyQueue()
        self.main = HostPool(Pool.MAIN, capacity.num_host_pages, capacity.num_pages, page_size, queue)
        self.window = HostPool(Pool.WINDOW, capacity.num_host_window_pages, capacity.num_window_pages, page_size, queue)
        self.num_done = 0  # copies that the lead has finished, or that a step may as well wait for
        self._num_awaited = 0  # by the steps so far

    def last_copy(self, pages: Iterable[int], window_pages: Iterable[int]) -> int:
        main, window = self.main.last_copy.__getitem__, self.window.last_copy.__getitem__
        return max(max(map(main, pages), default=0), max(map(window, window_pages), default=0))

    def plan(self, pages: Iterable[int], window_pages: Iterable[int]) -> Copies | None:
        """The copies of a plan that hands out these pages. It has none while the tier is quiet."""
        copies, wait_for = self._queue.take(), self.last_copy(pages, window_pages)
        if not copies and wait_for <= self._num_awaited and self.num_done == self._queue.num_queued:
            return None
        self._num_awaited = max(self._num_awaited, wait_for)
        return Copies(copies, wait_for)

    def report(self, num_done: int) -> None:
        self.num_done = max(self.num_done, num_done)

    def stop_waiting(self) -> bool:
        """Counts every copy as done, for when nothing else could run. Returns whether that changes anything."""
        before, self.num_done = self.num_done, self._queue.num_queued
        return self.num_done > before

    def flush(self) -> None:
        self.main.flush()
        self.window.flush()

    def state(self) -> dict[str, Any]:
        return {"main": self.main.counts(), "window": self.window.counts()}
