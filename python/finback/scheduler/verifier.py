"""Chooses how many drafts an attention group's steps verify, and counts how they fare."""

from typing import Any

import numpy as np

from finback.config.speculation import SpeculativeConfig
from finback.messages.plans import VerifyResult


class Verifier:
    def __init__(self, speculation: SpeculativeConfig) -> None:
        self._num_drafts = speculation.num_drafts
        self._full_tokens = speculation.full_verify_rows
        self._confidences = b""  # the newest result's
        self._num_steps = self._num_verified = self._num_accepted = 0  # a step counts once for each of its requests
        self._steps_before_flush = self._accepted_before_flush = 0

    def num_to_run(self, num_requests: int, num_tokens: int) -> int:
        """How many of a step's tokens to run. The device picks them, by confidences that it has yet to compute."""
        if self._full_tokens is None or num_tokens <= self._full_tokens or not self._confidences:
            return num_tokens
        logits = np.frombuffer(self._confidences, np.float32).reshape(-1, self._num_drafts)
        num_worthwhile = round(_best_count(logits, self._full_tokens) * num_requests / len(logits))
        return min(num_tokens, max(num_requests + num_worthwhile, self._full_tokens))

    def observe(self, runs: VerifyResult, is_live: np.ndarray) -> None:
        """`is_live` is false for the segments of requests that ended while the step was in flight."""
        self._confidences = runs.confidences
        self._num_steps += int(np.count_nonzero(is_live))
        self._num_verified += int(np.frombuffer(runs.num_verified, np.int32).dot(is_live))
        self._num_accepted += int(np.frombuffer(runs.num_accepted, np.int32).dot(is_live))

    def forget_confidences(self) -> None:
        """So that the steps of a batch on an idle server do not depend on what ran before it."""
        self._confidences = b""

    def restart_average(self) -> None:
        self._steps_before_flush, self._accepted_before_flush = self._num_steps, self._num_accepted

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            "spec_verify_ct": self._num_steps,
            "spec_num_proposed_drafts": self._num_steps * self._num_drafts,
            "spec_num_verified_drafts": self._num_verified,
            "spec_num_correct_drafts": self._num_accepted,
        }
        if num_steps := self._num_steps - self._steps_before_flush:
            state["avg_spec_accept_length"] = 1 + (self._num_accepted - self._accepted_before_flush) / num_steps
        return state


def _best_count(logits: np.ndarray, fixed_tokens: int) -> int:
    """The number of drafts that gives the most expected tokens for a step that costs its tokens plus `fixed_tokens`."""
    chances = np.fmax(0.5 + 0.5 * np.tanh(logits / 2), 0)  # a sigmoid that cannot overflow, with 0 for NaN
    survival = np.sort(chances.cumprod(axis=1), axis=None)[::-1]
    num_tokens = np.concatenate(([len(logits)], survival)).cumsum()
    return int((num_tokens / (fixed_tokens + len(logits) + np.arange(len(num_tokens)))).argmax())
