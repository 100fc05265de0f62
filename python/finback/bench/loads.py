"""The workloads of `finback bench traffic`: what streaming clients see while prompts arrive. SGLang serves them too."""

import asyncio
import statistics
import time
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from finback.bench.remote import Json, Remote, ServerError
from finback.bench.traffic import Spread, run_level, trace_request

BURST_ROUNDS = 2
STREAM_CONTEXT = 1024  # of the streams beside a long prompt
STREAM_OUTPUT = 16_384  # they are ended once it is in
NEW_TOKENS = 64  # after a cached prefix
NUM_SAMPLES = 9


@dataclass(frozen=True)
class Shape:
    input_len: int
    output_len: int
    vocab_size: int
    num_streams: int  # beside a long prompt


@dataclass(eq=False)
class Stream:
    """One request, which may still be open."""

    sent: float
    rid: str = field(default_factory=lambda: uuid.uuid4().hex)
    arrivals: list[tuple[float, int]] = field(default_factory=list)  # each event's time, and the tokens by then
    is_done: bool = False

    def gaps(self, start: float, stop: float) -> list[float]:
        """The seconds before each later token that came in this time. The tokens of one event share its gap."""
        gaps = []
        for (before, num_before), (now, count) in pairwise(self.arrivals):
            if start < now <= stop:
                gaps += [(now - before) / (count - num_before)] * (count - num_before)
        return gaps


class Clients:
    """Clients that stream until the measurement is over."""

    def __init__(self, server: Remote) -> None:
        self.streams: list[Stream] = []
        self.started: list[Stream] = []  # in order of their first tokens
        self._server = server
        self._tasks: list[asyncio.Task[None]] = []

    def start(self, client: Coroutine[Any, Any, None]) -> None:
        self._tasks.append(asyncio.create_task(client))

    async def stream(self, prompt: list[int], output_len: int) -> None:
        self.streams.append(stream := Stream(time.perf_counter()))
        sampling = {"max_new_tokens": output_len, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, "stream": True, "rid": stream.rid}
        count, meta = 0, {}
        async for event in self._server.stream("/generate", body):
            meta = event["meta_info"]
            if meta["completion_tokens"] > count:
                if not count:
                    self.started.append(stream)
                count = meta["completion_tokens"]
                stream.arrivals.append((time.perf_counter(), count))
        stream.is_done = True
        if count != output_len:
            raise ServerError(f"a request ended after {count} of its {output_len} tokens: {meta.get('finish_reason')}")

    async def wait_until(self, is_reached: Callable[[], bool]) -> None:
        """Raises the error of a client that fails first."""
        while not is_reached():
            await asyncio.sleep(0.01)
            self.check()

    def check(self) -> None:
        for task in self._tasks:
            if task.done():
                task.result()

    def gaps(self, start: float, stop: float) -> list[float]:
        return [gap for stream in self.streams for gap in stream.gaps(start, stop)]

    async def end(self) -> None:
        """SGLang takes seconds to notice that a client has left, so each request is aborted by name too."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        open_rids = (stream.rid for stream in self.streams if not stream.is_done)
        await asyncio.gather(*(self._server.post("/abort_request", {"rid": rid}) for rid in open_rids))


class Loads:
    """Each workload returns its figures by name, with times in milliseconds. No two runs send the same prompts."""

    def __init__(self, server: Remote, shape: Shape) -> None:
        self._server = server
        self._shape = shape
        self._random = np.random.default_rng()
        self._long_prompts: dict[int, tuple[list[int], float]] = {}  # by length, with the seconds that each took alone

    async def run(self, kind: str, size: int) -> Json:
        await trace_request(self._server, 2, self._prompt(16))  # once it ends, the last workload's steps have too
        workloads = {"traffic": self._steady, "burst": self._burst, "beside": self._beside, "cached": self._cached}
        return msgspec.to_builtins(await workloads[kind](size))

    async def _steady(self, num_clients: int) -> Json:
        """A closed loop that has run for long, so that its clients are out of step.

        Each client's first request only sets its phase: it has a cached prompt, and an output of a random length.
        The figures cover one turn of the loop, in which as many prompts are prefilled as there are clients.
        """
        shape, common = self._shape, self._prompt(self._shape.input_len - 1)
        await trace_request(self._server, 1, common + self._prompt(1))
        phases = np.random.default_rng(0).integers(1, shape.output_len + 1, num_clients).tolist()
        async with self._clients() as clients:

            async def client(first_output_len: int) -> None:
                await clients.stream(common + self._prompt(1), first_output_len)
                while True:
                    await clients.stream(self._prompt(shape.input_len), shape.output_len)

            for phase in phases:
                clients.start(client(phase))
            first = num_clients + num_clients // 4  # by when the prompts that queued behind the first ones are gone
            await clients.wait_until(lambda: len(clients.started) > first + num_clients)
        opening, *turn = clients.started[first : first + num_clients + 1]
        start, stop = opening.arrivals[0][0], turn[-1].arrivals[0][0]
        gaps = clients.gaps(start, stop)
        return {
            "output_tokens_per_second": (len(gaps) + sum(stream.arrivals[0][1] for stream in turn)) / (stop - start),
            "input_tokens_per_second": num_clients * shape.input_len / (stop - start),
            "itl_ms": Spread.of(gaps),
            "ttft_ms": Spread.of([stream.arrivals[0][0] - stream.sent for stream in turn]),
        }

    async def _burst(self, num_clients: int) -> Json:
        """A closed loop whose clients all start at once, timed from its first request to its last."""
        prompts = [self._prompt(self._shape.input_len) for _ in range(num_clients * BURST_ROUNDS)]
        level = msgspec.structs.asdict(await run_level(self._server, prompts, self._shape.output_len, num_clients))
        return {key: level[key] for key in ("output_tokens_per_second", "input_tokens_per_second", "itl_ms", "ttft_ms")}

    async def _beside(self, length: int) -> Json:
        """The gaps of the streams that decode while one long prompt is prefilled."""
        _, seconds_alone = await self._long_prompt(length)
        num_streams, prompt = self._shape.num_streams, self._prompt(length)
        async with self._clients() as clients:
            for _ in range(num_streams):
                clients.start(clients.stream(self._prompt(min(STREAM_CONTEXT, length)), min(STREAM_OUTPUT, length)))
            await clients.wait_until(lambda: len(clients.started) == num_streams)
            start = time.perf_counter()
            seconds = (await trace_request(self._server, 1, prompt)).first_token
            clients.check()
        return {
            "itl_ms": Spread.of(clients.gaps(start, start + seconds)),
            "ttft_ms": Spread.of([seconds]),
            "ttft_alone_ms": seconds_alone * 1e3,
            "slowdown": seconds / seconds_alone,
        }

    async def _cached(self, length: int) -> Json:
        """The TTFT of a few new tokens after a long prefix, on an idle server."""
        prefix, _ = await self._long_prompt(length)
        traces = [await trace_request(self._server, 1, prefix + self._prompt(NEW_TOKENS)) for _ in range(NUM_SAMPLES)]
        return {
            "ttft_ms": Spread.of([trace.first_token for trace in traces]),
            "cached_tokens": statistics.median_low(trace.num_cached_tokens for trace in traces),
        }

    async def _long_prompt(self, length: int) -> tuple[list[int], float]:
        if length not in self._long_prompts:
            prompt = self._prompt(length)
            self._long_prompts[length] = prompt, (await trace_request(self._server, 1, prompt)).first_token
        return self._long_prompts[length]

    def _prompt(self, length: int) -> list[int]:
        return self._random.integers(self._shape.vocab_size, size=length).tolist()

    @asynccontextmanager
    async def _clients(self) -> AsyncIterator[Clients]:
        clients = Clients(self._server)
        try:
            yield clients
        finally:
            await clients.end()
