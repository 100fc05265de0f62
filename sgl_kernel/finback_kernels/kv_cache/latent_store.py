"""Norms, RoPE and cache stores of latent attention and its indexer. A row whose slot is -1 stores nothing."""

from typing import NamedTuple

import torch
from torch import Tensor

from finback_kernels.attention.latent_attention import LatentCache
from finback_kernels.elementwise.norm import rms_norm
from finback_kernels.formats import Format, Records, Rows
from finback_kernels.gemm.linear import quantize_rows
from finback_kernels.indexer.entries import change_basis
from finback_kernels.kv_cache.kv_store import rotate
from finback_kernels.op import op


class KeyWeights(NamedTuple):
    """A layer norm, and the basis that follows RoPE."""

    gain: Tensor  # [Di] float32
    bias: Tensor  # [Di] float32
    basis: Tensor
    eps: float


@op
def store_latents(
    projected: Tensor,
    q_norm: Tensor,
    kv_norm: Tensor,
    rope: Tensor,
    cache: LatentCache,
    slots: Tensor,
    eps: float,
    quantize: bool,
) -> Rows:
    """Splits `projected` [T, Rq + C + R]: stores the normed latent and the rotated rest, returns the normed query."""
    query, latent, rotary = projected.split([len(q_norm), len(kv_norm), cache.rotary.shape[1]], -1)
    Format.Q8R.write(cache.latents, slots, rms_norm.twin(latent, kv_norm, eps), quantize)
    cache.rotary[slots[slots >= 0]] = rotate(rotary, rope)[slots >= 0]
    return quantize_rows.twin(rms_norm.twin(query, q_norm, eps), quantize)


@op
def store_index_keys(
    projected: Tensor, weights: KeyWeights, rope: Tensor, cache: Records, slots: Tensor, quantize: bool
) -> None:
    """Norms and rotates `projected` [T, Di], changes its basis and stores it under Q8R."""
    keys = torch.nn.functional.layer_norm(projected.float(), weights.gain.shape, *weights[:2], weights.eps)
    Format.Q8R.write(cache, slots, change_basis(rotate(keys.to(projected.dtype), rope), weights.basis), quantize)
