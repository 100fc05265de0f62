"""`--enable-deterministic-inference`: what it refuses, its check at start-up, its collectives, and a mixed load."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from finback import Engine
from finback.bench.presets import PRESETS
from finback.config import resolve_config
from finback.errors import StartupError
from finback.messages.identity import CacheIdentity
from finback.messages.requests import LogprobParams, Sampling
from finback.worker import determinism
from finback.worker.self_test.sample import sample_config
from finback_kernels.gpu import cards
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.runner import Driver, tiny_config
from support.wide import on_ranks, parts_of, reduce_in_order, rows_of
from support.widened import write_widened

register_cpu_ci(est_time=8)
register_cuda_ci(est_time=600)

BENCHMARK = Path(__file__).parents[3] / "benchmark" / "determinism.py"
EXPERTS_ON_TWO = {"tp_size": 2, "ep_size": 2}


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"device": "cpu", "dtype": "bfloat16"}, "--device cpu"),
        ({"dtype": "float32"}, "--dtype float32"),
        ({"enable_encoder_swa_bounded_replay": True}, "--enable-encoder-swa-bounded-replay"),
        ({"enable_eplb": True, **EXPERTS_ON_TWO}, "--enable-eplb"),
        ({"ep_num_redundant_experts": 2, **EXPERTS_ON_TWO}, "--ep-num-redundant-experts"),
        ({"pp_size": 2}, "--pp-size"),
    ],
)
def test_what_cannot_keep_the_promise_is_refused_by_name(flags, named):
    with pytest.raises(StartupError, match=f"--enable-deterministic-inference does not work with .*{named}"):
        tiny_config(**{"device": "cuda", "enable_deterministic_inference": True, **flags})


def test_other_cards_and_matrices_outside_tiles_are_refused(monkeypatch):
    monkeypatch.setattr(cards, "capability", lambda device: (10, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA B200")
    with pytest.raises(StartupError, match=r"Hopper GPU.*B200"):
        determinism.require_hopper(torch.device("cpu"))
    with pytest.raises(StartupError, match=r"tiled GEMM.*layers\.\{0\}\.query"):
        determinism.require_tiles(["layers.{0}.query"])


def test_its_pages_come_only_from_servers_of_the_same_mode_and_layout():
    default = tiny_config()
    on = replace(default, enable_deterministic_inference=True)
    links = ({}, {"nnodes": 2}, {"disable_custom_all_reduce": True})
    configs = [default, on, *(replace(on, tp_size=2, **flags) for flags in links)]
    assert len({CacheIdentity.of(config, "", []) for config in configs}) == len(configs)


@pytest.mark.parametrize("drafter", [None, "DSPARK"])
def test_the_check_pairs_each_token_with_itself_and_sees_a_last_bit(drafter):
    """The CPU's sums depend on the batch, by about a last bit."""
    runner = Driver(tiny_config(chunked_prefill_size=8, speculative_algorithm=drafter)).runner
    with pytest.raises(StartupError, match=r"failed its check on cpu: .* in a (prefill|decode step) of \d+"):
        determinism.DeterminismCheck(runner).run()
    _, among_others, alone = zip(*determinism.DeterminismCheck(runner).measure(), strict=True)
    assert [entry.logprob for entry in among_others] == pytest.approx([entry.logprob for entry in alone], abs=1e-4)


def test_a_neighbour_with_a_penalty_does_not_change_how_logprobs_round():
    driver, params, found = Driver(tiny_config()), LogprobParams(num_top=20), []
    for penalty in (0.0, 0.5):
        samplings = Sampling(seed=1, temperature=0.7), Sampling(seed=2, frequency_penalty=penalty)
        sequences = [driver.start([3, 4, 5], params, sampling=sampling) for sampling in samplings]
        driver.prefill(sequences)
        found.append(sequences[0].output_logprobs)
        driver.reset()
    assert found[0] == found[1]


def test_ranks_are_added_in_float32_and_rounded_once_at_any_size():
    expected = sum(rows_of(rank).float() for rank in range(4)).bfloat16()
    for rank, (summed, own) in enumerate(on_ranks(tiny_config(tp_size=4), reduce_in_order)):
        assert all(rows.equal(part) for rows, part in zip(summed, parts_of(expected), strict=True))
        assert own.equal(expected[2 * rank : 2 * rank + 2])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("preset", "options"),
    [
        ("v41-slice", "--drafter DSPARK"),
        ("v41-slice", "--no-enable-decoder-swa-bounded-replay"),
        ("v4-slice", "--drafter EAGLE"),
        ("v32-slice", "--drafter EAGLE"),
    ],
)
def test_a_thousand_requests_keep_their_bits(tmp_path, preset, options):
    """On a layer of each kind, at the real widths."""
    path = tmp_path / "config.json"
    path.write_text(json.dumps(PRESETS[preset].settings))
    config = resolve_config(model_path=str(tmp_path), load_format="dummy", skip_tokenizer_init=True)
    path.write_text(json.dumps(sample_config(config).model.settings))
    flags = f"--model-path {tmp_path} --load-format dummy --max-total-tokens 65536 {options}"
    subprocess.run([sys.executable, BENCHMARK, *flags.split()], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layout",
    [
        {"tp_size": 2, "moe_a2a_backend": "megamoe"},
        {"tp_size": 2, "disable_custom_all_reduce": True},
        {"tp_size": 2, "attn_dp_size": 2},
    ],
    ids=["megamoe", "nccl", "dp"],
)
def test_ranks_pass_the_check_at_start_up(tmp_path, layout):
    sizes = {"chunked_prefill_size": 64, "max_running_requests": 4, "context_length": 512, "max_total_tokens": 4096}
    flags = {"gpu_id_step": 0, "disable_cuda_graph": True, "disable_self_test": True, **sizes, **layout}
    with Engine(model_path=write_widened(tmp_path), enable_deterministic_inference=True, **flags) as engine:
        assert engine.get_server_info()["enable_deterministic_inference"]


if __name__ == "__main__":
    run_tests(__file__)
