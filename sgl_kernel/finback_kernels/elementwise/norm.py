"""RMS norm."""

import torch
from torch import Tensor

from finback_kernels.op import op


def rms(x: Tensor, eps: float) -> Tensor:
    """The norm over the last axis with no gain, in float32."""
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


@op
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Norms contiguous `x` [T, D] and applies the gain in float32, rounding once."""
    return (rms(x, eps) * weight.float()).to(x.dtype)
