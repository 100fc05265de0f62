"""Flash attention over pages.

A program serves one KV head and a tile of (token, head of its group) pairs, so any group size fills the tile. In
prefill the grid has room for every way of cutting the tokens into segments, and a program finds its own segment. In
decode the number of splits of each context depends on the batch size alone, and a second launch merges them.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback_kernels.attention.paged_attention import Sequences
from finback_kernels.gpu.common import launch_options, pdl_wait_and_trigger

_DECODE_PROGRAMS = 1024  # several for each SM, so that one long context among short ones is still split
_DECODE_TILE = 16
MAX_SPLITS = tl.constexpr(32)
MIN_SPLIT_KEYS = tl.constexpr(128)
SEGMENT_BLOCK = tl.constexpr(256)
INF = tl.constexpr(float("inf"))

# Step tensors may be slices of one buffer, whose alignment must not select a new kernel.
_STEP_TENSORS = ["positions", "req_indices", "page_table"]


def paged_attention(queries: Tensor, cache: Tensor, sequences: Sequences, scale: float) -> Tensor:
    num_tokens, num_heads, head_size = queries.shape
    num_kv_heads = cache.shape[2]
    group, width = num_heads // num_kv_heads, max(16, triton.next_power_of_2(head_size))
    table = sequences.page_table
    assert queries.is_contiguous() and cache.is_contiguous() and table.stride(1) == 1
    out = torch.empty_like(queries)
    log2_scale = scale * math.log2(math.e)
    inputs = (queries, cache, sequences.positions, sequences.req_indices, table, table.stride(0), log2_scale)
    shape = (num_kv_heads, group, head_size, width, sequences.page_size)
    key_block = min(64, max(16, 8192 // width))
    if sequences.decoding:
        num_splits = min(triton.cdiv(_DECODE_PROGRAMS, num_tokens * num_kv_heads), MAX_SPLITS.value)
        partials = queries.new_empty(num_tokens, num_heads, num_splits, head_size, dtype=torch.float32)
        log_masses = partials.new_empty(num_tokens, num_heads, num_splits)
        _split_kernel[num_tokens, num_kv_heads * triton.cdiv(group, _DECODE_TILE), num_splits](
            partials, log_masses, *inputs, *shape, _DECODE_TILE, key_block, **launch_options()
        )
        _merge_kernel[num_tokens, num_heads](
            out, partials, log_masses, num_splits, head_size, width, num_warps=2, **launch_options()
        )
    else:
        tile, num_segments = 128 if width <= 128 else 64, len(sequences.segment_starts) - 1
        _prefill_kernel[num_tokens * group // tile + num_segments, num_kv_heads](
            out,
            sequences.segment_starts,
            num_segments,
            *inputs,
            *shape,
            tile,
            key_block,
            num_warps=8,
            **launch_options(),
        )
    return out


@triton.jit
def _attend(
    query: tl.tensor,
    last_visible: tl.tensor,
    keys: tl.tensor,
    pages: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    log2_scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    PAGE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Attends a tile to positions `start:stop`, the first of which all its rows see; also gives log2 of their mass."""
    columns = tl.arange(0, query.shape[1])[None, :]
    largest = tl.full([query.shape[0]], -INF, tl.float32)
    mass = tl.zeros([query.shape[0]], tl.float32)
    total = tl.zeros(query.shape, tl.float32)
    for first in tl.range(start, stop, KEY_BLOCK, num_stages=3):
        at = first + tl.arange(0, KEY_BLOCK)
        slots = tl.load(pages + at // PAGE, at < stop, 0).to(tl.int64) * PAGE + at % PAGE
        # Slots past the end may hold another request's NaN, which a weight of zero would not cancel.
        places, written = (
            keys + slots[:, None] * (2 * KV_HEADS * HEAD) + columns,
            (at < stop)[:, None] & (columns < HEAD),
        )
        scores = tl.dot(query, tl.load(places, written, 0.0).T) * log2_scale
        scores = tl.where(at[None, :] <= last_visible[:, None], scores, -INF)
        raised = tl.maximum(largest, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - raised[:, None]), tl.exp2(largest - raised)
        values = tl.load(places + KV_HEADS * HEAD, written, 0.0)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None])
        largest, mass = raised, mass * decay + tl.sum(weights, 1)
    return total / mass[:, None], largest + tl.log2(mass)


@triton.jit(
    do_not_specialize=["num_segments", "table_stride"], do_not_specialize_on_alignment=[*_STEP_TENSORS, "starts"]
)
def _prefill_kernel(
    out: tl.tensor,
    starts: tl.tensor,
    num_segments: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    req_indices: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    log2_scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
) -> None:
    pdl_wait_and_trigger()
    # Later tiles have more keys to read, so they start first.
    tile, kv_head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)
    # Segment s owns the tiles from `starts[s] * GROUP // TILE + s`, which leaves each one a spare for its remainder.
    segment = -1
    for first in range(0, num_segments, SEGMENT_BLOCK):
        segments = first + tl.arange(0, SEGMENT_BLOCK)
        first_tiles = tl.load(starts + segments, segments < num_segments, 0) * GROUP // TILE + segments
        segment += tl.sum(((segments < num_segments) & (first_tiles <= tile)).to(tl.int32))
    start, stop = tl.load(starts + segment), tl.load(starts + segment + 1)
    first_pair, num_pairs = (tile - start * GROUP // TILE - segment) * TILE, (stop - start) * GROUP
    if first_pair >= num_pairs:
        return

    pairs, columns = first_pair + tl.arange(0, TILE), tl.arange(0, WIDTH)[None, :]
    heads = ((start + pairs // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + pairs % GROUP
    places, inside = heads[:, None] * HEAD + columns, (pairs < num_pairs)[:, None] & (columns < HEAD)
    position = tl.load(positions + start)
    length = position + (tl.minimum(first_pair + TILE, num_pairs) - 1) // GROUP + 1
    pages = page_table + tl.load(req_indices + start).to(tl.int64) * table_stride
    query, keys = tl.load(queries + places, inside, 0.0), cache + kv_head * HEAD
    result, _ = _attend(
        query, position + pairs // GROUP, keys, pages, 0, length, log2_scale, KV_HEADS, HEAD, PAGE, KEY_BLOCK
    )
    tl.store(out + places, result, inside)


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=_STEP_TENSORS)
def _split_kernel(
    partials: tl.tensor,
    log_masses: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    req_indices: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    log2_scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
) -> None:
    pdl_wait_and_trigger()
    token, split, num_splits = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    kv_head, members = tl.program_id(1) % KV_HEADS, tl.program_id(1) // KV_HEADS * TILE + tl.arange(0, TILE)
    heads = (token * KV_HEADS + kv_head) * GROUP + members
    length = tl.load(positions + token) + 1
    span = tl.maximum(tl.cdiv(length, num_splits * KEY_BLOCK) * KEY_BLOCK, MIN_SPLIT_KEYS)
    start, stop = split * span, tl.minimum((split + 1) * span, length)
    if start >= stop:
        tl.store(log_masses + heads * num_splits + split, -INF, members < GROUP)
        return

    columns = tl.arange(0, WIDTH)[None, :]
    inside = (members < GROUP)[:, None] & (columns < HEAD)
    pages = page_table + tl.load(req_indices + token).to(tl.int64) * table_stride
    query, keys = tl.load(queries + heads[:, None] * HEAD + columns, inside, 0.0), cache + kv_head * HEAD
    last_visible = tl.zeros([TILE], tl.int32) + stop - 1
    result, log_mass = _attend(
        query, last_visible, keys, pages, start, stop, log2_scale, KV_HEADS, HEAD, PAGE, KEY_BLOCK
    )
    tl.store(partials + (heads[:, None] * num_splits + split) * HEAD + columns, result, inside)
    tl.store(log_masses + heads * num_splits + split, log_mass, members < GROUP)


@triton.jit(do_not_specialize=["num_splits"])
def _merge_kernel(
    out: tl.tensor,
    partials: tl.tensor,
    log_masses: tl.tensor,
    num_splits: tl.tensor,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    pdl_wait_and_trigger()
    head = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    splits, columns = tl.arange(0, MAX_SPLITS), tl.arange(0, WIDTH)
    log_mass = tl.load(log_masses + head * num_splits + splits, splits < num_splits, -INF)
    weights = tl.exp2(log_mass - tl.max(log_mass))
    written = (log_mass > -INF)[:, None] & (columns < HEAD)[None, :]
    parts = tl.load(partials + (head * num_splits + splits[:, None]) * HEAD + columns[None, :], written, 0.0)
    tl.store(out + head * HEAD + columns, tl.sum(parts * weights[:, None], 0) / tl.sum(weights), columns < HEAD)
