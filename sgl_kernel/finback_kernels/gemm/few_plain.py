"""Launches `few_plain.cu`."""

import torch
from torch import Tensor
from triton import cdiv

from finback_kernels.gpu import nvrtc

SOURCE = "few_plain.cu"
_THREADS = 256
_MAX_TOKENS, _MAX_OUTPUTS, _MAX_INPUTS = 8, 4096, 7168  # more inputs would not fit in registers


def fits(x: Tensor, weight: Tensor) -> bool:
    num_outputs, num_inputs = weight.shape
    small = 0 < len(x) <= _MAX_TOKENS and num_outputs <= _MAX_OUTPUTS and num_inputs <= _MAX_INPUTS
    is_plain = all(each.dtype == torch.bfloat16 and each.is_contiguous() for each in (x, weight))
    return small and is_plain and num_inputs % 8 == 0


def few_plain(x: Tensor, weight: Tensor) -> Tensor:
    out = x.new_empty(len(x), len(weight), dtype=torch.float32)
    kernel = nvrtc.load_kernel(SOURCE, "few_plain", K=weight.shape[1])
    kernel.launch((cdiv(len(weight), 8),), _THREADS, 0, x, weight, out, len(x), len(weight))
    return out
