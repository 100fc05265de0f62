"""Where a plan's tokens lie in each stage of its step. Host arithmetic only."""

from dataclasses import dataclass, replace
from enum import Enum
from functools import partial

import numpy as np

from finback.config import Config
from finback.messages.plans import Plan, SegmentKind
from finback.parallel.geometry import late_layer_dp_counts, stage_dp_counts


class Stage(Enum):
    """What one graph, or one eager pass, covers."""

    DECODE = "decode"  # the whole model and sampling, for one token of each request and any drafts
    PREFILL = "prefill"  # the whole model; under decoder replay, its body
    TAIL = "tail"  # the rest of it under decoder replay
    DRAFT = "draft"  # the drafter, ahead of the others, or in a pipeline after them; its tokens are requests

    @property
    def breaks(self) -> bool:
        """Whether its graph is breakable. The others are one segment, sized for the context limit."""
        return self in (Stage.PREFILL, Stage.TAIL)


@dataclass(frozen=True)
class StageShape:
    """All that a graph fixes."""

    stage: Stage
    num_tokens: int
    num_segments: int
    dp_counts: tuple[int, ...] = ()  # every attention group's `num_tokens`
    draft_depth: int = 0  # of a draft: the tokens that it makes for each request

    @classmethod
    def of_bucket(cls, stage: Stage, bucket: int, config: Config, max_num_reqs: int) -> "StageShape":
        one_token_each = stage is (Stage.DECODE if config.speculation is None else Stage.DRAFT)
        num_segments = bucket if one_token_each else min(bucket, max_num_reqs)
        depth = config.verify_width - 1 if stage is Stage.DRAFT else 0
        return cls(stage, bucket, num_segments, stage_dp_counts(bucket, (0,) * config.attn_dp_size), depth)


@dataclass(frozen=True)
class StageLayout:
    shape: StageShape
    bucketed: bool
    req_indices: np.ndarray  # [shape.num_segments]
    starts: np.ndarray  # [shape.num_segments + 1]


@dataclass(frozen=True)
class StepLayout:
    """A stage's tokens follow the plan's segments in order. The *final* stage is the one that yields logits."""

    req_indices: np.ndarray  # of each of the plan's segments
    kinds: np.ndarray  # likewise
    caps: np.ndarray  # the planned count of each segment that has drafts
    draft: StageLayout | None  # None if no group has work for the drafter
    draft_caps: np.ndarray  # for each of its requests, how many positions from the anchor's have pages
    draft_depth: int  # of the drafts that are verified
    first: StageLayout
    tail: StageLayout | None  # None if the first stage is final, or if no group has a segment that reaches the tail
    tail_sources: np.ndarray  # for each of the tail's tokens, the body's token that feeds it
    final_origins: np.ndarray  # for each segment, what to add to an offset within it to get the final stage's token
    sampling_segments: np.ndarray
    sampled_counts: np.ndarray  # how many of each one's last tokens are sampled
    sampling_sources: np.ndarray  # those tokens of the final stage


def int32s(data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.int32)


def lay_out(plan: Plan, config: Config, max_num_reqs: int) -> StepLayout:
    """Stages and buckets come from the part of the plan that all groups share, so the ranks cannot differ in them."""
    req_indices, kinds = int32s(plan.req_indices), int32s(plan.kinds)
    caps = int32s(plan.counts)[: np.count_nonzero(kinds == SegmentKind.DECODE) if config.speculation else 0]
    assert (kinds[: len(caps)] == SegmentKind.DECODE).all(), "segments with drafts must come first"
    assert (caps <= plan.verify_depth + 1).all(), "a segment would verify more tokens than are drafted"
    counts = _less_cut_drafts(int32s(plan.counts), len(caps), plan.num_cut_drafts)
    stage, bucket = (Stage.DECODE, plan.decode_bucket) if plan.decoding else (Stage.PREFILL, plan.body_bucket)
    lay_out_stage = partial(_lay_out_stage, config, max_num_reqs)
    first = lay_out_stage(stage, bucket, stage_dp_counts(bucket, plan.group_tokens), req_indices, counts)

    sampling = np.flatnonzero(kinds != SegmentKind.CHUNK)
    draft = None
    draft_caps = caps if plan.pipeline is None else int32s(plan.pipeline.draft_caps)
    if any(plan.group_drafts):
        dp_counts = stage_dp_counts(plan.draft_bucket, plan.group_drafts)
        drafters = req_indices[sampling[: len(draft_caps)]]
        draft = lay_out_stage(Stage.DRAFT, plan.draft_bucket, dp_counts, drafters, np.ones_like(draft_caps))
        draft = replace(draft, shape=replace(draft.shape, draft_depth=plan.draft_depth))

    tail, tail_sources = None, np.empty(0, np.int32)
    final_ends = body_ends = counts.cumsum()
    if config.enable_decoder_swa_bounded_replay and not plan.decoding:
        tail_counts = _less_cut_drafts(int32s(plan.tail_counts), len(caps), plan.num_cut_drafts)
        final_ends, reaching = tail_counts.cumsum(), tail_counts > 0
        if dp_counts := late_layer_dp_counts(plan.tail_bucket, plan.group_tail_tokens):
            tail = lay_out_stage(Stage.TAIL, plan.tail_bucket, dp_counts, req_indices[reaching], tail_counts[reaching])
            tail_sources = _padded(_last_tokens(body_ends, tail_counts), tail.shape.num_tokens, 0)

    sampled_counts = np.where(kinds == SegmentKind.DECODE, counts, 1)[sampling]
    sources = _last_tokens(final_ends[sampling], sampled_counts)
    return StepLayout(
        req_indices=req_indices,
        kinds=kinds,
        caps=caps,
        draft=draft,
        draft_caps=draft_caps,
        draft_depth=plan.verify_depth if len(caps) else 0,
        first=first,
        tail=tail,
        tail_sources=tail_sources,
        final_origins=final_ends - counts,
        sampling_segments=sampling,
        sampled_counts=sampled_counts,
        sampling_sources=sources,
    )


def _less_cut_drafts(counts: np.ndarray, num_decodes: int, num_cut: int) -> np.ndarray:
    """Takes the cut from the first segments. Only the total matters, since the device shares it out again."""
    if not num_cut:
        return counts
    drafts = counts[:num_decodes] - 1
    assert num_cut <= drafts.sum(), f"{num_cut} drafts are cut of {drafts.sum()}"
    return counts - _padded(np.clip(num_cut - (drafts.cumsum() - drafts), 0, drafts), len(counts), 0)


def _last_tokens(ends: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The last `counts` tokens of the segments that end at `ends`."""
    return np.arange(counts.sum()) + np.repeat(ends - counts.cumsum(), counts)


def _lay_out_stage(
    config: Config,
    max_num_reqs: int,
    stage: Stage,
    bucket: int,
    dp_counts: tuple[int, ...],
    req_indices: np.ndarray,
    counts: np.ndarray,
) -> StageLayout:
    starts = np.concatenate([[0], counts.cumsum()])
    num_live = int(starts[-1])
    num_segments = (
        StageShape.of_bucket(stage, bucket, config, max_num_reqs).num_segments if bucket else max(len(req_indices), 1)
    )
    shape = StageShape(stage, bucket or max(num_live, 1), num_segments, dp_counts)
    assert num_live <= shape.num_tokens, f"{num_live} tokens do not fit the {stage.value} bucket of {bucket}"
    return StageLayout(
        shape,
        bucket > 0,
        _padded(req_indices, shape.num_segments, 0),
        _padded(starts, shape.num_segments + 1, num_live),
    )


def _padded(values: np.ndarray, size: int, filler: int) -> np.ndarray:
    padded = np.full(size, filler, np.int32)
    padded[: len(values)] = values
    return padded
