"""The host tier through `Engine`, with several ranks, and its speed on a GPU."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from finback import Engine
from support.families import family_flags
from support.oracle import assert_clean, cached_tokens, generate
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.server import TINY_V41

register_cpu_ci(est_time=15)
register_cuda_ci(est_time=420)

BENCHMARK = Path(__file__).parents[3] / "benchmark" / "host_cache.py"
TP, DP = {"tp_size": 2}, {"tp_size": 2, "attn_dp_size": 2, "ep_size": 2}
GRAPHS = {"cuda_graph_bs_decode": [1], "cuda_graph_bs_prefill": [32]}
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        pytest.param("v41-dspark-exact", TP, id="v41-dspark-tp"),
        pytest.param("v41-dspark", DP | GRAPHS, id="v41-dspark-dp-graphs", marks=SLOW),
        pytest.param("v41", {"dp_size": 2, "enable_encoder_swa_bounded_replay": True}, id="v41-replicas", marks=SLOW),
        pytest.param("v4-mtp", TP, id="v4-mtp-tp", marks=SLOW),
        pytest.param("v4-dspark", DP, id="v4-dspark-dp", marks=SLOW),
        pytest.param("v32-mtp", DP, id="v32-mtp-dp", marks=SLOW),
        pytest.param("gqa", TP, id="gqa-tp", marks=SLOW),  # each rank has other heads
        pytest.param("v41-dspark", TP | {"device": "cuda", "gpu_id_step": 0}, id="gpu", marks=pytest.mark.gpu),
    ],
)
def test_a_host_hit_gives_the_reply_of_a_device_hit(name, flags, tmp_path):
    flags = {"device": "cpu", "max_running_requests": 2} | family_flags(name, tmp_path) | flags
    size = flags["page_size"]
    num_pages = 2 if size == 128 else 5

    def ask(seed, num_new, length=(num_pages - 1) * size + 2, **fields):
        ids = np.random.default_rng(seed).integers(3, 200, length).tolist()
        (reply,) = generate(engine, [ids], num_new, top_logprobs_num=5, **fields)
        return cached_tokens(reply), reply["meta_info"]["output_top_logprobs"], reply["meta_info"].get("spec_verify_ct")

    def state():
        return engine.get_server_info()["internal_states"][-1]

    with Engine(max_total_tokens=num_pages * size, enable_hierarchical_cache=True, **flags) as engine:
        last_group = {"routed_dp_rank": state()["dp_rank"]}
        ask(0, 1, **last_group)
        on_device = ask(0, 4, **last_group)
        ask(1, 1, **last_group)
        assert ask(0, 4) == on_device  # routing finds the group whose host tier has it
        assert on_device[0] == size * state()["host_pools"]["main"]["num_loaded"] > 0
        assert state()["host_pools"]["main"]["size"] == 2 * num_pages
        assert all(rank["memory_usage"]["host_kvcache_bytes"] for rank in state()["ranks"])
        assert_clean(engine)
        assert engine.flush_cache() and ask(1, 1)[0] == 0


def benchmark(*arguments):
    run = subprocess.run([sys.executable, BENCHMARK, *arguments], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    print(run.stdout)
    return json.loads(run.stdout[run.stdout.rindex("{") :])


@SLOW
def test_the_benchmark_measures_hits_from_the_host():
    sizes = "--tokens 512 --decoding 2 --steps 12 --samples 1 --page-size 16 --device cpu --dtype float32"
    report = benchmark("--model-path", TINY_V41, *sizes.split())
    assert 400 < report["tokens_from_host"] <= 512 and min(report.values()) > 0


@pytest.mark.gpu
def test_a_long_prefix_comes_back_in_100_ms_and_slows_decoding_by_under_3_percent():
    report = benchmark()
    assert report["tokens_from_host"] > 0.98 * 131_072
    assert report["host_hit_ms"] < 100 and report["decode_time_ratio"] < 1.03


if __name__ == "__main__":
    run_tests(__file__)
