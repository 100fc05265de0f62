"""Captures the graph of every bucket and gives them to the runner."""

import time
from dataclasses import dataclass, field, replace
from typing import Any

from tqdm import tqdm

from finback.worker.graphs.audit import Audit, addresses_in
from finback.worker.graphs.backends import CudaGraphs
from finback.worker.graphs.calls import map_tensors
from finback.worker.graphs.capture import Capture, Graph, describe
from finback.worker.graphs.recorder import Recorder
from finback.worker.graphs.replay_check import ReplayCheck
from finback.worker.layout import Stage, StageShape
from finback.worker.outputs import BodyOutput
from finback.worker.runner import ModelRunner


@dataclass(frozen=True)
class Captured:
    graphs: dict[StageShape, Graph] = field(default_factory=dict)
    memory_bytes: int = 0
    seconds: float = 0.0  # with the comparison against eager
    stages: dict[str, dict[str, float]] = field(default_factory=dict)  # the `seconds` and `bytes` that each added


def capture_buckets(runner: ModelRunner, *, quiet: bool, pool: Any = None) -> Captured:
    """The tables must hold only padding, as they do afterwards."""
    shapes = _bucket_shapes(runner)
    if not shapes:
        return Captured()
    started = time.perf_counter()
    backend = CudaGraphs(pool) if runner.device.type == "cuda" else Recorder()
    static_addresses = addresses_in(runner.stages.static_tensors())
    check = ReplayCheck(runner)
    traced = check.shapes()

    graphs: dict[StageShape, Graph] = {}
    tail_buffers = None
    last_shapes = {shape.stage: shape for shape in shapes}
    stages: dict[str, dict[str, float]] = {}
    stage_started, memory_bytes = started, 0
    for shape in tqdm(shapes, desc="Capturing graphs", unit="graph", disable=quiet):
        inputs = ()
        if shape.stage is Stage.TAIL:
            if tail_buffers is None:
                tail_buffers = _carry_buffers(graphs[shapes[0]], shape.num_tokens)
            inputs = _leading(tail_buffers, shape.num_tokens)
        max_context = 1 if shape.stage.breaks else runner.context_limit
        capture = Capture(backend, Audit(describe(shape), static_addresses), max_context, traced=shape in traced)
        graphs[shape] = capture.run(runner.stages, shape, inputs)
        if shape == last_shapes[shape.stage]:
            before, memory_bytes, now = memory_bytes, backend.memory_bytes(), time.perf_counter()
            stages[shape.stage.value] = {"seconds": now - stage_started, "bytes": max(0, memory_bytes - before)}
            stage_started = now

    runner.graphs.update(graphs)
    check.run(graphs)
    return Captured(graphs, memory_bytes, time.perf_counter() - started, stages)


def _carry_buffers(body: Graph, num_tokens: int) -> Any:
    assert isinstance(body.outputs, BodyOutput)
    return map_tensors(lambda result: result.new_zeros(num_tokens, *result.shape[1:]), body.outputs.carried)


def _leading(buffers: Any, num_tokens: int) -> Any:
    return map_tensors(lambda buffer: buffer[:num_tokens], buffers)


def _bucket_shapes(runner: ModelRunner) -> list[StageShape]:
    """Largest first, so that the rest fit in the memory that the first has put in the pool."""
    config, max_num_reqs = runner.stages.config, runner.capacity.max_num_reqs
    buckets = {
        Stage.PREFILL: config.cuda_graph_bs_prefill,
        Stage.TAIL: config.cuda_graph_bs_tail if config.cuda_graph_bs_prefill else (),
        Stage.DECODE: config.decode_buckets,
    }
    shapes = [
        StageShape.of_bucket(stage, size, config, max_num_reqs)
        for stage, sizes in buckets.items()
        for size in reversed(sizes)
    ]
    if config.speculation and config.speculation.graphed and runner.stages.samples:
        shapes += [
            replace(StageShape.of_bucket(Stage.DRAFT, size, config, max_num_reqs), draft_depth=depth)
            for size in reversed(config.cuda_graph_bs_decode)
            for depth in reversed(config.speculation.depths(size))
        ]
    return shapes
