"""A server of several tokenizer processes acts as one, and so do the bulk processes behind them."""

import asyncio
import json
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from finback.config import resolve_config
from finback.tokenizer import children, limits
from finback.tokenizer.client import SchedulerClient
from finback.tokenizer.input_processor import read_request
from finback.tokenizer.ledger import Ledger
from finback.tokenizer.manager import TokenizerManager
from finback.tokenizer.peers import MODULE
from support import counter, parrot
from support.processes import assert_nothing_left, children_of, frozen
from support.register import register_cpu_ci, run_tests
from support.routes import ASK, PROMPTS, events_of, request_to
from support.server import TINY_V41, launch, launch_server, wait_until

register_cpu_ci(est_time=15)

ADMIN = {"Authorization": "Bearer admin"}
LARGE = {"padding": " " * limits.LANE_BYTES[0]}
ENDLESS = 1_000_000


def serve(*flags, model=TINY_V41):
    flags = (*parrot.LONG_CONTEXT, "--tokenizer-worker-num", 2, *flags)
    return launch_server(model, *flags, command=parrot.COMMAND, env=parrot.ENV)


def process_at(server, index):
    return children_of(server.process)[0][f"{MODULE} {index}"] if index else psutil.Process(server.process.pid)


@contextmanager
def client_of(server, index):
    """Keeps one connection, which the kernel gave to that process."""
    process = process_at(server, index)
    for _ in range(100):
        with httpx.Client(
            base_url=server.url, timeout=60, trust_env=False, limits=httpx.Limits(keepalive_expiry=None)
        ) as http:
            address = http.get("/model_info").extensions["network_stream"].get_extra_info("client_addr")
            if any(connection.raddr == address for connection in process.net_connections()):
                yield http
                return
    pytest.fail(f"process {index} takes no connections")


@contextmanager
def streaming(server, index, length=ENDLESS, **fields):
    """Yields a function that reads the remaining events of a stream that has begun."""
    body = request_to("/v1/completions", length, {"stream": True, **fields})
    with client_of(server, index) as http, http.stream("POST", "/v1/completions", json=body) as reply:
        pieces = reply.iter_bytes()
        first = next(pieces)
        yield lambda: events_of(first + b"".join(pieces))


@pytest.fixture(scope="module")
def server():
    with serve("--admin-api-key", "admin") as server:
        yield server
        assert not server.remarks()


@pytest.fixture
def clients(server):
    with client_of(server, 0) as first, client_of(server, 1) as second:
        yield first, second
    wait_until(lambda: not server.state()["running"])


def test_each_process_has_its_own_seeds(server, clients):
    seeds = set()
    for http in clients * 2:
        assert http.post("/generate", json=request_to("/generate", 2)).json()["output_ids"] == [50, 50]
        seeds.add(server.state()["last"]["sampling"]["seed"])
    assert len(seeds) == 4


@pytest.mark.parametrize(("holder", "padding"), [(0, {}), (1, {}), (1, LARGE)])
def test_an_open_request_is_known_everywhere(server, clients, holder, padding):
    other, again = clients[1 - holder], request_to("/generate", 1, {"rid": "mine"})
    with streaming(server, holder, rid="mine", **padding) as rest:
        refusal = other.post("/generate", json=again)
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "rid")
        began = time.monotonic()
        assert other.post("/flush_cache", headers=ADMIN).status_code == 400 and time.monotonic() - began < 4
        assert other.get("/health").status_code == 200
        assert other.post("/abort_request", json={"rid": "mine"}, headers=ADMIN).status_code == 200
        assert rest()[-1]["choices"][0]["finish_reason"] == "abort"
    assert other.post("/flush_cache", headers=ADMIN).status_code == 200
    assert {http.post("/generate", json=again).status_code for http in clients * 10} == {200}


def test_all_describe_the_same_launch(clients):
    first, second = (http.get("/server_info").json() for http in clients)
    assert (
        first == second and first["tokenizer_worker_num"] == 2 and "--tokenizer-worker-num 2" in first["launch_command"]
    )


def test_a_profile_is_the_servers(clients):
    assert clients[0].post("/start_profile", headers=ADMIN).status_code == 200
    assert "trace.json" in clients[1].post("/stop_profile", headers=ADMIN).text


def test_the_queue_is_the_servers(server, clients):
    """This test takes the place of the last bulk process, and holds all but two sequences."""
    ledger, room = Ledger(children_of(server.process)[1], 5, 6), limits.SERVER_SEQUENCES
    ledger.add(room.unit, room.size - 2)
    try:
        with streaming(server, 0):
            assert "the queue is full" in clients[1].post("/generate", json=request_to("/generate", 1, n=2)).text
            assert clients[1].post("/generate", json=request_to("/generate", 1)).status_code == 200
    finally:
        ledger.add(room.unit, 2 - room.size)
    wait_until(lambda: not ledger.total(room.unit) and not ledger.total(limits.SERVER_BYTES.unit))


@pytest.mark.parametrize("path", PROMPTS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_large_body_gets_the_reply_of_a_small_one(server, clients, path, stream):
    def answer(fields):
        headers = {"x-request-id": "same", "origin": "http://localhost"}
        reply = clients[1].post(path, json=request_to(path, 3, {"stream": stream, **fields}), headers=headers)
        shown = sorted(pair for pair in reply.headers.multi_items() if pair[0] not in ("date", "content-length"))
        content = events_of(reply.content) if stream and reply.status_code == 200 else reply.json()
        return reply.status_code, shown, json.loads(json.dumps(content), object_hook=without_ids)

    assert answer(LARGE) == answer({}) and answer({})[0] == 200
    assert answer(LARGE | {"rid": 5}) == answer({"rid": 5}) and answer({"rid": 5})[0] == 400
    assert f"{MODULE} 3" in children_of(server.process)[0]


def without_ids(fields):
    unique = ("id", "item_id", "created", "created_at", "e2e_latency", "signature")
    return {name: value for name, value in fields.items() if name not in unique}


def test_a_small_body_with_a_large_reply_goes_to_the_last_lane(server, clients):
    fields = {"input_ids": [50] * 1000, "return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 70}
    meta = clients[0].post("/generate", json=request_to("/generate", 1, fields)).json()["meta_info"]
    assert [len(top or ()) for top in meta["input_top_logprobs"]] == [0] + [70] * 999
    assert f"{MODULE} 4" in children_of(server.process)[0]


def test_a_client_that_leaves_a_bulk_process_frees_its_work(server):
    with streaming(server, 1, **LARGE):
        assert server.state()["running"] == 1
    wait_until(lambda: not server.state()["running"])
    server.await_log(r"from 127\.0\.0\.1 failed with 408")


def test_http_1_0_streams_without_chunks(server):
    body, url = json.dumps(request_to("/generate", 20, {"stream": True})).encode(), server.http.base_url
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(b"POST /generate HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        content = connection.makefile("rb").read().partition(b"\r\n\r\n")[2]
    assert len(events_of(content)) == 20 and b"\r" not in content


def test_another_server_cannot_join_the_port(server):
    flags = "--tokenizer-worker-num", 2, "--port", server.http.base_url.port
    with launch(TINY_V41, *flags, command=parrot.COMMAND, env=parrot.ENV) as second:
        assert second.process.wait(60) == 1 and "choose another --port" in second.log()


def test_streams_go_on_when_a_process_starts(monkeypatch):
    """Outputs are waiting as the scheduler is told of it, and that send takes the signal of their arrival."""
    monkeypatch.setattr(children, "MODULES", parrot.MODULES)
    config = resolve_config(model_path=TINY_V41, skip_tokenizer_init=True)

    async def run():
        processes = children.ChildProcesses(config)
        with closing(SchedulerClient(processes, 300)) as client:
            manager = await TokenizerManager.start(config, client)
            job = await manager.submit(read_request(request_to("/generate", 100, {"stream": True})))
            await job.take()
            await asyncio.sleep(0)
            time.sleep(0.1)
            client.attach(1)
            assert await asyncio.wait_for(job.take(), 10)

    asyncio.run(run())


def samples_of(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return {each.name: each.value for each in samples if each.labels.get("endpoint") in (None, "/generate")}


def test_the_real_scheduler_serves_all_and_the_metrics_add_up():
    flags = "--tokenizer-worker-num", 2, "--enable-metrics"
    with launch_server(TINY_V41, *flags, command=counter.COMMAND, env=parrot.ENV) as server, ExitStack() as stack:
        clients = [stack.enter_context(client_of(server, index)) for index in (0, 1, 1)]
        bodies = [
            request_to("/generate", 50, {"input_ids": [50 + n] * 10} | pad) for n, pad in enumerate([{}, {}, LARGE])
        ]
        with ThreadPoolExecutor(3) as pool:
            replies = list(pool.map(lambda http, body: http.post("/generate", json=body).json(), clients, bodies))
        assert [reply["output_ids"] for reply in replies] == [[counter.FIRST_TOKEN] * 50] * 3
        expected = {
            "sglang:generation_tokens_total": 150,
            "sglang:prompt_tokens_total": 30,
            "sglang:time_to_first_token_seconds_count": 3,
            "sglang:inter_token_latency_seconds_count": 147,
            "sglang:http_requests_total": 3,
        }
        for http in clients:
            assert expected.items() <= samples_of(http).items()
        with frozen(process_at(server, 1)):
            assert expected.items() <= samples_of(clients[0]).items()


def test_sigterm_drains_every_process():
    with serve() as server, client_of(server, 1) as idle:
        with streaming(server, 1, rid="a") as small, streaming(server, 0, rid="b", **LARGE) as large:
            started, folder = children_of(server.process)
            server.process.send_signal(signal.SIGTERM)
            server.await_log("Draining: 2 open requests")
            assert idle.get("/ready").status_code == 503
            for rid, rest in (("a", small), ("b", large)):
                assert idle.post("/abort_request", json={"rid": rid}).status_code == 200
                assert rest()[-1]["choices"][0]["finish_reason"] == "abort"
        assert server.process.wait(30) == 0
        assert_nothing_left(started, folder)


@pytest.mark.parametrize(
    ("victim", "cause"),
    [
        (f"{MODULE} 2", "tokenizer process 2 was killed"),
        pytest.param("support.parrot", "scheduler was killed", marks=pytest.mark.slow),
    ],
)
def test_a_dead_process_ends_the_server(victim, cause):
    with serve() as server, streaming(server, 1) as rest:
        with client_of(server, 0) as http:
            assert http.post("/generate", json=request_to("/generate", 1, LARGE)).status_code == 200
        started, folder = children_of(server.process)
        started[victim].kill()
        assert cause in rest()[-1]["error"]["message"]
        assert server.process.wait(30) == 1 and cause in server.log().splitlines()[-1]
        assert_nothing_left(started, folder)


@pytest.mark.slow
def test_a_frozen_process_is_unhealthy_and_then_ends_the_server():
    with serve("--watchdog-timeout", 25) as server, client_of(server, 0) as http:
        process_at(server, 1).suspend()
        assert http.get("/health").status_code == 503
        assert server.process.wait(30) == 1 and "tokenizer process 1 was frozen" in server.log()


@pytest.mark.slow
def test_a_bulk_process_reads_the_files_as_they_were_at_start_up(tmp_path):
    (template := tmp_path / "chat.jinja").write_text("Say {{ messages[0].content }}")
    shutil.copy(f"{TINY_V41}/tokenizer.json", tmp_path)
    with serve("--chat-template", template, "--tokenizer-path", tmp_path) as server:
        template.write_text("Changed {{ messages[0].content }}")
        (tmp_path / "tokenizer.json").unlink()
        assert server.post("/tokenize", messages=ASK, **LARGE) == server.post("/tokenize", messages=ASK)


if __name__ == "__main__":
    run_tests(__file__)
