"""V4's hyper-connection step against the general ops, run one after another."""

import pytest
import torch

from finback_kernels.gemm.linear import quantize_rows
from finback_kernels.mhc.post_pre import hc_post_pre
from finback_kernels.mhc.streams import MixWeights, Streams, advance_streams, mix_coefficients, split_projection
from support.kernels import assert_rows_close
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=5)
register_cuda_ci(est_time=20)


@pytest.mark.parametrize(
    ("n", "hidden", "num_tokens", "few_tokens"),
    [(4, 128, 3, 3), (3, 608, 6, 3), *(pytest.param(4, 4096, n, 256, marks=pytest.mark.gpu) for n in (5, 301))],
)
@pytest.mark.parametrize("pending", ["nothing", "output", "experts"])
def test_kernel_and_twin(kernel_device, monkeypatch, n, hidden, num_tokens, few_tokens, pending):
    monkeypatch.setattr("finback_kernels.mhc.post_pre_gpu.FEW_TOKENS", few_tokens)
    with kernel_device:
        streams = Streams(
            (3 * torch.randn(num_tokens, n, hidden)).bfloat16(),
            torch.rand(num_tokens, n * (n + 2)),
            torch.randn(num_tokens, hidden).bfloat16() if pending != "nothing" else None,
            torch.randn(num_tokens, 6, hidden).bfloat16() if pending == "experts" else None,
        )
        projection = split_projection(torch.randn(n * (n + 2), n * hidden) * (n * hidden) ** -0.5, torch.bfloat16)
        weights = MixWeights(projection, torch.randn(n * (n + 2)), torch.tensor([1.5, 1.0, 2.0]), 20, 1e-6)
        norm = torch.randn(hidden).bfloat16()
    written, *_ = advance_streams.twin(streams, norm, 1e-6, True)
    values = streams.values if written is None else written
    _, expected, *_ = advance_streams.twin(
        Streams(values, mix_coefficients.twin(values, weights, 1e-6)), norm, 1e-6, True
    )
    for function in (hc_post_pre.kernel, hc_post_pre.twin):
        actual_written, x, rows, *_ = function(streams, weights, norm, 1e-6, True)
        assert (actual_written is None) == (pending == "nothing")
        if actual_written is not None:
            assert_rows_close(actual_written, written, 1e-3)
        assert_rows_close(x, expected, 2e-3)
        assert_rows_close(rows.dequantize(), quantize_rows.twin(x, True).dequantize(), 1e-4)


if __name__ == "__main__":
    run_tests(__file__)
