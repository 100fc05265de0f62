"""A trainer pauses the server, releases its memory and updates its weights."""

import base64
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import pytest

from finback import Engine
from finback.entrypoints.access import training_access
from finback.errors import RequestError, ServingError
from finback.messages.tensors import pack
from support.checkpoints import read_tensors, unquantized, write_changed
from support.families import FAMILIES
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.runner import Driver, tiny_config
from support.server import launch_server
from support.trainer import start_trainer

register_cpu_ci(est_time=15)
register_cuda_ci(est_time=120)

FIRST, PROMPT = FAMILIES["v32"]["model_path"], list(range(5, 45))
SMALL = {"max_total_tokens": 2048, "max_running_requests": 4, "skip_tokenizer_init": True, "disable_self_test": True}


def asking(num_tokens=3):
    sampling = {"temperature": 0, "max_new_tokens": num_tokens, "ignore_eos": True}
    return {"input_ids": PROMPT, "sampling_params": sampling, "return_logprob": True}


def bits(reply):
    return [entry[:2] for entry in reply["meta_info"]["output_token_logprobs"]]


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    return write_changed(FIRST, tmp_path_factory.mktemp("second"))


@pytest.fixture(scope="module")
def running():
    flags = ("--device", "cpu", "--dtype", "float32", "--max-total-tokens", 2048, "--skip-tokenizer-init")
    with launch_server(FIRST, *flags, "--enable-memory-saver", "--enable-hierarchical-cache") as server:
        server.at_start = bits(server.generate(**asking()))
        yield server


@pytest.fixture
def server(running):
    """Each test leaves it serving the first weights."""
    yield running
    assert running.http.post("/flush_cache").status_code == 200
    assert bits(running.generate(**asking())) == running.at_start


def refusal(server, path, status=400, **body):
    reply = server.http.post(path, json=body)
    assert reply.status_code == status, reply.text
    return reply.text


def payload(tensors):
    return {"serialized_named_tensors": [base64.b64encode(pack(list(tensors.items()))).decode()]}


def test_after_an_update_the_server_equals_one_started_from_it(server, second):
    driver = Driver(tiny_config(model_path=second))
    expected = driver.generate([PROMPT], 3)[0].token_ids
    assert server.generate(**asking())["meta_info"]["cached_tokens"]
    assert server.post("/update_weights_from_disk", model_path=second, weight_version="2")["success"]
    reply = server.generate(**asking())
    assert reply["output_ids"] == expected and bits(reply) != server.at_start
    assert (reply["meta_info"]["cached_tokens"], reply["meta_info"]["weight_version"]) == (0, "2")
    server.post("/update_weights_from_tensor", **payload(unquantized(read_tensors(FIRST))), flush_cache=False)
    assert bits(server.generate(**asking())) == server.at_start
    server.post("/update_weight_version", new_version="3")
    assert {server.http.get(path).json()["weight_version"] for path in ("/get_weight_version", "/model_info")} == {"3"}


@pytest.mark.parametrize("mode", ["in_place", "retract", "abort"])
def test_a_pause_stops_requests_and_holds_new_ones(server, mode):
    with closing(server.stream(**asking(40))) as events, ThreadPoolExecutor() as threads:
        next(events)
        server.post("/pause_generation", mode=mode)
        steps, late = server.state()["step_counts"], threads.submit(server.generate, **asking())
        assert server.http.get("/health").status_code == 200
        assert server.http.post("/flush_cache").status_code == (400 if mode == "in_place" else 200)
        assert server.state()["step_counts"] == steps and not late.done()
        server.post("/continue_generation")
        *_, last = events
    meta = last["meta_info"]
    assert (meta["finish_reason"]["type"], meta["num_retractions"]) == {
        "in_place": ("length", 0),
        "retract": ("length", 1),
        "abort": ("abort", 0),
    }[mode]
    assert late.result()["output_ids"] == [token_id for _, token_id in server.at_start]


def test_an_update_waits_for_requests_unless_they_are_paused(server):
    same = payload({"model.norm.weight": read_tensors(FIRST)["model.norm.weight"]})
    for is_paused, version in ((False, "old"), (True, "new")):
        server.post("/update_weight_version", new_version="old")
        with closing(server.stream(**asking(20))) as events:
            next(events)
            if is_paused:
                server.post("/pause_generation", mode="in_place")
            server.post("/update_weights_from_tensor", **same, weight_version="new")
            server.post("/continue_generation")
            *_, last = events
        meta = last["meta_info"]
        assert (meta["weight_version"], meta["num_retractions"], meta["completion_tokens"]) == (version, is_paused, 20)


def test_an_update_that_fails_halfway_stops_generation_until_one_completes(server):
    norm = read_tensors(FIRST)["model.norm.weight"]
    assert "no tensor norm" in refusal(server, "/update_weights_from_tensor", **payload({"norm": norm}))
    assert bits(server.generate(**asking())) == server.at_start
    server.post("/begin_weight_update")
    server.post("/update_weights_from_tensor", **payload({"model.norm.weight": norm * 2}))
    assert "has not ended" in refusal(server, "/generate", 503, **asking())
    refusal(server, "/update_weights_from_tensor", **payload({"lm_head.weight": norm}))
    assert "brings model.norm.weight" in refusal(server, "/end_weight_update")
    assert "brings model.norm.weight" in refusal(server, "/generate", 503, **asking())
    server.post("/update_weights_from_tensor", **payload({"model.norm.weight": norm}))


def cut_off(server, path):
    """Sends the start of a body, and leaves."""
    with socket.create_connection((server.http.base_url.host, server.http.base_url.port)) as connection:
        connection.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{{".encode())
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)


@pytest.mark.parametrize(
    "refused",
    [
        lambda server, path: server.http.post(path, content=b"{"),
        lambda server, path: server.http.post(path, json={"serialized_named_tensors": ["?"]}),
        lambda server, path: server.http.post(path, content=bytes(2**25 + 1)),
        cut_off,
    ],
    ids=["not-json", "not-base64", "too-large", "cut-off"],
)
def test_a_call_that_never_reaches_the_ranks_fails_its_update_too(server, refused):
    path, norm = "/update_weights_from_tensor", read_tensors(FIRST)["model.norm.weight"]
    server.post("/pause_generation")
    server.post(path, **payload({"model.norm.weight": norm * 2}))
    refused(server, path)
    server.post("/continue_generation")
    assert "brings model.norm.weight" in refusal(server, "/generate", 503, **asking())
    server.post("/begin_weight_update")
    server.post(path, **payload({"model.norm.weight": norm}))
    assert server.http.post(path, headers={"Host": "example.org"}).status_code == 403  # a stranger fails nothing
    server.post("/end_weight_update")


def test_released_weights_must_be_sent_again(server):
    server.post("/release_memory_occupation")
    assert "released its memory" in refusal(server, "/generate", 503, **asking())
    assert "resume it first" in refusal(server, "/update_weights_from_disk", model_path=FIRST)
    assert server.http.get("/health").status_code == 200 and server.state()["memory_usage"]
    server.post("/resume_memory_occupation", tags=["weights"])
    server.post("/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])
    assert "incomplete" in refusal(server, "/generate", 503, **asking())
    server.post("/update_weights_from_disk", model_path=FIRST)


def test_the_checker_sees_what_an_update_left_out(server):
    checksum, tensors = server.post("/weights_checker")["per_engine_checksum"], read_tensors(FIRST)
    for action in ("snapshot", "reset_tensors"):
        server.post("/weights_checker", action=action)
    head = {"lm_head.weight": tensors.pop("lm_head.weight")}
    server.post("/update_weights_from_tensor", **payload(tensors))
    assert refusal(server, "/weights_checker", action="compare").endswith(': lm_head.weight"}')
    assert server.post("/weights_checker")["per_engine_checksum"] != checksum
    server.post("/update_weights_from_tensor", **payload(head))
    server.post("/weights_checker", action="compare")
    assert server.post("/weights_checker")["per_engine_checksum"] == checksum


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/pause_generation", {"mode": "later"}, "mode"),
        ("/release_memory_occupation", {"tags": ["cache"]}, "tags"),
        ("/end_weight_update", {}, "no weight update has begun"),
        ("/update_weights_from_disk", {}, "model_path"),
        ("/update_weights_from_tensor", {"serialized_named_tensors": ["?"]}, "base64"),
        ("/update_weights_from_tensor", {"serialized_named_tensors": ["", ""]}, "2 payloads, not 1"),
        ("/update_weights_from_distributed", {"names": [], "dtypes": [], "shapes": []}, "there is no group"),
        ("/destroy_weights_update_group", {}, "there is no group"),
    ],
)
def test_a_bad_call_names_its_cause(running, path, body, words):
    assert words in refusal(running, path, **body)


def test_the_routes_are_closed_beyond_loopback(running):
    assert running.http.post("/continue_generation", headers={"Host": "example.org"}).status_code == 403
    assert running.http.get("/weights_checker", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
    local, flags = {"host": "localhost:1"}, {"model_path": FIRST, "host": "0.0.0.0"}
    for api_key in (None, "user"):
        with pytest.raises(ServingError, match="--admin-api-key or --open-training-routes"):
            training_access(tiny_config(**flags, api_key=api_key), local)
    for opening in ({"admin_api_key": "key"}, {"open_training_routes": True}, {"host": "::1"}):
        assert training_access(tiny_config(**flags | opening), local) == "control"


@pytest.mark.parametrize(
    ("backend", "flags"),
    [
        pytest.param("gloo", {"device": "cpu", "tp_size": 2, "attn_dp_size": 2, "ep_size": 2}, marks=pytest.mark.slow),
        pytest.param(
            "nccl",
            {"device": "cuda", "dtype": "float32", "watchdog_timeout": 8, "disable_cuda_graph": True},
            marks=pytest.mark.gpu,
        ),
    ],
    ids=["gloo", "nccl"],
)
def test_a_trainers_group_updates_every_rank_and_may_die(backend, flags, tmp_path, monkeypatch):
    """NCCL shares a GPU only between what it takes for two machines."""
    for name, value in {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}.items():
        monkeypatch.setenv(name, value)
    first = FAMILIES["v41"]["model_path"]
    trainers = partial(start_trainer, first, flags.get("tp_size", 1), backend, os.environ | {"NCCL_HOSTID": "trainer"})
    with ExitStack() as stack:
        waiting = [stack.enter_context(trainers()) for _ in range(3)]  # they start beside the server
        engine = stack.enter_context(Engine(**FAMILIES["v41-dspark"] | SMALL | flags, enable_memory_saver=True))
        expected = bits(engine.generate(**asking(1)))
        assert engine.update_weights_from_disk(write_changed(first, tmp_path))[0]
        assert bits(engine.generate(**asking(1))) != expected

        trainer = waiting.pop()
        names = sorted(trainer.tensors)
        assert engine.init_weights_update_group(**trainer.group)[0]
        wrong = trainer.send(names[:2]) | {"names": ["unknown", names[1]]}
        assert "no tensor unknown" in engine.update_weights_from_distributed(**wrong)[1]
        engine.pause_generation()
        assert engine.update_weights_from_distributed(**trainer.send(names[:50]))[0]
        threading.Timer(1, trainer.process.kill).start()
        assert "has failed" in engine.update_weights_from_distributed(**trainer.send(names[50:], num_sent=9))[1]
        engine.continue_generation()
        with pytest.raises(RuntimeError, match="incomplete until an update brings"):
            engine.generate(**asking())

        trainer = waiting.pop()
        assert engine.init_weights_update_group(**trainer.group)[0]
        engine.release_memory_occupation(["weights"])
        # Unless that is received, its broadcasts hold up the trainer, and are taken for those of the next call.
        assert "resume it first" in engine.update_weights_from_distributed(**trainer.send(names[-3:]))[1]
        engine.resume_memory_occupation()
        assert engine.begin_weight_update()[0]
        for bucket in (names[:50], names[50:]):
            assert engine.update_weights_from_distributed(**trainer.send(bucket), weight_version="7")[0]
        assert engine.end_weight_update()[0] and engine.destroy_weights_update_group("trainer")[0]
        reply = engine.generate(**asking(1))
        assert bits(reply) == expected and reply["meta_info"]["weight_version"] == engine.get_weight_version() == "7"

        trainer = waiting.pop()
        assert engine.init_weights_update_group(**trainer.group)[0] and engine.begin_weight_update()[0]
        assert engine.update_weights_from_distributed(**trainer.send(["norm.weight"]))[0]
        with pytest.raises(RequestError, match="selector"):
            engine.update_weights_from_distributed(**trainer.send(names[:2]), selector="none")
        assert "there is no group" in engine.destroy_weights_update_group("trainer")[1]
        assert "brings norm.weight" in engine.end_weight_update()[1]


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("backup", ["enable_weights_cpu_backup", "enable_draft_weights_cpu_backup"])
def test_graphs_survive_a_release_and_an_update_from_the_trainers_device(device, backup):
    graphs = {"cuda_graph_bs_decode": [1], "cuda_graph_bs_prefill": [64], "cuda_graph_bs_tail": [64]}
    flags = FAMILIES["v41-dspark"] | SMALL | graphs | {"device": device, "enable_memory_saver": True, backup: True}
    tensors = {name: each.to(device) for name, each in read_tensors(flags["model_path"]).items() if "mtp" not in name}
    with Engine(**flags) as engine:
        expected = engine.generate(**asking(1))
        checksum = engine.weights_checker()["per_engine_checksum"]
        for _ in range(2):
            engine.release_memory_occupation()
            engine.resume_memory_occupation(["weights"])
            if "draft" in backup:
                assert engine.update_weights_from_tensor(tensors) == (True, "Success")
            engine.resume_memory_occupation()
            reply = engine.generate(**asking(6))
            assert bits(reply)[:1] == bits(expected) and not reply["meta_info"]["cached_tokens"]
        assert engine.weights_checker()["per_engine_checksum"] == checksum
        counts = engine.get_server_info()["internal_states"][0]["step_counts"]
        assert counts["decode_graph"] and counts["prefill_graph"] and not counts["decode_eager"]


if __name__ == "__main__":
    run_tests(__file__)
