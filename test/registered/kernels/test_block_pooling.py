"""V4's compressor: the twin against the formula on whole sequences, and the kernel against the twin."""

import pytest
import torch

from finback_kernels.elementwise.norm import rms_norm
from finback_kernels.formats import hadamard
from finback_kernels.indexer.entries import change_basis
from finback_kernels.kv_cache.block_pooling import Blocks, Places, Pooling, store_blocks
from finback_kernels.kv_cache.kv_store import rope_table, rotate
from support.far import far_pools, far_rows, far_slots, first_far_row
from support.kernels import relative_errors, to_device
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=10)
register_cuda_ci(est_time=20)

RING = 16


class Sequences:
    """Two requests of `length` tokens, on scattered pages of pools that start as garbage."""

    def __init__(self, ratio, width, is_key, page_size, length, dtype):
        columns, num_pages = width * (2 if ratio == 4 else 1), -(-length // page_size) + 1
        self.pooling = Pooling(
            norm=(1 + torch.rand(width)).to(dtype),
            gate_bias=torch.randn(ratio, columns),
            frequencies=1000 ** -torch.linspace(0, 1, 16),
            basis=hadamard(width).to(dtype) if is_key else None,
            eps=1e-6,
        )
        self.ratio, self.page_size, self.length, self.dtype = ratio, page_size, length, dtype
        self.projected = 2 * torch.randn(3, length, 2 * columns)
        self.pages, self.window_pages = (torch.randperm(3 * num_pages).int().view(3, -1) for _ in range(2))

    def allocate(self):
        width, num_slots = len(self.pooling.norm), self.pages.numel() * self.page_size
        entries = self.pooling.format.allocate(num_slots // self.ratio, width, self.dtype, torch.device("cpu"))
        return Blocks(entries, torch.full((self.pages.numel(), RING, self.projected.shape[2]), torch.nan))

    def slots(self, table, rows, positions):
        return table[rows, positions // self.page_size] * self.page_size + positions % self.page_size

    def step(self, segments):
        """Segments are (row, start, stop, rejected): drafts that are wrong follow the right tokens. Padding is NaN."""
        tokens = [(row, p, p < stop) for row, start, stop, rejected in segments for p in range(start, stop + rejected)]
        rows, positions, right = torch.tensor([*tokens, (0, 0, 0)], dtype=torch.int32).T.contiguous()
        projected = self.projected[rows, positions.clamp(max=self.length - 1)]
        projected = torch.where(right[:, None] > 0, projected, 9 * torch.randn_like(projected))
        projected[-1] = torch.nan
        slots = (torch.where(rows > 0, self.slots(t, rows, positions), -1) for t in (self.pages, self.window_pages))
        return projected, Places(positions, rows, *slots, self.window_pages, self.page_size)

    def run(self, function, steps, device="cpu"):
        """Returns the entries of both requests."""
        pooling, blocks = to_device((self.pooling, self.allocate()), device)
        for projected, places in to_device([self.step(segments) for segments in steps], device):
            function((pooling,), projected, (blocks,), places, self.dtype != torch.float32)
        firsts = torch.arange(0, self.length - self.ratio + 1, self.ratio)
        slots = self.slots(self.pages, torch.tensor([[1], [2]]), firsts) // self.ratio
        return self.pooling.format.read(to_device(blocks.entries, "cpu"), slots)

    def by_formula(self):
        ratio, pooling, width = self.ratio, self.pooling, len(self.pooling.norm)
        values, gates = self.projected[1:, : self.length // ratio * ratio].unflatten(1, (-1, ratio)).chunk(2, -1)
        gates = gates + pooling.gate_bias
        if ratio == 4:
            values, gates = (torch.cat([x[..., :width].roll(1, 1), x[..., width:]], 2) for x in (values, gates))
            gates[:, 0, :ratio] = -torch.inf
        entries = rms_norm((values * gates.softmax(2)).sum(2), pooling.norm, pooling.eps).transpose(0, 1)
        rope = rope_table(ratio * torch.arange(len(entries)), pooling.frequencies)
        return change_basis(rotate(entries, rope), pooling.basis).transpose(0, 1)

    def schedule(self, sizes, most_rejected):
        """Cuts each request into random segments, the two out of step with each other."""
        lengths, steps = {1: 0, 2: 0}, []
        while min(lengths.values()) < self.length:
            steps.append([])
            for row, start in lengths.items():
                if start < self.length:
                    lengths[row] = min(start + sizes[torch.randint(len(sizes), ())], self.length)
                    rejected = most_rejected * int(torch.randint(2, ()))
                    steps[-1].append((row, start, lengths[row], rejected))
        return steps


@pytest.mark.parametrize(("ratio", "is_key"), [(4, False), (4, True), (128, False)])
@pytest.mark.parametrize(("sizes", "most_rejected"), [([400], 0), ([1], 0), ([1, 2, 3, 6, 17, 131], RING - 4)])
def test_any_cuts_and_rejected_drafts_give_the_formula(ratio, is_key, sizes, most_rejected):
    torch.manual_seed(0)
    sequences = Sequences(ratio, 32, is_key, 128, 140 if sizes == [1] else 400, torch.float32)
    actual = sequences.run(store_blocks.twin, sequences.schedule(sizes, most_rejected))
    torch.testing.assert_close(actual, sequences.by_formula(), atol=2e-5, rtol=0)


def test_a_page_boundary_can_be_resumed_long_after():
    sequences = Sequences(4, 32, False, 32, 100, torch.float32)
    steps = [[(1, 0, 64, 30), (2, 0, 100, 0)], [(1, 64, 100, 0)]]
    torch.testing.assert_close(sequences.run(store_blocks.twin, steps), sequences.by_formula(), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("ratio", "width", "is_key", "page_size", "length"),
    [
        (4, 96, False, 32, 40),
        (4, 64, True, 32, 14),
        (32, 32, False, 32, 66),
        pytest.param(4, 512, False, 128, 700, marks=pytest.mark.gpu),
        pytest.param(4, 128, True, 128, 700, marks=pytest.mark.gpu),
        pytest.param(128, 512, False, 128, 700, marks=pytest.mark.gpu),
    ],
)
def test_kernel_matches_twin(kernel_device, ratio, width, is_key, page_size, length):
    sequences = Sequences(ratio, width, is_key, page_size, length, torch.bfloat16)
    steps = sequences.schedule([1, 2, 3, 6, length // 2 + 1], 2)
    actual, expected = sequences.run(store_blocks.kernel, steps, kernel_device), sequences.run(store_blocks.twin, steps)
    # A last-bit difference can move a value to the next code, which is rare.
    errors = relative_errors(actual, expected).nan_to_num(torch.inf)
    assert errors.max() < (0.1 if is_key else 0.02) and errors.median() == 0, errors


@pytest.mark.parametrize("widths", [(96, 64), pytest.param((512, 128), marks=pytest.mark.gpu)], ids=str)
def test_two_poolings_store_together_what_each_does_alone(kernel_device, widths):
    entries, keys = (Sequences(4, width, width == widths[1], 32, 8, torch.bfloat16) for width in widths)
    poolings = to_device((entries.pooling, keys.pooling), kernel_device)
    together, alone = (to_device((entries.allocate(), keys.allocate()), kernel_device) for _ in range(2))
    for segments in [(1, 0, 3, 0)], [(1, 3, 5, 0)]:
        (first, places), (second, _) = to_device([entries.step(segments), keys.step(segments)], kernel_device)
        store_blocks.kernel(poolings, torch.cat([first, second], 1), together, places, True)
        for pooling, projected, blocks in zip(poolings, (first, second), alone, strict=True):
            store_blocks.kernel((pooling,), projected, (blocks,), places, True)
    assert all(blocks.entries.codes.any() for blocks in together)
    torch.testing.assert_close(together, alone, equal_nan=True)


@pytest.mark.parametrize(
    ("ratio", "width", "is_key", "pool"),
    [(4, 512, False, "entries"), (4, 128, True, "entries"), (4, 512, False, "summaries")],
)
def test_pools_beyond_four_gibibytes(kernel_device, ratio, width, is_key, pool):
    """The second step resumes from the first one's summaries."""
    sequences, steps = Sequences(ratio, width, is_key, 128, 8, torch.bfloat16), [[(1, 0, 6, 0)], [(1, 6, 8, 0)]]
    near, pooling = sequences.allocate(), to_device(sequences.pooling, kernel_device)
    first = first_far_row(near.entries.codes, kernel_device, ratio) if pool == "entries" else 0
    first_page = first_far_row(near.summaries, kernel_device, 128) if pool == "summaries" else 0
    far = Blocks(far_pools(near.entries, first, kernel_device), far_pools(near.summaries, first_page, kernel_device))
    for projected, places in map(sequences.step, steps):
        store_blocks.twin((sequences.pooling,), projected, (near,), places, True)
        moved = places._replace(
            slots=far_slots(places.slots, first * ratio),
            window_slots=far_slots(places.window_slots, first_page * 128),
            window_table=places.window_table + first_page,
        )
        store_blocks.kernel((pooling,), projected.to(kernel_device), (far,), to_device(moved, kernel_device), True)
    errors = relative_errors(pooling.format.decode(far_rows(far.entries, first)), pooling.format.decode(near.entries))
    assert near.entries.codes.any(1).sum() == 2 and errors.max() < (0.1 if is_key else 0.02), errors
    torch.testing.assert_close(far_rows(far.summaries, first_page), near.summaries, atol=1e-4, rtol=0, equal_nan=True)


if __name__ == "__main__":
    run_tests(__file__)
