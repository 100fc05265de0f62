"""Launches the indexer's Triton kernels, which serve every GPU and shape, and check the providers' proposals."""

import torch
import triton
from torch import Tensor

from finback_kernels.formats import Records
from finback_kernels.gpu import cards
from finback_kernels.gpu.common import launch_options
from finback_kernels.gpu.e4m3 import has_e4m3
from finback_kernels.indexer.entries import Queries
from finback_kernels.indexer.indexer_pass import TILE, IndexerConfig, Pass
from finback_kernels.indexer.indexer_scores import score_blocks_kernel, score_rows_kernel
from finback_kernels.indexer.indexer_select import count_columns_kernel, select_kernel

SELECT_BLOCK = 2048
SELECT_REGISTERS = 64

# Grids. A program with no tile to score ends at once, but its launch still takes time.
ROW_PROGRAMS_PER_SM = 8  # two waves
MAX_PROGRAMS_PER_ROW = 264
BLOCK_PROGRAMS = 8192


def _query_dtype(config: IndexerConfig) -> torch.dtype:
    return torch.float8_e4m3fn if config.fp8 and has_e4m3() else torch.bfloat16


def row_bytes(config: IndexerConfig) -> int:
    """The most that `score` or `select` allocates for a row."""
    query_bytes = config.num_heads * (config.padded_width * _query_dtype(config).itemsize + 4)
    return max(query_bytes, 4 * config.padded_top_k * (1 + config.group))


def score(rows: Pass, queries: Queries, keys: Records) -> None:
    config, num_rows, num_tiles = rows.config, len(rows.scores), rows.scores.shape[1] // TILE
    num_blocks, may_share = triton.cdiv(num_rows, config.block_rows), not rows.sequences.decoding
    weights = rows.scores.new_empty(num_blocks, config.num_heads, config.block_rows)
    shared = weights.new_empty(*weights.shape, config.padded_width, dtype=_query_dtype(config)), weights
    least = min(triton.cdiv(num_tiles, 128), 16)  # so that one long row among many short ones is still split
    num_sms = cards.card_of(rows.scores.device).num_sms
    num_splits = max(ROW_PROGRAMS_PER_SM * num_sms // num_rows, least)
    score_rows_kernel[(num_rows, min(num_splits, MAX_PROGRAMS_PER_ROW, num_tiles))](
        *queries[:4],
        *keys,
        *rows.tables,
        rows.blocks,
        rows.scores,
        rows.maxima,
        *shared,
        queries.values.stride(0),
        queries.head_weights.stride(0),
        *rows.sizes,
        int(may_share),
        config,
        **launch_options(),
    )
    if may_share:
        score_blocks_kernel[(min(num_tiles, triton.cdiv(BLOCK_PROGRAMS, num_blocks)), num_blocks)](
            *keys, *rows.tables, rows.scores, rows.maxima, *shared, *rows.sizes, num_rows, config, **launch_options()
        )


def count_columns(rows: Pass) -> Tensor:
    positions = rows.sequences.positions[rows.first_token :]
    lengths = positions.new_empty(len(rows.scores))
    count_columns_kernel[(len(lengths),)](positions, lengths, rows.config, num_warps=1, **launch_options())
    return lengths


def select(rows: Pass, out: Tensor, proposed: Tensor | None = None) -> None:
    config = rows.config
    best_groups = out.new_empty(len(rows.scores), config.padded_top_k)  # of a long row, and then their scores
    select_kernel[(len(rows.scores), 1 + config.choose)](
        *rows.tables,
        rows.blocks,
        rows.scores,
        rows.maxima,
        best_groups,
        rows.scores.new_empty(*best_groups.shape, config.group),
        proposed,
        out,
        *rows.sizes,
        config,
        0 if proposed is None else proposed.shape[1],
        SELECT_BLOCK,
        num_warps=8,
        maxnreg=SELECT_REGISTERS,
        **launch_options(),
    )
