"""Hyper-connections and the norm against their twins."""

import pytest
import torch

from finback_kernels.elementwise.norm import rms_norm
from finback_kernels.gemm.linear import quantize_rows
from finback_kernels.gpu import cards
from finback_kernels.mhc.streams import (
    MixSums,
    MixWeights,
    Streams,
    advance_streams,
    finish_mix,
    mix_coefficients,
    split_projection,
)
from support.kernels import assert_rows_close, relative_errors
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=5)
register_cuda_ci(est_time=60)

SHAPES = [
    (4, 128, 3),
    (3, 352, 2),
    *(pytest.param(4, 5120, count, marks=pytest.mark.gpu) for count in (1, 64, 300, 1500)),
]


@pytest.mark.parametrize(("n", "hidden", "num_tokens"), SHAPES)
@pytest.mark.parametrize("pending", ["nothing", "output", "experts"])
def test_advance_streams(kernel_device, n, hidden, num_tokens, pending):
    def random(*shape):
        return torch.randn(*shape, device=kernel_device).bfloat16()

    streams = Streams(
        random(num_tokens, n, hidden),
        torch.rand(num_tokens, n * (n + 2), device=kernel_device),
        random(num_tokens, hidden) if pending != "nothing" else None,
        random(num_tokens, 6, hidden) if pending == "experts" else None,
    )
    norm = random(hidden)
    values, x, rows, *_ = advance_streams.kernel(streams, norm, 1e-20, True)
    expected_values, expected_x, *_ = advance_streams.twin(streams, norm, 1e-20, True)
    if pending == "nothing":
        assert values is None
    else:
        assert_rows_close(values, expected_values, 1e-3)
    assert_rows_close(x, expected_x, 2e-3)
    assert_rows_close(rows.dequantize(), quantize_rows.twin(x, True).dequantize(), 1e-4)


@pytest.mark.parametrize(
    ("hidden", "num_tokens"), [(128, 3), *(pytest.param(7168, n, marks=pytest.mark.gpu) for n in (2, 300))]
)
def test_one_stream_under_a_float32_norm_is_a_plain_residual(kernel_device, hidden, num_tokens):
    terms = torch.randn(3, num_tokens, hidden, device=kernel_device).bfloat16()
    norm, mix = torch.randn(hidden, device=kernel_device), torch.ones(num_tokens, 3, device=kernel_device)
    values, x, *_ = advance_streams.kernel(
        Streams(terms[0, :, None], mix, terms[1], terms[2, :, None]), norm, 1e-6, True
    )
    expected = terms[0] + (terms[1] + terms[2])
    assert torch.equal(values[:, 0], expected)
    assert_rows_close(x, rms_norm.twin(expected, norm, 1e-6), 2e-3)


@pytest.mark.parametrize(
    ("n", "hidden", "num_tokens"), [*SHAPES, (4, 352, 67), pytest.param(4, 5120, 128, marks=pytest.mark.gpu)]
)
def test_mix_coefficients(kernel_device, n, hidden, num_tokens):
    values = (torch.randn(num_tokens, n, hidden, device=kernel_device) * 3).bfloat16()
    projection = torch.randn(n * (n + 2), n * hidden, device=kernel_device) * (n * hidden) ** -0.5
    base, scale = torch.randn(n * (n + 2), device=kernel_device), torch.tensor([0.5, 1.0, 2.0], device=kernel_device)
    packed, exact = (
        MixWeights(split_projection(projection, dtype), base, scale, 20, 1e-6)
        for dtype in (torch.bfloat16, torch.float32)
    )
    mix = mix_coefficients.kernel(values, packed, 1e-20)
    assert_rows_close(
        finish_mix(mix) if isinstance(mix, MixSums) else mix, mix_coefficients.twin(values, exact, 1e-20), 1e-4
    )


@pytest.fixture
def hopper(kernel_device):
    if cards.capability(kernel_device) != cards.HOPPER:
        pytest.skip("needs a Hopper GPU")
    return kernel_device


def sublayer(device, n, hidden, num_tokens, num_routed):
    """A norm, mix weights, and the outputs."""
    with device:
        projection = split_projection(torch.randn(n * (n + 2), n * hidden) * (n * hidden) ** -0.5, torch.bfloat16)
        weights = MixWeights(projection, torch.randn(n * (n + 2)), torch.tensor([0.5, 1.0, 4.0]), 20, 1e-6)
        routed = torch.randn(num_tokens, num_routed, hidden).bfloat16() if num_routed else None
        return torch.randn(hidden).bfloat16(), weights, (torch.randn(num_tokens, hidden).bfloat16(), routed)


def sums_of(values, weights):
    values = values.flatten(1).float()
    terms = torch.cat([values[:, None] * weights.projection.float().sum(0), values[:, None] ** 2], 1)
    return MixSums(terms.unflatten(-1, (8, -1)).sum(-1), weights, 1e-6)


def test_sums_finish_as_the_mix():
    norm, weights, outputs = sublayer(torch.device("cpu"), 3, 64, 2, 2)
    values = (torch.randn(2, 3, 64) * 3).bfloat16()
    mix = mix_coefficients.twin(values, weights, 1e-6)
    advanced = advance_streams.twin(Streams(values, sums_of(values, weights), *outputs), norm, 1e-6, True)
    assert_rows_close(advanced.finished, mix, 1e-5)
    assert_rows_close(advanced.x, advance_streams.twin(Streams(values, mix, *outputs), norm, 1e-6, True).x, 2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("n", "hidden", "num_tokens"), [(4, 128, 3), (3, 2400, 9), *((4, 5120, count) for count in (1, 6, 16))]
)
def test_each_call_finishes_the_mix_that_the_last_began(hopper, n, hidden, num_tokens):
    values = (torch.randn(num_tokens, n, hidden, device=hopper) * 3).bfloat16()
    streams = Streams(values, torch.rand(num_tokens, n * (n + 2), device=hopper))
    for num_routed in (0, 6, 6, 0):
        norm, weights, outputs = sublayer(hopper, n, hidden, num_tokens, num_routed)
        actual = advance_streams.kernel(streams, norm, 1e-6, True)
        if streams.output is not None:
            torch.testing.assert_close(actual.finished, finish_mix(streams.mix), rtol=2e-5, atol=0)
            streams, values = streams._replace(mix=actual.finished), actual.values
        expected = advance_streams.twin(streams, norm, 1e-6, True)
        assert streams.output is None or relative_errors(values, expected.values).max() < 1e-3
        assert_rows_close(actual.x, expected.x, 2e-3)
        assert_rows_close(actual.rows.dequantize(), quantize_rows.twin(actual.x, True).dequantize(), 1e-4)
        sums = mix_coefficients.kernel(values, weights, 1e-6)
        assert_rows_close(finish_mix(sums), mix_coefficients.twin(values, weights, 1e-6), 1e-5)
        streams = Streams(values, sums, *outputs)


@pytest.mark.gpu
def test_sums_that_change_after_a_call_has_started_are_seen(hopper):
    from support.late import copy_late

    norm, weights, outputs = sublayer(hopper, 4, 5120, 6, 6)
    values = outputs[1][:, :4].clone()
    right = sums_of(values, weights)
    expected = advance_streams.kernel(Streams(values, right, *outputs), norm, 1e-6, True, weights)
    stale = right._replace(parts=torch.empty_like(right.parts))
    for place in ((0, 8, 0), (5, 24, 7), ...):
        stale.parts.copy_(right.parts)[place] = torch.nan
        copy_late(stale.parts, right.parts)
        actual = advance_streams.kernel(Streams(values, stale, *outputs), norm, 1e-6, True, weights)
        assert all(map(torch.equal, *((each.values, each.x, each.finished) for each in (actual, expected))))


@pytest.mark.gpu
def test_a_token_is_not_touched_by_the_others_of_its_group(hopper):
    norm, weights, outputs = sublayer(hopper, 4, 5120, 6, 6)
    values = outputs[1][:, :4].clone()
    streams = Streams(values, sums_of(values, weights), *outputs)
    expected = advance_streams.kernel(streams, norm, 1e-6, True, weights)
    sums = mix_coefficients.kernel(values, weights, 1e-6).parts
    values[0::2] = streams.mix.parts[0::2] = torch.nan
    actual = advance_streams.kernel(streams, norm, 1e-6, True, weights)
    assert torch.equal(actual.x[1::2], expected.x[1::2])
    assert torch.equal(mix_coefficients.kernel(values, weights, 1e-6).parts[1::2], sums[1::2])


@pytest.mark.parametrize("hidden", [96, 5120])
def test_rms_norm(kernel_device, hidden):
    x, weight = (torch.randn(*shape, device=kernel_device).bfloat16() for shape in ((4, hidden), (hidden,)))
    x[0] = 0
    assert_rows_close(rms_norm.kernel(x, weight, 1e-20), rms_norm.twin(x, weight, 1e-20), 1e-3)


if __name__ == "__main__":
    run_tests(__file__)
