"""What the sampler draws, and the logprobs reported beside it."""

import math

import pytest
import torch

from finback.messages.plans import Admit
from finback.messages.requests import LogprobParams, Sampling
from finback.worker.logprobs import compute_prompt_logprobs, gather_logprobs
from finback.worker.sampler import Sampler
from finback_kernels.sampling.tokens import gumbel_noise
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=10)
register_cuda_ci(est_time=60)

CPU = torch.device("cpu")
PROMPT_LENGTH = 5
PROBABILITIES = torch.tensor([0.1, 0.4, 0.05, 0.25, 0.2])
NUM_DRAWS = 2000


def admit(row=1, output_ids=(), **values):
    return Admit(row, 0, PROMPT_LENGTH, 0, 0, 0, Sampling(**values), None, list(output_ids))


def draw(sampler, logits, rows, position):
    rows = torch.tensor(rows, dtype=torch.int32)
    return sampler.sample(logits.expand(len(rows), -1), rows, torch.full_like(rows, position)).tolist()


def generate(logits, count, output_ids=(), **values):
    """Draws again and again from the same logits."""
    logits = torch.as_tensor(logits, dtype=torch.float32)
    sampler = Sampler(1, len(logits), CPU)
    sampler.admit([admit(output_ids=output_ids, **values)])
    first = PROMPT_LENGTH - 1 + len(output_ids)
    return [draw(sampler, logits, [1], position)[0] for position in range(first, first + count)]


def assert_distributed_as(tokens, weights):
    expected = torch.as_tensor(weights) / sum(weights) * len(tokens)
    counts = torch.bincount(torch.tensor(tokens), minlength=len(expected))
    assert not counts[expected == 0].any(), counts
    # With at most 4 degrees of freedom, chance exceeds 23.5 once in 10,000 times.
    assert ((counts - expected) ** 2 / expected)[expected > 0].sum() < 23.5, (counts, expected)


@pytest.mark.parametrize(
    ("values", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_k": 99}, PROBABILITIES),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_p": 1e-60}, [0, 1, 0, 0, 0]),
        ({"top_p": 0.7, "temperature": 0.5}, [0, 0.16, 0, 0.0625, 0]),
        ({"min_p": 0.2}, [0.1, 0.4, 0, 0.25, 0.2]),
        # Renormalising after top-k would leave the first token alone.
        ({"top_k": 2, "top_p": 0.5}, [0, 0.4, 0, 0.25, 0]),
        ({"logit_bias": ((2, math.log(4)), (1, -100.0))}, [0.1, 0, 0.2, 0.25, 0.2]),
    ],
    ids=str,
)
def test_distribution(values, weights):
    assert_distributed_as(generate(PROBABILITIES.log(), NUM_DRAWS, seed=3, **values), weights)


def test_neighbouring_seeds_are_independent():
    sampler = Sampler(NUM_DRAWS, 5, CPU)
    rows = list(range(1, NUM_DRAWS + 1))
    sampler.admit([admit(row, seed=row) for row in rows])
    first, second = (draw(sampler, PROBABILITIES.log(), rows, position) for position in (4, 5))
    assert_distributed_as(first, PROBABILITIES)
    assert_distributed_as([b for a, b in zip(first[1:], second, strict=False) if a == 1], PROBABILITIES)


def test_noise_is_gumbel_into_its_tail():
    noise = gumbel_noise(-1, 0, 1_000_000, CPU)
    for threshold in (-2.0, 0.0, 3.0, 8.0):
        expected = len(noise) * -math.expm1(-math.exp(-threshold))
        assert abs((noise > threshold).sum() - expected) < 4 * math.sqrt(expected * (1 - expected / len(noise)))


def test_a_draw_depends_on_seed_and_position_alone():
    logits = torch.zeros(1000)
    sampler = Sampler(3, 1000, CPU)
    sampler.admit([admit(1, seed=8), admit(2, seed=-(2**63)), admit(3, seed=7)])
    alone = generate(logits, 4, seed=7)
    assert [draw(sampler, logits, [2, 0, 3, 1], position)[2] for position in (7, 6, 5, 4)] == alone[::-1]
    assert len({*alone, *generate(logits, 4, seed=8)}) == 8


@pytest.mark.parametrize("values", [{"temperature": 0.0}, {"top_k": 1}], ids=str)
def test_greedy_takes_the_lowest_of_equals(values):
    assert generate([0, 2, 2, 1, 2], 8, **values) == [1] * 8


def test_tokens_that_tie_at_a_cut_all_pass():
    assert set(generate([3, 2, 2, 1], 100, top_k=2)) == {0, 1, 2}


@pytest.mark.parametrize(
    ("logits", "values", "expected"),
    [
        ([3, 0.5, 0], {"frequency_penalty": 1.0}, [0, 0, 0, 1, 0, 2]),
        ([3, 2.5, 0], {"presence_penalty": 1.0}, [0, 1, 0, 0, 0, 0]),
        ([3, 2, 1], {"repetition_penalty": 2.0}, [0, 1, 0, 0, 0, 0]),
        ([-1, -1.5, -9], {"repetition_penalty": 2.0}, [0, 1, 0, 0, 0, 0]),
        # (3 - 1) / 2 + 1 beats 1.75, which would beat the result of any other order.
        ([3, 1.75], {"presence_penalty": 1.0, "repetition_penalty": 2.0, "logit_bias": ((0, 1.0),)}, [0, 0]),
        ([3, 2, 1], {"min_new_tokens": 3, "stop_token_ids": (0, 1, 3)}, [2, 2, 2, 0, 0]),
        ([3, 2], {"min_new_tokens": 1, "stop_token_ids": (1,), "logit_bias": ((1, 1e300),)}, [0, 1]),
        ([3, 2, -90], {"thought_end_id": 2, "max_thinking_tokens": 2}, [0, 0, 2, 0, 0]),
        ([3, 2, -90], {"thought_end_id": 2, "max_thinking_tokens": 0}, [2, 0]),
        ([3, 2.5], {"thought_end_id": 1, "max_thinking_tokens": 3, "presence_penalty": 1.0}, [0, 1, 0, 0, 0]),
    ],
)
def test_penalties_and_lengths_survive_a_retraction(logits, values, expected):
    for done in range(len(expected)):
        assert generate(logits, len(expected) - done, expected[:done], temperature=0.0, **values) == expected[done:]


@pytest.mark.parametrize(
    "values",
    [
        {"temperature": 1e300},
        {"temperature": 1e-6, "repetition_penalty": 1e-300, "top_p": 0.5},
        {"min_new_tokens": 9, "stop_token_ids": (0, 1, 2), "min_p": 1.0},
    ],
    ids=str,
)
def test_extreme_parameters_still_give_tokens(values):
    assert set(generate([30, -30, 0], 5, **values)) <= {0, 1, 2}


def test_a_new_request_inherits_nothing_from_its_row():
    sampler, logits = Sampler(1, 3, CPU), torch.tensor([3.0, 2.5, 0.0])
    for later in ({}, {"presence_penalty": 2.0, "min_new_tokens": 5}):
        sampler.admit([admit(1, [0], presence_penalty=2.0, logit_bias=((2, 9.0),), stop_token_ids=(0,))])
        sampler.admit([admit(1, temperature=0.0, **later)])
        assert draw(sampler, logits, [1], 4) == [0]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_logits_that_are_not_finite_change_no_state(value):
    sampler = Sampler(1, 3, CPU)
    sampler.admit([admit(presence_penalty=1.0)])
    assert draw(sampler, torch.tensor([0.0, value, 1.0]), [0, 1], 4) == [0, -1]
    assert not sampler.tables.tallies.any()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_row_gets_the_scores_it_asked_for(device):
    logits = torch.tensor([[0.5, 0.2, 0.3], [0.1, 0.6, 0.3], [0.2, 0.1, 0.7], [math.nan] * 3]).log() + 7
    logprob_params = [
        LogprobParams(token_ids=(2, 0)),
        LogprobParams(num_top=9),
        LogprobParams(num_top=1, token_ids=(1,)),
        LogprobParams(),
    ]
    pending = gather_logprobs(
        logits.to(device), torch.tensor([1, 1, 0, -1], dtype=torch.int32, device=device), logprob_params
    )
    if device == "cuda":
        torch.cuda.synchronize()
    entries = pending.read()[:3]
    assert [entry.top_ids for entry in entries] == [[], [1, 2, 0], [2]]
    assert entries[1].logprob == entries[1].top_logprobs[0]
    for entry, expected in zip(entries, [[0.2, 0.3, 0.5], [0.6, 0.6, 0.3, 0.1], [0.2, 0.7, 0.1]], strict=True):
        logprobs = [entry.logprob, *entry.top_logprobs, *entry.token_ids_logprobs]
        assert list(map(math.exp, logprobs)) == pytest.approx(expected, abs=1e-5)


def test_a_long_prompt_is_scored_in_blocks():
    hidden, next_ids, sizes = torch.randn(600, 7), torch.randint(7, (600,)), []

    def head(rows):
        sizes.append(len(rows))
        return 2 * rows

    entries = compute_prompt_logprobs(head, hidden, next_ids, LogprobParams(num_top=1, token_ids=(4,))).read()
    expected = (2 * hidden).log_softmax(-1)
    assert [entry.logprob for entry in entries] == expected[range(600), next_ids].tolist()
    assert [entry.token_ids_logprobs for entry in entries] == expected[:, 4:5].tolist()
    assert [entry.top_ids for entry in entries] == expected.argmax(-1, keepdim=True).tolist()
    assert max(sizes) < 600


if __name__ == "__main__":
    run_tests(__file__)
