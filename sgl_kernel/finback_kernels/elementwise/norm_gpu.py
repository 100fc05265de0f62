"""RMS norm: a program for each row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback_kernels.gpu.common import launch_options, pdl_wait_and_trigger


@triton.jit
def rms_norm_kernel(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: float, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    columns = tl.arange(0, BLOCK)
    inside, at = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, inside).to(tl.float32)
    pdl_wait_and_trigger()
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    tl.store(out + at, values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gain, inside)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out, block = torch.empty_like(x), triton.next_power_of_2(x.shape[1])
    warps = min(max(block // 512, 1), 16)
    rms_norm_kernel[(len(x),)](x, weight, out, eps, x.shape[1], block, num_warps=warps, **launch_options())
    return out
