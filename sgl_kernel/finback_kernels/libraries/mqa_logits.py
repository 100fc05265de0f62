"""A prefill's indexer scores, by DeepGEMM, which shares each tile of keys among many rows.

The library wants one run of keys, whose length the host must bound. So it serves the request that has the middle of the
pass's work, whose keys are copied out of their pages, and `scaled_scores` serves the other rows. As on SGLang's
Blackwell path, it sums the heads in BF16, which can swap entries whose scores are within a hundredth of the k-th.
"""

import torch
import triton
import triton.language as tl

from finback_kernels.formats import Records
from finback_kernels.gpu.common import launch_options, pdl_wait_and_trigger
from finback_kernels.indexer import scaled_scores
from finback_kernels.indexer.entries import Queries
from finback_kernels.indexer.indexer_pass import TILE, Pass
from finback_kernels.indexer.scaled_scores import store_tile
from finback_kernels.libraries import entries

_BLOCK_ROWS = 1024
row_bytes = scaled_scores.row_bytes


@triton.jit
def _columns(positions: tl.tensor, row: tl.tensor, num_rows: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """0 for a row that needs no scores, or is limited to its candidate blocks."""
    num_visible = (tl.load(positions + row, row < num_rows, -1) + 1) // G.ratio
    is_open = num_visible > G.unscored
    if G.within:
        is_open &= num_visible <= G.num_blocks * G.block_size
    return tl.where(is_open, num_visible, 0)


@triton.jit(do_not_specialize=["positions", "req_indices", "num_rows"])
def _choose_request_kernel(
    positions: tl.tensor,
    req_indices: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    chosen: tl.tensor,
    num_rows: int,
    G: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes each row's range of keys, which is empty for other requests, and the request with its number of keys."""
    lane = tl.arange(0, BLOCK)
    total, so_far, middle, longest = tl.zeros([], tl.int64), tl.zeros([], tl.int64), 0, 0
    pdl_wait_and_trigger()
    for first in range(0, num_rows, BLOCK):
        total += tl.sum(_columns(positions, first + lane, num_rows, G))
    for first in range(0, num_rows, BLOCK):
        work = _columns(positions, first + lane, num_rows, G)
        middle += tl.sum((2 * (so_far + tl.cumsum(work, 0)) < total).to(tl.int32))
        so_far += tl.sum(work)
    request = tl.load(req_indices + middle)
    for first in range(0, num_rows, BLOCK):
        row = first + lane
        is_own = tl.load(req_indices + row, row < num_rows, -1) == request
        end = tl.where(is_own, _columns(positions, row, num_rows, G), 0)
        tl.store(starts + row, 0, row < num_rows)
        tl.store(ends + row, end, row < num_rows)
        longest = tl.maximum(longest, tl.max(end))
    tl.store(chosen, request)
    tl.store(chosen + 1, longest)


@triton.jit(do_not_specialize=["table_stride"])
def _gather_keys_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    page_table: tl.tensor,
    chosen: tl.tensor,
    out_codes: tl.tensor,
    out_scales: tl.tensor,
    table_stride: int,
    BYTES: tl.constexpr,
    G: tl.constexpr,
) -> None:
    """A key's four scales are one word, in which a Q8R key's only scale is repeated."""
    entry, byte = tl.program_id(0) * G.tile + tl.arange(0, G.tile), tl.arange(0, BYTES)[None, :]
    pdl_wait_and_trigger()
    pages, is_used = page_table + tl.load(chosen).to(tl.int64) * table_stride, entry < tl.load(chosen + 1)
    slots = tl.load(pages + entry // G.per_page, is_used, 0).to(tl.int64) * G.per_page + entry % G.per_page
    keys = tl.load(codes + slots[:, None] * BYTES + byte, is_used[:, None])
    tl.store(out_codes + entry[:, None] * BYTES + byte, keys, is_used[:, None])
    words = tl.load(scales + slots, is_used).to(tl.int32)
    tl.store(out_scales + entry, words * 0x01010101 if G.fp8 else words, is_used)


@triton.jit(do_not_specialize=["num_tiles"])
def _widen_logits_kernel(
    logits: tl.tensor,
    ends: tl.tensor,
    scores: tl.tensor,
    maxima: tl.tensor,
    logit_stride: int,
    num_tiles: int,
    G: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    pdl_wait_and_trigger()
    end = tl.load(ends + row)
    for tile in tl.range(tl.program_id(1), tl.cdiv(end, G.tile), tl.num_programs(1), loop_unroll_factor=4):
        column = tile * G.tile + tl.arange(0, G.tile)
        sums = tl.load(logits + row * logit_stride + column).to(tl.float32)
        store_tile(sums, scores, maxima, row * num_tiles + tile, column < end, G)


def score(rows: Pass, queries: Queries, keys: Records) -> None:
    config, (num_rows, num_columns), options = rows.config, rows.scores.shape, launch_options()
    positions, req_indices, page_table = rows.tables
    starts, ends, chosen = (positions.new_empty(size) for size in (num_rows, num_rows, 2))
    own = positions[rows.first_token :], req_indices[rows.first_token :]
    _choose_request_kernel[(1,)](*own, starts, ends, chosen, num_rows, config, _BLOCK_ROWS, **options)
    key_codes, key_scales = keys.codes.new_empty(num_columns, keys.codes.shape[1]), positions.new_empty(num_columns)
    _gather_keys_kernel[(num_columns // TILE,)](
        *(keys.codes, keys.scales if config.fp8 else keys.scales.view(torch.int32), page_table, chosen),
        *(key_codes, key_scales, page_table.stride(0), key_codes.shape[1], config),
        **options,
    )
    packed, code_type = scaled_scores.pack(rows, queries, keys), torch.float8_e4m3fn if config.fp8 else torch.int8
    logits = entries.load(entries.MQA_LOGITS).fp8_fp4_mqa_logits(
        (packed.codes.view(code_type), packed.scales.view(torch.int32)[..., 0]),
        (key_codes.view(code_type), key_scales),
        *(packed.weights.bfloat16(), starts, ends, num_columns),
    )
    _widen_logits_kernel[scaled_scores.grid_of(rows)](
        logits, ends, rows.scores, rows.maxima, logits.stride(0), num_columns // TILE, config, num_warps=1, **options
    )
    scaled_scores.score_packed(rows, packed, keys, served=ends)
