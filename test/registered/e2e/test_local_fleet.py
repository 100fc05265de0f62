"""`scripts/local_fleet.py`, as a user runs it."""

import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from support.fleet import LOOPBACK, free_port
from support.oracle import CASES, assert_exact, cached_tokens, golden, output_logprobs
from support.processes import is_gone
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41, launch, wait_until
from support.stores import is_isolated

register_cpu_ci(est_time=2)

pytest.importorskip("sglang_router")

SCRIPT = sys.executable, str(Path(__file__).parents[3] / "scripts/local_fleet.py")
GREEDY = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}


@pytest.mark.slow
@pytest.mark.parametrize("store", ["file", "mooncake"])
def test_a_request_passes_through_all_four(request, tmp_path, store):
    if store == "mooncake" and not is_isolated(request):
        return
    flags = "--folder", tmp_path, "--store", store, "--dtype", "float32", "--page-size", 16
    with launch(TINY_V41, *flags, command=SCRIPT) as fleet, httpx.Client(timeout=120, trust_env=False) as http:
        router, prefill, decode = fleet.await_log(
            r"Ready at (\S+), with prefill at (\S+) and decode at (\S+)\n"
        ).groups()
        processes = psutil.Process(fleet.process.pid).children(recursive=True)

        def hit_of_a_golden_reply():
            body = {"input_ids": CASES["len388"]["input_ids"], "sampling_params": GREEDY, "return_logprob": True}
            reply, expected = http.post(f"{router}/generate", json=body).json(), golden("len388", replay=True)
            assert reply["output_ids"] == expected["greedy_ids"][:4]
            assert_exact(output_logprobs(reply), expected["greedy_logprobs"][:4], "through the router")
            return cached_tokens(reply)

        def hits_after_a_flush():
            wait_until(lambda: http.post(f"{prefill}/flush_cache").is_success)
            return hit_of_a_golden_reply() > 0

        assert hit_of_a_golden_reply() == 0
        assert http.get(f"{decode}/server_info").json()["disaggregation"]["num_pages"]["main"]
        wait_until(hits_after_a_flush, 60)
        if store == "file":
            connections = [each for process in processes for each in process.net_connections("tcp")]
            assert {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN} == {LOOPBACK}
    assert fleet.process.returncode == 0
    wait_until(lambda: all(map(is_gone, processes)))


def failure_of(folder, *flags):
    run = subprocess.run([*SCRIPT, "--folder", folder, *map(str, flags)], capture_output=True, text=True)
    assert run.returncode == 1 and "Traceback" not in run.stderr
    return run.stderr


def test_a_failure_is_named(tmp_path):
    assert "--page-size" in failure_of(tmp_path, "--port", free_port(), "--model-path", TINY_V41, "--page-size", 3)
    with socket.create_server((LOOPBACK, 0)) as taken:
        assert "choose another --port" in failure_of(tmp_path, "--port", taken.getsockname()[1])


if __name__ == "__main__":
    run_tests(__file__)
