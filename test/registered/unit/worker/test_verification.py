"""Verification, rollback and cutting, under a drafter whose acceptance pattern is chosen."""

import itertools

import numpy as np
import pytest
import torch

from finback.messages.requests import LogprobParams, Sampling
from finback.models.kv_cache import KVCache
from finback.models.step import Step
from finback.worker import stages
from finback_kernels.op import tensors_in
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.runner import TINY, Driver, tiny_config
from support.scripted import ScriptedDriver, with_drafter

register_cpu_ci(est_time=25)
register_cuda_ci(est_time=60)

G, TOP, EOS = 5, LogprobParams(num_top=2), 1
SMALL = {"context_length": 96, "max_running_requests": 6}
BUCKETS = {"cuda_graph_bs_prefill": [48], "cuda_graph_bs_tail": [40], "cuda_graph_bs_decode": [2, 6]}


@pytest.fixture(scope="module")
def drivers():
    return Driver(tiny_config(**SMALL)), ScriptedDriver(with_drafter(tiny_config(**SMALL, **BUCKETS), G))


@pytest.fixture
def plain(drivers):
    drivers[0].reset()
    return drivers[0]


@pytest.fixture
def driver(drivers):
    drivers[1].reset()
    return drivers[1]


def assert_follows(sequence, token_ids, logprobs):
    count = len(sequence.token_ids)
    assert count > 1 and sequence.token_ids == token_ids[:count]
    assert sequence.logprobs == pytest.approx(logprobs[:count], abs=1e-4)


def start_both(plain, driver, prompts, num_tokens, patterns, samplings=None):
    """Returns each prompt's finished sequence without speculation, and its unstarted one with."""
    options = [{"sampling": sampling} for sampling in samplings] if samplings else [{}] * len(prompts)
    expected = [plain.start(prompt, TOP, **option) for prompt, option in zip(prompts, options, strict=True)]
    plain.prefill(expected)
    plain.decode_until(expected, num_tokens)
    scripts = zip(prompts, expected, patterns, options, strict=True)
    return expected, [driver.start_scripted(p, e.token_ids, n, TOP, **option) for p, e, n, option in scripts]


def assert_all_follow(sequences, expected):
    for sequence, baseline in zip(sequences, expected, strict=True):
        assert_follows(sequence, baseline.token_ids, baseline.logprobs)
        assert [entry.top_ids for entry in sequence.output_logprobs] == [
            s.top_ids for s in baseline.output_logprobs[: len(sequence.output_logprobs)]
        ]


def main_pool_rows(driver, sequence, length):
    """What each main pool holds of the sequence's first `length` tokens."""
    model, size, pages = driver.worker.model, driver.config.page_size, sequence.running.pages
    sized = (
        tensors_in(KVCache.allocate(model.declare_cache, size, count, 1, torch.device("meta")).tensors)
        for count in (1, 2)
    )
    found = []
    for pool, one, two in zip(tensors_in(driver.runner.stages.cache), *sized, strict=True):
        if per_page := len(two) - len(one):
            held = torch.cat([pool[page * per_page : (page + 1) * per_page] for page in pages])
            found.append(held[: length * per_page // size])
    return found


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "boundary", "num_drafts"),
    [
        ("v41-tiny", 16, 4),
        ("v4-dspark-tiny", 128, 1),
        *(slow("v41-tiny", 16, count) for count in (1, 5, 7)),
        *(slow("v4-dspark-tiny", 128, count) for count in (4, 5, 7)),
    ],
)
def test_rejected_drafts_leave_no_trace_around_a_compression_boundary(name, boundary, num_drafts):
    """Every request is a prefix of one greedy sequence. The boundary is also a page's."""
    cases = list(itertools.product(range(boundary - num_drafts - 1, boundary + 1), range(num_drafts + 1)))
    sizes = {"max_running_requests": len(cases), "max_total_tokens": 256 * len(cases), "chunked_prefill_size": 1024}
    flags = {"page_size": boundary, "context_length": 256, "enable_decoder_swa_bounded_replay": False}
    config = tiny_config(model_path=str(TINY.parent / name / "model"), **sizes, **flags)
    plain, driver = Driver(config), ScriptedDriver(with_drafter(config, num_drafts))
    num_tokens, prompt = 2 * config.model.window, plain.random_ids(cases[0][0])
    (expected,) = plain.generate([prompt], num_tokens + 2 * num_drafts + 2, LogprobParams())
    random, sequences = np.random.default_rng(0), []
    for length, first in cases:
        done, output = expected.token_ids[: length - len(prompt)], expected.token_ids[length - len(prompt) :]
        pattern = [first, *random.integers(num_drafts + 1, size=len(output) - 1).tolist()]
        sequences.append(driver.start_scripted(prompt + done, output, pattern, LogprobParams()))
    driver.prefill(sequences)
    driver.decode_until(sequences, num_tokens)

    for sequence, (length, first) in zip(sequences, cases, strict=True):
        assert sequence.runs[0].num_accepted == first
        assert_follows(sequence, expected.token_ids[length - len(prompt) :], expected.logprobs[length - len(prompt) :])
        kept = length + num_tokens - 1
        actual_rows, expected_rows = main_pool_rows(driver, sequence, kept), main_pool_rows(plain, expected, kept)
        assert any(rows.any() for rows in expected_rows)
        torch.testing.assert_close(actual_rows, expected_rows, rtol=0, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "boundary"), [("v41-tiny", 16), ("v4-dspark-tiny", 128)])
def test_the_kernels_give_the_same_bits_whatever_was_rejected(name, boundary):
    """Rounding differs from a run without drafts, so two runs of the same shapes are compared. A bias fixes the ids."""
    flags = {"page_size": boundary, "context_length": 256, "chunked_prefill_size": 64, "cuda_graph_bs_decode": [4]}
    driver = ScriptedDriver(with_drafter(tiny_config("cuda", model_path=str(TINY.parent / name / "model"), **flags), G))
    prompts, sampling = [driver.random_ids(boundary - back) for back in (1, 2, 4, 7)], Sampling(logit_bias=((7, 1e4),))
    patterns = np.random.default_rng(0).integers(G + 1, size=(4, 80)).tolist()

    def run(wrong_by):
        driver.reset()
        driver.target.wrong_by.fill_(wrong_by)
        scripts = zip(prompts, patterns, strict=True)
        sequences = [driver.start_scripted(ids, [7] * 80, counts, TOP, sampling=sampling) for ids, counts in scripts]
        driver.prefill(sequences)
        driver.decode(sequences, 12)
        for sequence, counts in zip(sequences, patterns, strict=True):
            assert [run.num_accepted for run in sequence.runs] == [counts[run.anchor] for run in sequence.runs]
        return [sequence.output_logprobs for sequence in sequences]

    assert run(1) == run(100)


def test_penalties_minimum_length_and_seeded_draws_hold_inside_runs(plain, driver):
    attracted = ((5, 30.0), (9, 29.0), (11, 28.0))  # so that tokens repeat until a penalty tells
    samplings = [
        Sampling(temperature=0.0, frequency_penalty=2.0, logit_bias=attracted),
        Sampling(temperature=0.0, repetition_penalty=1.5, presence_penalty=2.0, logit_bias=attracted),
        Sampling(temperature=0.0, min_new_tokens=10, stop_token_ids=(EOS,), logit_bias=((EOS, 100.0),)),
        Sampling(seed=3, top_k=4),
        Sampling(seed=4, temperature=1.5, top_p=0.9, frequency_penalty=1.0, logit_bias=attracted),
        Sampling(temperature=0.0, frequency_penalty=2.0, logit_bias=attracted),
    ]
    patterns = [G, G, G, G, 3, 1]  # the last two have rejected rows, which must not be tallied
    expected, sequences = start_both(plain, driver, [plain.random_ids(4)] * 6, 19, patterns, samplings)
    driver.prefill(sequences)
    driver.decode(sequences, 3)
    assert_all_follow(sequences, expected)
    assert [[run.num_accepted for run in sequence.runs] for sequence in sequences] == [[n] * 3 for n in patterns]
    assert sequences[2].token_ids.index(EOS) == 10
    assert 1 < len(set(sequences[0].token_ids)) < 10
    assert driver.runner.step_counts == {"prefill_graph": 1, "tail_graph": 1, "draft_graph": 3, "decode_graph": 3}


def test_chunks_of_a_runs_length_beside_verify_rows_stay_chunks(plain, driver):
    prompts = [plain.random_ids(length) for length in (3, G + 1, 2 * (G + 1), 40)]
    expected, sequences = start_both(plain, driver, prompts, 20, [2, G, 0, 4])
    first, second, third, long = sequences
    driver.launch((first, 3))
    driver.launch((first, G + 1), (third, G + 1), (long, 20), (second, G + 1))
    driver.launch((second, G + 1), (first, G + 1), (long, 20), (third, G + 1))
    driver.decode(sequences, 1)
    assert_all_follow(sequences, expected)
    assert [len(sequence.token_ids) for sequence in sequences] == [10, 13, 2, 6]
    assert not any(kind.endswith("eager") for kind in driver.runner.step_counts)


@pytest.mark.parametrize("beside_a_chunk", [False, True])
def test_a_cut_runs_fewer_rows_and_keeps_the_likeliest_drafts(plain, driver, monkeypatch, beside_a_chunk):
    expected, sequences = start_both(plain, driver, [plain.random_ids(n) for n in (3, 4, 5, 6, 20)], 14, [G] * 5)
    *decoding, chunked = sequences
    nan = float("nan")
    confidences = [[-9, 9, 9, 9, 9], [9, 9, 9, 9, 9], [9, 9, 0, -9, 9], [nan, 9, 9, 9, 9]]
    for sequence, values in zip(decoding, confidences, strict=True):
        driver.target.confidences[sequence.running.req_index] = torch.tensor(values)
    driver.prefill(decoding)
    steps = []
    monkeypatch.setattr(stages, "Step", lambda **fields: steps.append(Step(**fields)) or steps[-1])

    caps, driver.bucketed = [G + 1, 4, G + 1, G + 1], False
    driver.launch(*zip(decoding, caps, strict=True), *[(chunked, 20)] * beside_a_chunk, num_cut_drafts=12)
    assert len(steps[0].positions) == 10 + 20 * beside_a_chunk
    driver.bucketed = True
    driver.launch(*zip(decoding, caps, strict=True), num_cut_drafts=12)  # in the graph for two requests' rows
    driver.decode_until([decoding[0]], 9)
    assert [[run.num_verified for run in sequence.runs[:2]] for sequence in decoding] == [[n, n] for n in (0, 3, 3, 0)]
    assert decoding[0].runs[2].num_verified == G
    assert_all_follow(decoding, expected[:4])
    assert chunked.token_ids == expected[4].token_ids[:beside_a_chunk]


def test_no_row_reaches_the_context_limit(plain, driver):
    limit = driver.config.context_length
    prompts = [plain.random_ids(limit - G - 2), plain.random_ids(limit - 2)]
    expected = [plain.generate([prompt], limit - len(prompt) + 1, TOP)[0] for prompt in prompts]
    sequences = [driver.start_scripted(p, e.token_ids, G, TOP) for p, e in zip(prompts, expected, strict=True)]
    driver.prefill(sequences)
    while running := [sequence for sequence in sequences if sequence.request.length < limit]:
        driver.launch(*((sequence, min(G + 1, limit - sequence.request.length)) for sequence in running))
        driver.collect()
    assert_all_follow(sequences, expected)
    assert [[run.num_verified for run in sequence.runs] for sequence in sequences] == [[G, 0], [1]]
    assert driver.runner.stages.tables.requests.lengths.max() == limit


if __name__ == "__main__":
    run_tests(__file__)
