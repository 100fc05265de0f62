"""The router against its twin."""

from functools import partial

import pytest
import torch

from finback_kernels.moe.router import WORKSPACE_TOKENS, Gate, empty_workspace, route
from support.kernels import assert_rows_close, relative_errors
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=10)
register_cuda_ci(est_time=60)

TOLERANCE = 1e-4


def run(function, x, gate, num_live):
    usage = torch.zeros(2, dtype=torch.int64, device=x.device)
    return function(x, gate, torch.tensor([num_live], dtype=torch.int32, device=x.device), usage), usage


def random_gate(num_experts, num_chosen, hidden, device):
    weight = (torch.randn(num_experts, hidden, device=device) * 2 * hidden**-0.5).bfloat16()
    bias, workspace = torch.randn(num_experts, device=device) * 0.3, empty_workspace(num_experts, device)
    return Gate(weight, bias, num_chosen, num_chosen > 1, 1.5, workspace=workspace)


def assert_lists_match_choices(routing, usage):
    for expert, count in enumerate(routing.counts.tolist()):
        own = (routing.experts.flatten() == expert).nonzero().flatten()
        assert routing.pairs[expert, :count].sort().values.tolist() == own.tolist()
    assert usage.tolist() == [int(routing.counts.count_nonzero()), 1]


@pytest.fixture(params=["one launch", "two launches"])
def launches(request):
    """Puts a gate on each path that Hopper has for a few tokens."""
    return lambda gate: gate if request.param == "one launch" else gate._replace(workspace=None)


@pytest.mark.parametrize(
    ("num_experts", "num_chosen", "hidden", "token_counts"),
    [
        (8, 3, 128, [9, 70]),
        (21, 1, 736, [18]),
        pytest.param(48, 6, 5120, [9, 64, 512, 2000], marks=pytest.mark.gpu),
        pytest.param(384, 6, 5120, [9, 100, 512, 2000], marks=pytest.mark.gpu),
    ],
)
def test_route(kernel_device, num_experts, num_chosen, hidden, token_counts):
    gate = random_gate(num_experts, num_chosen, hidden, kernel_device)
    for num_tokens in token_counts:
        x, num_live = torch.randn(num_tokens, hidden, device=kernel_device).bfloat16(), num_tokens - 1
        x[-1] = torch.nan
        (actual, usage), (expected, _) = (run(function, x, gate, num_live) for function in (route.kernel, route.twin))
        ranked = torch.nn.functional.softplus(x.float() @ gate.weight.float().T).sqrt() + gate.bias
        clear = ranked.topk(num_chosen + 1).values.diff().abs().amin(-1) > TOLERANCE  # of a tie
        assert clear.sum() > 0.8 * num_live
        assert torch.equal(actual.experts[clear], expected.experts[clear])
        assert_rows_close(actual.weights[clear], expected.weights[clear], TOLERANCE)
        assert (actual.experts[-1] == -1).all()
        assert_lists_match_choices(actual, usage)

        unbiased, _ = run(route.twin, x, gate._replace(bias=0 * gate.bias), num_live)
        assert not torch.equal(actual.experts[clear], unbiased.experts[clear])
        unscaled, _ = run(route.twin, x, gate._replace(scale=1.0), num_live)
        assert relative_errors(actual.weights[clear], unscaled.weights[clear]).min() > TOLERANCE


@pytest.mark.parametrize(
    ("num_experts", "num_chosen", "hidden"),
    [
        (20, 1, 744),
        *(pytest.param(*shape, marks=pytest.mark.gpu) for shape in [(48, 6, 5120), (384, 6, 5120), (512, 8, 7168)]),
    ],
)
def test_a_few_tokens_of_which_any_are_padding(kernel_device, num_experts, num_chosen, hidden):
    gate = random_gate(num_experts, num_chosen, hidden, kernel_device)
    for num_tokens, num_live in [(1, 1), (1, 0), (6, 6), (8, 5), (WORKSPACE_TOKENS, WORKSPACE_TOKENS), (13, 13)]:
        x = torch.randn(num_tokens, hidden, device=kernel_device).bfloat16()
        x[num_live:] = torch.nan
        (actual, usage), (expected, _) = (run(function, x, gate, num_live) for function in (route.kernel, route.twin))
        assert torch.equal(actual.experts, expected.experts)
        assert_rows_close(actual.weights[:num_live], expected.weights[:num_live], TOLERANCE)
        assert_lists_match_choices(actual, usage)
        assert not gate.workspace.any()


@pytest.mark.gpu
def test_calls_that_overlap_in_a_graph_keep_their_own_scores():
    torch.manual_seed(0)
    kernel_device = torch.device("cuda", 0)
    gate = random_gate(384, 6, 5120, kernel_device)
    inputs = [torch.randn(1 + index % 8, 5120, device=kernel_device).bfloat16() for index in range(64)]
    expected = [run(route.kernel, x, gate, 8)[0] for x in inputs]
    counters = torch.tensor([8], device=kernel_device).int(), torch.zeros(2, dtype=torch.int64, device=kernel_device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = [route.kernel(x, gate, *counters) for x in inputs]
    for _ in range(10):
        graph.replay()
        assert all(torch.equal(a[i], e[i]) for a, e in zip(actual, expected, strict=True) for i in range(3))


@pytest.mark.parametrize(
    ("num_experts", "num_groups", "num_kept", "num_chosen", "hidden"),
    [(16, 4, 2, 4, 128), (21, 3, 1, 7, 64), pytest.param(256, 8, 4, 8, 7168, marks=pytest.mark.gpu)],
)
def test_sigmoid_scores_within_the_best_groups(kernel_device, num_experts, num_groups, num_kept, num_chosen, hidden):
    free = random_gate(num_experts, num_chosen, hidden, kernel_device)._replace(sigmoid=True)
    gate = free._replace(bias=free.bias - 1, num_groups=num_groups, num_kept_groups=num_kept)  # ranks below zero too
    x = torch.randn(12, hidden, device=kernel_device).bfloat16()
    x[-1] = torch.nan
    actual, expected = (run(function, x, gate, len(x))[0] for function in (route.kernel, route.twin))
    assert torch.equal(actual.experts[:-1], expected.experts[:-1])
    assert_rows_close(actual.weights[:-1], expected.weights[:-1], TOLERANCE)
    assert len(set(actual.experts[-1].tolist()) & set(range(num_experts))) == num_chosen
    assert not torch.equal(actual.experts[:-1], run(route.twin, x, free, len(x))[0].experts[:-1])


def test_ties_go_to_the_lower_id_and_nan_chooses_real_experts(kernel_device, launches):
    gate = launches(random_gate(140, 3, 64, kernel_device))
    x = torch.zeros(3, 64, device=kernel_device).bfloat16()
    x[1], x[2, 0] = torch.nan, torch.inf
    for favoured, best in [([], [0, 1, 2]), ([5, 33, 37, 130], [5, 33, 37]), ([135, 71, 7], [7, 71, 135])]:
        gate.bias.fill_(-2)[favoured] = -1
        routing, _ = run(route.kernel, x, gate, 3)
        assert routing.experts[0].tolist() == best
        assert all(len(set(row) & set(range(140))) == 3 for row in routing.experts.tolist())


def test_marked_tokens_choose_by_the_other_bias(kernel_device, launches):
    gate = launches(random_gate(20, 3, 64, kernel_device))
    other = gate._replace(bias=gate.bias.flip(0))
    x = torch.randn(11, 64, device=kernel_device).bfloat16()
    marks = torch.arange(11, device=kernel_device)[:, None] % 3 == 0
    plain, marked = (run(route.twin, x, each, 11)[0].experts for each in (gate, other))
    expected = torch.where(marks, marked, plain)
    for function in (route.kernel, route.twin):
        routing, usage = run(partial(function, marks=marks), x, gate._replace(marked_bias=other.bias), 11)
        assert torch.equal(routing.experts, expected) and not torch.equal(expected, plain)
        assert_lists_match_choices(routing, usage)


def test_very_negative_logits_keep_their_weights(kernel_device, launches):
    weight = torch.zeros(4, 32, device=kernel_device).bfloat16()
    weight[:, 0] = torch.tensor([-30, -20, -21, -40])
    gate = launches(Gate(weight, weight[:, 1].float(), 2, True, 1.5, workspace=empty_workspace(4, kernel_device)))
    x = torch.ones_like(weight[:1])
    assert_rows_close(run(route.kernel, x, gate, 1)[0].weights, run(route.twin, x, gate, 1)[0].weights, TOLERANCE)


if __name__ == "__main__":
    run_tests(__file__)
