"""The requests that have a grammar, and the masks of the steps that sample them."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from finback.messages.plans import Admit
from finback.worker.grammars import GrammarBackend, GrammarMatcher
from finback.worker.layout import StepLayout
from finback.worker.results import AsyncOutput, Mark, to_host
from finback.worker.sampler import GrammarBitmask, upload
from finback.worker.stages import Stages

logger = logging.getLogger(__name__)


class PendingDrafts(NamedTuple):
    """Host copies, for the decode segments."""

    token_ids: Tensor
    starts: Tensor  # the device's, since it chooses which drafts are cut
    done: Mark


class GrammarManager:
    """Every rank knows which steps are constrained, so that all sample alike. Only a group's lead has matchers."""

    def __init__(self, stages: Stages) -> None:
        self._stages = stages
        self._is_lead = stages.ranks.attention.rank == 0
        self._is_constrained = np.zeros(len(stages.tables.anchors), bool)  # by `req_index`
        self._matchers: dict[int, GrammarMatcher] = {}
        self._unread: tuple[AsyncOutput, list[tuple[int, GrammarMatcher]]] | None = None  # the last constrained step

    @cached_property
    def _grammars(self) -> GrammarBackend:
        return GrammarBackend(self._stages.config)

    def open(self) -> Callable[[str, Callable[[str], None]], None]:
        """Returns `GrammarBackend.prepare`. A server that cannot have grammars refuses each, and serves all else."""
        try:
            return self._grammars.prepare
        except (ImportError, OSError, ValueError) as error:
            problem = f"this server cannot enforce grammars ({error})"
            logger.debug("%s", problem)
            return lambda _, answer: answer(problem)

    def admit(self, admits: Sequence[Admit]) -> None:
        for admit in admits:
            sampling = admit.sampling
            self._is_constrained[admit.req_index] = bool(sampling.grammar)
            self._matchers.pop(admit.req_index, None)
            if sampling.grammar and self._is_lead:
                matcher = self._grammars.start(sampling.grammar, sampling.stop_token_ids, admit.output_ids)
                self._matchers[admit.req_index] = matcher

    def apply_to(self, layout: StepLayout) -> bool:
        return bool(self._is_constrained[layout.req_indices[layout.sampling_segments]].any())

    def fetch_drafts(self, layout: StepLayout) -> PendingDrafts | None:
        """Queues the copies ahead of the forward pass, so that masks can be built during it."""
        speculator, count = self._stages.speculator, len(layout.caps)
        if speculator is None or not (count and layout.draft_depth and self._is_lead):
            return None
        starts = self._stages.tables.first.starts[: count + 1]
        return PendingDrafts(to_host(speculator.proposals[:count]), to_host(starts), Mark(starts.device))

    def masks(self, layout: StepLayout, pending: PendingDrafts | None, logits: Tensor) -> GrammarBitmask | None:
        """Waits for the tokens of the step before and for this one's drafts, but not for its forward pass."""
        if not self._is_lead:
            return None
        self._catch_up()
        counts = layout.sampled_counts.copy()
        if pending is not None:
            pending.done.wait()
            counts[: len(layout.caps)] = np.diff(pending.starts.numpy())
        drafts = pending.token_ids.numpy().clip(min=0).tolist() if pending else []
        firsts = (counts.cumsum() - counts).tolist()
        walks = [
            (matcher, firsts[index], drafts[index][: counts[index] - 1] if index < len(drafts) else [])
            for index, matcher in self._sampled(layout)
            if not matcher.has_ended
        ]
        if not walks:
            return None
        return GrammarBitmask(*(upload(part, logits.device) for part in self._grammars.masks(walks, len(logits))))

    def follow(self, layout: StepLayout, launched: AsyncOutput) -> None:
        """The matchers take this step's tokens when the next masks are due."""
        if self._is_lead:
            self._unread = launched, self._sampled(layout)

    def _sampled(self, layout: StepLayout) -> list[tuple[int, GrammarMatcher]]:
        """The matchers of the step, each with its index among the sampling segments."""
        req_indices = layout.req_indices[layout.sampling_segments].tolist()
        return [
            (index, self._matchers[req_index])
            for index, req_index in enumerate(req_indices)
            if req_index in self._matchers
        ]

    def _catch_up(self) -> None:
        if self._unread is None:
            return
        (launched, matchers), self._unread = self._unread, None
        token_ids = launched.sampled_tokens()
        for index, matcher in matchers:
            matcher.advance(token_ids[index])
