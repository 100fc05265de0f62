"""A prefill server and a decode server behind SGLang's router: the goldens, every route, and what may go wrong."""

import json
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import psutil
import pytest

from finback.scheduler.handover.side import TICK_SECONDS
from support import oracle
from support.fleet import free_port, is_at_rest, launch_router, new_room
from support.processes import children_of, frozen
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41, Server, launch, wait_until

pytest.importorskip("nixl_cu13")
pytest.importorskip("sglang_router")

register_cpu_ci(est_time=30)

PAGE, TIMEOUT = 16, 4
FLAGS = (
    *("--device", "cpu", "--dtype", "float32", "--page-size", PAGE, "--max-total-tokens", 4096),
    *("--speculative-algorithm", "DSPARK", "--disaggregation-timeout", TIMEOUT, "--enable-metrics"),
)
GREEDY = {"temperature": 0, "ignore_eos": True}
ASK = [{"role": "user", "content": "Say something."}]
ROUTES = {
    "/generate": {"text": "Say something.", "sampling_params": GREEDY | {"max_new_tokens": 2}},
    "/v1/completions": {"prompt": ["Say", "Say something."], "echo": True, "logprobs": 1, "max_tokens": 2},
    "/v1/chat/completions": {"messages": ASK, "n": 2, "logprobs": True, "max_tokens": 2},
    "/v1/messages": {"messages": ASK, "max_tokens": 2},
    "/v1/responses": {"input": ASK, "max_output_tokens": 2},
}
ROUTED = list(ROUTES)[:3]  # sglang-router hands over no others


@dataclass
class Pair:
    prefill: Server
    decode: Server
    port: int

    def post(self, path, body, **decode_fields):
        """Both halves' responses, without a router."""
        body = body | new_room(self.port)
        with ThreadPoolExecutor(1) as thread:
            first = thread.submit(self.prefill.http.post, path, json=body)
            second = self.decode.http.post(path, json=body | decode_fields)
            return first.result(), second

    def assert_serves(self):
        _, reply = self.post("/generate", short_request(oracle.CASES["len46"]["input_ids"]))
        assert reply.json()["output_ids"] == oracle.golden("len46", True)["greedy_ids"][:1], reply.text


def start_prefill(port):
    mode = "--disaggregation-mode", "prefill", "--disaggregation-bootstrap-port", port
    return launch(TINY_V41, *FLAGS, *mode, "--chunked-prefill-size", 64, "--disaggregation-transfer-backend", "nixl")


def start_decode():
    return launch(TINY_V41, *FLAGS, "--disaggregation-mode", "decode")


@contextmanager
def routing(pair, package="sglang_router"):
    halves = "--prefill", pair.prefill.url, pair.port, "--decode", pair.decode.url
    with launch_router("--pd-disaggregation", *halves, package=package, num_workers=2) as router:
        yield router


@pytest.fixture(scope="module")
def running():
    port = free_port()
    with start_prefill(port) as first, start_decode() as second:  # noqa: SIM117
        with first.when_ready() as prefill, second.when_ready() as decode:
            yield Pair(prefill, decode, port)
            assert "Traceback" not in prefill.log() + decode.log()


@pytest.fixture
def pair(running):
    yield running
    for server in (running.prefill, running.decode):
        assert_at_rest(server)


@pytest.fixture(scope="module")
def router(running):
    with routing(running) as started:
        yield started


def info(server):
    return server.http.get("/server_info").json()


def assert_at_rest(server):
    wait_until(lambda: is_at_rest(info(server)), 3 * TIMEOUT)


def num_received(pair):
    return info(pair.decode)["disaggregation"]["num_pages"]["main"]


def num_computed(server):
    return server.state()["num_tokens"]["prefill_compute"]


def short_request(input_ids):
    return {"input_ids": input_ids, "sampling_params": GREEDY | {"max_new_tokens": 1}}


def random_ids(length):
    return np.random.default_rng().integers(3, 200, length).tolist()


def assert_fails(response, status, cause):
    assert response.status_code == status and cause in response.text, response.text


def content(text):
    """A reply or a stream, without what differs from one request to the next."""
    text = re.sub(r'[0-9a-f]{32}|("(created|\w+ed_at|e2e_latency|\w*cached?_\w*tokens)":)[-0-9.e]+', "", text)
    return re.sub(r"(\d\.\d)\d+(e-\d+)?", r"\1", text)


@pytest.mark.parametrize(("name", "is_scored"), [("len1", False), ("len46", True), ("len46", False), ("len203", False)])
def test_the_goldens_through_the_router(pair, router, name, is_scored):
    prompt, expected, before = (
        oracle.CASES[name]["input_ids"],
        oracle.golden(name, not is_scored),
        num_computed(pair.decode),
    )
    scoring = {"return_logprob": True, "top_logprobs_num": 2, "logprob_start_len": 0 if is_scored else -1}
    reply = router.generate(input_ids=prompt, sampling_params=GREEDY | {"max_new_tokens": 4}, **scoring)
    assert reply["output_ids"] == expected["greedy_ids"][:4]
    oracle.assert_exact(oracle.output_logprobs(reply), expected["greedy_logprobs"][:4], "output")
    if is_scored:
        oracle.assert_exact(oracle.prompt_logprobs(reply), expected["prompt_logprobs"], "prompt")
        assert len(reply["meta_info"]["input_top_logprobs"]) == len(prompt)
    assert num_computed(pair.decode) == before + 1 and pair.prefill.state()["num_tokens"]["decode"] <= 4  # its probes


@pytest.mark.parametrize("path", ROUTES)
def test_every_route_gives_the_reply_of_one_server(pair, router, path):
    body = {"model": "any", "temperature": 0} | ROUTES[path]
    whole, before = pair.decode.http.post(path, json=body), num_received(pair)
    assert pair.decode.http.post("/flush_cache?timeout=5").is_success
    responses = [router.http.post(path, json=body)] if path in ROUTED else pair.post(path, body)
    assert all(response.is_success for response in (whole, *responses)), [each.text for each in responses]
    assert content(responses[-1].text) == content(whole.text) and num_received(pair) > before


def test_a_stream_under_a_grammar(pair, router):
    params = {"regex": "[ab]{3}c", "temperature": 1, "max_new_tokens": 8}
    events = list(router.stream(text="Say", sampling_params=params, return_logprob=True, logprob_start_len=0))
    meta = events[-1]["meta_info"]
    assert re.fullmatch("[ab]{3}c", events[-1]["text"]) and len(meta["input_token_logprobs"]) == meta["prompt_tokens"]


def test_only_the_pages_that_are_lacking_move(pair, router):
    prompt, counts = random_ids(5 * PAGE + 3), [num_received(pair)]
    for ids in (prompt, prompt, prompt[: 2 * PAGE] + random_ids(PAGE + 1)):
        router.generate(**short_request(ids))
        counts.append(num_received(pair))
    assert np.diff(counts).tolist() == [6, 1, 1]


def test_the_metrics_name_each_side(pair):
    assert 'engine_type="prefill"' in pair.prefill.http.get("/metrics").text
    assert 'engine_type="decode"' in pair.decode.http.get("/metrics").text


def test_bad_halves_are_named(pair):
    request, room = short_request([5, 6]), new_room(pair.port)
    for response in pair.post("/generate", request, input_ids=[5, 7]):
        assert_fails(response, 400, "different prompts")
    cases = [
        ({"bootstrap_host": None}, 400, "bootstrap_host: is required"),
        ({"bootstrap_room": None}, 400, "bootstrap_room: is required"),
        ({"bootstrap_room": [1, 2]}, 400, "bootstrap_room: has 2 entries"),
        ({"bootstrap_host": "a;b"}, 400, "bootstrap_host"),
        ({"bootstrap_port": free_port()}, 503, "cannot be reached"),
    ]
    for fields, status, cause in cases:
        assert_fails(pair.decode.http.post("/generate", json=request | room | fields), status, cause)


@pytest.mark.parametrize("names", [("prefill", "decode"), ("decode", "prefill")])
def test_a_half_that_is_refused_ends_the_other_with_its_cause(pair, names):
    refusing, other = (getattr(pair, name) for name in names)
    body = short_request([[5, 6], [7]]) | new_room(pair.port)
    bad = body | {"sampling_params": {"top_k": 0}}
    assert_fails(refusing.http.post("/generate", json=bad), 400, "top_k")
    assert_fails(other.http.post("/generate", json=body), 400, f"{names[0]} server has refused the request: top_k")
    for server in (pair.decode, pair.prefill):  # which leaves the room free, as the first refusal has
        assert_fails(server.http.post("/generate", json=bad), 400, "top_k")
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(other.http.post, "/generate", json=body)
        time.sleep(2 * TICK_SECONDS)
        assert refusing.http.post("/generate", json=body).is_success and first.result().is_success


def test_a_half_that_is_alone_ends_and_holds_nothing(pair):
    bodies = [short_request(random_ids(40)) | new_room(pair.port) for _ in range(2)]
    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(pair.prefill.http.post, "/generate", json=bodies[0])
        second = threads.submit(pair.decode.http.post, "/generate", json=bodies[1])
        wait_until(lambda: info(pair.prefill)["disaggregation"]["num_open"] == 2)
        assert pair.decode.state()["num_running_reqs"] == pair.prefill.state()["num_running_reqs"] == 0
        for server, body in zip((pair.prefill, pair.decode), bodies, strict=True):
            assert_fails(server.http.post("/generate", json=body), 400, "bootstrap_room must differ")
        assert_fails(first.result(), 503, "No decode server asked")
        assert_fails(second.result(), 503, "did not reach the prefill server")


@contextmanager
def in_mid_transfer(pair):
    """Yields the two halves' futures once some of a long prompt's pages have come, and its prefill still runs."""
    body = short_request(random_ids(3000)) | new_room(pair.port) | {"rid": "long"}
    before, computed = num_received(pair), num_computed(pair.prefill)
    with ThreadPoolExecutor(2) as threads:
        futures = [threads.submit(server.http.post, "/generate", json=body) for server in (pair.prefill, pair.decode)]
        wait_until(lambda: num_received(pair) > before, 60)
        assert num_computed(pair.prefill) < computed + 2000
        yield futures


@contextmanager
def all_frozen(server):
    with ExitStack() as stack:
        for process in (psutil.Process(server.process.pid), *children_of(server.process)[0].values()):
            stack.enter_context(frozen(process))
        yield


def worker_of(server):
    return children_of(server.process)[0]["finback.worker 0"]


def test_an_abort_ends_both_halves(pair):
    with in_mid_transfer(pair) as futures:
        pair.decode.http.post("/abort_request", json={"rid": "long"})
        assert [future.result().json()["meta_info"]["finish_reason"]["type"] for future in futures] == ["abort"] * 2


@pytest.mark.parametrize("index", [0, 1], ids=["prefill", "decode"])
def test_a_frozen_server_costs_its_peer_one_request(pair, index):
    victim, survivor = (pair.prefill, pair.decode)[:: 1 - 2 * index]
    with in_mid_transfer(pair) as futures, all_frozen(victim):
        assert survivor.http.get("/health").is_success
        assert_fails(futures[1 - index].result(4 * TIMEOUT), 503, "--disaggregation-timeout")
        assert_at_rest(survivor)
    assert futures[index].result().status_code == 503
    pair.assert_serves()


@pytest.mark.slow
def test_a_read_that_ends_too_late_reaches_no_page(pair):
    """The decode rank gets parcels that it cannot read, since the prefill rank is frozen by then."""
    with in_mid_transfer(pair) as futures, ExitStack() as stack:
        with frozen(worker_of(pair.decode)):
            time.sleep(1)
            stack.enter_context(frozen(worker_of(pair.prefill)))
        assert_fails(futures[1].result(4 * TIMEOUT), 503, "its pages within --disaggregation-timeout")
        assert_at_rest(pair.decode)
    pair.assert_serves()


@pytest.mark.slow
@pytest.mark.parametrize("index", [0, 1], ids=["prefill", "decode"])
def test_a_killed_server_costs_its_peer_one_request(pair, index):
    port = pair.port if index else free_port()
    with start_decode() if index else start_prefill(port) as started, started.when_ready() as victim:
        doomed = Pair(pair.prefill, victim, port) if index else Pair(victim, pair.decode, port)
        with in_mid_transfer(doomed) as futures:
            for process in (*children_of(victim.process)[0].values(), victim.process):
                process.kill()
            assert futures[1 - index].result(4 * TIMEOUT).status_code == 503
    pair.assert_serves()


@pytest.mark.slow
def test_a_server_that_is_stopping_lets_no_half_wait(pair):
    with start_decode() as started, started.when_ready() as stopping:
        doomed = Pair(pair.prefill, stopping, pair.port)
        with in_mid_transfer(doomed) as futures, frozen(worker_of(stopping)):
            stopping.process.terminate()
            wait_until(lambda: stopping.http.post("/generate", json={}).status_code == 503)
            for response in doomed.post("/generate", short_request([5, 6])):
                assert_fails(response, 503, "the server is stopping")
        assert all(future.result().is_success for future in futures)


def test_a_retracted_half_is_prefilled_where_it_decodes(pair):
    body = short_request(oracle.CASES["len46"]["input_ids"]) | new_room(pair.port)
    pair.prefill.post("/pause_generation", mode="in_place")
    with ThreadPoolExecutor(2) as threads:
        futures = [threads.submit(server.http.post, "/generate", json=body) for server in (pair.prefill, pair.decode)]
        wait_until(lambda: pair.decode.state()["num_running_reqs"])
        pair.decode.post("/pause_generation", mode="retract")
        pair.decode.post("/continue_generation")
        first, second = (future.result() for future in futures)
    pair.prefill.post("/continue_generation")
    assert first.is_success and second.json()["output_ids"] == oracle.golden("len46", True)["greedy_ids"][:1]


def test_servers_whose_weights_differ_in_one_bit_refuse_each_other(pair, tmp_path):
    tuned = shutil.copytree(TINY_V41, tmp_path / "tuned")
    shard = tuned / json.loads((tuned / "model.safetensors.index.json").read_text())["weight_map"]["norm.weight"]
    data = bytearray(shard.read_bytes())
    data[-2] ^= 1
    shard.write_bytes(data)
    pair.decode.post("/update_weights_from_disk", model_path=str(tuned))
    for response in pair.post("/generate", short_request([5, 6])):
        assert_fails(response, 500, "differ in their weights (")
    pair.decode.post("/update_weights_from_disk", model_path=TINY_V41)
    pair.assert_serves()


def test_without_the_secret_nothing_listens_beyond_loopback(pair):
    pair.assert_serves()
    processes = [each for server in (pair.prefill, pair.decode) for each in children_of(server.process)[0].values()]
    listening = [each.laddr for process in processes for each in process.net_connections() if each.status == "LISTEN"]
    assert len(listening) > 1 and {address.ip for address in listening} == {"127.0.0.1"}


@pytest.mark.slow
def test_smg_hands_over_every_route(pair):
    with routing(pair, "smg") as router:
        for path, fields in ROUTES.items():
            before = info(pair.decode)["disaggregation"]["num_pages"]["window"]
            router.post(path, model=TINY_V41, **fields)
            assert info(pair.decode)["disaggregation"]["num_pages"]["window"] > before, path


if __name__ == "__main__":
    run_tests(__file__)
