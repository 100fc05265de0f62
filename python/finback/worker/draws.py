"""The logprobs of sampled tokens, under the distribution that they were drawn from.

That is the softmax of the logits after the grammar's mask, the penalties, the bias and the temperature, and before
top-k, top-p and min-p, as in SGLang. The sampler keeps no such logits, so they are rebuilt for the requests that ask.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from finback.messages.plans import Admit
from finback.worker.layout import Layout
from finback.worker.outputs import SamplerOutput
from finback.worker.sampler import divisor, is_adjusted, upload
from finback.worker.scoring import PendingScores, score_tokens
from finback.worker.stages import Stages
from finback_kernels.sampling.masking import mask_logits
from finback_kernels.sampling.tokens import ONE_USE, adjust_logits
from finback_kernels.step.speculation import FIRST_ROW, NUM_ACCEPTED, TOKENS

BLOCK_ROWS = 128  # bounds the memory: adjusting the logits keeps about six copies of them alive


class _Draw(NamedTuple):
    segment: int  # among the sampling segments
    offset: int  # in its run
    admit: Admit


def score_draws(
    draws: SamplerOutput, layout: Layout, scored: Mapping[int, Admit], stages: Stages
) -> tuple[list[int], PendingScores]:
    """Scores the draws of the request rows in `scored`, and names the segment of each.

    The host knows neither where a run lies nor how long it is, so it scores as many rows as the run may have.
    """
    rows, caps = layout.rows[layout.sampling_segments].tolist() if scored else [], layout.caps
    asked = [
        _Draw(index, offset, scored[row])
        for index, row in enumerate(rows)
        if row in scored
        for offset in range(caps[index] if index < len(caps) else 1)
    ]
    parts = [_score(draws, asked[start : start + BLOCK_ROWS], stages) for start in range(0, len(asked), BLOCK_ROWS)]
    segments = [layout.sampling_segments.item(draw.segment) for draw in asked]
    return segments, PendingScores(tuple(block for part in parts for block in part.blocks))


def _score(draws: SamplerOutput, asked: Sequence[_Draw], stages: Stages) -> PendingScores:
    device, samplings = draws.logits.device, [draw.admit.sampling for draw in asked]
    segments, offsets, rows = upload(
        np.array([(draw.segment, draw.offset, draw.admit.row) for draw in asked]), device
    ).T
    sources = segments
    if draws.runs is not None:
        sources = (draws.runs[:, FIRST_ROW].index_select(0, segments) + offsets).clamp(max=len(draws.logits) - 1)
    logits, token_ids = draws.logits.index_select(0, sources), draws.token_ids.index_select(0, sources)
    if not stages.config.return_original_logprob:
        if draws.masks is not None:
            logits = mask_logits(logits, draws.masks.words, draws.masks.indices.index_select(0, sources))
        divisors = np.array([divisor(sampling) for sampling in samplings], np.float32)
        if any(map(is_adjusted, samplings)):
            tables, positions = stages.sampler.tables, draws.tokens.positions.index_select(0, sources)
            counts = tables.tallies.index_select(0, rows) // ONE_USE
            _take_back(counts, draws, segments, offsets)
            logits = adjust_logits(logits, rows, positions, counts, upload(divisors, device), tables)
        elif (divisors != 1).any():
            logits /= upload(divisors, device)[:, None]
    return score_tokens(logits, token_ids, [draw.admit.scoring for draw in asked if draw.admit.scoring])


def _take_back(counts: Tensor, draws: SamplerOutput, segments: Tensor, offsets: Tensor) -> None:
    """The step has tallied its tokens already. A draw saw neither its own nor the later ones of its run."""
    if draws.runs is None:
        token_ids = draws.token_ids.index_select(0, segments)[:, None]
        unseen = token_ids >= 0
    else:
        runs = draws.runs.index_select(0, segments)
        token_ids = runs[:, TOKENS:]
        depths = torch.arange(token_ids.shape[1], device=runs.device)
        unseen = (token_ids >= 0) & (depths >= offsets[:, None]) & (depths <= runs[:, NUM_ACCEPTED, None])
    counts.scatter_add_(1, token_ids.long().clamp(min=0), -unseen.to(counts.dtype))
