"""Launches plans. Only a step that samples under a grammar waits for the device, and `Launched.result`."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from finback.config import Config
from finback.messages.plans import Admit, Capacity, Plan
from finback.models.kv_cache import KVCache
from finback.models.model import Model
from finback.models.step import EagerHost
from finback.parallel.groups import Ranks
from finback.worker.constraints import Constraints
from finback.worker.draws import score_draws
from finback.worker.graphs.calls import map_tensors
from finback.worker.host_cache import HostCache, PendingCopies
from finback.worker.layout import Layout, Shape, Stage, StageLayout, lay_out
from finback.worker.outputs import BodyOutput, ModelOutput, SamplerOutput, StageOutput, TokenInfo
from finback.worker.results import Launched, PendingRuns, mark_progress, to_host
from finback.worker.sampler import Masks
from finback.worker.scoring import PendingScores, score_prompt
from finback.worker.sizing import context_limit
from finback.worker.stages import Stages
from finback.worker.tables import Tables
from finback_kernels.op import tensors_in
from finback_kernels.step.speculation import TOKENS

Masking = Callable[[Tensor], Masks | None]  # gives the masks for a step's logits


class Replayable(Protocol):
    @property
    def inputs(self) -> Any:
        """The static buffers that a tail reads the body's results from."""

    def replay(self, max_context: int) -> StageOutput:
        """The results are valid until the next replay of any graph."""


class Runner:
    """A stage whose bucket has no graph runs eagerly at the bucket's shape."""

    def __init__(self, stages: Stages, capacity: Capacity, kv_cache: KVCache) -> None:
        self.stages = stages
        self.kv_cache = kv_cache
        self.capacity = capacity
        self.device = stages.tables.buffer.device
        self.host_cache = HostCache(kv_cache, capacity, self.device) if capacity.num_host_pages else None
        self.context_limit = context_limit(stages.config, capacity)
        self.graphs: dict[Shape, Replayable] = {}
        self.step_counts: Counter[str] = Counter()
        self.constraints = Constraints(stages)
        self._scored: dict[int, Admit] = {}  # the requests that want logprobs, by row

    def launch(self, plan: Plan) -> Launched:
        if self.host_cache and plan.copies:
            self.host_cache.before_step(plan.copies)
        layout = lay_out(plan, self.stages.config, self.capacity.num_rows)
        self._admit(plan)
        constrained = self.constraints.apply_to(layout)
        self.stages.tables.apply(plan, layout, constrained=constrained)

        if layout.draft is not None:
            self._run(layout.draft, plan.max_context)
        if plan.num_cut_drafts and (speculator := self.stages.speculator) is not None:
            speculator.cut(len(layout.caps), int(layout.caps.sum()) - len(layout.caps) - plan.num_cut_drafts)
        masking = (
            partial(self.constraints.masks, layout, self.constraints.fetch_drafts(layout)) if constrained else None
        )

        output = self._run(layout.first, plan.max_context)
        if isinstance(output, BodyOutput) and layout.tail is not None:
            output = self._run(layout.tail, plan.max_context, output.carried)
        prompt_scores = []
        if isinstance(output, SamplerOutput):
            draws = output
            if masking is not None:
                segments = self.stages.tables.first.leading(layout.first.shape.num_segments)
                draws = self.stages.sample(segments, output.logits, output.tokens, masking(output.logits))
        elif isinstance(output, ModelOutput):
            prompt_scores = self._score_prompts(plan, layout, output)
            draws = self._sample(layout, output, masking)
        else:
            self.step_counts["tail_skipped"] += 1
            draws = _nothing_drawn()
        copies = self.host_cache.after_step(plan.copies) if self.host_cache and plan.copies else None
        launched = self._report(layout, prompt_scores, draws, copies)
        if constrained:
            self.constraints.follow(layout, launched)
        return launched

    def reset(self) -> None:
        """Forgets every request, and all that was written to the pools."""
        if self.host_cache:
            self.host_cache.reset()
        self.kv_cache.zero()
        self.stages.tables.clear()
        self._scored.clear()
        self.step_counts.clear()

    def _admit(self, plan: Plan) -> None:
        self.stages.sampler.admit(plan.admits)
        self.constraints.admit(plan.admits)
        for admit in plan.admits:
            if admit.scoring is None:
                self._scored.pop(admit.row, None)
            else:
                self._scored[admit.row] = admit

    def _run(self, layout: StageLayout, max_context: int, carried: Any = ()) -> StageOutput:
        shape = layout.shape
        graph = self.graphs.get(shape) if layout.bucketed else None
        self.step_counts[f"{shape.stage.value}_{'eager' if graph is None else 'graph'}"] += 1
        if layout.bucketed and not shape.stage.breaks:
            max_context = self.context_limit
        sources = self.stages.tables.tail_sources[: shape.num_tokens]
        if graph is None:
            carried = map_tensors(lambda result: result.index_select(0, sources), carried)
            return self.stages.run(shape, EagerHost(max_context), carried)
        if shape.stage is Stage.TAIL:
            for result, buffer in zip(tensors_in(carried), tensors_in(graph.inputs), strict=True):
                torch.index_select(result, 0, sources, out=buffer)
        return graph.replay(max_context)

    def _sample(self, layout: Layout, output: ModelOutput, masking: Masking | None) -> SamplerOutput:
        if not len(layout.sampling_segments):
            return _nothing_drawn()
        segments = self.stages.tables.sampling.leading(len(layout.sampling_segments))
        sources = self.stages.tables.sampling_sources[: len(layout.sampling_sources)]
        hidden, tokens = output.hidden.index_select(0, sources), output.tokens.select(sources)
        logits = self.stages.model.logits(hidden)
        return self.stages.sample(segments, logits, tokens, None if masking is None else masking(logits))

    def _report(
        self, layout: Layout, prompt_scores: list[PendingScores], draws: SamplerOutput, copies: PendingCopies | None
    ) -> Launched:
        """Queues the copies to the host."""
        sampling, num_decodes, pending_runs = layout.sampling_segments, len(layout.caps), None
        scored, scores = score_draws(draws, layout, self._scored, self.stages)
        token_ids, runs = draws.token_ids, draws.runs
        on_host = to_host((token_ids if runs is None else runs)[: len(sampling)])
        if num_decodes and (speculator := self.stages.speculator) is not None:
            proposals = to_host(speculator.proposals[:num_decodes])
            pending_runs = PendingRuns(on_host[:num_decodes], proposals, speculator.has_confidences)
        first_ids = on_host if runs is None else on_host[:, TOKENS]
        done = mark_progress(self.device)
        return Launched(
            len(layout.rows), sampling, first_ids, scored, scores, prompt_scores, pending_runs, done, copies
        )

    def _score_prompts(self, plan: Plan, layout: Layout, output: ModelOutput) -> list[PendingScores]:
        pending = []
        for asked in plan.prompt_scores:
            row, origin = int(layout.rows[asked.segment]), int(layout.final_origins[asked.segment])
            span = slice(origin + asked.start, origin + asked.stop)
            ring = self.stages.tables.requests.token_ring[row]
            next_ids = ring.index_select(0, (output.tokens.positions[span] + 1) % len(ring))
            scoring = self._scored[row].scoring
            assert scoring is not None
            pending.append(score_prompt(self.stages.model.logits, output.hidden[span], next_ids, scoring))
        return pending


def _nothing_drawn() -> SamplerOutput:
    nothing = torch.empty(0, dtype=torch.int32)
    return SamplerOutput(TokenInfo(nothing), torch.empty(0, 0), nothing)


def make_runner(config: Config, model: Model, capacity: Capacity, device: torch.device, ranks: Ranks) -> Runner:
    """Allocates the pools and tables."""
    num_window_pages = capacity.num_window_pages + 1 if config.model.window else 0
    cache = KVCache.allocate(model.declare_cache, config.page_size, capacity.num_pages + 1, num_window_pages, device)
    return Runner(Stages.create(config, model, cache.tensors, Tables(config, capacity, device), ranks), capacity, cache)
