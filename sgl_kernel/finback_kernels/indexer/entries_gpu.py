"""The indexer: scores, then selection, for as many rows at a time as the scratch memory holds.

`max_context` sets the scratch's row length and nothing else: every kernel reads its rows' lengths on the device.
"""

import torch
import triton
from torch import Tensor

from finback_kernels import providers
from finback_kernels.formats import Records
from finback_kernels.indexer import indexer_hopper as hopper
from finback_kernels.indexer import indexer_portable as portable
from finback_kernels.indexer import scaled_scores
from finback_kernels.indexer.entries import OWN_TOP_K, Candidates, Queries, Sequences
from finback_kernels.indexer.indexer_pass import TILE, Pass, config_of
from finback_kernels.indexer.top_k_providers import propose
from finback_kernels.libraries import mqa_logits
from finback_kernels.libraries.entries import MQA_LOGITS

SCRATCH_BYTES = 336 * 2**20  # one pass for 64 rows at a context of 2^20, or for the first 8,192 of a prompt


def rows_per_pass(num_tokens: int, row_bytes: int, block_rows: int) -> int:
    """All tokens or, if that takes too much, an even share of them, in whole blocks where one fits."""
    most = SCRATCH_BYTES // row_bytes
    if num_tokens <= most:
        return num_tokens
    unit = block_rows if most >= block_rows else 1
    num_passes = triton.cdiv(num_tokens, most // unit * unit)
    return triton.cdiv(num_tokens, num_passes * unit) * unit


def _scratch(num_rows: int, widths: tuple[int, int], device: torch.device) -> tuple[Tensor, Tensor]:
    """Cut from a block of one size, since the allocator would keep a block of each size that a growing context took."""
    block = torch.empty(SCRATCH_BYTES // 4, dtype=torch.float32, device=device)
    scores, maxima = block[: num_rows * sum(widths)].split([num_rows * width for width in widths])
    return scores.view(num_rows, -1), maxima.view(num_rows, -1)


def select_entries(
    max_context: int,
    queries: Queries,
    keys: Records,
    sequences: Sequences,
    candidates: Candidates | None,
    out: Tensor,
    provider: str = OWN_TOP_K,
) -> None:
    assert out.is_contiguous() and queries.values.stride(1) == queries.head_weights.stride(1) == 1
    config = config_of(queries, sequences, candidates, out.shape[1])
    chosen = providers.choose("select_entries", out.device, config, sequences.decoding)
    scorer = {hopper.SCORES: hopper, scaled_scores.NAME: scaled_scores, MQA_LOGITS: mqa_logits}.get(chosen, portable)
    selector = portable if chosen == providers.TRITON else hopper
    max_columns = max(max_context // config.ratio, 1)
    if config.within:
        max_columns = min(max_columns, config.num_blocks * config.block_size)
    num_columns = triton.cdiv(max_columns, TILE) * TILE
    widths = num_columns, num_columns // config.group
    num_rows = rows_per_pass(len(out), 4 * sum(widths) + scorer.row_bytes(config), config.block_rows)
    scores, maxima = _scratch(num_rows, widths, out.device)
    blocks = candidates.blocks if candidates else out  # unused without candidates
    if provider != OWN_TOP_K:  # their kernels first bin the scores as float16, so a power of two brings them into range
        queries = queries._replace(head_weights=queries.head_weights * (1 / 64))
    for first in range(0, len(out), num_rows):
        rows = Pass(config, sequences, blocks, scores[: len(out) - first], maxima, first)
        scorer.score(rows, queries, keys)
        if provider == OWN_TOP_K:
            selector.select(rows, out)
        else:
            lengths = portable.count_columns(rows)
            portable.select(rows, out, propose(provider, rows.scores, lengths, max(config.padded_top_k, 16)))
