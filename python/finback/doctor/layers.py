"""Runs prompts through the model's own weights three times: by the kernels, by the twins, and without quantisers.

The first pass also compares every call with its twin. The later ones give each sublayer the input that it had in the
first, because rounding makes whole passes part ways: a last bit flips a code, and that an expert or a token.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from finback.config.layout import PipelineStage
from finback.doctor.findings import Sublayer
from finback.doctor.prompts import Prompts
from finback.worker.graphs.calls import address_of
from finback.worker.op_watch import OpWatch
from finback.worker.runner import ModelRunner
from finback.worker.self_test.comparison import Comparison
from finback.worker.self_test.journal import Journal
from finback.worker.self_test.measures import row_errors
from finback.worker.self_test.rules import Arguments
from finback.worker.self_test.trial import bind
from finback.worker.trees import named
from finback_kernels.gemm.linear import quantize_rows
from finback_kernels.mhc.streams import Advanced
from finback_kernels.op import Op, tensors_in

# The ops between sublayers, which take one's output and form the next one's input, each with its norm's argument.
BOUNDARIES = {"advance_streams": "norm", "hc_post_pre": "norm", "add_rms_norm": "weight"}
LAYER = re.compile(r"layers\.\d+|drafter(\.stages\.\d+)?")


@dataclass
class Trace:
    """Of one pass, on the host and in the order of the calls."""

    inputs: list[Tensor] = field(default_factory=list)  # that a boundary formed, or that the sampler drew
    outputs: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))  # by sublayer


def compare_layers(
    runner: ModelRunner, prompts: Prompts, journal: Journal, bypassed: Collection[str]
) -> list[Sublayer]:
    def run(watch: OpWatch) -> None:
        runner.reset()
        with watch.watching():
            for plan in prompts.plans():
                runner.launch(plan)
                journal.note(None)

    first_layer = PipelineStage.of(runner.stages.config, runner.stages.ranks.pipeline.rank).layers.start
    paths = _paths(runner.stages.model, first_layer)
    run(tuned := _Tuned(runner, journal, bypassed, paths))
    run(twins := _Twins(runner.device, paths, tuned.tracer.trace, quantize=True))
    run(exact := _Twins(runner.device, paths, tuned.tracer.trace, quantize=False))

    def error(side: _Tuned | _Twins, name: str) -> float:
        actual, expected = (torch.cat(each.tracer.trace.outputs[name]).to(runner.device) for each in (side, exact))
        errors = row_errors(actual.float(), expected.float())
        return float(errors.median()) if len(errors) else 0.0

    return [Sublayer(name, error(tuned, name), error(twins, name)) for name in exact.tracer.trace.outputs]


def _paths(model: Any, first_layer: int) -> dict[int, str]:
    """By address, the path of each weight that one layer has to itself. That of the others is empty."""
    paths: dict[int, str] = {}
    for own_path, tensor in named(Tensor, model):
        path = re.sub(r"(?<=^layers\.)\d+", lambda number: str(first_layer + int(number[0])), own_path)
        is_own = _layer_of(paths.get(address_of(tensor), path)) == _layer_of(path)
        paths[address_of(tensor)] = path if is_own else ""
    return paths


def _layer_of(path: str) -> str:
    found = LAYER.match(path)
    return found[0] if found else ""


class _Tracer:
    def __init__(self, paths: dict[int, str]) -> None:
        self.trace, self._paths, self._sublayer = Trace(), paths, ""

    def cross(self, op: str, arguments: Arguments) -> None:
        """Notes the output that a boundary takes, and which sublayer it starts."""
        if "streams" in arguments:
            streams = arguments["streams"].reduced()
            terms = [] if streams.output is None else [streams.output[:, None], streams.routed]
        else:
            terms = [arguments["updates"]]
        if terms and self._sublayer:
            total = torch.cat(list(tensors_in(terms)), 1).sum(1, dtype=torch.float32)
            self.trace.outputs[self._sublayer].append(total.to(terms[0].dtype).cpu())
        path = self._paths.get(address_of(arguments[BOUNDARIES[op]]), "")
        kind = "attention" if "attention" in path else "feed-forward" if re.search("feed_forward|mlp", path) else ""
        self._sublayer = f"{_layer_of(path)} {kind}" if kind else ""


class _Tuned(Comparison):
    """Every call is checked. So all ranks check the same ones, as they must where the twin is a collective."""

    num_repeats = 0

    def __init__(self, runner: ModelRunner, journal: Journal, bypassed: Collection[str], paths: dict[int, str]) -> None:
        super().__init__(runner.stages.model, runner.device, journal, bypassed, {})
        self.tracer, self._paths, self.place = _Tracer(paths), paths, "the start of a step"

    def on_call(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = super().on_call(op, args, kwargs)
        if op.__name__ in BOUNDARIES:
            self.tracer.cross(op.__name__, bind(op, args, kwargs))
            self.tracer.trace.inputs.append(result[1].to("cpu", copy=True))
        elif op.__name__ == "sample":
            self.tracer.trace.inputs.append(result.to("cpu", copy=True))
        return result

    def place_of(self, arguments: Arguments) -> str | None:
        """The last layer whose weights a call has read."""
        paths = [path for tensor in tensors_in(arguments) if (path := self._paths.get(address_of(tensor)))]
        if layers := [layer for path in paths if (layer := _layer_of(path))]:
            self.place = layers[-1]
        elif paths:
            self.place = "the model's ends"
        return self.place

    def is_due(self, *key: Hashable) -> bool:
        return True


class _Twins(OpWatch):
    def __init__(self, device: torch.device, paths: dict[int, str], tuned: Trace, *, quantize: bool) -> None:
        super().__init__(device)
        self.tracer, self._inputs, self._quantize = _Tracer(paths), iter(tuned.inputs), quantize

    def on_call(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.__name__ == "sample":
            return next(self._inputs).to(self.device, copy=True)
        if op.__name__.startswith("_"):  # a collective of NCCL's
            return op(*args, **kwargs)
        arguments = bind(op, args, kwargs)
        if arguments.get("quantize"):
            arguments["quantize"] = self._quantize
        result = op.twin(**arguments)
        if op.__name__ not in BOUNDARIES:
            return result
        self.tracer.cross(op.__name__, arguments)
        x = next(self._inputs).to(self.device, copy=True)
        if isinstance(result, Advanced):
            return result._replace(x=x, rows=quantize_rows.twin(x, arguments["quantize"]))
        return result[0], x
