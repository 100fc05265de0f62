"""Keeps a pipeline's stages busy: deals the decoding requests into micro-batches, and brings each its next tokens.

A request's next token is drawn on the last stage and needed on the first. So it has one decode step in flight at most,
and that step's result gives the next plan its tokens. For the same reason the drafter runs at the end of a step.
"""

from collections import deque
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from finback.config import Config
from finback.messages.plans import MAX_CONFIDENCE, PipelineInputs, Plan, SegmentKind, StepResult
from finback.scheduler.draft_policy import DraftChoice
from finback.scheduler.group import GroupScheduler
from finback.scheduler.lengths import Lengths
from finback.scheduler.scheduled_batch import ScheduledBatch
from finback.scheduler.step_budget import MIN_PROMPT_TOKENS, StepSize

# Filling and draining the pipeline idles each stage for a step of every other. This many steps each make that 6%.
STEPS_PER_STAGE = 16
MIN_STEP_TOKENS = 2048  # of a replica. With fewer, reading the experts' weights takes longer than their arithmetic
ROUNDS_PER_PROMPT = 2  # of all the micro-batches, for a prompt that rides along with them


class _InFlight(NamedTuple):
    drafting: DraftChoice
    sampling: list[tuple[np.ndarray, np.ndarray]]  # for each group, the segments that sample, and their rows
    decodes: bool


class MicroBatches:
    """One replica's. Arrays go by the rows of `Lengths`."""

    def __init__(self, config: Config, lengths: Lengths) -> None:
        self._config, self._lengths = config, lengths
        num_rows, self._num_drafts = len(lengths.planned), config.verify_width - 1
        self._stride = num_rows // config.attn_dp_size
        self._token_ids = np.zeros(num_rows, np.int32)  # the newest
        self._proposals = np.zeros((num_rows, 2 * self._num_drafts), np.int32)  # the drafts after it
        self._depths = np.zeros(num_rows, np.int64)  # how many of those were made
        self._num_kept = np.zeros(num_rows, np.int64)  # and how many are to be verified
        self._ready_since = np.zeros(num_rows, np.int64)  # in steps
        self._num_steps = 0  # that have come back
        self._turn = 0  # the micro-batch that is next
        self._in_flight: deque[_InFlight] = deque()

    @property
    def has_decoding_requests(self) -> bool:
        return bool(self._lengths.decode_until.any())

    @property
    def _is_full(self) -> bool:
        """Whether there are requests for every micro-batch."""
        num_decoding = int(np.count_nonzero(self._lengths.decode_until))
        return num_decoding >= self._config.num_micro_batches * self._config.attn_dp_size

    @property
    def has_room(self) -> bool:
        """Whether another step may start. A full pipeline takes none for prompts alone, which would delay them all."""
        return len(self._in_flight) < self._config.num_micro_batches or not self._is_full

    def select(self, is_decoding: np.ndarray) -> np.ndarray:
        """Narrows each group's row of requests to the next micro-batch: its share, longest waiting first."""
        config, lengths = self._config, self._lengths
        if sum(step.decodes for step in self._in_flight) >= config.num_micro_batches:
            return np.zeros_like(is_decoding)
        is_ready = is_decoding & (lengths.planned == lengths.confirmed).reshape(is_decoding.shape)
        totals = np.count_nonzero(lengths.decode_until.reshape(is_decoding.shape), axis=1)
        shares = ((totals + self._turn) // config.num_micro_batches).clip(1, config.pp_max_micro_batch_size)
        for ready, since, share in zip(is_ready, self._ready_since.reshape(is_ready.shape), shares, strict=True):
            (waiting,) = ready.nonzero()
            if len(waiting) > share:
                ready[waiting[since[waiting].argsort(kind="stable")[share:]]] = False
        return is_ready

    def verifying(self, is_selected: np.ndarray) -> DraftChoice:
        """The drafts that earlier steps have made for these requests."""
        return DraftChoice(int(self._depths[is_selected.reshape(-1)].max(initial=0)), num_drafts=self._num_kept)

    def step_size(self, groups: list[GroupScheduler], batches: list[ScheduledBatch]) -> StepSize:
        """One that spreads the prompts evenly, since every stage waits for a step that is larger. It fills a bucket.

        While each micro-batch has requests, which read the experts anyway, prompts ride along in small pieces.
        """
        config = self._config
        backlogs = [group.backlog() for group in groups if group.is_prefilling]
        longest = max((backlog.position + backlog.num_tokens for backlog in backlogs), default=0)
        num_decode_tokens = max(scheduled.num_decode_tokens for scheduled in batches)
        least, is_spread = MIN_STEP_TOKENS // config.attn_dp_size, False
        if self._is_full:
            piece = max(longest // (ROUNDS_PER_PROMPT * config.num_micro_batches), MIN_PROMPT_TOKENS)
            least, is_spread = num_decode_tokens + min(piece, least), piece < least
        wanted = max(longest // (STEPS_PER_STAGE * (config.pp_size - 1)), least)
        if wanted >= config.chunked_prefill_size:
            return StepSize(config.chunked_prefill_size)
        floor = (wanted + num_decode_tokens) // 2  # which leaves the prompts half their room
        buckets = (size for size in config.cuda_graph_bs_prefill if floor < size <= wanted)
        return StepSize(max(buckets, default=wanted), is_spread)

    def begin(
        self, groups: list[GroupScheduler], batches: list[ScheduledBatch], drafting: DraftChoice
    ) -> list[PipelineInputs]:
        """Completes a step. It drafts for every request that it samples, which may take pages."""
        speculation, inputs, sampling = self._config.speculation, [], []
        runs_drafter = speculation is not None and (drafting.depth or speculation.lookahead)
        for index, (group, scheduled) in enumerate(zip(groups, batches, strict=True)):
            (segments,) = (np.frombuffer(scheduled.kinds, np.int32) != SegmentKind.CHUNK).nonzero()
            req_indices = np.frombuffer(scheduled.req_indices, np.int32)[segments]
            sampling.append((segments, rows := req_indices + index * self._stride))
            decodes = rows[: scheduled.num_decodes]
            inputs.append(
                PipelineInputs(
                    positions=self._lengths.confirmed[decodes].astype(np.int32).tobytes(),
                    token_ids=self._token_ids[decodes].tobytes(),
                    proposals=self._proposals[decodes].tobytes(),
                    verify_depth=scheduled.draft_depth,
                    draft_caps=group.reserve_drafts(scheduled, req_indices, drafting.depth) if runs_drafter else b"",
                )
            )
        self._in_flight.append(_InFlight(drafting, sampling, any(scheduled.num_decodes for scheduled in batches)))
        self._turn = (self._turn + self._in_flight[-1].decodes) % self._config.num_micro_batches
        return inputs

    def finish(self, results: list[StepResult]) -> None:
        """Takes the last stage's results of the oldest step, one for each group."""
        drafting, sampling, _ = self._in_flight.popleft()
        self._num_steps += 1
        for (segments, rows), result in zip(sampling, results, strict=True):
            if not len(rows):
                continue
            self._token_ids[rows] = _newest_tokens(result, segments)
            self._ready_since[rows], self._depths[rows], self._num_kept[rows] = self._num_steps, drafting.depth, 0
            if drafting.depth:
                proposals = np.frombuffer(result.proposals, np.int32).reshape(len(rows), -1)
                self._proposals[rows] = proposals
                self._num_kept[rows] = _count_kept(proposals[:, self._num_drafts :].view(np.float32), drafting)


def for_pipeline(config: Config, plans: list[Plan], inputs: list[PipelineInputs]) -> list[Plan]:
    """The groups' plans, with the drafter moved from before their decode segments to after all that they sample."""
    counts = tuple(len(each.draft_caps) // 4 for each in inputs)
    bucket = next((size for size in config.cuda_graph_bs_decode if size >= max(counts) > 0), 0)
    pairs = zip(plans, inputs, strict=True)
    return [replace(plan, pipeline=each, group_drafts=counts, draft_bucket=bucket) for plan, each in pairs]


def _newest_tokens(result: StepResult, segments: np.ndarray) -> np.ndarray:
    token_ids = np.frombuffer(result.token_ids, np.int32)[segments]
    if result.runs is not None:
        num_accepted = np.frombuffer(result.runs.num_accepted, np.int32)
        runs = np.frombuffer(result.runs.token_ids, np.int32).reshape(len(num_accepted), -1)
        token_ids[: len(runs)] = runs[np.arange(len(runs)), num_accepted]
    return token_ids


def _count_kept(confidences: np.ndarray, drafting: DraftChoice) -> np.ndarray:
    """How many of each request's drafts are to be verified. It is `cut_drafts`, for when the host has them first."""
    num_requests, depth = len(confidences), drafting.depth
    num_kept = max(drafting.max_tokens - num_requests, 0)
    if num_kept >= num_requests * depth:
        return np.full(num_requests, depth)
    slope, intercept, trend = drafting.calibration
    clamped = np.nan_to_num(confidences[:, :depth].T, nan=-MAX_CONFIDENCE).clip(-MAX_CONFIDENCE, MAX_CONFIDENCE)
    survivals = (1 / (1 + np.exp(-(slope * clamped + intercept + trend * np.arange(depth)[:, None])))).cumprod(0)
    chosen = (-survivals).argsort(axis=None, kind="stable")[:num_kept]
    return np.bincount(chosen % num_requests, minlength=num_requests)
