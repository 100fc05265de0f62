"""Block-scaled products on weights as released, for cards without tiles.

Weights are the left operand, so that a few tokens waste little of the instruction. Blackwell multiplies the codes and
their E8M0 scales natively, and elsewhere they are widened to BF16. A SwiGLU's tile takes gate and up rows in turn.
Programs take only the tiles that have tokens. When those are too few to fill the card, K is cut: each part goes to
memory as float32, and a second kernel adds the parts in order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from finback_kernels.formats import Format, Matrix, Rows
from finback_kernels.gemm.tilings import Lists
from finback_kernels.gpu import cards
from finback_kernels.gpu.common import TRUSTS_TCGEN05, launch_options, pdl_wait_and_trigger, round_bf16
from finback_kernels.gpu.e4m3 import from_e4m3
from finback_kernels.gpu.pairs import from_e8m0

NAME = "scaled_gemm"
_FEW_TOKENS = 16
_MAX_SPLITS, _MIN_STEPS = 16, 2  # of K, and in each part
_PROGRAMS_PER_SM = 2


class Tile(NamedTuple):
    rows: int  # of the weight
    tokens: int
    depth: int
    warps: int
    stages: int


# By the most tokens that a weight has on average. The native instruction needs 128 rows, and a thread must load
# four scales or more, or the loop waits for them in every step.
_NATIVE_TILES = {_FEW_TOKENS: Tile(128, 16, 256, 4, 3), 64: Tile(128, 64, 128, 4, 4), 2**31: Tile(128, 128, 256, 8, 3)}
_WIDENED_TILES = {_FEW_TOKENS: Tile(128, 16, 128, 4, 3), 2**31: Tile(128, 64, 64, 4, 3)}  # measured on an H100


class Sources(NamedTuple):
    """Under MegaMoE, the output's rows go to the ranks whose tokens they are: so many to each, in turn."""

    distances: Tensor | None = None  # as in `Peers`
    num_rows: int = 0


class GemmConfig(NamedTuple):
    """What the kernels are compiled for."""

    batch: int
    padded_batch: int
    width: int  # of the output
    halves: int  # weight rows for each output: 2 under a SwiGLU
    limit: float
    num_inputs: int
    packing: int  # values in a byte of the weight
    pairs_per_row: int
    native: bool
    rows: int
    tokens: int
    depth: int


@triton.jit
def _count_tiles(counts: tl.tensor, num_tokens: tl.tensor, G: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each weight's tokens, and its tiles of them."""
    weights = tl.arange(0, G.padded_batch)
    if counts is None:
        sizes = tl.where(weights < G.batch, num_tokens, 0)
    else:
        sizes = tl.load(counts + weights, weights < G.batch, 0)
    return sizes, tl.cdiv(sizes, G.tokens)


@triton.jit
def _find_tile(
    tile: tl.tensor, sizes: tl.tensor, num_tiles: tl.tensor, pairs: tl.tensor, num_tokens: tl.tensor, G: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's weight, its rows of the output, and which of those are live. The others repeat the last."""
    is_before = tl.cumsum(num_tiles, 0) <= tile
    index = tl.sum(is_before.to(tl.int32))
    count = tl.sum(tl.where(tl.arange(0, G.padded_batch) == index, sizes, 0))
    tokens = (tile - tl.sum(tl.where(is_before, num_tiles, 0))) * G.tokens + tl.arange(0, G.tokens)
    own, index = tl.minimum(tokens, count - 1), index.to(tl.int64)
    out_rows = own * G.batch + index if pairs is None else tl.load(pairs + index * num_tokens + own).to(tl.int64)
    return index, out_rows, tokens < count


@triton.jit
def _load_step(starts: tl.tensor, step: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Bytes of the rows that begin at `starts`, with zeros past their end."""
    columns = (step * BLOCK + tl.arange(0, BLOCK))[None, :]
    pointers = starts[:, None] + columns
    return tl.load(pointers) if WIDTH % BLOCK == 0 else tl.load(pointers, columns < WIDTH, 0)


@triton.jit
def _multiply(codes: tl.tensor, scales: tl.tensor, x: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """This program's part of K, as [tokens, rows]. The arguments point to the rows' starts."""
    K: tl.constexpr = G.num_inputs
    STEPS: tl.constexpr = (K + G.depth - 1) // G.depth
    FORMAT: tl.constexpr = "e2m1" if G.packing == 2 else "e4m3"
    part, num_parts = tl.program_id(2), tl.num_programs(2)
    sums = tl.full([G.rows, G.tokens], 0.0, tl.float32)
    for step in range(part * STEPS // num_parts, (part + 1) * STEPS // num_parts):
        weights = _load_step(codes, step, K // G.packing, G.depth // G.packing)
        exponents, inputs = _load_step(scales, step, K // 32, G.depth // 32), _load_step(x, step, K, G.depth)
        if G.native:
            ones = tl.full([G.tokens, G.depth // 32], 127, tl.uint8)  # without scales on both sides, Triton widens
            sums = tl.dot_scaled(weights, exponents, FORMAT, inputs.T, ones, "e4m3", sums, fast_math=True)
        elif G.packing == 2:
            inputs = from_e4m3(inputs).to(tl.bfloat16)
            sums = tl.dot_scaled(weights, exponents, FORMAT, inputs.T, None, "bf16", sums, fast_math=True)
        else:  # Triton would widen E4M3 through float16, with a slow instruction that older cards lack
            blocks = from_e4m3(weights).reshape(G.rows, G.depth // 32, 32) * from_e8m0(exponents)[:, :, None]
            sums = tl.dot(blocks.reshape(G.rows, G.depth).to(tl.bfloat16), from_e4m3(inputs).to(tl.bfloat16).T, sums)
    return sums.T


@triton.jit
def _store(
    sums: tl.tensor,
    out: tl.tensor,
    distances: tl.tensor,
    source_rows: tl.tensor,
    x_scales: tl.tensor,
    factors: tl.tensor,
    out_rows: tl.tensor,
    live: tl.tensor,
    G: tl.constexpr,
) -> None:
    sums *= tl.load(x_scales + out_rows // G.pairs_per_row)[:, None]
    if G.halves == 2:
        gate, up = tl.split(round_bf16(sums).reshape(G.tokens, G.rows // 2, 2))
        gate = tl.minimum(gate, G.limit)
        sums = gate * tl.sigmoid(gate) * tl.minimum(tl.maximum(up, -G.limit), G.limit)
        if factors is not None:
            sums *= tl.load(factors + out_rows)[:, None]
    outputs = tl.program_id(1) * sums.shape[1] + tl.arange(0, sums.shape[1])
    starts = out_rows * G.width
    if distances is not None:  # in bytes, between buffers that begin on pages
        starts = tl.load(distances + out_rows // source_rows) // 256 * 128 + out_rows % source_rows * G.width
    tl.store(out + starts[:, None] + outputs, sums, live[:, None] & (outputs < G.width))


@triton.jit
def _part_cells(out_rows: tl.tensor, part: tl.tensor, num_parts: tl.tensor, G: tl.constexpr) -> tl.tensor:
    starts = ((out_rows * num_parts + part) * tl.num_programs(1) + tl.program_id(1)) * G.rows
    return starts[:, None] + tl.arange(0, G.rows)


@triton.jit(do_not_specialize=["num_tokens", "source_rows"])
def scaled_gemm_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    out: tl.tensor,
    distances: tl.tensor,
    source_rows: tl.tensor,
    parts: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    factors: tl.tensor,
    num_tokens: tl.tensor,
    G: tl.constexpr,
) -> None:
    place = tl.program_id(1) * G.rows + tl.arange(0, G.rows)
    own_rows = tl.minimum(place // G.halves, G.width - 1) + place % G.halves * G.width
    pdl_wait_and_trigger()
    sizes, num_tiles = _count_tiles(counts, num_tokens, G)
    tile = tl.program_id(0)
    while tile < tl.sum(num_tiles):
        index, out_rows, live = _find_tile(tile, sizes, num_tiles, pairs, num_tokens, G)
        rows = index * (G.halves * G.width) + own_rows
        weights, exponents = codes + rows * (G.num_inputs // G.packing), scales + rows * (G.num_inputs // 32)
        sums = _multiply(weights, exponents, x + out_rows // G.pairs_per_row * G.num_inputs, G)
        if tl.num_programs(2) > 1:
            tl.store(parts + _part_cells(out_rows, tl.program_id(2), tl.num_programs(2), G), sums, live[:, None])
        else:
            _store(sums, out, distances, source_rows, x_scales, factors, out_rows, live, G)
        tile += tl.num_programs(0)


@triton.jit(do_not_specialize=["num_tokens", "source_rows", "num_parts"])
def add_parts_kernel(
    x_scales: tl.tensor,
    out: tl.tensor,
    distances: tl.tensor,
    source_rows: tl.tensor,
    parts: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    factors: tl.tensor,
    num_tokens: tl.tensor,
    num_parts: tl.tensor,
    G: tl.constexpr,
) -> None:
    pdl_wait_and_trigger()
    sizes, num_tiles = _count_tiles(counts, num_tokens, G)
    tile = tl.program_id(0)
    while tile < tl.sum(num_tiles):
        _, out_rows, live = _find_tile(tile, sizes, num_tiles, pairs, num_tokens, G)
        sums = tl.full([G.tokens, G.rows], 0.0, tl.float32)
        for part in tl.range(num_parts, loop_unroll_factor=4):
            sums += tl.load(parts + _part_cells(out_rows, part, num_parts, G), live[:, None], 0.0)
        _store(sums, out, distances, source_rows, x_scales, factors, out_rows, live, G)
        tile += tl.num_programs(0)


def fits(weight: Matrix) -> bool:
    """Its scales must be E8M0."""
    return weight.scales.dtype == torch.uint8 and weight.format is not Format.Q4C


def is_native(card: cards.Card) -> bool:
    return card.capability[0] == 10 and TRUSTS_TCGEN05


def scaled_gemm(
    x: Rows, weight: Matrix, out: Tensor, lists: Lists | None, limit: float | None, sources: Sources | None = None
) -> None:
    """See `gemm.linear_gpu.gemm`."""
    card, batch, halves = cards.card_of(out.device), len(weight.data), 1 if limit is None else 2
    num_tokens = len(x.values) if lists is None else len(lists.factors)
    num_rows = num_tokens * batch if lists is None else lists.factors.numel()
    expected_rows = num_rows if lists is None else cdiv(num_rows, lists.num_shards)
    tiles = _NATIVE_TILES if is_native(card) else _WIDENED_TILES
    tile = next(tile for most, tile in tiles.items() if expected_rows <= most * batch)
    config = GemmConfig(
        batch=batch,
        padded_batch=triton.next_power_of_2(batch),
        width=weight.num_outputs // halves,
        halves=halves,
        limit=limit or 0.0,
        num_inputs=weight.num_inputs,
        packing=2 if weight.format is Format.Q4I else 1,
        pairs_per_row=1 if lists is None or limit is None else lists.factors.shape[1],
        native=is_native(card),
        rows=tile.rows,
        tokens=tile.tokens,
        depth=tile.depth,
    )
    if lists is None:
        num_tiles = batch * cdiv(num_tokens, tile.tokens)
    else:  # a program takes a further tile if there are more
        num_tiles = min(batch, 2 * expected_rows, num_rows) + expected_rows // tile.tokens
    num_columns = cdiv(weight.num_outputs, tile.rows)
    most_parts = min(cdiv(weight.num_inputs, tile.depth) // _MIN_STEPS, _MAX_SPLITS)
    num_parts = max(min(_PROGRAMS_PER_SM * card.num_sms // (num_tiles * num_columns), most_parts), 1)
    parts = x.scales.new_empty(num_rows * (num_parts > 1), num_parts, num_columns, tile.rows)
    common = (
        x.scales,
        out,
        *(sources or Sources()),
        parts,
        *((None, None, None) if lists is None else lists[:3]),
        num_tokens,
    )
    scaled_gemm_kernel[(num_tiles, num_columns, num_parts)](
        *(weight.data, weight.scales, x.values.view(torch.uint8), *common, config),
        num_warps=tile.warps,
        num_stages=tile.stages,
        **launch_options(),
    )
    if num_parts > 1:
        add_parts_kernel[(num_tiles, num_columns)](*common, num_parts, config, **launch_options())
