import dataclasses
import functools
import itertools

import pytest
import torch

from finback_kernels.formats import Format, Records, hadamard
from finback_kernels.gpu import cards
from finback_kernels.indexer.entries import OWN_TOP_K, Candidates, Queries, Sequences, select_entries
from finback_kernels.kv_cache.kv_store import rope_table
from support.far import far_pools, first_far_row
from support.kernels import to_device
from support.providers import PROVIDERS
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=25)
register_cuda_ci(est_time=60)

gpu = pytest.mark.gpu
# A block's rows that share no tiles hold whatever was in memory. The interpreter warns as it multiplies them.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@dataclasses.dataclass(frozen=True)
class Shape:
    heads: int = 16
    width: int = 128
    angles: int = 32
    count: int = 8
    blocks: int = 4
    block_size: int = 8
    page_size: int = 16
    ratio: int = 1


REAL = Shape(heads=32, count=512, blocks=2048, page_size=64)
ODD = Shape(heads=5, width=96, angles=24, count=11, blocks=3, block_size=6, page_size=32)


@pytest.fixture
def block_rows(kernel_device, monkeypatch):
    """The rows of a portable block. The interpreter is slow, so there small tiles reach every path."""
    from finback_kernels.indexer import indexer_pass, indexer_portable

    if indexer_pass.triton.knobs.runtime.interpret:
        monkeypatch.setattr(indexer_pass, "BLOCK_ROWS", 8)
        monkeypatch.setattr(indexer_portable, "SELECT_BLOCK", 64)
        monkeypatch.setattr(indexer_portable, "MAX_PROGRAMS_PER_ROW", 2)
    return indexer_pass.BLOCK_ROWS


# With 16 heads every GPU runs the portable kernels.
both_kernels = pytest.mark.parametrize("heads", [16, pytest.param(32, marks=gpu)], ids=["portable", "hopper"])


def small_integers(*shape):
    return torch.randint(-3, 4, shape).float()


def make_call(shape, segments, padding=0, decoding=False):
    """Arguments for segments of (first position, rows), whose scores are exact in float32 and often tie.

    The values are small integers times powers of two, and the angles are quarter turns, so that the order of a sum
    cannot matter. That lets the selections be compared exactly.
    """
    lengths = [first + count for first, count in segments]
    num_pages = [-(-length // shape.page_size) for length in lengths]
    table = torch.zeros(len(segments) + 1, max(num_pages), dtype=torch.int32)
    for row, pages in enumerate((torch.randperm(sum(num_pages)) + 1).split(num_pages), 1):
        table[row, : len(pages)] = pages
    positions = [position for first, count in segments for position in range(first, first + count)] + [0] * padding
    rows = [row for row, (_, count) in enumerate(segments, 1) for _ in range(count)] + [0] * padding
    starts = [0, *itertools.accumulate(count for _, count in segments)]
    tensors = (torch.tensor(values, dtype=torch.int32) for values in (positions, rows, starts))
    sequences = Sequences(*tensors, table, shape.page_size, shape.ratio, decoding)

    def vectors(numbers):
        return (numbers * 2.0 ** torch.randint(2, (*numbers.shape[:-1], 1))).flatten(-2)

    turns = torch.randint(4, (len(rows), shape.angles)) * torch.pi / 2
    rope = torch.stack([turns.cos(), turns.sin()], 1).round()
    values = vectors(small_integers(len(rows), shape.heads, shape.width // 32, 32)).flatten(1).bfloat16()
    queries = Queries(values, small_integers(len(rows), shape.heads), rope)
    num_slots = (sum(num_pages) + 1) * shape.page_size // shape.ratio
    distinct = Format.Q4I.encode(
        vectors(torch.randint(-12, 13, (min(num_slots // 2, 20_000), shape.width // 32, 32)) / 2)
    )
    picks = torch.randint(len(distinct.codes), (num_slots,))
    return max(lengths), queries, Records(distinct.codes[picks], distinct.scales[picks]), sequences


def assert_same_rows(actual, expected, positions, what):
    bad = (actual != expected).any(1).nonzero().flatten().tolist()
    if bad:
        got, wanted = actual[bad[0]].tolist(), expected[bad[0]].tolist()
        raise AssertionError(
            f"{what}: {len(bad)} of {len(actual)} rows differ, at positions {positions[bad[:8]].tolist()}. The first "
            f"has {len(set(got) - set(wanted))} wrong values, and starts {got[:8]}, not {wanted[:8]}"
        )


def run(function, shape, call, stage, blocks, device):
    max_context, queries, keys, sequences = to_device(call, device)
    candidates = Candidates(blocks.to(device, copy=True), shape.block_size, stage == "choose") if stage else None
    out = torch.full((len(queries.values), shape.count), -7, dtype=torch.int32, device=device)
    function(max_context, queries, keys, sequences, candidates, True, out)
    return out.cpu(), candidates.blocks.cpu() if candidates else blocks


def check(shape, call, stages, device, provider=OWN_TOP_K):
    """Compares kernel and twin in each stage. Reindexing uses other head weights than the choice did."""
    max_context, queries, keys, sequences = call
    live = slice(int(sequences.segment_starts[-1]))
    blocks = torch.full((len(queries.values), shape.blocks), -7, dtype=torch.int32)
    results = []
    for stage in stages:
        queries = queries._replace(head_weights=queries.head_weights.roll(1, 1))
        call = (max_context, queries, keys, sequences)
        actual = run(functools.partial(select_entries.kernel, provider=provider), shape, call, stage, blocks, device)
        expected = run(select_entries.twin, shape, call, stage, blocks, device)
        results.append((stage, actual, expected))
        blocks = expected[1]
    for stage, (out, chosen), (expected_out, expected_chosen) in results:
        assert_same_rows(out[live], expected_out[live], sequences.positions, f"entries, stage {stage}")
        assert_same_rows(chosen[live], expected_chosen[live], sequences.positions, f"blocks, stage {stage}")
        assert out[live.stop :].ge(-1).all() and out[live.stop :].lt(len(keys.codes)).all()


def decode_call(shape, positions):
    _, *rest = make_call(shape, [(position, 1) for position in positions], padding=1, decoding=True)
    return (2**20 if torch.cuda.is_available() else max(positions) + 1, *rest)


small_shapes = pytest.mark.parametrize(
    ("shape", "stages"),
    [
        (Shape(ratio=2), [None]),
        (Shape(), ["choose", "within"]),
        (ODD, ["choose", "within"]),
        pytest.param(Shape(heads=32, ratio=4), [None], marks=gpu),
        pytest.param(Shape(heads=64, angles=12, count=11, blocks=5), ["choose", "within"], marks=gpu),
    ],
    ids=["ratio2", "ratio1", "odd", "hopper32", "hopper64"],
)


@small_shapes
def test_decode_matches_the_twin(kernel_device, block_rows, shape, stages):
    check(shape, decode_call(shape, [0, 7, 8, 17, 31, 32, 127, 128, 300, 700]), stages, kernel_device)


@small_shapes
def test_prefill_of_mixed_segments_matches_the_twin(kernel_device, block_rows, shape, stages):
    rows = block_rows
    segments = [(8, rows * 3 // 4), (400, 1), (255 * shape.ratio - rows // 2, rows), (29, 3)]
    check(shape, make_call(shape, segments, padding=2), stages, kernel_device)


@both_kernels
def test_rows_take_turns_when_scratch_is_short(kernel_device, block_rows, monkeypatch, heads):
    shape = Shape(heads=heads, ratio=2)
    for scratch_rows, num_rows in [(block_rows + 3, 2 * block_rows), (3, 5)]:  # passes of whole blocks, and of less
        monkeypatch.setattr("finback_kernels.indexer.entries_gpu.SCRATCH_BYTES", scratch_rows * 5000)
        check(shape, make_call(shape, [(40, 2), (100, num_rows)]), [None], kernel_device)


@pytest.mark.parametrize("row_bytes", [5000, 41_232, 600_000, 4_723_000, 9_000_000])
def test_scratch_is_bounded_whatever_the_context(kernel_device, row_bytes):
    from finback_kernels.indexer.entries_gpu import rows_per_pass

    for num_tokens in (1, 57, 256, 8192, 32_769):
        assert 0 < rows_per_pass(num_tokens, row_bytes, 64) * row_bytes <= 336 * 2**20


@both_kernels
def test_equal_scores_select_the_oldest_entries(kernel_device, block_rows, heads):
    shape = Shape(heads=heads)
    max_context, queries, keys, sequences = decode_call(shape, [20, 700 if heads == 16 else 200_000])
    queries = queries._replace(head_weights=-queries.head_weights.abs(), values=torch.zeros_like(queries.values))
    check(shape, (max_context, queries, keys, sequences), ["choose", "within"], kernel_device)


@both_kernels
def test_a_query_of_nans_still_selects_distinct_visible_entries(kernel_device, block_rows, heads):
    shape = Shape(heads=heads, ratio=2)
    max_context, queries, keys, sequences = decode_call(shape, [700])
    call = (max_context, queries._replace(head_weights=queries.head_weights * torch.nan), keys, sequences)
    out, _ = run(select_entries.kernel, shape, call, None, None, kernel_device)
    assert len(out[0].unique()) == shape.count
    assert torch.isin(out[0] // (shape.page_size // 2), sequences.page_table[1]).all()


@both_kernels
@pytest.mark.parametrize("wide", ["queries", "keys", "both"])
def test_blocks_far_below_a_vectors_largest_count_in_full(kernel_device, block_rows, heads, wide):
    """Some vectors get a block that is 2^10 to 2^40 times the others and meets zeros, so the small ones decide."""
    shape = Shape(heads=heads, count=40)
    max_context, queries, keys, sequences = make_call(shape, [(300, block_rows - 1), (500, 1), (200, 6)])

    def binades(*size):
        return torch.randint(10, 41, size) * (torch.rand(size) < 0.05)

    blocks = queries.values.unflatten(1, (heads, 4, 32))
    blocks[:, :, 0], keys.codes[:, 16:32] = 0, 0
    if wide != "keys":
        blocks[:, :, 1] *= 2.0 ** binades(len(blocks), heads, 1)
    if wide != "queries":
        keys.scales[:, 0] += binades(len(keys.scales)).byte()
    check(shape, (max_context, queries, keys, sequences), [None], kernel_device)


@gpu
@pytest.mark.parametrize(("ratio", "stages"), [(2, [None]), (1, ["choose", "within"])], ids=["ratio2", "ratio1"])
def test_verify_rows_of_many_requests(kernel_device, ratio, stages):
    shape = dataclasses.replace(REAL, ratio=ratio)
    firsts = [0, 509, 1021, 16_381, 49_149, 98_300, 131_000, *torch.randint(20_000, (23,)).tolist()]
    check(shape, make_call(shape, [(first, 6) for first in firsts], padding=12, decoding=True), stages, kernel_device)


@gpu
@pytest.mark.parametrize(("heads", "format"), [(32, Format.Q4I), (64, Format.Q4I), (64, Format.Q8R)])
def test_a_score_has_the_same_bits_alone_and_in_a_run(kernel_device, monkeypatch, heads, format):
    from finback_kernels.indexer import indexer_hopper

    if cards.capability(torch.device(kernel_device)) != cards.HOPPER:
        pytest.skip("the portable scorers add the heads in two orders")
    shape, scores = dataclasses.replace(REAL, heads=heads), []
    max_context, queries, keys, sequences = make_call(shape, [(3000, 41)])
    queries = Queries(*(torch.randn_like(part) for part in queries[:3]), format=format)
    keys = format.encode(torch.randn(len(keys.codes), shape.width))
    keys.scales[::500, 0] += 15
    monkeypatch.setattr(indexer_hopper, "select", lambda rows, out: scores.append(rows.scores[:, :3000].clone()))
    for decoding in (False, True):
        call = max_context, queries, keys, sequences._replace(decoding=decoding)
        run(select_entries.kernel, shape, call, None, None, kernel_device)
    assert torch.equal(*scores)


def test_wide_ranges_and_true_angles_change_only_near_ties(kernel_device, block_rows):
    shape = dataclasses.replace(REAL, ratio=2) if torch.cuda.is_available() else Shape(ratio=2)
    _, queries, keys, sequences = make_call(shape, [(40 * shape.count, block_rows), (50 * shape.count, 3)])

    def spread(*size):
        return (torch.randn(*size, 32) * 2.0 ** torch.randint(-20, 1, (*size, 1))).flatten(-2)

    num_rows = len(queries.values)
    rope = rope_table.twin(sequences.positions, torch.rand(shape.angles))
    queries = Queries(spread(num_rows, shape.heads * 4).bfloat16(), torch.randn(num_rows, shape.heads), rope)
    call = (60 * shape.count, queries, Format.Q4I.encode(spread(len(keys.codes), 4)), sequences)
    actual, _ = run(select_entries.kernel, shape, call, None, None, kernel_device)
    expected, _ = run(select_entries.twin, shape, call, None, None, kernel_device)
    num_missed = [len(set(a) - set(b)) for a, b in zip(expected.tolist(), actual.tolist(), strict=True)]
    assert sum(num_missed) <= 0.002 * expected.numel() + 1, num_missed


@pytest.mark.parametrize(
    ("format", "shape", "segments"),
    [
        (Format.Q8R, Shape(), [(3, 2), (60, 8), (300, 1)]),
        (Format.Q4I, Shape(ratio=4), [(200, 8), (700, 1)]),
        pytest.param(Format.Q8R, Shape(heads=64, count=2048), [(2000, 200), (9000, 3), (70_000, 64)], marks=gpu),
        pytest.param(Format.Q4I, Shape(heads=64, count=1024, ratio=4), [(4000, 200), (70_000, 1)], marks=gpu),
    ],
    ids=["fp8", "fp4", "fp8-real", "fp4-real"],
)
def test_queries_in_a_hadamard_basis(kernel_device, block_rows, format, shape, segments):
    max_context, queries, keys, sequences = make_call(shape, segments)
    basis = hadamard(shape.width)[torch.randperm(shape.width)].bfloat16()
    vectors = torch.randn(len(keys.codes), shape.width) * (torch.rand(len(keys.codes), 1) + 0.5)
    weights = torch.randn_like(queries.head_weights)
    call = (max_context, queries._replace(head_weights=weights, basis=basis, format=format), format.encode(vectors))
    actual, expected = (
        run(function, shape, (*call, sequences), None, None, kernel_device)[0]
        for function in (select_entries.kernel, select_entries.twin)
    )
    num_missed = [len(set(a) - set(b)) for a, b in zip(expected.tolist(), actual.tolist(), strict=True)]
    assert sum(num_missed) <= 0.002 * expected.numel() + 1, num_missed


@gpu
@pytest.mark.parametrize(("ratio", "stages"), [(2, [None]), (1, ["choose", "within"])], ids=["ratio2", "ratio1"])
@pytest.mark.parametrize("decoding", [True, False], ids=["decode", "prefill"])
def test_real_sizes(kernel_device, ratio, stages, decoding):
    shape = dataclasses.replace(REAL, ratio=ratio)
    if decoding:
        call = decode_call(shape, [0, 511, 512, 1025, 8191, 8192, 16383, 16384, 140_001])
    else:
        call = make_call(shape, [(0, 1100), (20_000, 1), (16_300, 200), (70_000, 130), (5000, 6)], padding=3)
    check(shape, call, stages, kernel_device)


@gpu
@pytest.mark.parametrize(("ratio", "stages"), [(2, [None]), (1, ["choose", "within"])], ids=["ratio2", "ratio1"])
def test_a_context_of_a_million_tokens(kernel_device, ratio, stages):
    """The rows of the prefill need two passes, and have few heads to keep the twin's products small."""
    shape = dataclasses.replace(REAL, ratio=ratio)
    check(shape, decode_call(shape, [2**20 - 1, 100]), stages, kernel_device)
    shape, num_rows = dataclasses.replace(shape, heads=4), 70 * ratio
    check(shape, make_call(shape, [(2**20 - num_rows, num_rows)]), stages, kernel_device)


@pytest.mark.parametrize("format", [Format.Q4I, Format.Q8R], ids=lambda format: format.name)
def test_keys_beyond_four_gibibytes(kernel_device, block_rows, format):
    """A block of rows and a row alone, so that both scorers read."""
    shape = dataclasses.replace(REAL, ratio=2) if torch.cuda.is_available() else Shape(ratio=2)
    segments = [(6 * shape.count, block_rows), (4 * shape.count, 1)]
    max_context, queries, keys, sequences = make_call(shape, segments)
    queries, near = queries._replace(format=format), format.encode(Format.Q4I.decode(keys))
    first, call = first_far_row(near.codes, kernel_device, 2), (max_context, queries, near, sequences)
    moved = sequences._replace(page_table=sequences.page_table + 2 * first // shape.page_size)
    queries, moved = to_device((queries, moved), kernel_device)
    out = torch.empty(len(queries.values), shape.count, dtype=torch.int32, device=kernel_device)
    select_entries.kernel(max_context, queries, far_pools(near, first, kernel_device), moved, None, True, out)
    # Sums of Q8R products need more bits than the tensor cores keep, so those are compared with the kernel's own.
    function = select_entries.twin if format is Format.Q4I else select_entries.kernel
    expected, _ = run(function, shape, call, None, None, kernel_device)
    assert_same_rows(out.cpu() - first, expected, sequences.positions, "entries")


@pytest.mark.parametrize("kind", ["exact", "wider", "wrong", "repeated"])
@both_kernels
def test_a_provider_cannot_change_the_selection(kernel_device, block_rows, monkeypatch, heads, kind):
    def propose(provider, scores, lengths, count):
        count, seen = count * (4 if kind == "wider" else 1), torch.arange(scores.shape[1], device=scores.device)
        ranked = torch.where(seen < lengths[:, None], scores, -torch.inf).argsort(descending=True).int()
        calls.append(lengths.tolist())
        if kind == "repeated":
            return ranked[:, :1].repeat(1, count)
        return ranked[:, :count].flip(1) * (1 if kind != "wrong" else -(10**6))

    calls = []
    monkeypatch.setattr("finback_kernels.indexer.entries_gpu.propose", propose)
    shape = Shape(heads=heads)
    check(shape, decode_call(shape, [7, 20, 200]), ["choose", "within"], kernel_device, "stand-in")
    assert calls == [[8, 21, 201, 1], [8, 21, 25, 1]]


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize(
    ("shape", "stages"),
    [(REAL, ["choose", "within"]), (Shape(heads=64, count=2048), [None]), (ODD, ["choose", "within"])],
    ids=["512", "2048", "odd"],
)
def test_each_provider_matches_the_twin(kernel_device, shape, stages, provider):
    check(shape, decode_call(shape, [0, 511, 512, 2048, 8192, 16384, 140_001]), stages, kernel_device, provider)
    check(shape, make_call(shape, [(1900, 200), (20_000, 1), (70_000, 70)], padding=3), stages, kernel_device, provider)


if __name__ == "__main__":
    run_tests(__file__)
