"""What the command asks of its ranks, and what they answer. Plain data, without torch."""

from pathlib import Path

import msgspec
from msgspec import Struct

from finback.parallel.links import Links
from finback.worker.self_test.verdicts import Measure, Run, Verdict

REQUEST_FILE = "request.json"
# The kernels' error in a sublayer's output, over the twins'. One sublayer's ratio scatters more than the mean.
MAX_MEAN_RATIO, MAX_RATIO = 1.5, 2.0
# A few of BF16's roundings. Without quantisers the twins are exact, so that no ratio holds.
ANY_ERROR = 0.015


class Request(Struct, frozen=True):
    time: float  # when the command began
    compares_layers: bool
    prompt: str


class Sublayer(Struct, frozen=True):
    """The median row's error in its output, against the twins without their quantisers, from the same input."""

    name: str
    kernels_error: float
    twins_error: float

    @property
    def measure(self) -> Measure:
        return Measure(f"the error of {self.name}", self.kernels_error, max(MAX_RATIO * self.twins_error, ANY_ERROR))


class Findings(Struct):
    """One rank's. It saves them after each stage, so that a crash loses none."""

    card: dict[str, str] = {}
    has_kernels: bool = False
    is_self_testing: bool = True
    verdict: Verdict | None = None
    links: Links | None = None
    slow_matrices: list[str] = []
    sublayers: list[Sublayer] = []
    run: Run = Run()  # the ops on the model's own weights; the parent reads them from the journal

    @property
    def mean_error(self) -> Measure:
        ours = sum(each.kernels_error for each in self.sublayers) / len(self.sublayers)
        twins = sum(each.twins_error for each in self.sublayers) / len(self.sublayers)
        return Measure("the sublayers' mean error", ours, max(MAX_MEAN_RATIO * twins, ANY_ERROR))

    def save(self, folder: str, rank: int) -> None:
        draft = Path(folder, f"{rank}.draft")
        draft.write_bytes(msgspec.json.encode(self))
        draft.replace(draft.with_suffix(".findings"))

    @classmethod
    def load(cls, folder: str, rank: int) -> "Findings":
        path = Path(folder, f"{rank}.findings")
        return msgspec.json.decode(path.read_bytes(), type=cls) if path.exists() else cls()
