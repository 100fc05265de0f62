"""FP8 weights under float32 block scales, which no layout may round."""

import math

import pytest
import torch

from finback_kernels.formats import Format, Layout, Records, from_e8m0
from finback_kernels.gemm.linear import linear, quantize_rows
from finback_kernels.matrices import prepare_matrix, split_scales
from finback_kernels.moe.experts import Experts, swiglu
from support.kernels import assert_rows_close
from support.matrices import random_matrix
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=5)
register_cuda_ci(est_time=10)

# The axes along which a scale's mantissa varies.
MANTISSAS = {"powers of two": None, "one for each row": (1, 192, 1), "any": (1, 192, 8)}


def float_matrix(mantissas, device):
    matrix = random_matrix(Format.Q8, 1, 192, 256, device, gain=8.0)
    factors = 1 if MANTISSAS[mantissas] is None else torch.rand(MANTISSAS[mantissas], device=device) + 1
    return matrix._replace(scales=from_e8m0(matrix.scales) * factors)


@pytest.mark.parametrize("mantissas", MANTISSAS)
def test_scales_split_exactly_or_not_at_all(mantissas):
    matrix = float_matrix(mantissas, "cpu")
    split = split_scales(matrix.scales)
    if mantissas == "any":
        assert split is None
    else:
        assert torch.equal(from_e8m0(split[0]) * split[1][..., None], matrix.scales)


@pytest.mark.parametrize("mantissas", MANTISSAS)
def test_products_keep_the_scales(kernel_device, mantissas):
    from finback_kernels.gemm.linear_gpu import gemm

    matrix = plain = gated = float_matrix(mantissas, kernel_device)
    if kernel_device.type == "cuda":
        blocks = Records(matrix.data, matrix.scales)
        plain, gated = (prepare_matrix(blocks, Format.Q8, torch.bfloat16, gated=gated) for gated in (False, True))
        is_tiled = mantissas != "any" and torch.cuda.get_device_capability() == (9, 0)
        assert plain.layout is gated.layout is (Layout.TILES if is_tiled else Layout.BLOCKS)
    x = quantize_rows.kernel(torch.randn(5, 256, device=kernel_device).bfloat16(), True)
    assert_rows_close(linear.kernel(x, plain), linear.twin(x, matrix), 0.008)
    expected = swiglu(x.dequantize()[:, 0], 1.0, Experts(matrix, matrix, math.inf), 0, torch.bfloat16)
    assert_rows_close(gemm(x, gated, limit=math.inf), expected, 0.016)


if __name__ == "__main__":
    run_tests(__file__)
