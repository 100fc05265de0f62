"""The goldens on a checkpoint that launches every CUDA C++ kernel of the benchmark's slice: see test_warm_up.py."""

import pytest

from finback import Engine
from support.oracle import CASES, assert_rule_a, assert_rule_b, generate, num_golden_steps, scheduler_state
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.widened import write_widened

register_cpu_ci(est_time=5)
register_cuda_ci(est_time=60)


@pytest.fixture(scope="module")
def widened(tmp_path_factory):
    return write_widened(tmp_path_factory.mktemp("widened"))


@pytest.mark.slow
def test_rule_a(widened):
    flags = {"dtype": "float32", "max_total_tokens": 2048, "enable_decoder_swa_bounded_replay": False}
    with Engine(model_path=widened, device="cpu", **flags) as engine:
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
