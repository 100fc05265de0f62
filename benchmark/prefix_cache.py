"""Measures the scheduler's longest pauses and its memory with a full prefix cache. It needs no GPU and no torch.

    python benchmark/prefix_cache.py

One attention group has V4.1's window and decoder replay, and a stand-in answers its plans. One request decodes
throughout. A pause is the CPU time of one turn of the scheduler's loop: it decodes a request or a result, plans,
encodes, and collects garbage.
"""

import argparse
import gc
import time
from array import array
from collections import deque

import msgspec
import numpy as np
import psutil
from scheduler import VOCAB_SIZE, make_config

from finback.messages.hashes import hash_pages
from finback.messages.plans import Capacity, Plan, StepResult
from finback.messages.requests import Generate, Output, Sampling
from finback.scheduler.__main__ import GC_THRESHOLDS
from finback.scheduler.core import Scheduler

NUM_WINDOW_PAGES = 4096
STREAM_KEY = 1


class Driver:
    def __init__(self, num_tokens: int, page_size: int, host_ratio: int) -> None:
        config, _ = make_config(1, 256, page_size, 0)
        self.config = msgspec.structs.replace(
            config, context_length=2**20, chunked_prefill_size=8192, step_time_budget=0
        )
        pools = num_tokens // page_size, NUM_WINDOW_PAGES
        self.scheduler = Scheduler(self.config, Capacity(256, *pools, *(host_ratio * size for size in pools)))
        self.pauses: list[float] = []
        self._random = np.random.default_rng(0)
        self._encoder, self._decoder = msgspec.msgpack.Encoder(), msgspec.msgpack.Decoder(Generate | StepResult)
        self._plans: deque[Plan] = deque()
        self._num_copies = 0
        self._last: Output | None = None  # of the request that `run` serves
        self._turn(Generate(STREAM_KEY, self.prompt(1), Sampling(max_new_tokens=1_000_000)))

    def prompt(self, length: int) -> bytes:
        return self._random.integers(2, VOCAB_SIZE, length, np.int32).tobytes()

    def run(self, ids: bytes) -> int:
        """Serves one request, and returns its cached tokens."""
        hashes = hash_pages(self.config, array("i", ids), "", ())
        self._last = None
        self._turn(Generate(0, ids, Sampling(max_new_tokens=1), page_hashes=hashes))
        while self._last is None:
            self._answer()
        return self._last.cached_tokens

    def fill(self, num_tokens: int, short: int) -> None:
        """Half with sequences of `short` tokens, and half with ones that are 50 times as long."""
        for _ in range(num_tokens // (100 * short) + 1):
            for length in (*[short] * 50, 50 * short):
                self.run(self.prompt(length))

    def flush(self) -> None:
        self.scheduler.abort([STREAM_KEY])
        while self._plans:
            self._answer()
        started = time.thread_time()
        assert self.scheduler.flush_cache()
        while self.scheduler.sweep():
            self.pauses.append(time.thread_time() - started)
            started = time.thread_time()

    def report(self, name: str, cached_tokens: int | None = None) -> None:
        hit = "" if cached_tokens is None else f"  {cached_tokens} tokens were cached"
        print(f"{name:<52}{1e3 * max(self.pauses):>8.1f}{hit}", flush=True)
        self.pauses.clear()

    def _answer(self) -> None:
        plan = self._plans.popleft()
        self._num_copies += len(plan.copies.copies) if plan.copies else 0
        self._turn(StepResult(bytes(len(plan.kinds)), {}, [], num_copies_done=self._num_copies))

    def _turn(self, message: Generate | StepResult) -> None:
        encoded, (replica,) = self._encoder.encode(message), self.scheduler.replicas
        started = time.thread_time()
        if isinstance(message := self._decoder.decode(encoded), Generate):
            self.scheduler.submit(message)
        else:
            replica.absorb(0, message)
        while plans := replica.plan():
            self._encoder.encode(plans[0])
            self._plans += plans
        self._encoder.encode(outputs := self.scheduler.take_outputs())
        self.pauses.append(time.thread_time() - started)
        for item in outputs.items:
            if isinstance(item, Output) and item.key != STREAM_KEY:
                self._last = item


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=100_000_000, help="that both tiers hold")
    parser.add_argument("--short-tokens", type=int, default=2048, help="of the sequences that are half of them")
    parser.add_argument("--long-tokens", type=int, default=1_000_000, help="of the long conversation")
    parser.add_argument("--page-size", type=int, default=64)
    parser.add_argument("--hicache-ratio", type=int, default=0, help="0 for no host tier")
    given = parser.parse_args()
    gc.collect()
    gc.set_threshold(*GC_THRESHOLDS)
    device_tokens, before = given.tokens // (1 + given.hicache_ratio), psutil.Process().memory_info().rss
    driver = Driver(device_tokens, given.page_size, given.hicache_ratio)
    print(f"{'with ' + format(given.tokens, ',') + ' tokens cached':<40}{'longest pause, ms':>20}")
    driver.fill(given.tokens + given.tokens // 20, given.short_tokens)
    driver.report("filling the cache, and then evicting")
    megabytes = (psutil.Process().memory_info().rss - before) / 1e6

    conversations = {length: driver.prompt(length) for length in (131_072, given.long_tokens)}
    for length, ids in conversations.items():
        driver.report(f"a new prompt of {length:,} tokens", driver.run(ids))
        driver.report("its next turn", driver.run(ids + driver.prompt(500)))
        driver.report("a branch from its middle", driver.run(ids[: len(ids) // 8 * 4] + driver.prompt(500)))
    if given.hicache_ratio:
        driver.fill(device_tokens, given.short_tokens)
        driver.report("filling the device again")
        for length, ids in conversations.items():
            driver.report(f"a turn after {length:,} tokens on the host", driver.run(ids + driver.prompt(500)))
    driver.flush()
    driver.report("a flush")
    print(f"the cache took {megabytes:.0f} MB; {gc.collect()} objects were left in cycles")


if __name__ == "__main__":
    main()
