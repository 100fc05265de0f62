"""The checkpoints' own drafters in a worker. A broken one still gives the right text, so accept lengths are checked."""

import dataclasses
import json
from contextlib import nullcontext
from itertools import takewhile

import numpy as np
import pytest
import torch

from finback.errors import StartupError
from finback.messages.requests import LogprobParams, Sampling
from finback.models.drafter import Drafts
from finback.models.step import Step
from finback.worker import speculation
from finback.worker.warm_up import warm_up
from finback.worker.worker import Worker, load_model
from finback_kernels.op import tensors_in
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.runner import DEVICES, TINY, Driver, tiny_config, without_graphs
from support.scripted import with_drafter

register_cpu_ci(est_time=20)
register_cuda_ci(est_time=120)

DRAFTERS = {"v41": (5, "dspark"), "v4-dspark": (5, "dspark"), "v4": (3, "mtp"), "v32": (3, "mtp")}
BUCKETS = {"cuda_graph_bs_prefill": [48], "cuda_graph_bs_decode": [4]}


def make_config(name, device="cpu", num_drafts=None, graphed=True, full_verify_rows=None, **flags):
    page_size = 128 if name.startswith("v4-") or name == "v4" else 16
    flags = {"page_size": page_size, "context_length": 512, "enable_decoder_swa_bounded_replay": False} | flags
    config = tiny_config(device, model_path=str(TINY.parent / f"{name}-tiny" / "model"), **flags)
    default_drafts, drafter = DRAFTERS[name]
    return with_drafter(
        config, num_drafts or default_drafts, drafter, graphed=graphed, full_verify_rows=full_verify_rows
    )


@dataclasses.dataclass
class Golden:
    prompt: list
    token_ids: list
    logprobs: list
    drafts: list  # by the anchor's index in the output; MTP's goldens have a whole chain only for the first

    def num_right(self, anchor):
        pairs = zip(self.drafts[anchor], self.token_ids[anchor + 1 :], strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def read_goldens(name):
    """Three cases that have drafts: the two shortest, and the first that is longer than the prefill bucket."""
    goldens = []
    for case in json.loads((TINY.parent / f"{name}-tiny" / "golden.json").read_text())["cases"]:
        if name == "v41":
            drafts = [draft["draft_ids"] for draft in case["dspark"]]
        elif name == "v4-dspark":
            drafts = case["dspark_draft_ids"]
        else:
            drafts = [case["mtp_chain_ids"][:3], *([token] for token in case["mtp_draft_ids"][1:])]
        exact = case.get("exact", case)
        goldens += [Golden(case["input_ids"], exact["greedy_ids"], exact["greedy_logprobs"], drafts)] * bool(drafts)
    return [*goldens[:2], next(golden for golden in goldens if len(golden.prompt) > 48)]


def run_goldens(driver, goldens, num_tokens):
    """The first request decodes beside the others' chunks."""
    driver.reset()
    first, *rest = sequences = [driver.start(golden.prompt, LogprobParams()) for golden in goldens]
    driver.prefill([first])
    driver.launch((first, driver.config.verify_width), (rest[0], len(goldens[1].prompt)), (rest[1], 9))
    driver.prefill(rest, chunk=48)
    driver.decode_until(sequences, num_tokens)
    return sequences


def assert_golden_runs(sequences, goldens):
    """Where the goldens have one draft of a chain, it bounds the accept length from one side."""
    totals = []
    for sequence, golden in zip(sequences, goldens, strict=True):
        assert sequence.token_ids == golden.token_ids[: len(sequence.token_ids)]
        assert sequence.logprobs == pytest.approx(golden.logprobs[: len(sequence.token_ids)], abs=1e-4)
        for run in sequence.runs:
            known = golden.drafts[run.anchor]
            assert run.drafts[: len(known)] == known[: len(run.drafts)]
            assert min(run.num_accepted, len(known)) == min(golden.num_right(run.anchor), len(run.drafts))
            totals.append(run.num_accepted)
    assert min(totals) < max(totals)


@pytest.mark.parametrize("name", DRAFTERS)
def test_accept_lengths_are_those_of_the_goldens_graphed_and_eager(name):
    driver, goldens = Driver(make_config(name, **BUCKETS)), read_goldens(name)
    for how, mode in (("graph", nullcontext()), ("eager", without_graphs(driver, padded=False))):
        with mode:
            assert_golden_runs(run_goldens(driver, goldens, 8), goldens)
        assert set(driver.runner.step_counts) == {f"{stage}_{how}" for stage in ("draft", "decode", "prefill")}


def drafts_after(driver, prompt, depths, output_length):
    """Runs steps of these depths, then undrafted ones up to this length, and returns a whole draft's run."""
    driver.reset()
    sequence = driver.start(prompt)
    driver.prefill([sequence])
    for depth in depths:
        driver.launch((sequence, depth + 1), depth=depth)
    driver.collect()
    while len(sequence.token_ids) < output_length:
        driver.launch((sequence, 1), depth=None if not depths else 0)
        driver.collect()
    driver.decode([sequence], 1)
    return sequence


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", DRAFTERS)
def test_steps_that_draft_less_or_nothing_leave_the_drafters_cache_as_it_would_be(name, device):
    """The other run drafts in full at every step, and verifies nothing."""
    driver = Driver(make_config(name, device, full_verify_rows=1, cuda_graph_bs_decode=[1], max_running_requests=1))
    prompt, is_mtp = read_goldens(name)[1].prompt, DRAFTERS[name][1] == "mtp"
    caches, sequences = [], []
    for depths in ([0, 0, 1, 0] if is_mtp else [0], []):
        sequences.append(drafts_after(driver, prompt, depths, 8))
        caches.append([pool.clone() for pool in tensors_in(driver.runner.stages.cache)])
        assert not {"draft_eager", "decode_eager"} & set(driver.runner.step_counts)
    paused, steady = sequences
    assert [len(run.drafts) for run in paused.runs[:3]] == [0, 0, is_mtp] and paused.runs[-1].anchor == 7
    if device == "cpu" or not is_mtp:  # in bfloat16 a step of two tokens may round otherwise
        assert paused.token_ids == steady.token_ids and paused.runs[-1].drafts == steady.runs[-1].drafts
        torch.testing.assert_close(*caches, rtol=0, atol=1e-3, equal_nan=True)


def test_an_eager_drafter_leaves_the_target_its_graphs():
    driver, goldens = Driver(make_config("v32", num_drafts=1, graphed=False, **BUCKETS)), read_goldens("v32")
    assert_golden_runs(run_goldens(driver, goldens, 8), goldens)
    assert set(driver.runner.step_counts) == {"draft_eager", "decode_graph", "prefill_graph"}


def poison_pools(driver):
    """Whatever reads a row that its request has not written then goes far astray."""
    for pool in tensors_in(driver.runner.stages.cache):
        pool.fill_(1e4)


def test_under_decoder_replay_a_draft_sees_the_kept_rows_and_no_others():
    config = make_config("v41", enable_decoder_swa_bounded_replay=True, chunked_prefill_size=64, max_running_requests=5)
    driver, window = Driver(config), config.model.window
    prompts = [driver.random_ids(length) for length in (3, window - 1, window, window + 1, 65)]
    logprob_params = [LogprobParams(), LogprobParams(), LogprobParams(), LogprobParams(prompt_from=1), LogprobParams()]
    expected = [
        driver.start(prompt, logprob_params) for prompt, logprob_params in zip(prompts, logprob_params, strict=True)
    ]
    driver.prefill(expected)
    driver.decode(expected, 2)

    driver.reset()
    poison_pools(driver)
    first, *short, long = sequences = [driver.start(*pair) for pair in zip(prompts, logprob_params, strict=True)]
    driver.launch((first, 3), (long, 40))
    driver.launch((first, 6), *((sequence, len(sequence.ids)) for sequence in short))
    driver.launch((first, 6), (long, 24))
    driver.launch(*((sequence, 6) for sequence in short), (long, 1))
    driver.decode(sequences[1:], 1)
    driver.decode([long], 1)
    assert len(short[-1].prompt_logprobs) == window
    for actual, wanted in zip(sequences, expected, strict=True):
        assert [run[:4] for run in actual.runs] == [run[:4] for run in wanted.runs]
        confidences = [[run.confidences for run in sequence.runs] for sequence in (actual, wanted)]
        np.testing.assert_allclose(*confidences, atol=1e-3, equal_nan=False)


@pytest.mark.parametrize("name", DRAFTERS)
def test_a_draft_stays_below_the_context_limit(name, monkeypatch):
    golden, positions = read_goldens(name)[1], []
    limit = len(golden.prompt) + 2
    driver = Driver(make_config(name, context_length=limit))
    monkeypatch.setattr(speculation, "Step", lambda **fields: positions.append(fields["positions"]) or Step(**fields))
    sequence = driver.start(golden.prompt, LogprobParams())
    driver.prefill([sequence])
    while room := limit - sequence.request.length:
        driver.launch((sequence, room))
        driver.collect()
    assert sequence.token_ids == golden.token_ids[:3]
    assert sequence.logprobs == pytest.approx(golden.logprobs[:3], abs=1e-4)
    assert torch.cat(positions).max() == limit - 1


def test_drafts_that_share_the_targets_noise_are_accepted_when_sampling():
    driver, prompt = Driver(make_config("v4", num_drafts=1, max_running_requests=8)), read_goldens("v4")[1].prompt
    sequences = [driver.start(prompt, sampling=Sampling(seed=seed, temperature=1000.0)) for seed in range(8)]
    driver.prefill(sequences)
    driver.decode(sequences, 2)
    # All 512 tokens are about as likely at this temperature, so independent draws would hardly ever agree.
    assert np.mean([run.num_accepted for sequence in sequences for run in sequence.runs]) > 0.8
    assert len({token for sequence in sequences for token in sequence.token_ids}) > 25


@pytest.mark.parametrize(
    "flags",
    [{"max_total_tokens": 16}, {"context_length": 2}, {"chunked_prefill_size": 3, "context_length": 20}],
    ids=str,
)
def test_start_up_fits_the_smallest_limits(flags):
    driver = Driver(make_config("v32", **BUCKETS, **flags))
    warm_up(driver.runner, quiet=True)
    golden = read_goldens("v32")[0]
    sequence = driver.start(golden.prompt)
    driver.launch((sequence, 1))
    driver.launch((sequence, min(4, driver.runner.context_limit - 1)))
    driver.collect()
    assert sequence.token_ids == golden.token_ids[:2] and driver.runner.step_counts["draft_graph"] == 1


@dataclasses.dataclass(frozen=True)
class Planted:
    """A drafter whose drafts pass through `fault`."""

    drafter: object
    fault: object

    def __getattr__(self, name):
        return getattr(self.drafter, name)

    def draft(self, drafting, cache):
        return self.fault(self.drafter.draft(drafting, cache))


@pytest.mark.parametrize("device", DEVICES)
def test_the_guards_cover_the_draft_graph(device):
    config = make_config("v41", device, cuda_graph_bs_decode=[1], max_running_requests=1, chunked_prefill_size=96)
    model, stale = load_model(config), torch.zeros(1, 5, device=device)

    def refusal(fault):
        with pytest.raises(StartupError) as raised:
            Worker(config, dataclasses.replace(model, drafter=Planted(model.drafter, fault)))
        return str(raised.value)

    message = refusal(lambda drafts: Drafts(drafts.token_ids, stale))
    assert "the 1-request draft graph" in message and "reads a tensor bound at capture" in message
    counter = iter(range(10**6))
    message = refusal(lambda drafts: Drafts(drafts.token_ids, drafts.confidences + next(counter)))
    assert "the 1-request draft graph" in message and "frozen at capture" in message


@pytest.mark.gpu
@pytest.mark.parametrize("name", DRAFTERS)
def test_cuda_graphs_equal_eager_steps_and_accept_as_the_goldens_do(name):
    sizes = {"max_running_requests": 4, "chunked_prefill_size": 64}
    driver, goldens = Driver(make_config(name, "cuda", **sizes, **BUCKETS)), read_goldens(name)
    graphed = run_goldens(driver, goldens, 12)
    assert set(driver.runner.step_counts) == {"draft_graph", "decode_graph", "prefill_graph"}
    with without_graphs(driver, padded=True):
        for replayed, eager in zip(graphed, run_goldens(driver, goldens, 12), strict=True):
            assert (replayed.token_ids, replayed.runs, replayed.output_logprobs) == (
                eager.token_ids,
                eager.runs,
                eager.output_logprobs,
            )

    # Rounding may change a close choice, so only the first drafts made on the golden path are compared.
    agreements = [
        run.drafts[0] == golden.drafts[run.anchor][0]
        for sequence, golden in zip(graphed, goldens, strict=True)
        for run in sequence.runs
        if run.anchor < len(golden.drafts)
        and sequence.token_ids[: run.anchor + 1] == golden.token_ids[: run.anchor + 1]
    ]
    assert agreements and np.mean(agreements) > 0.6, [sequence.runs for sequence in graphed]

    driver.reset()
    sequences = [
        driver.start(golden.prompt[:8], LogprobParams(num_top=2), sampling=Sampling(top_k=4)) for golden in goldens
    ]
    width = driver.config.verify_width
    torch.cuda.set_sync_debug_mode("error")
    try:
        driver.launch(*((sequence, len(sequence.ids)) for sequence in sequences[:2]))
        driver.launch((sequences[0], width), (sequences[1], width), (sequences[2], 8), num_cut_drafts=2)
        driver.launch(*((sequence, width) for sequence in sequences), num_cut_drafts=4)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    driver.collect()
    assert sum(sequence.runs[-1].num_verified for sequence in sequences) == 3 * (width - 1) - 4
    assert driver.worker.state()["compilations_since_ready"] == 0


if __name__ == "__main__":
    run_tests(__file__)
