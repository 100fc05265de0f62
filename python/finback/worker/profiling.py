"""Records a rank's steps with `torch.profiler`, and writes them as a Chrome trace."""

import logging
import tempfile
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from finback.messages.plans import Plan
from finback.messages.requests import StartProfile

logger = logging.getLogger(__name__)


class Profiler:
    """Belongs to the thread that launches the steps. Its answers have a `problem`, which is empty if all went well."""

    def __init__(self, device: torch.device, rank: int) -> None:
        self._device = device
        self._rank = rank
        self._recording: profile | None = None
        self._path = Path()
        self._steps_left = 0
        self._unreported: dict[str, str] | None = None  # the outcome of a recording that has ended

    def start(self, request: StartProfile) -> dict[str, str]:
        if self._recording is not None:
            return {"problem": "a profile is already being recorded; stop it first"}
        activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if self._device.type == "cuda" else [])]
        path = Path(request.folder, f"{request.name}-rank{self._rank}.trace.json")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
            recording = profile(
                activities=activities, with_stack=request.with_stack, record_shapes=request.record_shapes
            )
            recording.start()
        except (OSError, ValueError, RuntimeError) as error:
            return {"problem": f"cannot record a profile into {request.folder}: {error}"}
        self._recording, self._path, self._steps_left, self._unreported = recording, path, request.num_steps, None
        return {"problem": ""}

    def stop(self) -> dict[str, str]:
        """The answer also has the trace's `path`."""
        self._finish()
        outcome, self._unreported = self._unreported, None
        return outcome or {"problem": "no profile is being recorded; start one first"}

    def step(self, plan: Plan) -> AbstractContextManager[object]:
        """Labels the launch of a step."""
        if self._recording is None:
            return nullcontext()
        return record_function(f"{'decode' if plan.decoding else 'prefill'} step, tokens {list(plan.group_tokens)}")

    def count_step(self) -> None:
        self._steps_left -= 1
        if self._steps_left == 0:
            self._finish()

    def _finish(self) -> None:
        recording, self._recording = self._recording, None
        if recording is None:
            return
        try:
            recording.stop()  # waits for the device
            recording.export_chrome_trace(str(self._path))
            self._path.stat()  # the exporter only logs its failures
        except (OSError, RuntimeError) as error:
            self._unreported = {"problem": f"cannot write the profile: {error}"}
            logger.error("Cannot write the profile: %s", error)
        else:
            self._unreported = {"problem": "", "path": str(self._path)}
            logger.info("Wrote the profile %s", self._path)
