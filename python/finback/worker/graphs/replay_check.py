"""After capture, compares a replay of each kind of graph with eager, on other slots and a context beyond top-k."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import msgspec
import numpy as np

from finback.config.window import pages_for
from finback.messages.plans import Admit, Plan, StepResult
from finback.messages.requests import LogprobParams
from finback.scheduler.manual import ManualBatch
from finback.worker.graphs.audit import Audit, CaptureError, addresses_in
from finback.worker.graphs.backends import Backend
from finback.worker.graphs.capture import Capture, Graph, TracedCall, describe
from finback.worker.layout import StageShape, int32s, lay_out
from finback.worker.outputs import StageOutput
from finback.worker.runner import ModelRunner
from finback.worker.stages import Stages

# Past top-k at a compression ratio of 4, so that the indexer has to choose.
CONTEXT_PER_TOP_K, MIN_CONTEXT = 5, 96
PREFILL_TOKENS = 27  # off every usual bucket, so that there is padding


@dataclass(frozen=True)
class _Eager:
    """Stands in for a graph: runs its stage afresh, and insists on the calls that the graph holds."""

    stages: Stages
    shape: StageShape
    graph: Graph

    @property
    def inputs(self) -> Any:
        return self.graph.inputs

    def replay(self, max_context: int) -> StageOutput:
        audit = Audit(describe(self.shape), addresses_in(self.stages.static_tensors()))
        fresh = Capture(Backend(), audit, max_context, traced=True).run(self.stages, self.shape, self.inputs)
        for captured, wanted in zip_longest(self.graph.trace or [], fresh.trace or []):
            if captured != wanted:
                raise CaptureError(
                    describe(self.shape),
                    f"a length-dependent choice was frozen at capture: the graph has {_describe(captured, wanted)} "
                    f"where an eager step at {max_context} tokens of context has {_describe(wanted, captured)}",
                )
        return fresh.outputs


class ReplayCheck:
    """One request: an eager prefix, then a prefill and a decode step that each run both ways.

    Under speculation the decode step drafts and verifies, and its drafts and confidences are compared too.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        config, stride = runner.stages.config, _longest_chunk(runner)
        width = min(config.verify_width, max(runner.context_limit - 1, 1))
        room = runner.context_limit - width
        count = max(1, min(PREFILL_TOKENS, stride, room // 2, *config.cuda_graph_bs_prefill[-1:]))
        count = min(count, config.model.max_rewind or count)  # because the step runs twice
        context = min(max(CONTEXT_PER_TOP_K * config.model.settings.get("index_topk", 0), MIN_CONTEXT), room - count)
        prompt = np.random.default_rng(0).integers(config.model.vocab_size, size=max(context, 0) + count)

        batch = ManualBatch(msgspec.structs.replace(config, cuda_graph_max_seq_len_prefill=None), runner.capacity)
        request = batch.add(prompt.tolist(), LogprobParams(num_top=8))
        counts = [min(stride, context - start) for start in range(0, context, stride)]
        self._prefix = [batch.plan([(request, size)], bucketed=False) for size in counts]
        steps = [(request.length, batch.plan([(request, size)])) for size in (count, width)[: runner.context_limit]]
        (admit,) = (admit for plan in (*self._prefix, *(plan for _, plan in steps)) for admit in plan.admits)
        # Admitting the request again takes it back to where the step began.
        self._compared = [(msgspec.structs.replace(admit, length=start), plan) for start, plan in steps]

    def shapes(self) -> set[StageShape]:
        """The graphs that must be captured with a trace."""
        return {shape for _, plan in self._compared for shape in self._shapes(plan)}

    def run(self, graphs: dict[StageShape, Graph]) -> None:
        for plan in self._prefix:
            self._runner.launch(plan)
        for admit, plan in self._compared:
            self._compare(admit, plan, {shape: graphs[shape] for shape in self._shapes(plan) if shape in graphs})
        self._runner.reset()

    def _compare(self, admit: Admit, plan: Plan, graphs: dict[StageShape, Graph]) -> None:
        runner = self._runner
        kept = [] if runner.stages.speculator is None else [runner.stages.speculator.kept.features]
        before = [features.clone() for features in kept]
        # The graphs go first: after the eager step, the cache would already hold what they failed to write.
        replayed = runner.launch(plan).result()
        if not graphs and runner.stages.pipe is None:  # a pipeline's stages must all take the same steps
            return
        for features, values in zip(kept, before, strict=True):
            features.copy_(values)
        runner.graphs.update({shape: _Eager(runner.stages, shape, graph) for shape, graph in graphs.items()})
        eager = runner.launch(msgspec.structs.replace(plan, admits=[admit])).result()
        runner.graphs.update(graphs)
        if msgspec.msgpack.encode(replayed) != msgspec.msgpack.encode(eager):
            raise CaptureError(
                " or ".join(map(describe, graphs)),
                f"at {plan.max_context} tokens of context its replay gives {_summary(replayed)} "
                f"and eager gives {_summary(eager)}, though both make the same calls",
            )

    def _shapes(self, plan: Plan) -> list[StageShape]:
        layout = lay_out(plan, self._runner.stages.config, self._runner.capacity.max_num_reqs)
        stages = (layout.draft, layout.first, layout.tail)
        return [stage.shape for stage in stages if stage is not None and stage.bucketed]


def _longest_chunk(runner: ModelRunner) -> int:
    config = runner.stages.config
    if not config.model.window:
        return config.chunked_prefill_size
    spare_pages = runner.capacity.num_window_pages - pages_for(config.model.window, config.page_size) - 1
    return max(1, min(config.chunked_prefill_size, spare_pages * config.page_size))


def _summary(result: StepResult) -> str:
    if (runs := result.runs) is None:
        return f"a logprob of {result.output_logprobs[0].logprob}"
    confidences = np.frombuffer(runs.confidences, np.float32).tolist()
    drafts = f"the drafts {int32s(runs.drafts).tolist()}" + (f" at confidences {confidences}" if confidences else "")
    return f"a logprob of {runs.output_logprobs[0][0].logprob} after {drafts}"


def _describe(call: TracedCall | None, other: TracedCall | None) -> str:
    if call is None:
        return "no further call"
    values = [mine for mine, theirs in zip_longest(call.frozen, other.frozen) if mine != theirs] if other else []
    detail = f" with {values[0]}" if values and other and other.name == call.name else ""
    return f"{call.name}{detail} ({call.site})"
