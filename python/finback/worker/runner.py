"""Launches plans. Only a step that samples under a grammar waits for the device, and `AsyncOutput.result`."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from finback.config import Config
from finback.config.choices import ChoiceShape
from finback.messages.plans import Admit, Capacity, Plan
from finback.models.kv_cache import KVCache
from finback.models.model import Model
from finback.models.step import EagerHost
from finback.parallel.groups import Ranks
from finback.worker.grammar_manager import GrammarManager
from finback.worker.graphs.calls import map_tensors
from finback.worker.host_cache import HostCache, PendingCopies
from finback.worker.images import ImageEncoder
from finback.worker.layout import Stage, StageLayout, StageShape, StepLayout, lay_out
from finback.worker.logprobs import PendingLogprobs, compute_prompt_logprobs
from finback.worker.output_logprobs import compute_output_logprobs
from finback.worker.outputs import BodyOutput, ModelOutput, SamplerOutput, StageOutput, TokenInfo
from finback.worker.results import AsyncOutput, Mark, PendingVerifyResult, to_host
from finback.worker.sampler import GrammarBitmask
from finback.worker.sizing import context_limit
from finback.worker.stages import Stages
from finback.worker.tables import Tables
from finback_kernels.op import tensors_in
from finback_kernels.step.speculation import TOKENS

Masking = Callable[[Tensor], GrammarBitmask | None]  # gives the masks for a step's logits


class Replayable(Protocol):
    @property
    def inputs(self) -> Any:
        """The static buffers that a tail reads the body's results from."""

    def replay(self, max_context: int) -> StageOutput:
        """The results are valid until the next replay of any graph."""


class ModelRunner:
    """A stage whose bucket has no graph runs eagerly at the bucket's shape."""

    def __init__(self, stages: Stages, capacity: Capacity, kv_cache: KVCache) -> None:
        self.stages = stages
        self.kv_cache = kv_cache
        self.capacity = capacity
        self.device = stages.tables.buffer.device
        self.host_cache = HostCache(kv_cache, capacity, self.device) if capacity.num_host_pages else None
        self.context_limit = context_limit(stages.config, capacity)
        self.graphs: dict[StageShape, Replayable] = {}
        self.step_counts: Counter[str] = Counter()
        self.grammar_manager = GrammarManager(stages)
        self.images = None
        if stages.config.vision and stages.image_vectors is not None and stages.ranks.pipeline.rank == 0:
            self.images = ImageEncoder(stages.config.vision, cast(Any, stages.model).tower, stages.image_vectors)
        self._wants_logprobs: dict[int, Admit] = {}  # by `req_index`

    def launch(self, plan: Plan) -> AsyncOutput:
        if self.host_cache and plan.copies:
            self.host_cache.before_step(plan.copies)
        layout = lay_out(plan, self.stages.config, self.capacity.max_num_reqs)
        if not self.stages.samples:
            return self._pass_on(plan, layout)
        self._admit(plan)
        constrained = self.grammar_manager.apply_to(layout)
        self.stages.tables.apply(plan, layout, constrained=constrained)

        started, drafted = self._begin(plan, layout)
        masking = (
            partial(self.grammar_manager.masks, layout, self.grammar_manager.fetch_drafts(layout))
            if constrained
            else None
        )

        output = self._run_model(plan, layout)
        prompt_logprobs = []
        if isinstance(output, SamplerOutput):
            sampled = output
            if masking is not None:
                segments = self.stages.tables.first.leading(layout.first.shape.num_segments)
                sampled = self.stages.sample(segments, output.logits, output.tokens, masking(output.logits))
        elif isinstance(output, ModelOutput):
            prompt_logprobs = self._prompt_logprobs(plan, layout, output)
            sampled = self._sample(layout, output, masking)
        else:
            sampled = _nothing_sampled()
        copies = self.host_cache.after_step(plan.copies) if self.host_cache and plan.copies else None
        launched = self._report(layout, prompt_logprobs, sampled, copies, started, drafted)
        if plan.pipeline is not None and layout.draft is not None:
            launched = self._draft_ahead(layout.draft, plan.max_context, launched)
        if constrained:
            self.grammar_manager.follow(layout, launched)
        return launched

    def reset(self) -> None:
        """Forgets every request, and all that was written to the pools."""
        if self.host_cache:
            self.host_cache.reset()
        if self.images:
            self.images.forget()
            self.images.num_encoded = 0
        self.kv_cache.zero()
        self.stages.tables.clear()
        self._wants_logprobs.clear()
        self.step_counts.clear()

    def _pass_on(self, plan: Plan, layout: StepLayout) -> AsyncOutput:
        """The step of a pipeline stage before the last."""
        assert self.stages.pipe is not None
        self.stages.tables.apply(plan, layout)
        started, _ = self._begin(plan, layout)
        self._run_model(plan, layout)
        done = Mark(self.device)
        self.stages.pipe.send(layout)
        copies = self.host_cache.after_step(plan.copies) if self.host_cache and plan.copies else None
        return AsyncOutput.of_times(started, done, copies)

    def _begin(self, plan: Plan, layout: StepLayout) -> tuple[Mark, Mark]:
        """Gets the drafts, and what the pipeline stage before sends. Returns when the step and the model start."""
        speculator = self.stages.speculator
        if plan.pipeline is not None and self.stages.pipe is not None:
            if speculator is not None and layout.draft_depth:
                speculator.restore(plan.pipeline.proposals)
            self.stages.pipe.receive(layout)
        started = Mark(self.device)
        if plan.pipeline is not None or layout.draft is None or speculator is None:
            return started, started
        self._run(layout.draft, plan.max_context)
        if plan.num_cut_drafts:
            num_kept = int(layout.caps.sum()) - len(layout.caps) - plan.num_cut_drafts
            speculator.cut(len(layout.caps), num_kept, plan.calibration)
        return started, Mark(self.device)

    def _run_model(self, plan: Plan, layout: StepLayout) -> StageOutput:
        if self.images:
            self.images.prepare(plan, layout.first)
        output = self._run(layout.first, plan.max_context)
        if not isinstance(output, BodyOutput):
            return output
        if layout.tail is None:
            self.step_counts["tail_skipped"] += 1
            return None
        return self._run(layout.tail, plan.max_context, output.carried)

    def _draft_ahead(self, draft: StageLayout, max_context: int, launched: AsyncOutput) -> AsyncOutput:
        """A pipeline drafts for its requests' next step. That comes last, since a graph ends the logits' life."""
        assert self.stages.speculator is not None
        self._run(draft, min(max_context + self.stages.config.verify_width, self.context_limit))
        proposals = to_host(self.stages.speculator.proposals[: int(draft.starts[-1])])
        return replace(launched, proposals=proposals, drafted=launched.done, done=Mark(self.device))

    def _admit(self, plan: Plan) -> None:
        self.stages.sampler.admit(plan.admits)
        self.grammar_manager.admit(plan.admits)
        for admit in plan.admits:
            if admit.logprob_params is None:
                self._wants_logprobs.pop(admit.req_index, None)
            else:
                self._wants_logprobs[admit.req_index] = admit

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

    def _sample(self, layout: StepLayout, output: ModelOutput, masking: Masking | None) -> SamplerOutput:
        if not len(layout.sampling_segments):
            return _nothing_sampled()
        segments = self.stages.tables.sampling.leading(len(layout.sampling_segments))
        sources = self.stages.tables.sampling_sources[: len(layout.sampling_sources)]
        hidden, tokens = output.hidden.index_select(0, sources), output.tokens.select(sources)
        logits = self.stages.model.logits(hidden)
        return self.stages.sample(segments, logits, tokens, None if masking is None else masking(logits))

    def _report(
        self,
        layout: StepLayout,
        prompt_logprobs: list[PendingLogprobs],
        sampled: SamplerOutput,
        copies: PendingCopies | None,
        started: Mark,
        drafted: Mark,
    ) -> AsyncOutput:
        """Queues the copies to the host."""
        sampling, num_decodes, pending_runs = layout.sampling_segments, len(layout.caps), None
        segments, logprobs = compute_output_logprobs(sampled, layout, self._wants_logprobs, self.stages)
        token_ids, runs = sampled.token_ids, sampled.runs
        on_host = to_host((token_ids if runs is None else runs)[: len(sampling)])
        if num_decodes and (speculator := self.stages.speculator) is not None:
            proposals = to_host(speculator.proposals[:num_decodes]) if layout.draft_depth else None
            pending_runs = PendingVerifyResult(
                on_host[:num_decodes], proposals, layout.draft_depth, speculator.has_confidences
            )
        first_ids = on_host if runs is None else on_host[:, TOKENS]
        return AsyncOutput(
            len(layout.req_indices),
            sampling,
            first_ids,
            segments,
            logprobs,
            prompt_logprobs,
            pending_runs,
            started,
            drafted,
            Mark(self.device),
            copies,
        )

    def _prompt_logprobs(self, plan: Plan, layout: StepLayout, output: ModelOutput) -> list[PendingLogprobs]:
        pending = []
        for asked in plan.prompt_logprobs:
            req_index, origin = int(layout.req_indices[asked.segment]), int(layout.final_origins[asked.segment])
            span = slice(origin + asked.start, origin + asked.stop)
            ring = self.stages.tables.requests.token_ring[req_index]
            next_ids = self.stages.unmarked(ring.index_select(0, (output.tokens.positions[span] + 1) % len(ring)))
            logprob_params = self._wants_logprobs[req_index].logprob_params
            assert logprob_params is not None
            pending.append(
                compute_prompt_logprobs(self.stages.model.logits, output.hidden[span], next_ids, logprob_params)
            )
        return pending


def _nothing_sampled() -> SamplerOutput:
    nothing = torch.empty(0, dtype=torch.int32)
    return SamplerOutput(TokenInfo(nothing), torch.empty(0, 0), nothing)


def make_runner(config: Config, model: Model, capacity: Capacity, device: torch.device, ranks: Ranks) -> ModelRunner:
    """Allocates the pools and tables."""
    num_window_pages = capacity.num_window_pages + 1 if config.model.window else 0
    cache = KVCache.allocate(
        model.declare_cache, config.page_size, capacity.num_pages + 1, num_window_pages, device, ChoiceShape.of(config)
    )
    return ModelRunner(
        Stages.create(config, model, cache.tensors, Tables(config, capacity, device), ranks, cache.choices),
        capacity,
        cache,
    )
