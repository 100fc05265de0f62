"""One attention group's use of the store behind the host tier.

Pages are saved as they enter the prefix cache. A request that the cache cannot serve stays in the queue while the ranks
first find and then read what the store has for it. Those pages join the host tier, where admission hits them as usual.
"""

import itertools
import logging
import math
import time
from array import array
from dataclasses import dataclass, field
from typing import Any

from finback.config import Config
from finback.config.storage import PATIENCE
from finback.messages.hashes import HASH_BYTES, split_hashes
from finback.messages.plans import RunCopies
from finback.messages.storage import CancelRead, Find, Found, Read, Save, ToStore
from finback.scheduler.free_list import Pages
from finback.scheduler.kv_cache import KVCacheManager, PrefixMatch
from finback.scheduler.request import Request

logger = logging.getLogger(__name__)

REST_SECONDS = 5.0  # for which nothing is asked of a store that has failed or was too slow
KEYS_PER_LIMIT = 4096  # a question about this many pages gets the time limit once more


@dataclass(eq=False)
class _Lookup:
    """Of a request's pages `start:stop`. It waits first for a `Find`, and then for a `Read`."""

    request: Request
    hit: int  # pages, as the cache had them at first
    start: int
    stop: int
    deadline: float
    answers: list[Found] = field(default_factory=list)
    host_pages: "Pages | None" = None  # once it reads
    host_window_pages: Pages = field(default_factory=lambda: array("i"))
    window_keys: list[bytes] = field(default_factory=list)
    is_abandoned: bool = False

    def hashes(self, start: int, stop: int) -> bytearray:
        return self.request.hashes.up_to(stop)[start * HASH_BYTES : stop * HASH_BYTES]


class Storage:
    def __init__(self, config: Config, kv_cache: KVCacheManager) -> None:
        assert config.storage is not None and kv_cache.host is not None
        self.identity = b""  # the digest of the server's `CacheIdentity`. A flush follows every change
        self._settings, self._patience = config.storage, PATIENCE[config.hicache_storage_prefetch_policy]
        self._kv_cache, self._host = kv_cache, kv_cache.host
        self._num_ranks = config.attn_tp_size * config.pp_size
        self._reach = kv_cache.shape.reach_pages if kv_cache.shape.cached else 0
        self._lookups: dict[int, _Lookup] = {}  # by number, until every rank has answered
        self._numbers = itertools.count()
        self._outbox: list[ToStore | RunCopies] = []
        self._rests_until = -math.inf
        self._counts = {"num_lookups": 0, "num_read_tokens": 0, "num_timeouts": 0, "num_failures": 0}

    @property
    def awaits_ranks(self) -> bool:
        return bool(self._lookups and self._open_lookups())

    def state(self) -> dict[str, Any]:
        return self._counts | {"num_pending": len(self._lookups)}

    def holds_back(self, request: Request, match: PrefixMatch) -> bool:
        """Whether a request that could be admitted should wait for the store. It asks once in a request's life."""
        if request.has_asked_store:
            return any(lookup.request is request for lookup in self._open_lookups())
        page_size, now = self._kv_cache.page_size, time.monotonic()
        stop = request.hit_limit // page_size
        is_worth_it = (stop - match.num_pages) * page_size >= max(self._settings.prefetch_threshold, 1)
        is_stuck = any(lookup.is_abandoned for lookup in self._lookups.values())
        if not is_worth_it or is_stuck or now < self._rests_until or request.num_retractions:
            return False
        next_page = request.page_hash(match.num_pages)
        if any(other.request.page_hash(other.hit) == next_page for other in self._open_lookups()):
            return True  # a burst with a common prefix reads it once
        request.has_asked_store = True
        self._counts["num_lookups"] += 1
        seconds = self._settings.prefetch_timeout_base * (1 + stop / KEYS_PER_LIMIT)
        lookup = _Lookup(request, match.num_pages, match.num_shared, stop, now + self._patience * seconds)
        window_hashes = lookup.hashes(self._first_window_page(lookup), stop) if self._reach else b""
        self._lookups[number := next(self._numbers)] = lookup
        self._outbox.append(Find(number, self.identity, bytes(lookup.hashes(lookup.start, stop)), bytes(window_hashes)))
        return True

    def take(self, answer: Found) -> bool:
        """Takes a rank's answer. Returns whether its request need wait no longer."""
        lookup = self._lookups[answer.number]
        lookup.answers.append(answer)
        if len(lookup.answers) < self._num_ranks:
            return False
        del self._lookups[answer.number]
        if lookup.is_abandoned:
            return False
        # A page counts only if every rank has its part.
        num_pages = min(each.num_pages for each in lookup.answers)
        window = bytes(map(all, zip(*(each.window for each in lookup.answers), strict=False)))
        if any(each.has_failed for each in lookup.answers):
            self._rest("num_failures")
            self._give_back(lookup)
        elif lookup.host_pages is not None:
            self._adopt(lookup, num_pages, window)
        elif not lookup.request.ended:
            return not self._read(lookup, num_pages, window)
        return True

    def expire(self) -> bool:
        """Gives up on the lookups that are overdue. Returns whether there were any."""
        now = time.monotonic()
        overdue = [number for number, each in self._lookups.items() if not each.is_abandoned and now > each.deadline]
        for number in overdue:
            self._abandon(number)
            self._rest("num_timeouts")
        return bool(overdue)

    def abandon_all(self) -> None:
        """Comes before a flush, so that nothing which was asked for earlier enters the cache after it."""
        for number, lookup in self._lookups.items():
            if not lookup.is_abandoned:
                self._abandon(number)

    def take_messages(self) -> list[ToStore | RunCopies]:
        """They must reach the ranks before any later plan or command, which may change the pages to be saved."""
        saves = [Save(self.identity, *unsaved) for unsaved in self._host.take_unsaved()]
        messages, self._outbox = [*saves, *self._outbox], []
        return messages

    def _open_lookups(self) -> list[_Lookup]:
        return [lookup for lookup in self._lookups.values() if not lookup.is_abandoned]

    def _first_window_page(self, lookup: _Lookup) -> int:
        """The lowest that a longer hit could need."""
        return max(0, lookup.hit + 1 - self._reach)

    def _read(self, lookup: _Lookup, num_pages: int, window: bytes) -> bool:
        """Asks for what was found, as far as the host tier has room. Returns whether there is any."""
        main = self._kv_cache.main
        lookup.host_pages = main.lend_host_pages(lookup.hashes(0, lookup.start), num_pages)
        lookup.stop = lookup.start + len(lookup.host_pages)
        lookup.window_keys = self._window_to_read(lookup, window)
        lookup.host_window_pages = self._kv_cache.window.lend_host_pages(len(lookup.window_keys))
        del lookup.window_keys[len(lookup.host_window_pages) :]
        if not (lookup.host_pages or lookup.window_keys):
            return False
        num_tokens = len(lookup.host_pages) * self._kv_cache.page_size
        seconds = (
            self._settings.prefetch_timeout_base + self._settings.prefetch_timeout_per_ki_token * num_tokens / 1024
        )
        lookup.deadline, lookup.answers = time.monotonic() + self._patience * seconds, []
        self._lookups[number := next(self._numbers)] = lookup
        hashes = bytes(lookup.hashes(lookup.start, lookup.stop)), b"".join(lookup.window_keys)
        targets = lookup.host_pages.tobytes(), lookup.host_window_pages.tobytes()
        self._outbox += RunCopies(self._host.take_copies()), Read(number, self.identity, *hashes, *targets)
        return True

    def _window_to_read(self, lookup: _Lookup, in_store: bytes) -> list[bytes]:
        """What the cache lacks of the last window that it and the store have whole between them."""
        first = self._first_window_page(lookup)
        if not self._reach or lookup.stop <= first:
            return []
        hashes = lookup.hashes(first, lookup.stop)
        cached = self._kv_cache.window.find(hashes)
        whole_window = bytes([True] * self._reach)
        before = whole_window[1:] if first == 0 else b""  # a window reaches no further than the sequence's start
        start = (before + bytes(map(max, cached, in_store))).rfind(whole_window)
        if start < 0:
            return []
        keys, start = split_hashes(hashes), start - len(before)
        return [keys[index] for index in range(max(0, start), start + self._reach) if not cached[index]]

    def _adopt(self, lookup: _Lookup, num_pages: int, window: bytes) -> None:
        assert lookup.host_pages is not None
        hashes = lookup.hashes(0, lookup.start + num_pages)
        num_new = self._kv_cache.main.adopt(hashes, lookup.host_pages[:num_pages])
        self._host.main.free(lookup.host_pages[num_pages:])
        self._counts["num_read_tokens"] += num_new * self._kv_cache.page_size
        if self._kv_cache.events:
            self._kv_cache.events.stored(lookup.request, lookup.start + num_pages - num_new, lookup.start + num_pages)
        for key, page, has_come in zip(lookup.window_keys, lookup.host_window_pages, window, strict=True):
            if not (has_come and self._kv_cache.window.adopt(key, page)):
                self._host.window.free(array("i", [page]))

    def _abandon(self, number: int) -> None:
        """Its host pages are free at once, since the ranks hear of this before any other use of them."""
        lookup = self._lookups[number]
        lookup.is_abandoned = True
        self._outbox.append(CancelRead(number))
        self._give_back(lookup)

    def _give_back(self, lookup: _Lookup) -> None:
        self._host.main.free(lookup.host_pages or array("i"))
        self._host.window.free(lookup.host_window_pages)

    def _rest(self, reason: str) -> None:
        self._counts[reason] += 1
        now = time.monotonic()
        if reason == "num_timeouts" and now > self._rests_until:
            logger.warning("The store did not answer in time, so requests go on without it for now")
        self._rests_until = now + REST_SECONDS
