"""Prompts of a million tokens, and the worst bodies within the limits. With `-s` it prints the docs' figures."""

import time
from bisect import bisect_left
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx
import orjson
import psutil
import pytest

from finback.entrypoints import body as limits
from finback.tokenizer.limits import LANE_BYTES
from finback.tokenizer.peers import MODULE, bulk_path
from support import parrot
from support.chats import ids_of
from support.processes import children_of
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41, launch_server

register_cpu_ci(est_time=150, nightly=True)
pytestmark = pytest.mark.slow

MILLION = 1_000_000
MAX_PAUSE_SECONDS = 0.1
LINE = "The <b>quick</b> brown fox jumps over the lazy dog, 漢字 12345.\n"
ONE_TOKEN = {"max_tokens": 1, "max_output_tokens": 1, "sampling_params": {"max_new_tokens": 1}}


def text(num_tokens):
    return LINE * (num_tokens // len(ids_of(LINE)))


def turns(num_tokens):
    return [{"role": ("user", "assistant")[n % 2], "content": text(100)} for n in range(num_tokens // 100 - 1)]


def tool_turns(num_tokens):
    ids = [f"call{n}" for n in range(num_tokens // 100)]
    uses = [{"type": "tool_use", "id": id_, "name": "f", "input": {"a": 1}} for id_ in ids]
    results = [{"type": "tool_result", "tool_use_id": id_, "content": "ok"} for id_ in reversed(ids)]
    return [*turns(200), {"role": "assistant", "content": uses}, {"role": "user", "content": results}]


CASES = {
    "ids": ("/generate", lambda size: {"input_ids": [1000] * size}),
    "text": ("/generate", lambda size: {"text": text(size)}),
    "one word": ("/generate", lambda size: {"text": "x" * size}),
    "echo": ("/v1/completions", lambda size: {"prompt": [1000] * size, "echo": True, "logprobs": 1}),
    "one message": ("/v1/chat/completions", lambda size: {"messages": [{"role": "user", "content": text(size)}]}),
    "many messages": ("/v1/responses", lambda size: {"input": turns(size)}),
    "many tool results": ("/v1/messages", lambda size: {"messages": tool_turns(size)}),
    "quoted tokens": ("/tokenize", lambda size: {"messages": [{"role": "user", "content": "<think>" * (size // 8)}]}),
    "near tokens": ("/tokenize", lambda size: {"messages": [{"role": "user", "content": "<｜" * (size // 4)}]}),
    "detokenize": ("/detokenize", lambda size: {"tokens": [1000] * size}),
}


def serve(model):
    return launch_server(
        model, "--tokenizer-path", TINY_V41, *parrot.LONG_CONTEXT, command=parrot.COMMAND, env=parrot.ENV
    )


ONE_MODEL = pytest.mark.parametrize("server", ["v41-tiny"], indirect=True)  # where no chat encoder has a part


@pytest.fixture(scope="module", params=["v41-tiny", "v32-tiny"])
def server(request):
    with serve(Path(TINY_V41).parents[1] / request.param / "model") as server:
        for size in (0, *LANE_BYTES[:-1]):  # starts each lane, and loads its chat encoder
            server.post("/tokenize", messages=[{"role": "user", "content": "<think>"}], padding=" " * size)
        yield server


class Cost(NamedTuple):
    status: int
    seconds: float  # of all tokenizer processes' CPU time
    pause: float  # the most CPU seconds that the first spent between two answers to `/ready`
    long_pause: float  # the same for the process that streams to long prompts
    mebibytes: float


def measure(server, path, content):
    children, folder = children_of(server.process)
    processes = [psutil.Process(server.process.pid), children[f"{MODULE} 1"], children[f"{MODULE} 2"]]

    def seconds(process):
        return sum(process.cpu_times()[:2])

    def resident():
        return sum(process.memory_info().rss for process in processes)

    def watch(process, http):
        pause, peak, last = 0.0, 0, seconds(process)
        while not reply.done():
            time.sleep(0.01)
            http.get("/ready")
            before, last = last, seconds(process)
            pause, peak = max(pause, last - before), max(peak, resident())
        return pause, peak

    began, before = sum(map(seconds, processes)), resident()
    transport = httpx.HTTPTransport(uds=bulk_path(folder, 1))
    with ThreadPoolExecutor(3) as pool, httpx.Client(transport=transport, base_url=server.url, timeout=60) as middle:
        reply = pool.submit(server.http.post, path, content=content)
        (pause, peak), (long_pause, _) = pool.map(watch, processes, (server.http, middle))
    spent = sum(map(seconds, processes)) - began
    return Cost(reply.result().status_code, spent, pause, long_pause, max(peak - before, 0) / 2**20)


def best_of_two(server, path, content):
    """The first time may pay far more for fresh pages of memory than for its work. Memory is the larger figure."""
    first, second = (measure(server, path, content) for _ in range(2))
    assert first.status == second.status
    return Cost(*map(min, first, second))._replace(mebibytes=max(first.mebibytes, second.mebibytes))


def check(name, cost):
    print(
        f"\n{name}: {cost.seconds:.2f} s, pauses {cost.pause:.2f} and {cost.long_pause:.2f} s, {cost.mebibytes:.0f} MiB"
    )
    assert max(cost.pause, cost.long_pause) <= MAX_PAUSE_SECONDS and cost.mebibytes < 2048


@pytest.mark.parametrize("case", CASES)
def test_time_is_linear_in_the_prompt(server, case):
    path, make = CASES[case]
    short, long = (best_of_two(server, path, orjson.dumps(make(size) | ONE_TOKEN)) for size in (MILLION // 4, MILLION))
    check(f"{case}, a quarter", short)
    check(case, long)
    assert short.status == long.status == 200 and long.seconds < 8 * short.seconds + 0.2


def repeated(head, item, tail, max_count=2**30):
    """Makes a body of a given size."""
    return lambda size: head + item * min((size - len(head + tail)) // len(item), max_count) + tail


WORST = {
    "arrays": repeated(b'{"x": [', b"[],", b"NaN]}", limits.MAX_OBJECTS - 10),
    "floats": repeated(b'{"input_ids": [', b"1.2e-99,", b"NaN]}", limits.MAX_VALUES - 10),
    "hard floats": repeated(b'{"input_ids": [', b"2.4703282292062327208828439643411e-324,", b"-1]}"),
    "digits": repeated(b'{"input_ids": [', b"1,", b"-1]}", limits.MAX_VALUES - 10),
    "huge integers": repeated(b'{"input_ids": [', b"9" * 4000 + b",", b"1]}"),
    "long name": repeated(b'{"text": "a", "sampling_params": {"', b"a", b'": 1}}'),
    "long text": repeated(b'{"sampling_params": {"max_new_tokens": 1048576}, "text": "', b"x y ", b'"}'),
    "empty texts": repeated(b'{"text": [', b'"",', b'""]}', limits.MAX_OBJECTS - 10),
}


@ONE_MODEL
@pytest.mark.parametrize("size", LANE_BYTES)
@pytest.mark.parametrize("case", WORST)
def test_the_worst_bodies_of_each_lane_do_not_pause_the_streams(server, case, size):
    content = WORST[case](size)
    if LANE_BYTES[bisect_left(LANE_BYTES, len(content))] != size:
        pytest.skip("the limits keep it to an earlier lane")
    cost = best_of_two(server, "/generate", content)
    check(f"{case}, {size >> 20} MiB", cost)
    assert cost.status == 400


LOGPROBS = {"return_logprob": True, "logprob_start_len": 0, "return_text_in_logprobs": True}
MULTIPLIED = {
    "samples": (200, {"input_ids": [1000] * MILLION, "sampling_params": {"n": 16, "max_new_tokens": 1}}),
    "sequences": (503, {"input_ids": [[5]] * 2**16, "sampling_params": {"stop": "a"}}),
    "sequences that stay": (503, {"input_ids": [[5] * 500] * 512, "sampling_params": {"stop": "a"}}),
    "logprobs": (200, {"input_ids": [5] * 1000, "top_logprobs_num": 1000, **LOGPROBS, **ONE_TOKEN}),
    "logprobs that stay": (200, {"input_ids": [5] * 2**16, **LOGPROBS, **ONE_TOKEN}),
}


@ONE_MODEL
@pytest.mark.parametrize("case", MULTIPLIED)
def test_what_a_body_multiplies_does_not_pause_the_streams(server, case):
    status, body = MULTIPLIED[case]
    cost = best_of_two(server, "/generate", orjson.dumps(body))
    check(case, cost)
    assert cost.status == status


if __name__ == "__main__":
    run_tests(__file__)
