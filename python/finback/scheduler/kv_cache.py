"""Which pages each running request holds, and what it takes from and leaves in the prefix cache."""

import struct
from array import array
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Protocol

from finback.config import Config
from finback.config.window import Pool, WindowShape, pages_for
from finback.messages.hashes import HASH_BYTES, split_hashes
from finback.messages.plans import Capacity
from finback.scheduler.free_list import Pages
from finback.scheduler.host_cache import HostCache
from finback.scheduler.kv_events import EventLog
from finback.scheduler.main_pool import MainPool
from finback.scheduler.radix import Node
from finback.scheduler.request import Request
from finback.scheduler.window_pool import Priority, WindowPool

# Checkpoints are at least this many windows apart, however large the window pool.
MIN_CHECKPOINT_WINDOWS = 4
# Chunks leave the cached tails half of the spare window pages, and at least this many, or one long prefill would
# flush them all.
MIN_PROTECTED_PAGES = 32

pack_triple = struct.Struct("3i").pack


class TableChanges(Protocol):
    """New entries of the device's page tables, as in a `Plan`."""

    pages: bytearray
    window_pages: bytearray


@dataclass(frozen=True)
class PrefixMatch:
    num_pages: int  # the cached pages that a request can resume after
    num_in_use: int  # those of them that other requests use, and that therefore do not count as available
    num_shared: int  # the cached main pages within its limit; more than `num_pages` where window pages are missing


NO_MATCH = PrefixMatch(0, 0, 0)


@dataclass(eq=False, slots=True)
class RunningRequest:
    """A request's `req_index` and pages, from admission until it ends or is retracted."""

    request: Request
    req_index: int
    hit: int  # tokens taken from the cache
    start: int  # the position of its first segment
    leaf: Node  # the end of its path in the tree
    num_cached: int  # the pages of that path
    num_settled: int  # its confirmed full pages
    num_prefilled: int  # the full pages that it prefills or hits. Others may be waiting for them
    pages: Pages
    tails: frozenset[int]  # indices of the window pages that later prompts are likely to resume from
    window_start: int  # the index of `window_pages[0]` in the sequence
    window_pages: deque[int] = field(default_factory=deque)
    duplicates: Pages = field(default_factory=lambda: array("i"))  # its own, where the path has an equal page
    last_copy: int = 0  # the last that touches the pages of its hit
    num_pins: int = 0  # copies to or from another server that are under way. Until they end, it keeps its pages
    num_filled: int = 0  # the last of its window pages, which another server fills. They count once all have come


class KVCacheManager:
    """One attention group's pools.

    Main pages can run out, which the caller meets by retracting. Window pages cannot: each request is entitled to
    `pages_per_request`, which is enough to decode, and chunks borrow only what no request is entitled to.
    """

    def __init__(self, config: Config, capacity: Capacity) -> None:
        self.page_size = config.page_size
        self.shape = WindowShape.of(config)
        has_store = config.storage is not None
        self.host = HostCache(capacity, config.page_size, has_store=has_store) if capacity.num_host_pages else None
        self.events = EventLog(config) if config.kv_events else None
        self.window = WindowPool(capacity.num_window_pages, self.host)
        self.main = MainPool(capacity.num_pages, self.window, self.host.main if self.host else None, self.events)
        self._caching = not config.disable_radix_cache
        self._lookahead = config.speculation.lookahead if config.speculation else 0
        self._rebuilt_tokens = config.model.window if config.enable_encoder_swa_bounded_replay else 0
        self._entitlement = self.shape.pages_per_request if config.model.window else 0
        self._num_running = 0
        self._num_borrowed = 0
        # Spaced so that the checkpoints of a full main pool fit in half of the window pool.
        spacing = pages_for(2 * self.main.size, max(1, self.window.size))
        self.checkpoint_pages = self.shape.reach_pages * max(spacing, MIN_CHECKPOINT_WINDOWS)

    def has_window_room(self) -> bool:
        """Whether one more request can have its entitlement."""
        return (self._num_running + 1) * self._entitlement + self._num_borrowed <= self.window.size

    def can_hit_further(self, request: Request, match: PrefixMatch) -> bool:
        return self._caching and match.num_pages < request.hit_limit // self.page_size

    def matches_alike(self, request: Request, other: Request, match: PrefixMatch) -> bool:
        """Whether `request` is sure to have the `match` and the next page of `other`. Far quicker than matching."""
        num_pages = match.num_shared + 1
        limits = {min(each.hit_limit // self.page_size, num_pages) for each in (request, other)}
        is_alike = len(limits) == 1 and request.awaits_pages == other.awaits_pages
        return is_alike and request.page_hash(match.num_shared) == other.page_hash(match.num_shared) != b""

    def match(self, request: Request) -> PrefixMatch:
        if not self.main.root.children:
            return NO_MATCH
        limit = request.hit_limit // self.page_size
        hashes = request.hashes.up_to(limit)
        if not (path := self.main.root.walk(hashes, 0, limit)):
            return NO_MATCH
        num_shared = sum(count for _, count in path)
        num_pages = self._resumable(hashes, num_shared) if self._needs_cached_window(request) else num_shared
        return PrefixMatch(num_pages, min(num_pages, sum(count for node, count in path if node.users)), num_shared)

    def find_fork(self, request: Request) -> tuple[int, int]:
        """The position at which a request leaves the cached sequences, and how many go on from there."""
        num_pages = len(request.tokens) // self.page_size
        if not (self._caching and (path := self.main.root.walk(request.hashes.up_to(num_pages), 0, num_pages))):
            return 0, 0
        last, num_common = path[-1]
        num_branches = len(last.children) if num_common == last.num_pages else 1
        return sum(count for _, count in path) * self.page_size, num_branches

    def admit(self, request: Request, req_index: int, match: PrefixMatch) -> RunningRequest:
        """Takes the matched pages, and main pages for every other known token."""
        hashes, hit = request.hashes.up_to(match.num_pages), match.num_pages * self.page_size
        start = max(0, hit - self._rebuilt_tokens)
        path = self.main.acquire(hashes, match.num_pages)
        window_start, window_pages = start // self.page_size, []
        if self._needs_cached_window(request):
            window_start = max(0, match.num_pages - self.shape.reach_pages)
            keys = split_hashes(hashes[window_start * HASH_BYTES : match.num_pages * HASH_BYTES])
            window_pages = self.window.acquire(keys)
        elif request.awaits_pages and (keys := self._cached_window_part(request, match)):
            window_start, window_pages = match.num_pages - len(keys), self.window.acquire(keys)
        num_further = pages_for(len(request.tokens), self.page_size) - match.num_pages
        self.main.load(path, num_further)
        running = RunningRequest(
            request=request,
            req_index=req_index,
            hit=hit,
            start=start,
            leaf=path[-1] if path else self.main.root,
            num_cached=match.num_pages,
            num_settled=match.num_pages,
            num_prefilled=(len(request.tokens) - self._lookahead) // self.page_size if self._caching else 0,
            pages=array("i", b"".join(node.pages for node in path)),
            tails=self._tails(request, match),
            window_start=window_start,
            window_pages=deque(window_pages),
        )
        if self.host is not None:
            running.last_copy = self.host.last_copy(running.pages, array("i", window_pages))
        self._num_running += 1
        running.pages += self.main.allocate(num_further)
        return running

    def is_loading(self, running: RunningRequest) -> bool:
        """Whether a step that ran the request would have to wait for its hit, and hold up the others."""
        return self.host is not None and running.last_copy > self.host.num_done

    def flush(self) -> Iterator[None]:
        """Empties the cache at once. Its memory is freed as the result is iterated."""
        if self.host is not None:
            self.host.flush()
        return chain(self.main.flush(), self.window.flush())

    def reachable(self, running: RunningRequest, wanted: int) -> int:
        """The length, at most `wanted`, to which the window pool lets a prefill run now."""
        if not self._entitlement:
            return wanted
        spare = self.window.size - self._num_running * self._entitlement
        protected = min(self.window.num_kept, max(spare // 2, MIN_PROTECTED_PAGES))
        lendable = max(0, spare - protected - self._num_borrowed)
        num_pages = max(len(running.window_pages), self._entitlement) + lendable
        return min(wanted, (running.window_start + num_pages) * self.page_size)

    def extend(self, running: RunningRequest, length: int, window_length: int, changes: TableChanges) -> int:
        """Gives the request main and window pages for the positions below these lengths, and notes them in `changes`.

        Returns the length up to which it then has pages in both pools.
        """
        pages, window_pages, page_size = running.pages, running.window_pages, self.page_size
        index = len(pages)
        while index * page_size < length:
            pages.append(page := self.main.allocate_one())
            changes.pages += pack_triple(running.req_index, index, page)
            index += 1
        if not self._entitlement:
            return index * page_size
        window_index = running.window_start + len(window_pages)
        while window_index * page_size < window_length:
            self._num_borrowed += len(window_pages) >= self._entitlement
            window_pages.append(page := self.window.allocate())
            changes.window_pages += pack_triple(running.req_index, window_index, page)
            window_index += 1
        return min(index, window_index) * page_size

    def turn_page(self, running: RunningRequest, confirmed: int, length: int, changes: TableChanges) -> int:
        """`confirm` and `extend` in the usual case, where the window page that a request leaves becomes its next one.

        It reads no tokens. It returns 0, and does nothing, if the cache has or wants that page, or more pages change.
        """
        oldest, index, window_pages = running.window_start, len(running.pages), running.window_pages
        settled = confirmed - self._lookahead
        if not (
            running.num_prefilled <= running.num_cached <= oldest
            and oldest + len(window_pages) == index == (length - 1) // self.page_size
            and oldest + 1 == self.shape.first_needed(settled)
            and not self._priority(running, oldest)
        ):
            return 0
        running.num_settled, running.window_start = settled // self.page_size, oldest + 1
        running.pages.append(page := self.main.allocate_one())
        changes.pages += pack_triple(running.req_index, index, page)
        window_pages.append(page := window_pages.popleft())
        changes.window_pages += pack_triple(running.req_index, index, page)
        return (index + 1) * self.page_size

    def pages_to_fill(self, running: RunningRequest, pool: Pool, start: int, stop: int) -> Pages:
        """Of a request that awaits pages. Its window fits its entitlement, and may begin with the first that come."""
        if pool is Pool.MAIN:
            return running.pages[start:stop]
        if not running.window_pages:
            running.window_start = start
        pages = array("i", (self.window.allocate() for _ in range(start, stop)))
        running.window_pages += pages
        running.num_filled += len(pages)
        return pages

    def confirm(self, running: RunningRequest, length: int) -> None:
        """Takes the request's KV as final below `length`, and frees the window behind it.

        A prompt's pages are cached at once. Those of the output wait for a window page that is worth keeping, or for
        the request's end, which spares decode steps most of the cache's work.
        """
        settled = length - self._lookahead  # the next step completes the entries that depend on later tokens
        running.num_settled = settled // self.page_size
        if running.num_cached < running.num_prefilled:
            self._cache(running, running.num_settled)
        first_needed = self.shape.first_needed(settled)
        while running.window_start < first_needed and running.window_pages:
            self._release_window_page(running, self._priority(running, running.window_start))

    def release(self, running: RunningRequest) -> None:
        """Ends a request with no step in flight. The window pages that it still has are the sequence's tail."""
        self._cache(running, running.num_settled)
        for _ in range(running.num_filled if running.request.awaits_pages else 0):
            self.window.free(running.window_pages.pop())
        while running.window_pages:
            self._release_window_page(running, Priority.TAIL)
        self.main.free(running.duplicates + running.pages[running.num_cached :])
        self.main.release(running.leaf)
        self._num_running -= 1

    def _cache(self, running: RunningRequest, stop: int) -> None:
        """Shares the request's pages below `stop`, which are settled, with the window pages that it has for them."""
        start = running.num_cached
        if stop <= start or not self._caching:
            return
        hashes = running.request.hashes.up_to(stop)
        if self.events:
            num_known = sum(count for _, count in running.leaf.walk(hashes, start, stop))
            self.events.stored(running.request, start + num_known, stop)
        if self.host is not None and self.host.has_store:
            self.host.note_unsaved(Pool.MAIN, hashes[start * HASH_BYTES : stop * HASH_BYTES], running.pages[start:stop])
        running.leaf = self.main.insert(running.leaf, hashes, start, running.pages[start:stop], running.duplicates)
        running.num_cached = stop
        for index in range(max(start, running.window_start), stop) if self.shape.cached else ():
            self.window.offer(running.request.page_hash(index), running.window_pages[index - running.window_start])

    def _needs_cached_window(self, request: Request) -> bool:
        return self.shape.cached and not request.awaits_pages

    def _cached_window_part(self, request: Request, match: PrefixMatch) -> list[bytes]:
        """The hashes of the pages of a prompt's last window that lie within its hit, if they are all cached.

        Under decoder replay none will do, since the late layers' entries depend on the prompt's length.
        """
        first = self.shape.first_needed(request.prompt_length)
        if not self.shape.cached or self.shape.lag or first >= match.num_pages:
            return []
        hashes = request.hashes.up_to(match.num_pages)[first * HASH_BYTES : match.num_pages * HASH_BYTES]
        return split_hashes(hashes) if all(self.window.find(hashes)) else []

    def _resumable(self, hashes: bytearray, num_shared: int) -> int:
        """The last page boundary, up to `num_shared`, whose window is cached. Mostly that is the last of all."""
        reach = self.shape.reach_pages
        if all(self.window.find(hashes[max(0, num_shared - reach) * HASH_BYTES : num_shared * HASH_BYTES])):
            return num_shared
        whole_window = bytes([True] * reach)
        return (whole_window + self.window.find(hashes[: num_shared * HASH_BYTES])).rfind(whole_window)

    def _tails(self, request: Request, match: PrefixMatch) -> frozenset[int]:
        """Where this prompt left the cached ones, and where a repeat or an extension of it would resume."""
        last_boundary = (request.prompt_length - max(1, self.shape.lag)) // self.page_size
        fork = range(match.num_shared - self.shape.reach_pages, match.num_shared)
        prompt_end = range(last_boundary - self.shape.reach_pages, request.prompt_length // self.page_size)
        return frozenset((*fork, *prompt_end))

    def _priority(self, running: RunningRequest, index: int) -> Priority:
        if index in running.tails:
            return Priority.TAIL
        below_checkpoint = index % self.checkpoint_pages >= self.checkpoint_pages - self.shape.reach_pages
        return Priority.CHECKPOINT if below_checkpoint else Priority.ORDINARY

    def _release_window_page(self, running: RunningRequest, priority: Priority) -> None:
        if priority and self.shape.cached and running.window_start >= running.num_cached:
            checkpoint = (running.window_start // self.checkpoint_pages + 1) * self.checkpoint_pages
            self._cache(running, min(checkpoint, running.num_settled))  # the pages after it can still be turned
        self._num_borrowed -= len(running.window_pages) > self._entitlement
        page = running.window_pages.popleft()
        if self.shape.cached and running.window_start < running.num_cached:
            self.window.release(running.request.page_hash(running.window_start), page, priority)
        else:
            self.window.free(page)
        running.window_start += 1
