"""Engram's kernels: hash and gather in one launch, and the gated update of the streams."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback_kernels.engram.ngrams import Hasher, row_width, table_format
from finback_kernels.formats import Records
from finback_kernels.gpu.common import launch_options, pdl_wait_and_trigger
from finback_kernels.gpu.e4m3 import from_e4m3
from finback_kernels.gpu.pairs import from_e8m0, unpack_e2m1


@triton.jit(do_not_specialize=["token_ids", "history", "num_rows"])
def _gather_kernel(
    token_ids: tl.tensor,
    history: tl.tensor,
    classes: tl.tensor,
    multipliers: tl.tensor,
    primes: tl.tensor,
    offsets: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    PAD_TOKEN_ID: tl.constexpr,
    SIZES: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCKS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
    PACKED: tl.constexpr,
    FP4: tl.constexpr,
) -> None:
    """A program serves the heads of one token and n-gram size. A table row is BLOCKS blocks of 32 channels."""
    token, size = tl.program_id(0).to(tl.int64), tl.program_id(1)
    head = tl.arange(0, PADDED_HEADS)[:, None, None]
    block = tl.arange(0, PADDED_BLOCKS)[None, :, None]
    lane = tl.arange(0, 32)[None, None, :]
    column = size * HEADS + head
    prime = tl.load(primes + column, head < HEADS, other=1)
    offset = tl.load(offsets + column, head < HEADS, other=0)
    pdl_wait_and_trigger()
    hashed = tl.load(classes + tl.load(token_ids + token)).to(tl.int64) * tl.load(multipliers)
    for back in tl.static_range(SIZES):
        earlier = tl.load(history + token * SIZES + back)
        token_class = tl.load(classes + tl.where(earlier < 0, PAD_TOKEN_ID, earlier)).to(tl.int64)
        hashed ^= tl.where(back <= size, token_class * tl.load(multipliers + back + 1), 0)

    inside = (head < HEADS) & (block < BLOCKS)
    row = hashed % prime + offset
    source, held = row * BLOCKS + block, inside & (row >= 0) & (row < num_rows)
    if FP4:
        pairs = tl.load(codes + source * 16 + tl.arange(0, 16)[None, None, :], held, 0)
        values = unpack_e2m1(pairs) * from_e8m0(tl.load(scales + source, held, 0))
    else:
        values = tl.load(codes + source * 32 + lane, held, 0)
    if PACKED and not FP4:
        values = from_e4m3(values) * from_e8m0(tl.load(scales + source, held, 0))
    target = (token * SIZES * HEADS + column) * BLOCKS + block
    tl.store(out + target * 32 + lane, values.to(out.dtype.element_ty), inside)


def engram_gather(token_ids: Tensor, history: Tensor, hasher: Hasher, table: Records, dtype: torch.dtype) -> Tensor:
    (num_sizes, num_heads), width = hasher.primes.shape, row_width(table)
    assert history.shape[1] == num_sizes and history.is_contiguous()
    out = token_ids.new_empty(len(token_ids), num_sizes * num_heads * width, dtype=dtype)
    _gather_kernel[(len(token_ids), num_sizes)](
        token_ids,
        history,
        hasher.classes,
        hasher.multipliers,
        hasher.primes,
        hasher.offsets,
        *table,
        out,
        len(table.codes),
        PAD_TOKEN_ID=hasher.pad_token_id,
        SIZES=num_sizes,
        HEADS=num_heads,
        BLOCKS=width // 32,
        PADDED_HEADS=triton.next_power_of_2(num_heads),
        PADDED_BLOCKS=triton.next_power_of_2(width // 32),
        PACKED=table.codes.dtype == torch.uint8,
        FP4=not table_format(table).is_fp8,
        **launch_options(),
    )
    return out


@triton.jit
def _update_kernel(
    values: tl.tensor,
    key_values: tl.tensor,
    gains: tl.tensor,
    marks: tl.tensor,
    out: tl.tensor,
    eps: float,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    """A program serves one stream. A token's programs are neighbours, so its value is read from memory once."""
    row = tl.program_id(0).to(tl.int64)
    token, stream = row // STREAMS, row % STREAMS
    channel = tl.arange(0, PADDED_WIDTH)
    inside = channel < WIDTH
    gain = tl.load(gains + stream * WIDTH + channel, inside, other=0.0)
    pdl_wait_and_trigger()
    key_values += token * (STREAMS + 1) * WIDTH + channel
    x = tl.load(values + row * WIDTH + channel, inside, other=0.0).to(tl.float32)
    key = tl.load(key_values + stream * WIDTH, inside, other=0.0).to(tl.float32)
    value = tl.load(key_values + STREAMS * WIDTH, inside, other=0.0)
    inverse_rms = tl.rsqrt(tl.sum(x * x) * (1.0 / WIDTH) + eps) * tl.rsqrt(tl.sum(key * key) * (1.0 / WIDTH) + eps)
    agreement = tl.sum(x * gain * key) * inverse_rms * WIDTH**-0.5
    root = tl.sqrt(tl.maximum(tl.abs(agreement), 1e-6))
    gate = tl.sigmoid(tl.where(agreement.to(tl.int32, bitcast=True) < 0, -root, root))
    updated = x + gate * value.to(tl.float32)
    if marks is not None:
        updated = tl.where(tl.load(marks + token), x, updated)
    tl.store(out + row * WIDTH + channel, updated.to(tl.bfloat16), inside)


def engram_update(values: Tensor, key_values: Tensor, gains: Tensor, eps: float, marks: Tensor | None = None) -> Tensor:
    assert values.is_contiguous() and key_values.is_contiguous()
    num_streams, width = gains.shape
    out = torch.empty_like(values)
    _update_kernel[(len(values) * num_streams,)](
        values,
        key_values,
        gains,
        marks,
        out,
        eps,
        num_streams,
        width,
        triton.next_power_of_2(width),
        num_warps=4,
        **launch_options(),
    )
    return out
