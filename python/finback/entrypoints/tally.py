"""What each tokenizer process has counted, and the sum that `/metrics` shows."""

import time
from collections import Counter
from typing import Any

import msgspec
from msgspec import Struct

from finback.entrypoints.tracking import HttpCounts
from finback.tokenizer.metrics_collector import RECENT_PROMPTS, MetricsCollector, Prompt

Series = list[tuple[tuple[str, ...], int]]  # a count for each combination of labels


class Tally(Struct, frozen=True):
    totals: dict[str, float]
    histograms: dict[str, dict[str, Any]]
    recent_prompts: dict[int, list[Prompt]]  # by attention group
    http: dict[str, Series]
    routing_keys: list[str]


def take_tally(metrics: MetricsCollector, counts: HttpCounts) -> Tally:
    histograms = {"first_token": metrics.first_token, "between_tokens": metrics.between_tokens, "whole": metrics.whole}
    http = {"requests": counts.requests, "active": counts.active, "responses": counts.responses}
    return Tally(
        totals={**metrics.totals, "num_compiling": metrics.num_compiling, "cpu_seconds": time.process_time()},
        histograms={name: histogram.state() for name, histogram in histograms.items()},
        recent_prompts={dp_rank: list(prompts) for dp_rank, prompts in metrics.recent_prompts.items()},
        http={name: list(counter.items()) for name, counter in http.items()},
        routing_keys=[key for key in counts.routing_keys if key],
    )


class Tallies:
    def __init__(self, answers: list[Any]) -> None:
        """From the answers to `GetTally`. A process that has never given one counts for nothing."""
        self._tallies = [msgspec.convert(answer, Tally) for answer in answers if answer]

    def total(self, name: str) -> float:
        return sum(tally.totals.get(name, 0) for tally in self._tallies)

    def histogram(self, name: str) -> dict[str, Any]:
        states = [tally.histograms[name] for tally in self._tallies]
        buckets = zip(*(state["counts"] for state in states), strict=True)
        return {"counts": list(map(sum, buckets)), "sum": sum(state["sum"] for state in states)}

    def http(self, name: str) -> Counter[tuple[str, ...]]:
        counts: Counter[tuple[str, ...]] = Counter()
        for tally in self._tallies:
            counts.update(dict(tally.http[name]))
        return counts

    def num_routing_keys(self) -> int:
        return len({key for tally in self._tallies for key in tally.routing_keys})

    def hit_rate(self, dp_rank: int) -> float:
        prompts = sorted(prompt for tally in self._tallies for prompt in tally.recent_prompts.get(dp_rank, ()))
        recent = prompts[-RECENT_PROMPTS:]
        return sum(prompt.cached_tokens for prompt in recent) / max(sum(prompt.num_tokens for prompt in recent), 1)
