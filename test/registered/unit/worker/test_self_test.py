"""The self-test on the CPU, against stand-in kernels with planted faults. `e2e/test_doctor.py` adds the processes."""

import json
import logging
import threading
from contextlib import closing
from functools import partial

import msgspec
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

from finback.errors import StartupError
from finback.models.weights import Stored
from finback.parallel.groups import Group
from finback.worker import providers, worker
from finback.worker.self_test import start_up, store
from finback.worker.self_test.comparison import Comparison
from finback.worker.self_test.examination import recording, run_sample
from finback.worker.self_test.journal import Journal
from finback.worker.self_test.measures import Tolerance, compare_results
from finback.worker.self_test.sample import sample_config
from finback.worker.self_test.supervision import Options, find_verdict
from finback.worker.self_test.verdicts import Check, Measure, Run
from finback.worker.self_test.weights import SampleWeights, survey_scales
from finback.worker.warm_up import warm_up
from finback_kernels.exchange.peers import Peers, RecvBuffers, exchange_experts
from finback_kernels.formats import Format, Layout, Matrix
from finback_kernels.gemm.linear import quantize_rows
from finback_kernels.gemm.tiles import MAX_FOLDED_SHIFT
from finback_kernels.gpu import cards
from finback_kernels.libraries import entries
from finback_kernels.moe.experts import Experts
from support import faults
from support.matrices import random_matrix, random_routing
from support.programs import report_of
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.runner import TINY, Driver, tiny_config

register_cpu_ci(est_time=15)
register_cuda_ci(est_time=120)

CPU = torch.device("cpu")
SMALL = {"dtype": "bfloat16", "chunked_prefill_size": 4, "max_running_requests": 2, "skip_tokenizer_init": True}


def shallow_config(**flags):
    return tiny_config(json_model_override_args=faults.SHALLOW, load_format="dummy", **SMALL | flags)


@pytest.fixture
def run_here(monkeypatch, tmp_path):
    """Runs the sample in this process. Each run starts with all kernels in use, as a child would."""
    all_options = []

    def run(config, options):
        cards._withdrawn.cache_clear()
        all_options.append(options)
        with closing(Journal(tmp_path, str(len(all_options)))) as journal:
            with recording(journal):
                run_sample(config, options, CPU, journal)
            cards._withdrawn.cache_clear()
            return journal.read()

    run.all_options = all_options
    monkeypatch.setattr(start_up, "run_child", run)
    monkeypatch.setattr(Comparison, "num_repeats", 1)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    yield run
    cards._withdrawn.cache_clear()


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("v41-tiny", {"speculative_algorithm": "DSPARK"}),
        ("v32-tiny", {"speculative_algorithm": "EAGLE", "max_running_requests": 1}),
        pytest.param("v4-tiny", {"page_size": None, "speculative_algorithm": "EAGLE"}, marks=pytest.mark.slow),
    ],
)
def test_the_sample_checks_every_op_that_the_launch_uses(run_here, monkeypatch, model, flags):
    faults.use_stand_ins(monkeypatch.setattr, {})
    config = tiny_config(model_path=str(TINY.parent / model / "model"), **SMALL | flags)
    run = run_here(sample_config(config), Options())
    assert run.is_complete and not run.failures and not run.gaps
    config = msgspec.structs.replace(config, context_length=16, max_running_requests=1)
    used = warm_up(Driver(config).runner, quiet=True)
    assert used["linear"] == ["tiled_gemm.cu"] and used["sample"] == ["triton"]
    assert {check.op for check in run.checks} >= used.keys()


@pytest.mark.slow
def test_the_sample_checks_the_placing_of_choices(run_here, monkeypatch):
    faults.use_stand_ins(monkeypatch.setattr, {})
    flags = {"tp_size": 2, "ep_size": 2, "ep_num_redundant_experts": 2, "enable_return_indexer_topk": True}
    run = run_here(sample_config(tiny_config(**SMALL, **flags, enable_return_routed_experts=True)), Options())
    assert run.is_complete and not run.failures and not run.gaps
    assert "place_choices" in {check.op for check in run.checks}


@pytest.mark.parametrize(
    ("op", "fault", "measure"),
    [
        ("linear", "wrong row", "result, worst row"),
        ("linear", "not a number", "result, worst row"),
        ("linear", "race", "repeats with other bits"),
        ("store_window", "stray write", "cache, worst row"),
        ("sparse_attention", "wrong row", "result, worst row"),
        ("advance_streams", "wrong row", "result.x, worst row"),
        ("advance_streams", "wrong mix", "result.mix, worst row"),
        ("routed_experts", "wrong row", "result, worst row"),
        ("route", "other integers", "rows with other experts and no tie"),
        ("window_lookup", "other integers", "result, wrong values"),
        ("select_entries", "oldest entries", "entries missed"),
        ("sample", "next token", "other greedy tokens"),
    ],
)
def test_a_planted_fault_is_blamed_on_its_op_alone(run_here, monkeypatch, op, fault, measure):
    monkeypatch.setattr(Comparison, "num_repeats", 7 if fault == "race" else 0)
    faults.use_stand_ins(monkeypatch.setattr, {op: fault})
    run = run_here(sample_config(shallow_config()), Options())
    assert [failure.op for failure in run.failures] == [op]
    assert measure in {each.name for check in run.checks for each in check.measures if each.share > 1}


def test_the_sample_has_far_apart_scales_where_the_checkpoint_does(tmp_path):
    def add(name, scales):
        tensors[f"{name}.weight"] = torch.zeros(32, 64).to(torch.float8_e4m3fn)
        tensors[f"{name}.scale"] = torch.tensor([scales], dtype=torch.uint8).view(torch.float8_e8m0fnu)

    def is_spread(name):
        scales = weights.read(f"{name}.scale", (4, 8), Stored.E8M0, CPU).int()
        return bool((scales.amax(1) - scales.amin(1)).max() > MAX_FOLDED_SHIFT)

    tensors = {}
    for layer in range(2):
        add(f"layers.{layer}.always", [120, 111])
        add(f"layers.{layer}.once", [120, 112 - layer])
        add(f"layers.{layer}.with_zeros", [120, 0])
    save_file(tensors, tmp_path / "model.safetensors")
    weights = SampleWeights(survey_scales(tmp_path))
    found = [[is_spread(f"layers.{layer}.{kind}") for layer in (0, 1)] for kind in ("always", "once", "with_zeros")]
    assert found == [[True, True], [True, False], [False, False]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "flags"),
    [
        ("v41-slice", {"speculative_algorithm": "DSPARK"}),
        ("v41-slice", {"tp_size": 8, "json_model_override_args": {"n_routed_experts": 384}}),
        ("v4-slice", {}),
        ("v32-slice", {}),
    ],
)
def test_the_sample_checks_every_variant_that_serving_launches_at_real_widths(preset, flags):
    report = report_of("sample_dry_run", preset, json.dumps(flags))
    assert report["missed"] == [] and 100 < report["num_checks"] < 600


@pytest.mark.parametrize("is_stale", [False, True])
def test_the_exchange_is_compared_through_its_recv_buffers(monkeypatch, tmp_path, is_stale):
    faults.use_stand_ins(
        monkeypatch.setattr, {"exchange_experts": lambda _, given: is_stale and given[3].results[2].zero_()}
    )
    experts = Experts(random_matrix(Format.Q4I, 4, 64, 128, CPU), random_matrix(Format.Q4I, 4, 128, 32, CPU), 10.0)
    rows, counts = quantize_rows.twin(torch.randn(3, 128).bfloat16(), True), torch.zeros(4, dtype=torch.int32)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        peers, results = Peers(counts, 0, 1, 1.0, dist.group.WORLD), torch.zeros(8, 2, 128).bfloat16()
        recv = RecvBuffers(peers, *[counts] * 3, rows, *[counts] * 3, results)
        with closing(Journal(tmp_path, "exchange")) as journal:
            comparison = Comparison(experts, CPU, journal, (), {})
            comparison.place = "a layer"
            with comparison.watching():
                exchange_experts(rows, random_routing(3, 4, 2, CPU), experts, recv, 8, True)
            (check,) = journal.read().checks
    finally:
        dist.destroy_process_group()
    assert check.outcome == ("failed" if is_stale else "passed") and check.worst.error == is_stale


def test_outlier_channels_do_not_hide_the_others():
    expected = torch.randn(8, 512)
    expected[:, 3] *= 10_000
    actual = expected * 1.1
    actual[:, 3] = expected[:, 3]
    assert min(measure.share for measure in compare_results("x", actual, expected, Tolerance())) > 1


def test_a_failed_kernel_gives_way_to_the_next_and_the_verdict_is_kept(run_here, monkeypatch, caplog):
    faults.use_stand_ins(monkeypatch.setattr, {"linear tiled_gemm.cu": "wrong row", "route route_few.cu": "raises"})
    config = shallow_config()
    for _ in range(2):
        caplog.clear()
        cards._withdrawn.cache_clear()
        started = worker.start_rank(config, "", 0)
        assert cards._withdrawn(CPU) == started.state()["self_test"]["withdrawn"].keys()
        first, second = warnings_in(caplog)
        assert first.startswith("The next provider replaces route_few.cu") and "illegal memory access" in first
        assert second.startswith("The next provider replaces tiled_gemm.cu") and "its limit is 0.02" in second
    # A wrong result came before the crash and may have caused it, so the crash had to show again.
    assert [options.withdrawn for options in run_here.all_options] == [
        (),
        ("tiled_gemm.cu",),
        ("tiled_gemm.cu", "route_few.cu"),
    ]
    assert warm_up(started.runner, quiet=True)["linear"] == ["triton"]


def test_a_library_that_fails_gives_way_to_our_kernel(run_here, monkeypatch):
    faults.use_stand_ins(monkeypatch.setattr, {"select_entries flashinfer": "oldest entries"})
    monkeypatch.setattr(providers, "_obstacle", lambda config, device: None)
    config = shallow_config(dsa_topk_backend="flashinfer")
    verdict = start_up.pass_self_test(config, 0, CPU)
    assert list(verdict.withdrawn) == ["flashinfer"] and not cards._withdrawn(CPU)
    assert start_up.agree_on_providers(config, verdict, Group(), CPU).dsa_topk_backend == "finback"


def test_start_up_ends_when_the_last_provider_fails_and_tries_again_next_time(run_here, monkeypatch):
    planted = {"sparse_attention": "not a number"}
    faults.use_stand_ins(monkeypatch.setattr, planted)
    with pytest.raises(StartupError, match=r"no other kernel serves op sparse_attention \(triton\) at 4 rows"):
        worker.start_rank(shallow_config(), "", 0)
    assert start_up.pass_self_test(shallow_config(disable_self_test=True), 0, CPU) is None
    planted.clear()
    assert start_up.pass_self_test(shallow_config(), 0, CPU).passed


def test_no_failure_hides_another_from_a_thorough_test(run_here, monkeypatch):
    planted = {"rope_table": "raises", "quantized_linear": "not a number", "shared_expert": "wrong row"}
    faults.use_stand_ins(monkeypatch.setattr, planted | {"route route_few.cu": "other integers"})
    verdict = find_verdict(partial(run_here, sample_config(shallow_config())), Options(thorough=True), None)
    assert verdict.unserved.keys() == planted.keys() and list(verdict.withdrawn) == ["route_few.cu"]
    assert verdict.runs[-1].is_complete and not verdict.runs[-1].failures


def test_the_block_scaled_gemm_is_withdrawn_though_it_is_a_triton_kernel():
    wrong = Check(op="linear", kernels=("add_parts", "scaled_gemm"), measures=(Measure("result", 0.5, 0.01),))
    verdict = find_verdict(lambda asked: Run(checks=[wrong] * (not asked.withdrawn), is_complete=True), Options(), None)
    assert verdict.passed and list(verdict.withdrawn) == ["scaled_gemm"]


def test_a_library_is_withdrawn_before_our_kernels_around_it():
    kernels = (entries.MQA_LOGITS, "indexer_select.cu", "scaled_scores")
    wrong = Check(op="select_entries", kernels=kernels, measures=(Measure("result", 0.5, 0.01),))
    verdict = find_verdict(lambda asked: Run(checks=[wrong] * (not asked.withdrawn), is_complete=True), Options(), None)
    assert verdict.passed and list(verdict.withdrawn) == [entries.MQA_LOGITS]


def test_a_test_that_cannot_finish_warns_and_is_not_trusted_later(monkeypatch, tmp_path, caplog):
    faults.use_stand_ins(monkeypatch.setattr, {})
    runs = [Run(is_complete=True), Run(problem="the device ran out of memory")]
    monkeypatch.setattr(start_up, "run_child", lambda config, options: runs.pop())
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    outcomes = [start_up.summarize(start_up.pass_self_test(shallow_config(), 0, CPU))["outcome"] for _ in range(3)]
    assert outcomes == ["incomplete", "passed", "passed"]
    assert warnings_in(caplog) == ["The self-test did not check every kernel: the device ran out of memory"]


def test_a_verdict_belongs_to_a_card_its_driver_the_versions_and_the_launch(monkeypatch):
    config, card = sample_config(shallow_config()), {"id": "a", "driver": "580.1"}
    digests = [store.digest(config, card | change) for change in ({}, {"id": "b"}, {"driver": "580.2"})]
    digests += [store.digest(sample_config(shallow_config(**change)), card) for change in ({"tp_size": 2}, {})]
    assert digests.pop() == digests[0] == store.digest(sample_config(shallow_config(port=1, random_seed=5)), card)
    monkeypatch.setenv("DISABLE_MMA_V3", "1")
    digests.append(store.digest(config, card))
    monkeypatch.setattr(store.metadata, "version", lambda package: "9.9")
    digests.append(store.digest(config, card))
    assert len(set(digests)) == 6


@pytest.mark.parametrize("damage", [b"", b'{"runs": [', b"\xff\xfe", b"[]"])
def test_ranks_that_share_a_card_test_it_once_whatever_the_file_held(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    found = []
    with store.locked("finback-self-test", "verdict.json") as file:
        file.write(damage)

    def find():
        found.append(threading.Event().wait(0.05))
        checks = [Check(op="linear", measures=(Measure("result", 0.001, 0.01),))]
        return find_verdict(lambda options: Run(checks=checks, is_complete=True), Options(), None)

    ranks = [threading.Thread(target=store.stored_or_found, args=("verdict", find, bool)) for _ in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, ranks))
    assert store.stored_or_found("verdict", find, bool)[1] and len(found) == 1


def test_matrices_that_are_left_in_blocks_are_named_in_a_warning(monkeypatch, caplog):
    blocks = Matrix(torch.empty(0), torch.empty(0), Layout.BLOCKS, Format.Q8, 32, 32)
    tiles = blocks._replace(layout=Layout.TILES)
    model = {"layers": [{"query": each, "output": tiles} for each in (blocks, tiles, blocks)], "merge": blocks}
    monkeypatch.setattr(worker, "slow_matrices", lambda _: providers.slow_matrices(model))
    assert Driver(shallow_config()).worker.state()["slow_matrices"] == ["layers.{0,2}.query", "merge"]
    assert warnings_in(caplog)[-1].endswith("a slower GEMM serves them: layers.{0,2}.query; merge")


@pytest.mark.gpu
def test_a_fault_in_a_real_kernel_drops_the_op_to_triton(run_here, monkeypatch, tmp_path):
    from finback_kernels.gemm import linear_gpu as linear

    def spoilt(x, weight, out, *arguments, **options):
        plain(x, weight, out, *arguments, **options)
        out[-1] *= 1.1

    def run(options):
        with closing(Journal(tmp_path, str(len(options.withdrawn)))) as journal:
            with recording(journal):
                run_sample(sample_config(config), options, torch.device("cuda", 0), journal)
            return journal.read()

    plain, config = linear.tiled_gemm, shallow_config(device="cuda")
    monkeypatch.delenv("TRITON_CACHE_DIR")
    monkeypatch.setattr(linear, "tiled_gemm", spoilt)
    verdict = find_verdict(run, Options(), None)
    assert verdict.passed and list(verdict.withdrawn) == ["tiled_gemm.cu"], verdict.unserved or verdict.gaps
    state = Driver(config).worker.state()
    assert "scaled_gemm" in state["kernels"]["linear"]
    assert "layers.{0}.attention.heads.query" in state["slow_matrices"]


if __name__ == "__main__":
    run_tests(__file__)
