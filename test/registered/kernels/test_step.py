import pytest
import torch

from finback_kernels.step.segments import RequestTables, advance_lengths, append_tokens, expand_segments
from support.kernels import to_device
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=5)
register_cuda_ci(est_time=60)

NUM_ROWS, RING, PAGE, HISTORY = 200, 512, 16, 3


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def random_tables():
    def draw(high, *shape):
        return torch.randint(high, (NUM_ROWS + 1, *shape), dtype=torch.int32)

    return RequestTables(draw(1500) + 300, draw(1800), draw(1000, RING), draw(5000, 128), draw(300, 128)), draw(1500)


def segments(counts, num_unused):
    rows = (torch.randperm(NUM_ROWS)[: len(counts)] + 1).tolist()
    return ints(rows + [0] * num_unused), ints([0, *counts, *[0] * num_unused]).cumsum(0).int()


def test_twin_follows_the_definition():
    tables, floors = random_tables()
    rows, starts = segments([5, 1, 40], 2)
    tables.lengths[rows[:3]] = ints([5, RING + 1, RING + 20])  # a sequence's start, and both sides of the ring's seam
    tables.write_from[rows[:3]] = ints([0, 0, RING])
    expected = []
    for row, count in zip(rows.tolist(), starts.diff().tolist(), strict=True):
        ring, length = tables.token_ring[row].tolist(), int(tables.lengths[row])
        for position in range(length - count, length):
            history = [ring[(position - back) % RING] if back <= position else -1 for back in (1, 2, 3)]
            slot, window_slot = (int(table[row, position // PAGE]) * PAGE + position % PAGE for table in tables[3:])
            slot = slot if position >= tables.write_from[row] else -1
            expected.append((ring[position % RING], history, position, row, int(floors[row]), slot, window_slot))
    expected += [(0, [-1] * HISTORY, 0, 0, 0, -1, -1)] * 4

    *columns, num_live = expand_segments.twin(tables, floors, rows, starts, 50, HISTORY, PAGE)
    assert list(zip(*(column.tolist() for column in columns), strict=True)) == expected
    assert num_live.tolist() == [46]


@pytest.mark.parametrize(
    ("counts", "num_unused", "num_tokens", "history"),
    [
        ([1], 0, 1, HISTORY),
        ([], 4, 16, HISTORY),
        ([1] * 150, 10, 160, HISTORY),
        ([1, 1, 300, 7, 128], 0, 437, HISTORY),
        ([3, 200], 7, 256, 0),
    ],
)
def test_kernels_equal_their_twins(kernel_device, counts, num_unused, num_tokens, history):
    tables, floors = random_tables()
    rows, starts = segments(counts, num_unused)
    tables.lengths[rows[0]] = 0
    sampled = torch.randint(1000, rows.shape, dtype=torch.int32)
    sampled[0] = -1

    def run(form, tables, floors, rows, starts, sampled):
        form(advance_lengths)(tables.lengths, rows, starts)
        token_rows = form(expand_segments)(tables, floors, rows, starts, num_tokens, history, PAGE)
        form(append_tokens)(tables, rows, sampled)
        return {**token_rows._asdict(), **tables._asdict()}

    inputs = (tables, floors, rows, starts, sampled)
    actual = run(lambda op: op.kernel, *to_device(inputs, kernel_device))
    expected = run(lambda op: op.twin, *inputs)
    torch.testing.assert_close(to_device(actual, "cpu"), expected, rtol=0, atol=0)
    assert tables.token_ring.min() >= 0


if __name__ == "__main__":
    run_tests(__file__)
