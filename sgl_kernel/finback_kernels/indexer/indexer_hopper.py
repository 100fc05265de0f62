"""Launches the indexer's Hopper kernels."""

from typing import NamedTuple

import triton
from torch import Tensor

from finback_kernels.formats import Records
from finback_kernels.gpu import nvrtc
from finback_kernels.gpu.arguments import Pointer
from finback_kernels.indexer.entries import Queries, Sequences
from finback_kernels.indexer.indexer_pass import GROUP, TILE, IndexerConfig, Pass

SCORES, SELECT = "indexer_scores.cu", "indexer_select.cu"
ROW_BLOCKS = 3  # of `score_rows` on an SM
RUN_WARPGROUPS = 3
RUN_HEADS = 1024  # in a block of `score_runs`: 136 KB of shared memory
LEAST_RUN = 3  # rows
MAX_LISTED = 4096  # the selection keeps two lists in static shared memory

# A verify step's runs are short and each has its own keys, so sharing pays only for long contexts, and it is a launch.
LEAST_VERIFY_ROWS, LEAST_VERIFY_ENTRIES = 16, 49_152


class PassStruct(NamedTuple):
    """`Pass` in `indexer_pass.cuh`."""

    positions: Tensor
    req_indices: Tensor
    page_table: Tensor
    blocks: Tensor
    scores: Tensor
    maxima: Tensor
    table_stride: int
    first_token: int
    num_rows: int
    score_stride: int


class Sharing(NamedTuple):
    """In `indexer_scores.cu`."""

    queries: Pointer
    least_visible: int


class Inputs(NamedTuple):
    """In `indexer_query.cuh`."""

    values: Tensor
    head_weights: Tensor
    rope: Tensor
    basis: Pointer
    value_stride: int
    weight_stride: int


def fits(config: IndexerConfig) -> bool:
    return (
        config.width == 128
        and config.num_heads in (32, 64)
        and config.num_angles % 4 == config.per_page % 4 == 0
        and max(config.top_k, config.num_blocks) <= MAX_LISTED
        and (config.num_blocks == 0 or (config.num_blocks > 1 and config.block_size == GROUP))
    )


def row_bytes(config: IndexerConfig) -> int:
    """What `score` allocates for a row: a `Query`."""
    return config.num_heads * 136 + 16


def _row_constants(config: IndexerConfig) -> dict[str, int]:
    return {"RATIO": config.ratio, "PER_PAGE": config.per_page, "WITHIN": config.within}


def _struct(rows: Pass) -> PassStruct:
    sequences = rows.sequences
    return PassStruct(
        positions=sequences.positions,
        req_indices=sequences.req_indices,
        page_table=sequences.page_table,
        blocks=rows.blocks,
        scores=rows.scores,
        maxima=rows.maxima,
        table_stride=sequences.page_table.stride(0),
        first_token=rows.first_token,
        num_rows=rows.scores.shape[0],
        score_stride=rows.scores.shape[1],
    )


def _may_share(config: IndexerConfig, sequences: Sequences) -> bool:
    least_rows = max(LEAST_RUN * (len(sequences.segment_starts) - 1), LEAST_VERIFY_ROWS)
    return not sequences.decoding or (not config.within and len(sequences.positions) >= least_rows)


def _row_grid(rows: Pass, num_sms: int) -> tuple[int, int]:
    """A wave, and more if the rows may be long, since one group of 128 may hold all that `score_runs` leaves."""
    num_groups, num_tiles = triton.cdiv(len(rows.scores), 128), rows.scores.shape[1] // TILE
    wave = ROW_BLOCKS * num_sms
    return max(wave // num_groups, min(num_tiles // 2, num_sms), 1), num_groups


def _run_grid(rows: Pass, block_rows: int, num_sms: int) -> tuple[int, int]:
    """Divides the tiles of each block of rows so as to fill one to four waves best."""
    num_blocks = triton.cdiv(len(rows.scores), block_rows)
    num_rounds = triton.cdiv(rows.scores.shape[1], TILE * RUN_WARPGROUPS)

    def duration(splits: int) -> float:
        """A lone wave cannot even out the rows' lengths, and loading the queries takes half a round."""
        num_waves = triton.cdiv(num_blocks * splits, num_sms)
        return max(num_waves, 1.25) * (triton.cdiv(num_rounds, splits) + 0.5)

    waves = (1,) if rows.sequences.decoding else (1, 2, 3, 4)  # a decode graph's bound says nothing of the lengths
    choices = (min(max(count * num_sms // num_blocks, 1), num_rounds) for count in waves)
    return min(choices, key=duration), num_blocks


def score(rows: Pass, queries: Queries, keys: Records) -> None:
    config, num_rows = rows.config, len(rows.scores)
    assert queries.values.stride(0) % 8 == 0 and queries.rope.is_contiguous()
    assert not any(vectors.data_ptr() % 16 for vectors in (queries.values, queries.rope, *keys))
    block_rows, num_sms = RUN_HEADS // config.num_heads, nvrtc.num_sms(keys.codes.device)
    shared_bytes = block_rows * (config.num_heads * 132 + 16)
    constants = _row_constants(config) | {
        "NUM_BLOCKS": config.num_blocks * config.within,
        "HEADS": config.num_heads,
        "ANGLES": config.num_angles,
        "FP8": config.fp8,
        "BASIS": queries.basis is not None,
        "UNSCORED": config.unscored,
        "ROW_BLOCKS": ROW_BLOCKS,
        "LEAST_RUN": LEAST_RUN,
        "WARPGROUPS": RUN_WARPGROUPS,
        "BLOCK_ROWS": block_rows,
        "SHARED_BYTES": shared_bytes,
    }
    prepared = keys.codes.new_empty(num_rows, row_bytes(config)) if _may_share(config, rows.sequences) else None
    sharing = Sharing(queries=prepared, least_visible=LEAST_VERIFY_ENTRIES if rows.sequences.decoding else 0)
    common = _struct(rows), keys, sharing
    inputs = Inputs(
        values=queries.values,
        head_weights=queries.head_weights,
        rope=queries.rope,
        basis=queries.basis,
        value_stride=queries.values.stride(0),
        weight_stride=queries.head_weights.stride(0),
    )
    grid = _row_grid(rows, num_sms)
    nvrtc.load_kernel(SCORES, "score_rows", **constants).launch(grid, 128, 0, *common, inputs)
    if prepared is not None:
        grid = _run_grid(rows, block_rows, num_sms)
        nvrtc.load_kernel(SCORES, "score_runs", **constants).launch(grid, 128 * RUN_WARPGROUPS, shared_bytes, *common)


def select(rows: Pass, out: Tensor) -> None:
    config, num_rows = rows.config, len(rows.scores)
    threads = 512 if rows.sequences.decoding else 256  # a decode step waits for one row, a prefill for many
    sizes = {"NUM_BLOCKS": config.num_blocks, "TOP_K": config.top_k, "CHOOSE": config.choose, "THREADS": threads}
    nvrtc.load_kernel(SELECT, "select_best", **_row_constants(config), **sizes).launch(
        (num_rows, 1 + config.choose), threads, 0, _struct(rows), out
    )
