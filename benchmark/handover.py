"""Times what a hand-over adds to a prompt's TTFT, with both servers on one device. Other flags go to both engines.

Fresh prompts take turns: one is served whole by the prefill server, and the next is handed over. The model keeps its
cache's geometry and all that one token reads, but has fewer experts to choose from, so that it fits twice.
"""

import argparse
import asyncio
import itertools
import json
import socket
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from finback import Engine
from finback.bench.presets import PRESETS
from finback.bench.remote import positive
from finback.entrypoints.command_line import read_command_line

LOOPBACK = "127.0.0.1"
WARM_UP_SAMPLES = 2  # the first hand-over also connects the servers


class Measurer:
    def __init__(self, prefill: Engine, decode: Engine, port: int, vocab_size: int) -> None:
        self._prefill = prefill
        self._decode = decode
        self._port = port
        self._vocab_size = vocab_size
        self._random = np.random.default_rng(0)
        self._rooms = itertools.count()

    def report(self, num_tokens: int, num_samples: int) -> dict[str, float]:
        async def sample() -> list[tuple[float, float]]:
            count = WARM_UP_SAMPLES + num_samples
            return [(await self._whole(num_tokens), await self._handed_over(num_tokens)) for _ in range(count)]

        samples = asyncio.run(sample())[WARM_UP_SAMPLES:]
        added = [split - whole for whole, split in samples]
        return {
            "one_server_ms": statistics.median(whole for whole, _ in samples),
            "two_servers_ms": statistics.median(split for _, split in samples),
            "added_ms": statistics.median(added),
            "most_added_ms": max(added),
        }

    async def _whole(self, num_tokens: int) -> float:
        return await _milliseconds([self._prefill], self._request(num_tokens))

    async def _handed_over(self, num_tokens: int) -> float:
        room = {"bootstrap_host": LOOPBACK, "bootstrap_port": self._port, "bootstrap_room": next(self._rooms)}
        return await _milliseconds([self._prefill, self._decode], self._request(num_tokens) | room)

    def _request(self, num_tokens: int) -> dict[str, Any]:
        input_ids = self._random.integers(self._vocab_size, size=num_tokens).tolist()
        return {"input_ids": input_ids, "sampling_params": {"temperature": 0, "max_new_tokens": 1}}


async def _milliseconds(engines: list[Engine], request: dict[str, Any]) -> float:
    """Until all have replied, which is what a router waits for."""
    began = time.perf_counter()
    await asyncio.gather(*(engine.async_generate(**request) for engine in engines))
    return 1e3 * (time.perf_counter() - began)


@contextmanager
def two_servers(preset: str, num_experts: int, num_tokens: int, given: dict[str, Any]) -> Iterator[Measurer]:
    settings = PRESETS[preset].settings | {"n_routed_experts": num_experts}
    with socket.create_server((LOOPBACK, 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        Path(folder, "config.json").write_text(json.dumps(settings))
        flags = {"model_path": folder, "load_format": "dummy", "skip_tokenizer_init": True, "log_level": "warning"}
        flags |= {"max_running_requests": 8, "max_total_tokens": 4 * num_tokens, "disaggregation_bootstrap_port": port}

        def start(mode: str) -> Engine:
            return stack.enter_context(Engine(**flags | given, disaggregation_mode=mode))

        with ThreadPoolExecutor(2) as threads:
            prefill, decode = threads.map(start, ("prefill", "decode"))
        yield Measurer(prefill, decode, port, settings["vocab_size"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--preset", choices=PRESETS, default="v41-slice")
    parser.add_argument("--experts", type=positive, default=16, help="of each layer")
    parser.add_argument("--tokens", type=positive, default=8192, help="of each prompt")
    parser.add_argument("--samples", type=positive, default=15)
    options, others = parser.parse_known_args()
    with two_servers(options.preset, options.experts, options.tokens, read_command_line(others)) as measurer:
        print(json.dumps(measurer.report(options.tokens, options.samples), indent=2))


if __name__ == "__main__":
    main()
