"""Chooses how much a replica's next step drafts and verifies: whatever gives the most tokens a second, even nothing."""

from typing import NamedTuple

import numpy as np

from finback.config import Config
from finback.messages.plans import Calibration, Plan, VerifyResult
from finback.scheduler.acceptance import AcceptanceModel
from finback.scheduler.step_times import MEAN_WEIGHT, Estimate, StepTimes

TRIAL_SHARE = 0.005  # of the throughput, spent on choices that look worse, to learn whether they still are
MIN_TRIAL_LOSS = 0.08  # in steps; it keeps trials 16 steps apart
BACKLOG_STEPS = 16  # once this many steps in a row have left prompt tokens waiting, a spare token is better spent there
DECAY, MIN_DECAY = 0.97, 0.8  # what the evidence on acceptance keeps for each step, and between two drafts at least
MIXED_MARGIN = 1.04  # beside prompts, times are only fitted, so drafting must look this much better
MAX_OBSERVED_REQUESTS = 256  # of a step; more would cost time and tell nothing new


class DraftChoice(NamedTuple):
    depth: int = 0  # the tokens to draft for each request
    max_tokens: int = 2**31  # that an attention group's decode segments run, unless they are more
    calibration: Calibration = Calibration()
    num_drafts: np.ndarray | None = None  # in a pipeline, the drafts to verify, by the rows of `Lengths`


class _Option(NamedTuple):
    choice: DraftChoice
    kind: int  # its tokens for each request, in halves, which outlasts a change in their number
    num_expected: float  # output tokens, in all groups
    seconds: float  # if not `is_known`, a lower bound
    is_known: bool

    @property
    def rate(self) -> float:
        return self.num_expected / self.seconds


class DraftPolicy:
    """There is one for a replica, since its groups draft together and pad to the same graph."""

    def __init__(self, config: Config, times: StepTimes) -> None:
        assert config.speculation is not None
        self._speculation = config.speculation
        self._buckets = config.decode_buckets
        self._times = times
        self._acceptance = AcceptanceModel(config.speculation.num_drafts)
        self._last_draft = self._next_trial = 0  # steps
        self._last_chosen: dict[int, int] = {}  # likewise, by an option's kind
        self._accept_length = 1.0  # a running mean
        self._num_backlogged = 0
        self._is_decoding = True  # the last plan had no chunks, so the next will probably fill a cell of the table

    def choose(self, group_requests: list[int]) -> DraftChoice:
        """Takes each group's number of decoding requests."""
        num_requests, num_drafts = max(group_requests), self._speculation.num_drafts
        if not self._speculation.may_shorten(num_requests):
            return DraftChoice(num_drafts)
        if self._num_backlogged >= BACKLOG_STEPS:
            return DraftChoice()
        chosen = self._pick(self._options(np.array([count for count in group_requests if count])))
        self._last_chosen[chosen.kind] = self._times.num_steps
        return chosen.choice

    def note_plan(self, plan: Plan, *, is_backlogged: bool) -> None:
        self._is_decoding = plan.decoding
        self._num_backlogged = self._num_backlogged + 1 if is_backlogged else 0

    def observe(self, plan: Plan, results: list[VerifyResult]) -> None:
        """Takes a finished step, with the runs of the groups that had any."""
        if not (results and self._speculation.full_verify_rows):
            return
        num_drafts, step = self._speculation.num_drafts, self._times.num_steps
        first = step % len(results)  # so that the groups take turns at being observed
        results = [*results[first:], *results[:first]]
        num_accepted = _column([runs.num_accepted for runs in results], np.int32, 1)[:, 0]
        self._accept_length += MEAN_WEIGHT * (1 + num_accepted.mean() - self._accept_length)
        if not plan.verify_depth:
            return
        num_verified = _column([runs.num_verified for runs in results], np.int32, 1)[:, 0]
        if self._speculation.has_confidences:
            confidences = _column([runs.confidences for runs in results], np.float32, num_drafts)
        else:
            confidences = np.zeros((len(num_verified), num_drafts))
        decay, self._last_draft = max(DECAY ** (step - self._last_draft), MIN_DECAY), step
        self._acceptance.observe(confidences, num_verified, num_accepted, decay)

    def _pick(self, options: list[_Option]) -> _Option:
        """The best that is known, unless an untimed one could be better or a trial is due."""
        if not options[0].is_known:
            return options[0]
        known = [option for option in options if option.is_known]
        best, promising = (max(some, key=lambda option: option.rate) for some in (known, options))
        if promising is not best and (self._is_decoding or self._times.is_mixed):
            return promising
        if len(known) > 1 and self._times.num_steps >= self._next_trial:
            return self._trial(best, [option for option in known if option is not best])
        return best

    def _trial(self, best: _Option, others: list[_Option]) -> _Option:
        """Runs the option that has waited longest for what it loses, and waits until that loss is a small share."""
        step = self._times.num_steps

        def loss(option: _Option) -> float:
            """In steps of the best option."""
            return max((option.seconds - option.num_expected / best.rate) / best.seconds, MIN_TRIAL_LOSS)

        tried = max(others, key=lambda option: (step - self._last_chosen.get(option.kind, 0)) / loss(option))
        self._next_trial = step + round(loss(tried) / TRIAL_SHARE)
        return tried

    def _options(self, group_requests: np.ndarray) -> list[_Option]:
        """The first is to draft nothing."""
        num_requests, times = int(group_requests.max()), self._times
        shapes = self._shapes(num_requests)
        depths, sizes = np.array(shapes).T
        num_verified = np.minimum(depths[:, None], sizes[:, None] / group_requests - 1)  # by option and group
        yields = (1 + self._acceptance.expected(num_requests, num_verified)) @ group_requests
        if times.is_mixed:
            # Requests that end sooner are followed sooner by new ones, so the prompts grow with the output.
            fitted = times.mixed_seconds(sizes, yields / group_requests.sum() / self._accept_length)
            passes = [Estimate(each, True) for each in (fitted * np.where(depths, MIXED_MARGIN, 1)).tolist()]
        else:
            passes = [times.decode.estimate(size) for _, size in shapes]

        options = []
        for (depth, size), num_expected, verify in zip(shapes, yields.tolist(), passes, strict=True):
            runs_drafter = depth or self._speculation.lookahead
            draft = times.drafts[depth].estimate(num_requests) if runs_drafter else Estimate(0.0, True)
            choice = DraftChoice(depth, size, self._acceptance.calibration)
            seconds, is_known = draft.seconds + verify.seconds, draft.is_known and verify.is_known
            options.append(_Option(choice, round(2 * size / num_requests), num_expected, seconds, is_known))
        return options

    def _shapes(self, num_requests: int) -> list[tuple[int, int]]:
        """Pairs of a depth and the fullest group's tokens.

        MTP drafts no more than is verified. DSpark drafts its whole block at once, and the likeliest drafts then fill
        a graph.
        """
        num_drafts = self._speculation.num_drafts
        even = [(depth, num_requests * (depth + 1)) for depth in range(num_drafts + 1)]
        if not self._speculation.has_confidences:
            return even
        plain, *_, full = even
        graphed = [size for size in self._buckets if num_requests < size < full[1]]
        eager = [size for _, size in even[1:-1] if size > max(self._buckets, default=0)]
        return [plain, *((num_drafts, size) for size in (*graphed, *eager)), full]


def _column(parts: list[bytes], dtype: type, width: int) -> np.ndarray:
    return np.frombuffer(b"".join(parts), dtype).reshape(-1, width)[:MAX_OBSERVED_REQUESTS]
