"""Sparse attention in Triton, for any shape and GPU.

One kernel attends: a program takes a query, some heads and every n-th tile of keys, and leaves its normalised output
and the logarithm of its softmax's sum. A second kernel merges the splits, rotates back and quantises.
"""

import math

import torch
import triton
import triton.language as tl

from finback_kernels.attention.sparse_attention import PagedKeys
from finback_kernels.attention.sparse_attention_hopper import AttentionConfig, Call
from finback_kernels.formats import Rows
from finback_kernels.gpu.common import inverse_of_power, launch_options, pdl_wait_and_trigger, q8_scale, round_bf16
from finback_kernels.gpu.e4m3 import from_e4m3, to_e4m3
from finback_kernels.libraries.joined_records import joined_stride

MAX_SPLITS = 10
MAX_SPLIT_PROGRAMS = 64  # with more programs than this, the GPU is busy enough without splitting the keys
LOG2_E = tl.constexpr(math.log2(math.e))
NO_LOGIT = tl.constexpr(-1e30)  # finite, so that differences of it are not NaN


@triton.jit
def _rotate(x: tl.tensor, rope: tl.tensor, sign: tl.constexpr, DIM: tl.constexpr, ROTATED: tl.constexpr) -> tl.tensor:
    """Turns the rotated channels of float32 `x` [heads, padded DIM] by one token's row of the table."""
    pair = tl.arange(0, x.shape[1] // 2) - (DIM - ROTATED) // 2
    turns = (pair >= 0) & (pair < ROTATED // 2)
    cos = tl.load(rope + pair, turns, 1.0)[None, :]
    sin = tl.load(rope + ROTATED // 2 + pair, turns, 0.0)[None, :] * sign
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return tl.reshape(tl.join(even * cos - odd * sin, even * sin + odd * cos), x.shape)


@triton.jit
def _load_bytes(
    table: tl.tensor, slots: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr, JOINED: tl.constexpr
) -> tl.tensor:
    column, starts = tl.arange(0, PADDED)[None, :], slots[:, None].to(tl.int64) * (JOINED if JOINED else WIDTH)
    return tl.load(table + starts + column, (slots[:, None] >= 0) & (column < WIDTH), 0)


@triton.jit
def _load_keys(
    codes: tl.tensor,
    scales: tl.tensor,
    slots: tl.tensor,
    IS_Q8: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    JOINED: tl.constexpr,
) -> tl.tensor:
    """The BF16 rows at `slots`; zeros for slots of -1 and for padding channels. JOINED is a `joined_stride`."""
    if IS_Q8:
        values = from_e4m3(_load_bytes(codes, slots, DIM, PADDED, JOINED))
        exponents = _load_bytes(scales, slots, DIM // 32, PADDED // 32, JOINED)
        factors = (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        pairs = _load_bytes(codes, slots, DIM // 2, PADDED // 2, JOINED).to(tl.uint16)
        nibbles = tl.join(pairs & 15, pairs >> 4)
        # An E2M1 code laid over the low exponent bits of an FP16 is its value times 2^-14.
        values = ((nibbles & 7) << 9 | (nibbles & 8) << 12).to(tl.float16, bitcast=True).to(tl.float32)
        factors = from_e4m3(_load_bytes(scales, slots, DIM // 16, PADDED // 16, JOINED))
        factors *= 16384.0
    blocks = tl.reshape(values, (slots.shape[0], factors.shape[1], PADDED // factors.shape[1]))
    return tl.reshape((blocks * factors[:, :, None]).to(tl.bfloat16), (slots.shape[0], PADDED))


@triton.jit
def _attend_list(
    q: tl.tensor,
    out: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    slots: tl.tensor,
    first_tile: tl.tensor,
    count: tl.tensor,
    PAGE_ENTRIES: tl.constexpr,
    IS_Q8: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    SPLITS: tl.constexpr,
    JOINED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds this split's tiles of one list of keys to a running softmax in base 2.

    With PAGE_ENTRIES, `slots` lists pages of that many keys.
    """
    for step in range((count + TILE * SPLITS - 1) // (TILE * SPLITS)):
        index = (first_tile + step * SPLITS) * TILE + tl.arange(0, TILE)
        if PAGE_ENTRIES:
            tile = tl.load(slots + index // PAGE_ENTRIES, index < count, -1) * PAGE_ENTRIES + index % PAGE_ENTRIES
        else:
            tile = tl.load(slots + index, index < count, -1)
        if tl.max(tile) >= 0:
            keys = _load_keys(codes, scales, tile, IS_Q8, DIM, q.shape[1], JOINED)
            logits = tl.where(tile[None, :] >= 0, tl.dot(q, tl.trans(keys)) * (DIM**-0.5 * LOG2_E), -float("inf"))
            new_peak = tl.maximum(peak, tl.max(logits, 1))
            weights, decay = tl.exp2(logits - new_peak[:, None]), tl.exp2(peak - new_peak)
            out = tl.dot(weights.to(tl.bfloat16), keys, out * decay[:, None])
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
    return out, peak, total


@triton.jit(do_not_specialize=["entry_stride", "positions", "req_indices"])
def _attend_kernel(
    q: tl.tensor,
    rope: tl.tensor,
    sink: tl.tensor,
    window_codes: tl.tensor,
    window_scales: tl.tensor,
    window_slots: tl.tensor,
    entry_codes: tl.tensor,
    entry_scales: tl.tensor,
    entry_slots: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    entry_stride: int,
    positions: tl.tensor,
    req_indices: tl.tensor,
    norm_eps: float | None,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    WINDOW: tl.constexpr,
    ENTRIES: tl.constexpr,
    Q8_ENTRIES: tl.constexpr,
    RATIO: tl.constexpr,
    PAGE_ENTRIES: tl.constexpr,
    JOINED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    token, split = tl.program_id(0).to(tl.int64), tl.program_id(2)
    head, channel = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS), tl.arange(0, PADDED)
    inside = (head[:, None] < HEADS) & (channel < DIM)
    # The first split starts from the sink.
    peak = tl.maximum(tl.load(sink + head, (head < HEADS) & (split == 0), NO_LOGIT) * LOG2_E, NO_LOGIT)
    total, out = tl.full((BLOCK_HEADS,), 1.0, tl.float32), tl.zeros((BLOCK_HEADS, PADDED), tl.float32)
    pdl_wait_and_trigger()
    query = tl.load(q + (token * HEADS + head[:, None]) * DIM + channel, inside, 0.0).to(tl.float32)
    if norm_eps is not None:
        query = round_bf16(query * tl.rsqrt(tl.sum(query * query, 1, keep_dims=True) / DIM + norm_eps))
    query = _rotate(query, rope + token * ROTATED, 1.0, DIM, ROTATED).to(tl.bfloat16)
    codes, scales, slots = window_codes, window_scales, window_slots + token * WINDOW
    out, peak, total = _attend_list(
        query, out, peak, total, codes, scales, slots, split, WINDOW, 0, True, DIM, TILE, SPLITS, JOINED[0]
    )
    if ENTRIES:  # counted from the last split, which has the least of the window
        first, codes, scales = SPLITS - 1 - split, entry_codes, entry_scales
        if RATIO:
            slots = entry_slots + tl.load(req_indices + token).to(tl.int64) * entry_stride
            count = (tl.load(positions + token) + 1) // RATIO
        else:
            slots, count = entry_slots + token * ENTRIES, ENTRIES
        out, peak, total = _attend_list(
            query,
            out,
            peak,
            total,
            codes,
            scales,
            slots,
            first,
            count,
            PAGE_ENTRIES,
            Q8_ENTRIES,
            DIM,
            TILE,
            SPLITS,
            JOINED[1],
        )
    row = (token * SPLITS + split) * HEADS + head
    tl.store(parts + row[:, None] * DIM + channel, (out / total[:, None]).to(parts.dtype.element_ty), inside)
    tl.store(log_sums + row, peak + tl.log2(total), head < HEADS)


@triton.jit
def _finish_kernel(
    parts: tl.tensor,
    log_sums: tl.tensor,
    rope: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    GROUPS: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    token, group = tl.program_id(0).to(tl.int64), tl.program_id(1)
    head, channel = tl.arange(0, PADDED_HEADS), tl.arange(0, PADDED)
    inside = (head[:, None] < GROUP_HEADS) & (channel < DIM)
    peak, total = tl.full((PADDED_HEADS,), NO_LOGIT, tl.float32), tl.zeros((PADDED_HEADS,), tl.float32)
    out = tl.zeros((PADDED_HEADS, PADDED), tl.float32)
    pdl_wait_and_trigger()
    for split in tl.static_range(SPLITS):
        row = ((token * SPLITS + split) * GROUPS + group) * GROUP_HEADS + head
        log_sum = tl.load(log_sums + row, head < GROUP_HEADS, 0.0)
        part = tl.load(parts + row[:, None] * DIM + channel, inside, 0.0).to(tl.float32)
        new_peak = tl.maximum(peak, log_sum)
        weight, decay = tl.exp2(log_sum - new_peak), tl.exp2(peak - new_peak)
        out, total, peak = out * decay[:, None] + part * weight[:, None], total * decay + weight, new_peak
    out = round_bf16(_rotate(round_bf16(out / total[:, None]), rope + token * ROTATED, -1.0, DIM, ROTATED))
    scale = q8_scale(tl.max(tl.abs(out)))
    row = (token * GROUPS + group) * GROUP_HEADS + head
    tl.store(values + row[:, None] * DIM + channel, to_e4m3(out * inverse_of_power(scale)), inside)
    tl.store(scales + token * GROUPS + group, scale)


def attend(call: Call, out: Rows) -> None:
    """Fills `out`."""
    q, rope, window, entries, sink, norm_eps = call
    (num_tokens, num_heads, dim), num_groups = q.shape, out.scales.shape[1]
    config = AttentionConfig.of(call, num_groups)
    num_window, num_entries = config.window, config.entries
    padded, is_few = triton.next_power_of_2(dim), num_tokens * triton.cdiv(num_heads, 16) <= MAX_SPLIT_PROGRAMS
    tile = 32 if padded <= 512 else 16
    block_heads = 16 if is_few or num_heads <= 16 else tile  # more heads share the cost of expanding a key
    num_tiles = triton.cdiv(num_window, tile) + triton.cdiv(num_entries, tile)
    num_splits = min(num_tiles, MAX_SPLITS) if is_few else 1
    # A single part is the output itself, which the model rounds to BF16 anyway.
    parts = q.new_empty(num_tokens, num_splits, num_heads, dim, dtype=q.dtype if num_splits == 1 else torch.float32)
    log_sums = q.new_empty(parts.shape[:-1], dtype=torch.float32)
    shared = {"DIM": dim, "ROTATED": 2 * rope.shape[-1], "PADDED": padded, "SPLITS": num_splits, **launch_options()}
    entries = entries or window  # unread, but the kernel needs pointers
    cache, slots = entries[:2]
    paging = (entries.positions, entries.req_indices) if isinstance(entries, PagedKeys) else (None, None)
    _attend_kernel[num_tokens, triton.cdiv(num_heads, block_heads), num_splits](
        *(q, rope, sink, *window.cache, window.slots, *cache, slots, parts, log_sums, slots.stride(0), *paging),
        norm_eps,
        HEADS=num_heads,
        WINDOW=num_window,
        ENTRIES=num_entries,
        Q8_ENTRIES=config.q8_entries,
        RATIO=config.ratio,
        PAGE_ENTRIES=config.page_entries,
        JOINED=(joined_stride(window.cache), joined_stride(cache)),
        BLOCK_HEADS=block_heads,
        TILE=tile,
        num_warps=8 if padded > 256 else 4,
        num_stages=1,
        **shared,
    )
    padded_heads = triton.next_power_of_2(num_heads // num_groups)
    _finish_kernel[num_tokens, num_groups](
        *(parts, log_sums, rope, *out),
        GROUPS=num_groups,
        GROUP_HEADS=num_heads // num_groups,
        PADDED_HEADS=padded_heads,
        num_warps=min(max(padded_heads * padded // 512, 1), 16),
        **shared,
    )
