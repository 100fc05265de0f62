"""The logprobs of sampled tokens, under the distribution that they were drawn from.

That is the softmax of the logits after the grammar's mask, the penalties, the bias and the temperature, and before
top-k, top-p and min-p, as in SGLang. The sampler keeps no such logits, so they are rebuilt for the requests that ask.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from finback.messages.plans import Admit, SegmentKind
from finback.messages.requests import Extras
from finback.worker.extras import Asker, ChoiceReader, PendingExtras, kept_tokens
from finback.worker.layout import StepLayout
from finback.worker.logprobs import PendingLogprobs, gather_logprobs
from finback.worker.outputs import SamplerOutput
from finback.worker.sampler import divisor, is_adjusted, upload
from finback.worker.stages import Stages
from finback_kernels.sampling.masking import mask_logits
from finback_kernels.sampling.tokens import ONE_USE, adjust_logits
from finback_kernels.step.speculation import FIRST_ROW, NUM_ACCEPTED, TOKENS

BLOCK_TOKENS = 128  # bounds the memory: adjusting the logits keeps about six copies of them alive
EXTRAS_BLOCK_TOKENS = 64  # and sorting them twice as many


class _Sample(NamedTuple):
    segment: int  # among the sampling segments
    offset: int  # in its run
    admit: Admit

    @property
    def extras(self) -> Extras | None:
        return self.admit.logprob_params.extras if self.admit.logprob_params else None


class _Places(NamedTuple):
    """Of some samples, on the device."""

    segments: Tensor
    offsets: Tensor
    req_indices: Tensor
    sources: Tensor  # their rows of the logits

    @classmethod
    def of(cls, sampled: SamplerOutput, asked: Sequence[_Sample]) -> "_Places":
        places = np.array([(sample.segment, sample.offset, sample.admit.req_index) for sample in asked], np.int32)
        segments, offsets, req_indices = upload(np.ascontiguousarray(places.T), sampled.logits.device)
        sources = segments
        if sampled.runs is not None:
            first_rows = sampled.runs[:, FIRST_ROW].index_select(0, segments)
            sources = (first_rows + offsets).clamp(max=len(sampled.logits) - 1)
        return cls(segments, offsets, req_indices, sources)


def compute_output_logprobs(
    sampled: SamplerOutput, layout: StepLayout, wanted: Mapping[int, Admit], stages: Stages
) -> tuple[list[int], PendingLogprobs]:
    """The logprobs of the requests whose indices are in `wanted`, and the segment of each.

    The host knows neither where a run lies nor how long it is, so it takes as many tokens as the run may have.
    """
    req_indices, caps = layout.req_indices[layout.sampling_segments].tolist() if wanted else [], layout.caps
    asked = [
        _Sample(index, offset, wanted[req_index])
        for index, req_index in enumerate(req_indices)
        if req_index in wanted
        for offset in range(caps[index] if index < len(caps) else 1)
    ]
    plain, extended = ([sample for sample in asked if (sample.extras is None) == lacks] for lacks in (True, False))
    # Adjusted logits round differently, so a block has them for all of its samples or for none.
    plain, extended = (sorted(samples, key=_is_adjusted) for samples in (plain, extended))
    parts = [_compute_block(sampled, block, stages) for block in _blocks(plain, BLOCK_TOKENS)]
    parts += [_compute_with_extras(sampled, block, layout, stages) for block in _blocks(extended, EXTRAS_BLOCK_TOKENS)]
    segments = [layout.sampling_segments.item(sample.segment) for sample in plain + extended]
    return segments, PendingLogprobs(tuple(block for part in parts for block in part.blocks))


def _is_adjusted(sample: _Sample) -> bool:
    return is_adjusted(sample.admit.sampling)


def _blocks(samples: Sequence[_Sample], size: int) -> Iterator[Sequence[_Sample]]:
    for _, run in groupby(samples, _is_adjusted):
        alike = list(run)
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def _compute_block(sampled: SamplerOutput, asked: Sequence[_Sample], stages: Stages) -> PendingLogprobs:
    """Logits are copied only if a mask or a penalty changes them."""
    places, samplings = _Places.of(sampled, asked), [sample.admit.sampling for sample in asked]
    sources = places.sources
    logprob_params = [sample.admit.logprob_params for sample in asked if sample.admit.logprob_params]
    if stages.config.return_original_logprob:
        return gather_logprobs(sampled.logits, sampled.token_ids, logprob_params, sources)
    divisors, adjusts = [divisor(sampling) for sampling in samplings], _is_adjusted(asked[0])
    if sampled.masks is None and not adjusts:
        return gather_logprobs(sampled.logits, sampled.token_ids, logprob_params, sources, divisors)

    token_ids = sampled.token_ids.index_select(0, sources)
    if not adjusts:
        return gather_logprobs(_masked_logits(sampled, sources), token_ids, logprob_params, temperatures=divisors)
    return gather_logprobs(_adjusted_logits(sampled, places, divisors, stages), token_ids, logprob_params)


def _compute_with_extras(
    sampled: SamplerOutput, asked: Sequence[_Sample], layout: StepLayout, stages: Stages
) -> PendingLogprobs:
    logprobs = _compute_block(sampled, asked, stages)
    if stages.ranks.attention.rank:  # only a group's lead answers
        return logprobs
    ends_prefill = layout.kinds[layout.sampling_segments] == SegmentKind.LAST_CHUNK
    askers = [
        Asker(sample.admit, sample.extras, bool(ends_prefill[sample.segment]) and not sample.admit.output_ids)
        for sample in asked
        if sample.extras is not None
    ]
    places, kept, experts, entries = _Places.of(sampled, asked), None, None, None
    if any(asker.extras.kept_ids for asker in askers):
        logits = _adjusted_logits(sampled, places, [divisor(asker.admit.sampling) for asker in askers], stages)
        token_ids = sampled.token_ids.index_select(0, places.sources)
        kept = kept_tokens(logits, token_ids, places.req_indices, stages.sampler.tables)
    if stages.choices is not None:
        positions = sampled.tokens.positions.index_select(0, places.sources)
        reader = ChoiceReader(stages.choices, stages.tables.requests.pages, places.req_indices, positions)
        experts, entries = reader.experts(askers), reader.entries(askers)
    return PendingLogprobs((PendingExtras(logprobs, askers, kept, experts, entries),))


def _masked_logits(sampled: SamplerOutput, sources: Tensor) -> Tensor:
    logits = sampled.logits.index_select(0, sources)
    if sampled.masks is None:
        return logits
    return mask_logits(logits, sampled.masks.words, sampled.masks.indices.index_select(0, sources))


def _adjusted_logits(sampled: SamplerOutput, places: _Places, divisors: list[float], stages: Stages) -> Tensor:
    """As top-k, top-p and min-p saw them."""
    logits, tables = _masked_logits(sampled, places.sources), stages.sampler.tables
    positions = sampled.tokens.positions.index_select(0, places.sources)
    counts = tables.tallies.index_select(0, places.req_indices) // ONE_USE
    _take_back(counts, sampled, places.segments, places.offsets)
    temperatures = upload(np.array(divisors, np.float32), logits.device)
    return adjust_logits(logits, places.req_indices, positions, counts, temperatures, tables)


def _take_back(counts: Tensor, sampled: SamplerOutput, segments: Tensor, offsets: Tensor) -> None:
    """The step has tallied its tokens already. A sample saw neither its own nor the later ones of its run."""
    if sampled.runs is None:
        token_ids = sampled.token_ids.index_select(0, segments)[:, None]
        unseen = token_ids >= 0
    else:
        runs = sampled.runs.index_select(0, segments)
        token_ids = runs[:, TOKENS:]
        depths = torch.arange(token_ids.shape[1], device=runs.device)
        unseen = (token_ids >= 0) & (depths >= offsets[:, None]) & (depths <= runs[:, NUM_ACCEPTED, None])
    counts.scatter_add_(1, token_ids.long().clamp(min=0), -unseen.to(counts.dtype))
