"""What the indexer's two sets of kernels share: the config, and a pass over some of the rows.

A row's scores are stored by column, and -inf past the end, with the maximum of each group of columns.
A column is an entry or, in a row that is limited to its candidate blocks, a place in the run of those blocks.
"""

import math
from typing import NamedTuple

import triton
from torch import Tensor

from finback_kernels.indexer.entries import Candidates, Queries, Sequences

TILE = 128  # columns scored at a time
GROUP = 8  # columns under one maximum
BLOCK_ROWS = 64  # a pass has a multiple of this many rows, if it has room for that


class IndexerConfig(NamedTuple):
    """What the kernels are compiled for."""

    num_heads: int
    width: int
    num_angles: int
    fp8: bool  # queries and keys are Q8R, not Q4I
    ratio: int
    per_page: int  # entries
    top_k: int
    num_blocks: int  # candidate blocks
    block_size: int
    choose: bool
    within: bool
    unscored: int  # a row of at most this many columns needs no scores
    unnarrowed: int  # and one of at most this many is searched whole
    group: int
    tile: int
    block_rows: int
    padded_heads: int
    padded_width: int
    padded_top_k: int


def config_of(queries: Queries, sequences: Sequences, candidates: Candidates | None, top_k: int) -> IndexerConfig:
    num_heads = queries.head_weights.shape[1]
    width = queries.values.shape[1] // num_heads
    num_blocks, block_size = (candidates.blocks.shape[1], candidates.block_size) if candidates else (0, 0)
    choose = candidates is not None and candidates.choose
    group = math.gcd(GROUP, block_size) if choose else GROUP
    return IndexerConfig(
        num_heads=num_heads,
        width=width,
        num_angles=queries.rope.shape[2],
        fp8=queries.format.is_fp8,
        ratio=sequences.ratio,
        per_page=sequences.page_size // sequences.ratio,
        top_k=top_k,
        num_blocks=num_blocks,
        block_size=block_size,
        choose=choose,
        within=candidates is not None and not choose,
        unscored=min(top_k, num_blocks * block_size) if choose else top_k,
        unnarrowed=2 * top_k * group,
        group=group,
        tile=TILE,
        block_rows=BLOCK_ROWS,
        padded_heads=max(triton.next_power_of_2(num_heads), 16),
        padded_width=triton.next_power_of_2(width),
        padded_top_k=triton.next_power_of_2(top_k),
    )


class Pass(NamedTuple):
    """The rows that are scored and selected together."""

    config: IndexerConfig
    sequences: Sequences
    blocks: Tensor
    scores: Tensor  # [rows, columns], in whole tiles
    maxima: Tensor  # [rows, groups]
    first_token: int

    @property
    def tables(self) -> tuple[Tensor, ...]:
        return self.sequences.positions, self.sequences.req_indices, self.sequences.page_table

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.sequences.page_table.stride(0), self.first_token, self.scores.shape[1] // TILE
