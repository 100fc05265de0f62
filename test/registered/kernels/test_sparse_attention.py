from typing import NamedTuple

import pytest
import torch

from finback_kernels.attention import sparse_attention as twin_module
from finback_kernels.attention.sparse_attention import Keys, PagedKeys, sparse_attention
from finback_kernels.formats import Format, Rows
from finback_kernels.gpu import cards
from finback_kernels.kv_cache.kv_store import rope_table, window_lookup
from support.far import far_pools, far_slots, first_far_row
from support.kernels import assert_rows_close, relative_errors, to_device
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=10)
register_cuda_ci(est_time=60)

TOLERANCE = 0.005  # of a head's norm, beyond the rounding to E4M3: about one BF16 step, for the weights and outputs
PAGE_SIZE = 64


class Shape(NamedTuple):
    heads: int = 64
    groups: int = 8
    dim: int = 512
    rotated: int = 64
    window: int = 128
    entries: int = 512
    q8_entries: bool = False
    ratio: int = 0  # with it, a query sees all its request's entries, and the first has `entries` of them
    norm_eps: float | None = None


TINY = Shape(heads=8, groups=4, window=16, entries=8)
TP8 = Shape(heads=8, groups=1)
V4 = Shape(q8_entries=True, norm_eps=2.0)  # so large an epsilon counts


class Inputs(NamedTuple):
    q: torch.Tensor
    rope: torch.Tensor
    window: Keys
    entries: Keys | PagedKeys | None
    sink: torch.Tensor
    num_groups: int
    quantize: bool = True
    settled: bool = False
    norm_eps: float | None = None


def random_cache(format, num_rows, dim):
    """Block scales spread over several exponents. Row 0, where a clamped slot of -1 would land, holds NaN."""
    sizes = 2 ** torch.empty(num_rows, dim // 16, 1).uniform_(-3, 1)
    cache = format.encode((torch.randn(num_rows, dim // 16, 16) * sizes).flatten(1))
    cache.codes[0], cache.scales[0] = 255, 255
    return cache


def paged_entries(shape, format, token):
    """Two entries a page. The second query is one token short of a first entry."""
    num_pages, last = shape.entries // 2 + 1, shape.entries * shape.ratio - 1
    positions = torch.where(token == 1, shape.ratio - 2, torch.randint_like(token, last))
    table = 1 + torch.randperm(2 * num_pages, dtype=torch.int32).view(2, num_pages)
    cache = random_cache(format, 4 * num_pages + 2, shape.dim)
    return PagedKeys(cache, table, torch.where(token == 0, last, positions), token % 2, 2 * shape.ratio, shape.ratio)


def make_inputs(shape, num_tokens, *, floored=True):
    """Every third query sees full lists. The others have floored windows and any number of entries, none included."""
    token = torch.arange(num_tokens, dtype=torch.int32)
    positions = torch.randint(shape.window, 8 * PAGE_SIZE, (num_tokens,), dtype=torch.int32)
    floors = torch.where(token % 3 > 0, positions - torch.randint_like(positions, shape.window), 0)
    table = 1 + torch.randperm(16, dtype=torch.int32).view(2, 8)
    slots = window_lookup.twin(positions, token % 2, floors * floored, table, PAGE_SIZE, shape.window)
    window, entries = Keys(random_cache(Format.Q8, 17 * PAGE_SIZE, shape.dim), slots), None
    format = Format.Q8 if shape.q8_entries else Format.Q4C
    if shape.ratio:
        entries = paged_entries(shape, format, token)
    elif shape.entries:
        counts = torch.where(token % 3 > 0, torch.randint(shape.entries, (num_tokens,)) * (token != 2), shape.entries)
        slots = 1 + torch.rand(num_tokens, 1023).argsort()[:, : shape.entries].int()
        slots = torch.where(torch.arange(shape.entries) < counts[:, None], slots, -1)
        entries = Keys(random_cache(format, 1024, shape.dim), slots)
    rope = rope_table.twin(positions, 1000 ** -torch.linspace(0, 1, shape.rotated // 2))
    q = 3 * torch.randn(num_tokens, shape.heads, shape.dim)
    sink = torch.linspace(-2, 8, shape.heads)
    return Inputs(q.bfloat16(), rope, window, entries, sink, shape.groups, norm_eps=shape.norm_eps)


def by_head(rows, inputs):
    return rows.dequantize().view(inputs.q.shape).cpu()


def run_twin(inputs, device="cpu"):
    """The output before the quantiser."""
    return by_head(sparse_attention.twin(*to_device(inputs._replace(quantize=False), device)), inputs)


def less_rounding(rows, exact):
    """`rows`, moved towards `exact` by up to half an E4M3 step, which would otherwise drown small faults."""
    actual = rows.dequantize().cpu()
    half_step = torch.maximum(2.0 ** (actual.frexp().exponent - 5) * (actual != 0), rows.scales.cpu()[..., None] / 1024)
    return (actual + (exact.view_as(actual) - actual).clamp(-half_step, half_step)).view_as(exact)


@pytest.fixture(params=["chosen", "portable"])
def run_kernel(request, kernel_device, monkeypatch):
    """Runs the kernel that the op chooses and, where that may be Hopper's, also the portable one."""

    if request.param == "portable":
        if cards.capability(kernel_device) != cards.HOPPER:
            pytest.skip("the portable kernel is the chosen one")
        monkeypatch.setattr(cards, "capability", lambda device: (10, 0))
    return lambda inputs: sparse_attention.kernel(*to_device(inputs, kernel_device))


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("shape", "num_tokens"),
    [
        (TINY, 5),
        (TINY._replace(entries=0), 3),
        (Shape(heads=6, groups=2, dim=96, rotated=32, window=24, entries=40), 4),
        (Shape(heads=20, groups=1, dim=32, rotated=32, window=5, entries=33), 33),
        (TP8, 3),
        (Shape(), 2),
        (TINY._replace(q8_entries=True, norm_eps=2.0), 3),
        (TINY._replace(entries=71, q8_entries=True, ratio=128), 3),
        *(on_gpu(V4, num_tokens) for num_tokens in (2, 4, 16, 64, 300)),
        *(on_gpu(V4._replace(entries=4501, ratio=128), num_tokens) for num_tokens in (3, 150)),
        on_gpu(V4._replace(heads=8, groups=1), 700),
        on_gpu(V4._replace(entries=0), 700),
        on_gpu(Shape(heads=128, groups=2, rotated=128, window=133, entries=300), 150),
        on_gpu(Shape(groups=16, rotated=8, window=5, entries=70), 300),
        *(on_gpu(TP8, num_tokens) for num_tokens in (16, 40, 300)),
        on_gpu(Shape(heads=16, groups=16, rotated=8, window=133, entries=300), 4),
        on_gpu(TP8._replace(rotated=128, window=133, entries=0), 5),
        *(on_gpu(Shape(), num_tokens) for num_tokens in (16, 32, 64, 300)),
        on_gpu(Shape(heads=16, groups=1, rotated=128, window=133, entries=0), 300),
    ],
    ids=str,
)
def test_matches_twin(run_kernel, kernel_device, shape, num_tokens):
    inputs = make_inputs(shape, num_tokens)
    rows, exact = run_kernel(inputs), run_twin(inputs, kernel_device)
    assert_rows_close(less_rounding(rows, exact), exact, TOLERANCE)
    largest = rows.values.float().unflatten(1, (shape.groups, -1)).abs().amax(-1)
    assert (largest >= 224).all() and (rows.scales.frexp().mantissa == 0.5).all(), "not Q8's scale for the group"


EACH_KERNEL = [(TINY, 4), on_gpu(TP8, 4), on_gpu(Shape(), 8), on_gpu(Shape(), 300)]


@pytest.mark.parametrize(("shape", "num_tokens"), EACH_KERNEL, ids=str)
def test_logits_far_from_the_sink(run_kernel, kernel_device, shape, num_tokens):
    """Weights relative to the sink would overflow or vanish."""
    inputs = make_inputs(shape, num_tokens)
    inputs.q[:, ::2] *= 16
    inputs.sink[:4] = torch.tensor([-torch.inf, -200, -torch.inf, 200])
    rows, exact = run_kernel(inputs), run_twin(inputs, kernel_device)
    assert_rows_close(less_rounding(rows, exact), exact, TOLERANCE)


def without_key(keys, index):
    slots = keys.slots.clone()
    slots[:, index] = -1
    return keys._replace(slots=slots)


@pytest.mark.parametrize("shape", [TINY, Shape()], ids=["tiny", "real"])
def test_tolerance_exposes_faults(shape, monkeypatch):
    def inputs_of(**options):
        torch.manual_seed(0)
        return make_inputs(shape, 6, **options)

    inputs, rotate = inputs_of(), twin_module.rotate
    rows = sparse_attention.twin(*inputs)
    rows = Rows(rows.values.float() * 1024, rows.scales / 1024)  # a scale like a kernel's
    faults = {
        "no sink": run_twin(inputs._replace(sink=inputs.sink - 1000)),
        "no floor": run_twin(inputs_of(floored=False)),
        "no oldest window row": run_twin(inputs._replace(window=without_key(inputs.window, -1))),
        "no last entry": run_twin(inputs._replace(entries=without_key(inputs.entries, -1))),
    }
    monkeypatch.setattr(twin_module, "rotate", lambda x, rope, back=False: rotate(x, rope, back=True) if back else x)
    faults["no query rotation"] = run_twin(inputs)
    monkeypatch.setattr(twin_module, "rotate", lambda x, rope, back=False: x if back else rotate(x, rope))
    faults["no rotation back"] = run_twin(inputs)
    for name, faulty in faults.items():
        assert relative_errors(less_rounding(rows, faulty), faulty).max() > 5 * TOLERANCE, name


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize(("shape", "num_tokens"), EACH_KERNEL, ids=str)
def test_padding_rows_harm_no_other(run_kernel, shape, num_tokens):
    inputs = make_inputs(shape, num_tokens)
    expected = by_head(run_kernel(inputs), inputs)
    inputs.q[0::4] = inputs.q[2::4] = torch.nan
    inputs.window.slots[0::4] = inputs.entries.slots[0::4] = -1
    actual = by_head(run_kernel(inputs), inputs)
    assert torch.equal(actual[1::2], expected[1::2])
    assert not actual[0::4].any(), "a row without keys is zero"


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [Shape(), V4._replace(entries=70, ratio=128)], ids=str)
def test_a_query_gets_the_same_bits_wherever_it_is_in_a_long_step(kernel_device, shape):
    """A block's warpgroups work on different queries at once, and share their buffers."""
    inputs = to_device(make_inputs(shape, 1500), kernel_device)
    expected, order = by_head(sparse_attention.kernel(*inputs), inputs), torch.randperm(1500, device=kernel_device)

    def shuffled(keys):
        if isinstance(keys, Keys):
            return Keys(keys.cache, keys.slots[order])
        return keys._replace(positions=keys.positions[order], req_indices=keys.req_indices[order])

    moved = inputs.q[order], inputs.rope[order], shuffled(inputs.window), shuffled(inputs.entries)
    assert torch.equal(by_head(sparse_attention.kernel(*moved, *inputs[4:]), inputs), expected[order.cpu()])


@pytest.mark.gpu
@pytest.mark.parametrize("settled", [False, True])
def test_waits_for_what_is_not_settled(kernel_device, settled):
    from support.late import copy_late

    inputs = to_device(make_inputs(TP8, 3), kernel_device)
    expected = by_head(sparse_attention.kernel(*inputs), inputs)
    unsettled = [] if settled else [inputs.rope, inputs.window.slots, inputs.entries.slots, *inputs.entries.cache]
    for tensor in [inputs.q, *inputs.window.cache, *unsettled]:
        values = tensor.clone()
        copy_late(tensor.zero_(), values)
        assert torch.equal(by_head(sparse_attention.kernel(*inputs._replace(settled=settled)), inputs), expected)


@pytest.mark.parametrize(
    ("shape", "num_tokens"),
    [
        (TINY, 3),
        (TINY._replace(q8_entries=True, ratio=128), 3),
        on_gpu(TP8, 3),
        on_gpu(Shape(), 8),
        on_gpu(Shape(), 300),
        on_gpu(Shape(entries=2**20 // 128, q8_entries=True, ratio=128), 3),  # the first query is at 2^20 - 1
    ],
    ids=str,
)
def test_reads_beyond_four_gibibytes(run_kernel, kernel_device, shape, num_tokens):
    def moved(keys):
        keys = to_device(keys, kernel_device)
        first = first_far_row(keys.cache.codes, kernel_device, 1 if isinstance(keys, Keys) else keys.ratio)
        cache = far_pools(keys.cache, first, kernel_device)
        if isinstance(keys, Keys):
            return Keys(cache, far_slots(keys.slots, first))
        return keys._replace(cache=cache, page_table=keys.page_table + first * keys.ratio // keys.page_size)

    inputs = make_inputs(shape, num_tokens)
    exact = run_twin(inputs, kernel_device)
    far = to_device(inputs, kernel_device)._replace(window=moved(inputs.window), entries=moved(inputs.entries))
    rows = sparse_attention.kernel(*far)  # `run_kernel` has chosen the kernel, but would copy the pools
    assert_rows_close(less_rounding(rows, exact), exact, TOLERANCE)


if __name__ == "__main__":
    run_tests(__file__)
