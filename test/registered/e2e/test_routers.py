"""What routers see of a server, and the real ones in front of two. The workers answer with their rank."""

import itertools
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import orjson
import pytest
import zmq

from support import counter, parrot
from support.fleet import free_port, launch_router
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41, launch, launch_server, wait_until
from support.simulation import prompt
from support.subscriber import Index, sglang_hashes

register_cpu_ci(est_time=12)

ROUTERS = ["sglang_router", "smg"]
PAGE = 16
FLAGS = "--dp", 2, "--page-size", PAGE, "--device", "cpu", "--json-model-override-args", parrot.LONG_MODEL
AS_COUNTER = {"command": counter.COMMAND, "env": parrot.ENV}


def serving(*flags):
    return launch_server(TINY_V41, *FLAGS, *flags, **AS_COUNTER)


def request(max_new_tokens=1, **fields):
    return {"sampling_params": {"max_new_tokens": max_new_tokens, "ignore_eos": True}, **fields}


def loads(server, **query):
    return server.http.get("/v1/loads", params=query).raise_for_status().json()["loads"]


@pytest.fixture(scope="module")
def servers():
    with serving("--max-running-requests", 4) as second:
        port, replay_port = free_port(), free_port()
        events = {"publisher": "zmq", "topic": "kv@pod@model", "bind": True, "endpoint": f"tcp://127.0.0.1:{port}"}
        events["replay_endpoint"] = f"tcp://127.0.0.1:{replay_port}"
        with serving("--kv-events-config", orjson.dumps(events).decode()) as first:
            yield first, second


def test_loads(servers):
    server, length = servers[1], 10 * PAGE
    with ExitStack() as streams:
        events = server.stream(**request(3000, input_ids=[prompt(0, length)] * 6, routed_dp_rank=1))
        next(streams.enter_context(closing(events)))
        wait_until(lambda: loads(server)[1]["num_running_reqs"] == 4)
        idle, busy = loads(server)
        assert (idle["num_total_reqs"], idle["num_total_tokens"], idle["token_usage"]) == (0, 0, 0)
        assert (busy["dp_rank"], busy["num_waiting_reqs"], busy["utilization"]) == (1, 2, 1)
        assert busy["num_total_tokens"] - busy["num_used_tokens"] == 2 * length <= busy["num_waiting_uncached_tokens"]
        assert busy["token_usage"] >= busy["num_used_tokens"] / busy["max_total_num_tokens"] > 0
        assert (busy["queues"], busy["memory"]["weight_gb"]) == ({"waiting": 2, "retracted": 0}, 3)
        (core,) = loads(server, dp_rank=1, include="core,lora")
        assert set(busy) - set(core) == {"memory", "queues"}
        assert 'sglang_queues_waiting{dp_rank="1"} 2\n' in server.http.get("/v1/loads?format=prometheus").text
        assert [entry["num_reqs"] for entry in server.http.get("/get_load").json()] == [0, 6]
    wait_until(lambda: not loads(server)[1]["num_total_tokens"])
    for name in ("dp_rank", "include", "format"):
        reply = server.http.get("/v1/loads", params={name: 2})
        assert reply.status_code == 400 and name in reply.text


def test_a_subscriber_rebuilds_the_cache_through_evictions_and_flushes(servers):
    server, index, numbers = servers[0], Index(), itertools.count()
    found = server.http.get("/server_info").json()["kv_events"]
    assert (found["block_size"], found["dp_size"]) == (PAGE, 2)

    def hit(ids, **fields):
        return server.generate(**request(input_ids=ids, routed_dp_rank=1, **fields))["meta_info"]["cached_tokens"]

    def apply(topic, number, batch):
        assert (topic, int.from_bytes(number), index.apply_batch(batch)) == (b"kv@pod@model", next(numbers), 1)

    def is_rebuilt():
        pool = server.http.get("/server_info").json()["internal_states"][1]["pools"]["main"]
        while live.poll(50):
            apply(*live.recv_multipart())
        return len(index.blocks) == pool["size"] - pool["free"] == pool["evictable"]

    with zmq.Context() as context, context.socket(zmq.SUB) as live, context.socket(zmq.DEALER) as replay:
        live.subscribe("kv@")
        live.connect(f"tcp://{found['endpoint_host']}:{found['endpoint_port_base'] + 1}")
        wait_until(lambda: server.http.post("/flush_cache") and live.poll(200))  # the subscription has arrived
        hit(prompt(0, 100))
        while live.poll(200):
            live.recv_multipart()  # which are lost, and replayed
        replay.rcvtimeo = 20_000
        replay.connect(f"tcp://{found['endpoint_host']}:{found['replay_endpoint_port_base'] + 1}")
        replay.send_multipart([b"", b"nonsense", b"too"])
        replay.send_multipart([b"", bytes(8)])
        while (frames := replay.recv_multipart()) != [b"", b"", b"\xff" * 8, b""]:
            apply(*frames[1:])
        assert list(index.blocks) == sglang_hashes(prompt(0, 100), PAGE)

        prompts = [prompt(seed, 300 * PAGE + 1) for seed in range(1, 5)]  # the pool has 1,024 pages
        for ids in prompts:
            hit(ids)
        wait_until(is_rebuilt)
        overlaps = [index.overlap(ids, PAGE) for ids in prompts]
        assert index.overlap(prompt(0, 100), PAGE) == 0 < overlaps[0] < overlaps[1] == 300 * PAGE
        assert 0 <= overlaps[0] - hit(prompts[0]) <= server.state()["window_checkpoint_tokens"]

        assert server.http.post("/flush_cache").status_code == 200
        hit(prompt(0, 100), cache_salt="pepper")
        wait_until(is_rebuilt)
        assert [index.overlap(prompt(0, 100), PAGE, salt) for salt in (None, "pepper")] == [0, 96]


def test_a_busy_port_for_events_ends_the_launch(servers):
    port = servers[0].http.get("/server_info").json()["kv_events"]["endpoint_port_base"]
    events = orjson.dumps({"publisher": "zmq", "bind": True, "endpoint": f"tcp://127.0.0.1:{port}"}).decode()
    with launch(TINY_V41, *FLAGS, "--kv-events-config", events, **AS_COUNTER) as other:
        assert other.process.wait(60) == 1 and "Address already in use" in other.log().splitlines()[-1]


def routing(package, servers, *flags, num_workers=2):
    urls = [server.url for server in servers]
    return launch_router("--worker-urls", *urls, *flags, package=package, num_workers=num_workers)


def output_counts(servers):
    infos = (server.http.get("/server_info").json() for server in servers)
    return [state["num_tokens"]["decode"] for info in infos for state in info["internal_states"]]


@pytest.mark.parametrize("package", ROUTERS)
def test_a_cache_aware_router_sends_later_turns_to_the_group_that_has_them(servers, package):
    """It is DP-aware too, so the servers do not choose the group."""
    for server in servers:
        assert server.http.post("/flush_cache", params={"timeout": 20}).status_code == 200
    histories = [" ".join(map(str, prompt(seed, 120))) for seed in range(8)]
    with routing(package, servers, "--policy", "cache_aware", "--dp-aware", num_workers=4) as router:
        before = output_counts(servers)
        with ThreadPoolExecutor(len(histories)) as threads:  # an idle fleet may send every new prompt to one group
            firsts = list(threads.map(lambda text: router.generate(**request(150, text=text))["meta_info"], histories))
        counts = [now - then for now, then in zip(output_counts(servers), before, strict=True)]
        assert sum(counts[:2]) and sum(counts[2:])
        for text, first in zip(histories, firsts, strict=True):
            second = router.generate(**request(text=text + " and then" * 10))["meta_info"]
            assert second["dp_rank"] == first["dp_rank"] and second["cached_tokens"] > first["prompt_tokens"] // 2


@pytest.mark.parametrize("package", ROUTERS)
def test_a_dp_aware_router_reaches_every_group(servers, package):
    with routing(package, servers, "--policy", "round_robin", "--dp-aware", num_workers=4) as router:
        before = output_counts(servers)
        for _ in range(8):  # one prefix, which a server by itself would keep in one group
            router.post("/v1/completions", model=TINY_V41, prompt="Hi there " * 50, max_tokens=20, ignore_eos=True)
        counts = [now - then for now, then in zip(output_counts(servers), before, strict=True)]
        assert [count // 20 for count in counts] == [2] * 4  # a health check of the router's may add a token


@pytest.mark.parametrize(
    ("package", "entries", "figure"), [("sglang_router", "workers", "load"), ("smg", "loads", "num_used_tokens")]
)
def test_a_router_reads_the_loads(servers, package, entries, figure):
    def tokens_seen():
        seen = router.http.get("/get_loads").json()[entries]
        return [sum(each[figure] for each in seen if each["worker"] == server.url) for server in servers]

    flags = ("--load-monitor-interval", 1) if package == "smg" else ()
    with (
        routing(package, servers, "--policy", "power_of_two", *flags) as router,
        closing(servers[1].stream(**request(10_000, input_ids=prompt(0, 1000)))) as stream,
    ):
        next(stream)
        wait_until(lambda: tokens_seen()[1] >= 1000)
        assert tokens_seen()[0] == 0


@contextmanager
def streaming(router, num_clients=2, num_tokens=500):
    """Clients that send one long stream after another. Each must be whole."""
    is_over = threading.Event()

    def client(number):
        while not is_over.is_set():
            *_, last = router.stream(**request(num_tokens, text=f"{number} " * 50))
            assert len(last["output_ids"]) == num_tokens and last["meta_info"]["finish_reason"]["type"] == "length"

    def short_client():
        while not is_over.wait(0.05):
            assert len(router.generate(**request(2, text="Hi"))["output_ids"]) == 2

    with ThreadPoolExecutor(num_clients + 1) as threads:
        clients = [threads.submit(short_client), *(threads.submit(client, number) for number in range(num_clients))]
        try:
            yield
        finally:
            is_over.set()
        for each in clients:
            each.result()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "leaves_first"), [("sglang_router", True), ("smg", True), ("sglang_router", False)]
)
def test_a_rolling_restart_under_long_streams_loses_no_request(package, leaves_first):
    def workers():
        return {worker["url"]: worker for worker in router.http.get("/workers").json()["workers"]}

    def is_streaming(server):
        return any(load["num_used_tokens"] > 200 for load in loads(server))

    with ExitStack() as stack:
        servers = [stack.enter_context(serving()) for _ in range(2)]
        checks = "--health-check-interval-secs", 1, "--cb-timeout-duration-secs", 1
        router = stack.enter_context(
            routing(package, servers, "--policy", "cache_aware" if leaves_first else "round_robin", *checks)
        )
        with streaming(router):
            while servers:
                wait_until(lambda: any(map(is_streaming, servers)), 60)
                servers.remove(old := max(servers, key=is_streaming))
                if leaves_first:
                    router.http.delete(f"/workers/{workers()[old.url]['id']}").raise_for_status()
                    wait_until(lambda old=old: old.url not in workers(), 60)
                old.process.send_signal(signal.SIGTERM)
                assert old.process.wait(60) == 0
                new = stack.enter_context(serving("--port", old.url.rpartition(":")[2]))
                if leaves_first:
                    router.http.post("/workers", json={"url": new.url}).raise_for_status()
                wait_until(lambda new=new: workers().get(new.url, {}).get("is_healthy"), 60)
                time.sleep(0.5)


if __name__ == "__main__":
    run_tests(__file__)
