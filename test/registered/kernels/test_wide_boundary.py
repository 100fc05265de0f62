"""The one-pass boundary of a prefill against the twins, for both ways of reading the streams."""

import pytest
import torch

from finback_kernels.gemm.linear import quantize_rows
from finback_kernels.gpu import cards
from finback_kernels.mhc import wide_boundary
from finback_kernels.mhc.post_pre import hc_post_pre
from finback_kernels.mhc.streams import MixWeights, Streams, advance_streams, mix_coefficients, split_projection
from support.kernels import assert_rows_close
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=2)
register_cuda_ci(est_time=40)

EPS = 1e-6


def make(device, num_tokens, hidden, num_terms, n=4):
    """Tokens differ in size, so that one token's sums cannot pass for another's. Weights are split, then exact."""
    with device:
        sizes = 4 ** torch.randn(num_tokens, 1, 1)
        values, terms = ((sizes * torch.randn(num_tokens, count, hidden)).bfloat16() for count in (n, num_terms))
        output = terms[:, 0].contiguous() if num_terms else None
        routed = terms[:, 1:].contiguous() if num_terms > 1 else None
        streams = Streams(values, torch.rand(num_tokens, n * (n + 2)), output, routed)
        projection = torch.randn(n * (n + 2), n * hidden) * (n * hidden) ** -0.5
        rest = torch.randn(n * (n + 2)), torch.tensor([0.5, 1.0, 2.0]), 20, 1e-6
        weights = (MixWeights(split_projection(projection, dtype), *rest) for dtype in (torch.bfloat16, torch.float32))
        return streams, torch.randn(hidden).bfloat16(), *weights


def advance(computes_pre, kind, streams, norm, weights):
    if computes_pre:
        return getattr(hc_post_pre, kind)(streams, weights, norm, EPS, True)
    return getattr(advance_streams, kind)(streams, norm, EPS, True, weights)


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [wide_boundary.MIN_TOKENS, 1400, 2879])
@pytest.mark.parametrize("num_terms", [0, 1, 2, 7])
@pytest.mark.parametrize(
    ("computes_pre", "hidden"), [(False, 5120), (True, 4096), (True, 7168), (False, 512), (True, 1536)]
)
def test_one_pass(kernel_device, computes_pre, hidden, num_terms, num_tokens):
    if cards.capability(kernel_device) != cards.HOPPER:
        pytest.skip("needs Hopper")
    streams, norm, packed, exact = make(kernel_device, num_tokens, hidden, num_terms)
    actual, expected = (
        advance(computes_pre, "kernel", streams, norm, packed),
        advance(computes_pre, "twin", streams, norm, exact),
    )
    assert (actual.values is None) == (num_terms == 0)
    values = streams.values if actual.values is None else actual.values
    if num_terms:
        assert_rows_close(values, expected.values, 1e-3)
    assert_rows_close(actual.x, expected.x, 2e-3)
    rows = quantize_rows.twin(actual.x, True)
    assert_rows_close(actual.rows.dequantize(), rows.dequantize(), 1e-4)
    assert_rows_close(actual.mix, mix_coefficients.twin(values, exact, EPS), 1e-4)
    again = advance(computes_pre, "kernel", streams, norm, packed)
    assert torch.equal(again.x, actual.x) and torch.equal(again.mix, actual.mix)


@pytest.mark.parametrize(
    ("change", "computes_pre", "fits"),
    [
        ({}, False, True),
        ({"hidden": 8192}, True, False),
        ({"hidden": 7168}, True, True),
        ({"hidden": 7168}, False, False),
        ({"hidden": 2304}, False, False),
        ({"n": 3}, False, False),
        ({"num_terms": 9}, False, False),
        ({"num_tokens": wide_boundary.MIN_TOKENS - 1}, False, False),
    ],
)
def test_other_geometries_fall_back(monkeypatch, change, computes_pre, fits):
    monkeypatch.setattr(cards, "capability", lambda device: cards.HOPPER)
    streams, norm, weights, _ = make(
        torch.device("meta"), **{"num_tokens": 8192, "hidden": 5120, "num_terms": 7} | change
    )
    assert wide_boundary.fits(streams, norm, weights, computes_pre=computes_pre) == fits
    assert not wide_boundary.fits(streams, norm.float(), weights, computes_pre=computes_pre)
    assert not wide_boundary.fits(streams, norm, weights._replace(base=weights.base[:4]), computes_pre=computes_pre)


if __name__ == "__main__":
    run_tests(__file__)
