"""The running requests of one attention group: plans their steps and absorbs the results."""

import numpy as np

from finback.config import Config
from finback.config.window import pages_for
from finback.messages.plans import Kind, Runs, StepResult
from finback.messages.requests import Decoded, Finish, Output, Ready, Score
from finback.scheduler.kv_cache import KVCacheManager, PrefixMatch, RunningRequest
from finback.scheduler.outline import Outline
from finback.scheduler.plain import PlainTokens
from finback.scheduler.request import FAILED_DRAWS, Request
from finback.scheduler.verifier import Verifier

NEVER = np.iinfo(np.int64).max


class Batch:
    """Lengths are arrays by row, so that a decode step visits in Python only the rows that cross a page."""

    def __init__(self, config: Config, kv_cache: KVCacheManager, limits: Ready) -> None:
        num_rows, self._limit = limits.max_running_requests, limits.max_request_tokens
        self._config = config
        self._kv_cache = kv_cache
        self.running: dict[int, RunningRequest] = {}  # by row, in order of admission
        self.prefilling: list[RunningRequest] = []  # those with known tokens still to plan, in the same order
        # The uncached lengths of those that wait for a running request's next page. It is as urgent as the shortest.
        self.awaited: dict[RunningRequest, list[int]] = {}
        self.num_in_flight = 0
        self.num_generated = 0
        self.free_rows = list(range(num_rows, 0, -1))
        self._ending: list[RunningRequest] = []  # ended, and waiting for their steps in flight
        self._num_steps = 0
        self._plain = PlainTokens(num_rows)
        self.verifier = config.speculation and Verifier(config.speculation)
        self._pages_per_step = pages_for(config.verify_width, config.page_size)  # the most that a decoding row adds

        self._planned = np.zeros(num_rows + 1, np.int64)  # the length once the steps in flight have run
        self._drafted = np.zeros_like(self._planned)  # how much of that is drafts, which may be rejected
        self._confirmed = np.zeros_like(self._planned)
        self._decode_until = np.zeros_like(self._planned)  # 0 unless the row is decoding
        self._covered = np.zeros_like(self._planned)  # `KVCacheManager.covered`
        self._due = np.full_like(self._planned, NEVER)  # the length at which `KVCacheManager.confirm` next has work

    @property
    def num_running(self) -> int:
        return len(self.running) - len(self._ending)

    @property
    def num_unplanned_tokens(self) -> int:
        return sum(len(running.request.tokens) - self._planned.item(running.row) for running in self.prefilling)

    def admit(self, request: Request, match: PrefixMatch) -> RunningRequest:
        running = self._kv_cache.admit(request, self.free_rows.pop(), match)
        if request.cached_tokens is None:
            request.cached_tokens = running.hit
        self.running[running.row] = running
        self.prefilling.append(running)
        self._plain.add(running.row, request)
        self._planned[running.row] = self._confirmed[running.row] = self._due[running.row] = running.start
        return running

    def retire(self, running: RunningRequest) -> None:
        """Plans no more steps for a request. `release_retired` frees it once those in flight are back."""
        self._decode_until[running.row] = 0
        self._plain.remove(running.row, running.request)
        if running in self.prefilling:
            self.prefilling.remove(running)
        self._ending.append(running)

    def release_retired(self) -> bool:
        """Returns whether anything was freed."""
        done = [running for running in self._ending if self._planned[running.row] == self._confirmed[running.row]]
        for running in done:
            self._kv_cache.release(running)
            self._stop_caching(running)
            self._ending.remove(running)
            self.free_rows.append(self.running.pop(running.row).row)
        if self.verifier and not self.running:
            self.verifier.forget_confidences()
        return bool(done)

    def can_decode(self) -> bool:
        """Whether the main pool has the pages that the next step's decode rows need."""
        if self._kv_cache.main.available >= len(self.running) * self._pages_per_step:
            return True
        rows, lengths = self._next_decode()
        crossing = lengths > self._covered[rows]
        wanted = zip(rows[crossing].tolist(), lengths[crossing].tolist(), strict=True)
        missing = (pages_for(length, self._config.page_size) - len(self.running[row].pages) for row, length in wanted)
        return sum(max(0, count) for count in missing) <= self._kv_cache.main.available

    def outline(self) -> Outline | None:
        """Outlines the next step, if there is anything to run. `can_decode` must hold."""
        rows, lengths = self._next_decode()
        outline = Outline(self._config, rows, lengths.item(lengths.argmax()) if len(rows) else 0)
        if self.verifier:
            caps = lengths - self._planned[rows]
            self._drafted[rows] += caps - 1
            outline.add_drafts(caps, self.verifier.num_to_run(len(rows), int(caps.sum())))
        self._planned[rows] = lengths
        for row in rows[lengths > self._covered[rows]].tolist():
            length = self._planned.item(row)
            self._extend(outline, self.running[row], length, length)
        if self.prefilling:
            self._add_chunks(outline, max(1, self._config.chunked_prefill_size - outline.num_tokens))
        if not outline.rows:
            return None
        self._num_steps += 1
        self.num_in_flight += 1
        return outline

    def absorb(self, outline: Outline, result: StepResult) -> list[Output | Decoded]:
        """Takes the result of the oldest step in flight."""
        self.num_in_flight -= 1
        rows = np.frombuffer(outline.rows, np.int32).astype(np.intp)
        counts = np.frombuffer(outline.counts, np.int32)
        lengths = self._confirmed[rows] + counts
        self._confirmed[rows] = lengths
        for asked, scores in zip(outline.prompt_scores, result.prompt_scores, strict=True):
            request = self.running[outline.rows[asked.segment]].request
            if not request.ended:
                request.add_prompt_scores(scores)

        token_ids, count = memoryview(result.token_ids).cast("i").tolist(), outline.num_decodes
        others: list[int]
        if result.runs:
            outputs, others = self._absorb_runs(rows[:count], counts[:count], result.runs), []
        else:
            decoded, others = self._plain.take(rows[:count], lengths[:count], token_ids[:count])
            outputs = self._count(decoded)
        for segment in (*others, *range(count, len(rows))):
            running, score = self.running[outline.rows[segment]], result.scores.get(segment)
            sampled = [] if outline.kinds[segment] == Kind.CHUNK else [token_ids[segment]]
            outputs += self._emit(running, sampled, None if score is None else [score], verified=False)
        for row in (self._confirmed >= self._due).nonzero()[0].tolist():
            self._due[row] = self._kv_cache.confirm(self.running[row], self._confirmed.item(row))
        return outputs

    def _next_decode(self) -> tuple[np.ndarray, np.ndarray]:
        """The next step's decoding rows, and their lengths after it if every draft is accepted."""
        if not self.verifier:
            rows = (self._planned < self._decode_until).nonzero()[0]
            return rows, self._planned[rows] + 1
        # Drafts stop at the context limit but not at a request's own, or what is accepted would depend on timing.
        rows = ((self._planned - self._drafted < self._decode_until) & (self._planned < self._limit)).nonzero()[0]
        return rows, np.minimum(self._planned[rows] + self._config.verify_width, self._limit)

    def _absorb_runs(self, rows: np.ndarray, caps: np.ndarray, runs: Runs) -> list[Output | Decoded]:
        """Takes back the drafts that were not accepted, and emits the runs."""
        assert self.verifier
        self.verifier.observe(runs, self._decode_until[rows] > 0)
        run_lengths = np.frombuffer(runs.num_accepted, np.int32) + 1
        self._planned[rows] -= caps - run_lengths
        self._confirmed[rows] -= caps - run_lengths
        self._drafted[rows] -= caps - 1
        token_ids = np.frombuffer(runs.token_ids, np.int32).reshape(len(rows), -1)
        decoded, others = self._plain.take_runs(rows, self._confirmed[rows], token_ids, run_lengths)
        outputs = self._count(decoded)
        for segment in others:
            run = token_ids[segment, : run_lengths[segment]].tolist()
            outputs += self._emit(self.running[rows.item(segment)], run, runs.scores.get(segment), verified=True)
        return outputs

    def _count(self, decoded: Decoded) -> list[Output | Decoded]:
        self.num_generated += len(decoded.token_ids)
        return [decoded] if decoded.keys else []

    def _stop_caching(self, running: RunningRequest) -> None:
        """Keeps whatever the request computes from now on out of the cache."""
        self._due[running.row] = NEVER

    def _emit(
        self, running: RunningRequest, token_ids: list[int], scores: list[Score] | None, *, verified: bool
    ) -> list[Output]:
        request = running.request
        if request.ended:
            self._stop_caching(running)
            return []
        if token_ids:
            output = request.emit(token_ids, scores, verified=verified)
        elif self._confirmed[running.row] >= request.max_length:
            output = request.end(Finish("length"))
        else:
            return []
        self.num_generated += len(output.token_ids)
        if output.finish:
            self.retire(running)
        if output.finish in FAILED_DRAWS.values():
            self._stop_caching(running)
        elif len(output.token_ids) < len(token_ids):  # the device went on past the request's end
            self._kv_cache.confirm(running, len(request.tokens) - 1)
            self._stop_caching(running)
        return [output]

    def _add_chunks(self, outline: Outline, budget: int) -> None:
        """Half of the budget is the oldest prefill's, so that it ends; the rest goes to the shortest first."""
        ready = [running for running in self.prefilling if not self._kv_cache.is_loading(running)]
        if not ready:
            return
        remaining = {running: len(running.request.tokens) - self._planned.item(running.row) for running in ready}
        oldest = ready[0]
        reserved = min(remaining[oldest], (budget + self._num_steps % 2) // 2)
        budget -= reserved
        for running in sorted(remaining, key=lambda running: min([remaining[running], *self.awaited.get(running, ())])):
            if running is oldest:
                budget += reserved
            if budget:
                budget -= self._add_chunk(outline, running, min(budget, remaining[running]))

    def _add_chunk(self, outline: Outline, running: RunningRequest, count: int) -> int:
        """Returns how many of `count` tokens the window pool had room for."""
        request, start = running.request, int(self._planned[running.row])
        known = len(request.tokens)
        # The first decode step is planned before the last chunk gives back its window pages, so it needs room too.
        decoded = min(known + self._config.verify_width, self._limit)
        room = self._kv_cache.reachable(running, decoded)
        stop = min(start + count, known if room == decoded else min(room, known - 1))
        if stop <= start:
            return 0
        if start == running.start:
            outline.add_admit(running)
            outline.add_pages(running, 0, 0)
        samples = stop == known < request.max_length
        self._extend(outline, running, stop, decoded if samples else stop)
        outline.add_chunk(running, start, stop, Kind.LAST_CHUNK if samples else Kind.CHUNK)
        self._planned[running.row] = stop
        if stop == known:
            self.prefilling.remove(running)
            self._decode_until[running.row] = request.max_length - 1
        return stop - start

    def _extend(self, outline: Outline, running: RunningRequest, length: int, window_length: int) -> None:
        first, first_window = len(running.pages), running.window_stop
        self._kv_cache.extend(running, length, window_length)
        outline.add_pages(running, first, first_window)
        self._covered[running.row] = self._kv_cache.covered(running)
