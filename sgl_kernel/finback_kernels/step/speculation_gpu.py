"""Speculation's bookkeeping kernels. One lane serves one token."""

import triton
import triton.language as tl
from torch import Tensor

from finback_kernels.gpu.common import launch_options, pdl_wait_and_trigger
from finback_kernels.sampling.tokens import SamplingTables
from finback_kernels.sampling.tokens_gpu import ADJUSTED, NUM_INTEGERS, ONE_USE
from finback_kernels.step import speculation as spec
from finback_kernels.step.segments import RequestTables, TokenRows
from finback_kernels.step.segments_gpu import LANES
from finback_kernels.step.speculation import Drafters, Kept

FIRST_ROW, NUM_VERIFIED = map(tl.constexpr, (spec.FIRST_ROW, spec.NUM_VERIFIED))
NUM_ACCEPTED, TOKENS = map(tl.constexpr, (spec.NUM_ACCEPTED, spec.TOKENS))
FEATURE_BLOCK = tl.constexpr(4096)


@triton.jit(do_not_specialize=["num_segments", "offset", "width"])
def _expand_drafters_kernel(
    lengths: tl.tensor,
    token_ring: tl.tensor,
    pages: tl.tensor,
    window_pages: tl.tensor,
    floors: tl.tensor,
    req_indices: tl.tensor,
    caps: tl.tensor,
    num_live: tl.tensor,
    out_token_ids: tl.tensor,
    out_positions: tl.tensor,
    out_rows: tl.tensor,
    out_floors: tl.tensor,
    out_slots: tl.tensor,
    out_window_slots: tl.tensor,
    out_num_live: tl.tensor,
    out_starts: tl.tensor,
    num_segments: int,
    offset: int,
    width: int,
    ring_width: int,
    table_width: int,
    page_size: int,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait_and_trigger()
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    num_live_segments = tl.load(num_live)
    tl.store(out_num_live, num_live_segments * width, tl.program_id(0) == 0)
    tl.store(out_starts + token, tl.minimum(token, num_live_segments) * width, token <= num_segments)

    inside = token < num_segments * width
    req_index, cap = (
        tl.load(req_indices + token // width, inside, other=0),
        tl.load(caps + token // width, inside, other=0),
    )
    live, ahead = req_index != 0, offset + token % width
    position = tl.where(live, tl.load(lengths + req_index) + tl.minimum(ahead, cap - 1), 0)
    ring = token_ring + req_index.to(tl.int64) * ring_width
    tl.store(out_token_ids + token, tl.load(ring + (position & (ring_width - 1)), live, other=0), inside)
    tl.store(out_positions + token, position, inside)
    tl.store(out_rows + token, req_index, inside)
    tl.store(out_floors + token, tl.load(floors + req_index, live, other=0), inside)

    entry, within = req_index.to(tl.int64) * table_width + position // page_size, position % page_size
    writes = live & (ahead < cap)
    tl.store(out_slots + token, tl.where(writes, tl.load(pages + entry) * page_size + within, -1), inside)
    tl.store(out_window_slots + token, tl.where(writes, tl.load(window_pages + entry) * page_size + within, -1), inside)


def expand_drafters(
    tables: RequestTables, floors: Tensor, drafters: Drafters, offset: int, width: int, page_size: int
) -> tuple[TokenRows, Tensor]:
    num_segments = len(drafters.req_indices)
    num_tokens = num_segments * width
    shapes = {"history": (num_tokens, 0), "num_live": (1,)}
    out = TokenRows(*(floors.new_empty(shapes.get(field, (num_tokens,))) for field in TokenRows._fields))
    starts = floors.new_empty(num_segments + 1)
    _expand_drafters_kernel[(triton.cdiv(num_tokens + 1, LANES),)](
        tables.lengths,
        tables.token_ring,
        tables.pages,
        tables.window_pages,
        floors,
        *drafters,
        out.token_ids,
        *out[2:],
        starts,
        num_segments,
        offset,
        width,
        tables.token_ring.shape[1],
        tables.pages.shape[1],
        page_size,
        LANES,
        **launch_options(),
    )
    return out, starts


@triton.jit(do_not_specialize=["num_tokens"])
def _next_tokens_kernel(
    token_ring: tl.tensor,
    req_indices: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    num_tokens: int,
    ring_width: int,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait_and_trigger()
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = token < num_tokens
    req_index, position = tl.load(req_indices + token, inside, other=0), tl.load(positions + token, inside, other=0)
    column = (position + 1) & (ring_width - 1)
    tl.store(out + token, tl.load(token_ring + req_index.to(tl.int64) * ring_width + column), inside)


def next_tokens(token_ring: Tensor, req_indices: Tensor, positions: Tensor) -> Tensor:
    out = req_indices.new_empty(len(req_indices))
    _next_tokens_kernel[(triton.cdiv(len(req_indices), LANES),)](
        token_ring, req_indices, positions, out, len(req_indices), token_ring.shape[1], LANES, **launch_options()
    )
    return out


@triton.jit(do_not_specialize=["num_tokens", "width", "stride"])
def _put_drafts_kernel(
    token_ring: tl.tensor,
    req_indices: tl.tensor,
    positions: tl.tensor,
    token_ids: tl.tensor,
    out: tl.tensor,
    num_tokens: int,
    width: int,
    stride: int,
    ring_width: int,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait_and_trigger()
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = token < num_tokens
    segment, index = token // width, token % width
    req_index = tl.load(req_indices + segment, inside, other=0)
    column = (tl.load(positions + segment, inside, other=0) + 1 + index) & (ring_width - 1)
    token_id = tl.maximum(tl.load(token_ids + segment * stride + index, inside, other=0), 0)
    tl.store(token_ring + req_index.to(tl.int64) * ring_width + column, token_id, req_index != 0)
    tl.store(out + token, token_id, inside)


def put_drafts(token_ring: Tensor, req_indices: Tensor, positions: Tensor, token_ids: Tensor) -> Tensor:
    out = token_ids.new_empty(token_ids.shape)
    assert out.shape[1] == 1 or token_ids.stride(1) == 1
    sizes = (out.numel(), out.shape[1], token_ids.stride(0), token_ring.shape[1])
    _put_drafts_kernel[(triton.cdiv(out.numel(), LANES),)](
        token_ring, req_indices, positions, token_ids, out, *sizes, LANES, **launch_options()
    )
    return out


@triton.jit(do_not_specialize=["num_requests", "num_kept"], do_not_specialize_on_alignment=["confidences"])
def _cut_drafts_kernel(
    confidences: tl.tensor,
    caps: tl.tensor,
    first_starts: tl.tensor,
    second_starts: tl.tensor,
    third_starts: tl.tensor,
    num_requests: int,
    num_kept: int,
    bound: float,
    slope: float,
    intercept: float,
    trend: float,
    STRIDE: tl.constexpr,
    NUM_DRAFTS: tl.constexpr,
    REQUESTS: tl.constexpr,
    DEPTHS: tl.constexpr,
) -> None:
    """One program. Floats that are not negative order as their bits do, so it finds the threshold bit by bit."""
    pdl_wait_and_trigger()
    request, depth = tl.arange(0, REQUESTS), tl.arange(0, DEPTHS)[None, :]
    inside = request < num_requests
    is_draft = (depth < NUM_DRAFTS) & (depth + 1 < tl.load(caps + request, inside, other=0)[:, None])
    confidence = tl.load(confidences + request[:, None] * STRIDE + depth, is_draft, other=0.0)
    clamped = tl.where(confidence > -bound, tl.minimum(confidence, bound), -bound)
    survivals = tl.cumprod(tl.sigmoid(slope * clamped + intercept + trend * depth), 1)
    keys = tl.where(is_draft, survivals.to(tl.int32, bitcast=True), -1)

    threshold = tl.zeros([], tl.int32)
    for shift in range(30):  # no key exceeds the bits of 1.0
        higher = threshold | ((1 << 29) >> shift)
        threshold = tl.where(tl.sum((keys >= higher).to(tl.int32)) >= num_kept, higher, threshold)
    above, tied = (keys > threshold).to(tl.int32), (keys == threshold).to(tl.int32)
    by_depth = tl.sum(tied, 0)
    ranks = (tl.cumsum(by_depth, 0) - by_depth)[None, :] + tl.cumsum(tied, 0)
    kept = tl.where(ranks <= num_kept - tl.sum(above), above + tied, above)
    ends = tl.cumsum(tl.sum(kept, 1) + 1, 0)
    tl.store(first_starts + 1 + request, ends, inside)
    tl.store(second_starts + 1 + request, ends, inside)
    tl.store(third_starts + 1 + request, ends, inside)


def cut_drafts(
    confidences: Tensor,
    caps: Tensor,
    starts: tuple[Tensor, Tensor, Tensor],
    num_requests: int,
    num_kept: int,
    bound: float,
    calibration: tuple[float, float, float],
) -> None:
    assert confidences.shape[1] == 1 or confidences.stride(1) == 1
    requests, depths = map(triton.next_power_of_2, confidences.shape)
    reals = map(float, (bound, *calibration))
    sizes = (confidences.stride(0), confidences.shape[1], requests, depths)
    num_warps = min(max(requests * depths // 512, 1), 32)
    _cut_drafts_kernel[(1,)](
        confidences, caps, *starts, num_requests, num_kept, *reals, *sizes, num_warps=num_warps, **launch_options()
    )


@triton.jit
def _accept_runs_kernel(
    lengths: tl.tensor,
    token_ring: tl.tensor,
    anchors: tl.tensor,
    kept_features: tl.tensor,
    integers: tl.tensor,
    tallies: tl.tensor,
    req_indices: tl.tensor,
    starts: tl.tensor,
    token_ids: tl.tensor,
    features: tl.tensor,
    runs: tl.tensor,
    ring_width: int,
    vocab_size: int,
    FEATURE_WIDTH: tl.constexpr,
    RUN_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait_and_trigger()
    segment, index = tl.program_id(0), tl.arange(0, BLOCK)
    req_index = tl.load(req_indices + segment).to(tl.int64)
    live = req_index != 0
    start = tl.load(starts + segment, live, other=0)
    num_verified = tl.load(starts + segment + 1, live, other=1) - start - 1
    first_draft = tl.load(lengths + req_index) - num_verified
    ring = token_ring + req_index * ring_width
    sampled = tl.load(token_ids + start + index, live & (index <= num_verified), other=0)
    drafts = tl.load(ring + ((first_draft + index) & (ring_width - 1)))
    count = tl.min(tl.where((index < num_verified) & (sampled == drafts), BLOCK, index))
    tl.debug_barrier()  # every thread has read what is overwritten below

    run = runs + segment * (TOKENS + RUN_WIDTH)
    tl.store(run + FIRST_ROW, start)
    tl.store(run + NUM_VERIFIED, num_verified)
    tl.store(run + NUM_ACCEPTED, count)
    tl.store(run + TOKENS + index, tl.where(index <= count, sampled, 0), index < RUN_WIDTH)
    if live:
        tl.store(lengths + req_index, first_draft + count)
        tl.store(anchors + req_index, first_draft + count)
        tl.store(ring + ((first_draft + index) & (ring_width - 1)), tl.maximum(sampled, 0), index == count)
        if tl.load(integers + req_index * NUM_INTEGERS + ADJUSTED) != 0:
            counted = (index <= count) & (sampled >= 0)
            tl.atomic_add(tallies + req_index * vocab_size + sampled, ONE_USE, counted, sem="relaxed")
        source = features + (start + count).to(tl.int64) * FEATURE_WIDTH
        for first in tl.static_range(0, FEATURE_WIDTH, FEATURE_BLOCK):
            channels = first + tl.arange(0, FEATURE_BLOCK)
            inside = channels < FEATURE_WIDTH
            tl.store(kept_features + req_index * FEATURE_WIDTH + channels, tl.load(source + channels, inside), inside)


def accept_runs(
    tables: RequestTables,
    kept: Kept,
    sampling: SamplingTables,
    req_indices: Tensor,
    starts: Tensor,
    token_ids: Tensor,
    features: Tensor,
    num_drafts: int,
) -> Tensor:
    assert features.is_contiguous() and features.shape[1] == kept.features.shape[1]
    runs = req_indices.new_empty(len(req_indices), spec.TOKENS + num_drafts + 1)
    _accept_runs_kernel[(len(req_indices),)](
        tables.lengths,
        tables.token_ring,
        *kept,
        sampling.integers,
        sampling.tallies,
        req_indices,
        starts,
        token_ids,
        features,
        runs,
        tables.token_ring.shape[1],
        sampling.tallies.shape[1],
        features.shape[1],
        num_drafts + 1,
        triton.next_power_of_2(num_drafts + 1),
        **launch_options(),
    )
    return runs
