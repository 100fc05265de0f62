"""Blackwell's indexer scores: ours, whose products other cards widen, and DeepGEMM's through its fake."""

import dataclasses

import pytest
import torch

from finback.worker.self_test.rules import RULES
from finback_kernels.formats import Format
from finback_kernels.indexer.entries import select_entries
from finback_kernels.libraries.entries import MQA_LOGITS
from support import libraries
from support.register import register_cpu_ci, register_cuda_ci, run_tests

scaled_scores = pytest.importorskip("finback_kernels.indexer.scaled_scores")

from registered.kernels import test_select_entries as selection  # noqa: E402

register_cpu_ci(est_time=6)
register_cuda_ci(est_time=60)

gpu = pytest.mark.gpu
SMALL, STAGES = selection.Shape(heads=32), ("choose", "within")


@pytest.fixture
def called(monkeypatch, kernel_device):
    """The library's calls. Ours must have served too."""

    def score_packed(*arguments, **options):
        calls.append(plain(*arguments, **options))

    calls, plain = [], scaled_scores.score_packed
    libraries.choose_as_blackwell(monkeypatch, kernel_device)
    monkeypatch.setattr(scaled_scores, "score_packed", score_packed)
    yield libraries.use_fakes(monkeypatch)
    assert calls


@pytest.fixture
def exact_sums(monkeypatch, called):
    """The fake then sums in float32, so that the selections can be compared exactly."""
    monkeypatch.setattr(libraries, "LOGIT_TYPE", torch.float32)
    yield
    assert set(called) == {MQA_LOGITS}


@pytest.mark.parametrize(
    ("shape", "segments", "stages"),
    [
        (SMALL, [(29, 5), (130, 1)], STAGES),
        pytest.param(selection.REAL, [(0, 1100), (16_300, 150), (40_000, 3), (5000, 1)], STAGES, marks=gpu),
        pytest.param(
            dataclasses.replace(selection.REAL, heads=64, ratio=4), [(2000, 301), (9000, 7)], [None], marks=gpu
        ),
    ],
    ids=["small", "v41", "v4"],
)
def test_a_prefill_is_divided_between_the_library_and_our_kernel(exact_sums, kernel_device, shape, segments, stages):
    selection.check(shape, selection.make_call(shape, segments, padding=2), stages, kernel_device)


@pytest.mark.parametrize(
    ("shape", "positions"),
    [(SMALL, [3, 150]), pytest.param(selection.REAL, [5, 511, 512, 3000, 16_384, 70_000], marks=gpu)],
    ids=["small", "v41"],
)
def test_decoding_rows(called, kernel_device, shape, positions):
    selection.check(shape, selection.decode_call(shape, positions), STAGES, kernel_device)
    assert not called


@pytest.mark.parametrize("segments", [[(20, 1), (130, 2)], pytest.param([(3000, 100), (900, 5)], marks=gpu)], ids=str)
def test_fp8_keys(exact_sums, kernel_device, segments):
    shape = dataclasses.replace(SMALL, heads=64)
    max_context, queries, keys, sequences = selection.make_call(shape, segments)
    call = max_context, queries._replace(format=Format.Q8R), Format.Q8R.encode(Format.Q4I.decode(keys)), sequences
    selection.check(shape, call, [None], kernel_device)


@pytest.mark.parametrize("num_heads", [32, 64])
def test_sums_in_bf16_swap_half_of_what_the_self_test_allows(num_heads):
    torch.manual_seed(0)
    products, weights = torch.randn(16, num_heads, 128) @ torch.randn(128, 8192), torch.randn(16, num_heads)
    rounded = libraries.sum_heads(products, weights.bfloat16().float())
    exact = (products.relu() * weights[..., None]).sum(1)
    actual, expected = (scores.float().topk(512).indices for scores in (rounded, exact))
    missed = (expected[:, :, None] != actual[:, None]).all(2).float().mean()
    print(float(missed))
    assert 0 < missed < RULES[select_entries.__name__].tolerance.median / 2


if __name__ == "__main__":
    run_tests(__file__)
