"""The hash router against its twin, and the twin against the learned router."""

import pytest
import torch

from finback_kernels.moe.hash_router import HashGate, route_by_hash
from finback_kernels.moe.router import Gate, route
from support.kernels import assert_rows_close
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=5)
register_cuda_ci(est_time=20)


def counters(num_live, device):
    return torch.tensor([num_live], dtype=torch.int32, device=device), torch.zeros(2, dtype=torch.int64, device=device)


@pytest.mark.parametrize(
    ("num_experts", "num_chosen", "hidden", "num_tokens"),
    [(21, 3, 736, 18), *(pytest.param(256, 6, 4096, count, marks=pytest.mark.gpu) for count in (9, 512))],
)
def test_kernel_matches_twin(kernel_device, num_experts, num_chosen, hidden, num_tokens):
    with kernel_device:
        weight, x = (torch.randn(num_experts, hidden) * hidden**-0.5).bfloat16(), torch.randn(num_tokens, hidden)
        gate = HashGate(weight, torch.rand(50, num_experts).topk(num_chosen).indices.int(), True, 1.5)
        token_ids = torch.randint(50, (num_tokens,), dtype=torch.int32)
    x[-1] = torch.nan
    states = [counters(num_tokens - 1, kernel_device) for _ in range(2)]
    actual = route_by_hash.kernel(x.bfloat16(), token_ids, gate, *states[0])
    expected = route_by_hash.twin(x.bfloat16(), token_ids, gate, *states[1])
    assert torch.equal(actual.experts, expected.experts) and (actual.experts[-1] == -1).all()
    assert torch.equal(actual.counts, expected.counts) and torch.equal(states[0][1], states[1][1])
    assert_rows_close(actual.weights[:-1], expected.weights[:-1], 1e-4)
    for expert, count in enumerate(expected.counts.tolist()):
        assert torch.equal(actual.pairs[expert, :count].sort().values, expected.pairs[expert, :count])


@pytest.mark.parametrize("normalize", [True, False])
def test_a_table_of_the_learned_choices_routes_as_they_do(normalize):
    weight, x = torch.randn(8, 32), torch.randn(5, 32)
    learned = route(x, Gate(weight, torch.randn(8), 3, normalize, 1.5), *counters(5, "cpu"))
    gate = HashGate(weight, learned.experts.flip(0), normalize, 1.5)
    torch.testing.assert_close(route_by_hash(x, torch.arange(4, -1, -1), gate, *counters(5, "cpu")), learned)


if __name__ == "__main__":
    run_tests(__file__)
