"""Speculation's bookkeeping: the twins against their definitions, and the kernels against the twins."""

import pytest
import torch

from finback_kernels.sampling import tokens as sampling
from finback_kernels.step.segments import RequestTables, expand_segments
from finback_kernels.step.speculation import (
    Drafters,
    Kept,
    accept_runs,
    cut_drafts,
    expand_drafters,
    next_tokens,
    put_drafts,
)
from support.kernels import to_device
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=5)
register_cuda_ci(est_time=20)

NUM_ROWS, RING, PAGE, VOCAB = 80, 32, 16, 3  # so few tokens that drafts are often right, and repeat


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def draw(high, *shape):
    return torch.randint(high, (NUM_ROWS + 1, *shape), dtype=torch.int32)


def random_tables():
    return RequestTables(draw(200) + 20, draw(1), draw(VOCAB, RING), draw(5000, 16), draw(300, 16))


def random_rows(count, num_unused):
    return ints((torch.randperm(NUM_ROWS)[:count] + 1).tolist() + [0] * num_unused)


def sampling_tables():
    integers = draw(2, sampling.NUM_INTEGERS).long()
    return sampling.SamplingTables(torch.zeros(1), integers, draw(9, VOCAB), torch.zeros(1))


def assert_kernel_equals_twin(run, inputs, device):
    copies = to_device(inputs, device)
    actual = to_device((run(lambda op: op.kernel, *copies), copies), "cpu")
    torch.testing.assert_close(actual, (run(lambda op: op.twin, *inputs), inputs), rtol=0, atol=0)


def test_draft_rows_are_those_of_a_step_over_the_same_positions():
    tables, floors, rows = random_tables(), draw(20), random_rows(2, 1)
    drafters = Drafters(rows, ints([6, 2, 0]), ints([2]))
    actual, starts = expand_drafters.twin(tables, floors, drafters, -1, 4, PAGE)
    assert starts.tolist() == [0, 4, 8, 8]
    expected = expand_segments.twin(tables._replace(lengths=tables.lengths + 3), floors, rows, starts, 12, 0, PAGE)
    for field in ("positions", "token_ids"):  # the second request's last row is beyond its cap
        expected._asdict()[field][7] = expected._asdict()[field][6]
    expected.slots[7] = expected.window_slots[7] = -1
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("sampled", "kept_tokens"),
    [([1, 2, 2, 0], [1, 2, 2, 0]), ([1, 2, 1, 0], [1, 2, 1]), ([0, 2, 2, 0], [0]), ([1, -1, 2, 0], [1, -1])],
)
def test_a_run_ends_at_the_first_wrong_draft(sampled, kept_tokens):
    tables, state, count = random_tables(), sampling_tables(), len(kept_tokens)
    kept, features = Kept(draw(1), torch.zeros(NUM_ROWS + 1, 2)), torch.randn(4, 2)
    tables.lengths[7], state.tallies[7], state.integers[7, sampling.ADJUSTED] = RING + 2, 0, 1
    tables.token_ring[7, [RING - 1, 0, 1]] = ints([1, 2, 2])  # after an anchor at RING - 2
    runs = accept_runs.twin(tables, kept, state, ints([7, 0]), ints([0, 4, 4]), ints(sampled), features, 3)
    assert runs.tolist() == [[0, 3, count - 1, *kept_tokens, *[0] * (4 - count)], [0] * 7]
    assert tables.lengths[7] == kept.anchors[7] == RING - 2 + count
    assert tables.token_ring[7, (RING - 2 + count) % RING] == max(kept_tokens[-1], 0)
    assert state.tallies[7].tolist() == [kept_tokens.count(token) * sampling.ONE_USE for token in range(VOCAB)]
    assert kept.features[7].equal(features[count - 1])


@pytest.mark.parametrize(
    ("count", "num_unused", "offset", "width"), [(1, 0, 0, 5), (0, 3, -1, 1), (70, 58, 3, 1), (30, 3, 0, 7)]
)
def test_drafting_kernels_equal_their_twins(kernel_device, count, num_unused, offset, width):
    rows = random_rows(count, num_unused)
    drafters = Drafters(rows, (torch.randint_like(rows, 8) + 1) * (rows != 0), ints([count]))
    drawn = torch.randint(-1, 900, (len(rows), 2 * width), dtype=torch.int32)

    def run(form, tables, floors, drafters, drawn):
        step, starts = form(expand_drafters)(tables, floors, drafters, offset, width, PAGE)
        valid = form(put_drafts)(
            tables.token_ring, drafters.req_indices, step.positions[::width].clone(), drawn[:, :width]
        )
        return step, starts, valid, form(next_tokens)(tables.token_ring, step.req_indices, step.positions)

    assert_kernel_equals_twin(run, (random_tables(), draw(20), drafters, drawn), kernel_device)


@pytest.mark.parametrize(
    ("calibration", "counts"), [((1, 0, 0), [1, 3, 3]), ((0, 0, 0), [3, 2, 2]), ((-1, 0, 0), [4, 1, 2])], ids=str
)
def test_a_cut_keeps_the_likeliest_drafts_and_of_equals_the_shallowest(calibration, counts):
    confidences = torch.tensor([[torch.nan, -9, -9], [torch.inf, 9, 9], [1, 1, 1], [9, 9, 9]])
    starts = tuple(torch.full((5,), -1, dtype=torch.int32) for _ in range(3))
    cut_drafts.twin(confidences, ints([4, 3, 4, 4]), starts, 3, 4, 6, calibration)
    assert [table.tolist() for table in starts] == [[-1, *ints(counts).cumsum(0).tolist(), -1]] * 3


@pytest.mark.parametrize(("size", "count", "num_drafts"), [(1, 1, 5), (6, 4, 1), (256, 200, 5), (80, 80, 15)])
@pytest.mark.parametrize("calibration", [(0.7, 0.3, -0.1), (0, 0, 0), (99, 0, 0)], ids=str)
def test_cutting_kernel_equals_its_twin(kernel_device, size, count, num_drafts, calibration):
    """Saturated chances are exactly 0 or 1, so rounding cannot order them otherwise."""
    both = torch.randn(size, 2 * num_drafts) * 3
    both = (both.sign() * 6 if calibration[0] > 9 else both).index_fill(
        1, torch.tensor([2 * num_drafts - 1]), torch.nan
    )
    caps = torch.randint(1, num_drafts + 2, (size,), dtype=torch.int32)
    most = int(caps[:count].sum()) - count

    def run(form, both, caps, starts):
        for tables, num_kept in zip(starts, (0, most // 3, most), strict=True):
            form(cut_drafts)(both.view(torch.float32)[:, num_drafts:], caps, tables, count, num_kept, 6, calibration)

    starts = [tuple(torch.zeros(size + 1, dtype=torch.int32) for _ in range(3)) for _ in range(3)]
    assert_kernel_equals_twin(run, (both.view(torch.int32), caps, starts), kernel_device)


@pytest.mark.parametrize(("num_drafts", "feature_width"), [(1, 5000), (5, 0), (7, 24)])
def test_accepting_kernel_equals_its_twin(kernel_device, num_drafts, feature_width):
    tables, rows = random_tables(), random_rows(24, 2)
    counts = (torch.randint_like(rows, num_drafts + 1) + 1) * (rows != 0)
    starts = torch.cat([ints([0]), counts.cumsum(0).int()])
    step = expand_segments.twin(tables, draw(1), rows, starts, int(starts[-1]) + 3, 0, PAGE)
    right = next_tokens.twin(tables.token_ring, step.req_indices, step.positions)
    sampled = torch.where(torch.rand(len(right)) < 0.75, right, torch.randint_like(right, -1, VOCAB))
    kept = Kept(draw(1), torch.zeros(NUM_ROWS + 1, feature_width, dtype=torch.bfloat16))
    features, state = torch.randn(len(right), feature_width).bfloat16(), sampling_tables()

    def run(form, tables, kept, integers, tallies, *rest):
        state = sampling.SamplingTables(integers, integers, tallies, tallies)
        return form(accept_runs)(tables, kept, state, *rest, num_drafts)

    inputs = (tables, kept, state.integers, state.tallies, rows, starts, sampled, features)
    assert_kernel_equals_twin(run, inputs, kernel_device)


if __name__ == "__main__":
    run_tests(__file__)
