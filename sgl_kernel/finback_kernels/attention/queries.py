"""The query projection of DeepSeek's attention, for layers in which nothing else reads the query latent."""

from typing import NamedTuple

from torch import Tensor

from finback_kernels.formats import Matrix, Records
from finback_kernels.gemm.linear import linear
from finback_kernels.kv_cache.kv_store import store_window
from finback_kernels.op import op


class QueryWeights(NamedTuple):
    q_norm: Tensor
    kv_norm: Tensor
    eps: float
    query: Matrix


@op
def project_queries(
    latents: Tensor,
    weights: QueryWeights,
    rope: Tensor,
    cache: Records,
    slots: Tensor,
    quantize: bool,
) -> Tensor:
    """`store_window`, and then the `query` projection of the latent that it returns."""
    q_norm, kv_norm, eps, query = weights
    return linear.twin(store_window.twin(latents, q_norm, kv_norm, rope, cache, slots, eps, quantize), query)
