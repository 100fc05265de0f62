"""Which pages each running request holds, and what it takes from and leaves in the prefix cache."""

from collections import deque
from dataclasses import dataclass, field

from finback.config import Config
from finback.config.window import WindowShape, pages_for
from finback.messages.plans import Capacity
from finback.scheduler.host_cache import HostCache
from finback.scheduler.radix import MainPool, Node, Priority, WindowPool
from finback.scheduler.request import Request

# Checkpoints are at least this many windows apart, however large the window pool.
MIN_CHECKPOINT_WINDOWS = 4
# Chunks leave the cached tails half of the spare window pages, and at least this many, or one long prefill would
# flush them all.
MIN_PROTECTED_PAGES = 32


@dataclass(frozen=True)
class PrefixMatch:
    num_pages: int  # the cached pages that a request can resume after
    path: list[Node]  # those of them that are on the device; the rest are in the host tier
    num_shared: int  # the cached main pages within its limit; more than `num_pages` where window pages are missing

    @property
    def num_unused(self) -> int:
        """Pages of the path that count as available until the request takes them."""
        return sum(not node.users for node in self.path)


@dataclass(eq=False, slots=True)
class RunningRequest:
    """A request's `req_index` and pages, from admission until it ends or is retracted."""

    request: Request
    req_index: int
    hit: int  # tokens taken from the cache
    start: int  # the position of its first segment
    path: list[Node]  # a node for each confirmed full page, if there is a cache
    pages: list[int]
    tails: tuple[range, range]  # indices of the window pages that later prompts are likely to resume from
    window_start: int  # the index of `window_pages[0]` in the sequence
    window_pages: deque[int] = field(default_factory=deque)
    last_copy: int = 0  # the last that touches the pages of its hit

    @property
    def window_stop(self) -> int:
        return self.window_start + len(self.window_pages)


class KVCacheManager:
    """One attention group's pools.

    Main pages can run out, which the caller meets by retracting. Window pages cannot: each request is entitled to
    `pages_per_request`, which is enough to decode, and chunks borrow only what no request is entitled to.
    """

    def __init__(self, config: Config, capacity: Capacity) -> None:
        self.page_size = config.page_size
        self.shape = WindowShape.of(config)
        self.host = HostCache(capacity, config.page_size) if capacity.num_host_pages else None
        self.window = WindowPool(capacity.num_window_pages, self.host)
        self.main = MainPool(capacity.num_pages, self.window, self.host)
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
        return len(limits) == 1 and request.page_hash(match.num_shared) == other.page_hash(match.num_shared) != b""

    def match(self, request: Request) -> PrefixMatch:
        path: list[Node] = []
        node: Node | None = self.main.root
        usable = run = num_shared = 0
        for index in range(request.hit_limit // self.page_size):
            page_hash = request.page_hash(index)
            if node := node and node.children.get(page_hash):
                path.append(node)
            elif self.host is None or page_hash not in self.host.main:
                break
            num_shared += 1
            has_window = (node and node.window_page) or (self.host is not None and page_hash in self.host.window)
            run = run + 1 if has_window else 0
            if not self.shape.cached or run >= min(self.shape.reach_pages, num_shared):
                usable = num_shared
        return PrefixMatch(usable, path[:usable], num_shared)

    def find_fork(self, request: Request, match: PrefixMatch) -> tuple[int, int]:
        """The position at which the request leaves the cached sequences, and how many of them go on from there."""
        path = list(match.path)
        if len(path) < match.num_pages:  # the host tier does not know how its sequences branch
            return match.num_shared * self.page_size, 0
        while True:
            parent = self._parent(path)
            if (node := parent.children.get(request.page_hash(len(path)))) is None:
                return len(path) * self.page_size, len(parent.children)
            path.append(node)

    def admit(self, request: Request, req_index: int, match: PrefixMatch) -> RunningRequest:
        """Takes the matched pages, and main pages for every other known token."""
        for node in match.path:
            self.main.acquire(node)
        hit = match.num_pages * self.page_size
        start = max(0, hit - self._rebuilt_tokens)
        pages = [node.page for node in match.path]
        tails = self._tails(request, match)
        running = RunningRequest(
            request, req_index, hit, start, list(match.path), pages, tails, start // self.page_size
        )
        if self.shape.cached:
            running.window_start = max(0, match.num_pages - self.shape.reach_pages)
            # 0 for those that are in the host tier.
            on_device = (node.window_page and self.window.acquire(node) for node in match.path[running.window_start :])
            running.window_pages.extend(on_device)
            running.window_pages.extend([0] * (match.num_pages - running.window_stop))
        if self.host is not None:
            self._load(running, match.num_pages, self.host)
        self._num_running += 1
        self._extend_main(running, len(request.tokens))
        return running

    def is_loading(self, running: RunningRequest) -> bool:
        """Whether a step that ran the request would have to wait for its hit, and hold up the others."""
        return self.host is not None and running.last_copy > self.host.num_done

    def flush(self) -> None:
        self.main.flush()
        if self.host is not None:
            self.host.flush()

    def reachable(self, running: RunningRequest, wanted: int) -> int:
        """The length, at most `wanted`, to which the window pool lets a prefill run now."""
        if not self._entitlement:
            return wanted
        spare = self.window.size - self._num_running * self._entitlement
        protected = min(self.window.num_kept, max(spare // 2, MIN_PROTECTED_PAGES))
        lendable = max(0, spare - protected - self._num_borrowed)
        num_pages = max(len(running.window_pages), self._entitlement) + lendable
        return min(wanted, (running.window_start + num_pages) * self.page_size)

    def extend(self, running: RunningRequest, length: int, window_length: int) -> None:
        """Gives the request main and window pages for the positions below these lengths."""
        self._extend_main(running, length)
        while self._entitlement and running.window_stop * self.page_size < window_length:
            self._num_borrowed += len(running.window_pages) >= self._entitlement
            running.window_pages.append(self.window.allocate())

    def covered(self, running: RunningRequest) -> int:
        """The length up to which the request has pages in both pools."""
        num_pages = len(running.pages)
        return (min(num_pages, running.window_stop) if self._entitlement else num_pages) * self.page_size

    def confirm(self, running: RunningRequest, length: int) -> int:
        """Caches the full pages below `length` and frees the window behind it. Returns the next length that matters."""
        # KV entries that depend on tokens after their own are completed by the next step.
        settled = length - self._lookahead
        for index in range(len(running.path), settled // self.page_size if self._caching else 0):
            node = self.main.insert(self._parent(running.path), running.request.page_hash(index), running.pages[index])
            running.path.append(node)
            if self.shape.cached:
                self.window.offer(node, running.window_pages[index - running.window_start])
        first_needed = self.shape.first_needed(settled)
        while running.window_pages and running.window_start < first_needed:
            self._release_window_page(running, self._priority(running, running.window_start))
        return length + self.page_size - max(settled % self.page_size, (settled - self.shape.lag) % self.page_size)

    def release(self, running: RunningRequest) -> None:
        """Ends a request with no step in flight. The window pages that it still has are the sequence's tail."""
        while running.window_pages:
            self._release_window_page(running, Priority.TAIL)
        for index, page in enumerate(running.pages):
            if index >= len(running.path) or running.path[index].page != page:
                self.main.free(page)
        for node in reversed(running.path):
            self.main.release(node)
        self._num_running -= 1

    def _load(self, running: RunningRequest, num_pages: int, host: HostCache) -> None:
        """Brings back what the device lacks of a hit. The pages that it evicts are all stored first, in one copy."""
        page_hash, path, start = running.request.page_hash, running.path, running.window_start
        claimed = [host.main.claim(page_hash(index)) for index in range(len(path), num_pages)]
        missing = (index for index, page in enumerate(running.window_pages, start) if not page)
        claimed_windows = {index: host.window.claim(page_hash(index)) for index in missing}
        if claimed:
            # The first victims were stored ahead. They are left free for the decoding requests, which then do not wait.
            num_missing = pages_for(len(running.request.tokens), self.page_size) - len(path)
            self.main.make_room(num_missing + host.main.write_ahead)
        for index, host_page in enumerate(claimed, len(path)):
            running.pages.append(page := self.main.allocate())
            path.append(self.main.insert(self._parent(path), page_hash(index), page))
            host.main.load(page_hash(index), host_page, page)
        for index in claimed_windows:
            running.window_pages[index - start] = self.window.allocate()
        for index, host_page in claimed_windows.items():
            self.window.offer(path[index], page := running.window_pages[index - start])
            path[index].priority = Priority.CHECKPOINT
            host.window.load(page_hash(index), host_page, page)
        running.last_copy = host.last_copy(running.pages, running.window_pages)

    def _parent(self, path: list[Node]) -> Node:
        return path[-1] if path else self.main.root

    def _extend_main(self, running: RunningRequest, length: int) -> None:
        while len(running.pages) * self.page_size < length:
            running.pages.append(self.main.allocate())

    def _tails(self, request: Request, match: PrefixMatch) -> tuple[range, range]:
        """Where this prompt left the cached ones, and where a repeat or an extension of it would resume."""
        last_boundary = (request.prompt_length - max(1, self.shape.lag)) // self.page_size
        return (
            range(match.num_shared - self.shape.reach_pages, match.num_shared),
            range(last_boundary - self.shape.reach_pages, request.prompt_length // self.page_size),
        )

    def _priority(self, running: RunningRequest, index: int) -> Priority:
        fork, prompt_end = running.tails
        if index in fork or index in prompt_end:
            return Priority.TAIL
        below_checkpoint = index % self.checkpoint_pages >= self.checkpoint_pages - self.shape.reach_pages
        return Priority.CHECKPOINT if below_checkpoint else Priority.ORDINARY

    def _release_window_page(self, running: RunningRequest, priority: Priority) -> None:
        self._num_borrowed -= len(running.window_pages) > self._entitlement
        page = running.window_pages.popleft()
        if self.shape.cached and running.window_start < len(running.path):
            self.window.release(running.path[running.window_start], page, priority)
        else:
            self.window.free(page)
        running.window_start += 1
