"""The window pool's pages. The prefix cache has some of them, each under the hash of its main page."""

from array import array
from collections import OrderedDict
from collections.abc import Iterator
from enum import IntEnum
from itertools import islice
from typing import Any

from finback.config.window import Pool
from finback.messages.hashes import split_hashes
from finback.scheduler.free_list import FreeList, Pages
from finback.scheduler.host_cache import HostCache

# Tails may push checkpoints out until there are this many of them for each checkpoint.
TAILS_PER_CHECKPOINT = 3


class Priority(IntEnum):
    """Why a cached window page is kept. Lower values are evicted first."""

    ORDINARY = 0  # the pool had no other use for it
    CHECKPOINT = 1  # one of the evenly spaced places to resume a long sequence from
    TAIL = 2  # where a prompt or a sequence ended, or where prompts part


class _Cached:
    __slots__ = ("page", "priority", "users")

    def __init__(self, page: int) -> None:
        self.page = page
        self.users = 1
        self.priority = Priority.ORDINARY


class WindowPool:
    """Window pages 1 to `size`. A cached one is evicted with its main page at the latest.

    The host tier gets those that are kept on purpose, and drops the least recently stored first.
    """

    def __init__(self, size: int, host: HostCache | None) -> None:
        self.size = size
        self._host = host
        self._num_evictions = 0
        self._start_empty()

    @property
    def num_kept(self) -> int:
        """The evictable pages that are there on purpose."""
        return len(self._unused[Priority.CHECKPOINT]) + len(self._unused[Priority.TAIL])

    def counts(self) -> dict[str, int]:
        return {"size": self.size, "free": self._free.num_pages, "evictable": sum(map(len, self._unused))}

    def find(self, hashes: bytearray) -> bytes:
        """A byte for each of these pages: 1 if either tier has it."""
        keys = split_hashes(hashes)
        on_device = bytes(map(self._cached.__contains__, keys))
        if not self._on_host:
            return on_device
        on_host = bytes(map(self._on_host.__contains__, keys))
        return (int.from_bytes(on_device) | int.from_bytes(on_host)).to_bytes(len(keys))

    def allocate(self) -> int:
        ordinary, checkpoints, tails = self._unused
        if not self._free.num_pages or (self._host is not None and ordinary and self._would_wait(self._host)):
            queue = ordinary or (checkpoints if len(checkpoints) * TAILS_PER_CHECKPOINT >= len(tails) else tails)
            if self._host is not None and queue is not ordinary:
                self._store_oldest(queue, self._host)
            return self._cached.pop(queue.popitem(last=False)[0]).page
        return self._free.take_one()

    def free(self, page: int) -> None:
        self._free.give_one(page)

    def acquire(self, keys: list[bytes]) -> list[int]:
        """Takes the cached pages with these hashes, and loads those that only the host tier has."""
        # Until they are loaded, the host pages are hidden from the stores that make room on the device.
        missing = {key: self._on_host.pop(key) for key in keys if key not in self._cached}
        for key in keys:
            if cached := self._cached.get(key):
                self._unused[cached.priority].pop(key, None)
                cached.users += 1
        for key in missing:
            self._cached[key] = _Cached(self.allocate())
            self._cached[key].priority = Priority.CHECKPOINT
        if missing:
            assert self._host is not None
            host_pages = array("i", missing.values())
            self._host.window.load(host_pages, array("i", (self._cached[key].page for key in missing)))
            self._host.window.free(host_pages)
        return [self._cached[key].page for key in keys]

    def offer(self, key: bytes, page: int) -> _Cached:
        """Shares a request's computed page, unless the device has an equal one. Returns the one that is shared."""
        if cached := self._cached.get(key):
            return cached
        cached = self._cached[key] = _Cached(page)
        if self._host is not None and key in self._on_host:  # perhaps with other rounding, so it has to go
            self._host.window.free(array("i", [self._on_host.pop(key)]))
            cached.priority = Priority.CHECKPOINT
        return cached

    def release(self, key: bytes, page: int, priority: Priority) -> None:
        """Gives up a request's page with this hash, and marks whichever such page is shared as just used."""
        cached = self.offer(key, page)
        if cached.page == page:
            cached.users -= 1
        else:
            self.free(page)
            self._unused[cached.priority].pop(key, None)
        if priority > cached.priority:
            if cached.priority is Priority.ORDINARY and self._host is not None and self._host.has_store:
                self._host.note_unsaved(Pool.WINDOW, key, array("i", [cached.page]))
            cached.priority = priority
        if not cached.users:
            self._unused[cached.priority][key] = None

    def lend_host_pages(self, count: int) -> Pages:
        """As many as the host tier has or can make room for. Each must be adopted or freed."""
        assert self._host is not None
        while self._host.window.num_free < count and self._on_host:
            self._host.window.free(array("i", [self._on_host.popitem(last=False)[1]]))
        return self._host.window.lend(count)

    def adopt(self, key: bytes, host_page: int) -> bool:
        """Caches a page from the store. Returns False if either tier has got it meanwhile."""
        if key in self._cached or key in self._on_host:
            return False
        self._on_host[key] = host_page
        return True

    def store_with(self, hashes: bytearray) -> None:
        """For main pages that have gone to the host tier."""
        for key in filter(self._cached.__contains__, split_hashes(hashes)):
            self._store(key)

    def evict_with(self, hashes: bytearray) -> None:
        """For main pages that leave the device."""
        if not self._cached:
            return
        for key in filter(self._cached.__contains__, split_hashes(hashes)):
            self._store(key)
            cached = self._cached.pop(key)
            del self._unused[cached.priority][key]
            self.free(cached.page)

    def flush(self) -> Iterator[None]:
        """Empties a pool that nobody uses, at once. Its old entries are freed as the result is iterated."""
        tables: list[dict[bytes, Any]] = [self._cached, self._on_host, *self._unused]
        self._start_empty()
        return _dismantle(tables)

    def _start_empty(self) -> None:
        self._free = FreeList(self.size)
        self._cached: dict[bytes, _Cached] = {}
        self._unused: tuple[OrderedDict[bytes, None], ...] = tuple(OrderedDict() for _ in Priority)
        self._on_host: OrderedDict[bytes, int] = OrderedDict()

    def _would_wait(self, host: HostCache) -> bool:
        """Whether the next free page is still being copied."""
        return host.window.last_copy[self._free.last_freed] > host.num_done

    def _store_oldest(self, queue: OrderedDict[bytes, None], host: HostCache) -> None:
        """The next victim, and now and then those after it, so that copies come early and in batches."""
        ahead = host.window.write_ahead
        is_due = ahead > 0 and self._num_evictions % ahead == 0
        self._num_evictions += 1
        for key in islice(queue, 1 + 2 * ahead * is_due):
            self._store(key)

    def _store(self, key: bytes) -> None:
        cached = self._cached[key]
        if self._host is None or cached.priority is Priority.ORDINARY:
            return
        host = self._host.window
        if key in self._on_host:
            self._on_host.move_to_end(key)
            return
        if not host.num_free and self._on_host:
            host.free(array("i", [self._on_host.popitem(last=False)[1]]))
        if host.num_free:  # or else every host page is about to be loaded
            (self._on_host[key],) = host.store(array("i", [cached.page]))


def _dismantle(tables: list[dict[bytes, Any]]) -> Iterator[None]:
    for table in tables:
        while table:
            table.popitem()
            yield
