"""A step's results on their way to the host."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from finback.messages.plans import Runs, StepResult
from finback.messages.requests import Score
from finback.worker.host_cache import PendingCopies
from finback.worker.scoring import PendingScores
from finback_kernels.step.speculation import NUM_ACCEPTED, NUM_VERIFIED, TOKENS


def to_host(tensor: Tensor) -> Tensor:
    """A copy that is valid once the device has run the work queued so far."""
    return tensor.to("cpu", non_blocking=True, copy=True)


def mark_progress(device: torch.device) -> torch.cuda.Event | None:
    return torch.cuda.current_stream().record_event() if device.type == "cuda" else None


@dataclass(frozen=True)
class PendingRuns:
    """Host tensors with a row for each decode segment."""

    runs: Tensor
    proposals: Tensor
    has_confidences: bool

    def read(self, scored: list[tuple[int, Score]]) -> Runs:
        """`scored` pairs segments with the scores of their rows, in order, whether or not those were kept."""
        runs, (drafts, confidences) = self.runs.numpy(), np.hsplit(self.proposals.numpy(), 2)
        scores: dict[int, list[Score]] = {}
        for segment, score in scored:
            if segment < len(runs) and len(kept := scores.setdefault(segment, [])) <= runs[segment, NUM_ACCEPTED]:
                kept.append(score)
        return Runs(
            num_verified=runs[:, NUM_VERIFIED].tobytes(),
            num_accepted=runs[:, NUM_ACCEPTED].tobytes(),
            token_ids=runs[:, TOKENS:].tobytes(),
            scores=scores,
            drafts=drafts.tobytes(),
            confidences=confidences.tobytes() if self.has_confidences else b"",
        )


@dataclass(frozen=True)
class Launched:
    """A step that is queued on the device, with the host buffers that its results will arrive in."""

    num_segments: int
    sampling_segments: np.ndarray
    token_ids: Tensor  # the first of each of those
    scored_segments: list[int]  # one for each of `scores`
    scores: PendingScores
    prompt_scores: list[PendingScores]
    runs: PendingRuns | None
    done: torch.cuda.Event | None
    copies: PendingCopies | None

    def sampled_tokens(self) -> list[list[int]]:
        """What each sampling segment adds to its request."""
        if self.done is not None:
            self.done.synchronize()
        runs = [] if self.runs is None else self.runs.runs.tolist()
        firsts = self.token_ids[len(runs) :, None].tolist()
        return [run[TOKENS : TOKENS + run[NUM_ACCEPTED] + 1] for run in runs] + firsts

    def result(self) -> StepResult:
        if self.done is not None:
            self.done.synchronize()
        token_ids = np.zeros(self.num_segments, np.int32)
        token_ids[self.sampling_segments] = self.token_ids.numpy()
        scored = list(zip(self.scored_segments, self.scores.read(), strict=True))
        runs = None if self.runs is None else self.runs.read(scored)
        scores = {segment: score for segment, score in scored if runs is None or segment not in runs.scores}
        prompt_scores = [pending.read() for pending in self.prompt_scores]
        return StepResult(
            token_ids.tobytes(), scores, prompt_scores, runs, self.copies.num_done() if self.copies else 0
        )
