"""The compressor in two launches, each with a program for every token.

The first stores entries and works out summaries. Only the second puts those in their rings, because a long segment's
summaries replace the ones that its first tokens read.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback_kernels.gpu.common import launch_options, pdl_wait_and_trigger, round_bf16
from finback_kernels.gpu.pairs import encode_q4i, encode_q8, split_pairs, turn
from finback_kernels.kv_cache.block_pooling import Blocks, Places, Pooling
from finback_kernels.kv_cache.kv_store_gpu import entry_slot, load_padded, norm_rows, store_bytes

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
def _pool(mean: tl.tensor, log_sum: tl.tensor, values: tl.tensor, gates: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Adds rows of values and gates to a summary [1, width]."""
    peak = tl.maximum(log_sum, tl.max(gates, 0, keep_dims=True))
    share, weights = tl.exp(log_sum - peak), tl.exp(gates - peak)
    total = share + tl.sum(weights, 0, keep_dims=True)
    return (share * mean + tl.sum(weights * values, 0, keep_dims=True)) / total, peak + tl.log(total)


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
    for first in range(0, num_in_step, G.tile):
        back = first + tl.arange(0, G.tile)[:, None]
        present, at = (back < num_in_step) & inside, projected + (token - back) * projected_stride + column
        bias = tl.load(gate_bias + (num_members - 1 - back) * G.columns + column, present, 0.0)
        gates = tl.load(at + G.columns, present, NO_GATE) + bias
        mean, log_sum = _pool(mean, log_sum, tl.load(at, present, 0.0), gates)
    return mean, log_sum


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
    if basis is not None:
        channel = tl.arange(0, entry.shape[1])
        signs = tl.load(basis + channel[:, None] * G.width + channel[None, :])
        mixed = tl.dot(tl.interleave(even, odd).to(tl.bfloat16), signs)
        even, odd = split_pairs(round_bf16(mixed * G.width**-0.5))
        row_codes, row_scales = encode_q4i(even, odd)
        store_bytes(codes, slot, row_codes, G.width // 2)
    else:
        row_codes, row_scales = encode_q8(even, odd)
        store_bytes(codes, slot, row_codes, G.width)
    store_bytes(scales, slot, row_scales, G.width // 32)


@triton.jit(do_not_specialize=["positions", "req_indices", "slots", "window_slots", "table_stride"])
def _pool_blocks_kernel(
    norm: tl.tensor,
    gate_bias: tl.tensor,
    frequencies: tl.tensor,
    basis: tl.tensor,
    projected: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    summaries: tl.tensor,
    positions: tl.tensor,
    req_indices: tl.tensor,
    slots: tl.tensor,
    window_slots: tl.tensor,
    window_table: tl.tensor,
    staged: tl.tensor,
    projected_stride: int,
    table_stride: int,
    eps: float,
    G: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    pair = tl.arange(0, PADDED // 2)[None, :] - (G.width // 2 - G.num_angles)
    frequency = tl.load(frequencies + pair, (pair >= 0) & (pair < G.num_angles), other=0.0)
    gain, inside = load_padded(norm, channel, G.width), channel < G.width
    pdl_wait_and_trigger()
    position, req_index = tl.load(positions + token), tl.load(req_indices + token)
    slot = entry_slot(position, tl.load(slots + token), G.ratio)
    kept = _is_kept(positions, req_indices, window_slots, G.page_size, G.ring)
    if (slot < 0) & ~kept:
        return
    pages = window_table + req_index.to(tl.int64) * table_stride
    sources = (gate_bias, projected, projected_stride, summaries, req_indices, req_index, pages)
    for part in tl.static_range(G.columns // G.width):  # the last is the entry's
        column = part * G.width + channel
        mean, log_sum = _summarize(sources, token, position, column, inside, G)
        tl.store(staged + token * (2 * G.columns) + column, mean, inside & kept)
        tl.store(staged + token * (2 * G.columns) + G.columns + column, log_sum, inside & kept)
    if slot >= 0:
        if G.columns > G.width:
            earlier_mean, earlier_log_sum = _summarize(sources, token - G.ratio, position - G.ratio, channel, inside, G)
            mean, log_sum = _pool(mean, log_sum, earlier_mean, earlier_log_sum)
        angle = (position - (G.ratio - 1)).to(tl.float32) * frequency
        _store_entry(norm_rows(round_bf16(mean), gain, eps, G.width), angle, basis, codes, scales, slot, G)


@triton.jit(do_not_specialize=["positions", "req_indices", "window_slots"])
def _keep_summaries_kernel(
    staged: tl.tensor,
    summaries: tl.tensor,
    positions: tl.tensor,
    req_indices: tl.tensor,
    window_slots: tl.tensor,
    G: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    pdl_wait_and_trigger()
    if _is_kept(positions, req_indices, window_slots, G.page_size, G.ring):
        slot, inside = tl.load(window_slots + token).to(tl.int64), column < 2 * G.columns
        target = summaries + (slot // G.page_size * G.ring + slot % G.ring) * (2 * G.columns)
        tl.store(target + column, tl.load(staged + token * (2 * G.columns) + column, inside), inside)


class PoolingConfig(NamedTuple):
    """What the kernels are compiled for."""

    ratio: int
    columns: int
    width: int
    num_angles: int
    page_size: int
    ring: int
    tile: int


def store_blocks(pooling: Pooling, projected: Tensor, blocks: Blocks, places: Places) -> None:
    (ratio, columns), width, ring = pooling.gate_bias.shape, len(pooling.norm), blocks.summaries.shape[1]
    assert projected.stride(1) == 1 and places.page_size % ring == places.page_size % ratio == 0
    tile = min(ratio, TILE_TOKENS)
    config = PoolingConfig(ratio, columns, width, len(pooling.frequencies), places.page_size, ring, tile)
    staged = torch.empty(projected.shape, dtype=torch.float32, device=projected.device)
    _pool_blocks_kernel[(len(projected),)](
        *(
            pooling.norm,
            pooling.gate_bias,
            pooling.frequencies,
            pooling.basis,
            projected,
            *blocks.entries,
            blocks.summaries,
        ),
        *(places.positions, places.req_indices, places.slots, places.window_slots, places.window_table, staged),
        *(projected.stride(0), places.window_table.stride(0), pooling.eps, config, triton.next_power_of_2(width)),
        **launch_options(),
    )
    _keep_summaries_kernel[(len(projected),)](
        *(staged, blocks.summaries, places.positions, places.req_indices, places.window_slots),
        *(config, triton.next_power_of_2(2 * columns)),
        **launch_options(),
    )
