"""Times a long prefix's return from the host tier, and decoding beside it. Other flags go to the engine.

The device pool holds one prompt, and two take turns in it, so each host hit stores as many main pages as it loads. A
hit that evicts a prompt fresh from its prefill also stores that one's window checkpoints, which so small a pool has
many of. That case is timed apart.
"""

import argparse
import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from finback import Engine
from finback.bench.presets import PRESETS
from finback.bench.remote import positive
from finback.config import Config, resolve_config
from finback.config.window import pages_for
from finback.entrypoints.command_line import read_command_line

GREEDY = {"temperature": 0, "ignore_eos": True}
SETTLING_STEPS = 4


class Measurer:
    def __init__(self, engine: Engine, config: Config, options: argparse.Namespace) -> None:
        self._engine, self._config, self._options = engine, config, options
        self._random = np.random.default_rng(0)

    def report(self) -> dict[str, float]:
        """`decode_time_ratio` compares the same decode steps around a host hit and around a device hit."""
        length = self._options.tokens + self._config.model.window + 1
        prompt, samples = self._prompt(length), []
        self._ttft(prompt, hit=0)
        for _ in range(self._options.fresh_samples):
            other = self._prompt(length)
            samples.append({"prefill_ms": self._ttft(other, hit=0)})
            (on_host, _), (on_device, _) = self._beside_decoding(prompt), self._beside_decoding(prompt)
            samples.append({"decode_time_ratio_evicting_a_fresh_prompt": on_host / on_device})
        for _ in range(self._options.samples):
            before = self._tokens_loaded()
            samples.append({"host_hit_ms": self._ttft(other), "tokens_from_host": self._tokens_loaded() - before})
            samples.append({"device_hit_ms": self._ttft(other)})
            (on_host, ttft), (on_device, _) = self._beside_decoding(prompt), self._beside_decoding(prompt)
            samples.append({"host_hit_beside_decode_ms": ttft, "decode_time_ratio": on_host / on_device})
            samples.append({"decode_ms": on_device, "decode_beside_host_hit_ms": on_host})
        names = dict.fromkeys(name for sample in samples for name in sample)
        return {name: statistics.median(sample[name] for sample in samples if name in sample) for name in names}

    def _prompt(self, length: int) -> list[int]:
        return self._random.integers(self._config.model.vocab_size, size=length).tolist()

    def _tokens_loaded(self) -> int:
        pools = self._engine.get_server_info()["internal_states"][0]["host_pools"]
        return pools["main"]["num_loaded"] * self._config.page_size

    def _ttft(self, prompt: list[int], hit: int | None = None) -> float:
        began = time.perf_counter()
        reply = self._engine.generate(input_ids=prompt, sampling_params=GREEDY | {"max_new_tokens": 1})
        milliseconds, found = 1e3 * (time.perf_counter() - began), reply["meta_info"]["cached_tokens"]
        if found != (self._options.tokens if hit is None else hit):
            raise SystemExit(f"{found} tokens were cached; --tokens must be whole pages, and the host tier hold them")
        return milliseconds

    def _beside_decoding(self, prompt: list[int]) -> tuple[float, float]:
        """The milliseconds of the decode steps from the prompt's arrival on, and its TTFT."""
        params = GREEDY | {"max_new_tokens": SETTLING_STEPS + self._options.steps}
        decoding = [self._prompt(1) for _ in range(self._options.decoding)]
        began, arrival = 0.0, None
        with ThreadPoolExecutor(1) as thread:
            for event in self._engine.generate(input_ids=decoding, sampling_params=params, stream=True):
                if arrival is None and event["meta_info"]["completion_tokens"] >= SETTLING_STEPS:
                    began, arrival = time.perf_counter(), thread.submit(self._ttft, prompt)
            milliseconds = 1e3 * (time.perf_counter() - began)
            if arrival is None or not arrival.done():
                raise SystemExit("decoding ended before the hit came back; raise --steps")
            return milliseconds, arrival.result()


def engine_flags(folder: str, options: argparse.Namespace, given: dict[str, Any]) -> dict[str, Any]:
    flags = {"model_path": folder, "load_format": "dummy", "skip_tokenizer_init": True, "log_level": "warning"}
    flags |= {"max_running_requests": options.decoding + 1, "enable_hierarchical_cache": True, "hicache_ratio": 3}
    config = resolve_config(**flags | given)
    num_pages = pages_for(options.tokens + config.model.window + 1, config.page_size) + 1
    num_pages += options.decoding * pages_for(SETTLING_STEPS + options.steps + 1, config.page_size)
    return flags | {"max_total_tokens": num_pages * config.page_size} | given


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--preset", choices=PRESETS, default="v41-slice")
    parser.add_argument("--tokens", type=int, default=131_072, help="of the prefix")
    parser.add_argument("--decoding", type=int, default=8, help="requests that decode beside the hit")
    parser.add_argument("--steps", type=int, default=20, help="decode steps to time; they must outlast the hit")
    parser.add_argument("--samples", type=positive, default=9)
    parser.add_argument("--fresh-samples", type=positive, default=3, help="each takes a prefill")
    options, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(PRESETS[options.preset].settings))
        flags = engine_flags(folder, options, read_command_line(others))
        with Engine(**flags) as engine:
            print(json.dumps(Measurer(engine, resolve_config(**flags), options).report(), indent=2))


if __name__ == "__main__":
    main()
