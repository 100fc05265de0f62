"""The precompiler fills the compile cache once for all of a node's ranks, and a launch does without it."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from finback import Engine
from finback.bench.presets import PRESETS
from finback.worker.precompile import start_up
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.runner import tiny_config

register_cpu_ci(est_time=3)
register_cuda_ci(est_time=60)

GPU = torch.device("cuda", 0)


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Makes a program the precompiler, on cards that differ only in their ids."""
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(start_up, "MODULE", "stand_in")
    monkeypatch.setattr(start_up, "describe_card", lambda device: {"name": "H100", "id": str(device.index)})
    return (tmp_path / "stand_in.py").write_text


def test_one_rank_compiles_while_the_others_wait(stand_in, tmp_path):
    runs, config = tmp_path / "runs", tiny_config(dtype="bfloat16")
    stand_in(f"import time; time.sleep(0.3); open({str(runs)!r}, 'a').write('run ')")

    def start(rank):
        start_up.precompile(config, torch.device("cuda", rank))
        return runs.read_text()

    with ThreadPoolExecutor(4) as ranks:
        assert list(ranks.map(start, range(4))) == ["run "] * 4
    start_up.precompile(tiny_config(dtype="bfloat16", page_size=32), GPU)
    assert runs.read_text() == "run run "


def test_the_self_test_runs_beside_the_precompiler_and_loading_waits_for_both(stand_in, tmp_path):
    tested, compiled = tmp_path / "tested", tmp_path / "compiled"
    waiting = f"while not os.path.exists({str(tested)!r}): time.sleep(0.01)"
    stand_in(f"import os, time\n{waiting}\ntime.sleep(0.2); open({str(compiled)!r}, 'w')")
    with start_up.precompiling(tiny_config(dtype="bfloat16"), GPU):
        tested.touch()
    assert compiled.exists()


@pytest.mark.parametrize("program", ["raise SystemExit(1)", "import time; time.sleep(60)"])
def test_a_precompiler_that_fails_or_hangs_costs_only_time(stand_in, monkeypatch, caplog, program):
    stand_in(program)
    monkeypatch.setattr(start_up, "TIMEOUT_SECONDS", 0.5)
    start_up.precompile(tiny_config(dtype="bfloat16"), GPU)
    assert "kernels will be compiled one at a time" in caplog.text


@pytest.mark.gpu
def test_warm_up_finds_nearly_every_kernel_compiled(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache := tmp_path / "cache"))
    (tmp_path / "config.json").write_text(json.dumps(PRESETS["v41-slice"].settings | {"n_routed_experts": 8}))
    flags = {"load_format": "dummy", "skip_tokenizer_init": True, "disable_self_test": True, "max_total_tokens": 2**18}
    began = time.perf_counter()
    with Engine(model_path=str(tmp_path), **flags):
        print(f"a cold start took {time.perf_counter() - began:.1f} s")
    (stamp,) = (cache / "finback-precompiled").iterdir()
    cubins = list(cache.glob("*/*.cubin"))
    late = [path.stem for path in cubins if path.stat().st_mtime > stamp.stat().st_mtime]
    assert len(cubins) > 50 and len(late) < len(cubins) / 10, late


if __name__ == "__main__":
    run_tests(__file__)
