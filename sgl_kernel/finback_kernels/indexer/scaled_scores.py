"""The indexer's scores for Blackwell, whose tensor cores multiply Q4I's codes and scales as they lie.

A row has programs to itself. Keys are on M and heads on N, so a thread sums the heads of its own key, in float32 as the
twin does.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from finback_kernels.formats import Records
from finback_kernels.gpu import cards
from finback_kernels.gpu.common import inverse_of_power, launch_options, pdl_wait_and_trigger, q8_scale
from finback_kernels.gpu.e4m3 import as_operand, to_e4m3
from finback_kernels.gpu.pairs import encode_q4i, from_e8m0, load_angles, split_pairs, turn
from finback_kernels.indexer.entries import Queries
from finback_kernels.indexer.indexer_pass import TILE, IndexerConfig, Pass
from finback_kernels.indexer.indexer_scores import LEAST_SCORE, NO_SCORE, change_basis, column_slots, count_columns

NAME = "scaled_scores"
# Triton 3.8 fails to compile a scaled product whose sums start from zero. This changes no sum but 0, and the ReLU
# restores that.
_NEARLY_ZERO = tl.constexpr(-(2.0**-126))
_PROGRAMS_PER_SM = 8
_TILES_PER_PROGRAM, _MOST_EVEN_SPLITS = 128, 16  # so that one long row among many short ones is still split


class Packed(NamedTuple):
    """Rotated and quantised queries. A Q8R head's scale is in its weight, and its block scales are 1."""

    codes: Tensor  # [rows, heads, bytes]
    scales: Tensor  # [rows, heads, width / 32] E8M0
    weights: Tensor  # [rows, heads] float32


@triton.jit(do_not_specialize=["first_token"])
def pack_queries_kernel(
    values: tl.tensor,
    head_weights: tl.tensor,
    rope: tl.tensor,
    basis: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    weights: tl.tensor,
    value_stride: int,
    weight_stride: int,
    first_token: int,
    G: tl.constexpr,
) -> None:
    token, head = first_token + tl.program_id(0).to(tl.int64), tl.arange(0, G.num_heads)[:, None]
    own = tl.program_id(0) * G.num_heads + head
    pdl_wait_and_trigger()
    x = tl.load(values + token * value_stride + head * G.width + tl.arange(0, G.width)[None, :]).to(tl.float32)
    weight = tl.load(head_weights + token * weight_stride + head)
    cos, sin = load_angles(rope + token * 2 * G.num_angles, G.width, G.width, G.num_angles)
    even, odd = split_pairs(x)
    even, odd = turn(even, odd, cos, sin)
    if basis is not None:
        even, odd = split_pairs(change_basis(tl.interleave(even, odd), basis))
    if G.fp8:
        x = tl.interleave(even, odd)
        scale = q8_scale(tl.max(tl.abs(x), 1, keep_dims=True))
        row_codes, weight = to_e4m3(x * inverse_of_power(scale)).to(tl.uint8, bitcast=True), weight * scale
        row_scales = tl.full([G.num_heads, G.width // 32], 127, tl.uint8)
    else:
        row_codes, row_scales = encode_q4i(even, odd)
    tl.store(scales + own * row_scales.shape[1] + tl.arange(0, row_scales.shape[1])[None, :], row_scales)
    tl.store(codes + own * row_codes.shape[1] + tl.arange(0, row_codes.shape[1])[None, :], row_codes)
    tl.store(weights + own, weight)


@triton.jit
def _load_rows(table: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(table + rows.to(tl.int64)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])


@triton.jit
def _load_vectors(codes: tl.tensor, scales: tl.tensor, rows: tl.tensor, G: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Codes and block scales. Q8R has none, so its codes stand in for them."""
    if G.fp8:
        own_codes = _load_rows(codes, rows, G.width)
        own_scales = own_codes
    else:
        own_codes, own_scales = _load_rows(codes, rows, G.width // 2), _load_rows(scales, rows, G.width // 32)
    return own_codes, own_scales


@triton.jit
def _positive_products(left: tl.tuple, right: tl.tuple, G: tl.constexpr) -> tl.tensor:
    if G.fp8:
        products = tl.dot(as_operand(left[0]), as_operand(right[0]).T)
    else:
        start = tl.full([left[0].shape[0], right[0].shape[0]], _NEARLY_ZERO, tl.float32)
        products = tl.dot_scaled(left[0], left[1], "e2m1", right[0].T, right[1], "e2m1", start, fast_math=True)
    return tl.maximum(products, 0.0)


@triton.jit
def store_tile(
    sums: tl.tensor, scores: tl.tensor, maxima: tl.tensor, tile: tl.tensor, is_visible: tl.tensor, G: tl.constexpr
) -> None:
    """`tile` counts through all the rows. The selection takes neither NaN nor -0."""
    GROUPS: tl.constexpr = G.tile // G.group
    score = tl.where(is_visible, tl.where(sums > LEAST_SCORE, sums + 0.0, LEAST_SCORE), NO_SCORE)
    tl.store(scores + tile * G.tile + tl.arange(0, G.tile), score)
    tl.store(maxima + tile * GROUPS + tl.arange(0, GROUPS), tl.max(tl.reshape(score, [GROUPS, G.group]), 1))


@triton.jit(do_not_specialize=["positions", "req_indices", "table_stride", "first_token", "num_tiles"])
def scaled_scores_kernel(
    query_codes: tl.tensor,
    query_scales: tl.tensor,
    head_weights: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    positions: tl.tensor,
    req_indices: tl.tensor,
    page_table: tl.tensor,
    blocks: tl.tensor,
    scores: tl.tensor,
    maxima: tl.tensor,
    served: tl.tensor,
    table_stride: int,
    first_token: int,
    num_tiles: int,
    G: tl.constexpr,
) -> None:
    KEYS: tl.constexpr = G.tile
    row, token = tl.program_id(0), first_token + tl.program_id(0).to(tl.int64)
    pdl_wait_and_trigger()
    num_visible = (tl.load(positions + token) + 1) // G.ratio
    num_columns = count_columns(num_visible, G)
    if served is not None:
        num_columns = tl.where(tl.load(served + row) == 0, num_columns, 0)
    if (num_columns <= G.unscored) | (tl.program_id(1) * KEYS >= num_columns):
        return
    pages, heads = page_table + tl.load(req_indices + token).to(tl.int64) * table_stride, tl.arange(0, G.num_heads)
    query = _load_vectors(query_codes, query_scales, row * G.num_heads + heads, G)
    weights = tl.load(head_weights + row * G.num_heads + heads)
    for tile in tl.range(tl.program_id(1), tl.cdiv(num_columns, KEYS), tl.num_programs(1)):
        column = tile * KEYS + tl.arange(0, KEYS)
        slots = column_slots(column, column < num_columns, num_visible, blocks + token * G.num_blocks, pages, G)
        sums = tl.sum(_positive_products(_load_vectors(codes, scales, slots, G), query, G) * weights[None, :], 1)
        if G.fp8:
            sums *= from_e8m0(tl.load(scales + slots))
        store_tile(sums, scores, maxima, row * num_tiles + tile, column < num_columns, G)


def row_bytes(config: IndexerConfig) -> int:
    """What `pack` allocates for a row."""
    return config.num_heads * (config.width + config.width // 32 + 4)


def pack(rows: Pass, queries: Queries, keys: Records) -> Packed:
    config, weights = rows.config, rows.scores.new_empty(len(rows.scores), rows.config.num_heads)
    codes, scales = (keys.codes.new_empty(*weights.shape, size) for size in (keys.codes.shape[1], config.width // 32))
    strides = queries.values.stride(0), queries.head_weights.stride(0)
    pack_queries_kernel[(len(weights),)](
        *queries[:4], codes, scales, weights, *strides, rows.first_token, config, **launch_options()
    )
    return Packed(codes, scales, weights)


def score(rows: Pass, queries: Queries, keys: Records) -> None:
    score_packed(rows, pack(rows, queries, keys), keys)


def score_packed(rows: Pass, packed: Packed, keys: Records, served: Tensor | None = None) -> None:
    """Leaves out the rows for which `served` is not 0."""
    scaled_scores_kernel[grid_of(rows)](
        *(*packed, *keys, *rows.tables, rows.blocks, rows.scores, rows.maxima, served, *rows.sizes, rows.config),
        num_stages=7 if rows.config.within else 5,  # two tiles are in flight at each step: block, page, keys
        **launch_options(),
    )


def grid_of(rows: Pass) -> tuple[int, int]:
    """The rows, and the programs that take a row's tiles in turn."""
    (num_rows, num_columns), num_sms = rows.scores.shape, cards.card_of(rows.scores.device).num_sms
    least = min(triton.cdiv(num_columns, TILE * _TILES_PER_PROGRAM), _MOST_EVEN_SPLITS)
    return num_rows, min(max(_PROGRAMS_PER_SM * num_sms // num_rows, least), num_columns // TILE)
