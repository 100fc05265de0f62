"""One launch rotates the queries and keys. Hopper's kernel then attends, or else PyTorch's."""

import triton
import triton.language as tl
from torch import Tensor

from finback_kernels import providers
from finback_kernels.gpu.common import launch_options, pdl_wait_and_trigger
from finback_kernels.vision import patch_attention_hopper as hopper
from finback_kernels.vision.patch_attention import attend


@triton.jit
def _rotate_patches_kernel(
    qkv: tl.tensor,
    rotations: tl.tensor,
    turned: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    pdl_wait_and_trigger()
    patch, heads, columns = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    inside, at = (heads < 2 * HEADS) & (columns < HALF), heads * 2 * HALF + columns
    source, target = qkv + patch * 6 * HEADS * HALF + at, turned + patch * 4 * HEADS * HALF + at
    low, high = tl.load(source, inside, 0.0).to(tl.float32), tl.load(source + HALF, inside, 0.0).to(tl.float32)
    cos = tl.load(rotations + 2 * patch * HALF + columns, columns < HALF, 0.0)
    sin = tl.load(rotations + (2 * patch + 1) * HALF + columns, columns < HALF, 0.0)
    tl.store(target, low * cos - high * sin, inside)
    tl.store(target + HALF, high * cos + low * sin, inside)


def patch_attention(qkv: Tensor, rotations: Tensor) -> Tensor:
    assert qkv.is_contiguous() and rotations.is_contiguous()
    num_patches, _, num_heads, size = qkv.shape
    turned = qkv.new_empty(num_patches, 2, num_heads, size)
    blocks = triton.next_power_of_2(2 * num_heads), triton.next_power_of_2(size // 2)
    _rotate_patches_kernel[(num_patches,)](qkv, rotations, turned, num_heads, size // 2, *blocks, **launch_options())
    if providers.choose("patch_attention", qkv.device, qkv) == hopper.SOURCE:
        return hopper.attend(turned, qkv[:, 2])
    return attend(turned, qkv[:, 2])
