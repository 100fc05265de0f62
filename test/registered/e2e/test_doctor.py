"""`finback doctor` and the self-test with their real processes, on the CPU's stand-in kernels (`support.faults`)."""

import json
import re
import sys

import pytest

from finback import Engine
from finback.entrypoints import cli
from finback.worker.self_test import supervision
from finback.worker.self_test.sample import sample_config
from support.faults import SHALLOW, plant_in_children
from support.register import register_cpu_ci, run_tests
from support.runner import tiny_config
from support.server import TINY_V41

register_cpu_ci(est_time=30)

SMALL = {"chunked_prefill_size": 4, "max_running_requests": 2}
CPU = ("--device", "cpu", "--chunked-prefill-size", 8, "--max-running-requests", 2)
ONE_LAYER = ("--model-path", TINY_V41, "--load-format", "dummy", "--json-model-override-args", json.dumps(SHALLOW))
TWO_RANKS = ("--tp", 2, "--dp", 2, "--enable-dp-attention", "--ep", 2, "--moe-a2a-backend", "megamoe")


@pytest.fixture
def doctor(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["finback", "doctor", *map(str, arguments)])
        return cli.main(), capsys.readouterr().out

    return run


def problems_in(report):
    return report.partition("\nProblems\n")[2].splitlines()[:-2]


def test_one_ranks_faults_are_all_reported_and_hide_no_other_check(doctor, tmp_path, monkeypatch):
    planted = {"linear tiled_gemm.cu": "wrong row", "shared_expert": "in a long step"}
    plant_in_children(tmp_path, monkeypatch, planted, rank=1)
    status, report = doctor(*ONE_LAYER, *CPU, *TWO_RANKS, "--json", tmp_path / "report.json")
    assert status == 1 and report.endswith("FAILED\n")
    expected = [
        r"rank 1: a launch replaces tiled_gemm.cu with the next provider, because of op linear .* limit is 0.02",
        r"rank 1: on the model's weights, op shared_expert \(triton\) at 332 rows, in layers.0: .* limit is 0.05",
        r"rank 1: the error of layers.0 feed-forward is 0\.[2-9]\d*, and its limit is 0\.0\d+",
        r"rank 1: the sublayers' mean error is .*",
    ]
    assert re.fullmatch("\n".join(f"  {line}" for line in expected), "\n".join(problems_in(report))), report
    assert re.search(r"linear by tiled_gemm.cu: failed.*\n +result, worst row +0\.5\d* +0\.02 +OVER", report)
    assert re.search(r"layers.0 attention +(0\.0\d+) +\1 +0\.\d+\n", report)
    assert re.search(r"exchange +Gloo, because", report) and re.search(r"torch +\d", report)
    assert re.search(r"routed_experts +256 x 128 +\d+ +[\d.]+ +[\d.]+ +[\d.]+\n", report) and TINY_V41 not in report
    # Rank 0's own tiled GEMM is sound, but it must run what its peer runs.
    checks = json.loads((tmp_path / "report.json").read_bytes())["ranks"]["0"]["run"]["checks"]
    assert {tuple(check["kernels"]) for check in checks if check["op"] == "linear"} == {("triton",)}


def test_a_launch_survives_a_kernel_that_kills_its_process(tmp_path, monkeypatch, capfd):
    plant_in_children(tmp_path, monkeypatch, {"advance_streams advance_streams.cu": "crashes"})
    flags = {"load_format": "dummy", "json_model_override_args": SHALLOW, "device": "cpu", "log_level": "warning"}
    with Engine(model_path=TINY_V41, **flags, **SMALL) as engine:
        reply = engine.generate(input_ids=[5, 6, 7], sampling_params={"max_new_tokens": 2, "ignore_eos": True})
        self_test = engine.get_server_info()["internal_states"][0]["self_test"]
    assert len(reply["output_ids"]) == 2 and self_test["outcome"] == "passed" and self_test["num_checks"] > 20
    assert "ended on signal 11" in self_test["withdrawn"]["advance_streams.cu"]
    assert capfd.readouterr().err.count("The next provider replaces advance_streams.cu") == 1


@pytest.mark.slow
def test_a_kernel_that_hangs_is_named(tmp_path, monkeypatch):
    plant_in_children(tmp_path, monkeypatch, {"route": "hangs"})
    monkeypatch.setattr(supervision, "STALL_SECONDS", 3)
    config = sample_config(tiny_config(dtype="bfloat16", **SMALL))
    (failure,) = supervision.run_child(config, supervision.Options()).failures
    assert (failure.op, failure.kernels, failure.crash) == ("route", ("route_few.cu",), "it did not finish within 3 s")


@pytest.mark.slow
def test_a_rank_that_dies_on_the_models_weights_leaves_a_report(doctor, tmp_path, monkeypatch):
    plant_in_children(tmp_path, monkeypatch, {"route": "crashes"}, rank=1)
    status, report = doctor(*ONE_LAYER, *CPU, "--tp", 2, "--disable-self-test")
    assert status == 1 and "sparse_attention by sparse_attention.cu: ok" in report
    assert re.search(r"rank 1: .*op route \(route_few.cu\) .* the worker of rank 1 ended on signal 11", report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "flags", "last"),
    [
        ("v41-tiny", ("--speculative-algorithm", "DSPARK"), "drafter.stages.2 feed-forward"),
        ("v41-tiny", ("--speculative-algorithm", "DSPARK", *TWO_RANKS), "drafter.stages.2 feed-forward"),
        ("v4-tiny", ("--speculative-algorithm", "EAGLE", "--tp", 2), "drafter feed-forward"),
        ("v32-tiny", ("--speculative-algorithm", "EAGLE"), "drafter feed-forward"),
        ("Qwen3Moe", (), "layers.1 feed-forward"),
    ],
)
def test_sound_kernels_pass(doctor, tmp_path, monkeypatch, model, flags, last):
    folder = TINY_V41.replace("v41-tiny", model)
    if model == "Qwen3Moe":
        from support.gqa import random_model

        random_model(model).save_pretrained(folder := tmp_path / "model")
    plant_in_children(tmp_path, monkeypatch, {})
    status, report = doctor("--model-path", folder, *CPU, *flags)
    assert status == 0 and report.endswith("PASSED\n") and "layers.0 attention" in report and last in report, report


def test_a_machine_without_a_gpu_is_told_so(doctor, monkeypatch):
    monkeypatch.setattr("finback.config.resolution.has_cuda", lambda: False)
    status, report = doctor()
    assert status == 1 and re.search(r"triton +\d", report)
    assert problems_in(report) == ["  no CUDA device is found, so `finback serve` would run on the CPU"]


if __name__ == "__main__":
    run_tests(__file__)
