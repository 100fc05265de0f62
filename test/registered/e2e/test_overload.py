"""A real scheduler behind HTTP, with stand-in workers: oversized requests, a full queue, disconnects and health."""

import asyncio
import json
import socket
from contextlib import ExitStack, closing

import psutil
import pytest

from finback.config import resolve_config
from finback.tokenizer import children, health
from finback.tokenizer.client import SchedulerClient
from finback.tokenizer.input_processor import GenerateRequest
from finback.tokenizer.manager import TokenizerManager
from support import counter, parrot
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41, launch_server, wait_until

register_cpu_ci(est_time=10)

POOL_TOKENS = 1024 * 16
# A step takes 2 ms or more, so these keep a row for half a minute.
ENDLESS = {"max_new_tokens": 15_000, "ignore_eos": True}
LONG_PROMPT = [5] * 15_000
FLAGS = {
    "device": "cpu",
    "page_size": 16,
    "chunked_prefill_size": 1,
    "json_model_override_args": '{"max_position_embeddings": 100000}',
}


@pytest.fixture(scope="module")
def server():
    flags = {**FLAGS, "max_running_requests": 2, "max_queued_requests": 2, "log_level": "info"}
    arguments = [word for name, value in flags.items() for word in ("--" + name.replace("_", "-"), value)]
    with launch_server(TINY_V41, *arguments, command=counter.COMMAND, env=parrot.ENV) as server:
        yield server
        assert server.remarks() == []


@pytest.fixture(autouse=True)
def ends_clean(request):
    yield
    if "server" in request.fixturenames:
        server = request.getfixturevalue("server")
        assert server.http.post("/flush_cache?timeout=10").status_code == 200
        assert all(pool["free"] == pool["size"] for pool in server.state()["pools"].values())


def send(server, **body):
    """Returns the connection, without reading from it."""
    content = json.dumps({"input_ids": [5], "sampling_params": ENDLESS, **body}).encode()
    connection = socket.create_connection((server.http.base_url.host, server.http.base_url.port))
    connection.sendall(b"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(content), content))
    return connection


def await_requests(server, running, waiting):
    wait_until(lambda: [server.state()[f"num_{how}_reqs"] for how in ("running", "waiting")] == [running, waiting], 10)


def test_a_prompt_larger_than_the_pool_is_refused_and_blocks_nobody(server):
    with send(server):
        reply = server.http.post("/generate", json={"input_ids": [5] * (POOL_TOKENS + 1)})
        assert reply.status_code == 400 and "cache size" in reply.text
        assert len(server.generate(input_ids=[5], sampling_params={"max_new_tokens": 3})["output_ids"]) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_ends_queued_prefilling_and_decoding_requests(server, stream):
    with send(server, stream=stream):
        await_requests(server, 1, 0)
        with send(server, input_ids=LONG_PROMPT, sampling_params={}, stream=stream):
            await_requests(server, 2, 0)
            with send(server, sampling_params=ENDLESS | {"n": 2}, stream=stream):
                await_requests(server, 2, 2)
            await_requests(server, 2, 0)
        await_requests(server, 1, 0)
    await_requests(server, 0, 0)


def test_overflow_gets_one_503_and_aborted_clients_one_ending(server):
    with ExitStack() as stack:
        crowd = stack.enter_context(closing(server.stream(input_ids=[5], sampling_params=ENDLESS | {"n": 4})))
        next(crowd)
        await_requests(server, 2, 2)
        assert server.http.post("/generate", json={"input_ids": [5]}).status_code == 503
        assert [event["error"]["code"] for event in server.stream(input_ids=[5])] == [503]
        assert server.http.get("/health").status_code == 200
        server.http.post("/abort_request", json={"abort_all": True})
        endings = [(event["index"], end["type"]) for event in crowd if (end := event["meta_info"]["finish_reason"])]
    assert sorted(endings) == [(index, "abort") for index in range(4)]


def test_health_follows_each_groups_steps(monkeypatch):
    async def check(manager, frozen):
        async def is_healthy(seconds):
            monkeypatch.setattr(health, "HEALTH_SECONDS", seconds)
            return await manager.is_healthy()

        assert await is_healthy(20)
        # Every row prefills, so there is no token for half a minute, and no room for the probe.
        request = GenerateRequest(input_ids=[LONG_PROMPT] * 2, routed_dp_rank=[0, 1])
        job = await manager.submit(request)
        assert await is_healthy(20) and not job.num_unread
        manager.client.cancel(job)

        await manager.submit(GenerateRequest(input_ids=[[5]] * 2, sampling_params=ENDLESS, routed_dp_rank=[0, 1]))
        frozen.suspend()
        await asyncio.sleep(0.3)  # for results that are on their way
        assert not await is_healthy(0.5)
        frozen.resume()
        assert await is_healthy(20)

    async def serve():
        config = resolve_config(model_path=TINY_V41, dp_size=2, max_running_requests=1, **FLAGS)
        before = set(psutil.Process().children())
        with closing(SchedulerClient(children.ChildProcesses(config), config.watchdog_timeout)) as client:
            manager = await TokenizerManager.start(config, client)
            (frozen,) = (child for child in set(psutil.Process().children()) - before if child.cmdline()[-1] == "1")
            await check(manager, frozen)

    monkeypatch.setitem(children.MODULES, "worker", "support.counter")
    asyncio.run(serve())


if __name__ == "__main__":
    run_tests(__file__)
