"""Causal grouped-query attention over a paged cache.

A layer's cache is [slots, 2, KV heads, head size]: keys, then values. Query head h reads KV head `h // group size`.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from finback_kernels.op import op

_QUERY_BLOCK = 512  # bounds the twin's mask


class Sequences(NamedTuple):
    """Whose context each of T query rows reads. A segment is a run of consecutive positions of one request."""

    positions: Tensor  # [T] int32
    req_indices: Tensor  # [T] int32 rows of `page_table`
    segment_starts: Tensor  # [S + 1] int32; padding rows lie in no segment
    page_table: Tensor  # [requests, pages] int32
    page_size: int
    decoding: bool  # every segment is one token; padding has row 0 and position 0


@op
def paged_attention(queries: Tensor, cache: Tensor, sequences: Sequences, scale: float) -> Tensor:
    """Attends each of contiguous `queries` [T, heads, head size] to the cached positions up to its own.

    The result has the shape of `queries`; that of a padding row is unspecified.
    """
    out = torch.zeros_like(queries)
    pages = cache.unflatten(0, (-1, sequences.page_size))
    starts, positions = sequences.segment_starts.tolist(), sequences.positions.tolist()
    req_indices = sequences.req_indices.tolist()
    for start, stop in pairwise(starts):
        for first in range(start, stop, _QUERY_BLOCK):
            end = min(first + _QUERY_BLOCK, stop)
            length = positions[end - 1] + 1
            own_pages = sequences.page_table[req_indices[first], : -(-length // sequences.page_size)]
            context = pages.index_select(0, own_pages).flatten(0, 1)[:length]
            out[first:end] = _attend(queries[first:end], context, scale)
    return out


def _attend(queries: Tensor, context: Tensor, scale: float) -> Tensor:
    """The queries stand at the last positions of `context` [length, 2, KV heads, head size]."""
    keys, values = context.float().permute(1, 2, 0, 3).split(1)
    if len(queries) == 1:
        # Each group's heads stand in for query positions, so that its keys are read once.
        groups = queries.float().view(1, keys.shape[1], -1, keys.shape[3])
        return scaled_dot_product_attention(groups, keys, values, scale=scale).reshape(queries.shape)
    visible = torch.ones(len(queries), len(context), dtype=torch.bool, device=queries.device)
    visible = visible.tril_(len(context) - len(queries))
    heads = queries.float().transpose(0, 1)[None]
    return scaled_dot_product_attention(heads, keys, values, visible, scale=scale, enable_gqa=True)[0].transpose(0, 1)
