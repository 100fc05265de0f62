"""The kernels that norm, rotate, quantise and store latents and index keys. Their inputs may be column slices."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from finback_kernels.attention.latent_attention import LatentCache
from finback_kernels.formats import Records, Rows
from finback_kernels.gpu.common import inverse_of_power, launch_options, pdl_wait_and_trigger, q8_scale, round_bf16
from finback_kernels.gpu.e4m3 import to_e4m3
from finback_kernels.gpu.pairs import load_angles, split_pairs, to_e8m0, turn
from finback_kernels.indexer.indexer_scores import change_basis
from finback_kernels.kv_cache.latent_store import KeyWeights

KEY_ROWS = 16  # the least that a matrix product takes


@triton.jit
def rotate_rows(x: tl.tensor, rope: tl.tensor, WIDTH: tl.constexpr, ANGLES: tl.constexpr) -> tl.tensor:
    """RoPE on float32 rows that are padded from WIDTH."""
    cos, sin = load_angles(rope, x.shape[1], WIDTH, ANGLES)
    even, odd = split_pairs(x)
    even, odd = turn(even, odd, cos, sin)
    return tl.interleave(even, odd)


@triton.jit
def _encode(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    scale = q8_scale(tl.max(tl.abs(x), 1, keep_dims=True))
    return to_e4m3(x * inverse_of_power(scale)), scale


@triton.jit
def _store_row(codes: tl.tensor, scales: tl.tensor, slot: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr) -> None:
    values, scale = _encode(x)
    channel = tl.arange(0, x.shape[1])[None, :]
    tl.store(codes + slot * WIDTH + channel, values.to(tl.uint8, bitcast=True), (slot >= 0) & (channel < WIDTH))
    tl.store(scales + slot, to_e8m0(scale), slot >= 0)


@triton.jit
def _normed(row: tl.tensor, norm: tl.tensor, eps: float, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """Waits for the inputs, once the gain is on its way."""
    channel = tl.arange(0, PADDED)[None, :]
    gain = tl.load(norm + channel, channel < WIDTH, other=0.0).to(tl.float32)
    pdl_wait_and_trigger()
    x = tl.load(row + channel, channel < WIDTH, other=0.0).to(tl.float32)
    return round_bf16(x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain)


@triton.jit(do_not_specialize=["slots"])
def store_latents_kernel(
    projected: tl.tensor,
    q_norm: tl.tensor,
    kv_norm: tl.tensor,
    rope: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rotary: tl.tensor,
    slots: tl.tensor,
    query_values: tl.tensor,
    query_scales: tl.tensor,
    stride: int,
    eps: float,
    RANK: tl.constexpr,
    C: tl.constexpr,
    R: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    PADDED_C: tl.constexpr,
    PADDED_R: tl.constexpr,
) -> None:
    """A token has two programs: one for its query latent and one for its cache row."""
    token = tl.program_id(0).to(tl.int64) + tl.zeros([1, 1], tl.int64)
    projected += token * stride
    if tl.program_id(1) == 0:
        values, scale = _encode(_normed(projected, q_norm, eps, RANK, PADDED_RANK))
        lane = tl.arange(0, PADDED_RANK)[None, :]
        tl.store(query_values + token * RANK + lane, values, lane < RANK)
        tl.store(query_scales + token, scale)
    else:
        latent = _normed(projected + RANK, kv_norm, eps, C, PADDED_C)
        slot, channel = tl.load(slots + token).to(tl.int64), tl.arange(0, PADDED_R)[None, :]
        turning = tl.load(projected + RANK + C + channel, channel < R, other=0.0).to(tl.float32)
        turned = rotate_rows(turning, rope + token * R, R, R // 2)
        _store_row(codes, scales, slot, latent, C)
        tl.store(rotary + slot * R + channel, turned, (slot >= 0) & (channel < R))


def store_latents(
    projected: Tensor, q_norm: Tensor, kv_norm: Tensor, rope: Tensor, cache: LatentCache, slots: Tensor, eps: float
) -> Rows:
    assert projected.stride(1) == 1
    num_tokens, widths = len(projected), (len(q_norm), len(kv_norm), cache.rotary.shape[1])
    query = Rows(projected.new_empty(num_tokens, len(q_norm), dtype=torch.float8_e4m3fn), rope.new_empty(num_tokens, 1))
    store_latents_kernel[(num_tokens, 2)](
        *(projected, q_norm, kv_norm, rope, *cache.latents, cache.rotary, slots, *query, projected.stride(0), eps),
        *(*widths, *map(next_power_of_2, widths)),
        **launch_options(),
    )
    return query


@triton.jit(do_not_specialize=["slots", "num_tokens"])
def store_index_keys_kernel(
    projected: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    basis: tl.tensor,
    eps: float,
    rope: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    slots: tl.tensor,
    stride: int,
    num_tokens: int,
    WIDTH: tl.constexpr,
    ANGLES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    token = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], num_tokens - 1).to(tl.int64)
    channel = tl.arange(0, WIDTH)[None, :]
    gains, biases = tl.load(gain + channel), tl.load(bias + channel)
    pdl_wait_and_trigger()
    x = tl.load(projected + token * stride + channel).to(tl.float32)
    x -= tl.sum(x, 1, keep_dims=True) / WIDTH
    x = round_bf16(x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps) * gains + biases)
    keys = change_basis(rotate_rows(x, rope + token * 2 * ANGLES, WIDTH, ANGLES), basis)
    _store_row(codes, scales, tl.load(slots + token).to(tl.int64), keys, WIDTH)


def store_index_keys(projected: Tensor, weights: KeyWeights, rope: Tensor, cache: Records, slots: Tensor) -> None:
    assert projected.stride(1) == 1 and weights.basis.is_contiguous()
    num_tokens, width = projected.shape
    store_index_keys_kernel[(triton.cdiv(num_tokens, KEY_ROWS),)](
        *(projected, *weights, rope, *cache, slots, projected.stride(0), num_tokens, width, rope.shape[2], KEY_ROWS),
        **launch_options(),
    )
