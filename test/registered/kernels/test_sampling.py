"""The sampling kernels against their twin, which draws the same noise and so the same tokens."""

import pytest
import torch

from finback.messages.plans import Admit
from finback.messages.requests import Sampling
from finback.worker.sampler import Sampler
from finback_kernels.sampling.masking import MASKED
from finback_kernels.sampling.tokens import Pending, sample
from support.kernels import to_device
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=10)
register_cuda_ci(est_time=60)

CPU = torch.device("cpu")
VOCAB_SIZES = [37, 9001, pytest.param(129280, marks=pytest.mark.gpu)]
SETTINGS = [
    {"temperature": 0.0},
    {},
    {"temperature": 0.3},
    {"top_k": 5},
    {"top_p": 0.3},
    {"top_p": 1e-9},
    {"min_p": 0.2, "temperature": 2.0},
    {"top_k": 30, "top_p": 0.8, "min_p": 0.01, "temperature": 1.5},
    {"temperature": 0.0, "frequency_penalty": 0.7, "presence_penalty": 0.4, "repetition_penalty": 1.3},
    {"top_k": 3, "frequency_penalty": -0.5, "repetition_penalty": 0.8, "logit_bias": ((3, 6.0), (30, 5.5))},
    {"logit_bias": ((7, 1e38),), "min_new_tokens": 4, "stop_token_ids": (7,), "temperature": 1e-6},
    {"thought_end_id": 30, "max_thinking_tokens": 3, "top_p": 0.9},
    {"thought_end_id": 3, "max_thinking_tokens": 0, "temperature": 0.0},  # which has ended already
]


def make_sampler(settings, vocab_size, device):
    sampler = Sampler(len(settings), vocab_size, device)
    samplings = [Sampling(seed=-(2**63) + 977**index % 2**64, **values) for index, values in enumerate(settings)]
    sampler.admit([Admit(row, 0, 10, 0, 0, 0, each, None, [3, 3]) for row, each in enumerate(samplings, 1)])
    return sampler


def run_kernel(sampler, logits, rows, positions):
    device = sampler.tables.reals.device
    return sample.kernel(logits.to(device), rows.int().to(device), positions.int().to(device), sampler.tables).tolist()


@pytest.mark.parametrize("vocab_size", VOCAB_SIZES)
def test_kernel_draws_the_tokens_of_the_twin(kernel_device, vocab_size):
    ours, twin = (make_sampler(SETTINGS, vocab_size, device) for device in (kernel_device, CPU))
    rows = torch.randperm(len(SETTINGS) + 1)
    logits = torch.randn(len(rows), vocab_size) * 2
    logits[rows == 0] = torch.nan
    for step in range(12 if kernel_device.type == "cuda" else 3):
        positions = torch.full((len(rows),), 11 + step)
        logits = logits.bfloat16().float() if step == 1 else logits  # so that many tie
        actual, expected = run_kernel(ours, logits, rows, positions), twin.sample(logits, rows, positions).tolist()
        assert actual == expected, f"step {step}, rows {rows.tolist()}"
    assert ours.tables.tallies.cpu().equal(twin.tables.tallies)


@pytest.mark.parametrize("vocab_size", [37, pytest.param(129280, marks=pytest.mark.gpu)])
def test_a_run_sampled_at_once_equals_its_tokens_sampled_in_turn(kernel_device, vocab_size):
    settings, positions = [{"temperature": 0.0, "frequency_penalty": 0.6}, *SETTINGS[-4:-1]], torch.arange(10, 16).int()
    ours, twin, in_turn = (make_sampler(settings, vocab_size, device) for device in (kernel_device, CPU, CPU))
    rows, logits = torch.arange(1, 5).int(), torch.randn(4, vocab_size)
    logits[:, :3] += 8  # so that tokens repeat
    expected = torch.stack([in_turn.sample(logits, rows, position.expand(4)) for position in positions], 1)
    pending = Pending(torch.zeros(5, 8, dtype=torch.int32), torch.full((5,), 10, dtype=torch.int32))
    pending.token_ring[1:, (positions + 1) % 8] = expected

    inputs = (logits.repeat_interleave(6, 0), rows.repeat_interleave(6), positions.repeat(4))
    tallies = twin.tables.tallies.clone()
    assert sample.twin(*inputs, twin.tables, pending).tolist() == expected.flatten().tolist()
    actual = sample.kernel(*to_device(inputs, kernel_device), ours.tables, to_device(pending, kernel_device))
    assert actual.tolist() == expected.flatten().tolist()
    assert ours.tables.tallies.cpu().equal(tallies) and twin.tables.tallies.equal(tallies)


@pytest.mark.parametrize("vocab_size", VOCAB_SIZES)
def test_ties_and_logits_that_are_not_finite(kernel_device, vocab_size):
    settings = [{"temperature": 0.0}] * 2 + [{"top_k": 2, "presence_penalty": 1.0}, {}, {"top_p": 0.5}]
    sampler = make_sampler(settings, vocab_size, kernel_device)
    tallies = sampler.tables.tallies.clone()
    logits = torch.zeros(5, vocab_size)
    logits[0, [vocab_size // 2, vocab_size // 2 + 1, vocab_size - 1]] = 1
    logits[1, -1], logits[2, 0], logits[3, 20], logits[4] = torch.nan, torch.inf, -torch.inf, torch.nan
    assert run_kernel(sampler, logits, torch.arange(1, 6), torch.full((5,), 11)) == [vocab_size // 2, -1, -1, -1, -1]
    assert sampler.tables.tallies.equal(tallies)


@pytest.mark.parametrize("vocab_size", [37, pytest.param(129280, marks=pytest.mark.gpu)])
def test_a_thought_is_ended_once_its_budget_is_spent_and_no_grammar_forbids_it(kernel_device, vocab_size):
    end = vocab_size - 1
    sampler = make_sampler([{"thought_end_id": end, "max_thinking_tokens": 3, "top_k": 2}], vocab_size, kernel_device)
    logits, tokens = torch.zeros(1, vocab_size), []
    for position, end_logit in enumerate([-50, MASKED, -50, -50], 11):
        logits[0, 5], logits[0, end] = 100, end_logit
        tokens += run_kernel(sampler, logits, torch.tensor([1]), torch.tensor([position]))
    assert tokens == [5, 5, end, 5]


@pytest.mark.gpu
def test_admitting_and_sampling_never_wait_for_the_device():
    device = torch.device("cuda", 0)
    logits, rows = torch.randn(3, 9001, device=device), torch.arange(9, 12, dtype=torch.int32, device=device)
    positions = torch.full_like(rows, 11)
    expected = make_sampler(SETTINGS, 9001, device).sample(logits, rows, positions)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = make_sampler(SETTINGS, 9001, device).sample(logits, rows, positions)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert actual.equal(expected)


if __name__ == "__main__":
    run_tests(__file__)
