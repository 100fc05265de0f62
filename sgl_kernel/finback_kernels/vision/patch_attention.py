"""The image tower's attention, in which every patch sees every patch."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from finback_kernels.op import op

# Both are fused. cuDNN's is left out, since it builds a kernel for each new size of image while the streams wait.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def attend(turned: Tensor, values: Tensor) -> Tensor:
    """Queries and keys [T, 2, heads, d] and values [T, heads, d] to [T, heads * d]."""
    q, k, v = (each.transpose(0, 1)[None] for each in (*turned.unbind(1), values))
    with sdpa_kernel(_BACKENDS):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1)


@op
def patch_attention(qkv: Tensor, rotations: Tensor) -> Tensor:
    """Rotates the queries and keys of contiguous `qkv` [T, 3, heads, d], and attends: [T, heads * d].

    Float32 `rotations` [T, 2, d / 2] holds cosines and sines; element i of a head turns with element i + d / 2.
    """
    (low, high), (cos, sin) = qkv[:, :2].chunk(2, -1), rotations[:, :, None].split(1, 1)
    turned = torch.cat([(low * cos - high * sin).to(qkv.dtype), (high * cos + low * sin).to(qkv.dtype)], -1)
    return attend(turned, qkv[:, 2])
