"""Hyper-connections and the norm against their twins."""

import pytest
import torch

from finback_kernels.ops.linear import quantize_rows
from finback_kernels.ops.mhc import MixWeights, Streams, advance_streams, mix_coefficients, split_projection
from finback_kernels.ops.norm import rms_norm
from support.kernels import assert_rows_close
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=5)
register_cuda_ci(est_time=60)

shapes = pytest.mark.parametrize(
    ("n", "hidden", "num_tokens"),
    [
        (4, 128, 3),
        (3, 352, 2),
        *(pytest.param(4, 5120, count, marks=pytest.mark.gpu) for count in (1, 64, 300, 1500)),
    ],
)


@shapes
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


@shapes
def test_mix_coefficients(kernel_device, n, hidden, num_tokens):
    values = (torch.randn(num_tokens, n, hidden, device=kernel_device) * 3).bfloat16()
    projection = torch.randn(n * (n + 2), n * hidden, device=kernel_device) * (n * hidden) ** -0.5
    base, scale = torch.randn(n * (n + 2), device=kernel_device), torch.tensor([0.5, 1.0, 2.0], device=kernel_device)
    packed, exact = (
        MixWeights(split_projection(projection, dtype), base, scale, 20, 1e-6)
        for dtype in (torch.bfloat16, torch.float32)
    )
    assert_rows_close(mix_coefficients.kernel(values, packed, 1e-20), mix_coefficients.twin(values, exact, 1e-20), 1e-4)


@pytest.mark.parametrize("hidden", [96, 5120])
def test_rms_norm(kernel_device, hidden):
    x, weight = (torch.randn(*shape, device=kernel_device).bfloat16() for shape in ((4, hidden), (hidden,)))
    x[0] = 0
    assert_rows_close(rms_norm.kernel(x, weight, 1e-20), rms_norm.twin(x, weight, 1e-20), 1e-3)


if __name__ == "__main__":
    run_tests(__file__)
