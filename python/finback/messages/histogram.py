"""A histogram of durations that is cheap enough for every token, and plain enough to send."""

from bisect import bisect_left
from typing import Any

BOUNDS_SECONDS = (
    *(0.001, 0.002, 0.004, 0.006, 0.008, 0.01, 0.015, 0.02, 0.025, 0.03, 0.04, 0.06, 0.08, 0.1, 0.2, 0.4, 0.6, 0.8),
    *(1.0, 2.0, 4.0, 6.0, 8.0, 10.0, 20.0, 40.0, 60.0, 80.0, 100.0, 200.0, 400.0, 800.0, 1800.0),
)


class Histogram:
    def __init__(self) -> None:
        self._counts = [0] * (len(BOUNDS_SECONDS) + 1)  # the last is for those above every bound
        self._sum = 0.0

    def add(self, seconds: float, count: int = 1) -> None:
        """Adds `count` durations that took `seconds` together."""
        self._counts[bisect_left(BOUNDS_SECONDS, seconds / count)] += count
        self._sum += seconds

    def state(self) -> dict[str, Any]:
        return {"counts": list(self._counts), "sum": self._sum}
