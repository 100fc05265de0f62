"""A layer's compressors in two launches, each with a program for every token and pooling.

The first stores entries and works out summaries. Only the second puts those in their rings, because a long segment's
summaries replace the ones that its first tokens read.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from finback_kernels.gpu import cards
from finback_kernels.gpu.common import INTERPRETED, launch_options, pdl_wait_and_trigger, prefetch, round_bf16
from finback_kernels.gpu.pairs import encode_q4i, encode_q8, split_pairs, turn
from finback_kernels.kv_cache.block_pooling import Blocks, Places, Pooling
from finback_kernels.kv_cache.kv_store_gpu import entry_slot, load_padded, norm_rows, store_bytes
from finback_kernels.libraries.joined_records import joined_stride

NO_GATE = tl.constexpr(-1e30)  # finite, so that differences of it are not NaN
TILE_TOKENS = 8


@triton.jit
def _is_kept(
    positions: tl.tensor, req_indices: tl.tensor, window_slots: tl.tensor, PAGE: tl.constexpr, RING: tl.constexpr
) -> tl.tensor:
    """Whether later steps may need the summary of this program's token."""
    token = tl.program_id(0)
    later = tl.load(req_indices + token + RING, token + RING < tl.num_programs(0), other=-1)
    newest = later != tl.load(req_indices + token)
    return (newest | (tl.load(positions + token) % PAGE == PAGE - 1)) & (tl.load(window_slots + token) >= 0)


@triton.jit
def _pool(mean: tl.tensor, log_sum: tl.tensor, values: tl.tuple, gates: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Adds rows of values and gates to a summary [1, width]. Unlike a tile's, their sums stay within a thread."""
    peak = log_sum
    for row in tl.static_range(len(gates)):
        peak = tl.maximum(peak, gates[row])
    total = tl.exp(log_sum - peak)
    mean *= total
    for row in tl.static_range(len(gates)):
        weight = tl.exp(gates[row] - peak)
        mean, total = tl.fma(weight, values[row], mean), total + weight
    return mean / total, peak + tl.log(total)


@triton.jit
def _load_members(
    rows: tl.tuple, first: tl.tensor, num_in_step: tl.tensor, inside: tl.tensor, G: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """The values and gates of a tile of tokens, from `first` tokens back. `rows` points at the newest token's."""
    newest, stride, newest_bias = rows
    values, gates = (), ()
    for row in tl.static_range(tl.constexpr(G.tile)):
        back = first + row
        present, at = (back < num_in_step) & inside, newest - back * stride
        values += (tl.load(at, present, 0.0),)  # type: ignore[assignment]
        gate = tl.load(at + G.columns, present, NO_GATE) + tl.load(newest_bias - back * G.columns, present, 0.0)
        gates += (gate,)  # type: ignore[assignment]
    return values, gates


@triton.jit
def _summarize(
    sources: tl.tuple,
    token: tl.tensor,
    position: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    G: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Some columns of the summary at `position`, which is or would be in row `token`. Below position 0 it is empty."""
    gate_bias, projected, projected_stride, summaries, req_indices, req_index, pages = sources
    num_members, steps = tl.where(position >= 0, position % G.ratio + 1, 0), tl.arange(0, G.ratio)
    in_step = tl.load(req_indices + token - steps, (steps < num_members) & (steps <= token), other=-1) == req_index
    num_in_step = tl.sum(in_step.to(tl.int32))
    before, resumes = position - num_in_step, num_in_step < num_members
    page = tl.load(pages + before // G.page_size, resumes, other=0).to(tl.int64)
    saved = summaries + (page * G.ring + before % G.ring) * (2 * G.columns) + column
    mean, log_sum = tl.load(saved, inside & resumes, 0.0), tl.load(saved + G.columns, inside & resumes, NO_GATE)
    newest_bias = gate_bias + (num_members - 1) * G.columns + column
    rows = projected + token * projected_stride + column, projected_stride, newest_bias
    if G.tile == 1:  # oldest first, as decoding adds them, so that the bits do not depend on where steps end
        for older in range(num_in_step):
            values, gates = _load_members(rows, num_in_step - 1 - older, num_in_step, inside, G)
            mean, log_sum = _pool(mean, log_sum, values, gates)
    else:
        values, gates = _load_members(rows, 0, num_in_step, inside, G)
        mean, log_sum = _pool(mean, log_sum, values, gates)
        if G.ratio > G.tile:  # without a loop, the loads of several summaries overlap
            for first in range(G.tile, num_in_step, G.tile):
                values, gates = _load_members(rows, first, num_in_step, inside, G)
                mean, log_sum = _pool(mean, log_sum, values, gates)
    return mean, log_sum


@triton.jit
def _pinned(x: tl.tensor) -> tl.tensor:
    """Triton would otherwise compute float32 `x` again in the layout of a product, many times in each thread."""
    if not INTERPRETED:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, is_pure=False, pack=1)
    return x


@triton.jit
def _store_entry(
    entry: tl.tensor,
    angle: tl.tensor,
    basis: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    slot: tl.tensor,
    G: tl.constexpr,
) -> None:
    even, odd = split_pairs(entry)
    even, odd = turn(even, odd, tl.cos(angle), tl.sin(angle))
    if G.is_key:
        channel = tl.arange(0, entry.shape[1])
        signs = tl.load(basis + channel[:, None] * G.width + channel[None, :])
        mixed = tl.dot(_pinned(tl.interleave(even, odd)).to(tl.bfloat16), signs)
        even, odd = split_pairs(round_bf16(mixed * G.width**-0.5))
        row_codes, row_scales = encode_q4i(even, odd)
        store_bytes(codes, slot, row_codes, G.width // 2)
    else:
        row_codes, row_scales = encode_q8(even, odd)
        store_bytes(codes, slot, row_codes, G.width, G.joined)
    store_bytes(scales, slot, row_scales, G.width // 32, G.joined)


@triton.jit
def _prefetch_all(weights: tl.tensor, COUNT: tl.constexpr, PER_LINE: tl.constexpr) -> None:
    for first in tl.static_range(0, COUNT, 128 * PER_LINE):
        prefetch(weights + tl.minimum(first + PER_LINE * tl.arange(0, 128), COUNT - 1))


@triton.jit
def _pool_token(
    tensors: tl.tuple, inputs: tl.tuple, places: tl.tuple, staged: tl.tensor, eps: float, G: tl.constexpr
) -> None:
    """One pooling's work. `staged` is the token's row."""
    norm, gate_bias, frequencies, basis, codes, scales, summaries = tensors
    projected, projected_stride = inputs
    positions, req_indices, slots, window_slots, window_table, table_stride = places
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, G.padded)[None, :]
    pair = tl.arange(0, G.padded // 2)[None, :] - (G.width // 2 - G.num_angles)
    frequency = tl.load(frequencies + pair, (pair >= 0) & (pair < G.num_angles), other=0.0)
    gain, inside = load_padded(norm, channel, G.width), channel < G.width
    if G.is_key and token == 0:
        _prefetch_all(basis, G.width * G.width, 64)
    pdl_wait_and_trigger()
    position, req_index = tl.load(positions + token), tl.load(req_indices + token)
    slot = entry_slot(position, tl.load(slots + token), G.ratio)
    kept = _is_kept(positions, req_indices, window_slots, G.page_size, G.ring)
    if (slot >= 0) | kept:
        pages = window_table + req_index.to(tl.int64) * table_stride
        sources = (gate_bias, projected, projected_stride, summaries, req_indices, req_index, pages)
        own = G.columns - G.width + channel
        mean, log_sum = _summarize(sources, token, position, own, inside, G)
        entry = mean
        if G.columns > G.width:
            next_mean, next_log_sum = _summarize(sources, token, position, channel, inside & kept, G)
            earlier = _summarize(sources, token - G.ratio, position - G.ratio, channel, inside & (slot >= 0), G)
            entry = _pool(mean, log_sum, (earlier[0],), (earlier[1],))[0]
            tl.store(staged + channel, next_mean, inside & kept)
            tl.store(staged + G.columns + channel, next_log_sum, inside & kept)
        tl.store(staged + own, mean, inside & kept)
        tl.store(staged + G.columns + own, log_sum, inside & kept)
        if slot >= 0:
            angle = (position - (G.ratio - 1)).to(tl.float32) * frequency
            _store_entry(norm_rows(round_bf16(entry), gain, eps, G.width), angle, basis, codes, scales, slot, G)


@triton.jit(do_not_specialize=["positions", "req_indices", "slots", "window_slots", "table_stride"])
def _pool_blocks_kernel(
    tensors: tl.tuple,
    epsilons: tl.tuple,
    projected: tl.tensor,
    staged: tl.tensor,
    positions: tl.tensor,
    req_indices: tl.tensor,
    slots: tl.tensor,
    window_slots: tl.tensor,
    window_table: tl.tensor,
    projected_stride: int,
    table_stride: int,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    places = positions, req_indices, slots, window_slots, window_table, table_stride
    staged += tl.program_id(0).to(tl.int64) * INPUTS
    if tl.program_id(1) == 0:
        _pool_token(tensors[0], (projected, projected_stride), places, staged, epsilons[0], FIRST)
    elif SECOND is not None:
        skipped = 2 * FIRST.columns
        _pool_token(tensors[1], (projected + skipped, projected_stride), places, staged + skipped, epsilons[1], SECOND)


@triton.jit
def _keep_summary(staged: tl.tensor, summaries: tl.tensor, places: tl.tuple, G: tl.constexpr) -> None:
    positions, req_indices, window_slots = places
    column = tl.arange(0, 2 * G.padded * (G.columns // G.width))
    inside = column < 2 * G.columns
    if _is_kept(positions, req_indices, window_slots, G.page_size, G.ring):
        slot = tl.load(window_slots + tl.program_id(0)).to(tl.int64)
        target = summaries + (slot // G.page_size * G.ring + slot % G.ring) * (2 * G.columns)
        tl.store(target + column, tl.load(staged + column, inside), inside)


@triton.jit(do_not_specialize=["positions", "req_indices", "window_slots"])
def _keep_summaries_kernel(
    staged: tl.tensor,
    summaries: tl.tuple,
    positions: tl.tensor,
    req_indices: tl.tensor,
    window_slots: tl.tensor,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    staged += tl.program_id(0).to(tl.int64) * INPUTS
    pdl_wait_and_trigger()
    if tl.program_id(1) == 0:
        _keep_summary(staged, summaries[0], (positions, req_indices, window_slots), FIRST)
    elif SECOND is not None:
        _keep_summary(staged + 2 * FIRST.columns, summaries[1], (positions, req_indices, window_slots), SECOND)


class PoolingConfig(NamedTuple):
    """What the kernels are compiled for."""

    is_key: bool
    ratio: int
    columns: int
    width: int
    padded: int
    num_angles: int
    page_size: int
    ring: int
    tile: int
    joined: int  # see `joined_stride`

    @classmethod
    def of(cls, pooling: Pooling, blocks: Blocks, page_size: int) -> "PoolingConfig":
        (ratio, columns), width, ring = pooling.gate_bias.shape, len(pooling.norm), blocks.summaries.shape[1]
        assert page_size % ring == page_size % ratio == 0
        padded, num_angles = triton.next_power_of_2(width), len(pooling.frequencies)
        tile = 1 if cards.is_deterministic(pooling.norm.device) else min(ratio, TILE_TOKENS)
        sizes = ratio, columns, width, padded, num_angles, page_size, ring, tile
        return cls(pooling.basis is not None, *sizes, joined_stride(blocks.entries))


def _tensors(pooling: Pooling, blocks: Blocks) -> tuple[Tensor, ...]:
    basis = pooling.norm if pooling.basis is None else pooling.basis  # unread, but Triton's tuples hold no None
    return pooling.norm, pooling.gate_bias, pooling.frequencies, basis, *blocks.entries, blocks.summaries


def store_blocks(poolings: tuple[Pooling, ...], projected: Tensor, blocks: tuple[Blocks, ...], places: Places) -> None:
    num_inputs = sum(pooling.num_inputs for pooling in poolings)
    assert projected.stride(1) == 1 and projected.shape[1] == num_inputs and len(poolings) == len(blocks) <= 2
    configs = [PoolingConfig.of(*pair, places.page_size) for pair in zip(poolings, blocks, strict=True)]
    constants = configs[0], configs[1] if len(configs) == 2 else None, num_inputs
    grid, staged = (len(projected), len(poolings)), projected.new_empty(projected.shape)
    _pool_blocks_kernel[grid](
        *(tuple(map(_tensors, poolings, blocks)), tuple(pooling.eps for pooling in poolings), projected, staged),
        *(places.positions, places.req_indices, places.slots, places.window_slots, places.window_table),
        *(projected.stride(0), places.window_table.stride(0), *constants),
        **launch_options(),
    )
    _keep_summaries_kernel[grid](
        *(staged, tuple(own.summaries for own in blocks), places.positions, places.req_indices, places.window_slots),
        *constants,
        **launch_options(),
    )
