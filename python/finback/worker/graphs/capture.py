"""Captures one stage at one shape, as segments with eager calls between them."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from finback.errors import StartupError
from finback.worker.graphs.audit import Audit, call_site, name_of
from finback.worker.graphs.backends import Backend, Segment
from finback.worker.graphs.calls import intercepted, map_tensors, unobserved
from finback.worker.layout import Stage, StageShape
from finback.worker.outputs import StageOutput
from finback.worker.stages import Stages


class Break(NamedTuple):
    function: Callable[..., None]
    args: tuple[Any, ...]


class TracedCall(NamedTuple):
    name: str
    frozen: list[Any]  # the Python values and tensor shapes among its arguments
    site: str


@dataclass(frozen=True)
class Graph:
    parts: list[Segment | Break]
    inputs: Any  # for a tail, the static buffers of what the body carries to it
    outputs: StageOutput
    trace: list[TracedCall] | None

    @property
    def num_segments(self) -> int:
        return sum(not isinstance(part, Break) for part in self.parts)

    def replay(self, max_context: int) -> StageOutput:
        for part in self.parts:
            if isinstance(part, Break):
                part.function(max_context, *part.args)
            else:
                part()
        return self.outputs


def describe(shape: StageShape) -> str:
    return f"{shape.num_tokens}-{'request' if shape.stage is Stage.DRAFT else 'token'} {shape.stage.value}"


class BreakableHost:
    """The host side of a prefill step under capture. It lives on in the arguments of breaks."""

    def __init__(self, capture: "Capture") -> None:
        self._capture = capture

    @property
    def max_context(self) -> int:
        raise self._capture.audit.refusal("the host-side length `step.host.max_context` is read inside a segment")

    def eagerly(self, function: Callable[..., None], *args: Any) -> None:
        self._capture.run_break(function, args)

    def between_segments(self, function: Callable[..., None], *args: Any) -> None:
        self._capture.run_break(partial(_without_context, function), args)


class BoundedHost(BreakableHost):
    """The same for a decode or draft step, whose launches are sized for the context limit and so need no break."""

    def __init__(self, capture: "Capture", max_context: int) -> None:
        super().__init__(capture)
        self._max_context = max_context

    @property
    def max_context(self) -> int:
        return self._max_context

    def eagerly(self, function: Callable[..., None], *args: Any) -> None:
        function(self._max_context, *args)


def _without_context(function: Callable[..., None], max_context: int, *args: Any) -> None:
    function(*args)


class Capture:
    """Runs the stage once, on what the tables hold. A stage that does not break is sized for `max_context`."""

    def __init__(self, backend: Backend, audit: Audit, max_context: int, *, traced: bool) -> None:
        self.audit = audit
        self._backend = backend
        self._max_context = max_context
        self._parts: list[Segment | Break] = []
        self._trace: list[TracedCall] | None = [] if traced else None

    def run(self, stages: Stages, shape: StageShape, inputs: Any) -> Graph:
        host = BreakableHost(self) if shape.stage.breaks else BoundedHost(self, self._max_context)
        self.audit.add_results(inputs)
        try:
            self._backend.begin()
            with intercepted(self._call):
                outputs = stages.run(shape, host, inputs)
            self._end_segment()
        except BaseException:
            self._backend.abandon()
            raise
        self.audit.check_reads("the caller", outputs)
        return Graph(self._parts, inputs, map_tensors(self._backend.hold, outputs), self._trace)

    def run_break(self, function: Callable[..., None], args: tuple[Any, ...]) -> None:
        with unobserved():
            self.audit.check_reads(function, args)
            self._note("a break", args)
            self._end_segment()
            function(self._max_context, *args)
            if self._backend.records:
                self._parts.append(Break(function, map_tensors(self._backend.hold, args)))
            self._backend.begin()

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.audit.check_call(function, args, kwargs)
        self._note(function, (args, kwargs))
        try:
            results = self._backend.call(function, args, kwargs)
        except RuntimeError as error:
            if isinstance(error, StartupError) or "captur" not in str(error):
                raise
            raise self.audit.refusal(f"{name_of(function)} cannot be captured: {str(error).splitlines()[0]}") from error
        self.audit.add_results(results)
        return results

    def _end_segment(self) -> None:
        if (segment := self._backend.end()) is not None:
            self._parts.append(segment)

    def _note(self, function: Any, arguments: Any) -> None:
        if self._trace is not None:
            self._trace.append(TracedCall(name_of(function), _frozen_values(arguments), call_site()))


def _frozen_values(value: Any) -> list[Any]:
    if isinstance(value, Tensor):
        return [list(value.shape)]
    if isinstance(value, int | float | str | Enum | None):
        return [repr(value)]
    if dataclasses.is_dataclass(value):
        value = vars(value)
    items = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    return [leaf for item in items for leaf in _frozen_values(item)]
