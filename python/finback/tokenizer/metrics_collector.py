"""Counts and times sequences as the tokenizer process sees them, for `/metrics`."""

import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

from finback.messages.histogram import Histogram
from finback.messages.requests import Generate, Output

RECENT_PROMPTS = 64  # that an attention group's hit rate is taken over


@dataclass(slots=True)
class _Clock:
    num_prompt_tokens: int
    started: float
    last_token: float | None = None


class Prompt(NamedTuple):
    served: float  # on the machine's monotonic clock
    cached_tokens: int
    num_tokens: int


class MetricsCollector:
    def __init__(self) -> None:
        self.totals: Counter[str] = Counter()
        self.num_compiling = 0  # requests that wait for a grammar
        self.first_token, self.between_tokens, self.whole = Histogram(), Histogram(), Histogram()
        self._clocks: dict[int, _Clock] = {}
        self.recent_prompts: dict[int, deque[Prompt]] = defaultdict(lambda: deque(maxlen=RECENT_PROMPTS))

    def start(self, request: Generate) -> None:
        self._clocks[request.key] = _Clock(request.num_prompt_tokens, time.monotonic())

    def observe(self, output: Output) -> None:
        if (clock := self._clocks.get(output.key)) is None or (output.finish and output.finish.kind == "abort"):
            return
        now, num_tokens = time.monotonic(), len(output.token_ids)
        if clock.last_token is None:
            self.first_token.add(now - clock.started)
            self.totals.update(prompt_tokens=clock.num_prompt_tokens, cached_tokens=output.cached_tokens)
            self.recent_prompts[output.dp_rank].append(Prompt(now, output.cached_tokens, clock.num_prompt_tokens))
        elif num_tokens:
            self.between_tokens.add(now - clock.last_token, num_tokens)
        clock.last_token = now
        self.totals["generation_tokens"] += num_tokens

    def end(self, key: int, *, is_aborted: bool) -> None:
        if (clock := self._clocks.pop(key, None)) is None:
            return
        self.totals.update(num_requests=1, num_aborted_requests=int(is_aborted))
        if not is_aborted:
            self.whole.add(time.monotonic() - clock.started)
