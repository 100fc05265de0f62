"""How the server starts, fails and stops."""

import json
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
import zmq

from support import counter, parrot
from support.processes import assert_nothing_left, children_of, frozen, strange_messages
from support.register import register_cpu_ci, run_tests
from support.server import LAUNCH, TINY_V41, launch_server

register_cpu_ci(est_time=35)

LONG = {"input_ids": [5], "sampling_params": {"max_new_tokens": 2900, "ignore_eos": True}}


def parrot_server(*flags):
    return launch_server(TINY_V41, *flags, command=parrot.COMMAND, env=parrot.ENV)


def failed_launch(*flags, command=LAUNCH):
    arguments = [*command, "--model-path", TINY_V41, "--port", "0", "--log-level", "error", *flags]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    return done.stderr.splitlines()


def test_busy_port_is_found_before_the_model():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        command = (sys.executable, "-m", "finback.launch_server")
        (line,) = failed_launch("--port", port, "--model-path", "/no/model", command=command)
    assert port in line and "--port" in line


def test_workers_refusal_is_the_last_line():
    lines = failed_launch("--json-model-override-args", json.dumps({"hidden_size": 256}))
    assert lines[-1].startswith("finback: error:") and "shape" in lines[-1]


def test_tokenizer_error_ends_start_up(tmp_path):
    (line,) = failed_launch("--tokenizer-path", str(tmp_path))
    assert "tokenizer.json is missing" in line


@pytest.mark.parametrize(
    ("victim", "blow", "words"),
    [
        ("finback.scheduler", signal.SIGKILL, "the scheduler was killed"),
        pytest.param("support.counter 0", signal.SIGUSR1, "rank 0 ended on signal", marks=pytest.mark.slow),
        ("support.counter 1", signal.SIGKILL, "the worker of rank 1 was killed"),
        pytest.param("support.counter 1", signal.SIGSTOP, "--watchdog-timeout", marks=pytest.mark.slow),
    ],
)
def test_any_dead_or_frozen_child_ends_the_server(victim, blow, words):
    flags = "--device", "cpu", "--tp", 2, "--watchdog-timeout", 2 if blow == signal.SIGSTOP else 60
    with launch_server(TINY_V41, *flags, command=counter.COMMAND, env=parrot.ENV) as server:
        children, folder = children_of(server.process)
        events = server.stream(**LONG)
        next(events)
        children[victim].send_signal(blow)
        assert words in list(events)[-1]["error"]["message"]
        assert server.process.wait(20) == 1 and words in server.log().splitlines()[-1]
        assert " server] ERROR Stopping: " in server.log()
        assert_nothing_left(children, folder)


@pytest.mark.parametrize("to_every_process", [False, True])
def test_sigterm_lets_requests_finish_and_exits_zero(to_every_process):
    with parrot_server() as server:
        children, folder = children_of(server.process)
        events = server.stream(input_ids=[5], sampling_params={"max_new_tokens": 300})
        next(events)
        for process in (server.process, *(children.values() if to_every_process else ())):
            process.terminate()
        assert list(events)[-1]["meta_info"]["finish_reason"]["length"] == 300
        assert server.process.wait(20) == 0
        assert_nothing_left(children, folder)


def test_a_draining_server_takes_no_work_but_reports_and_aborts():
    with launch_server(TINY_V41, "--enable-metrics", command=counter.COMMAND, env=parrot.ENV) as server:
        events = server.stream(**LONG, rid="last")
        next(events)
        with frozen(children_of(server.process)[0]["support.counter 0"]):
            server.process.terminate()
            server.await_log("Draining: 1 open requests have 600 s")
            with httpx.Client(base_url=server.url, trust_env=False) as fresh:
                assert [fresh.get(path).status_code for path in ("/health", "/ready", "/metrics")] == [503, 503, 200]
                refusal = fresh.post("/generate", json=LONG)
            assert refusal.json()["error"]["retryable"] and refusal.headers["connection"] == "close"
            assert server.http.post("/abort_request", json={"rid": "last"}).status_code == 200
            assert list(events)[-1]["meta_info"]["finish_reason"]["type"] == "abort"
        assert server.process.wait(20) == 0 and "/health" not in server.log()


@pytest.mark.parametrize(("seconds", "second_signal"), [(0.5, None), (600, signal.SIGTERM)])
def test_sigterm_does_not_wait_for_ever(seconds, second_signal):
    with parrot_server("--shutdown-timeout", seconds) as server:
        children, folder = children_of(server.process)
        events = server.stream(**LONG)
        next(events)
        children["support.parrot"].suspend()
        server.process.terminate()
        if second_signal:
            server.await_log("Draining")
            server.process.send_signal(second_signal)
        assert list(events)[-1]["error"]["code"] == 503
        assert server.process.wait(20) == 0 and "Traceback" not in server.log()
        assert_nothing_left(children, folder)


def test_interrupt_fails_requests_quietly():
    with parrot_server() as server:
        children, folder = children_of(server.process)
        events = server.stream(**LONG)
        next(events)
        server.process.send_signal(signal.SIGINT)
        assert list(events)[-1]["error"]["code"] == 503
        assert server.process.wait(20) == 0 and "Traceback" not in server.log()
        assert_nothing_left(children, folder)


def test_frozen_scheduler_fails_health_and_the_server():
    with launch_server(TINY_V41, "--watchdog-timeout", 0.5, command=parrot.COMMAND, env=parrot.ENV) as server:
        children, folder = children_of(server.process)
        children["support.parrot"].suspend()
        assert server.http.get("/health").status_code == 503
        assert server.process.wait(20) == 1 and "--watchdog-timeout" in server.log().splitlines()[-1]
        assert_nothing_left(children, folder)


def assert_sockets_are_private(server, processes, folder, marker):
    """Internal sockets are files in a private folder, but for Gloo's, which are on loopback."""
    connections = [connection for process in processes for connection in process.net_connections("all")]
    assert {each.laddr.ip for each in connections if each.family != socket.AF_UNIX} == {"127.0.0.1"}
    paths = {Path(each.laddr) for each in connections if each.family == socket.AF_UNIX and each.laddr}
    assert paths == {folder / name for name in ("frontend0", "worker0", "worker1")}
    assert folder.stat().st_mode & 0o777 == 0o700
    with zmq.Context() as context:
        for path in paths:
            with context.socket(zmq.PAIR) as stranger, socket.socket(socket.AF_UNIX) as raw:
                stranger.linger = 200
                stranger.connect(f"ipc://{path}")
                for message in strange_messages(marker):
                    stranger.send(message)
                raw.connect(str(path))
                raw.sendall(strange_messages(marker)[-1])
    reply = server.generate(input_ids=[5], sampling_params={"max_new_tokens": 2, "ignore_eos": True})
    assert len(reply["output_ids"]) == 2 and not marker.exists()


def shared_mappings(process):
    """The names of what it maps for others to see its writes."""
    lines = (line.split(maxsplit=5) for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines())
    return {name[0] for _, mode, _, _, _, *name in lines if mode == "rw-s"}


@pytest.mark.parametrize("ending", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_ranks_with_host_engram_keep_strangers_out_and_leave_nothing(ending, tmp_path):
    flags = "--device", "cpu", "--tp", 2, "--engram-config", '{"placement": "cpu"}', "--max-total-tokens", 4096
    with launch_server(TINY_V41, *flags) as server:
        children, folder = children_of(server.process)
        processes = [psutil.Process(server.process.pid), *children.values()]
        assert_sockets_are_private(server, processes, folder, tmp_path / "marker")
        # Memory with no name goes with the last process that maps it.
        mapped = set().union(*map(shared_mappings, processes))
        assert "/memfd:finback-table (deleted)" in mapped
        assert {Path(name).parent for name in mapped if Path(name).exists()} <= {folder}
        events = server.stream(**LONG)
        next(events)
        server.process.send_signal(ending)
        assert_nothing_left(children, folder)


def test_killed_parent_leaves_nothing_of_a_frozen_child():
    with parrot_server() as server:
        children, folder = children_of(server.process)
        children["support.parrot"].suspend()
        server.process.kill()
        try:
            assert_nothing_left(children, folder)
        finally:
            with suppress(psutil.NoSuchProcess):
                children["support.parrot"].kill()


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT])
def test_loading_server_answers_503_and_can_be_stopped(ending):
    with subprocess.Popen([*LAUNCH, "--model-path", TINY_V41, "--port", "0"], stderr=subprocess.PIPE) as process:
        try:
            assert b"Loading" in process.stderr.readline()
            children, folder = children_of(process)
            children["finback.worker 0"].suspend()
            (listener,) = psutil.Process(process.pid).net_connections("tcp")
            assert httpx.get(f"http://127.0.0.1:{listener.laddr.port}/health", timeout=60).status_code == 503
            process.send_signal(ending)
            assert process.wait(20) == 0 and b"Traceback" not in process.stderr.read()
            assert_nothing_left(children, folder)
        finally:
            process.kill()


def test_script_without_a_main_guard_or_shutdown(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import finback, psutil\n"
        f"engine = finback.Engine(model_path={TINY_V41!r})\n"
        "reply = engine.generate('Hello', {'max_new_tokens': 3, 'ignore_eos': True})\n"
        "print(len(reply['output_ids']), *(child.pid for child in psutil.Process().children()))\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=200, cwd=tmp_path)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    num_tokens, *pids = map(int, done.stdout.split())
    assert num_tokens == 3 and len(pids) == 2 and not any(map(psutil.pid_exists, pids))


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_script_that_is_ended_while_it_generates(ending):
    script = (
        "import finback\n"
        f"engine = finback.Engine(model_path={TINY_V41!r})\n"
        f"for event in engine.generate(**{LONG!r}, stream=True):\n"
        "    print('token', flush=True)\n"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"token\n"
            children, folder = children_of(process)
            process.send_signal(ending)
            assert process.wait(30) == -ending
            assert_nothing_left(children, folder)
        finally:
            process.kill()


if __name__ == "__main__":
    run_tests(__file__)
