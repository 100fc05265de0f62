"""Launches `patch_attention.cu`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from finback_kernels.gpu import nvrtc

SOURCE = "patch_attention.cu"
_HEAD_SIZE, _CONSUMERS, _KEYS, _STAGES = 64, 3, 128, 4  # as in the kernel


class Problem(NamedTuple):
    """The kernel's last parameter."""

    out: Tensor
    num_patches: int
    scale: float


def fits(qkv: Tensor) -> bool:
    return qkv.shape[-1] == _HEAD_SIZE and qkv.dtype == torch.bfloat16


def attend(turned: Tensor, values: Tensor) -> Tensor:
    """As `patch_attention.attend`."""
    num_patches, num_heads, _ = values.shape
    out = values.new_empty(num_patches, num_heads * _HEAD_SIZE)
    kernel = nvrtc.load_kernel(SOURCE, "patch_attention")
    queries, keys = turned.flatten(2).unbind(1)
    maps = nvrtc.TensorMap(queries, 64), nvrtc.TensorMap(keys, _KEYS), nvrtc.TensorMap(values.flatten(1), _KEYS)
    problem = Problem(out=out, num_patches=num_patches, scale=math.log2(math.e) / _HEAD_SIZE**0.5)
    shared_bytes = 128 * (64 * _CONSUMERS + 2 * _KEYS * _STAGES + 1)  # `struct Shared`
    kernel.launch((cdiv(num_patches, 64 * _CONSUMERS), num_heads), 128 * (_CONSUMERS + 1), shared_bytes, *maps, problem)
    return out
