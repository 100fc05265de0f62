"""What a replica's steps take on its own devices, learned from the steps that it has run."""

import math
from collections import defaultdict, deque
from statistics import median_low
from typing import NamedTuple

import numpy as np

from finback.config import Config
from finback.messages.plans import Plan, StepResult
from finback.scheduler.scheduled_batch import ScheduledBatch
from finback.scheduler.step_cost import NOISE_MILLISECONDS, StepCost, Work

NUM_SAMPLES = 3  # to a median
FRESH_STEPS = 64  # after which a new sample replaces the older ones, since the contexts have changed meanwhile
MEAN_WEIGHT = 0.03  # of the newest step in a running mean


class Estimate(NamedTuple):
    seconds: float
    is_known: bool  # or else that is a lower bound


class TimeTable:
    """Seconds by the size of a stage. Sizes share a cell if they are within a quarter octave and use the same graph."""

    def __init__(self, buckets: tuple[int, ...]) -> None:
        self._buckets = buckets
        self._cells: dict[int, int] = {}  # by size; a cell goes by the largest size in it
        self._samples: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=NUM_SAMPLES))
        self._medians: dict[int, float] = {}
        self._last_steps: dict[int, int] = {}

    def record(self, size: int, seconds: float, step: int) -> None:
        """A cell needs two samples, because a graph's first launch is slow."""
        cell = self._cell(size)
        samples, is_known = self._samples[cell], cell in self._medians
        if is_known and step - self._last_steps[cell] > FRESH_STEPS:
            samples.clear()
        samples.append(seconds)
        self._last_steps[cell] = step
        if is_known or len(samples) > 1:
            self._medians[cell] = median_low(samples)

    def estimate(self, size: int) -> Estimate:
        """A size that has not been timed takes at least as long as the nearest smaller one that has."""
        if (seconds := self._medians.get(self._cell(size))) is not None:
            return Estimate(seconds, True)
        return Estimate(self._medians.get(max((cell for cell in self._medians if cell < size), default=0), 0.0), False)

    def _cell(self, size: int) -> int:
        if size not in self._cells:
            width = 1 << max(size.bit_length() - 3, 0)
            self._cells[size] = min([math.ceil(size / width) * width, *(b for b in self._buckets if b >= size)])
        return self._cells[size]


class StepTimes:
    """All that a replica knows of its steps' times, for the prefill budget and the draft policy alike.

    Steps with prompts differ in too many ways to list, so `cost` fits them. Drafts and plain decode steps have one size
    each and must be compared to within a percent, so they are also kept in tables.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._body_sizes = np.array((0, *config.cuda_graph_bs_prefill))
        self._tail_sizes = np.array((0, *config.cuda_graph_bs_tail))
        self.num_steps = 0
        self.cost = StepCost()  # of any step, less its draft
        self._mean_work = np.zeros(len(Work._fields))
        self.decode = TimeTable(config.decode_buckets)  # likewise without prompts, by the fullest group's tokens
        # By the drafts for each request, and then by the fullest group's requests.
        self.drafts: defaultdict[int, TimeTable] = defaultdict(lambda: TimeTable(config.cuda_graph_bs_decode))

    def record(self, plan: Plan, batches: list[ScheduledBatch], result: StepResult) -> None:
        """Takes a finished step: any group's plan and result, and every group's batch."""
        self.num_steps += 1
        if not result.seconds:
            return
        seconds, most_tokens = result.seconds - result.draft_seconds, max(plan.group_tokens)
        tower_work = max(scheduled.tower_work for scheduled in batches)
        if plan.decoding and not tower_work:
            self.decode.record(most_tokens, seconds, self.num_steps)
        if any(plan.group_drafts):
            self.drafts[plan.draft_depth].record(max(plan.group_drafts), result.draft_seconds, self.num_steps)
        work = Work(
            has_prompts=not plan.decoding,
            num_decode_tokens=max(scheduled.num_decode_tokens for scheduled in batches),
            mean_tokens=sum(plan.group_tokens) / len(batches),
            body_tokens=most_tokens if plan.decoding else _padded(self._body_sizes, most_tokens),
            tail_tokens=self.padded_tail(max(plan.group_tail_tokens)),
            context=max(scheduled.prompt_context for scheduled in batches),
            tower_work=tower_work,
        )
        self.cost.observe(work, seconds * 1e3)
        self._mean_work += MEAN_WEIGHT * (np.array(work) - self._mean_work)

    @property
    def is_mixed(self) -> bool:
        """Whether most of the latest steps had prompts."""
        return bool(Work(*self._mean_work).has_prompts > 0.5)

    def mixed_seconds(self, decode_tokens: np.ndarray, prompt_scales: np.ndarray) -> np.ndarray:
        """Of steps with these decode tokens, beside these multiples of the latest steps' prompts."""
        mean = Work(*self._mean_work)
        spread, body, tail = (
            decode_tokens + prompt_scales * (tokens - mean.num_decode_tokens)
            for tokens in (mean.mean_tokens, mean.body_tokens, mean.tail_tokens)
        )
        tail *= self._config.enable_decoder_swa_bounded_replay
        work = Work(True, decode_tokens, spread, body, tail, prompt_scales * mean.context)
        return np.maximum(self.cost.predict(work)[0], NOISE_MILLISECONDS) / 1e3  # a young fit may be below zero

    def padded_tail(self, tokens: np.ndarray | int) -> np.ndarray | int:
        return _padded(self._tail_sizes, tokens) if self._config.enable_decoder_swa_bounded_replay else 0


def _padded(buckets: np.ndarray, tokens: np.ndarray | int) -> np.ndarray:
    """Above the largest bucket nothing is padded."""
    return np.maximum(tokens, buckets[np.minimum(buckets.searchsorted(tokens), len(buckets) - 1)])
