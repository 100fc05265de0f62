"""The kernels that norm, rotate, quantise and store attention's cache rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback_kernels.formats import Records, Rows
from finback_kernels.gpu import cards
from finback_kernels.gpu.common import inverse_of_power, launch_options, pdl_wait_and_trigger, q8_scale, round_bf16
from finback_kernels.gpu.e4m3 import to_e4m3
from finback_kernels.gpu.pairs import encode_q4c, encode_q4i, encode_q8, load_angles, split_pairs, turn
from finback_kernels.kv_cache.kv_store import CompressedCache, CompressorWeights
from finback_kernels.libraries.joined_records import joined_stride

LANES = 256
FEW_ROWS = 512  # beyond this, programs take several rows each
WINDOW_ROWS = 4
KEY_ROWS = 16  # the least that a matrix product takes
KEY_WEIGHTS = 2**16  # of the key projection in shared memory at a time, on a card with 160 KiB of it


@triton.jit(do_not_specialize=["positions", "num_tokens"])
def _rope_table_kernel(
    positions: tl.tensor,
    frequencies: tl.tensor,
    out: tl.tensor,
    num_tokens: int,
    ANGLES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    lane = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token, pair = lane // ANGLES, lane % ANGLES
    frequency = tl.load(frequencies + pair)
    pdl_wait_and_trigger()
    angle = tl.load(positions + token, token < num_tokens, other=0).to(tl.float32) * frequency
    tl.store(out + 2 * token * ANGLES + pair, tl.cos(angle), token < num_tokens)
    tl.store(out + (2 * token + 1) * ANGLES + pair, tl.sin(angle), token < num_tokens)


def rope_table(positions: Tensor, frequencies: Tensor) -> Tensor:
    num_tokens, num_angles = len(positions), len(frequencies)
    out = frequencies.new_empty(num_tokens, 2, num_angles)
    _rope_table_kernel[(triton.cdiv(num_tokens * num_angles, LANES),)](
        positions, frequencies, out, num_tokens, num_angles, LANES, **launch_options()
    )
    return out


@triton.jit(do_not_specialize=["positions", "req_indices", "floors", "table_stride", "num_tokens"])
def _window_lookup_kernel(
    positions: tl.tensor,
    req_indices: tl.tensor,
    floors: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    table_stride: int,
    num_tokens: int,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    lane = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    token = tl.minimum(lane // WINDOW, num_tokens - 1)
    pdl_wait_and_trigger()
    seen = tl.load(positions + token) - (lane % WINDOW).to(tl.int32)
    visible = seen >= tl.load(floors + token)
    page = tl.load(table + tl.load(req_indices + token).to(tl.int64) * table_stride + seen // PAGE, visible, other=0)
    tl.store(out + lane, tl.where(visible, page * PAGE + seen % PAGE, -1), lane // WINDOW < num_tokens)


def window_lookup(
    positions: Tensor, req_indices: Tensor, floors: Tensor, table: Tensor, page_size: int, window: int
) -> Tensor:
    out = positions.new_empty(len(positions), window)
    _window_lookup_kernel[(triton.cdiv(out.numel(), LANES),)](
        positions,
        req_indices,
        floors,
        table,
        out,
        table.stride(0),
        len(positions),
        page_size,
        window,
        LANES,
        **launch_options(),
    )
    return out


@triton.jit
def load_padded(row: tl.tensor, channel: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(row + channel, channel < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def norm_rows(x: tl.tensor, gain: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    return round_bf16(x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) * (1.0 / WIDTH) + eps) * gain)


@triton.jit
def store_bytes(
    pool: tl.tensor, slots: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr, JOINED: tl.constexpr = 0
) -> None:
    """Stores the rows of `values` whose slot is not negative. JOINED is a `joined_stride`."""
    column = tl.arange(0, values.shape[1])[None, :]
    starts = slots.to(tl.int64) * (JOINED if JOINED else WIDTH)
    tl.store(pool + starts + column, values, (slots >= 0) & (column < WIDTH))


@triton.jit(do_not_specialize=["slots", "num_tokens"])
def _store_window_kernel(
    latents: tl.tensor,
    q_norm: tl.tensor,
    kv_norm: tl.tensor,
    rope: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    slots: tl.tensor,
    out_values: tl.tensor,
    out_scales: tl.tensor,
    latent_stride: int,
    num_tokens: int,
    eps: float,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    ANGLES: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    JOINED: tl.constexpr,
) -> None:
    """ROWS tokens have two programs: one for their query latents and one for their window rows."""
    token = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], num_tokens - 1).to(tl.int64)
    latents += token * latent_stride
    if tl.program_id(1) == 0:
        lane = tl.arange(0, PADDED_RANK)[None, :]
        query_gain = load_padded(q_norm, lane, RANK)
        pdl_wait_and_trigger()
        query = norm_rows(load_padded(latents, lane, RANK), query_gain, eps, RANK)
        scale = q8_scale(tl.max(tl.abs(query), 1, keep_dims=True))
        tl.store(out_values + token * RANK + lane, to_e4m3(query * inverse_of_power(scale)), lane < RANK)
        tl.store(out_scales + token, scale)
    else:
        channel = tl.arange(0, PADDED_WIDTH)[None, :]
        gain = load_padded(kv_norm, channel, WIDTH)
        pdl_wait_and_trigger()
        slot = tl.load(slots + token)
        cos, sin = load_angles(rope + token * 2 * ANGLES, PADDED_WIDTH, WIDTH, ANGLES)
        even, odd = split_pairs(norm_rows(load_padded(latents + RANK, channel, WIDTH), gain, eps, WIDTH))
        even, odd = turn(even, odd, cos, sin)
        row_codes, row_scales = encode_q8(even, odd)
        store_bytes(codes, slot, row_codes, WIDTH, JOINED)
        store_bytes(scales, slot, row_scales, WIDTH // 32, JOINED)


def store_window(
    latents: Tensor, q_norm: Tensor, kv_norm: Tensor, rope: Tensor, cache: Records, slots: Tensor, eps: float
) -> Rows:
    assert latents.stride(1) == 1
    num_tokens, rank, width = len(latents), len(q_norm), len(kv_norm)
    out = Rows(latents.new_empty(num_tokens, rank, dtype=torch.float8_e4m3fn), rope.new_empty(num_tokens, 1))
    rows = 1 if num_tokens <= FEW_ROWS and not cards.is_deterministic(rope.device) else WINDOW_ROWS
    _store_window_kernel[(triton.cdiv(num_tokens, rows), 2)](
        latents,
        q_norm,
        kv_norm,
        rope,
        *cache,
        slots,
        *out,
        latents.stride(0),
        num_tokens,
        eps,
        RANK=rank,
        WIDTH=width,
        ANGLES=rope.shape[2],
        PADDED_RANK=triton.next_power_of_2(rank),
        PADDED_WIDTH=triton.next_power_of_2(width),
        ROWS=rows,
        JOINED=joined_stride(cache),
        **launch_options(),
    )
    return out


@triton.jit
def entry_slot(position: tl.tensor, slot: tl.tensor, RATIO: tl.constexpr) -> tl.tensor:
    """Where the group that a token completes is stored, or -1."""
    return tl.where((position % RATIO == RATIO - 1) & (slot >= 0), slot // RATIO, -1)


@triton.jit(do_not_specialize=["positions", "slots", "window_slots"])
def _store_entries_kernel(
    norm: tl.tensor,
    frequencies: tl.tensor,
    projected: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    open_groups: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    window_slots: tl.tensor,
    out_entries: tl.tensor,
    out_rope: tl.tensor,
    projected_stride: int,
    eps: float,
    RATIO: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    ANGLES: tl.constexpr,
    JOINED: tl.constexpr,
) -> None:
    """A program serves a token. It leaves the plain entry and the group's angles for the keys' kernel."""
    token = tl.program_id(0).to(tl.int64)
    channel = tl.arange(0, PADDED_WIDTH)[None, :]
    pair = tl.arange(0, PADDED_WIDTH // 2)[None, :] - (WIDTH // 2 - ANGLES)
    turns = (pair >= 0) & (pair < ANGLES)
    gain, frequency = load_padded(norm, channel, WIDTH), tl.load(frequencies + pair, turns, other=0.0)
    pdl_wait_and_trigger()
    position = tl.load(positions + token)
    slot = entry_slot(position, tl.load(slots + token), RATIO)
    projected += token * projected_stride
    pooled = load_padded(projected, channel, WIDTH)
    if RATIO == 2:
        gates = load_padded(projected + WIDTH, channel, WIDTH)
        window_slot = tl.load(window_slots + token)
        follows = tl.load(window_slots + token - 1, token > 0, other=-1) == window_slot - 1
        saved = open_groups + (window_slot // 2).to(tl.int64) * (2 * WIDTH)
        opens = (position % 2 == 0) & (window_slot >= 0) & (channel < WIDTH)
        tl.store(saved + channel, pooled, opens)
        tl.store(saved + WIDTH + channel, gates, opens)
    if slot < 0:
        return
    if RATIO == 2:
        first = tl.where(follows, projected - projected_stride, saved)
        lead = load_padded(first + WIDTH, channel, WIDTH) - gates
        pooled = load_padded(first, channel, WIDTH) * tl.sigmoid(lead) + pooled * tl.sigmoid(-lead)

    entry = norm_rows(round_bf16(pooled), gain, eps, WIDTH)
    tl.store(out_entries + token * WIDTH + channel, entry.to(tl.bfloat16), channel < WIDTH)
    angle = (position - (RATIO - 1)).to(tl.float32) * frequency
    cos, sin = tl.cos(angle), tl.sin(angle)
    tl.store(out_rope + 2 * token * ANGLES + pair, cos, turns)
    tl.store(out_rope + (2 * token + 1) * ANGLES + pair, sin, turns)
    even, odd = split_pairs(entry)
    even, odd = turn(even, odd, cos, sin)
    entry_codes, entry_scales = encode_q4c(even, odd)
    store_bytes(codes, slot, entry_codes, WIDTH // 2, JOINED)
    store_bytes(scales, slot, entry_scales, WIDTH // 16, JOINED)


@triton.jit(do_not_specialize=["positions", "slots", "num_tokens"])
def _store_keys_kernel(
    projection: tl.tensor,
    norm: tl.tensor,
    entries: tl.tensor,
    rope: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    num_tokens: int,
    eps: float,
    RATIO: tl.constexpr,
    ENTRY_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    ANGLES: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Rows that complete no group compute on what `entries` and `rope` happen to hold, and store nothing."""
    token = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], num_tokens - 1).to(tl.int64)
    output, depth = tl.arange(0, PADDED_WIDTH)[None, :], tl.arange(0, DEPTH)
    projection += output * ENTRY_WIDTH + depth[:, None]
    weights = tl.load(projection, (output < WIDTH) & (depth[:, None] < ENTRY_WIDTH), other=0.0)
    gain = load_padded(norm, output, WIDTH)
    pdl_wait_and_trigger()
    slot = entry_slot(tl.load(positions + token), tl.load(slots + token), RATIO)
    cos, sin = load_angles(rope + token * 2 * ANGLES, PADDED_WIDTH, WIDTH, ANGLES)
    key = tl.zeros([ROWS, PADDED_WIDTH], tl.float32)
    for start in tl.static_range(0, ENTRY_WIDTH, DEPTH):
        inside = start + depth < ENTRY_WIDTH
        if start > 0:
            weights = tl.load(projection + start, (output < WIDTH) & inside[:, None], other=0.0)
        entry = tl.load(entries + token * ENTRY_WIDTH + start + depth[None, :], inside[None, :], other=0.0)
        key = tl.dot(entry, weights, key)
    even, odd = split_pairs(norm_rows(round_bf16(key), gain, eps, WIDTH))
    even, odd = turn(even, odd, cos, sin)
    key_codes, key_scales = encode_q4i(even, odd)
    store_bytes(codes, slot, key_codes, WIDTH // 2)
    store_bytes(scales, slot, key_scales, WIDTH // 32)


def store_compressed(
    weights: CompressorWeights,
    projected: Tensor,
    cache: CompressedCache,
    positions: Tensor,
    slots: Tensor,
    window_slots: Tensor,
) -> None:
    """Two launches: an entry is a row's own work, while keys share a product whose weights load meanwhile."""
    assert projected.stride(1) == 1 and weights.key_projection.is_contiguous()
    num_tokens, num_angles, (key_width, width) = len(projected), len(weights.frequencies), weights.key_projection.shape
    padded_width, padded_key_width = triton.next_power_of_2(width), triton.next_power_of_2(key_width)
    entries, rope = weights.norm.new_empty(num_tokens, width), projected.new_empty(num_tokens, 2, num_angles)
    _store_entries_kernel[(num_tokens,)](
        weights.norm,
        weights.frequencies,
        projected,
        *cache.entries,
        cache.open_groups,
        positions,
        slots,
        window_slots,
        entries,
        rope,
        projected.stride(0),
        weights.eps,
        RATIO=weights.ratio,
        WIDTH=width,
        PADDED_WIDTH=padded_width,
        ANGLES=num_angles,
        JOINED=joined_stride(cache.entries),
        **launch_options(),
    )
    key_weights = KEY_WEIGHTS if cards.card_of(rope.device).shared_bytes >= 160 * 1024 else KEY_WEIGHTS // 4
    _store_keys_kernel[(triton.cdiv(num_tokens, KEY_ROWS),)](
        weights.key_projection,
        weights.key_norm,
        entries,
        rope,
        *cache.keys,
        positions,
        slots,
        num_tokens,
        weights.eps,
        RATIO=weights.ratio,
        ENTRY_WIDTH=width,
        WIDTH=key_width,
        PADDED_WIDTH=padded_key_width,
        ANGLES=num_angles,
        ROWS=KEY_ROWS,
        DEPTH=min(padded_width, key_weights // padded_key_width),
        num_warps=8,
        **launch_options(),
    )
