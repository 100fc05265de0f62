"""A replica's attention groups take each step together. What they must agree on is decided here, once."""

from bisect import bisect_left
from collections import deque

import numpy as np
from msgspec.structs import replace

from finback.config import Config
from finback.config.window import STEPS_IN_FLIGHT
from finback.messages.plans import Plan, StepResult
from finback.scheduler.group import GroupScheduler
from finback.scheduler.scheduled_batch import ScheduledBatch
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
        self._plans: deque[Plan] = deque()  # the first group's, for each of those
        self._times = StepTimes(config.decode_buckets, config.cuda_graph_bs_decode)

    def plan(self) -> list[Plan]:
        """Returns each group's plan for the next step, or none until a result or a request arrives."""
        if self.num_in_flight >= self._max_in_flight:
            return []
        batches = [group.schedule() or self._idle for group in self.groups]
        if all(scheduled is self._idle for scheduled in batches):
            # With nothing else to run, a step may as well wait on the device for pages that are on their way.
            hurried = [] if self.num_in_flight else [cache.stop_waiting() for cache in self._host_caches]
            return self.plan() if any(hurried) else []
        for unanswered, scheduled in zip(self._unanswered, batches, strict=True):
            unanswered.append(scheduled)
        self.num_in_flight += 1
        plans = make_plans(self._config, batches)
        self._plans.append(plans[0])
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
        scheduled = self._unanswered[attn_dp_rank].popleft()
        if result.num_copies_done:
            self._host_caches[attn_dp_rank].report(result.num_copies_done)
        if scheduled is not self._idle:
            self.groups[attn_dp_rank].absorb(scheduled, result)
        before, self.num_in_flight = self.num_in_flight, max(map(len, self._unanswered))
        if self.num_in_flight == before:
            return False
        self._times.record(self._plans.popleft(), result)
        return True


def make_plans(config: Config, batches: list[ScheduledBatch]) -> list[Plan]:
    """Makes one step of every attention group's batch."""
    tokens = tuple(scheduled.num_tokens for scheduled in batches)
    tail_tokens = tuple(scheduled.num_tail_tokens for scheduled in batches)
    decoding = not any(scheduled.tokens for scheduled in batches)
    decode_bucket = body_bucket = tail_bucket = 0
    drafting = tuple(scheduled.num_decodes for scheduled in batches) if config.speculation else ()
    draft_bucket = _bucket(config.cuda_graph_bs_decode, max(drafting)) if any(drafting) else 0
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
            group_drafts=drafting,
            decoding=decoding,
            decode_bucket=decode_bucket,
            body_bucket=body_bucket,
            tail_bucket=tail_bucket,
            draft_bucket=draft_bucket,
            draft_depth=config.verify_width - 1,
        )
        for scheduled in batches
    ]


def _bucket(sizes: tuple[int, ...], count: int) -> int:
    index = bisect_left(sizes, count)
    return sizes[index] if index < len(sizes) else 0
