"""A replica's attention groups take each step together. What they must agree on is decided here, once."""

from bisect import bisect_left
from collections import deque

import numpy as np
from msgspec.structs import replace

from finback.config import Config
from finback.config.window import STEPS_IN_FLIGHT
from finback.messages.plans import Plan, StepResult, VerifyResult
from finback.scheduler.draft_policy import DraftChoice, DraftPolicy
from finback.scheduler.group import GroupScheduler
from finback.scheduler.scheduled_batch import ScheduledBatch
from finback.scheduler.step_budget import StepBudget, StepSize
from finback.scheduler.step_times import StepTimes


class Replica:
    def __init__(self, config: Config, groups: list[GroupScheduler]) -> None:
        self._config = config
        self.groups = groups
        self._host_caches = [group.host_cache for group in groups if group.host_cache]  # of all, or none
        self._max_in_flight = 1 if config.disable_overlap_schedule else STEPS_IN_FLIGHT
        self._idle = ScheduledBatch(config, np.empty(0, np.int32), max_context=1)
        self._unanswered: list[deque[ScheduledBatch]] = [deque() for _ in groups]
        self.num_in_flight = 0  # steps that some group has yet to answer
        # For each of those: the first group's plan, the runs that have come back, and every group's batch.
        self._steps: deque[tuple[Plan, list[VerifyResult], list[ScheduledBatch]]] = deque()
        self._times = StepTimes(config)
        self._policy = config.speculation and DraftPolicy(config, self._times)
        self._budget = StepBudget(config, self._times) if config.step_time_budget else None
        self._has_planned = self._is_shared = False  # since it was last idle: a step, and then a request's arrival

    def plan(self) -> list[Plan]:
        """Returns each group's plan for the next step, or none until a result or a request arrives."""
        if self.num_in_flight >= self._max_in_flight:
            return []
        are_ready = [group.prepare() for group in self.groups]
        drafting = self._policy.choose([group.num_decoding for group in self.groups]) if self._policy else DraftChoice()
        size = self._step_size(drafting)
        batches = [
            (group.schedule(drafting, size.num_tokens) if is_ready else None) or self._idle
            for group, is_ready in zip(self.groups, are_ready, strict=True)
        ]
        if all(scheduled is self._idle for scheduled in batches):
            # With nothing else to run, a step may as well wait on the device for pages that are on their way.
            hurried = [] if self.num_in_flight else [cache.stop_waiting() for cache in self._host_caches]
            return self.plan() if any(hurried) else []
        for unanswered, scheduled in zip(self._unanswered, batches, strict=True):
            unanswered.append(scheduled)
        self.num_in_flight += 1
        self._has_planned = True
        plans = make_plans(self._config, batches, drafting)
        self._steps.append((plans[0], [], batches))
        if self._policy:
            is_backlogged = not size.is_spread and any(group.is_prefilling for group in self.groups)
            self._policy.note_plan(plans[0], is_backlogged=is_backlogged)
        for index, cache in enumerate(self._host_caches):
            if copies := cache.plan(batches[index].pages[2::3], batches[index].window_pages[2::3]):
                plans[index] = replace(plans[index], copies=copies)
        return plans

    def stragglers(self) -> list[int]:
        """The groups that owe a result which another group has given."""
        fewest = min(map(len, self._unanswered))
        return [index for index, unanswered in enumerate(self._unanswered) if len(unanswered) > fewest]

    def absorb(self, attn_dp_rank: int, result: StepResult) -> bool:
        """Takes a group's next result. Returns whether that completes a step."""
        if result.runs:
            self._steps[-len(self._unanswered[attn_dp_rank])][1].append(result.runs)
        scheduled = self._unanswered[attn_dp_rank].popleft()
        if result.num_copies_done:
            self._host_caches[attn_dp_rank].report(result.num_copies_done)
        if scheduled is not self._idle:
            self.groups[attn_dp_rank].absorb(scheduled, result)
        before, self.num_in_flight = self.num_in_flight, max(map(len, self._unanswered))
        if self.num_in_flight == before:
            return False
        plan, runs, batches = self._steps.popleft()
        if self._policy or self._budget:
            self._times.record(plan, batches, result)
        if self._policy:
            self._policy.observe(plan, runs)
        return True

    def note_arrival(self) -> None:
        """Comes before a request joins one of the groups.

        Requests that reach an idle replica together are an offline batch. They get full chunks, which end it soonest,
        and the same steps and so the same bits every time. The budget holds once another request joins them.
        """
        if not any(group.num_requests for group in self.groups):
            self._has_planned = False
        self._is_shared = self._has_planned

    def _step_size(self, drafting: DraftChoice) -> StepSize:
        if not (self._budget and self._is_shared and any(group.is_prefilling for group in self.groups)):
            return StepSize(self._config.chunked_prefill_size)
        counts = [group.num_decoding for group in self.groups]
        decode_tokens = [max(count, min(count * (1 + drafting.depth), drafting.max_tokens)) for count in counts]
        return self._budget.choose(decode_tokens, [group.backlog() for group in self.groups])


def make_plans(config: Config, batches: list[ScheduledBatch], drafting: DraftChoice) -> list[Plan]:
    """Makes one step of every attention group's batch."""
    tokens = tuple(scheduled.num_tokens for scheduled in batches)
    tail_tokens = tuple(scheduled.num_tail_tokens for scheduled in batches)
    decoding = not any(scheduled.tokens for scheduled in batches)
    decode_bucket = body_bucket = tail_bucket = 0
    runs_drafter = config.speculation is not None and (drafting.depth or config.speculation.lookahead)
    drafters = tuple(scheduled.num_decodes for scheduled in batches) if runs_drafter else ()
    draft_bucket = _bucket(config.cuda_graph_bs_decode, max(drafters)) if any(drafters) else 0
    longest = config.cuda_graph_max_seq_len_prefill
    if decoding:
        decode_bucket = _bucket(config.decode_buckets, max(tokens))
    elif longest is None or all(scheduled.max_context <= longest for scheduled in batches):
        body_bucket = _bucket(config.cuda_graph_bs_prefill, max(tokens))
        if config.enable_decoder_swa_bounded_replay and any(tail_tokens):
            tail_bucket = _bucket(config.cuda_graph_bs_tail, max(tail_tokens))
    return [
        Plan(
            admits=scheduled.admits,
            tokens=scheduled.tokens,
            pages=scheduled.pages.tobytes(),
            window_pages=scheduled.window_pages.tobytes(),
            req_indices=scheduled.req_indices.tobytes(),
            kinds=scheduled.kinds.tobytes(),
            counts=scheduled.counts.tobytes(),
            tail_counts=scheduled.tail_counts.tobytes(),
            prompt_logprobs=scheduled.prompt_logprobs,
            max_context=scheduled.max_context,
            num_cut_drafts=scheduled.num_cut_drafts,
            group_tokens=tokens,
            group_tail_tokens=tail_tokens,
            group_drafts=drafters,
            decoding=decoding,
            decode_bucket=decode_bucket,
            body_bucket=body_bucket,
            tail_bucket=tail_bucket,
            draft_bucket=draft_bucket,
            draft_depth=drafting.depth,
            calibration=drafting.calibration,
        )
        for scheduled in batches
    ]


def _bucket(sizes: tuple[int, ...], count: int) -> int:
    index = bisect_left(sizes, count)
    return sizes[index] if index < len(sizes) else 0
