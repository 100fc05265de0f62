from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from finback_kernels.attention.queries import QueryWeights, project_queries
from finback_kernels.formats import Format, Records
from finback_kernels.kv_cache import kv_store
from finback_kernels.kv_cache.kv_store import CompressedCache, CompressorWeights
from finback_kernels.matrices import prepare_matrix
from support.far import far_pools, far_rows, far_slots, first_far_row
from support.kernels import assert_rows_close, relative_errors, to_device
from support.matrices import random_matrix
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=15)
register_cuda_ci(est_time=60)

# Rows that complete no group hold whatever was in memory. The interpreter warns as it multiplies them.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
CPU = torch.device("cpu")
GOLDEN = Path(__file__).parents[2] / "data" / "v41-tiny" / "golden.safetensors"
golden_formats = pytest.mark.parametrize("format", [Format.Q8, Format.Q4I, Format.Q4C], ids=lambda format: format.name)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def frequencies(num_angles):
    return 160000.0 ** (-torch.arange(num_angles) / num_angles)


def gain(width):
    return (1 + torch.randn(width) / 4).bfloat16()


def assert_same_cache(format, actual, expected):
    """The order of a sum may flip a rounding here and there. Anything more is a fault."""
    actual, expected = (format.decode(Records(*to_device(cache, CPU))) for cache in (actual, expected))
    assert torch.equal(actual.any(1), expected.any(1)), "other rows were written"
    num_wrong = (actual != expected).sum(1)
    assert num_wrong.sum() <= 0.003 * expected.count_nonzero(), f"wrong values by row: {num_wrong.tolist()}"
    assert_rows_close(actual, expected, 0.1)


@golden_formats
def test_twin_quantisers_reproduce_the_goldens(format):
    golden = load_file(GOLDEN)
    assert torch.equal(format.round(golden["quant.input"]), golden[f"quant.{format.name.lower()}"])


@golden_formats
def test_kernel_quantisers_reproduce_the_goldens_and_the_twins_bytes(kernel_device, format):
    from support.quantizers import encode_with_kernel

    golden = load_file(GOLDEN)
    sizes = 2.0 ** torch.randint(-20, 14, (500, 1))
    x = torch.cat([golden["quant.input"], (torch.randn(500, 64) * sizes).bfloat16().float()])
    actual = Records(*to_device(encode_with_kernel(format, x.to(kernel_device)), CPU))
    assert torch.equal(format.decode(actual)[:12], golden[f"quant.{format.name.lower()}"])
    for part, expected in zip(actual, format.encode(x), strict=True):
        assert torch.equal(part, expected), f"bytes differ at {(part != expected).nonzero()[:8].tolist()}"


@pytest.mark.parametrize("num_angles", [32, 24])
def test_rope_table_is_accurate_up_to_a_million_positions(kernel_device, num_angles):
    arguments = (ints([0, 1, 2, 4095, 65_537, 500_001, 2**20 - 1, 7, 9, 11]), frequencies(num_angles))
    actual = kv_store.rope_table.kernel(*to_device(arguments, kernel_device))
    torch.testing.assert_close(actual.cpu(), kv_store.rope_table.twin(*arguments), rtol=0, atol=3e-7)


@pytest.mark.parametrize(("page_size", "window"), [(64, 128), (16, 24)])
def test_window_lookup(kernel_device, page_size, window):
    table = torch.randperm(3 * 40).int().view(3, 40)
    arguments = (ints([0, 5, 23, 24, 300, 301, 639, 0]), ints([1, 1, 2, 2, 1, 1, 2, 0]))
    arguments += (ints([0, 0, 0, 0, 290, 301, 0, 0]), table, page_size, window)
    actual = kv_store.window_lookup.kernel(*to_device(arguments, kernel_device))
    assert torch.equal(actual.cpu(), kv_store.window_lookup.twin(*arguments))


def window_arguments(rank, width, num_angles):
    latents = (torch.randn(9, rank + width) * 2.0 ** torch.randint(-8, 8, (9, 1))).bfloat16()
    rope = kv_store.rope_table.twin(torch.randint(2**20, (9,)), frequencies(num_angles))
    return latents, gain(rank), gain(width), rope


@pytest.mark.parametrize(
    ("rank", "width", "num_angles", "few_rows"), [(1280, 512, 32, 9), (1280, 512, 32, 8), (32, 160, 24, 8)]
)
def test_store_window(kernel_device, monkeypatch, rank, width, num_angles, few_rows):
    monkeypatch.setattr("finback_kernels.kv_cache.kv_store_gpu.FEW_ROWS", few_rows)
    cache = Format.Q8.allocate(16, width, torch.bfloat16, CPU)
    slots = ints([3, 4, -1, 15, 0, 9, 10, -1, 11])
    arguments = (*window_arguments(rank, width, num_angles), cache, slots, 1e-20, True)
    on_device = to_device(arguments, kernel_device)
    actual, expected = kv_store.store_window.kernel(*on_device), kv_store.store_window.twin(*arguments)
    assert_same_cache(Format.Q8, on_device[4], cache)
    assert actual.values.dtype == torch.float8_e4m3fn
    assert_rows_close(actual.dequantize(), expected.dequantize(), 0.01)


@pytest.mark.parametrize(
    ("rank", "width", "num_angles", "num_outputs"),
    [(96, 96, 8, 192), (64, 64, 6, 128), pytest.param(1280, 512, 32, 4096, marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("num_tokens", [1, 8, 9])
def test_project_queries(kernel_device, rank, width, num_angles, num_outputs, num_tokens):
    latents = (torch.randn(num_tokens, rank + width) * 2.0 ** torch.randint(-4, 5, (num_tokens, 1))).bfloat16()
    weights = QueryWeights(gain(rank), gain(width), 1e-6, random_matrix(Format.Q8, 1, num_outputs, rank, CPU))
    rope = kv_store.rope_table.twin(torch.randint(5000, (num_tokens,)).int(), frequencies(num_angles))
    slots = torch.randperm(20)[:num_tokens].int()
    slots[2:3] = -1
    arguments = (latents, weights, rope, Format.Q8.allocate(20, width, torch.bfloat16, CPU), slots, True)
    latents, weights, rope, cache, slots, _ = to_device(arguments, kernel_device)
    if kernel_device.type == "cuda":
        weights = weights._replace(query=prepare_matrix(Records(*weights.query[:2]), Format.Q8, torch.bfloat16))

    actual = project_queries.kernel(latents, weights, rope, cache, slots, True)
    expected = project_queries.twin(*arguments)
    assert_same_cache(Format.Q8, cache, arguments[3])
    assert relative_errors(actual, expected).median() < 0.008
    assert_rows_close(actual, expected, 0.02)  # a last bit of the norm may flip an FP8 code


def compressor(ratio, width, key_width, num_angles):
    projection = (torch.randn(key_width, width) * width**-0.5).bfloat16()
    weights = CompressorWeights(gain(width), projection, gain(key_width), frequencies(num_angles), ratio, 1e-20)
    pools = (Format.Q4C, width), (Format.Q4I, key_width)
    caches = (format.allocate(128, size, torch.bfloat16, CPU) for format, size in pools)
    return weights, CompressedCache(*caches, torch.zeros(128, 2 * width))


def compressor_steps(ratio, width):
    """Two steps of three requests, which cut groups in every way. One has two rows that must not be stored."""
    bases = [(0, 0), (1_000_000, 32), (64, 64)]  # a request's first position and first slot
    for spans in ([(0, 19), (0, 4), (0, 1)], [(19, 20), (4, 23), (1, 8)]):
        pairs = [(p + i, s + i) for (p, s), span in zip(bases, spans, strict=True) for i in range(*span)]
        positions, slots = ints([*pairs, (0, -1)]).T.contiguous()
        window_slots = torch.where(slots < 0, -1, slots + 16)
        slots = torch.where((slots == 2) | (slots == 3), -1, slots)
        yield torch.randn(len(slots), ratio * width) * 2, positions, slots, window_slots


def compress(function, weights, cache, steps, device):
    weights, cache, steps = to_device((weights, cache, steps), device)
    for projected, *indices in steps:
        function(weights, projected, cache, *indices, True)
    return cache


@pytest.mark.parametrize(
    ("ratio", "width", "key_width", "num_angles"), [(1, 512, 128, 32), (2, 512, 128, 32), (2, 544, 96, 24)]
)
def test_store_compressed(kernel_device, ratio, width, key_width, num_angles):
    arguments = (*compressor(ratio, width, key_width, num_angles), list(compressor_steps(ratio, width)))
    actual = compress(kv_store.store_compressed.kernel, *arguments, kernel_device)
    expected = compress(kv_store.store_compressed.twin, *arguments, CPU)
    assert_same_cache(Format.Q4C, actual.entries, expected.entries)
    assert_same_cache(Format.Q4I, actual.keys, expected.keys)
    assert torch.equal(actual.open_groups.cpu(), expected.open_groups)


def test_the_comparison_catches_rotation_at_a_groups_last_token(kernel_device, monkeypatch):
    arguments = (*compressor(2, 512, 128, 32), list(compressor_steps(2, 512)))
    actual = compress(kv_store.store_compressed.kernel, *arguments, kernel_device)
    table = kv_store.rope_table.twin
    monkeypatch.setattr(kv_store.rope_table, "twin", lambda positions, frequencies: table(positions + 1, frequencies))
    faulty = compress(kv_store.store_compressed.twin, *arguments, CPU)
    with pytest.raises(AssertionError, match="wrong values"):
        assert_same_cache(Format.Q4C, actual.entries, faulty.entries)
    with pytest.raises(AssertionError, match="wrong values"):
        assert_same_cache(Format.Q4I, actual.keys, faulty.keys)


def test_store_window_beyond_four_gibibytes(kernel_device):
    arguments, near = window_arguments(1280, 512, 32), Format.Q8.allocate(9, 512, torch.bfloat16, CPU)
    first, slots = first_far_row(near.codes, kernel_device), torch.arange(9, dtype=torch.int32)
    far = far_pools(near, first, kernel_device)
    kv_store.store_window.kernel(
        *to_device(arguments, kernel_device), far, (slots + first).to(kernel_device), 1e-20, True
    )
    kv_store.store_window.twin(*arguments, near, slots, 1e-20, True)
    assert_same_cache(Format.Q8, far_rows(far, first), near)


@pytest.mark.parametrize("pool", ["entries", "keys", "open_groups"])
def test_store_compressed_beyond_four_gibibytes(kernel_device, pool):
    """Entries and keys share their slots, so for the keys' sake an entry is narrower than a key."""
    width = 64 if pool == "keys" else 512
    (weights, near), steps = compressor(2, width, 128, 32), list(compressor_steps(2, width))
    if pool == "open_groups":
        first, first_group = 0, first_far_row(near.open_groups, kernel_device, 2)
    else:
        first, first_group = first_far_row((near.keys if pool == "keys" else near.entries).codes, kernel_device, 2), 0
    far = CompressedCache(*far_pools(near[:2], first, kernel_device), far_pools(near[2], first_group, kernel_device))
    for projected, positions, slots, window_slots in to_device(steps, kernel_device):
        places = positions, far_slots(slots, 2 * first), far_slots(window_slots, 2 * first_group)
        kv_store.store_compressed.kernel(to_device(weights, kernel_device), projected, far, *places, True)
    expected = compress(kv_store.store_compressed.twin, weights, near, steps, CPU)
    assert_same_cache(Format.Q4C, far_rows(far.entries, first), expected.entries)
    assert_same_cache(Format.Q4I, far_rows(far.keys, first), expected.keys)
    assert torch.equal(far_rows(far.open_groups, first_group), expected.open_groups)


if __name__ == "__main__":
    run_tests(__file__)
