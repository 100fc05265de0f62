"""Counts how an attention group's drafts fare."""

from typing import Any

import numpy as np

from finback.messages.plans import VerifyResult


class DraftCounts:
    """A step counts once for each of its requests, whether or not it drafted."""

    def __init__(self, num_drafts: int) -> None:
        self._width = num_drafts + 1
        self._outcomes = np.zeros((self._width, self._width), np.int64)  # steps by drafts verified, and accepted
        self._num_proposed = 0
        self._before_flush = self._outcomes.copy()

    def observe(self, runs: VerifyResult, depth: int, is_live: np.ndarray) -> None:
        """`is_live` is false for the segments of requests that ended while the step was in flight."""
        cells = np.frombuffer(runs.num_verified, np.int32) * self._width + np.frombuffer(runs.num_accepted, np.int32)
        self._outcomes += np.bincount(cells := cells[is_live], minlength=self._width**2).reshape(self._width, -1)
        self._num_proposed += len(cells) * depth

    def restart_average(self) -> None:
        self._before_flush = self._outcomes.copy()

    def state(self) -> dict[str, Any]:
        outcomes, counts = self._outcomes, np.arange(self._width)
        state: dict[str, Any] = {
            "spec_verify_ct": int(outcomes.sum()),
            "spec_num_proposed_drafts": self._num_proposed,
            "spec_num_verified_drafts": int(outcomes.sum(axis=1) @ counts),
            "spec_num_correct_drafts": int(outcomes.sum(axis=0) @ counts),
            "spec_num_tried_by_depth": [int(outcomes[depth:, depth - 1 :].sum()) for depth in counts[1:]],
            "spec_num_correct_by_depth": [int(outcomes[:, depth:].sum()) for depth in counts[1:]],
        }
        if (by_accepted := (outcomes - self._before_flush).sum(axis=0)).any():
            state["avg_spec_accept_length"] = 1 + float(by_accepted @ counts / by_accepted.sum())
        return state
