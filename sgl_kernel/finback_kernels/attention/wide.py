"""Launches the Hopper kernels in which a block takes 64 heads of one query after another (`wide_block.cuh`)."""

from torch import Tensor

from finback_kernels.gpu import cards, nvrtc
from finback_kernels.gpu.arguments import Argument

HEADS, WARP_HEADS, THREADS = 64, 16, 384
MAX_LISTED = 2048  # a warp counts a list's tiles of 64 keys, a lane for each
SHARED_BYTES, SLAB_BYTES = 219_488, 8192  # the size of `Shared`, which checks it, and what an extra slab adds


def num_items(q: Tensor) -> int:
    return len(q) * q.shape[1] // HEADS


def fits(q: Tensor, num_listed: int, idle_limit: float) -> bool:
    """If more than `idle_limit` of the SMs would get no item, a kernel that divides the items is faster."""
    fills_card = num_items(q) > (1 - idle_limit) * nvrtc.num_sms(q.device) or cards.is_deterministic(q.device)
    return q.shape[1] % HEADS == 0 and num_listed <= MAX_LISTED and fills_card


def launch(
    file: str, constants: dict[str, int], q: Tensor, out: Tensor, arguments: Argument, extra_slabs: int = 0
) -> None:
    """`q` is [T, H, 512], and `out` has as many heads of any type. Both are contiguous."""
    shared_bytes, num_rows = SHARED_BYTES + extra_slabs * SLAB_BYTES, len(q) * q.shape[1]
    maps = (
        nvrtc.TensorMap(q.view(num_rows, -1), HEADS),
        nvrtc.TensorMap(out.view(num_rows, -1).view(q.dtype), WARP_HEADS),
    )
    kernel = nvrtc.load_kernel(file, file.removesuffix(".cu"), SHARED_BYTES=shared_bytes, **constants)
    kernel.launch((min(num_items(q), nvrtc.num_sms(q.device)),), THREADS, shared_bytes, *maps, arguments)
