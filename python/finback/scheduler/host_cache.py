"""The host tier's books: its free pages, and the copies that plans have to carry.

A worker runs copies in the order of their numbers, beside its steps. A step waits for the last copy that touches any
page which its plan hands out, so no result depends on how long a copy takes, on any rank.
"""

from array import array
from typing import Any, NamedTuple

import numpy as np

from finback.config.window import Pool
from finback.messages.plans import Capacity, Copies, Copy, Direction
from finback.scheduler.free_list import FreeList, Pages

# Pages are stored about this far ahead of their eviction, so that the step which reuses one need not wait for it.
WRITE_AHEAD_TOKENS = 4096


class _Queued(NamedTuple):
    number: int
    pool: Pool
    direction: Direction
    sources: Pages
    targets: Pages

    def message(self) -> Copy:
        """Only the last page that goes to a target matters to it."""
        unique_targets, places = np.unique(np.frombuffer(self.targets, np.int32)[::-1], return_index=True)
        targets, sources = unique_targets.tobytes(), np.frombuffer(self.sources, np.int32)[::-1][places].tobytes()
        device_pages, host_pages = (sources, targets) if self.direction is Direction.STORE else (targets, sources)
        return Copy(self.number, self.pool, self.direction, device_pages, host_pages)


class CopyQueue:
    """The copies that the next plan will carry. They are numbered from 1."""

    def __init__(self) -> None:
        self.num_queued = 0  # ever
        self._copies: list[_Queued] = []
        self._newest: dict[Pool, _Queued] = {}

    def add(self, pool: Pool, direction: Direction, sources: Pages, targets: Pages) -> int:
        """Returns the number of the copy that the pages join."""
        copy = self._newest.get(pool)
        if copy is None or copy.direction is not direction:
            self.num_queued += 1
            copy = self._newest[pool] = _Queued(self.num_queued, pool, direction, array("i"), array("i"))
            self._copies.append(copy)
        copy.sources.extend(sources)
        copy.targets.extend(targets)
        return copy.number

    def take(self) -> list[Copy]:
        copies, self._copies, self._newest = self._copies, [], {}
        return [copy.message() for copy in copies]


class HostPool:
    """Host pages 1 to `size` behind one device pool, which knows what they hold."""

    def __init__(self, pool: Pool, size: int, num_device_pages: int, page_size: int, queue: CopyQueue) -> None:
        self.size = size
        self.write_ahead = min(WRITE_AHEAD_TOKENS // page_size, size // 4, num_device_pages // 8)  # pages
        self.last_copy = np.zeros(num_device_pages + 1, np.int64)  # for each device page, the last copy that touches it
        self._pool = pool
        self._queue = queue
        self._free = FreeList(size)
        self._num_stored = self._num_loaded = 0

    @property
    def num_free(self) -> int:
        return self._free.num_pages

    def counts(self) -> dict[str, int]:
        return {
            "size": self.size,
            "free": self.num_free,
            "cached": self.size - self.num_free,
            "num_stored": self._num_stored,
            "num_loaded": self._num_loaded,
        }

    def lend(self, count: int) -> Pages:
        """At most this many free pages, for the store to fill."""
        return self._free.take(min(count, self.num_free))

    def store(self, pages: Pages) -> Pages:
        """Copies device pages to free host pages, and returns those."""
        host_pages = self._free.take(len(pages))
        self.last_copy[np.frombuffer(pages, np.int32)] = self._queue.add(self._pool, Direction.STORE, pages, host_pages)
        self._num_stored += len(pages)
        return host_pages

    def load(self, host_pages: Pages, pages: Pages) -> None:
        """The host pages may be freed at once, since a later store to them runs after this copy."""
        self.last_copy[np.frombuffer(pages, np.int32)] = self._queue.add(self._pool, Direction.LOAD, host_pages, pages)
        self._num_loaded += len(pages)

    def free(self, host_pages: Pages) -> None:
        self._free.give(host_pages)

    def last_copy_of(self, pages: Pages) -> int:
        return int(self.last_copy[np.frombuffer(pages, np.int32)].max()) if pages else 0

    def flush(self) -> None:
        self._free = FreeList(self.size)


class HostCache:
    """One attention group's. Each of its ranks has the same host pages."""

    def __init__(self, capacity: Capacity, page_size: int, *, has_store: bool = False) -> None:
        self.has_store = has_store
        self._unsaved: dict[Pool, tuple[bytearray, bytearray]] = {}
        self._queue = queue = CopyQueue()
        self.main = HostPool(Pool.MAIN, capacity.num_host_pages, capacity.num_pages, page_size, queue)
        self.window = HostPool(Pool.WINDOW, capacity.num_host_window_pages, capacity.num_window_pages, page_size, queue)
        self.num_done = 0  # copies that the lead has finished, or that a step may as well wait for
        self._num_awaited = 0  # by the steps so far

    def last_copy(self, pages: Pages, window_pages: Pages) -> int:
        return max(self.main.last_copy_of(pages), self.window.last_copy_of(window_pages))

    def plan(self, triples: bytearray, window_triples: bytearray) -> Copies | None:
        """The copies of a plan with these `pages` and `window_pages`. It has none while the tier is quiet."""
        copies = self._queue.take()
        wait_for = self.last_copy(array("i", triples)[2::3], array("i", window_triples)[2::3])
        if not copies and wait_for <= self._num_awaited and self.num_done == self._queue.num_queued:
            return None
        self._num_awaited = max(self._num_awaited, wait_for)
        return Copies(copies, wait_for)

    def take_copies(self) -> list[Copy]:
        """For those that go ahead of the next plan."""
        return self._queue.take()

    def note_unsaved(self, pool: Pool, hashes: bytes | bytearray, pages: Pages) -> None:
        """Device pages that the store should have. Their steps are back, and no copy to them is under way."""
        all_hashes, all_pages = self._unsaved.setdefault(pool, (bytearray(), bytearray()))
        all_hashes += hashes
        all_pages += pages

    def take_unsaved(self) -> list[tuple[Pool, bytes, bytes]]:
        unsaved, self._unsaved = self._unsaved, {}
        return [(pool, bytes(hashes), bytes(pages)) for pool, (hashes, pages) in unsaved.items()]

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
