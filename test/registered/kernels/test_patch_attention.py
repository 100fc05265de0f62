"""The image tower's attention against a plain one in float32."""

import pytest
import torch

from finback_kernels.vision.patch_attention import patch_attention
from support.kernels import assert_rows_close
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=1)
register_cuda_ci(est_time=10)


def plain_attention(qkv, angles):
    turns = torch.polar(torch.ones_like(angles), angles)
    pairs = torch.complex(*qkv[:, :2].float().chunk(2, -1)) * turns[:, None, None]
    queries, keys = torch.cat([pairs.real, pairs.imag], -1).unbind(1)
    heads = zip(queries.unbind(1), keys.unbind(1), qkv[:, 2].float().unbind(1), strict=True)
    return torch.cat([(q @ k.T / q.shape[1] ** 0.5).softmax(1) @ v for q, k, v in heads], 1)


@pytest.mark.parametrize(
    ("num_patches", "num_heads", "size"),
    [(9, 3, 24), *(pytest.param(count, 16, 64, marks=pytest.mark.gpu) for count in (9, 128, 193, 700, 9189))],
)
def test_patch_attention(kernel_device, num_patches, num_heads, size):
    qkv = (torch.randn(num_patches, 3, num_heads, size, device=kernel_device) * 1.5).bfloat16()
    angles = torch.rand(num_patches, size // 2, device=kernel_device) * 6
    rotations, expected = torch.stack([angles.cos(), angles.sin()], 1), plain_attention(qkv, angles)
    for function in (patch_attention.kernel, patch_attention.twin):
        assert_rows_close(function(qkv, rotations), expected, 0.02)


if __name__ == "__main__":
    run_tests(__file__)
