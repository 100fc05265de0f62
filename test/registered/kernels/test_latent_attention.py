"""Latent attention and its cache stores against their twins."""

from typing import NamedTuple

import pytest
import torch

from finback_kernels.attention.latent_attention import LatentCache, UpProjections, latent_attention
from finback_kernels.formats import Format, hadamard
from finback_kernels.gpu import cards
from finback_kernels.kv_cache.kv_store import rope_table
from finback_kernels.kv_cache.latent_store import KeyWeights, store_index_keys, store_latents
from support.far import far_pools, far_rows, far_slots, first_far_row
from support.kernels import assert_rows_close, relative_errors, to_device
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=15)
register_cuda_ci(est_time=30)

gpu = pytest.mark.gpu
# Results are FP8, so a last-bit difference moves a few of a row's values by 6% each.
ATTENTION_TOLERANCE, STORE_TOLERANCE = 0.03, 0.02


class Shape(NamedTuple):
    heads: int = 4
    count: int = 64
    rank: int = 128
    latent: int = 512
    rotary: int = 64
    plain: int = 128
    value: int = 128


TINY, REAL, ODD = Shape(), Shape(128, 2048, 1536), Shape(67, 150, 96, 160, 48, 16, 32)


def random_rope(num_tokens, shape):
    return rope_table.twin(torch.randint(100_000, (num_tokens,)), torch.rand(shape.rotary // 2))


def columns(num_rows, width, device):
    """A column slice, as the model passes."""
    return torch.randn(num_rows, width + 32).bfloat16().to(device)[:, 16:-16]


def attention_call(shape, lengths, device):
    """Slot 0 is no query's, and holds NaN. Rows differ in scale, and a few keys get most of the weight."""
    num_slots = 2 * shape.count
    latents = torch.randn(num_slots, shape.latent) * 2.0 ** torch.randint(-2, 2, (num_slots, 1))
    cache = LatentCache(Format.Q8R.encode(latents), torch.randn(num_slots, shape.rotary).bfloat16())
    cache.latents.codes[0], cache.rotary[0] = 0x7F, torch.nan
    slots = torch.rand(len(lengths), num_slots - 1).argsort(1)[:, : shape.count].int() + 1
    slots[torch.arange(shape.count) >= torch.tensor(lengths)[:, None]] = -1
    up = (torch.randn(shape.heads, shape.plain + shape.value, shape.latent) * shape.latent**-0.5).bfloat16()
    up = UpProjections(*up.to(device).split([shape.plain, shape.value], 1))
    q = columns(len(lengths), shape.heads * (shape.plain + shape.rotary), device).unflatten(1, (shape.heads, -1))
    return q, random_rope(len(q), shape).to(device), up, to_device(cache, device), slots.to(device), 0.135, True


def attend(function, *call):
    return function(*call).dequantize()[:, 0]


@pytest.mark.parametrize(
    ("shape", "batches"),
    [
        (TINY, [[1, 64, 0, 33]]),
        (ODD, [[150, 0, 65, 1]]),
        pytest.param(REAL, [[2048], [2048, 0, 1, 65, 1000], [*range(0, 2049, 16)]], marks=gpu),
        pytest.param(REAL._replace(heads=16), [[2047, 3], [*range(0, 2049, 15)]], marks=gpu),
        pytest.param(Shape(64, 150, plain=16), [[*range(151)] * 3], marks=gpu),
    ],
    ids=["tiny", "odd", "real", "real-sharded", "real-short"],
)
def test_attention_matches_the_twin(kernel_device, shape, batches):
    for lengths in batches:
        call = attention_call(shape, lengths, kernel_device)
        actual = attend(latent_attention.kernel, *call)
        assert_rows_close(actual, attend(latent_attention.twin, *call), ATTENTION_TOLERANCE)
        assert torch.equal(actual, attend(latent_attention.kernel, *call))
        unturned = attend(latent_attention.twin, call[0], call[1].flip(1), *call[2:])
        assert relative_errors(actual, unturned).max() > 3 * ATTENTION_TOLERANCE


@gpu
def test_logits_that_keep_rising_and_padding_rows(kernel_device):
    """The Hopper kernel must raise its reference logit within a query, and forget it before the block's next."""
    q, rope, up, cache, slots, *rest = attention_call(Shape(64, 512), [512, 300, 0] * 100, kernel_device)
    q[0::3] *= 32
    expected = attend(latent_attention.kernel, q, rope, up, cache, slots, *rest)
    assert_rows_close(expected, attend(latent_attention.twin, q, rope, up, cache, slots, *rest), ATTENTION_TOLERANCE)
    q[2::3] = torch.nan
    assert torch.equal(attend(latent_attention.kernel, q, rope, up, cache, slots, *rest), expected)


@pytest.mark.parametrize("capability", [cards.HOPPER, (8, 9)], ids=["large tiles", "small tiles"])
def test_one_program_takes_all_of_a_querys_tiles(kernel_device, monkeypatch, capability):
    monkeypatch.setattr(cards, "card_of", lambda device: cards.H100._replace(capability=capability, num_sms=1))
    call = attention_call(ODD, [150, 64, 129], kernel_device)
    assert_rows_close(attend(latent_attention.kernel, *call), attend(latent_attention.twin, *call), ATTENTION_TOLERANCE)


@pytest.mark.parametrize(
    ("shape", "lengths", "unit"),
    [
        (TINY._replace(rotary=32), [64, 20], torch.int32),
        pytest.param(TINY._replace(heads=64), [64, 20] * 70, torch.uint8, marks=gpu),
    ],
    ids=["portable", "hopper"],
)
def test_attention_beyond_four_gibibytes(kernel_device, shape, lengths, unit):
    """Triton's kernel counts the codes in words. Half the rotary channels then keep the pools below 10 GB."""
    q, rope, up, near, slots, *rest = call = attention_call(shape, lengths, kernel_device)
    first = first_far_row(near.latents.codes.view(unit), kernel_device)
    far = far_pools(near, first, kernel_device), far_slots(slots, first)
    actual = attend(latent_attention.kernel, q, rope, up, *far, *rest)
    assert_rows_close(actual, attend(latent_attention.twin, *call), ATTENTION_TOLERANCE)


def random_slots(num_tokens, device):
    slots = torch.randperm(2 * num_tokens, dtype=torch.int32)[:num_tokens]
    slots[1] = -1
    return slots.to(device)


def assert_same_pool(actual, expected, slots):
    assert_rows_close(actual, expected, STORE_TOLERANCE)
    assert actual.any(1).nonzero().flatten().tolist() == sorted(slots[slots >= 0].tolist())


@pytest.mark.parametrize("shape", [TINY, ODD, REAL], ids=["tiny", "odd", "real"])
def test_store_latents_matches_the_twin(kernel_device, shape):
    num_tokens, results = 5, []
    projected = columns(num_tokens, shape.rank + shape.latent + shape.rotary, kernel_device)
    constants = torch.rand(shape.rank) + 0.5, torch.rand(shape.latent) + 0.5, random_rope(num_tokens, shape)
    slots = random_slots(num_tokens, kernel_device)
    for function in (store_latents.kernel, store_latents.twin):
        latents = Format.Q8R.allocate(2 * num_tokens, shape.latent, torch.bfloat16, kernel_device)
        cache = LatentCache(latents, projected.new_zeros(2 * num_tokens, shape.rotary))
        query = function(projected, *to_device(constants, kernel_device), cache, slots, 1e-6, True)
        results.append((query.dequantize(), Format.Q8R.decode(latents), cache.rotary))
    (query, *pools), (expected_query, *expected_pools) = results
    assert_rows_close(query, expected_query, STORE_TOLERANCE)
    for actual, expected in zip(pools, expected_pools, strict=True):
        assert_same_pool(actual, expected, slots)


@pytest.mark.parametrize(("shape", "width"), [(REAL, 128), (ODD, 64)], ids=["real", "odd"])
def test_store_index_keys_matches_the_twin(kernel_device, shape, width):
    num_tokens, results = 19, []
    projected, slots = columns(num_tokens, width, kernel_device).add_(0.5), random_slots(num_tokens, kernel_device)
    basis = hadamard(width)[torch.randperm(width)].bfloat16()
    constants = KeyWeights(torch.rand(width) + 0.5, torch.randn(width), basis, 1e-6), random_rope(num_tokens, shape)
    for function in (store_index_keys.kernel, store_index_keys.twin):
        cache = Format.Q8R.allocate(2 * num_tokens, width, torch.bfloat16, kernel_device)
        function(projected, *to_device(constants, kernel_device), cache, slots, True)
        results.append(Format.Q8R.decode(cache))
    assert_same_pool(*results, slots)


def test_store_latents_beyond_four_gibibytes(kernel_device):
    projected, slots = columns(5, REAL.rank + REAL.latent + REAL.rotary, "cpu"), random_slots(5, "cpu")
    inputs = projected, torch.rand(REAL.rank) + 0.5, torch.rand(REAL.latent) + 0.5, random_rope(5, REAL)
    latents = Format.Q8R.allocate(10, REAL.latent, torch.bfloat16, "cpu")
    near, first = (
        LatentCache(latents, projected.new_zeros(10, REAL.rotary)),
        first_far_row(latents.codes, kernel_device),
    )
    far, moved = far_pools(near, first, kernel_device), far_slots(slots, first).to(kernel_device)
    store_latents.kernel(*to_device(inputs, kernel_device), far, moved, 1e-6, True)
    store_latents.twin(*inputs, near, slots, 1e-6, True)
    assert_same_pool(Format.Q8R.decode(far_rows(far.latents, first)), Format.Q8R.decode(latents), slots)
    assert_same_pool(far_rows(far.rotary, first), near.rotary, slots)


def test_store_index_keys_beyond_four_gibibytes(kernel_device):
    weights = KeyWeights(torch.rand(128) + 0.5, torch.randn(128), hadamard(128).bfloat16(), 1e-6)
    inputs, slots = (columns(19, 128, "cpu"), weights, random_rope(19, REAL)), random_slots(19, "cpu")
    near = Format.Q8R.allocate(38, 128, torch.bfloat16, "cpu")
    first = first_far_row(near.codes, kernel_device)
    far, moved = far_pools(near, first, kernel_device), far_slots(slots, first).to(kernel_device)
    store_index_keys.kernel(*to_device(inputs, kernel_device), far, moved, True)
    store_index_keys.twin(*inputs, near, slots, True)
    assert_same_pool(Format.Q8R.decode(far_rows(far, first)), Format.Q8R.decode(near), slots)


if __name__ == "__main__":
    run_tests(__file__)
