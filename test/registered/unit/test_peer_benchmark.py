"""`benchmark/peer`, which times SGLang beside finback. SGLang itself needs a GPU, so these stand in for its server."""

import asyncio
import importlib
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer

from finback.bench.presets import Workload
from finback.bench.remote import ServerError
from support.register import register_cpu_ci, run_tests

register_cpu_ci(est_time=3)


@pytest.fixture
def peer(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmark/peer")
    return SimpleNamespace(**{name: importlib.import_module(name) for name in ("compare", "sglang_setup", "steps")})


class Scripted:
    """Each request's tokens come at the times that the next function gives for their counts."""

    def __init__(self, *timelines):
        self.timelines = iter(timelines)
        self.now = 0

    async def stream(self, path, body):
        time_of, sampling = next(self.timelines), body["sampling_params"]
        for count in (*range(1, sampling["max_new_tokens"], sampling["stream_interval"]), sampling["max_new_tokens"]):
            self.now = time_of(count)
            yield {"meta_info": {"completion_tokens": count}}

    async def call(self, path):
        return {"internal_states": [{"experts_hit": {"1": 6, "2": 11.5}}]}


def time_decode(peer, monkeypatch, server):
    monkeypatch.setattr(peer.steps, "time", SimpleNamespace(perf_counter=lambda: server.now))
    return asyncio.run(peer.steps.time_step(server, Workload(2, 16), 100))


def test_a_decode_step_is_timed_only_while_every_request_decodes(peer, monkeypatch):
    def first(count):  # alone for 60 quick steps
        return min(count, 60) * 0.001 + max(count - 60, 0) * 0.01

    def second(count):  # alone after 48 steps
        return 0.06 + min(count, 48) * 0.01 + max(count - 48, 0) * 0.001

    row = time_decode(peer, monkeypatch, Scripted(first, second))
    assert row == {"ms": pytest.approx(10), "samples_ms": [10, 10, 10], "experts_hit": 11.5}


def test_requests_that_run_one_after_the_other_give_no_figure(peer, monkeypatch):
    with pytest.raises(ServerError, match="did not all run at once"):
        time_decode(peer, monkeypatch, Scripted(lambda count: count, lambda count: 1000 + count))


def test_an_engine_that_cannot_start_loses_its_old_figures_and_the_other_keeps_its_own(peer, tmp_path, capsys):
    for engine in ("sglang", "finback"):
        report = {"version": "1", "card": "H100", "workloads": {"decode-1": {"ms": 5}}}
        (tmp_path / f"{engine}.json").write_text(json.dumps(report))
    assert peer.compare.main([str(tmp_path), "--engines", "sglang", "--sglang-python", str(tmp_path / "python")]) == 1
    out, errors = capsys.readouterr()
    assert f"{tmp_path}/python" in errors
    assert out.splitlines()[-1] == "| `decode-1` | ms | - | 5.00 | - |"


def test_a_lead_above_1_is_finbacks_for_times_and_for_rates(peer):
    def report(ms, rate, itl):
        traffic = {"output_tokens_per_second": rate, "itl_ms": {"p99": itl}}
        rows = {"decode-1": {"ms": ms}, "traffic-64": traffic, "traffic-256": {"error": "refused"}}
        return {"version": "1", "card": "H100", "workloads": rows}

    table = peer.compare.describe({"sglang": report(8, 1000, 50), "finback": report(4, 3000, 200)})
    assert table.splitlines()[-3:] == [
        "| `decode-1` | ms | 8.00 | 4.00 | 2.00 |",
        "| `traffic-64` | output tokens/s | 1,000 | 3,000 | 3.00 |",
        "| `traffic-64` | p99 ITL, ms | 50.0 | 200 | 0.25 |",
    ]


def test_a_tokens_class_in_sglangs_folder_is_its_id_modulo_the_number_of_classes(peer, tmp_path):
    settings = peer.compare.SETTINGS | {"vocab_size": 8, "engram_compressed_vocab_size": 5}
    peer.sglang_setup.write_model(settings, tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    words = [tokenizer.id_to_token(token).lower() for token in range(8)]
    assert [words.index(word) for word in words] == [0, 1, 2, 3, 4, 0, 1, 2]


if __name__ == "__main__":
    run_tests(__file__)
