"""The device work that speculation adds to a step: drafting, cutting drafts, absorbing tokens and accepting runs.

The target is sampled at every verified position, and drafts are accepted while they equal its tokens. A draw depends
only on the seed, the position and the tokens before it, so the output is that of a server without a drafter.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor

from finback.config import Config
from finback.messages.plans import MAX_CONFIDENCE, Calibration
from finback.models.drafter import Drafter, Target
from finback.models.kv_cache import ModelCache
from finback.models.model import Model
from finback.models.step import Host, Step
from finback.parallel.collectives import from_lead
from finback.parallel.geometry import DpGeometry
from finback.parallel.groups import Group
from finback.worker.layout import StageShape, int32s
from finback.worker.outputs import ModelOutput, SamplerOutput, TokenInfo
from finback.worker.sampler import GrammarBitmask, Sampler, upload
from finback.worker.tables import Segments, Tables
from finback_kernels.sampling.tokens import Pending
from finback_kernels.step.speculation import (
    Drafters,
    Kept,
    accept_runs,
    cut_drafts,
    expand_drafters,
    next_tokens,
    put_drafts,
)


@dataclass(frozen=True)
class Speculator:
    """The lead's drafts, confidences and tokens are the group's, so all its ranks run and accept the same tokens."""

    target: Target
    drafter: Drafter
    tables: Tables
    sampler: Sampler
    group: Group
    page_size: int
    top_k_provider: str
    has_confidences: bool
    kept: Kept
    proposals: Tensor  # int32 [requests of the last draft, 2G]: the drafts, then the bits of their confidences

    @classmethod
    def create(cls, config: Config, model: Model, tables: Tables, sampler: Sampler, group: Group) -> "Speculator":
        target = cast(Target, model)
        assert config.speculation is not None and target.drafter is not None
        dtype, anchors = torch.float32 if config.dtype == "float32" else torch.bfloat16, tables.anchors
        kept = Kept(anchors, anchors.new_zeros(len(anchors), target.drafter.kept_width, dtype=dtype))
        proposals = anchors.new_zeros(len(tables.drafters.req_indices), 2 * config.speculation.num_drafts)
        settings = config.page_size, config.dsa_topk_backend, config.speculation.has_confidences
        return cls(target, target.drafter, tables, sampler, group, *settings, kept, proposals)

    @property
    def num_drafts(self) -> int:
        return self.proposals.shape[1] // 2

    def draft(self, shape: StageShape, host: Host, cache: ModelCache) -> None:
        """Leaves the drafts in the token ring, after each request's anchor, and in `proposals`."""
        drafting = _Drafting(self, shape, host)
        if not drafting.depth:  # the last kept token was absorbed with a guess at the one after it
            self.drafter.absorb(drafting.step(-1, 1), cache, drafting.features, drafting.anchor_ids)
            return
        drafts = self.drafter.draft(drafting, cache)
        proposals = self.proposals[: shape.num_segments]
        proposals[:, : drafting.depth].copy_(drafts.token_ids)
        if drafts.confidences is not None:
            proposals[:, self.num_drafts :].view(torch.float32).copy_(drafts.confidences)
        agreed = from_lead(proposals, self.group)[:, : drafting.depth]
        put_drafts(self.tables.requests.token_ring, drafting.anchors.req_indices, drafting.anchors.positions, agreed)

    def restore(self, proposals: bytes) -> None:
        """In a pipeline, other requests have been drafted for since those that a step verifies."""
        rows = int32s(proposals).reshape(-1, self.proposals.shape[1]).copy()
        self.proposals[: len(rows)].copy_(upload(rows, self.proposals.device))

    def cut(self, num_requests: int, num_kept_drafts: int, calibration: Calibration) -> None:
        """Keeps the drafts that are likeliest to be accepted, by moving the bounds between the requests' segments.

        Their total is the host's, so the chunks after them stay where it has put them.
        """
        tables, confidences = self.tables, self.proposals[:, self.num_drafts :].view(torch.float32)
        starts = (tables.first.starts, tables.tail.starts, tables.sampling.starts)
        cut_drafts(
            confidences, tables.drafters.caps, starts, num_requests, num_kept_drafts, MAX_CONFIDENCE, calibration
        )

    def tail(self, step: Step, cache: ModelCache, carried: Any) -> ModelOutput:
        """The target's tail, which the drafter absorbs."""
        hidden, features = self.target.tail_with_features(step, cache, carried)
        next_ids = next_tokens(self.tables.requests.token_ring, step.req_indices, step.positions)
        self.drafter.absorb(step, cache, features, next_ids)
        kept = features if self.drafter.kept_width else features.new_empty(len(features), 0)
        return ModelOutput(hidden, TokenInfo(step.positions, step.req_indices, kept))

    def verify(
        self, segments: Segments, logits: Tensor, tokens: TokenInfo, masks: GrammarBitmask | None
    ) -> SamplerOutput:
        """Samples after every token, and commits each segment's run."""
        assert tokens.req_indices is not None and tokens.features is not None
        token_ids = from_lead(self.sample(logits, tokens.req_indices, tokens.positions, masks), self.group)
        state = (self.tables.requests, self.kept, self.sampler.tables)
        runs = accept_runs(*state, *segments, token_ids, tokens.features.contiguous(), self.num_drafts)
        return SamplerOutput(tokens, logits, token_ids, masks, runs)

    def sample(
        self, logits: Tensor, req_indices: Tensor, positions: Tensor, masks: GrammarBitmask | None = None
    ) -> Tensor:
        pending = Pending(self.tables.requests.token_ring, self.kept.anchors)
        return self.sampler.sample(logits, req_indices, positions, pending, masks)


class _Drafting:
    """The worker's side of `models.drafter.Drafting`."""

    def __init__(self, speculator: Speculator, shape: StageShape, host: Host) -> None:
        self._speculator, self._shape, self._host = speculator, shape, host
        self.depth = shape.draft_depth
        self.anchors = self.step(0, 1)

    @property
    def anchor_ids(self) -> Tensor:
        return self.anchors.token_ids

    @cached_property
    def features(self) -> Tensor:
        return self._speculator.kept.features.index_select(0, self.anchors.req_indices)

    def step(self, offset: int, width: int) -> Step:
        tables, page_size, count = self._speculator.tables, self._speculator.page_size, self._shape.num_segments
        drafters = Drafters(tables.drafters.req_indices[:count], tables.drafters.caps[:count], tables.drafters.num_live)
        inputs, starts = expand_drafters(tables.requests, tables.final_floors, drafters, offset, width, page_size)
        return Step(
            **inputs._asdict(),
            segment_starts=starts,
            page_table=tables.requests.pages,
            window_table=tables.requests.window_pages,
            page_size=page_size,
            decoding=True,
            host=self._host,
            dp=DpGeometry(tuple(count * width for count in self._shape.dp_counts)),
            top_k_provider=self._speculator.top_k_provider,
        )

    def choose(self, index: int, logits: Tensor) -> Tensor:
        """The draft gets the noise that the target will, so that close distributions give the same token."""
        req_indices, positions = self.anchors.req_indices, self.anchors.positions + index
        token_ids = self._speculator.sample(logits, req_indices, positions)
        return put_drafts(self._speculator.tables.requests.token_ring, req_indices, positions, token_ids[:, None])[:, 0]
