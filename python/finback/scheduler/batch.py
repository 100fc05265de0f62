"""The running requests of one attention group: plans their steps and absorbs the results."""

import numpy as np

from finback.config import Config
from finback.config.window import pages_for
from finback.messages.plans import SegmentKind, StepResult
from finback.messages.requests import Finish, Image, Logprobs, Output, Ready
from finback.scheduler.decoding import Decoding
from finback.scheduler.draft_counts import DraftCounts
from finback.scheduler.kv_cache import KVCacheManager, PrefixMatch, RunningRequest
from finback.scheduler.request import FAILED_SAMPLES, Request
from finback.scheduler.scheduled_batch import ScheduledBatch
from finback.scheduler.step_budget import Backlog, StepSize
from finback.scheduler.tower import TowerQueue


class RunningBatch:
    """The group's `rows` of its replica's `Decoding` go by `req_index`. That does the work of most decode tokens."""

    def __init__(
        self, config: Config, kv_cache: KVCacheManager, limits: Ready, decoding: Decoding, rows: slice
    ) -> None:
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
        self._plain = decoding.plain
        self._first_row = rows.start
        self._lengths = decoding.lengths.part(rows)
        self.draft_counts = config.speculation and DraftCounts(config.speculation.num_drafts)
        self._tower = TowerQueue(config.vision) if config.vision else None
        self._pages_per_step = pages_for(config.verify_width, config.page_size)  # the most that a decoding request adds

    @property
    def num_running(self) -> int:
        return len(self.running) - len(self._ending)

    @property
    def num_unplanned_tokens(self) -> int:
        return sum(
            len(running.request.tokens) - self._lengths.planned.item(running.req_index) for running in self.prefilling
        )

    def num_known_tokens(self, running: RunningRequest) -> int:
        return len(running.request.tokens) + self._plain.num_held.item(self._first_row + running.req_index)

    def backlog(self) -> Backlog:
        num_tokens = num_tail_tokens = furthest = 0
        for running in self.prefilling:
            if not self._kv_cache.is_loading(running):
                position, known = self._lengths.planned.item(running.req_index), len(running.request.tokens)
                num_tokens += known - position
                num_tail_tokens += known - max(position, running.request.floor)
                furthest = max(furthest, position)
        tower_work = sum(map(self._tower.work_left, self._due_images())) if self._tower else 0.0
        return Backlog(num_tokens, num_tail_tokens, furthest, tower_work)

    def admit(self, request: Request, match: PrefixMatch) -> RunningRequest:
        running = self._kv_cache.admit(request, self.free_req_indices.pop(), match)
        if request.cached_tokens is None:
            request.cached_tokens = running.hit
        self.running[running.req_index] = running
        if not request.awaits_pages:
            self.prefilling.append(running)
        index = running.req_index
        self._plain.add(self._first_row + index, request)
        self._lengths.planned[index] = self._lengths.confirmed[index] = running.start
        return running

    def start_at(self, running: RunningRequest, position: int) -> None:
        """For a request whose pages another server has filled below `position`."""
        running.start = running.hit = position
        self._lengths.planned[running.req_index] = self._lengths.confirmed[running.req_index] = position
        self.prefilling.append(running)

    def lengths_of(self, running: RunningRequest) -> tuple[int, int]:
        return self._lengths.planned.item(running.req_index), self._lengths.confirmed.item(running.req_index)

    def retire(self, running: RunningRequest, *, has_failed: bool = False) -> None:
        """Plans no more steps for a request. `release_retired` frees it once those in flight are back.

        Those are not cached, and neither is a step that has failed, or what a run has past the request's end.
        """
        request, confirmed = running.request, self._lengths.confirmed.item(running.req_index)
        self._lengths.decode_until[running.req_index] = 0
        self._plain.remove(self._first_row + running.req_index, request)
        if not has_failed:
            self._kv_cache.confirm(running, min(confirmed, max(len(request.tokens) - 1, request.prompt_length)))
        if running in self.prefilling:
            self.prefilling.remove(running)
        self._ending.append(running)

    def release_retired(self) -> bool:
        """Returns whether anything was freed."""
        if not self._ending:
            return False
        done = [
            running
            for running in self._ending
            if self._lengths.planned[running.req_index] == self._lengths.confirmed[running.req_index]
            and not running.num_pins
        ]
        for running in done:
            self._kv_cache.release(running)
            self._ending.remove(running)
            self.free_req_indices.append(self.running.pop(running.req_index).req_index)
        return bool(done)

    def can_decode(self) -> bool:
        """Whether the main pool has the pages that the next step's decoding requests need."""
        if self._kv_cache.main.available >= len(self.running) * self._pages_per_step:
            return True
        (req_indices,) = self._lengths.is_decoding(self._config, self._limit).nonzero()
        lengths = np.minimum(self._lengths.planned[req_indices] + self._config.verify_width, self._limit)
        crossing = lengths > self._lengths.covered[req_indices]
        wanted = zip(req_indices[crossing].tolist(), lengths[crossing].tolist(), strict=True)
        missing = (
            pages_for(length, self._config.page_size) - len(self.running[req_index].pages)
            for req_index, length in wanted
        )
        return sum(max(0, count) for count in missing) <= self._kv_cache.main.available

    def schedule(self, scheduled: ScheduledBatch, crossing: list[int], size: StepSize) -> None:
        """Completes a batch of decode segments, of which `crossing` need pages. `can_decode` must have held."""
        for req_index in crossing:
            self._extend(scheduled, self.running[req_index], self._lengths.planned.item(req_index))
        if self.prefilling and size.num_tokens:
            if self._tower and size.tower_work is not None:
                self._tower.schedule_ahead(scheduled, self._due_images(), size.tower_work)
            self._add_chunks(scheduled, max(1, size.num_tokens - scheduled.num_tokens), size.tower_work is not None)
            if self._tower:
                self._tower.note_chunks(scheduled)
        if scheduled.req_indices:
            self._num_steps += 1
            self.num_in_flight += 1

    def reserve_drafts(self, scheduled: ScheduledBatch, req_indices: np.ndarray, depth: int) -> bytes:
        """Takes pages for a draft at the step's end. Returns how many positions from each request's end have them.

        Where the pool has none to spare, the drafts are only worse.
        """
        planned = self._lengths.planned[req_indices]
        wanted = np.minimum(planned + depth + 1, self._limit)
        for index in (wanted > self._lengths.covered[req_indices]).nonzero()[0].tolist():
            if self._kv_cache.main.available >= self._pages_per_step:
                self._extend(scheduled, self.running[req_indices.item(index)], wanted.item(index))
        return (np.minimum(wanted, self._lengths.covered[req_indices]) - planned).astype(np.int32).tobytes()

    def absorb(self, scheduled: ScheduledBatch, result: StepResult, others: list[int]) -> list[Output]:
        """Takes what `Decoding.absorb` has left of the result of the oldest step in flight."""
        self.num_in_flight -= 1
        if self.draft_counts and result.runs:
            req_indices = np.frombuffer(scheduled.req_indices, np.int32, scheduled.num_decodes)
            self.draft_counts.observe(result.runs, scheduled.draft_depth, self._lengths.decode_until[req_indices] > 0)
        outputs = self._absorb_decodes(scheduled, result, others) if others else []
        return outputs + self._absorb_chunks(scheduled, result) if scheduled.chunks else outputs

    def _absorb_decodes(self, scheduled: ScheduledBatch, result: StepResult, segments: list[int]) -> list[Output]:
        outputs, req_indices = [], memoryview(scheduled.req_indices).cast("i")
        for segment in segments:
            running = self.running[req_indices[segment]]
            if (runs := result.runs) is None:
                outputs += self._emit_sampled(running, result, segment)
                continue
            token_ids = np.frombuffer(runs.token_ids, np.int32).reshape(scheduled.num_decodes, -1)
            run = token_ids[segment, : memoryview(runs.num_accepted).cast("i")[segment] + 1].tolist()
            outputs += self._emit(running, run, runs.output_logprobs.get(segment), verified=True)
        return outputs

    def _absorb_chunks(self, scheduled: ScheduledBatch, result: StepResult) -> list[Output]:
        for asked, entries in zip(scheduled.prompt_logprobs, result.prompt_logprobs, strict=True):
            request = scheduled.chunks[asked.segment - scheduled.num_decodes].running.request
            if not request.ended:
                request.add_prompt_logprobs(entries)
        outputs = []
        for segment, (running, num_tokens, kind) in enumerate(scheduled.chunks, scheduled.num_decodes):
            self._lengths.confirmed[running.req_index] += num_tokens
            if kind is SegmentKind.LAST_CHUNK:
                outputs += self._emit_sampled(running, result, segment)
            else:
                outputs += self._emit(running, [], None, verified=False)
            if not running.request.ended:
                self._confirm(running)
        return outputs

    def _extend(self, scheduled: ScheduledBatch, running: RunningRequest, length: int) -> None:
        """Gives a decoding request pages up to this length."""
        req_index = running.req_index
        covered = self._kv_cache.turn_page(running, self._lengths.confirmed.item(req_index), length, scheduled)
        if not covered:
            self._confirm(running)  # which frees a window page for the new one
            covered = self._kv_cache.extend(running, length, length, scheduled)
        elif self._plain.is_full(self._first_row + req_index):
            self._plain.hand_over(self._first_row + req_index, running.request)
        self._lengths.covered[req_index] = covered

    def _confirm(self, running: RunningRequest) -> None:
        self._plain.hand_over(self._first_row + running.req_index, running.request)
        self._kv_cache.confirm(running, self._lengths.confirmed.item(running.req_index))

    def _emit_sampled(self, running: RunningRequest, result: StepResult, segment: int) -> list[Output]:
        token_id, entry = memoryview(result.token_ids).cast("i")[segment], result.output_logprobs.get(segment)
        return self._emit(running, [token_id], None if entry is None else [entry], verified=False)

    def _emit(
        self, running: RunningRequest, token_ids: list[int], entries: list[Logprobs] | None, *, verified: bool
    ) -> list[Output]:
        request = running.request
        if request.ended:
            return []
        self._plain.hand_over(self._first_row + running.req_index, request)
        if token_ids:
            output = request.emit(token_ids, entries, verified=verified)
        elif self._lengths.confirmed[running.req_index] >= request.max_length and not request.sends_pages:
            output = request.end(Finish("length"))
        else:
            return []
        self.num_generated += len(output.token_ids)
        if output.finish:
            self.retire(running, has_failed=output.finish in FAILED_SAMPLES.values())
        return [output]

    def _due_images(self) -> list[Image]:
        assert self._tower is not None
        planned = self._lengths.planned
        upcoming = (
            image
            for running in self.prefilling
            for image in running.request.images
            if image.stop > planned.item(running.req_index)
        )
        return list(self._tower.due(upcoming))

    def _add_chunks(self, scheduled: ScheduledBatch, budget: int, awaits_tower: bool) -> None:
        """Half of the budget is the oldest prefill's, so that it ends; the rest goes to the shortest or most urgent."""
        ready = [running for running in self.prefilling if not self._kv_cache.is_loading(running)]
        if not ready:
            return
        remaining = {
            running: len(running.request.tokens) - self._lengths.planned.item(running.req_index) for running in ready
        }
        oldest = ready[0]
        reserved = min(remaining[oldest], (budget + self._num_steps % 2) // 2)
        budget -= reserved
        order = sorted(remaining, key=lambda running: min([remaining[running], *self.awaited.get(running, ())]))
        if self._config.enable_priority_scheduling:
            order.sort(key=lambda running: running.request.rank)
        for running in order:
            if running is oldest:
                budget += reserved
            count, start = min(budget, remaining[running]), self._lengths.planned.item(running.req_index)
            if self._tower and awaits_tower:
                count = self._tower.reach(running.request.images, start, start + count) - start
            if count:
                budget -= self._add_chunk(scheduled, running, count)

    def _add_chunk(self, scheduled: ScheduledBatch, running: RunningRequest, count: int) -> int:
        """Returns how many of `count` tokens the window pool had room for."""
        request, start = running.request, int(self._lengths.planned[running.req_index])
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
        covered = self._kv_cache.extend(running, stop, decoded if samples else stop, scheduled)
        self._lengths.covered[running.req_index] = covered
        scheduled.add_chunk(running, start, stop, SegmentKind.LAST_CHUNK if samples else SegmentKind.CHUNK)
        self._lengths.planned[running.req_index] = stop
        if stop == known:
            self.prefilling.remove(running)
            self._lengths.decode_until[running.req_index] = request.max_length - 1
        return stop - start
