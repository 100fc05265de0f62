"""Row-wise kernels of a GQA layer: one program for each token, or for a block of one token's columns or heads."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback_kernels.elementwise.gqa_layer import HeadNorms
from finback_kernels.gpu.common import launch_options, pdl_wait_and_trigger, round_bf16

_COLUMN_BLOCK = 1024
_HEAD_BLOCK = 8


def add_rms_norm(residual: Tensor, updates: Tensor, scale: float, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    num_tokens, num_updates, size = updates.shape
    assert residual.is_contiguous() and updates.is_contiguous()
    total, normed = torch.empty_like(residual), torch.empty_like(residual)
    width = triton.next_power_of_2(size)
    num_warps = min(max(width // 256, 1), 16)
    _add_norm_kernel[(num_tokens,)](
        total,
        normed,
        residual,
        updates,
        weight,
        scale,
        eps,
        num_updates,
        size,
        width,
        num_warps=num_warps,
        **launch_options(),
    )
    return total, normed


def swiglu(gate_up: Tensor) -> Tensor:
    assert gate_up.is_contiguous()
    num_tokens, size = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(num_tokens, size)
    _swiglu_kernel[num_tokens, triton.cdiv(size, _COLUMN_BLOCK)](out, gate_up, size, _COLUMN_BLOCK, **launch_options())
    return out


def rotate_and_store(qkv: Tensor, norms: HeadNorms | None, rotations: Tensor, slots: Tensor, cache: Tensor) -> Tensor:
    assert qkv.is_contiguous() and rotations.is_contiguous() and cache.is_contiguous()
    (num_tokens, num_projected, head_size), num_kv_heads = qkv.shape, cache.shape[2]
    num_heads = num_projected - 2 * num_kv_heads
    queries = qkv.new_empty(num_tokens, num_heads, head_size)
    sizes = (num_heads, num_kv_heads, head_size // 2, triton.next_power_of_2(head_size // 2), _HEAD_BLOCK)
    _rotate_kernel[num_tokens, triton.cdiv(num_projected, _HEAD_BLOCK)](
        queries, cache, qkv, rotations, slots, *(norms or (None, None, 0.0)), *sizes, num_warps=2, **launch_options()
    )
    return queries


@triton.jit
def _add_norm_kernel(
    total: tl.tensor,
    normed: tl.tensor,
    residual: tl.tensor,
    updates: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    UPDATES: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    inside = columns < SIZE
    gain = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    pdl_wait_and_trigger()
    update = tl.zeros([WIDTH], tl.float32)
    for index in tl.static_range(UPDATES):
        update += tl.load(updates + (token * UPDATES + index) * SIZE + columns, inside, 0.0).to(tl.float32)
    x = round_bf16(tl.load(residual + token * SIZE + columns, inside, 0.0).to(tl.float32) + scale * update)
    tl.store(total + token * SIZE + columns, x, inside)
    tl.store(normed + token * SIZE + columns, x * tl.rsqrt(tl.sum(x * x) / SIZE + eps) * gain, inside)


@triton.jit
def _swiglu_kernel(out: tl.tensor, gate_up: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    pdl_wait_and_trigger()
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + 2 * token * SIZE + columns, columns < SIZE, 0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * token + 1) * SIZE + columns, columns < SIZE, 0.0).to(tl.float32)
    tl.store(out + token * SIZE + columns, gate * tl.sigmoid(gate) * up, columns < SIZE)


@triton.jit
def _gains(query_gain: tl.tensor, key_gain: tl.tensor, is_query: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.where(is_query, tl.load(query_gain, inside, 0.0), tl.load(key_gain, inside, 0.0)).to(tl.float32)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _rotate_kernel(
    queries: tl.tensor,
    cache: tl.tensor,
    qkv: tl.tensor,
    rotations: tl.tensor,
    slots: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait_and_trigger()
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    heads = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    in_half, is_query, is_value = columns < HALF, heads < HEADS, heads >= HEADS + KV_HEADS
    inside = (heads < HEADS + 2 * KV_HEADS) & in_half
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * 2 * HALF + columns
    raw_low, raw_high = tl.load(source, inside, 0.0), tl.load(source + HALF, inside, 0.0)
    cos = tl.load(rotations + 2 * token * HALF + columns, in_half, 0.0)
    sin = tl.load(rotations + (2 * token + 1) * HALF + columns, in_half, 0.0)
    slot = tl.load(slots + token).to(tl.int64)

    low, high = raw_low.to(tl.float32), raw_high.to(tl.float32)
    if query_gain is not None:
        inverse = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
        low *= inverse * _gains(query_gain + columns, key_gain + columns, is_query, in_half)
        high *= inverse * _gains(query_gain + HALF + columns, key_gain + HALF + columns, is_query, in_half)
    new_low = tl.where(is_value, raw_low, (low * cos - high * sin).to(raw_low.dtype))
    new_high = tl.where(is_value, raw_high, (high * cos + low * sin).to(raw_low.dtype))

    returned = queries + (token * HEADS + heads) * 2 * HALF + columns
    tl.store(returned, new_low, inside & is_query)
    tl.store(returned + HALF, new_high, inside & is_query)
    stored, kept = cache + (slot * 2 * KV_HEADS + heads - HEADS) * 2 * HALF + columns, inside & ~is_query & (slot >= 0)
    tl.store(stored, new_low, kept)
    tl.store(stored + HALF, new_high, kept)
