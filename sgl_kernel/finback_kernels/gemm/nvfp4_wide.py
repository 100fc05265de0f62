"""Launches `nvfp4_wide.cu`."""

import torch
from torch import Tensor

from finback_kernels.formats import Matrix, Rows
from finback_kernels.gemm import nvfp4_experts
from finback_kernels.gemm.few_gemm import Call
from finback_kernels.gemm.tilings import Lists, cdiv
from finback_kernels.gpu import nvrtc

SOURCE = "nvfp4_wide.cu"
_ROWS, _STAGE_INPUTS, _THREADS = 256, 256, 640
_MIN_TILES = 512  # about four for each SM
_MAX_EXPERTS = 896  # whose counts have room in shared memory


def fits(call: Call) -> bool:
    """With few tokens an expert, it gains only where many whole tiles keep every block streaming to the end."""
    weight, lists = call.weight, call.lists
    if lists is None or not nvfp4_experts.fits(call):
        return False
    if weight.num_inputs % _STAGE_INPUTS or len(weight.data) > _MAX_EXPERTS:
        return False
    mean = lists.mean_tokens(weight)
    num_tiles = min(mean, 1) * len(weight.data) * weight.num_outputs / _ROWS
    return mean > 12 or (weight.num_outputs % _ROWS == 0 and num_tiles >= _MIN_TILES)


def nvfp4_wide(x: Rows, weight: Matrix, out: Tensor, lists: Lists, limit: float | None) -> None:
    """See `gemm.linear_gpu.gemm`."""
    shared_bytes = 225_152 + 256 * cdiv(len(weight.data), 32)  # the size of the kernel's `Shared`, which checks it
    kernel = nvrtc.load_kernel(
        SOURCE,
        "nvfp4_wide",
        GATED=limit is not None,
        K=weight.num_inputs,
        WIDTH=out.shape[-1],
        EXPERTS=len(weight.data),
        TOKENS=96 if lists.mean_tokens(weight) > 32 else 48,
        SHARED_BYTES=shared_bytes,
    )
    codes, scales = (part.flatten(0, 1).view(torch.bfloat16) for part in (weight.data, weight.scales))
    maps = nvrtc.TensorMap(codes, _ROWS // 2), nvrtc.TensorMap(scales, _ROWS // 2, num_columns=8)
    problem = nvfp4_experts.Problem.of(x, weight, out, lists, limit)
    kernel.launch((nvrtc.num_sms(out.device),), _THREADS, shared_bytes, *maps, problem)
