"""The bookkeeping around a draft and its verification, on the tables of `step.segments`. Ids and indices are int32.

A request's *anchor* is its newest token, which no layer has run yet. Its drafts follow it in the token ring.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from finback_kernels.op import any_dtype_op
from finback_kernels.sampling.tokens import ADJUSTED, ONE_USE, SamplingTables
from finback_kernels.step.segments import RequestTables, TokenRows

# Columns of a run. The tokens after the first NUM_ACCEPTED + 1 are 0.
FIRST_ROW, NUM_VERIFIED, NUM_ACCEPTED, TOKENS = range(4)


class Drafters(NamedTuple):
    """The requests that draft in a step. Padding comes last, with row 0."""

    req_indices: Tensor  # [S]
    caps: Tensor  # [S] how many positions from the anchor's have pages
    num_live: Tensor  # [1]


class Kept(NamedTuple):
    """What verification leaves for each of R requests, besides its length and tokens."""

    anchors: Tensor  # [R] the anchor's position, which stays put while the length covers the drafts
    features: Tensor  # [R, width] of the last kept row; the width may be 0


@any_dtype_op
def expand_drafters(
    tables: RequestTables, floors: Tensor, drafters: Drafters, offset: int, width: int, page_size: int
) -> tuple[TokenRows, Tensor]:
    """`width` tokens for each request, from `offset` past its length, and their segments' starts.

    A row beyond the request's cap stays at the last position within it, and writes nowhere.
    """
    req_indices, caps = (part.repeat_interleave(width) for part in drafters[:2])
    live = req_indices != 0
    ahead = offset + torch.arange(len(req_indices), dtype=torch.int32, device=req_indices.device) % width
    positions = torch.where(live, tables.lengths[req_indices] + torch.minimum(ahead, caps - 1), 0)

    def slots(table: Tensor) -> Tensor:
        found = table[req_indices, positions // page_size] * page_size + positions % page_size
        return torch.where(live & (ahead < caps), found, -1)

    tokens = TokenRows(
        token_ids=torch.where(live, tables.token_ring[req_indices, positions % tables.token_ring.shape[1]], 0),
        history=req_indices.new_empty(len(req_indices), 0),
        positions=positions,
        req_indices=req_indices,
        floors=torch.where(live, floors[req_indices], 0),
        slots=slots(tables.pages),
        window_slots=slots(tables.window_pages),
        num_live=drafters.num_live * width,
    )
    segments = torch.arange(len(drafters.req_indices) + 1, dtype=torch.int32, device=req_indices.device)
    return tokens, torch.minimum(segments, drafters.num_live) * width


@any_dtype_op
def next_tokens(token_ring: Tensor, req_indices: Tensor, positions: Tensor) -> Tensor:
    """The ids that the ring holds after `positions` [T]."""
    return token_ring[req_indices, (positions + 1) % token_ring.shape[1]]


@any_dtype_op
def put_drafts(token_ring: Tensor, req_indices: Tensor, positions: Tensor, token_ids: Tensor) -> Tensor:
    """Puts `token_ids` [S, n] after `positions` [S], passing over row 0. Returns them, with 0 for a failed draw."""
    valid, live = token_ids.clamp(min=0), req_indices != 0
    columns = positions[live, None] + 1 + torch.arange(token_ids.shape[1], device=req_indices.device)
    token_ring[req_indices[live, None], columns % token_ring.shape[1]] = valid[live]
    return valid


@any_dtype_op
def cut_drafts(
    confidences: Tensor,
    caps: Tensor,
    starts: tuple[Tensor, Tensor, Tensor],
    num_requests: int,
    num_kept: int,
    bound: float,
    calibration: tuple[float, float, float],
) -> None:
    """Keeps the `num_kept` drafts that are likeliest to be reached and accepted, and of equals the shallowest.

    The first `num_requests` rows of float32 `confidences` [S, G] and `caps` [S] count. Each of `starts` gets the ends
    of their segments, from its second entry on. A confidence is clamped to plus and minus `bound`, with NaN lowest.
    `calibration` weighs it, 1 and its depth for the logit of its acceptance.
    """
    slope, intercept, trend = calibration
    depths = torch.arange(confidences.shape[1], device=caps.device)[:, None]
    clamped = confidences[:num_requests].T.nan_to_num(-bound).clamp(-bound, bound)
    survivals = (slope * clamped + intercept + trend * depths).sigmoid().cumprod(0)
    survivals = survivals.masked_fill(depths + 1 >= caps[:num_requests], -1.0)
    chosen = survivals.flatten().argsort(descending=True, stable=True)[:num_kept]
    ends = chosen.new_ones(num_requests).index_add_(0, chosen % num_requests, torch.ones_like(chosen)).cumsum(0)
    for table in starts:
        table[1 : num_requests + 1] = ends


@any_dtype_op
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
    """Ends each segment at its first position whose sampled token is not the next draft. Returns the runs [S, columns].

    Segment s covers the last positions of request `req_indices[s]`, and `starts[s]:starts[s + 1]` of the sampled
    `token_ids` and of `features`. The run's tokens are tallied, its last becomes the anchor, and the length falls
    back to it. A failed draw (-1) ends the run, and is stored as 0. A segment of request 0 gives zeros.
    """
    runs = req_indices.new_zeros(len(req_indices), TOKENS + num_drafts + 1)
    ring_width, sampled = tables.token_ring.shape[1], token_ids.tolist()
    for run, req_index, start, stop in zip(
        runs, req_indices.tolist(), starts[:-1].tolist(), starts[1:].tolist(), strict=True
    ):
        if not req_index:
            continue
        ring, first_draft = tables.token_ring[req_index], int(tables.lengths[req_index]) - (stop - start) + 1
        count = 0
        while start + count + 1 < stop and sampled[start + count] == ring[(first_draft + count) % ring_width]:
            count += 1
        tokens = sampled[start : start + count + 1]
        run[: TOKENS + len(tokens)] = run.new_tensor([start, stop - start - 1, count, *tokens])
        tables.lengths[req_index] = kept.anchors[req_index] = first_draft + count
        ring[(first_draft + count) % ring_width] = max(tokens[-1], 0)
        kept.features[req_index] = features[start + count]
        for token in tokens if sampling.integers[req_index, ADJUSTED] else ():
            if token >= 0:
                sampling.tallies[req_index, token] += ONE_USE
    return runs
