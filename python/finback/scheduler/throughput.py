"""Measures the output tokens per second of step time, for each of a replica's attention groups."""

from finback.scheduler.group import GroupScheduler

PERIOD_SECONDS = 5.0


class Throughput:
    """A group's figure is renewed when a period ends, and when the group has become idle."""

    def __init__(self, groups: list[GroupScheduler]) -> None:
        self.last = [0.0] * len(groups)
        self._groups = groups
        self._busy_seconds = self._period_start = 0.0
        self._marks = [(0.0, 0)] * len(groups)  # the busy seconds and the group's tokens, when it was last measured

    def add_step(self, seconds: float) -> list[int]:
        """Returns the groups that have requests, if a whole period has just ended."""
        self._busy_seconds += seconds
        idle = [index for index, group in enumerate(self._groups) if not group.num_requests]
        for index in idle:
            self.last[index] = self._measure(index) or self.last[index]
        if len(idle) == len(self._groups):
            self._period_start = self._busy_seconds
        if self._busy_seconds - self._period_start < PERIOD_SECONDS:
            return []
        self._period_start = self._busy_seconds
        busy = [index for index, group in enumerate(self._groups) if group.num_requests]
        for index in busy:
            self.last[index] = self._measure(index)
        return busy

    def _measure(self, index: int) -> float:
        (since, num_before), num_generated = self._marks[index], self._groups[index].num_generated
        self._marks[index] = self._busy_seconds, num_generated
        return (num_generated - num_before) / (self._busy_seconds - since) if num_generated > num_before else 0.0
