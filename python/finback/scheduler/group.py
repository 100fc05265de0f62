"""One attention group's scheduling: the queue, admission and retraction."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from finback.config import Config
from finback.config.window import STEPS_IN_FLIGHT, Pool, pages_for
from finback.messages.histogram import Histogram
from finback.messages.plans import Capacity, StepResult
from finback.messages.requests import Decoded, Finish, Logprobs, Output, Ready
from finback.messages.storage import Found
from finback.scheduler.batch import RunningBatch
from finback.scheduler.decoding import Decoding
from finback.scheduler.free_list import Pages
from finback.scheduler.kv_cache import KVCacheManager, PrefixMatch, RunningRequest
from finback.scheduler.request import Request
from finback.scheduler.scheduled_batch import ScheduledBatch
from finback.scheduler.step_budget import Backlog, StepSize
from finback.scheduler.storage import Storage

ABORTED = Finish("abort", "Aborted")
QUEUE_FULL = Finish("abort", "The request queue is full.", 503)

# Admission leaves every request room to grow by the headroom. Each retraction doubles it, so that retractions cannot
# repeat for long, and each request that ends shrinks it again.
HEADROOM_AFTER_RETRACTION = 64
HEADROOM_DECAY = 0.8  # slower decay retracts a little less, and leaves much more of the pool idle
MAX_PASSED_OVER = 1024  # by one admission, which takes a few microseconds for each
MAX_SIBLINGS = 64  # the waiting requests that routing compares a new one with


class Blocked(NamedTuple):
    """The request at which an admission stopped, for want of a `req_index` or of main pages."""

    request: Request
    num_missing_pages: int = 0


def _count_by_routing_key(requests: list[Request]) -> list[int]:
    return sorted(Counter(request.routing_key for request in requests if request.routing_key).values())


class GroupScheduler:
    def __init__(
        self,
        config: Config,
        capacity: Capacity,
        limits: Ready,
        outbox: list[Output | Decoded],
        decoding: Decoding,
        attn_dp_rank: int,
    ) -> None:
        self._config = config
        self._max_request_tokens = limits.max_request_tokens
        self.max_num_reqs = limits.max_running_requests
        self.num_steps = 0  # that have come back, and had tokens of this group
        self._kv_cache = KVCacheManager(config, capacity)
        self.host_cache = self._kv_cache.host
        self.storage = Storage(config, self._kv_cache) if config.storage else None
        self.events = self._kv_cache.events
        self._batch = RunningBatch(config, self._kv_cache, limits, decoding, decoding.rows_of(attn_dp_rank))
        self._waiting: dict[int, Request] = {}  # by key; retracted requests first, then in order of arrival
        self._outputs = outbox
        self._headroom_tokens = 1.0
        self._num_drafts = STEPS_IN_FLIGHT * (config.verify_width - 1)  # the most that a request has in flight
        self._may_admit = False  # false until something happens that could change admission's last answer
        self._num_held_back = 0  # by the store, in the last admission
        self._num_retractions = 0
        self._num_prefilled = self._num_hit = 0  # tokens
        self._queue_times = Histogram()
        self._changed_halves: list[RunningRequest] = []  # of hand-overs: admitted or retracted

    @property
    def num_running(self) -> int:
        return self._batch.num_running

    @property
    def num_requests(self) -> int:
        return len(self._waiting) + self._batch.num_running

    @property
    def is_prefilling(self) -> bool:
        return bool(self._batch.prefilling)

    @property
    def num_unplanned_tokens(self) -> int:
        """What is left of the running requests' prompts."""
        return self._batch.num_unplanned_tokens

    @property
    def num_generated(self) -> int:
        return self._batch.num_generated

    @property
    def has_pins(self) -> bool:
        return any(running.num_pins for running in self._batch.running.values())

    @property
    def is_queue_full(self) -> bool:
        limit = self._config.max_queued_requests
        num_untried = len(self._batch.free_req_indices) if self._may_admit else 0
        return limit is not None and len(self._waiting) >= limit + num_untried

    def find_fork(self, request: Request) -> tuple[int, int]:
        """Where a request leaves the cached sequences, which no hit goes past, and how many go on from there."""
        return self._kv_cache.find_fork(request)

    def look_up(self, request: Request, fork: int) -> tuple[int, int]:
        """The tokens that the cache has for a request, and how many requests that are not cached yet share its fork."""
        page_size = self._config.page_size
        newest = islice(reversed(self._waiting.values()), MAX_SIBLINGS)
        coming = (*newest, *(running.request for running in self._batch.prefilling))
        last_page = request.tokens[fork - page_size : fork]
        num_coming = sum(other.tokens[fork - page_size : fork] == last_page for other in coming)
        return self._kv_cache.match(request).num_pages * page_size, num_coming

    def submit(self, request: Request) -> None:
        self._waiting[request.key] = request
        self._may_admit = True
        limit = self._config.max_queued_requests
        if limit is not None and len(self._waiting) > limit:
            self._admit()
            # Requests that wait only for a prefix could have been running, so they do not fill the queue.
            num_deferred = sum(map(len, self._batch.awaited.values())) + self._num_held_back
            num_deferred = min(num_deferred, len(self._batch.free_req_indices))
            self._limit_queue(request, limit + num_deferred)

    def abort(self, keys: list[int], finish: Finish = ABORTED) -> None:
        by_key = {running.request.key: running for running in self._batch.running.values()}
        for key in keys:
            if key in self._waiting:
                self._outputs.append(self._waiting.pop(key).end(finish))
            elif key in by_key and not by_key[key].request.ended:
                self._outputs.append(by_key[key].request.end(finish))
                self._batch.retire(by_key[key])
        self._batch.release_retired()
        self._may_admit = True

    def abort_all(self, finish: Finish) -> None:
        self.abort([*self._waiting, *(running.request.key for running in self._batch.running.values())], finish)

    def retract_all(self) -> None:
        """No step may be in flight."""
        while self._batch.running:
            self._requeue(self._next_to_retract())
        self._may_admit = True

    def backlog(self) -> Backlog:
        return self._batch.backlog()

    def prepare(self, *, is_awaited: bool) -> bool:
        """Retracts and admits. Returns whether the group can take part in the next step, or must await a result.

        If streams await that step, an admission that has much to evict is spread over several.
        """
        if not self._batch.can_decode():
            if self._batch.num_in_flight or self.has_pins:
                return False
            self._retract()
        if self._may_admit:
            self._admit(gradually=is_awaited)
        return True

    def schedule(self, scheduled: ScheduledBatch, crossing: list[int], size: StepSize) -> None:
        """Completes its part of the next step, which `Decoding.schedule` has begun."""
        self._batch.schedule(scheduled, crossing, size)

    def reserve_drafts(self, scheduled: ScheduledBatch, req_indices: np.ndarray, depth: int) -> bytes:
        return self._batch.reserve_drafts(scheduled, req_indices, depth)

    def absorb(self, scheduled: ScheduledBatch, result: StepResult, num_plain: int, others: list[int]) -> None:
        """Takes its result, and its part of what `Decoding.absorb` has returned."""
        batch = self._batch
        self.num_steps += 1
        self._num_prefilled += scheduled.num_tokens - scheduled.num_decode_tokens
        batch.num_generated += num_plain
        if outputs := batch.absorb(scheduled, result, others):
            self._outputs += outputs
            num_ended = sum(output.finish is not None for output in outputs)
            self._headroom_tokens = max(1.0, self._headroom_tokens * HEADROOM_DECAY**num_ended)
        if batch.release_retired() or scheduled.chunks or batch.awaited:
            self._may_admit = True

    def take_found(self, answer: Found) -> None:
        assert self.storage is not None
        self._may_admit |= self.storage.take(answer)

    def expire_lookups(self) -> None:
        assert self.storage is not None
        self._may_admit |= self.storage.expire()

    def take_changed_halves(self) -> list[RunningRequest]:
        changed, self._changed_halves = self._changed_halves, []
        return changed

    def lengths_of(self, running: RunningRequest) -> tuple[int, int]:
        """The planned one, and the confirmed one."""
        return self._batch.lengths_of(running)

    def pages_to_fill(self, running: RunningRequest, pool: Pool, start: int, stop: int) -> Pages:
        return self._kv_cache.pages_to_fill(running, pool, start, stop)

    def resume(self, running: RunningRequest, cached_tokens: int, prompt_logprobs: list[Logprobs]) -> None:
        """Lets a request run whose pages have all come."""
        running.request.awaits_pages, running.request.cached_tokens = False, cached_tokens
        if prompt_logprobs:
            running.request.add_prompt_logprobs(prompt_logprobs)
        self._batch.start_at(running, running.request.prompt_length - 1)

    def unpin(self, running: RunningRequest) -> None:
        running.num_pins -= 1
        self._may_admit |= self._batch.release_retired()

    def note_waiting(self) -> None:
        """A health check takes a wait for another server, which has its own timeout, for progress."""
        self.num_steps += not self._batch.num_in_flight

    def flush_cache(self) -> Iterator[None]:
        """The cache's memory is freed as the result is iterated."""
        if self._batch.draft_counts:
            self._batch.draft_counts.restart_average()
        if self.storage:
            self.storage.abandon_all()
            self._may_admit = True
        return self._kv_cache.flush()

    def state(self) -> dict[str, Any]:
        kv_cache = self._kv_cache
        started = [running.request for running in self._batch.running.values() if not running.request.ended]
        return {
            "pools": {"main": kv_cache.main.counts(), "window": kv_cache.window.counts()},
            "num_running_reqs": self._batch.num_running,
            "num_waiting_reqs": len(self._waiting),
            "num_waiting_tokens": sum(len(request.tokens) for request in self._waiting.values()),
            "num_unplanned_tokens": self.num_unplanned_tokens,
            "num_retracted_reqs": sum(request.num_retractions > 0 for request in self._waiting.values()),
            "num_retractions": self._num_retractions,
            "num_evicted_tokens": kv_cache.main.num_evicted * kv_cache.page_size,
            "num_tokens": {
                "prefill_compute": self._num_prefilled,
                "prefill_cache": self._num_hit,
                "decode": self.num_generated,
            },
            "routing_key_counts": {
                "running": _count_by_routing_key(started),
                "all": _count_by_routing_key([*started, *self._waiting.values()]),
            },
            "queue_times": self._queue_times.state(),
            "effective_max_running_requests_per_dp": self.max_num_reqs,
            "window_checkpoint_tokens": kv_cache.checkpoint_pages * kv_cache.page_size if kv_cache.shape.cached else 0,
            **({"host_pools": self.host_cache.state()} if self.host_cache else {}),
            **({"storage": self.storage.state()} if self.storage else {}),
            **(self._batch.draft_counts.state() if self._batch.draft_counts else {}),
        }

    def _limit_queue(self, newest: Request, limit: int) -> None:
        if len(self._waiting) > limit and newest.key in self._waiting:
            self._outputs.append(self._waiting.pop(newest.key).end(QUEUE_FULL))

    def _candidates(self) -> Iterable[Request]:
        return self._waiting.values()

    def _admit(self, *, gradually: bool = False) -> Blocked | None:
        """Admits in order. A request that does not fit blocks those behind it, so that it cannot starve.

        One whose next page a running request is about to cache is passed over, and takes the hit later. It keeps
        its place in the queue, but takes no `req_index`. So does one that waits for the store.
        """
        self._may_admit, self._num_held_back = False, 0
        batch, kv_cache = self._batch, self._kv_cache
        batch.awaited.clear()
        if not (self._waiting and batch.free_req_indices):
            return Blocked(next(iter(self._waiting.values()))) if self._waiting else None
        earlier, promised = list(batch.running.values()), 0  # pages that those admitted now may grow by
        # Counting the growth of the earlier ones is slow, and matters only when the pool is nearly full.
        most_growth = len(earlier) * pages_for(
            1 + int(self._headroom_tokens) + self._num_drafts, self._config.page_size
        )
        earlier_growth = cache(
            lambda: sum(self._growth(each.request, batch.num_known_tokens(each), len(each.pages)) for each in earlier)
        )
        caching = (running for running in batch.running.values() if running.num_cached < running.num_prefilled)
        coming = {running.request.page_hash(running.num_cached): running for running in caching}
        admitted: list[int] = []
        passed: tuple[Request, PrefixMatch] | None = None  # the last one, if it was passed over
        blocked = None
        for request in islice(self._candidates(), len(batch.free_req_indices) + MAX_PASSED_OVER):
            if len(batch.free_req_indices) <= self._num_held_back:
                blocked = Blocked(request)
                break
            if not kv_cache.has_window_room():  # until chunks give back what they have borrowed
                break
            match = passed[1] if passed and kv_cache.matches_alike(request, *passed) else kv_cache.match(request)
            next_page = request.page_hash(match.num_pages)
            if next_page in coming and kv_cache.can_hit_further(request, match):
                num_tokens = len(request.tokens) - match.num_pages * self._config.page_size
                batch.awaited.setdefault(coming[next_page], []).append(num_tokens)
                passed = request, match
                continue
            if self.storage and self.storage.holds_back(request, match):
                self._num_held_back += 1
                passed = request, match
                continue
            num_pages = pages_for(len(request.tokens), self._config.page_size)
            promised += self._growth(request, len(request.tokens), num_pages)
            spare = kv_cache.main.available - (num_pages - match.num_in_use + promised)
            if spare < most_growth and spare < earlier_growth():
                blocked = Blocked(request, earlier_growth() - spare)
                break
            hashes = request.hashes.up_to(match.num_pages)
            if gradually and not kv_cache.main.make_room_gradually(num_pages, hashes, match.num_pages):
                self._may_admit = True
                break
            if not request.num_retractions:
                request.queue_seconds = time.monotonic() - request.arrived
                self._queue_times.add(request.queue_seconds)
            coming[next_page], passed = batch.admit(request, match), None
            if request.sends_pages or request.awaits_pages:
                self._changed_halves.append(coming[next_page])
            self._num_hit += match.num_pages * self._config.page_size
            admitted.append(request.key)
        for key in admitted:
            del self._waiting[key]
        return blocked

    def _growth(self, request: Request, num_tokens: int, num_pages: int) -> int:
        """The further pages to leave room for. The last token of a request is never run, so it takes no slot."""
        if request.ended:
            return 0
        length = min(request.max_length - 1, num_tokens + int(self._headroom_tokens))
        length = min(length + self._num_drafts, self._max_request_tokens)
        return max(0, pages_for(length, self._config.page_size) - num_pages)

    def _next_to_retract(self) -> RunningRequest:
        """The youngest."""
        return next(reversed(self._batch.running.values()))

    def _requeue(self, running: RunningRequest) -> None:
        self._batch.retire(running)
        self._batch.release_retired()
        running.request.num_retractions += 1
        if running.request.sends_pages or running.request.awaits_pages:
            running.request.awaits_pages = False
            self._changed_halves.append(running)
        self._num_retractions += 1
        self._waiting = {running.request.key: running.request, **self._waiting}

    def _retract(self) -> None:
        """Puts requests back in the queue until the others can decode. No step may be in flight."""
        while not self._batch.can_decode():
            self._requeue(self._next_to_retract())
        doubled = max(HEADROOM_AFTER_RETRACTION, 2 * self._headroom_tokens)
        self._headroom_tokens = min(doubled, self._max_request_tokens)
        self._may_admit = True
