"""What `finback bench speculation` and `finback bench sampling` share: a batch that decodes, and its throughput."""

import argparse
import json
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from finback import __version__
from finback.bench.model import engine_flags
from finback.bench.presets import DECODE_CONTEXT, PRESETS
from finback.bench.remote import positive
from finback.config import Config
from finback.entrypoints.command_line import read_command_line
from finback.entrypoints.engine import Engine

Json = dict[str, Any]
MAX_NEW_TOKENS = 16_384
CATCH_UP_STEPS = 4  # for the events that have queued while the server was asked for its counters


class Throughput(NamedTuple):
    tokens_per_second: float
    step_ms: float
    tokens_per_step: float  # of a request
    drafts_per_step: float  # verified, likewise
    accept_length: float | None  # the tokens of a step that verified every draft; None if none was verified


class Decoder:
    """Streams every token of every request. The prompts stay the same, so only the first batch pays for them."""

    def __init__(self, engine: Engine, config: Config, context: int, seconds: float) -> None:
        self._engine = engine
        self._vocab_size = config.model.vocab_size
        self._max_new_tokens = min(MAX_NEW_TOKENS, config.context_length - context)
        self._context = context
        self._seconds = seconds
        self.card = engine.get_server_info()["internal_states"][0]["device_name"]

    def measure(self, num_requests: int, params: Json, fields: Json, settling_steps: int) -> Throughput:
        """Times whole steps for the given seconds, from `settling_steps` after the last request's first token."""
        prompts = np.random.default_rng(0).integers(self._vocab_size, size=(num_requests, self._context)).tolist()
        params = {"max_new_tokens": self._max_new_tokens, **params}
        with closing(self._engine.generate(None, params, prompts, stream=True, **fields)) as events:
            steps = _tokens_by_step(events, num_requests)
            for _ in range(settling_steps + 1):
                next(steps)
            before = self._counters()
            for _ in range(CATCH_UP_STEPS):
                next(steps)
            began, counts = time.perf_counter(), [next(steps)]
            while (seconds := time.perf_counter() - began) < self._seconds:
                counts.append(next(steps))
            counted = (now - then for now, then in zip(self._counters(), before, strict=True))
            num_steps, num_verified, num_tried, num_correct = counted
        return Throughput(
            tokens_per_second=sum(counts) / seconds,
            step_ms=1000 * seconds / len(counts),
            tokens_per_step=sum(counts) / len(counts) / num_requests,
            drafts_per_step=float(num_verified / max(num_steps, 1)),
            accept_length=_accept_length(num_tried, num_correct) if num_verified else None,
        )

    def _counters(self) -> list[np.ndarray]:
        keys = ("spec_verify_ct", "spec_num_verified_drafts", "spec_num_tried_by_depth", "spec_num_correct_by_depth")
        states = self._engine.get_server_info()["internal_states"]
        return [np.sum([state.get(key, 0) for state in states], axis=0) for key in keys]


def _accept_length(num_tried: np.ndarray, num_correct: np.ndarray) -> float:
    """Takes counts by depth. A depth that was not reached is taken to fare as the one before it."""
    length, survival, chance = 1.0, 1.0, 0.0
    for tried, correct in zip(num_tried.tolist(), num_correct.tolist(), strict=True):
        chance = correct / tried if tried else chance
        survival *= chance
        length += survival
    return length


def _tokens_by_step(events: Iterator[Json], num_requests: int) -> Iterator[int]:
    """Every request has an event in each step, so those of the last to start mark the steps."""
    started: set[int] = set()
    num_tokens = last = 0
    for event in events:
        if event["meta_info"]["finish_reason"] or event["meta_info"]["num_retractions"]:
            break
        num_tokens += len(event["output_ids"])
        if event["index"] not in started:
            started.add(last := event["index"])
        if len(started) == num_requests and event["index"] == last:
            yield num_tokens
            num_tokens = 0
    raise RuntimeError(
        f"{num_requests} requests did not decode together to the end of the timing; raise --max-running-requests or "
        "--max-total-tokens, or lower --seconds"
    )


class Report:
    """Prints each row and rewrites the JSON file as soon as it has it."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._path = options.json
        self._rows: list[Json] = []
        self._whole = {"preset": options.preset, "version": __version__, "context": options.context, "rows": self._rows}
        self._write()  # a path that cannot be written must not cost the run

    def begin(self, title: str, card: str, columns: str) -> None:
        self._whole["card"] = card
        print(f"\n{self._whole['preset']} on {card}, {title}\n{columns}", flush=True)

    def add(self, row: Json, line: str) -> None:
        self._rows.append(row)
        print(line, flush=True)
        self._write()

    def _write(self) -> None:
        if self._path:
            self._path.write_text(json.dumps(self._whole, indent=2) + "\n")


def make_parser(name: str, description: str) -> argparse.ArgumentParser:
    epilog = "Any flag of `finback serve` goes to the engine."
    parser = argparse.ArgumentParser(
        f"finback bench {name}", description=description, epilog=epilog, allow_abbrev=False
    )
    add, default = parser.add_argument, " (default: %(default)s)"
    add("--preset", choices=PRESETS, required=True)
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--context", type=positive, default=DECODE_CONTEXT, metavar="N", help="each prompt's tokens" + default)
    add("--seconds", type=float, default=3.0, metavar="S", help="to time each row for" + default)
    return parser


def preset_flags(folder: str, preset: str, defaults: Json, others: list[str]) -> tuple[Json, Config]:
    """Writes the preset into `folder`. Prefill is not timed, so it gets no graphs."""
    Path(folder, "config.json").write_text(json.dumps(PRESETS[preset].settings))
    return engine_flags(folder, {"disable_prefill_cuda_graph": True} | defaults | read_command_line(others))
