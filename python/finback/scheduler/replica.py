"""A replica's attention groups take each step together. What they must agree on is decided here, once."""

from bisect import bisect_left
from collections import deque

import numpy as np
from msgspec.structs import replace

from finback.config import Config
from finback.config.window import STEPS_IN_FLIGHT
from finback.messages.plans import Plan, StepResult
from finback.scheduler.group import Group
from finback.scheduler.outline import Outline


class Replica:
    def __init__(self, config: Config, groups: list[Group]) -> None:
        self._config = config
        self.groups = groups
        self._host_caches = [group.host_cache for group in groups if group.host_cache]  # of all, or none
        self._max_in_flight = 1 if config.disable_overlap_schedule else STEPS_IN_FLIGHT
        self._idle = Outline(config, np.empty(0, np.int32), max_context=1)
        self._unanswered: list[deque[Outline]] = [deque() for _ in groups]
        self.num_in_flight = 0  # steps that some group has yet to answer

    def plan(self) -> list[Plan]:
        """Returns each group's plan for the next step, or none until a result or a request arrives."""
        if self.num_in_flight >= self._max_in_flight:
            return []
        outlines = [group.outline() or self._idle for group in self.groups]
        if all(outline is self._idle for outline in outlines):
            # With nothing else to run, a step may as well wait on the device for pages that are on their way.
            hurried = [] if self.num_in_flight else [cache.stop_waiting() for cache in self._host_caches]
            return self.plan() if any(hurried) else []
        for unanswered, outline in zip(self._unanswered, outlines, strict=True):
            unanswered.append(outline)
        self.num_in_flight += 1
        plans = make_plans(self._config, outlines)
        for index, cache in enumerate(self._host_caches):
            if copies := cache.plan(outlines[index].pages[2::3], outlines[index].window_pages[2::3]):
                plans[index] = replace(plans[index], copies=copies)
        return plans

    def stragglers(self) -> list[int]:
        """The groups that owe a result which another group has given."""
        fewest = min(map(len, self._unanswered))
        return [index for index, unanswered in enumerate(self._unanswered) if len(unanswered) > fewest]

    def absorb(self, attn_dp_rank: int, result: StepResult) -> bool:
        """Takes a group's next result. Returns whether that completes a step."""
        outline = self._unanswered[attn_dp_rank].popleft()
        if result.num_copies_done:
            self._host_caches[attn_dp_rank].report(result.num_copies_done)
        if outline is not self._idle:
            self.groups[attn_dp_rank].absorb(outline, result)
        before, self.num_in_flight = self.num_in_flight, max(map(len, self._unanswered))
        return self.num_in_flight < before


def make_plans(config: Config, outlines: list[Outline]) -> list[Plan]:
    """Makes one step of an outline for each attention group."""
    tokens = tuple(outline.num_tokens for outline in outlines)
    tail_tokens = tuple(outline.num_tail_tokens for outline in outlines)
    decoding = not any(outline.tokens for outline in outlines)
    decode_bucket = body_bucket = tail_bucket = 0
    drafting = tuple(outline.num_decodes for outline in outlines) if config.speculation else ()
    draft_bucket = _bucket(config.cuda_graph_bs_decode, max(drafting)) if any(drafting) else 0
    longest = config.cuda_graph_max_seq_len_prefill
    if decoding:
        decode_bucket = _bucket(config.decode_buckets, max(tokens))
    elif longest is None or all(outline.max_context <= longest for outline in outlines):
        body_bucket = _bucket(config.cuda_graph_bs_prefill, max(tokens))
        if config.enable_decoder_swa_bounded_replay and any(tail_tokens):
            tail_bucket = _bucket(config.cuda_graph_bs_tail, max(tail_tokens))
    return [
        Plan(
            admits=outline.admits,
            tokens=outline.tokens,
            pages=outline.pages.tobytes(),
            window_pages=outline.window_pages.tobytes(),
            rows=outline.rows.tobytes(),
            kinds=outline.kinds.tobytes(),
            counts=outline.counts.tobytes(),
            tail_counts=outline.tail_counts.tobytes(),
            prompt_scores=outline.prompt_scores,
            max_context=outline.max_context,
            num_cut_drafts=outline.num_cut_drafts,
            group_tokens=tokens,
            group_tail_tokens=tail_tokens,
            group_drafts=drafting,
            decoding=decoding,
            decode_bucket=decode_bucket,
            body_bucket=body_bucket,
            tail_bucket=tail_bucket,
            draft_bucket=draft_bucket,
        )
        for outline in outlines
    ]


def _bucket(sizes: tuple[int, ...], count: int) -> int:
    index = bisect_left(sizes, count)
    return sizes[index] if index < len(sizes) else 0
