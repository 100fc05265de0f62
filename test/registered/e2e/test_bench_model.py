"""`finback bench model` on the CPU, with the preset's geometry overridden by the tiny model's."""

import json
from pathlib import Path

import pytest
from safetensors import safe_open

from finback.bench import model
from finback.bench.command import main
from finback.bench.presets import Workload
from finback.bench.trace import Event, Origin, break_down
from finback.entrypoints import cli
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41
from support.vision import FOLDER

register_cpu_ci(est_time=25)

TINY = Path(TINY_V41, "config.json").read_text()


def stored_backbone_bytes():
    total = 0
    for path in Path(TINY_V41).glob("*.safetensors"):
        with safe_open(path, "pt") as shard:
            total += sum(shard.get_tensor(name).nbytes for name in shard.keys() if not name.startswith("mtp."))  # noqa: SIM118
    return total


def test_a_run_reports_each_workload_and_its_comparison(tmp_path, capsys):
    path = tmp_path / "result.json"
    options = f"model --preset v41-tp8-rank --samples 1 --json {path} --workloads decode-2@20 decode-3@8 prefill-16"
    flags = "--device cpu --dtype float32 --max-running-requests 2 --cuda-graph-bs-prefill 16"
    flags += " --max-total-tokens 512"
    assert main([*options.split(), *flags.split(), "--json-model-override-args", TINY]) == 1

    default, eager = json.loads(path.read_text())["runs"]
    decode, too_many, prefill = default["workloads"].values()
    assert decode["ratio"] == pytest.approx(decode["ms"] / decode["floor_ms"]) and decode["ratio"] > 1
    assert list(decode["step_counts"]) == ["decode_eager"] and 3 <= decode["experts_hit"] <= 6
    assert "--max-running-requests" in too_many["error"]
    assert prefill["step_counts"] == {"prefill_graph": 1, "tail_graph": 1}
    assert eager["workloads"]["prefill-16"]["step_counts"] == {"prefill_eager": 1, "tail_eager": 1}
    assert eager["workloads"]["prefill-16"]["over_default"] > 0
    assert default["packed_weight_bytes"] == pytest.approx(stored_backbone_bytes(), rel=0.01)
    assert f"{decode['floor_ms']:.2f}" in capsys.readouterr().out


def test_a_verify_workload_times_steps_with_the_drafter(tmp_path):
    path = tmp_path / "result.json"
    options = f"model --preset v41-slice --samples 1 --json {path} --workloads verify-1@8 --device cpu --dtype float32"
    options += " --max-total-tokens 512"
    assert main([*options.split(), "--speculative-dspark-block-size", "3", "--json-model-override-args", TINY]) == 0

    (run,) = json.loads(path.read_text())["runs"]
    row = run["workloads"]["verify-1@8"]
    assert run["verify_width"] == 4 and row["tokens_per_second"] == pytest.approx(4000 / row["ms"])
    assert row["step_counts"].keys() == {"draft_eager", "decode_eager"} and row["experts_hit"] > 3


@pytest.mark.slow
def test_only_a_new_image_has_the_tower_in_its_floor(tmp_path):
    path = tmp_path / "result.json"
    options = f"model --preset v41-slice --samples 1 --json {path} --workloads image-new image-repeated --device cpu"
    assert main([*options.split(), "--json-model-override-args", (FOLDER / "config.json").read_text()]) == 0

    (run,) = json.loads(path.read_text())["runs"]
    new, repeated = run["workloads"].values()
    assert new["floor_ms"] > repeated["floor_ms"] and new["tokens_per_second"] == pytest.approx(80_000 / new["ms"])
    assert new["step_counts"] == repeated["step_counts"] == {"prefill_graph": 1, "tail_graph": 1}


def replays(starts):
    layer = [("attention", 0, 4), ("void at::gemm<8>(float*)", 1, 6), ("beside", 2, 1), ("norm", 8, 2)]
    return [
        Event(name, "kernel", start + 10 * index + offset, span, Origin(start))
        for start in starts
        for index in range(3)
        for name, offset, span in layer
    ]


def test_a_profile_charges_a_waiting_kernel_only_once_the_one_before_has_ended():
    found = break_down(replays([0])[::-1])
    assert found.kernel_shares == pytest.approx({"attention": 4 / 9, "gemm": 3 / 9, "norm": 2 / 9, "beside": 0})
    assert found.layer == [("gemm", -3, 3), ("norm", 4, 6), ("beside", 8, 9), ("attention", 6, 10)]
    assert found.idle_share is None


def test_idle_time_is_that_of_a_typical_step_and_not_of_a_stall():
    assert break_down(replays([0, 9000, 9036, 9072, 9108, 9144])).idle_share == pytest.approx(9 / 36)


@pytest.mark.slow
def test_profiles_follow_all_the_timings(tmp_path, monkeypatch, capsys):
    traced = []
    monkeypatch.setattr(model, "read_trace", lambda path: traced.append(path.read_text()) or break_down(replays([0])))
    (tmp_path / "config.json").write_text(TINY)
    flags, config = model.engine_flags(str(tmp_path), {"device": "cpu", "dtype": "float32"})
    model.Benchmark("tiny", config, 1, None, profile=True).run("default", flags, [Workload(0, 4), Workload(1, 4)])
    printed = capsys.readouterr().out
    assert (
        printed.index("\ndecode-1@4") < printed.index("profile of prefill-4") < printed.index("4 launches in a layer")
    )
    assert "prefill step" in traced[0] and "decode step" in traced[1] and "prefill step" not in traced[1]


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("--page-sise=16", "--page-size"),
        ("--json=/no/such/folder/result.json", "/no/such/folder"),
        ("--profile --device=cpu", "no GPU"),
    ],
)
def test_a_bad_option_ends_the_run_before_any_work(flag, named, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["finback", "bench", "model", "--preset", "v41-slice", *flag.split()])
    assert cli.main() == 1
    assert named in capsys.readouterr().err


if __name__ == "__main__":
    run_tests(__file__)
