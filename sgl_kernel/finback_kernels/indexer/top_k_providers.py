"""The top-k kernels of the optional libraries, which the indexer can use in place of its own search.

Neither orders its result or breaks ties as `select_entries` must, and sglang-kernel's drops candidates when more than
4,096 scores lie close to the k-th. So their columns are proposals, which `indexer_select` checks and puts in order.
"""

import torch
from torch import Tensor

PACKAGES = {"sgl-kernel": "sglang-kernel", "flashinfer": "flashinfer-python"}
MAX_PROPOSED = 2048  # the most that flashinfer's graph-safe kernel finds, and the only count of sglang-kernel's


def propose(provider: str, scores: Tensor, lengths: Tensor, count: int) -> Tensor:
    """The best columns among each row's first `lengths` float32 scores, in any order, then -1.

    The int32 result is at least `count` wide, which is a power of two.
    """
    assert count <= MAX_PROPOSED
    if provider == "sgl-kernel":
        from sgl_kernel.top_k import fast_topk_v2

        return fast_topk_v2(scores, lengths, MAX_PROPOSED)
    assert provider == "flashinfer"
    from flashinfer import top_k_ragged_transform

    return top_k_ragged_transform(scores, torch.zeros_like(lengths), lengths, count, dsa_graph_safe=True)
