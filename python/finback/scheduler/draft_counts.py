"""Counts how an attention group's drafts fare."""

from typing import Any

import numpy as np

from finback.messages.plans import VerifyResult


class DraftCounts:
    def __init__(self) -> None:
        self._num_steps = 0  # a step counts once for each of its requests, whether or not it drafted
        self._num_proposed = self._num_verified = self._num_accepted = self._num_rejections = 0
        self._steps_before_flush = self._accepted_before_flush = 0

    def observe(self, runs: VerifyResult, depth: int, is_live: np.ndarray) -> None:
        """`is_live` is false for the segments of requests that ended while the step was in flight."""
        num_live = int(np.count_nonzero(is_live))
        self._num_steps += num_live
        if depth:
            self._num_proposed += num_live * depth
            verified, accepted = np.frombuffer(runs.num_verified, np.int32), np.frombuffer(runs.num_accepted, np.int32)
            self._num_verified += int(verified.dot(is_live))
            self._num_accepted += int(accepted.dot(is_live))
            self._num_rejections += int(np.count_nonzero((accepted < verified) & is_live))

    def restart_average(self) -> None:
        self._steps_before_flush, self._accepted_before_flush = self._num_steps, self._num_accepted

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            "spec_verify_ct": self._num_steps,
            "spec_num_proposed_drafts": self._num_proposed,
            "spec_num_verified_drafts": self._num_verified,
            "spec_num_correct_drafts": self._num_accepted,
            "spec_num_rejections": self._num_rejections,
        }
        if num_steps := self._num_steps - self._steps_before_flush:
            state["avg_spec_accept_length"] = 1 + (self._num_accepted - self._accepted_before_flush) / num_steps
        return state
