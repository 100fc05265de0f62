"""For a few tokens, the query projection's launch also norms the latents and stores the window rows."""

from torch import Tensor

from finback_kernels import providers
from finback_kernels.attention.queries import QueryWeights
from finback_kernels.formats import Layout, Records
from finback_kernels.gemm import few_gemm
from finback_kernels.gemm.linear_gpu import linear
from finback_kernels.gemm.tiled_gemm import tiled_gemm
from finback_kernels.gemm.tiled_gemm_structs import Window
from finback_kernels.gemm.tilings import choose_tiling
from finback_kernels.kv_cache.kv_store_gpu import store_window

_MAX_WIDTH = 512  # of a window row in `gemm_inputs.cuh`


def project_queries(latents: Tensor, weights: QueryWeights, rope: Tensor, cache: Records, slots: Tensor) -> Tensor:
    (q_norm, kv_norm, eps, query), width, num_angles = weights, len(weights.kv_norm), rope.shape[2]
    if query.layout is Layout.TILES and width <= _MAX_WIDTH and num_angles % 4 == 0:
        tiling = choose_tiling(query, len(latents), None, gated=False, aside=False)._replace(split=1)
        if tiling.quantizes(query):
            assert latents.is_contiguous() and q_norm.dtype == kv_norm.dtype == latents.dtype
            out = latents.new_empty(len(latents), query.num_outputs)
            window = Window(
                query_gain=q_norm,
                gain=kv_norm,
                rope=rope,
                codes=cache.codes,
                scales=cache.scales,
                slots=slots,
                width=width,
                num_angles=num_angles,
                eps=eps,
            )
            call = few_gemm.Call(latents, query)
            if providers.choose("gemm", out.device, call) == few_gemm.SOURCE:
                few_gemm.few_gemm(call, out, window)
            else:
                tiled_gemm(latents, query, out, tiling, window=window)
            return out
    return linear(store_window(latents, q_norm, kv_norm, rope, cache, slots, eps), query)
