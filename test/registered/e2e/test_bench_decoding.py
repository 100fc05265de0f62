"""`finback bench speculation` and `finback bench sampling` on the CPU, with the tiny model's geometry."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from finback.bench import sampling, speculation
from finback.bench.decoding import Throughput
from finback.entrypoints import cli
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41

register_cpu_ci(est_time=3)

TINY = ["--json-model-override-args", Path(TINY_V41, "config.json").read_text()]
SMALL = "--preset v41-slice --context 4 --device cpu --dtype float32 --max-total-tokens 16384"


@pytest.mark.parametrize("length", [1.5, 3.5])
def test_the_search_mends_a_guess_that_is_far_off(length):
    def length_at(temperature):
        return sum((temperature / (temperature + 0.1)) ** depth for depth in range(6))

    def measure(num_requests, params, fields, settling_steps):
        return Throughput(0, 0, 0, 0, length_at(params["temperature"]))

    found = speculation.find_temperature(SimpleNamespace(measure=measure), 32, length, 6)
    assert length_at(found) == pytest.approx(length, rel=0.03)


@pytest.mark.parametrize(
    ("line", "named"),
    [("speculation --accept-lengths 6", "below 6"), ("sampling --json /no/such/folder/result.json", "/no/such")],
)
def test_a_bad_option_ends_the_run_before_any_work(line, named, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["finback", "bench", *line.split(), *SMALL.split(), *TINY])
    assert cli.main() == 1
    assert named in capsys.readouterr().err


@pytest.mark.slow
def test_the_temperature_gives_the_accept_length_that_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(speculation, "SETTLING_STEPS", 0)
    monkeypatch.setattr(speculation, "MAX_PROBES", 1)
    options = f"--json {tmp_path}/result.json --requests 24 --seconds 0.1 --speculative-full-verify-rows 0"
    assert speculation.main([*options.split(), *SMALL.split(), *TINY]) == 0
    plain, high, low = json.loads((tmp_path / "result.json").read_text())["rows"]
    assert plain["tokens_per_step"] == 1 and plain["accept_length"] is None
    assert (high["accept_length"], low["accept_length"]) == pytest.approx((3.5, 1.5), rel=0.2)
    assert high["over_plain"] == high["tokens_per_second"] / plain["tokens_per_second"]


@pytest.mark.slow
def test_every_kind_of_sampling_is_set_beside_greedy(tmp_path):
    options = f"--json {tmp_path}/result.json --requests 2 --seconds 0.1"
    assert sampling.main([*options.split(), *SMALL.split(), *TINY]) == 0
    greedy, *rows = json.loads((tmp_path / "result.json").read_text())["rows"]
    assert [row["workload"] for row in rows] == list(sampling.WORKLOADS)
    assert all(row["tokens_per_step"] == 1 and row["over_greedy"] == row["step_ms"] / greedy["step_ms"] for row in rows)


if __name__ == "__main__":
    run_tests(__file__)
