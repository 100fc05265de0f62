"""Latent attention: the two up projections are batched products, and between them one kernel reads the cache.

A program serves as many heads of one query as the matrix instruction has rows. A tile of latents is widened to BF16
once, exactly, and serves both products from shared memory. With few queries, several programs share a query's tiles,
and a second kernel blends their results.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from finback_kernels import providers
from finback_kernels.attention import latent_attention_hopper as hopper
from finback_kernels.attention.latent_attention import LatentCache, UpProjections
from finback_kernels.formats import Rows
from finback_kernels.gemm.linear_gpu import quantize_rows
from finback_kernels.gemm.ordered_gemm import ordered_gemm
from finback_kernels.gpu import cards
from finback_kernels.gpu.common import INTERPRETED, launch_options, pdl_wait_and_trigger
from finback_kernels.gpu.e4m3 import from_e4m3
from finback_kernels.gpu.pairs import from_e8m0
from finback_kernels.kv_cache.latent_store_gpu import rotate_rows
from finback_kernels.libraries import flash_mla
from finback_kernels.libraries.entries import FLASH_MLA

LOG2_E = 1.4426950408889634
NO_LOGIT = tl.constexpr(-1e30)
WGMMA_TILE, SMALL_TILE = (64, 64), (16, 32)  # heads and keys. Under `mma.sync` the first would spill
MAX_SPLITS = 32


class LatentConfig(NamedTuple):
    """What the kernel is compiled for."""

    num_heads: int
    plain: int  # P
    latent: int  # C
    rotary: int  # R
    top_k: int
    padded_latent: int
    padded_rotary: int
    padded_top_k: int
    tile_heads: int
    tile_keys: int


@triton.jit
def _load_rows(pool: tl.tensor, starts: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, PADDED)[None, :]
    if WIDTH == PADDED:
        rows = tl.load(pool + starts[:, None] + channel)
    else:
        rows = tl.load(pool + starts[:, None] + channel, channel < WIDTH, other=0)
    return rows


@triton.jit
def _load_slots(slots: tl.tensor, first: tl.tensor, num_keys: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """Past the end this repeats the last slot, so that a tile holds nothing but the query's own rows."""
    return tl.load(slots + tl.minimum(first + tl.arange(0, KEYS), num_keys - 1), num_keys > 0, other=0)


@triton.jit
def _load_tile(pools: tl.tensor, slots: tl.tensor, G: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Codes are held four to a word: bytes that outlive an iteration would take a register each."""
    words, scales, rotary = pools
    slots = slots.to(tl.int64)
    codes = _load_rows(words, slots * (G.latent // 4), G.latent // 4, G.padded_latent // 4)
    return codes, tl.load(scales + slots), _load_rows(rotary, slots * G.rotary, G.rotary, G.padded_rotary)


@triton.jit
def _byte(words: tl.tensor, NUMBER: tl.constexpr, exponents: tl.tensor) -> tl.tensor:
    values = from_e4m3((words >> 8 * NUMBER).to(tl.uint8))
    return (values * from_e8m0(exponents)[:, None]).to(tl.bfloat16)


@triton.jit
def _widen(words: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    """E4M3's bits, placed in a BF16, give its value times 2^-120. A row that passes 57,344 becomes NaN.

    Triton would repeat a plain cast in each product's layout, with narrow loads. It cannot move this one.
    """
    if INTERPRETED:
        low, high = _byte(words, 0, exponents), _byte(words, 3, exponents)
        parts = low, _byte(words, 1, exponents), _byte(words, 2, exponents), high
    else:
        parts = tl.inline_asm_elementwise(
            """{
            .reg .b32 low, high, zero;
            prmt.b32 low, $4, 0, 0x9180;  shl.b32 low, low, 4;  and.b32 low, low, 0x87F087F0;
            prmt.b32 high, $4, 0, 0xB3A2;  shl.b32 high, high, 4;  and.b32 high, high, 0x87F087F0;
            mov.b32 zero, 0x80008000;  fma.rn.bf16x2 low, low, $5, zero;  fma.rn.bf16x2 high, high, $5, zero;
            mov.b32 {$0, $1}, low;  mov.b32 {$2, $3}, high;
            }""",
            "=h,=h,=h,=h,r,r",
            [words, tl.minimum(exponents.to(tl.int32) + 120, 255)[:, None] * 0x00800080],
            (tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16),
            is_pure=False,
            pack=1,
        )
    return tl.interleave(tl.interleave(parts[0], parts[2]), tl.interleave(parts[1], parts[3]))


@triton.jit(do_not_specialize=["num_tokens"])
def latent_attention_kernel(
    absorbed: tl.tensor,
    q: tl.tensor,
    rope: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    rotary: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    q_stride: int,
    num_tokens: int,
    scale: float,
    G: tl.constexpr,
) -> None:
    """Reads `absorbed` [T, H, C], and writes `out` [splits, T, H, C], which may be the same memory."""
    HEADS: tl.constexpr = G.tile_heads
    KEYS: tl.constexpr = G.tile_keys
    BLOCKS: tl.constexpr = (G.num_heads + HEADS - 1) // HEADS
    CHANNELS: tl.constexpr = G.padded_latent
    token, split = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(1)
    head = tl.program_id(0) % BLOCKS * HEADS + tl.arange(0, HEADS)
    real, head = head < G.num_heads, tl.minimum(head, G.num_heads - 1).to(tl.int64)
    slots += token * G.top_k
    pdl_wait_and_trigger()
    place = tl.arange(0, G.padded_top_k)
    num_keys = tl.sum((tl.load(slots + place, place < G.top_k, other=-1) >= 0).to(tl.int32))
    query = _load_rows(absorbed, (token * G.num_heads + head) * G.latent, G.latent, CHANNELS)
    turning = _load_rows(q + token * q_stride + G.plain, head * (G.plain + G.rotary), G.rotary, G.padded_rotary)
    turned = rotate_rows(turning.to(tl.float32), rope + token * G.rotary, G.rotary, G.rotary // 2).to(tl.bfloat16)

    largest, total = tl.full([HEADS], NO_LOGIT, tl.float32), tl.zeros([HEADS], tl.float32)
    mixed = tl.zeros([HEADS, CHANNELS], tl.float32)
    first, stride, pools = split * KEYS, tl.num_programs(1) * KEYS, (words, scales, rotary)
    codes, exponents, keys = _load_tile(pools, _load_slots(slots, first, num_keys, KEYS), G)
    for start in range(first, num_keys, stride):
        next_slots, latents = _load_slots(slots, start + stride, num_keys, KEYS), _widen(codes, exponents)
        weights, decay = tl.zeros([HEADS, KEYS], tl.bfloat16), total
        if start >= 0:  # always; if Triton sees one product feed another, both warp groups compute all of it
            logits = tl.dot(query, tl.trans(latents)) * scale + tl.dot(turned, tl.trans(keys)) * scale
            logits = tl.where(start + tl.arange(0, KEYS)[None, :] < num_keys, logits, NO_LOGIT)
            previous, largest = largest, tl.maximum(largest, tl.max(logits, 1))
            powers, decay = tl.exp2(logits - largest[:, None]), tl.exp2(previous - largest)
            total, weights = total * decay + tl.sum(powers, 1), powers.to(tl.bfloat16)
        codes, exponents, keys = _load_tile(pools, next_slots, G)  # they arrive during the next product
        mixed = tl.dot(weights, latents, mixed * decay[:, None])

    total = tl.maximum(total, 1e-30)
    row, channel = (split * num_tokens + token) * G.num_heads + head, tl.arange(0, CHANNELS)[None, :]
    mixed *= (1 / total)[:, None]
    tl.store(out + row[:, None] * G.latent + channel, mixed, real[:, None] & (channel < G.latent))
    tl.store(log_sums + row, largest + tl.log2(total), real)


@triton.jit(do_not_specialize=["num_splits"])
def blend_kernel(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    num_splits: int,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    split, channel = tl.arange(0, SPLITS), tl.arange(0, PADDED_WIDTH)
    rows, real = split * tl.num_programs(0) + tl.program_id(0), split < num_splits
    pdl_wait_and_trigger()
    logs = tl.load(log_sums + rows, real, other=-float("inf"))
    values = tl.load(parts + rows[:, None] * WIDTH + channel, real[:, None] & (channel < WIDTH), other=0.0)
    shares = tl.exp2(logs - tl.max(logs))
    blended = tl.sum(values.to(tl.float32) * shares[:, None], 0) / tl.sum(shares)
    tl.store(out + tl.program_id(0) * WIDTH + channel, blended, channel < WIDTH)


def _attend(latents: Tensor, q: Tensor, rope: Tensor, cache: LatentCache, slots: Tensor, scale: float) -> None:
    """Replaces the absorbed queries `latents` [T, H, C] by their results. `scale` takes logits to base 2."""
    (num_tokens, num_heads, latent), plain = latents.shape, q.shape[2] - cache.rotary.shape[1]
    widths = latent, q.shape[2] - plain, slots.shape[1]
    card = cards.card_of(q.device)
    tile = WGMMA_TILE if card.capability in (cards.HOPPER, cards.NO_CARD) else SMALL_TILE
    padded = [max(next_power_of_2(width), 16) for width in widths]
    config = LatentConfig._make((num_heads, plain, *widths, *padded, *tile))
    num_programs = num_tokens * cdiv(num_heads, config.tile_heads)
    num_splits = min(max(card.num_sms // num_programs, 1), cdiv(config.top_k, config.tile_keys), MAX_SPLITS)
    if cards.is_deterministic(q.device):
        num_splits = 1
    parts = latents if num_splits == 1 else latents.new_empty(num_splits, *latents.shape)
    log_sums = rope.new_empty(num_splits, num_heads * num_tokens)
    latent_attention_kernel[(num_programs, num_splits)](
        *(latents, q, rope, cache.latents.codes.view(torch.int32), cache.latents.scales, cache.rotary, slots),
        *(parts, log_sums, q.stride(0), num_tokens, scale, config),
        num_warps=8,
        num_stages=1,
        **launch_options(),
    )
    if num_splits > 1:
        blend_kernel[(num_heads * num_tokens,)](
            parts, log_sums, latents, num_splits, latent, config.padded_latent, MAX_SPLITS, **launch_options()
        )


def _project(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """Fills `out` [T, H, N] with `x` [T, H, K] times `weight` [H, N, K]."""
    if cards.is_deterministic(x.device):
        ordered_gemm(x, weight, out)
    else:
        torch.bmm(x.transpose(0, 1), weight.mT, out=out.transpose(0, 1))


def latent_attention(
    q: Tensor, rope: Tensor, up: UpProjections, cache: LatentCache, slots: Tensor, scale: float
) -> Rows:
    assert slots.is_contiguous() and q[0].is_contiguous() and rope.is_contiguous()
    num_heads, plain, latent = up.keys.shape
    latents, heads = q.new_empty(len(q), num_heads, latent), q.new_empty(len(q), *up.values.shape[:2])
    _project(q[..., :plain], up.keys.mT, latents)
    provider = providers.choose("latent_attention", q.device, q, cache, slots)
    attend = {hopper.SOURCE: hopper.attend, FLASH_MLA: flash_mla.attend_latents}.get(provider, _attend)
    attend(latents, q, rope, cache, slots, scale * LOG2_E)
    _project(latents, up.values, heads)
    return quantize_rows(heads.flatten(1))
