"""Which pages each running request holds, and what it takes from and leaves in the prefix cache."""

from collections import deque
from dataclasses import dataclass, field

from finback.config import Config
from finback.config.window import WindowShape, pages_for
from finback.messages.plans import Capacity
from finback.scheduler.radix import MainPool, Node, WindowPool, Worth
from finback.scheduler.request import Request

# Checkpoints are at least this many windows apart, however large the window pool.
MIN_CHECKPOINT_WINDOWS = 4
# Chunks leave the cached tails half of the spare window pages, and at least this many, or one long prefill would
# flush them all.
MIN_PROTECTED_PAGES = 32


@dataclass(frozen=True)
class Match:
    path: list[Node]  # the cached pages that a request can resume after
    num_shared: int  # the cached main pages within its limit; more than `path` where window pages are missing

    @property
    def num_unused(self) -> int:
        """Pages of the path that count as available until the request takes them."""
        return sum(not node.users for node in self.path)


@dataclass(eq=False, slots=True)
class Lease:
    """A request's row and pages, from admission until it ends or is retracted."""

    request: Request
    row: int
    hit: int  # tokens taken from the cache
    start: int  # the position of its first segment
    path: list[Node]  # a node for each confirmed full page, if there is a cache
    pages: list[int]
    tails: tuple[range, range]  # indices of the window pages that later prompts are likely to resume from
    window_start: int  # the index of `window_pages[0]` in the sequence
    window_pages: deque[int] = field(default_factory=deque)

    @property
    def window_stop(self) -> int:
        return self.window_start + len(self.window_pages)


class Memory:
    """One attention group's pools.

    Main pages can run out, which the caller meets by retracting. Window pages cannot: each lease is entitled to
    `pages_per_request`, which is enough to decode, and chunks borrow only what no lease is entitled to.
    """

    def __init__(self, config: Config, capacity: Capacity) -> None:
        self.page_size = config.page_size
        self.shape = WindowShape.of(config)
        self.window = WindowPool(capacity.num_window_pages)
        self.main = MainPool(capacity.num_pages, self.window)
        self._caching = not config.disable_radix_cache
        self._lookahead = config.speculation.lookahead if config.speculation else 0
        self._rebuilt_tokens = config.model.window if config.enable_encoder_swa_bounded_replay else 0
        self._entitlement = self.shape.pages_per_request if config.model.window else 0
        self._num_leases = 0
        self._num_borrowed = 0
        # Spaced so that the checkpoints of a full main pool fit in half of the window pool.
        spacing = pages_for(2 * self.main.size, max(1, self.window.size))
        self.checkpoint_pages = self.shape.reach_pages * max(spacing, MIN_CHECKPOINT_WINDOWS)

    def has_window_room(self) -> bool:
        """Whether one more lease can have its entitlement."""
        return (self._num_leases + 1) * self._entitlement + self._num_borrowed <= self.window.size

    def next_page(self, request: Request, path: list[Node]) -> tuple[Node, bytes]:
        """The parent and the key of the request's page after `path`. The key is every id that its rows depend on."""
        start = len(path) * self.page_size
        key = request.tokens[start : start + self.page_size + self._lookahead].tobytes()
        return (path[-1], key) if path else (self.main.root, request.salt_digest + key)

    def can_hit_further(self, request: Request, match: Match) -> bool:
        return self._caching and len(match.path) < request.hit_limit // self.page_size

    def matches_alike(self, request: Request, other: Request, match: Match) -> bool:
        """Whether `request` is sure to have the `match` and the next page of `other`. Far quicker than matching."""
        num_pages = match.num_shared + 1
        stop = num_pages * self.page_size + self._lookahead
        limits = {min(each.hit_limit // self.page_size, num_pages) for each in (request, other)}
        is_same_space = request.salt_digest == other.salt_digest
        return len(limits) == 1 and is_same_space and request.tokens[:stop] == other.tokens[:stop]

    def match(self, request: Request) -> Match:
        path: list[Node] = []
        usable = run = 0
        for index in range(request.hit_limit // self.page_size):
            parent, key = self.next_page(request, path)
            if (node := parent.children.get(key)) is None:
                break
            path.append(node)
            run = run + 1 if node.window_page else 0
            if not self.shape.cached or run >= min(self.shape.reach_pages, index + 1):
                usable = index + 1
        return Match(path[:usable], len(path))

    def find_fork(self, request: Request, match: Match) -> tuple[int, int]:
        """The position at which the request leaves the cached sequences, and how many of them go on from there."""
        path = list(match.path)
        while True:
            parent, key = self.next_page(request, path)
            if (node := parent.children.get(key)) is None:
                return len(path) * self.page_size, len(parent.children)
            path.append(node)

    def lease(self, request: Request, row: int, match: Match) -> Lease:
        """Takes the matched pages, and main pages for every other known token."""
        for node in match.path:
            self.main.acquire(node)
        hit = len(match.path) * self.page_size
        start = max(0, hit - self._rebuilt_tokens)
        pages = [node.page for node in match.path]
        tails = self._tails(request, match)
        lease = Lease(request, row, hit, start, list(match.path), pages, tails, start // self.page_size)
        if self.shape.cached:
            lease.window_start = max(0, len(pages) - self.shape.reach_pages)
            lease.window_pages.extend(self.window.acquire(node) for node in match.path[lease.window_start :])
        self._num_leases += 1
        self._extend_main(lease, len(request.tokens))
        return lease

    def reachable(self, lease: Lease, wanted: int) -> int:
        """The length, at most `wanted`, to which the window pool lets a prefill run now."""
        if not self._entitlement:
            return wanted
        spare = self.window.size - self._num_leases * self._entitlement
        protected = min(self.window.num_kept, max(spare // 2, MIN_PROTECTED_PAGES))
        lendable = max(0, spare - protected - self._num_borrowed)
        num_pages = max(len(lease.window_pages), self._entitlement) + lendable
        return min(wanted, (lease.window_start + num_pages) * self.page_size)

    def extend(self, lease: Lease, length: int, window_length: int) -> None:
        """Gives the lease main and window pages for the positions below these lengths."""
        self._extend_main(lease, length)
        while self._entitlement and lease.window_stop * self.page_size < window_length:
            self._num_borrowed += len(lease.window_pages) >= self._entitlement
            lease.window_pages.append(self.window.allocate())

    def covered(self, lease: Lease) -> int:
        """The length up to which the lease has pages in both pools."""
        return (min(len(lease.pages), lease.window_stop) if self._entitlement else len(lease.pages)) * self.page_size

    def confirm(self, lease: Lease, length: int) -> int:
        """Caches the full pages below `length` and frees the window behind it. Returns the next length that matters."""
        # Rows that depend on tokens after their own are completed by the next step.
        settled = length - self._lookahead
        for index in range(len(lease.path), settled // self.page_size if self._caching else 0):
            lease.path.append(self.main.insert(*self.next_page(lease.request, lease.path), lease.pages[index]))
            if self.shape.cached:
                self.window.offer(lease.path[-1], lease.window_pages[index - lease.window_start])
        first_needed = self.shape.first_needed(settled)
        while lease.window_pages and lease.window_start < first_needed:
            self._release_window_page(lease, self._worth(lease, lease.window_start))
        return length + self.page_size - max(settled % self.page_size, (settled - self.shape.lag) % self.page_size)

    def release(self, lease: Lease) -> None:
        """Ends a lease with no step in flight. The window pages that it still has are the sequence's tail."""
        while lease.window_pages:
            self._release_window_page(lease, Worth.TAIL)
        for index, page in enumerate(lease.pages):
            if index >= len(lease.path) or lease.path[index].page != page:
                self.main.free(page)
        for node in reversed(lease.path):
            self.main.release(node)
        self._num_leases -= 1

    def _extend_main(self, lease: Lease, length: int) -> None:
        while len(lease.pages) * self.page_size < length:
            lease.pages.append(self.main.allocate())

    def _tails(self, request: Request, match: Match) -> tuple[range, range]:
        """Where this prompt left the cached ones, and where a repeat or an extension of it would resume."""
        last_boundary = (request.prompt_length - max(1, self.shape.lag)) // self.page_size
        return (
            range(match.num_shared - self.shape.reach_pages, match.num_shared),
            range(last_boundary - self.shape.reach_pages, request.prompt_length // self.page_size),
        )

    def _worth(self, lease: Lease, index: int) -> Worth:
        fork, prompt_end = lease.tails
        if index in fork or index in prompt_end:
            return Worth.TAIL
        below_checkpoint = index % self.checkpoint_pages >= self.checkpoint_pages - self.shape.reach_pages
        return Worth.CHECKPOINT if below_checkpoint else Worth.ORDINARY

    def _release_window_page(self, lease: Lease, worth: Worth) -> None:
        self._num_borrowed -= len(lease.window_pages) > self._entitlement
        page = lease.window_pages.popleft()
        if self.shape.cached and lease.window_start < len(lease.path):
            self.window.release(lease.path[lease.window_start], page, worth)
        else:
            self.window.free(page)
        lease.window_start += 1
