"""What a replica's steps take on its own devices, learned from the steps that it has run."""

import math
from collections import defaultdict, deque
from statistics import median_low

from finback.messages.plans import Plan, StepResult

NUM_SAMPLES = 3  # to a median
FRESH_STEPS = 64  # after which a new sample replaces the older ones, since the contexts have changed meanwhile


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

    def seconds(self, size: int) -> float | None:
        return self._medians.get(self._cell(size))

    def least_seconds(self, size: int) -> float:
        """Its own time if that is known, or else that of the nearest smaller size, or else 0."""
        if (seconds := self.seconds(size)) is not None:
            return seconds
        return self._medians.get(max((cell for cell in self._medians if cell < size), default=0), 0.0)

    def last_step(self, size: int) -> int:
        """When it was last measured."""
        return self._last_steps.get(self._cell(size), 0)

    def _cell(self, size: int) -> int:
        if size not in self._cells:
            width = 1 << max(size.bit_length() - 3, 0)
            self._cells[size] = min([math.ceil(size / width) * width, *(b for b in self._buckets if b >= size)])
        return self._cells[size]


class StepTimes:
    """Decoding is far from linear in its tokens, which first reach more experts and then share them: hence tables."""

    def __init__(self, decode_buckets: tuple[int, ...], draft_buckets: tuple[int, ...]) -> None:
        self.num_steps = 0
        self.decode = TimeTable(decode_buckets)  # a step without chunks, less its draft; by the fullest group's tokens
        # By the drafts for each request, and then by the fullest group's requests.
        self.drafts: defaultdict[int, TimeTable] = defaultdict(lambda: TimeTable(draft_buckets))

    def record(self, plan: Plan, result: StepResult) -> None:
        """Takes a finished step: any group's plan, and the last result."""
        self.num_steps += 1
        if not result.seconds:
            return
        if plan.decoding:
            self.decode.record(max(plan.group_tokens), result.seconds - result.draft_seconds, self.num_steps)
        if any(plan.group_drafts):
            self.drafts[plan.draft_depth].record(max(plan.group_drafts), result.draft_seconds, self.num_steps)
