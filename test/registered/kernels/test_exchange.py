import pytest
import torch

from finback_kernels.exchange.choices import ExpertMap, place_choices, regroup, sum_choices
from support.kernels import to_device
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=5)
register_cuda_ci(est_time=15)


def choices(num_tokens, num_chosen, num_experts):
    """The last two rows are padding."""
    experts = torch.rand(num_tokens, num_experts).argsort(1)[:, :num_chosen].int().contiguous()
    experts[-2:] = -1
    return experts


@pytest.mark.parametrize(("num_tokens", "start", "stop"), [(3, 0, 12), (100, 4, 8), (1, 11, 12)])
def test_regroup_lists_the_pairs_of_the_held_experts(kernel_device, num_tokens, start, stop):
    arguments = choices(num_tokens, 6, 12), torch.rand(num_tokens, 6)
    actual = regroup.kernel(*to_device(arguments, kernel_device), start, stop)
    expected = regroup.twin(*arguments, start, stop)
    assert actual.counts.tolist() == expected.counts.tolist()
    for expert, count in enumerate(expected.counts.tolist()):
        assert sorted(actual.pairs[expert, :count].tolist()) == expected.pairs[expert, :count].tolist()


@pytest.mark.parametrize(("num_tokens", "turn"), [(3, 0), (100, 5), (1, 1)])
def test_rows_take_an_experts_copies_in_turn(kernel_device, num_tokens, turn):
    held = torch.cat([torch.randperm(12), torch.tensor([3, 3, 7, 3])])
    starts = torch.nn.functional.pad(held.bincount().cumsum(0), (1, 0))
    table = ExpertMap(starts.int(), held.argsort().int(), torch.ones(16, dtype=torch.int64))
    own = to_device(table._replace(loads=table.loads.clone()), kernel_device)
    experts, weights = choices(num_tokens, 6, 12), torch.rand(num_tokens, 6)
    actual = place_choices.kernel(*to_device((experts, weights), kernel_device), own, turn)
    expected = place_choices.twin(experts, weights, table, turn)
    assert torch.equal(torch.where(expected.experts >= 0, held[expected.experts], -1), experts)
    assert torch.equal(actual.experts.cpu(), expected.experts)
    assert actual.counts.tolist() == expected.counts.tolist() == (own.loads - 1).tolist() == (table.loads - 1).tolist()
    assert num_tokens < 100 or expected.counts.all()
    for slot, count in enumerate(expected.counts.tolist()):
        assert sorted(actual.pairs[slot, :count].tolist()) == expected.pairs[slot, :count].tolist()


@pytest.mark.parametrize(("width", "masked", "added"), [(96, True, False), (1500, False, True), (128, False, False)])
def test_sum_choices_passes_over_other_ranks_terms(kernel_device, width, masked, added):
    terms, experts = torch.randn(7, 3, width).bfloat16(), choices(7, 3, 8)
    if masked:
        terms[(experts < 2) | (experts >= 6)] = torch.nan
    arguments = terms, torch.randn(7, width).bfloat16() if added else None, experts if masked else None
    actual, expected = (
        sum_choices.kernel(*to_device(arguments, kernel_device), 2, 6),
        sum_choices.twin(*arguments, 2, 6),
    )
    assert expected.isfinite().all() and expected.any()
    torch.testing.assert_close(actual.cpu(), expected, rtol=2**-7, atol=1e-6)


if __name__ == "__main__":
    run_tests(__file__)
