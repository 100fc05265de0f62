"""The logprob kernels against their twin."""

import pytest
import torch

from finback_kernels.sampling.logprobs import Queries, score_tokens
from finback_kernels.sampling.masking import MASKED
from finback_kernels.sampling.tokens import BANNED, FORCED
from support.kernels import to_device
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=3)
register_cuda_ci(est_time=10)

LARGE = [pytest.param(129_280, num_top, marks=pytest.mark.gpu) for num_top in (20, 3000)]


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(("vocab_size", "num_top"), [(37, 0), (37, 37), (5001, 6), (5001, 200), *LARGE])
def test_kernel_equals_its_twin_and_agrees_with_itself(kernel_device, vocab_size, num_top):
    logits = torch.randn(6, vocab_size) * 4
    logits[1] = logits[1].round().clamp(max=3)  # ties, within blocks and across them
    logits[2, :-3] = MASKED
    logits[3, 2:] = -torch.inf
    logits[4, 5], logits[4, 6] = FORCED, BANNED
    own_ids, rows = ints([7, -1, vocab_size - 1, 1, 5, 3]), ints([5, 0, 1, 2, 3, 4, 0])
    token_ids = torch.cat([torch.arange(vocab_size, dtype=torch.int32), ints([6, 6, 0])])
    starts = ints([0, 0, *[vocab_size] * 4, vocab_size + 3, vocab_size + 3])
    inputs = logits, own_ids, Queries(rows, torch.tensor([1, 0.7, 2, 0.01, 1, 1, 1e30]), starts, token_ids)
    actual = to_device(score_tokens.kernel(*to_device(inputs, kernel_device), num_top), "cpu")
    expected = score_tokens.twin(*inputs, num_top)

    for field in ("own", "top", "asked"):
        torch.testing.assert_close(getattr(actual, field), getattr(expected, field), rtol=1e-6, atol=1e-5)
    assert logits[rows].gather(1, actual.top_ids.long()).equal(logits[rows].topk(num_top).values)
    assert all(len(set(ids)) == num_top for ids in actual.top_ids.tolist())
    assert actual.own[1] == actual.asked[7] and actual.top[1].equal(actual.asked[actual.top_ids[1]])


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_gives_nan_and_valid_ids(kernel_device, poison):
    logits = torch.randn(3, 2500)
    logits[0, 2400], logits[1] = poison, poison
    inputs = logits, ints([0, 0, 0]), Queries(ints([0, 1, 2]), torch.ones(3), ints([0] * 4), ints([]))
    scores = to_device(score_tokens.kernel(*to_device(inputs, kernel_device), 3), "cpu")
    assert scores.own.isnan().tolist() == [True, True, False]
    assert 0 <= scores.top_ids.min() <= scores.top_ids.max() < 2500


if __name__ == "__main__":
    run_tests(__file__)
