"""The running requests of one attention group: plans their steps and absorbs the results."""

import numpy as np

from finback.config import Config
from finback.config.window import pages_for
from finback.messages.plans import SegmentKind, StepResult, VerifyResult
from finback.messages.requests import Decoded, Finish, Logprobs, Output, Ready
from finback.scheduler.draft_counts import DraftCounts
from finback.scheduler.draft_policy import DraftChoice
from finback.scheduler.kv_cache import KVCacheManager, PrefixMatch, RunningRequest
from finback.scheduler.plain import PlainTokens
from finback.scheduler.request import FAILED_SAMPLES, Request
from finback.scheduler.scheduled_batch import ScheduledBatch
from finback.scheduler.step_budget import Backlog

NEVER = np.iinfo(np.int64).max


class RunningBatch:
    """Lengths are arrays by `req_index`, so a decode step visits in Python only the requests that cross a page."""

    def __init__(self, config: Config, kv_cache: KVCacheManager, limits: Ready) -> None:
        max_num_reqs, self._limit = limits.max_running_requests, limits.max_request_tokens
        self._config = config
        self._kv_cache = kv_cache
        self.running: dict[int, RunningRequest] = {}  # by `req_index`, in order of admission
        self.prefilling: list[RunningRequest] = []  # those with known tokens still to plan, in the same order
        # The uncached lengths of those that wait for a running request's next page. It is as urgent as the shortest.
        self.awaited: dict[RunningRequest, list[int]] = {}
        self.num_in_flight = 0
        self.num_generated = 0
        self.free_req_indices = list(range(max_num_reqs, 0, -1))
        self._ending: list[RunningRequest] = []  # ended, and waiting for their steps in flight
        self._num_steps = 0
        self._plain = PlainTokens(max_num_reqs)
        self.draft_counts = config.speculation and DraftCounts(config.speculation.num_drafts)
        self._pages_per_step = pages_for(config.verify_width, config.page_size)  # the most that a decoding request adds

        self._planned = np.zeros(max_num_reqs + 1, np.int64)  # the length once the steps in flight have run
        self._drafted = np.zeros_like(self._planned)  # how much of that is drafts, which may be rejected
        self._confirmed = np.zeros_like(self._planned)
        self._decode_until = np.zeros_like(self._planned)  # 0 unless the request is decoding
        self._covered = np.zeros_like(self._planned)  # `KVCacheManager.covered`
        self._due = np.full_like(self._planned, NEVER)  # the length at which `KVCacheManager.confirm` next has work

    @property
    def num_running(self) -> int:
        return len(self.running) - len(self._ending)

    @property
    def num_decoding(self) -> int:
        """The requests that the next step will decode."""
        return int(np.count_nonzero(self._planned - self._drafted < self._decode_until))

    @property
    def num_unplanned_tokens(self) -> int:
        return sum(len(running.request.tokens) - self._planned.item(running.req_index) for running in self.prefilling)

    def backlog(self) -> Backlog:
        num_tokens = num_tail_tokens = furthest = 0
        for running in self.prefilling:
            if not self._kv_cache.is_loading(running):
                position, known = self._planned.item(running.req_index), len(running.request.tokens)
                num_tokens += known - position
                num_tail_tokens += known - max(position, running.request.floor)
                furthest = max(furthest, position)
        return Backlog(num_tokens, num_tail_tokens, furthest)

    def admit(self, request: Request, match: PrefixMatch) -> RunningRequest:
        running = self._kv_cache.admit(request, self.free_req_indices.pop(), match)
        if request.cached_tokens is None:
            request.cached_tokens = running.hit
        self.running[running.req_index] = running
        self.prefilling.append(running)
        index = running.req_index
        self._plain.add(index, request)
        self._planned[index] = self._confirmed[index] = self._due[index] = running.start
        return running

    def retire(self, running: RunningRequest) -> None:
        """Plans no more steps for a request. `release_retired` frees it once those in flight are back."""
        self._decode_until[running.req_index] = 0
        self._plain.remove(running.req_index, running.request)
        if running in self.prefilling:
            self.prefilling.remove(running)
        self._ending.append(running)

    def release_retired(self) -> bool:
        """Returns whether anything was freed."""
        done = [
            running
            for running in self._ending
            if self._planned[running.req_index] == self._confirmed[running.req_index]
        ]
        for running in done:
            self._kv_cache.release(running)
            self._stop_caching(running)
            self._ending.remove(running)
            self.free_req_indices.append(self.running.pop(running.req_index).req_index)
        return bool(done)

    def can_decode(self) -> bool:
        """Whether the main pool has the pages that the next step's decoding requests need."""
        if self._kv_cache.main.available >= len(self.running) * self._pages_per_step:
            return True
        req_indices, lengths = self._next_decode(self._config.verify_width - 1)
        crossing = lengths > self._covered[req_indices]
        wanted = zip(req_indices[crossing].tolist(), lengths[crossing].tolist(), strict=True)
        missing = (
            pages_for(length, self._config.page_size) - len(self.running[req_index].pages)
            for req_index, length in wanted
        )
        return sum(max(0, count) for count in missing) <= self._kv_cache.main.available

    def schedule(self, drafting: DraftChoice, step_tokens: int) -> ScheduledBatch | None:
        """Schedules the next step, if there is anything to run. `can_decode` must hold."""
        req_indices, lengths = self._next_decode(drafting.depth)
        scheduled = ScheduledBatch(self._config, req_indices, lengths.item(lengths.argmax()) if len(req_indices) else 0)
        if drafting.depth:
            caps = lengths - self._planned[req_indices]
            self._drafted[req_indices] += caps - 1
            scheduled.add_drafts(drafting.depth, caps, max(len(caps), min(int(caps.sum()), drafting.max_tokens)))
        self._planned[req_indices] = lengths
        for req_index in req_indices[lengths > self._covered[req_indices]].tolist():
            length = self._planned.item(req_index)
            self._extend(scheduled, self.running[req_index], length, length)
        if self.prefilling:
            self._add_chunks(scheduled, max(1, step_tokens - scheduled.num_tokens))
        if not scheduled.req_indices:
            return None
        self._num_steps += 1
        self.num_in_flight += 1
        return scheduled

    def absorb(self, scheduled: ScheduledBatch, result: StepResult) -> list[Output | Decoded]:
        """Takes the result of the oldest step in flight."""
        self.num_in_flight -= 1
        req_indices = np.frombuffer(scheduled.req_indices, np.int32).astype(np.intp)
        counts = np.frombuffer(scheduled.counts, np.int32)
        lengths = self._confirmed[req_indices] + counts
        self._confirmed[req_indices] = lengths
        for asked, entries in zip(scheduled.prompt_logprobs, result.prompt_logprobs, strict=True):
            request = self.running[scheduled.req_indices[asked.segment]].request
            if not request.ended:
                request.add_prompt_logprobs(entries)

        token_ids, count = memoryview(result.token_ids).cast("i").tolist(), scheduled.num_decodes
        others: list[int]
        if result.runs:
            assert self.draft_counts
            self.draft_counts.observe(result.runs, scheduled.draft_depth, self._decode_until[req_indices[:count]] > 0)
            outputs, others = self._absorb_runs(req_indices[:count], counts[:count], result.runs), []
        else:
            decoded, others = self._plain.take(req_indices[:count], lengths[:count], token_ids[:count])
            outputs = self._count(decoded)
        for segment in (*others, *range(count, len(req_indices))):
            running, entry = self.running[scheduled.req_indices[segment]], result.output_logprobs.get(segment)
            sampled = [] if scheduled.kinds[segment] == SegmentKind.CHUNK else [token_ids[segment]]
            outputs += self._emit(running, sampled, None if entry is None else [entry], verified=False)
        for req_index in (self._confirmed >= self._due).nonzero()[0].tolist():
            self._due[req_index] = self._kv_cache.confirm(self.running[req_index], self._confirmed.item(req_index))
        return outputs

    def _next_decode(self, depth: int) -> tuple[np.ndarray, np.ndarray]:
        """The next step's decoding requests, and their lengths after it if every draft is accepted."""
        if not self._config.speculation:
            req_indices = (self._planned < self._decode_until).nonzero()[0]
            return req_indices, self._planned[req_indices] + 1
        # Drafts stop at the context limit but not at a request's own, or what is accepted would depend on timing.
        req_indices = ((self._planned - self._drafted < self._decode_until) & (self._planned < self._limit)).nonzero()[
            0
        ]
        return req_indices, np.minimum(self._planned[req_indices] + (depth + 1), self._limit)

    def _absorb_runs(self, req_indices: np.ndarray, caps: np.ndarray, runs: VerifyResult) -> list[Output | Decoded]:
        """Takes back the drafts that were not accepted, and emits the runs."""
        run_lengths = np.frombuffer(runs.num_accepted, np.int32) + 1
        self._planned[req_indices] -= caps - run_lengths
        self._confirmed[req_indices] -= caps - run_lengths
        self._drafted[req_indices] -= caps - 1
        token_ids = np.frombuffer(runs.token_ids, np.int32).reshape(len(req_indices), -1)
        decoded, others = self._plain.take_runs(req_indices, self._confirmed[req_indices], token_ids, run_lengths)
        outputs = self._count(decoded)
        for segment in others:
            run = token_ids[segment, : run_lengths[segment]].tolist()
            outputs += self._emit(
                self.running[req_indices.item(segment)], run, runs.output_logprobs.get(segment), verified=True
            )
        return outputs

    def _count(self, decoded: Decoded) -> list[Output | Decoded]:
        self.num_generated += len(decoded.token_ids)
        return [decoded] if decoded.keys else []

    def _stop_caching(self, running: RunningRequest) -> None:
        """Keeps whatever the request computes from now on out of the cache."""
        self._due[running.req_index] = NEVER

    def _emit(
        self, running: RunningRequest, token_ids: list[int], entries: list[Logprobs] | None, *, verified: bool
    ) -> list[Output]:
        request = running.request
        if request.ended:
            self._stop_caching(running)
            return []
        if token_ids:
            output = request.emit(token_ids, entries, verified=verified)
        elif self._confirmed[running.req_index] >= request.max_length:
            output = request.end(Finish("length"))
        else:
            return []
        self.num_generated += len(output.token_ids)
        if output.finish:
            self.retire(running)
        if output.finish in FAILED_SAMPLES.values():
            self._stop_caching(running)
        elif len(output.token_ids) < len(token_ids):  # the device went on past the request's end
            self._kv_cache.confirm(running, len(request.tokens) - 1)
            self._stop_caching(running)
        return [output]

    def _add_chunks(self, scheduled: ScheduledBatch, budget: int) -> None:
        """Half of the budget is the oldest prefill's, so that it ends; the rest goes to the shortest first."""
        ready = [running for running in self.prefilling if not self._kv_cache.is_loading(running)]
        if not ready:
            return
        remaining = {running: len(running.request.tokens) - self._planned.item(running.req_index) for running in ready}
        oldest = ready[0]
        reserved = min(remaining[oldest], (budget + self._num_steps % 2) // 2)
        budget -= reserved
        for running in sorted(remaining, key=lambda running: min([remaining[running], *self.awaited.get(running, ())])):
            if running is oldest:
                budget += reserved
            if budget:
                budget -= self._add_chunk(scheduled, running, min(budget, remaining[running]))

    def _add_chunk(self, scheduled: ScheduledBatch, running: RunningRequest, count: int) -> int:
        """Returns how many of `count` tokens the window pool had room for."""
        request, start = running.request, int(self._planned[running.req_index])
        known = len(request.tokens)
        # The first decode step is planned before the last chunk gives back its window pages, so it needs room too.
        decoded = min(known + self._config.verify_width, self._limit)
        room = self._kv_cache.reachable(running, decoded)
        stop = min(start + count, known if room == decoded else min(room, known - 1))
        if stop <= start:
            return 0
        if start == running.start:
            scheduled.add_admit(running)
        samples = stop == known < request.max_length
        self._extend(scheduled, running, stop, decoded if samples else stop)
        scheduled.add_chunk(running, start, stop, SegmentKind.LAST_CHUNK if samples else SegmentKind.CHUNK)
        self._planned[running.req_index] = stop
        if stop == known:
            self.prefilling.remove(running)
            self._decode_until[running.req_index] = request.max_length - 1
        return stop - start

    def _extend(self, scheduled: ScheduledBatch, running: RunningRequest, length: int, window_length: int) -> None:
        first, first_window = len(running.pages), running.window_stop
        self._kv_cache.extend(running, length, window_length)
        scheduled.add_pages(running, first, first_window)
        self._covered[running.req_index] = self._kv_cache.covered(running)
