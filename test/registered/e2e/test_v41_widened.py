"""The goldens on a checkpoint that launches every CUDA C++ kernel of the benchmark's slice."""

import json

import pytest

from finback import Engine
from support.oracle import CASES, assert_rule_a, assert_rule_b, generate, num_golden_steps, scheduler_state
from support.programs import report_of
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.widened import write_widened

register_cpu_ci(est_time=30)
register_cuda_ci(est_time=60)


@pytest.fixture(scope="module")
def widened(tmp_path_factory):
    return write_widened(tmp_path_factory.mktemp("widened"))


def cuda_sources(**flags):
    return report_of("dry_run", json.dumps(flags))["cuda_sources"]


def test_it_reaches_the_kernels_of_the_real_widths(widened):
    pytest.importorskip("triton")
    pytest.importorskip("cuda.bindings")
    real = cuda_sources()
    assert "wide_boundary.cu" in real and "indexer_scores.cu" in real
    # Its narrow experts also take the kernels of a rank of TP8.
    under_tp = ["few_down.cu", "narrow_experts.cu"]
    assert cuda_sources(model_path=widened, json_model_override_args={}) == sorted([*real, *under_tp])


def test_rule_a(widened):
    with Engine(model_path=widened, device="cpu", dtype="float32", enable_decoder_swa_bounded_replay=False) as engine:
        assert_rule_a(engine, list(CASES), replay=False, scored=range(len(CASES)))


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_rule_b(widened, device):
    with Engine(model_path=widened, device=device, max_total_tokens=16_384) as engine:
        assert_rule_b(engine)
        assert engine.flush_cache()
        for name in CASES:  # alone, so that decode steps take the kernels for a few rows
            num_golden_steps(name, *generate(engine, [name]), replay=True)
        assert scheduler_state(engine)["compilations_since_ready"] == 0


if __name__ == "__main__":
    run_tests(__file__)
