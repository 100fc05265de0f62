"""Launches `tiled_gemm.cu`."""

from functools import partial

import torch
from torch import Tensor
from triton import cdiv

from finback_kernels.formats import Format, Matrix, Rows
from finback_kernels.gemm.tiled_gemm_structs import Exchange, Problem, Window
from finback_kernels.gemm.tilings import Lists, Tiling, companions, promotes, run_stages
from finback_kernels.gpu import nvrtc
from finback_kernels.gpu.arguments import absent

SOURCE = "tiled_gemm.cu"


def tiled_gemm(
    x: Rows | Tensor,
    weight: Matrix,
    out: Tensor,
    tiling: Tiling,
    lists: Lists | None = None,
    limit: float | None = None,
    *,
    exchange: Exchange | None = None,
    window: Window | None = None,
) -> None:
    """See `gemm.linear_gpu.gemm`."""
    quantizes, split, dispatches = isinstance(x, Tensor), tiling.split, exchange is not None and limit is not None
    assert not quantizes or tiling.quantizes(weight)
    assert split == 1 or not (exchange or window)
    batch, num_units = weight.data.shape[:2]
    is_dense = tiling.consumers > 1 and lists is None
    load_kernel = partial(
        nvrtc.load_kernel,
        SOURCE,
        "tiled_gemm" if lists is None else "tiled_experts",
        FP4=weight.format is Format.Q4I,
        GATED=limit is not None,
        LANE_EXPERTS=0 if lists is None else cdiv(batch, 32),
        RAGGED=weight.num_inputs % 128 != 0,
        EXCHANGE=exchange is not None,
        HELD_CHUNKS=cdiv(tiling.num_held_blocks(weight), 2) if quantizes else 0,
        NORMS=window is not None,
        RUN=run_stages(weight) if is_dense and promotes(weight) else 0,
    )
    kernel, *_ = (
        load_kernel(TOKENS=each.tokens, CONSUMERS=each.consumers, UNITS=each.units)
        for each in (tiling, *companions(weight, tiling, routed=lists is not None))
    )
    problem = Problem.of(x, weight, out, lists, limit).tiled(tiling)
    num_tiles = tiling.num_tiles(weight, problem.num_tokens, lists)
    shared_bytes = tiling.shared_bytes(weight, quantizes=quantizes, routed=lists is not None)
    structs = problem, exchange or absent(Exchange)
    if tiling.consumers == 1:
        threads = 192 + 32 * (dispatches - (quantizes and window is None))
        grid = split, num_units, num_tiles // num_units
        kernel.launch(grid, threads, shared_bytes, *structs, window or absent(Window), cluster=split, most_shared=True)
    else:
        boxes = [nvrtc.TensorMap(problem.x.view(torch.bfloat16), tiling.tokens)] if is_dense else []
        num_blocks = min(num_tiles, nvrtc.num_sms(out.device))
        kernel.launch((num_blocks,), 128 * (tiling.consumers + 1), shared_bytes, *structs, *boxes)
