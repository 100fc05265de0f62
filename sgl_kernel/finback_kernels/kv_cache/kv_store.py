"""Norm, RoPE and cache stores of DeepSeek's attention: window rows, compressed entries and index keys."""

from typing import NamedTuple

import torch
from torch import Tensor

from finback_kernels.elementwise.norm import rms_norm
from finback_kernels.formats import Format, Records, Rows
from finback_kernels.gemm.linear import quantize_rows
from finback_kernels.op import any_dtype_op, op


def rotate(x: Tensor, rope: Tensor, *, back: bool = False) -> Tensor:
    """Turns the adjacent pairs in the last R channels of `x` [T, ..., width] by `rope` [T, 2, R / 2]."""
    cos, sin = rope.view(len(rope), *[1] * (x.ndim - 2), *rope.shape[1:]).unbind(-2)
    sin = -sin if back else sin
    num_plain = x.shape[-1] - 2 * rope.shape[-1]
    even, odd = x[..., num_plain::2].float(), x[..., num_plain + 1 :: 2].float()
    turned = torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)
    return torch.cat([x[..., :num_plain], turned.to(x.dtype)], -1)


@any_dtype_op
def rope_table(positions: Tensor, frequencies: Tensor) -> Tensor:
    """The cosines and sines of each row's angles: float32 [T, 2, R / 2]."""
    angles = positions.float()[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], 1)


@any_dtype_op
def window_lookup(
    positions: Tensor, req_indices: Tensor, floors: Tensor, table: Tensor, page_size: int, window: int
) -> Tensor:
    """The window slots that each row sees, newest first, then -1: int32 [T, W]."""
    seen = positions[:, None] - torch.arange(window, dtype=torch.int32, device=positions.device)
    slots = table[req_indices[:, None], seen.clamp(min=0) // page_size] * page_size + seen % page_size
    return torch.where(seen >= floors[:, None], slots, -1)


@op
def store_window(
    latents: Tensor,
    q_norm: Tensor,
    kv_norm: Tensor,
    rope: Tensor,
    cache: Records,
    slots: Tensor,
    eps: float,
    quantize: bool,
) -> Rows:
    """Splits `latents` [T, Rq + Dh]: stores the normed, rotated window rows and returns the normed query latent."""
    query, kv = latents.split([len(q_norm), len(kv_norm)], -1)
    Format.Q8.write(cache, slots, rotate(rms_norm.twin(kv, kv_norm, eps), rope), quantize)
    return quantize_rows.twin(rms_norm.twin(query, q_norm, eps), quantize)


class CompressorWeights(NamedTuple):
    norm: Tensor  # [Dh]
    key_projection: Tensor  # [Di, Dh]
    key_norm: Tensor  # [Di]
    frequencies: Tensor  # [R / 2] float32
    ratio: int  # 1 or 2
    eps: float


class CompressedCache(NamedTuple):
    """One KV source's pools. A token's entry is at `slot // ratio`."""

    entries: Records  # Q4C
    keys: Records  # Q4I
    open_groups: Tensor  # ratio 2: float32 [window slots / 2, 2 Dh], the projections of tokens at even positions


@op
def store_compressed(
    weights: CompressorWeights,
    projected: Tensor,
    cache: CompressedCache,
    positions: Tensor,
    slots: Tensor,
    window_slots: Tensor,
    quantize: bool,
) -> None:
    """Stores the entry and the index key of every group that a row completes, unless its slot is -1.

    `projected` is float32 [T, ratio * Dh]: the values and, at ratio 2, the gates. A group's first token is either the
    row before (whose window slot is then one less) or was left in `open_groups` by an earlier step. That pool is
    addressed by position, so chunk boundaries, prefix hits and rejected drafts need no special care.
    """
    ratio, dtype = weights.ratio, weights.norm.dtype
    completes = (positions % ratio == ratio - 1) & (slots >= 0)
    pooled = projected[completes]
    if ratio == 2:
        opens = (positions % 2 == 0) & (window_slots >= 0)
        cache.open_groups[window_slots[opens] // 2] = projected[opens]
        values, gates = torch.stack([cache.open_groups[window_slots[completes] // 2], pooled]).chunk(2, -1)
        pooled = (values * gates.softmax(0)).sum(0)
    entry = rms_norm.twin(pooled.to(dtype), weights.norm, weights.eps)
    key = rms_norm.twin((entry.float() @ weights.key_projection.float().T).to(dtype), weights.key_norm, weights.eps)
    rope = rope_table.twin(positions[completes] - (ratio - 1), weights.frequencies)
    Format.Q4C.write(cache.entries, slots[completes] // ratio, rotate(entry, rope), quantize)
    Format.Q4I.write(cache.keys, slots[completes] // ratio, rotate(key, rope), quantize)
