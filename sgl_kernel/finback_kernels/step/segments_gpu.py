"""The step-building kernels. One lane serves one token or one segment."""

import triton
import triton.language as tl
from torch import Tensor

from finback_kernels.gpu.common import launch_options, pdl_wait_and_trigger
from finback_kernels.step.segments import RequestTables, TokenRows

LANES = 128


@triton.jit(do_not_specialize=["num_segments"])
def _advance_lengths_kernel(
    lengths: tl.tensor, req_indices: tl.tensor, starts: tl.tensor, num_segments: int, BLOCK: tl.constexpr
) -> None:
    pdl_wait_and_trigger()
    segment = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    req_index = tl.load(req_indices + segment, segment < num_segments, other=0)
    live = req_index != 0
    count = tl.load(starts + segment + 1, live) - tl.load(starts + segment, live)
    tl.store(lengths + req_index, tl.load(lengths + req_index, live) + count, live)


def advance_lengths(lengths: Tensor, req_indices: Tensor, starts: Tensor) -> None:
    _advance_lengths_kernel[(triton.cdiv(len(req_indices), LANES),)](
        lengths, req_indices, starts, len(req_indices), LANES, **launch_options()
    )


@triton.jit(do_not_specialize=["num_segments", "num_tokens"])
def _expand_segments_kernel(
    lengths: tl.tensor,
    write_from: tl.tensor,
    token_ring: tl.tensor,
    pages: tl.tensor,
    window_pages: tl.tensor,
    floors: tl.tensor,
    req_indices: tl.tensor,
    starts: tl.tensor,
    out_token_ids: tl.tensor,
    out_history: tl.tensor,
    out_positions: tl.tensor,
    out_req_indices: tl.tensor,
    out_floors: tl.tensor,
    out_slots: tl.tensor,
    out_window_slots: tl.tensor,
    out_num_live: tl.tensor,
    num_segments: int,
    num_tokens: int,
    ring_width: int,
    table_width: int,
    page_size: int,
    HISTORY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait_and_trigger()
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = token < num_tokens
    num_live = tl.load(starts + num_segments)
    live = token < num_live
    tl.store(out_num_live, num_live, tl.program_id(0) == 0)

    # Bisect, keeping starts[segment] <= token < starts[beyond] for a live token.
    segment = tl.zeros([BLOCK], tl.int32)
    beyond = segment + num_segments
    widest = num_segments
    while widest > 1:
        widest = (widest + 1) // 2
        middle = (segment + beyond) // 2
        reached = tl.load(starts + middle) <= token
        segment = tl.where(reached, middle, segment)
        beyond = tl.where(reached, beyond, middle)

    req_index = tl.load(req_indices + segment, live, other=0)
    position = tl.where(live, tl.load(lengths + req_index) - (tl.load(starts + segment + 1) - token), 0)
    ring = token_ring + req_index.to(tl.int64) * ring_width
    tl.store(out_token_ids + token, tl.load(ring + (position & (ring_width - 1)), live, other=0), inside)
    for back in tl.static_range(HISTORY):
        earlier = position - 1 - back
        earlier_id = tl.load(ring + (earlier & (ring_width - 1)), earlier >= 0, other=-1)
        tl.store(out_history + token * HISTORY + back, earlier_id, inside)
    tl.store(out_positions + token, position, inside)
    tl.store(out_req_indices + token, req_index, inside)
    tl.store(out_floors + token, tl.load(floors + req_index, live, other=0), inside)

    entry = req_index.to(tl.int64) * table_width + position // page_size
    offset = position % page_size
    writes = live & (position >= tl.load(write_from + req_index))
    tl.store(out_slots + token, tl.where(writes, tl.load(pages + entry) * page_size + offset, -1), inside)
    tl.store(out_window_slots + token, tl.where(live, tl.load(window_pages + entry) * page_size + offset, -1), inside)


def expand_segments(
    tables: RequestTables,
    floors: Tensor,
    req_indices: Tensor,
    starts: Tensor,
    num_tokens: int,
    history: int,
    page_size: int,
) -> TokenRows:
    shapes = {"history": (num_tokens, history), "num_live": (1,)}
    out = TokenRows(*(req_indices.new_empty(shapes.get(field, (num_tokens,))) for field in TokenRows._fields))
    _expand_segments_kernel[(triton.cdiv(num_tokens, LANES),)](
        *tables,
        floors,
        req_indices,
        starts,
        *out,
        len(req_indices),
        num_tokens,
        tables.token_ring.shape[1],
        tables.pages.shape[1],
        page_size,
        history,
        LANES,
        **launch_options(),
    )
    return out


@triton.jit(do_not_specialize=["num_rows"])
def _append_tokens_kernel(
    lengths: tl.tensor,
    token_ring: tl.tensor,
    req_indices: tl.tensor,
    token_ids: tl.tensor,
    num_rows: int,
    ring_width: int,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait_and_trigger()
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    req_index = tl.load(req_indices + index, index < num_rows, other=0)
    live = req_index != 0
    column = tl.load(lengths + req_index) & (ring_width - 1)
    token_id = tl.maximum(tl.load(token_ids + index, live), 0).to(tl.int32)
    tl.store(token_ring + req_index.to(tl.int64) * ring_width + column, token_id, live)


def append_tokens(tables: RequestTables, req_indices: Tensor, token_ids: Tensor) -> None:
    _append_tokens_kernel[(triton.cdiv(len(req_indices), LANES),)](
        tables.lengths,
        tables.token_ring,
        req_indices,
        token_ids,
        len(req_indices),
        tables.token_ring.shape[1],
        LANES,
        **launch_options(),
    )
