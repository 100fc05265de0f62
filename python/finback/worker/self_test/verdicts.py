"""What the self-test finds. Plain data, without torch."""

from typing import Literal, NamedTuple

from msgspec import Struct

from finback.roofline import Ceilings, Cost

INFINITE = 1e9  # stands for the error of a value that is not finite, which JSON cannot hold


class Measure(NamedTuple):
    name: str
    error: float
    limit: float

    @property
    def share(self) -> float:
        """Of its limit."""
        return self.error / self.limit if self.limit else INFINITE * self.error

    def __str__(self) -> str:
        return f"{self.name} is {self.error:.3g}, and its limit is {self.limit:.3g}"


class Timing(Struct, frozen=True):
    seconds: float
    cost: Cost
    ceilings: Ceilings


class Check(Struct, frozen=True, kw_only=True):
    """One call of an op, by its kernels and by its twin."""

    op: str
    kernels: tuple[str, ...] = ()  # CUDA C++ files and Triton functions; none if PyTorch serves the op
    weight: str = ""  # its size, if the op has one matrix
    place: str = ""  # the kind of step, or the layer
    num_rows: int = 0
    measures: tuple[Measure, ...] = ()
    crash: str = ""  # how the kernels raised, trapped or hung
    gap: str = ""  # how the comparison itself broke down
    details: str = ""  # the traceback of either
    seconds: float = 0.0  # that the check took
    timing: Timing | None = None

    @property
    def worst(self) -> Measure | None:
        return max(self.measures, key=lambda measure: measure.share, default=None)

    @property
    def outcome(self) -> Literal["passed", "failed", "unchecked"]:
        if self.crash or any(measure.share > 1 for measure in self.measures):
            return "failed"
        return "unchecked" if self.gap else "passed"

    def __str__(self) -> str:
        kernels = f" ({', '.join(self.kernels)})" if self.kernels else ""
        return f"op {self.op}{kernels} at {self.num_rows} rows, in {self.place}: {self.crash or self.gap or self.worst}"


class Run(Struct, frozen=True, kw_only=True):
    """One process's checks."""

    checks: list[Check] = []
    problem: str = ""  # why it did not get through its steps, if no kernel is to blame
    is_complete: bool = False  # it got through them
    compile_seconds: float = 0.0

    @property
    def failures(self) -> list[Check]:
        """The worst of each op and kernel. A crash counts only if it came first, since wrong results can cause one."""
        failed = [check for check in self.checks if check.outcome == "failed"]
        blamed = [check for check in failed if not check.crash] or failed
        blamed.sort(key=lambda check: check.worst.share if check.worst else 0)
        return list({(check.op, check.kernels): check for check in blamed}.values())

    @property
    def gaps(self) -> list[str]:
        unchecked = {check.op: str(check) for check in self.checks if check.outcome == "unchecked"}
        return [*unchecked.values(), *filter(None, [self.problem])]


class Verdict(Struct, frozen=True, kw_only=True):
    runs: list[Run]  # each without the kernels that failed in those before
    withdrawn: dict[str, Check]  # the kernels and libraries that were taken out of use, each with its failure
    unserved: dict[str, Check]  # by op: the failures of kernels that have no successor
    seconds: float
    time: float  # when it was reached

    @property
    def gaps(self) -> list[str]:
        return self.runs[-1].gaps

    @property
    def passed(self) -> bool:
        """With the providers that remain."""
        return not self.unserved and not self.gaps
