"""Two nodes on loopback. All but the first test replace the workers, to start in a moment."""

import os
import signal
import socket
from contextlib import suppress

import httpx
import msgspec
import psutil
import pytest
import zmq

import finback
from finback.config.secret import SECRET_VARIABLE
from finback.messages.nodes import Hello
from finback.nodes.security import node_keys
from support import counter
from support.nodes import SECRET, Cluster, two_nodes
from support.processes import assert_nothing_left, children_of, strange_messages
from support.register import register_cpu_ci, run_tests
from support.server import LAUNCH, TINY_V41

register_cpu_ci(est_time=35)

LONG = {"input_ids": [5], "sampling_params": {"max_new_tokens": 4000, "ignore_eos": True}}
FOUR_RANKS = ("--tp", 4, "--attn-dp-size", 2)


def failure_of(node):
    assert node.process.wait(60) == 1 and "Traceback" not in node.log(), node.log()
    return node.log().splitlines()[-1]


def listeners(*nodes):
    children = [child for node in nodes for child in children_of(node.process)[0].values()]
    connections = [connection for child in children for connection in child.net_connections("tcp")]
    return {connection.laddr for connection in connections if connection.status == psutil.CONN_LISTEN}


def test_real_workers_on_two_nodes_answer_as_one_rank_does_and_fail_together():
    request = {"input_ids": [list(range(5, 45))] * 2, "sampling_params": {"max_new_tokens": 4, "temperature": 0}}
    flags = "--tp", 2, "--attn-dp-size", 2, "--dtype", "float32", "--max-total-tokens", 4096
    with two_nodes(*flags, command=LAUNCH) as (_, server, far):
        replies = server.generate(**request, routed_dp_rank=[0, 1])
        assert {address.ip for address in listeners(server, far)} == {"127.0.0.1"}
        events = server.stream(**LONG, routed_dp_rank=0)
        next(events)
        children_of(far.process)[0]["finback.worker 1"].kill()
        assert "rank 1 was killed" in list(events)[-1]["error"]["message"]
        assert "rank 1 was killed" in failure_of(server) and "rank 1 was killed" in failure_of(far)
    with finback.Engine(model_path=TINY_V41, device="cpu", dtype="float32", max_total_tokens=512) as engine:
        expected = engine.generate(**request)
    assert [reply["output_ids"] for reply in replies] == [reply["output_ids"] for reply in expected]


def test_a_cluster_serves_keeps_strangers_out_and_stops_together(tmp_path, monkeypatch):
    with two_nodes(*FOUR_RANKS) as (cluster, server, far):
        port = far.await_log(r"/health on \S+ port (\d+)[\s\S]*Node 1 is ready")[1]
        assert httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).status_code == 200
        assert listeners(server, far) == {("127.0.0.1", cluster.port + 1)}

        # The hub answers every `Hello` that reaches it, so silence shows that the sender was kept out.
        monkeypatch.setenv(SECRET_VARIABLE, SECRET)
        keys = node_keys()
        for secret_key, is_let_in in ((None, False), (zmq.curve_keypair()[1], False), (keys.client, True)):
            with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
                peer.linger = 0
                if secret_key:
                    peer.curve_secretkey, peer.curve_publickey = secret_key, zmq.curve_public(secret_key)
                    peer.curve_serverkey = zmq.curve_public(keys.server)
                peer.connect(f"tcp://127.0.0.1:{cluster.port + 1}")
                with suppress(zmq.Again):
                    for message in (*strange_messages(tmp_path / "marker"), msgspec.msgpack.encode(Hello(1, {}))):
                        peer.send(message, zmq.NOBLOCK)
                assert bool(peer.poll(20_000 if is_let_in else 300)) == is_let_in
        with socket.create_connection(("127.0.0.1", cluster.port + 1)) as raw:
            raw.sendall(os.urandom(4096))
        assert f"{SECRET_VARIABLE} is the same" in failure_of(cluster.node(1, *FOUR_RANKS, secret="x" * 16))
        assert "no place for --node-rank 1" in failure_of(cluster.node(1, *FOUR_RANKS))
        assert not (tmp_path / "marker").exists()

        reply = server.generate(input_ids=[5], sampling_params={"max_new_tokens": 9}, routed_dp_rank=1)
        assert reply["output_ids"] == [counter.FIRST_TOKEN + 2] * 9
        info = server.http.get("/server_info")
        ranks = [state for entry in info.json()["internal_states"] for state in entry["ranks"]]
        assert [(state["rank"], state["num_steps"]) for state in ranks] == [(rank, 9) for rank in range(4)]
        server.process.terminate()
        assert (server.process.wait(30), far.process.wait(30)) == (0, 0)
        assert SECRET not in info.text + server.log() + far.log()


SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("node_rank", "victim", "ending", "words"),
    [
        pytest.param(1, "support.counter 3", signal.SIGKILL, "rank 3 was killed", marks=SLOW),
        (1, "support.counter 2", signal.SIGSTOP, "--watchdog-timeout"),
        (0, "itself", signal.SIGKILL, "connection to node 0 was lost"),
        pytest.param(0, "support.counter 1", signal.SIGKILL, "rank 1 was killed", marks=SLOW),
        pytest.param(0, "finback.scheduler", signal.SIGKILL, "scheduler was killed", marks=SLOW),
        pytest.param(0, "finback.scheduler", signal.SIGSTOP, "--watchdog-timeout", marks=SLOW),
        pytest.param(0, "finback.nodes", signal.SIGSTOP, "--watchdog-timeout", marks=SLOW),
        pytest.param(1, "itself", signal.SIGKILL, "connection to node 1 was lost", marks=SLOW),
        pytest.param(1, "itself", signal.SIGINT, "node 1: it was stopped", marks=SLOW),
        pytest.param(1, "itself", signal.SIGSTOP, "--watchdog-timeout", marks=SLOW),
    ],
)
def test_a_dead_or_frozen_process_ends_every_node(node_rank, victim, ending, words):
    with two_nodes(*FOUR_RANKS, "--watchdog-timeout", 3 if ending == signal.SIGSTOP else 60) as (_, server, far):
        nodes = server, far
        families = [children_of(node.process) for node in nodes]
        events = server.stream(**LONG, routed_dp_rank=1)
        next(events)
        process = {**families[node_rank][0], "itself": nodes[node_rank].process}[victim]
        process.send_signal(ending)
        if (node_rank, victim) != (0, "itself"):
            assert words in list(events)[-1]["error"]["message"]
        for node in nodes:
            assert node.process is process or words in failure_of(node)
        if (victim, ending) == ("itself", signal.SIGSTOP):
            process.send_signal(signal.SIGCONT)
            failure_of(far)
        for children, folder in families:
            assert_nothing_left(children, folder)


@pytest.mark.parametrize("is_for_all", [True, pytest.param(False, marks=SLOW)])
def test_sigterm_to_another_node_drains_the_server(is_for_all):
    with two_nodes(*FOUR_RANKS) as (_, server, far):
        events = server.stream(input_ids=[5], sampling_params={"max_new_tokens": 900}, routed_dp_rank=1)
        next(events)
        far.process.terminate()
        server.await_log("Draining: 1 open")
        if is_for_all:
            server.process.terminate()
        assert list(events)[-1]["meta_info"]["finish_reason"]["length"] == 900
        for node in (server, far):
            assert node.process.wait(20) == 0 if is_for_all else "node 1: it was stopped" in failure_of(node)


def test_different_flags_are_named_on_both_nodes():
    with Cluster() as cluster:
        nodes = cluster.node(0, "--tp", 2), cluster.node(1, "--tp", 2, "--page-size", 32, "--log-level", "error")
        for node in nodes:
            assert "differ: --page-size is 64 on node 0 and 32 on node 1;" in failure_of(node)


def test_a_node_that_is_left_alone_gives_up():
    with Cluster() as one, Cluster() as other:
        first, second = one.node(0, "--tp", 2, "--dist-timeout", 0.2), other.node(1, "--tp", 2, "--dist-timeout", 0.2)
        assert "node 1 did not join within --dist-timeout" in failure_of(first)
        assert "node 0 did not answer" in failure_of(second)


def test_a_missing_secret_and_a_busy_port_are_named():
    with Cluster() as cluster, socket.create_server(("127.0.0.1", cluster.port + 1)):
        nodes = cluster.node(0, "--tp", 2), cluster.node(1, "--tp", 2, secret="")
        assert f"cannot listen on 127.0.0.1 port {cluster.port + 1}" in failure_of(nodes[0])
        assert f"set {SECRET_VARIABLE}" in failure_of(nodes[1])


if __name__ == "__main__":
    run_tests(__file__)
