"""Times one workload through an `Engine`."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from finback.bench.presets import Workload
from finback.config.vision import VisionConfig
from finback.entrypoints.engine import Engine

GREEDY = {"temperature": 0, "ignore_eos": True}
# Greedy drafts on dummy weights repeat one token, whose rows would share their experts and flatter a verify step.
SAMPLED = GREEDY | {"temperature": 1}
# A decode sample is the steps that give this many tokens, which evens out when their results reach the caller.
STEPS_PER_SAMPLE = 8
# A prefill of this many tokens takes seconds, so it runs once and with no warm-up.
SINGLE_RUN_TOKENS = 32_768


@dataclass(frozen=True)
class Timing:
    seconds: list[float]  # for each sample: a decode step, or a prefill up to its first token
    experts_hit: float  # the mean over the layers and steps that ran
    step_counts: dict[str, int]  # by stage, graphed or eager


class Timer:
    """Needs an engine that streams increments. Every prompt is fresh, so nothing hits the prefix cache."""

    def __init__(self, engine: Engine, vocab_size: int, num_samples: int, vision: VisionConfig | None = None) -> None:
        self._engine = engine
        self._vocab_size = vocab_size
        self._vision = vision
        self._num_samples = num_samples
        self._random = np.random.default_rng(0)

    def time(self, workload: Workload) -> Timing:
        if workload.num_decoding:
            return self._decode(workload, self._num_samples, lambda: None)
        if is_long_prefill(workload):
            return self._prefill(workload, 1)
        self._prefill(workload, 1)
        return self._prefill(workload, self._num_samples)

    def trace(self, workload: Workload, folder: str) -> Path:
        """Profiles one sample. Returns the first rank's trace."""

        def start() -> None:
            self._engine.start_profile(folder)

        if workload.num_decoding:
            self._decode(workload, 1, start)
        else:
            start()
            self._prefill(workload, 1)
        return Path(self._engine.stop_profile()[0])

    def state(self) -> dict[str, Any]:
        return self._engine.get_server_info()["internal_states"][0]

    def _prompt(self, length: int) -> list[int]:
        return self._random.integers(self._vocab_size, size=length).tolist()

    def _image_prompt(self, workload: Workload) -> dict[str, Any]:
        """A repeated image must not hit the prefix cache either."""
        assert self._vision is not None
        self._engine.flush_cache()
        colour = tuple(self._random.integers(1, 256, size=3).tolist()) if workload.image == "new" else (0, 0, 0)
        image = Image.new("RGB", self._vision.largest_canvas, colour)
        return {"input_ids": [self._vision.image_token_id], "image_data": image}

    def _prefill(self, workload: Workload, num_samples: int) -> Timing:
        def run() -> float:
            prompt = (
                self._image_prompt(workload) if workload.image else {"input_ids": self._prompt(workload.num_tokens)}
            )
            began = time.perf_counter()
            self._engine.generate(**prompt, sampling_params={**GREEDY, "max_new_tokens": 1})
            return time.perf_counter() - began

        before = self.state()
        return _timing([run() for _ in range(num_samples)], before, self.state())

    def _decode(self, workload: Workload, num_samples: int, when_all_decode: Callable[[], None]) -> Timing:
        """Samples the steps after the last prompt's prefill, and before the first request's end."""
        info, num_requests = self._engine.get_server_info(), workload.num_decoding
        width = info["speculative_num_draft_tokens"] or 1
        chunk_tokens = max(1, info["chunked_prefill_size"] - num_requests * width)
        head_start = 2 * (num_requests - 1) * workload.num_tokens // chunk_tokens
        num_steps = head_start + (num_samples + 5) * STEPS_PER_SAMPLE
        params = {"max_new_tokens": num_steps * width, **(SAMPLED if workload.verifies else GREEDY)}
        prompts = [self._prompt(workload.num_tokens) for _ in range(num_requests)]
        params["stream_interval"] = STEPS_PER_SAMPLE
        started: set[int] = set()
        arrivals: list[tuple[float, int]] = []  # the time, and the request's steps by then
        with closing(self._engine.generate(input_ids=prompts, sampling_params=params, stream=True)) as events:
            for event in events:
                meta = event["meta_info"]
                if meta["finish_reason"] or meta["num_retractions"]:
                    break
                if event["index"] not in started:
                    started.add(last := event["index"])
                    if len(started) == num_requests:
                        when_all_decode()
                        before = self.state()
                elif len(started) == num_requests and event["index"] == last:
                    arrivals.append((time.perf_counter(), meta.get("spec_verify_ct", meta["completion_tokens"])))
                    if len(arrivals) > num_samples:
                        seconds = [(end - start) / (done - begun) for (start, begun), (end, done) in pairwise(arrivals)]
                        return _timing(seconds, before, self.state())
        raise RuntimeError("the requests did not all run at once; raise --max-running-requests or --max-total-tokens")


def is_long_prefill(workload: Workload) -> bool:
    return not workload.num_decoding and workload.num_tokens >= SINGLE_RUN_TOKENS


def _timing(seconds: list[float], before: dict[str, Any], after: dict[str, Any]) -> Timing:
    counters, steps = (
        {name: total - before[group][name] for name, total in after[group].items()}
        for group in ("model_counters", "step_counts")
    )
    used = {kind: count for kind, count in steps.items() if count}
    return Timing(seconds, counters["experts_hit"] / counters["expert_calls"], used)
