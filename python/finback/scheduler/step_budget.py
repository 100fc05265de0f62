"""Chooses how many tokens a step may have while requests decode, since each of them waits for all of it."""

from typing import NamedTuple

import numpy as np

from finback.config import Config
from finback.scheduler.step_cost import Work
from finback.scheduler.step_times import StepTimes

MIN_PROMPT_TOKENS = 256  # that a step has room for, whatever it is thought to cost
# A step may always take this many times as long as it would without prompts, or they could not keep up with a large
# batch's decoding.
MAX_STRETCH = 3.25
# A busy replica has prompts in every step, and so would never learn that time. While it is in doubt, one step in so
# many goes without them, if it has a batch to decode.
TRIAL_STEPS, MIN_TRIAL_TOKENS = 128, 16
# The wait of prompts of this many tokens weighs as much as that of one decoding request.
TOKENS_PER_WAITER = 512
MAX_WEIGHED_DECODERS = 64  # of a group. A larger batch has no steps to spare for prompts that are put off
MIN_TOWER_SHARE = 0.3  # of the time that a step has for prompts
EAGER_SIZES = tuple(size << shift for shift in range(7, 13) for size in (2, 3))


class Backlog(NamedTuple):
    """What is left of the prompts that one attention group could run now."""

    num_tokens: int = 0
    num_tail_tokens: int = 0
    position: int = 0  # the furthest that any has got
    tower_work: float = 0.0  # that is due, in images of the largest size


class StepSize(NamedTuple):
    num_tokens: int  # the most of each group, or 0 for a step that only decodes
    is_spread: bool = False  # it could be larger, so prompts that are left waiting are no sign of overload
    tower_work: float | None = None  # about the most of each group. Unless it is None, chunks wait for their images


class StepBudget:
    """One replica's. A step of its choice fills a graph bucket, and fits `--step-time-budget`."""

    def __init__(self, config: Config, times: StepTimes) -> None:
        self._config = config
        self._times = times
        self._next_trial = 0
        sizes = (*(config.cuda_graph_bs_prefill or EAGER_SIZES), config.chunked_prefill_size)
        self._sizes = np.unique(np.minimum(sizes, config.chunked_prefill_size))

    def choose(self, decode_tokens: list[int], backlogs: list[Backlog]) -> StepSize:
        """The lists have an entry for each group."""
        most_decoding, longest = max(decode_tokens), max(backlog.num_tokens for backlog in backlogs)
        sizes = self._sizes[self._sizes >= most_decoding + MIN_PROMPT_TOKENS]
        sizes = sizes[: 1 + sizes.searchsorted(most_decoding + longest)]
        tower_due = max(backlog.tower_work for backlog in backlogs)
        if not most_decoding or len(sizes) <= (0 if tower_due else 1):
            return StepSize(self._config.chunked_prefill_size)

        # A row for each size, after one for a step that runs no prompt tokens, and a column for each group.
        decoding, (waiting, waiting_tails, positions, _) = np.array(decode_tokens), np.array(backlogs).T
        prompt_tokens = np.clip(np.append(0, sizes)[:, None] - decoding, 0, waiting)
        tails = (decoding + prompt_tokens * waiting_tails / np.maximum(waiting, 1)).max(axis=1)
        work = Work(
            has_prompts=prompt_tokens.any(axis=1),
            num_decode_tokens=most_decoding,
            mean_tokens=(decoding + prompt_tokens).mean(axis=1),
            body_tokens=np.append(most_decoding, sizes),
            tail_tokens=self._times.padded_tail(tails),
            context=(prompt_tokens * (positions + prompt_tokens / 2)).max(axis=1),
        )
        times, doubts = self._times.cost.predict(work)
        if doubts[0] > times[0] / 4 and most_decoding >= MIN_TRIAL_TOKENS and self._times.num_steps >= self._next_trial:
            self._next_trial = self._times.num_steps + TRIAL_STEPS
            return StepSize(0, is_spread=True)
        decode_time, times, doubts = times[0], times[1:], doubts[1:]

        # Where launches outweigh the work, even the smallest size is over the budget, and larger ones cost little more.
        limit = max(self._config.step_time_budget, MAX_STRETCH * decode_time, 2 * times[0])
        # Images come first, since chunks wait for them. They get what the smallest size leaves, or enough to get on.
        tower_time = self._times.cost.tower_milliseconds
        tower_work = min(tower_due, max(limit - times[0], MIN_TOWER_SHARE * (limit - decode_time)) / tower_time)
        fits = times + doubts / 2 + tower_work * tower_time <= limit
        fits[0] = True
        # The waiting prompts lose all of a step's time, and decoding requests only what it adds. So a short backlog
        # goes in small steps that share their weight reads with decoding, and a long one as fast as the budget allows.
        # A size that is in doubt is thought cheap, so that it gets tried.
        num_decoders = np.minimum(decoding, MAX_WEIGHED_DECODERS).sum()
        decoding_share = num_decoders / (num_decoders + (waiting + positions).sum() / TOKENS_PER_WAITER)
        progress = np.maximum(prompt_tokens[1:].sum(axis=1), 1)  # none, if images are due while all prompts load
        loss_per_token = (times - doubts / 2 - decoding_share * decode_time) / progress
        best = int(sizes[fits][loss_per_token[fits].argmin()])
        return StepSize(best, is_spread=2 * best <= sizes[fits].item(-1), tower_work=tower_work)
