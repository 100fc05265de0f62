"""A replica's attention groups take each step together. What they must agree on is decided here, once."""

from bisect import bisect_left
from collections import deque
from typing import NamedTuple

from msgspec.structs import replace

from finback.config import Config
from finback.messages.plans import Capacity, Plan, StepResult
from finback.messages.requests import Decoded, Output, Ready
from finback.scheduler.decoding import Decodes, Decoding
from finback.scheduler.draft_policy import DraftChoice, DraftPolicy
from finback.scheduler.group import GroupScheduler
from finback.scheduler.micro_batches import MicroBatches, for_pipeline
from finback.scheduler.priorities import PriorityScheduler
from finback.scheduler.scheduled_batch import ScheduledBatch
from finback.scheduler.step_budget import StepBudget, StepSize
from finback.scheduler.step_times import StepTimes


class _Step(NamedTuple):
    plan: Plan  # the first group's
    decodes: Decodes
    batches: list[ScheduledBatch]
    results: dict[int, StepResult]  # by lead, as they come


class Replica:
    """Its *leads* answer each step. They are numbered by pipeline stage and then by group."""

    def __init__(self, config: Config, capacity: Capacity, limits: Ready, outbox: list[Output | Decoded]) -> None:
        self._config = config
        self._outbox = outbox
        self._decoding = Decoding(config, limits)
        kind = PriorityScheduler if config.enable_priority_scheduling else GroupScheduler
        self.groups = [
            kind(config, capacity, limits, outbox, self._decoding, attn_dp_rank)
            for attn_dp_rank in range(config.attn_dp_size)
        ]
        self._host_caches = [group.host_cache for group in self.groups if group.host_cache]  # of all, or none
        self._max_in_flight, self._num_leads = config.max_steps_in_flight, config.pp_size * config.attn_dp_size
        self._micro_batches = MicroBatches(config, self._decoding.lengths) if config.pp_size > 1 else None
        self._steps: deque[_Step] = deque()  # that some lead has yet to answer
        self._times = StepTimes(config)
        self._policy = config.speculation and DraftPolicy(config, self._times)
        self._budget = StepBudget(config, self._times) if config.step_time_budget else None
        self._has_planned = self._is_shared = False  # since it was last idle: a step, and then a request's arrival

    @property
    def num_in_flight(self) -> int:
        return len(self._steps)

    def plan(self) -> list[Plan]:
        """Returns each group's plan for the next step, or none until a result or a request arrives."""
        micro_batches = self._micro_batches
        if len(self._steps) >= self._max_in_flight or (micro_batches and not micro_batches.has_room):
            return []
        is_awaited = self._is_shared and bool(self._steps)
        are_ready = [group.prepare(is_awaited=is_awaited) for group in self.groups]
        is_selected = self._decoding.select(are_ready)
        if micro_batches:
            is_selected = micro_batches.select(is_selected)
        drafting = self._policy.choose(is_selected.sum(axis=1).tolist()) if self._policy else DraftChoice()
        verifying = micro_batches.verifying(is_selected) if micro_batches else drafting
        decodes, batches, crossing = self._decoding.schedule(is_selected, verifying)
        size = self._step_size(batches)
        for index, group in enumerate(self.groups):
            if are_ready[index]:
                group.schedule(batches[index], crossing[index], size)
        if not any(scheduled.req_indices for scheduled in batches):
            # With nothing else to run, a step may as well wait on the device for pages that are on their way.
            hurried = [] if self._steps else [cache.stop_waiting() for cache in self._host_caches]
            return self.plan() if any(hurried) else []
        self._has_planned = True
        inputs = micro_batches.begin(self.groups, batches, drafting) if micro_batches else None
        plans = make_plans(self._config, batches, drafting)
        if inputs is not None:
            plans = for_pipeline(self._config, plans, inputs)
        self._steps.append(_Step(plans[0], decodes, batches, {}))
        if self._policy:
            is_backlogged = not size.is_spread and any(group.is_prefilling for group in self.groups)
            self._policy.note_plan(plans[0], is_backlogged=is_backlogged)
        for index, cache in enumerate(self._host_caches):
            if copies := cache.plan(batches[index].pages, batches[index].window_pages):
                plans[index] = replace(plans[index], copies=copies)
        return plans

    def awaited_leads(self) -> list[int]:
        """Those that owe a result of the oldest step."""
        return [lead for lead in range(self._num_leads) if lead not in self._steps[0].results] if self._steps else []

    def stragglers(self) -> list[int]:
        """The leads that owe a result which one of the last stage has given."""
        has_ended = self._steps and max(self._steps[0].results, default=-1) >= self._num_leads - len(self.groups)
        return self.awaited_leads() if has_ended else []

    def absorb(self, lead: int, result: StepResult) -> bool:
        """Takes a lead's next result. Returns whether that completes a step, which is when it takes effect."""
        if result.num_copies_done:
            self._host_caches[lead % len(self.groups)].report(result.num_copies_done)
        for step in self._steps:
            if lead not in step.results:
                step.results[lead] = result
                break
        if len(self._steps[0].results) < self._num_leads:
            return False
        self._finish(self._steps.popleft())
        return True

    def note_arrival(self) -> None:
        """Comes before a request joins one of the groups.

        Requests that reach an idle replica together are an offline batch. They get full chunks, which end it soonest,
        and the same steps and so the same bits every time. The budget holds once another request joins them.
        """
        if not any(group.num_requests for group in self.groups):
            self._has_planned = False
        self._is_shared = self._has_planned

    def _finish(self, step: _Step) -> None:
        results = [step.results[lead] for lead in range(self._num_leads - len(self.groups), self._num_leads)]
        if self._micro_batches:
            self._micro_batches.finish(results)
            seconds = sum(step.results[lead].seconds for lead in range(0, self._num_leads, len(self.groups)))
            results[0] = replace(results[0], seconds=seconds)  # a request waits for every stage
        decoded, num_plain, others = self._decoding.absorb(step.decodes, results)
        if decoded.keys:
            self._outbox.append(decoded)
        for index, scheduled in enumerate(step.batches):
            if scheduled.req_indices:
                self.groups[index].absorb(scheduled, results[index], num_plain[index], others[index])
        if self._policy or self._budget:
            self._times.record(step.plan, step.batches, results[0])
        if self._policy:
            self._policy.observe(step.plan, [result.runs for result in results if result.runs])

    def _step_size(self, batches: list[ScheduledBatch]) -> StepSize:
        micro_batches, full = self._micro_batches, StepSize(self._config.chunked_prefill_size)
        most = micro_batches.step_size(self.groups, batches) if micro_batches else full
        if not (self._budget and self._is_shared and any(group.is_prefilling for group in self.groups)):
            return most
        least = int(bool(micro_batches and micro_batches.has_decoding_requests))  # other steps' requests wait too
        decode_tokens = [max(scheduled.num_decode_tokens, least) for scheduled in batches]
        size = self._budget.choose(decode_tokens, [group.backlog() for group in self.groups])
        return size if size.num_tokens <= most.num_tokens else most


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
    shared = Plan(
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
    return [
        replace(
            shared,
            admits=scheduled.admits,
            tokens=scheduled.tokens,
            pages=bytes(scheduled.pages),
            window_pages=bytes(scheduled.window_pages),
            req_indices=scheduled.req_indices,
            kinds=scheduled.kinds,
            counts=scheduled.counts,
            tail_counts=scheduled.tail_counts,
            prompt_logprobs=scheduled.prompt_logprobs,
            max_context=scheduled.max_context,
            num_cut_drafts=scheduled.num_cut_drafts,
            images=scheduled.images,
            tower_layers=scheduled.tower_layers,
        )
        for scheduled in batches
    ]


def _bucket(sizes: tuple[int, ...], count: int) -> int:
    index = bisect_left(sizes, count)
    return sizes[index] if index < len(sizes) else 0
