"""The device work of a step. It reads nothing but the tables, so the same code runs eagerly and under capture."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from finback.config import Config
from finback.messages.plans import IMAGE_MARK
from finback.models.choice_log import ChoiceLog
from finback.models.kv_cache import ModelCache
from finback.models.model import Model
from finback.models.step import Host, Step, StepImages
from finback.parallel.collectives import from_lead
from finback.parallel.geometry import DpGeometry
from finback.parallel.groups import ALONE, Ranks
from finback.worker.images import empty_vectors
from finback.worker.layout import Stage, StageShape
from finback.worker.outputs import BodyOutput, ModelOutput, SamplerOutput, StageOutput, TokenInfo
from finback.worker.pipeline import Pipe
from finback.worker.sampler import GrammarBitmask, Sampler
from finback.worker.speculation import Speculator
from finback.worker.tables import Segments, Tables
from finback_kernels.step.segments import advance_lengths, append_tokens, expand_segments


@dataclass(frozen=True)
class Stages:
    config: Config
    model: Model
    cache: ModelCache
    tables: Tables
    sampler: Sampler
    ranks: Ranks = ALONE
    speculator: Speculator | None = None  # on the last pipeline stage
    pipe: Pipe | None = None
    choices: ChoiceLog | None = None
    image_vectors: Tensor | None = None  # [T, D], with a vision model. Only the rows of a step's images count

    @classmethod
    def create(
        cls,
        config: Config,
        model: Model,
        cache: ModelCache,
        tables: Tables,
        ranks: Ranks,
        choices: ChoiceLog | None = None,
    ) -> "Stages":
        device, samples = tables.buffer.device, ranks.pipeline.is_last
        sampler = Sampler(len(tables.anchors) - 1 if samples else 0, config.model.vocab_size, device)
        speculator = None
        if config.speculation and samples:
            speculator = Speculator.create(config, model, tables, sampler, ranks.attention)
        pipe = Pipe.create(config, model, ranks, device) if config.pp_size > 1 else None
        vectors = empty_vectors(config, device, has_tower=ranks.pipeline.rank == 0) if config.vision else None
        return cls(config, model, cache, tables, sampler, ranks, speculator, pipe, choices, vectors)

    @property
    def samples(self) -> bool:
        """False on a pipeline stage before the last."""
        return self.ranks.pipeline.is_last

    def run(self, shape: StageShape, host: Host, carried: Any = ()) -> StageOutput:
        """`carried` is for a tail: its tokens' part of the body's output."""
        if shape.stage is Stage.DRAFT:
            assert self.speculator is not None
            self.speculator.draft(shape, host, self.cache)
            return None
        is_body = shape.stage is Stage.PREFILL and self.config.enable_decoder_swa_bounded_replay
        step = self._begin(shape, host, self.tables.body_floors if is_body else self.tables.final_floors)
        if self.image_vectors is not None and shape.stage is not Stage.DECODE:
            images = StepImages((step.token_ids == IMAGE_MARK)[:, None], self.image_vectors[: shape.num_tokens])
            step = replace(step, token_ids=self.unmarked(step.token_ids), images=images)
        if self.pipe is not None:
            step = replace(step, received=self.pipe.inlet.tensors(shape), outgoing=self.pipe.outlet.tensors(shape))
        if shape.stage is not Stage.TAIL:
            carried = self.model.body(step, self.cache)
        if is_body:
            return BodyOutput(carried)
        if self.pipe is not None and not self.samples:
            if self.pipe.outlet.tail is not None:
                self.model.tail(step, self.cache, carried)
            return None
        final = self._tail(step, carried)
        if shape.stage is Stage.DECODE:
            segments = self.tables.decoded.leading(shape.num_segments)
            return self.sample(segments, self.model.logits(final.hidden), final.tokens)
        return final

    def sample(
        self, segments: Segments, logits: Tensor, tokens: TokenInfo, masks: GrammarBitmask | None = None
    ) -> SamplerOutput:
        """Draws the token after each of `tokens`, and commits it.

        The lead's draw is the group's, so that no difference in a rank's logits or state can part their sequences.
        """
        if self.speculator is not None:
            return self.speculator.verify(segments, logits, tokens, masks)
        req_indices, positions = segments.req_indices, tokens.positions
        token_ids = from_lead(self.sampler.sample(logits, req_indices, positions, masks=masks), self.ranks.attention)
        append_tokens(self.tables.requests, req_indices, token_ids)
        return SamplerOutput(tokens, logits, token_ids, masks)

    def unmarked(self, token_ids: Tensor) -> Tensor:
        """Ids from the token ring as the prompt has them."""
        vision = self.config.vision
        return token_ids if vision is None else token_ids.masked_fill(token_ids == IMAGE_MARK, vision.image_token_id)

    def static_tensors(self) -> Any:
        """What outlives a step, as a tree."""
        optional = self.speculator, self.pipe, self.choices, self.image_vectors
        return self.model, self.cache, self.tables.buffer, self.sampler.tables, self.ranks, optional

    def _tail(self, step: Step, carried: Any) -> ModelOutput:
        if self.speculator is None:
            return ModelOutput(self.model.tail(step, self.cache, carried), TokenInfo(step.positions))
        return self.speculator.tail(step, self.cache, carried)

    def _begin(self, shape: StageShape, host: Host, floors: Tensor) -> Step:
        requests = self.tables.requests
        segments = self.tables.tail if shape.stage is Stage.TAIL else self.tables.first
        req_indices, starts = segments.leading(shape.num_segments)
        if shape.stage is not Stage.TAIL:
            advance_lengths(requests.lengths, req_indices, starts)
        page_size = self.config.page_size
        inputs = expand_segments(
            requests, floors, req_indices, starts, shape.num_tokens, self.config.model.history, page_size
        )
        return Step(
            **inputs._asdict(),
            segment_starts=starts,
            page_table=requests.pages,
            window_table=requests.window_pages,
            page_size=page_size,
            decoding=shape.stage is Stage.DECODE,
            host=host,
            dp=DpGeometry(shape.dp_counts),
            top_k_provider=self.config.dsa_topk_backend,
            choices=self.choices and self.choices.begin(inputs.slots, inputs.positions),
        )
