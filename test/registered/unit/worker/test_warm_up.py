import functools
import json

import pytest

from finback.bench.presets import PRESETS
from finback.worker.layout import Stage
from finback.worker.warm_up import passes, warm_up
from finback_kernels.op import tensors_in
from support import runner
from support.programs import report_of
from support.register import register_cpu_ci, run_tests
from support.widened import write_widened

register_cpu_ci(est_time=40)


LAYOUT = {"tp_size": 8, "attn_dp_size": 4, "ep_size": 8}
DSPARK = {"speculative_algorithm": "DSPARK"}
FLAGS = [
    pytest.param({}, id="one-rank"),
    pytest.param(DSPARK, id="dspark"),
    pytest.param(LAYOUT, id="tp8-dp4", marks=pytest.mark.slow),
    pytest.param(LAYOUT | DSPARK, id="tp8-dp4-dspark", marks=pytest.mark.slow),
]


@functools.cache
def dry_run(**flags):
    pytest.importorskip("triton")
    pytest.importorskip("cuda.bindings")
    return report_of("dry_run", json.dumps(flags))


@pytest.fixture(params=FLAGS)
def report(request):
    return dry_run(**request.param)


def test_warm_up_reaches_every_variant_that_serving_uses_at_real_widths(report):
    assert 0 < report["num_at_first"] < report["num_warmed"]  # so one pass would not have done
    assert report["missed"] == []


def test_a_full_chunk_stays_within_its_reserve_at_any_context(report):
    peaks = report["chunk_peak_bytes"]  # at 1, 8 and 64 chunks of context
    assert report["reserved_bytes"] / 4 < max(peaks) <= report["reserved_bytes"]
    assert max(peaks) < 1.01 * peaks[0]


def test_the_widened_checkpoint_reaches_the_kernels_of_the_real_widths(tmp_path):
    real = dry_run()["cuda_sources"]
    assert "wide_boundary.cu" in real and "indexer_scores.cu" in real
    widened = report_of("dry_run", json.dumps({"model_path": write_widened(tmp_path), "json_model_override_args": {}}))
    # Its narrow experts also take the kernels of a rank of TP8.
    assert widened["cuda_sources"] == sorted([*real, "few_down.cu", "narrow_experts.cu"])


@pytest.mark.slow
@pytest.mark.parametrize(("experts", "flags"), [("fp4", {"tp_size": 8}), ("fp8", {"speculative_algorithm": "EAGLE"})])
def test_v4_pro_takes_the_tuned_kernels(tmp_path, experts, flags):
    (tmp_path / "config.json").write_text(json.dumps(PRESETS["v4-pro-slice"].settings))
    changes = {"num_hidden_layers": 4, "compress_ratios": [128, 128, 4, 128, 0], "expert_dtype": experts}
    model = {"model_path": str(tmp_path), "page_size": 128, "json_model_override_args": changes}
    report = report_of("dry_run", json.dumps(model | flags))
    tuned = {"tiled_gemm.cu", "sparse_attention.cu", "indexer_scores.cu", "indexer_select.cu", "route_few.cu"}
    tuned |= {"advance_streams.cu", "wide_boundary.cu"}
    assert tuned <= set(report["cuda_sources"]) and report["missed"] == []
    assert max(report["chunk_peak_bytes"]) <= report["reserved_bytes"]


def test_warm_up_covers_the_extremes_and_writes_nothing():
    sizes = {"chunked_prefill_size": 8, "max_running_requests": 2, "context_length": 300}
    driver = runner.Driver(runner.tiny_config(dtype="bfloat16", **sizes))
    covered = {(shape.stage, shape.num_tokens, context) for shape, context in passes(driver.runner)}
    for stage, largest in ((Stage.PREFILL, 8), (Stage.DECODE, 2)):
        assert {(stage, size, context) for size in (1, largest) for context in (1, 257, 300)} <= covered
    warm_up(driver.runner, quiet=True)
    assert not any(pool.any() for pool in tensors_in(driver.runner.stages.cache))


if __name__ == "__main__":
    run_tests(__file__)
