"""Every op finds its kernel, which takes what its twin does."""

import importlib
import inspect
import pkgutil

import pytest
import torch

import finback_kernels
from finback_kernels.gemm.linear import quantize_rows
from finback_kernels.op import Op
from support.register import register_cpu_ci, register_cuda_ci, run_tests

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

register_cpu_ci(est_time=5)
register_cuda_ci(est_time=5)


def every_op():
    found = pkgutil.walk_packages(finback_kernels.__path__, "finback_kernels.")
    return {
        value for info in found for value in vars(importlib.import_module(info.name)).values() if isinstance(value, Op)
    }


def parameters(function):
    return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]


def test_a_kernel_has_its_twins_parameters_except_quantize():
    ops = every_op()
    assert quantize_rows in ops
    for op in ops:
        assert parameters(op.kernel) == [each for each in parameters(op.twin) if each[0] != "quantize"], op


def test_a_kernel_refuses_to_leave_its_quantiser_out(kernel_device):
    x = torch.ones(2, 64, dtype=torch.bfloat16, device=kernel_device)
    for rows in (quantize_rows.kernel(x, True, 2), quantize_rows.kernel(x, quantize=True, num_groups=2)):
        assert rows.scales.shape == (2, 2)
    with pytest.raises(ValueError, match="quantize_rows always quantises"):
        quantize_rows.kernel(x, False)
    with pytest.raises(ValueError, match="quantize_rows always quantises"):
        quantize_rows.kernel(x, quantize=False)


if __name__ == "__main__":
    run_tests(__file__)
