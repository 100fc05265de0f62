"""Times a decode step and a prefill as a client sees them, on a finback or an SGLang server."""

import asyncio
import statistics
import time
from itertools import pairwise

import numpy as np

from finback.bench.loads import Shape
from finback.bench.presets import DECODE_CONTEXT, Workload
from finback.bench.remote import Json, Remote, ServerError
from finback.bench.timing import GREEDY, STEPS_PER_SAMPLE
from finback.bench.traffic import trace_request

NUM_SAMPLES = 9
IDLE_SECONDS = 0.1  # between prefills, so that an overlapped scheduler has nothing in flight
SPARE_SAMPLES = 4


async def warm_up(server: Remote, chunk_tokens: int, shape: Shape) -> None:
    """SGLang compiles some kernels, and captures some graphs, at the first batch of each size."""
    await trace_request(server, 2, _prompts(1, chunk_tokens, shape.vocab_size)[0])
    for length in (shape.input_len, DECODE_CONTEXT):
        for count in range(1, chunk_tokens // length + 1):
            body = {"input_ids": _prompts(count, length, shape.vocab_size)}
            await server.call("/generate", body | {"sampling_params": GREEDY | {"max_new_tokens": 2}})


async def time_step(server: Remote, workload: Workload, vocab_size: int) -> Json:
    if not workload.num_decoding:
        return _row(await _prefill(server, _prompts(1 + NUM_SAMPLES, workload.num_tokens, vocab_size)))
    row = _row(await _decode(server, _prompts(workload.num_decoding, workload.num_tokens, vocab_size)))
    state = (await server.call("/server_info"))["internal_states"][0]
    if "experts_hit" in state:  # finback's are in `finback bench model`
        row["experts_hit"] = state["experts_hit"].get(str(workload.num_decoding))
    return row


def _row(seconds: list[float]) -> Json:
    return {"ms": statistics.median(seconds) * 1e3, "samples_ms": [round(sample * 1e3, 3) for sample in seconds]}


def _prompts(count: int, length: int, vocab_size: int) -> list[list[int]]:
    """Fresh ones, so that nothing hits the prefix cache."""
    return np.random.default_rng().integers(vocab_size, size=(count, length)).tolist()


async def _prefill(server: Remote, prompts: list[list[int]]) -> list[float]:
    """A sample runs from sending a request to its first token. The first prompt only warms the server up."""
    seconds = []
    for prompt in prompts:
        await asyncio.sleep(IDLE_SECONDS)
        seconds.append((await trace_request(server, 1, prompt)).first_token)
    return seconds[1:]


async def _decode(server: Remote, prompts: list[list[int]]) -> list[float]:
    """A sample is the mean of several steps, after the last request has begun and before the first has ended."""
    head_start = 2 * len(prompts)  # the first request may decode while the others are prefilled
    output_len = head_start + (NUM_SAMPLES + SPARE_SAMPLES) * STEPS_PER_SAMPLE
    streams = await asyncio.gather(*(_arrivals(server, prompt, output_len) for prompt in prompts))
    latest, first_end = max(streams), min(stream[-1][0] for stream in streams)
    steady = [(now, count) for now, count in latest[2:] if now < first_end]
    seconds = [(end - start) / (done - begun) for (start, begun), (end, done) in pairwise(steady)]
    if not seconds:
        raise ServerError("the requests did not all run at once; raise --max-running-requests or --max-total-tokens")
    return seconds


async def _arrivals(server: Remote, prompt: list[int], output_len: int) -> list[tuple[float, int]]:
    """The time at which each count of tokens was first seen."""
    sampling = GREEDY | {"max_new_tokens": output_len, "stream_interval": STEPS_PER_SAMPLE}
    times: dict[int, float] = {}
    async for event in server.stream("/generate", {"input_ids": prompt, "sampling_params": sampling, "stream": True}):
        times.setdefault(event["meta_info"]["completion_tokens"], time.perf_counter())
    if output_len not in times:
        raise ServerError(f"a request ended after {max(times, default=0)} of its {output_len} tokens")
    return [(now, count) for count, now in times.items() if count]
