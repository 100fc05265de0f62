"""The GQA decoder's kernels against their twins."""

from itertools import accumulate

import pytest
import torch

from finback_kernels.attention.paged_attention import Sequences, paged_attention
from finback_kernels.elementwise.gqa_layer import HeadNorms, add_rms_norm, rotate_and_store, swiglu
from finback_kernels.moe.gqa_experts import plain_experts, softmax_route
from support.far import far_pools, far_rows, far_slots, first_far_row
from support.kernels import assert_rows_close, to_device
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=10)
register_cuda_ci(est_time=60)

# BF16 keeps 8 bits, so one rounding moves a row by about 0.002 of its norm, and never by more than 0.004.
ONE_ROUNDING = 0.004


def real(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def normal(*shape, deviation=1.0, device="cpu"):
    return (torch.randn(shape, device=device) * deviation).bfloat16()


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(("num_updates", "size"), [(1, 24), (3, 576), real(8, 2048), real(1, 16384)])
def test_add_rms_norm(kernel_device, num_updates, size):
    args = (normal(3, size), normal(3, num_updates, size), 0.22, normal(size), 0.05)
    for actual, expected in zip(add_rms_norm.kernel(*to_device(args, kernel_device)), add_rms_norm(*args), strict=True):
        assert_rows_close(actual, expected, ONE_ROUNDING / 2)


@pytest.mark.parametrize("size", [20, 1536, real(14336)])
def test_swiglu(kernel_device, size):
    gate_up = normal(3, 2 * size, deviation=4)
    gate_up[0, :2] = torch.tensor([-200, 200])
    assert_rows_close(swiglu.kernel(gate_up.to(kernel_device)), swiglu(gate_up), ONE_ROUNDING / 2)


@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_size", "normed"),
    [(9, 3, 64, False), (2, 2, 10, True), (6, 1, 80, True), real(32, 4, 128, True)],
)
def test_rotate_and_store(kernel_device, num_heads, num_kv_heads, head_size, normed):
    angles = torch.rand(5, head_size // 2) * 6
    qkv, slots = normal(5, num_heads + 2 * num_kv_heads, head_size), ints([7, 0, 3, -1, -1])
    qkv[3:] = torch.nan
    norms = HeadNorms(normal(head_size), normal(head_size), 0.05) if normed else None
    args = (qkv, norms, torch.stack([angles.cos(), angles.sin()], 1), slots)
    # The slot before the cache would take a write to slot -1.
    expected_pool = normal(10, 2, num_kv_heads, head_size)
    pool = expected_pool.to(kernel_device, copy=True)

    queries = rotate_and_store.kernel(*to_device(args, kernel_device), pool[1:])
    assert_rows_close(queries[:3], rotate_and_store(*args, expected_pool[1:])[:3], ONE_ROUNDING)
    assert_rows_close(pool, expected_pool, ONE_ROUNDING)
    assert pool[:, 1].cpu().equal(expected_pool[:, 1])


def paged_batch(segments, num_heads, num_kv_heads, head_size, page_size, decoding):
    """Segments are (earlier tokens, new tokens). Pages are shuffled, and every unwritten slot holds NaN."""
    num_pages = -(-max(map(sum, segments)) // page_size)
    table = torch.zeros(len(segments) + 1, num_pages, dtype=torch.int32)
    table[1:] = 1 + torch.randperm(len(segments) * num_pages).view(-1, num_pages)
    cache = torch.full((table.numel() * page_size + page_size, 2, num_kv_heads, head_size), torch.nan).bfloat16()
    rows, positions = [], []
    for row, (earlier, new) in zip(range(len(segments), 0, -1), segments, strict=True):
        at = torch.arange(earlier + new)
        cache[table[row, at // page_size] * page_size + at % page_size] = normal(len(at), *cache.shape[1:])
        rows += [row] * new
        positions += range(earlier, earlier + new)
    starts = [0, *accumulate(new for _, new in segments), len(rows), len(rows)]
    queries = normal(len(rows) + 2, num_heads, head_size, deviation=2)
    queries[-2:] = torch.nan
    sequences = Sequences(ints([*positions, 0, 0]), ints([*rows, 0, 0]), ints(starts), table, page_size, decoding)
    return queries, cache, sequences, head_size**-0.5


def check_attention(args, device):
    on_device = to_device(args, device)
    actual = paged_attention.kernel(*on_device)[:-2]
    assert_rows_close(actual, paged_attention.twin(*on_device)[:-2], 2 * ONE_ROUNDING)
    if device.type == "cuda":
        assert paged_attention.kernel(*on_device)[:-2].equal(actual)


HEAD_SHAPES = [(6, 2, 64, 16), (2, 2, 10, 48), (20, 1, 80, 32), real(32, 8, 128, 16), real(4, 2, 256, 256)]


@pytest.mark.parametrize(("num_heads", "num_kv_heads", "head_size", "page_size"), HEAD_SHAPES)
def test_prefill_attention(kernel_device, num_heads, num_kv_heads, head_size, page_size):
    segments = [(0, 1), (0, 64), (5, 0), (140, 1), (61, 45), (0, 2)]
    if kernel_device.type == "cuda":
        segments += [(3000, 700), (0, 1111)]
    check_attention(paged_batch(segments, num_heads, num_kv_heads, head_size, page_size, False), kernel_device)


@pytest.mark.parametrize(("num_heads", "num_kv_heads", "head_size", "page_size"), HEAD_SHAPES)
def test_decode_attention(kernel_device, num_heads, num_kv_heads, head_size, page_size):
    segments = [(0, 1), (127, 1), (300, 1)]
    if kernel_device.type == "cuda":
        segments += [(128, 1), (9000, 1)]
    check_attention(paged_batch(segments, num_heads, num_kv_heads, head_size, page_size, True), kernel_device)


@pytest.mark.parametrize("decoding", [False, True])
def test_attention_beyond_four_gibibytes(kernel_device, decoding):
    queries, near, sequences, scale = args = paged_batch([(40, 1), (20, 1 if decoding else 9)], 6, 2, 64, 16, decoding)
    first = first_far_row(near, kernel_device)
    moved = to_device(sequences._replace(page_table=sequences.page_table + first // 16), kernel_device)
    actual = paged_attention.kernel(queries.to(kernel_device), far_pools(near, first, kernel_device), moved, scale)
    assert_rows_close(actual[:-2], paged_attention.twin(*args)[:-2], 2 * ONE_ROUNDING)


def test_store_beyond_four_gibibytes(kernel_device):
    angles, slots, near = torch.rand(4, 32) * 6, ints([7, 0, 3, -1]), normal(9, 2, 2, 64)
    inputs = (normal(4, 6 + 2 * 2, 64), None, torch.stack([angles.cos(), angles.sin()], 1))
    first = first_far_row(near, kernel_device)
    far = far_pools(near, first, kernel_device)
    rotate_and_store.kernel(*to_device((*inputs, far_slots(slots, first)), kernel_device), far)
    rotate_and_store.twin(*inputs, slots, near)
    assert_rows_close(far_rows(far, first), near, ONE_ROUNDING)


@pytest.mark.gpu
@pytest.mark.parametrize("decoding", [False, True])
def test_attention_with_many_segments(kernel_device, decoding):
    segments = [(index % 200, 1 if decoding else 1 + index % 3) for index in range(600)]
    check_attention(paged_batch(segments, 6, 2, 64, 16, decoding), kernel_device)


@pytest.mark.parametrize(
    ("num_tokens", "num_experts", "num_chosen", "normalize"),
    [(9, 6, 3, False), (9, 4, 4, True), (9, 8, 1, True), real(3000, 128, 8, True)],
)
def test_softmax_route(kernel_device, num_tokens, num_experts, num_chosen, normalize):
    logits = (torch.randn(num_tokens, num_experts) * 2).round()  # so that many tie
    logits[-2:] = torch.nan
    args = (logits, num_chosen, normalize, ints([num_tokens - 2]))
    actual, expected = to_device(softmax_route.kernel(*to_device(args, kernel_device)), "cpu"), softmax_route(*args)
    assert actual.experts.equal(expected.experts)
    assert actual.counts.equal(expected.counts)
    torch.testing.assert_close(actual.weights[:-2], expected.weights[:-2])
    for expert, count in enumerate(expected.counts):
        assert actual.pairs[expert, :count].equal(expected.pairs[expert, :count]), f"pairs of expert {expert}"


def test_a_live_row_that_is_not_finite_chooses_distinct_experts(kernel_device):
    logits = torch.tensor([torch.nan, -torch.inf, torch.inf])[:, None].repeat(1, 6)
    routing = softmax_route.kernel(logits.to(kernel_device), 3, False, ints([3]).to(kernel_device))
    assert routing.experts.tolist() == [[0, 1, 2]] * 3


@pytest.mark.parametrize(
    ("num_tokens", "num_experts", "num_chosen", "width", "size"),
    [
        (3, 5, 2, 136, 40),
        (30, 5, 2, 136, 40),
        (200, 3, 2, 72, 136),
        real(3, 32, 8, 1024, 512),
        real(1500, 32, 8, 1024, 512),
        real(300, 8, 2, 4096, 14336),
    ],
)
def test_plain_experts(kernel_device, num_tokens, num_experts, num_chosen, width, size):
    logits = torch.randn(num_tokens, num_experts) + torch.linspace(2, -2, num_experts).roll(2)
    routing = to_device(softmax_route(logits, num_chosen, True, ints([num_tokens - 1])), kernel_device)
    x = normal(num_tokens, width, device=kernel_device)
    x[-1] = torch.nan
    gate_up = normal(num_experts, 2 * size, width, deviation=width**-0.5, device=kernel_device)
    down = normal(num_experts, width, size, deviation=size**-0.5, device=kernel_device)
    actual = plain_experts.kernel(x, routing, gate_up, down)
    # The twin runs in float32, since cuBLAS may add partial sums in BF16; the kernel rounds four times on the way.
    expected = plain_experts.twin(x.float(), routing, gate_up.float(), down.float())
    assert_rows_close(actual[:-1], expected[:-1], 3 * ONE_ROUNDING)


if __name__ == "__main__":
    run_tests(__file__)
