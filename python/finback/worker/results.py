"""A step's results on their way to the host."""

import time
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from finback.messages.plans import StepResult, VerifyResult
from finback.messages.requests import Logprobs
from finback.worker.host_cache import PendingCopies
from finback.worker.logprobs import PendingLogprobs
from finback_kernels.step.speculation import NUM_ACCEPTED, NUM_VERIFIED, TOKENS


def to_host(tensor: Tensor) -> Tensor:
    """A copy that is valid once the device has run the work queued so far."""
    return tensor.to("cpu", non_blocking=True, copy=True)


class Mark:
    """The moment at which the device has run the work queued so far."""

    def __init__(self, device: torch.device) -> None:
        self._host_time = time.perf_counter()
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "Mark") -> float:
        """Both moments must have passed."""
        if self._event is None or earlier._event is None:
            return self._host_time - earlier._host_time
        return earlier._event.elapsed_time(self._event) / 1000


@dataclass(frozen=True)
class PendingVerifyResult:
    """Host tensors with a row for each decode segment."""

    runs: Tensor
    proposals: Tensor | None  # None if nothing was drafted
    depth: int
    has_confidences: bool

    def read(self, by_segment: list[tuple[int, Logprobs]]) -> VerifyResult:
        """`by_segment` pairs segments with the logprobs of their tokens, in order, whether or not those were kept."""
        runs, drafts, confidences = self.runs.numpy(), b"", b""
        if self.proposals is not None:
            drafts, confidences = (half[:, : self.depth].tobytes() for half in np.hsplit(self.proposals.numpy(), 2))
        logprobs: dict[int, list[Logprobs]] = {}
        for segment, entry in by_segment:
            if segment < len(runs) and len(kept := logprobs.setdefault(segment, [])) <= runs[segment, NUM_ACCEPTED]:
                kept.append(entry)
        return VerifyResult(
            num_verified=runs[:, NUM_VERIFIED].tobytes(),
            num_accepted=runs[:, NUM_ACCEPTED].tobytes(),
            token_ids=runs[:, TOKENS:].tobytes(),
            output_logprobs=logprobs,
            drafts=drafts,
            confidences=confidences if self.has_confidences else b"",
        )


@dataclass(frozen=True)
class AsyncOutput:
    """A step that is queued on the device, with the host buffers that its results will arrive in."""

    num_segments: int
    sampling_segments: np.ndarray
    token_ids: Tensor  # the first of each of those
    logprob_segments: list[int]  # one for each of `logprobs`
    output_logprobs: PendingLogprobs
    prompt_logprobs: list[PendingLogprobs]
    runs: PendingVerifyResult | None
    started: Mark
    drafted: Mark
    done: Mark
    copies: PendingCopies | None
    proposals: Tensor | None = None  # in a pipeline, of the draft that ran last: from `drafted` to `done`

    @classmethod
    def of_times(cls, started: Mark, done: Mark, copies: PendingCopies | None) -> "AsyncOutput":
        """For a pipeline stage before the last."""
        nothing = torch.empty(0, dtype=torch.int32)
        return cls(0, nothing.numpy(), nothing, [], PendingLogprobs(()), [], None, started, started, done, copies)

    def sampled_tokens(self) -> list[list[int]]:
        """What each sampling segment adds to its request."""
        self.done.wait()
        runs = [] if self.runs is None else self.runs.runs.tolist()
        firsts = self.token_ids[len(runs) :, None].tolist()
        return [run[TOKENS : TOKENS + run[NUM_ACCEPTED] + 1] for run in runs] + firsts

    def timed_result(self) -> StepResult:
        result = self.result()
        seconds, draft_seconds = (mark.seconds_since(self.started) for mark in (self.done, self.drafted))
        if self.proposals is not None:
            draft_seconds = seconds - draft_seconds
        return replace(result, seconds=seconds, draft_seconds=draft_seconds)

    def result(self) -> StepResult:
        self.done.wait()
        token_ids = np.zeros(self.num_segments, np.int32)
        token_ids[self.sampling_segments] = self.token_ids.numpy()
        by_segment = list(zip(self.logprob_segments, self.output_logprobs.read(), strict=True))
        runs = None if self.runs is None else self.runs.read(by_segment)
        logprobs = {
            segment: entry for segment, entry in by_segment if runs is None or segment not in runs.output_logprobs
        }
        prompt_logprobs = [pending.read() for pending in self.prompt_logprobs]
        num_copies_done = self.copies.num_done() if self.copies else 0
        proposals = b"" if self.proposals is None else self.proposals.numpy().tobytes()
        return StepResult(token_ids.tobytes(), logprobs, prompt_logprobs, runs, num_copies_done, proposals=proposals)
