"""Per-token positions and slots, built on the device from the tables that hold each request's state.

A step's segments are `req_indices` [S], the request of each, and `starts` [S + 1], its first token. A segment is the
*last* tokens of its request, so lengths advance first. Unused segments are empty and name row 0. All is int32.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from finback_kernels.op import any_dtype_op


class RequestTables(NamedTuple):
    """One row for each request."""

    lengths: Tensor  # [R]
    write_from: Tensor  # [R] positions below this do not write to the main pool
    token_ring: Tensor  # [R, a power of two] the newest ids, each at its position modulo the width
    pages: Tensor  # [R, P]
    window_pages: Tensor  # [R, P]


class TokenRows(NamedTuple):
    """One row for each token. Padding has request row 0, token 0, position 0, floor 0, and -1 for history and slots."""

    token_ids: Tensor
    history: Tensor  # [T, history] the ids 1, 2, ... positions back; -1 before the sequence starts
    positions: Tensor
    req_indices: Tensor
    floors: Tensor
    slots: Tensor
    window_slots: Tensor
    num_live: Tensor  # [1]


@any_dtype_op
def advance_lengths(lengths: Tensor, req_indices: Tensor, starts: Tensor) -> None:
    """Adds each segment's token count to its request's length."""
    lengths.index_add_(0, req_indices, starts.diff())


@any_dtype_op
def expand_segments(
    tables: RequestTables,
    floors: Tensor,
    req_indices: Tensor,
    starts: Tensor,
    num_tokens: int,
    history: int,
    page_size: int,
) -> TokenRows:
    """Returns `num_tokens` tokens, padding last. `floors` [R] is each request's lowest visible window position."""
    tokens = torch.arange(num_tokens, dtype=torch.int32, device=req_indices.device)
    live = tokens < starts[-1]
    segments = (torch.searchsorted(starts, tokens, right=True) - 1).clamp(max=len(req_indices) - 1)
    token_requests = torch.where(live, req_indices[segments], 0)
    positions = torch.where(live, tables.lengths[token_requests] - (starts[segments + 1] - tokens), 0)

    ring_width = tables.token_ring.shape[1]
    earlier = positions[:, None] - torch.arange(1, history + 1, dtype=torch.int32, device=req_indices.device)
    page_indices, offsets = positions // page_size, positions % page_size
    writes = live & (positions >= tables.write_from[token_requests])
    return TokenRows(
        token_ids=torch.where(live, tables.token_ring[token_requests, positions % ring_width], 0),
        history=torch.where(earlier >= 0, tables.token_ring[token_requests[:, None], earlier % ring_width], -1),
        positions=positions,
        req_indices=token_requests,
        floors=torch.where(live, floors[token_requests], 0),
        slots=torch.where(writes, tables.pages[token_requests, page_indices] * page_size + offsets, -1),
        window_slots=torch.where(live, tables.window_pages[token_requests, page_indices] * page_size + offsets, -1),
        num_live=starts[-1:].clone(),
    )


@any_dtype_op
def append_tokens(tables: RequestTables, req_indices: Tensor, token_ids: Tensor) -> None:
    """Puts each sampled id at its request's next position, passing over row 0.

    A failed draw (-1) is stored as 0, because the next step is already under way and must find a valid id.
    """
    live = req_indices != 0
    columns = tables.lengths[req_indices[live]] % tables.token_ring.shape[1]
    tables.token_ring[req_indices[live], columns] = token_ids[live].clamp(min=0).int()
