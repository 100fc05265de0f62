"""The row-wise steps between a GQA layer's matrix products. Each computes in float32 and rounds what it stores."""

from typing import NamedTuple

import torch
from torch import Tensor

from finback_kernels.elementwise.norm import rms
from finback_kernels.op import op


class HeadNorms(NamedTuple):
    """RMS norms over each query and key head."""

    query: Tensor  # [head size]
    key: Tensor
    eps: float


@op
def add_rms_norm(residual: Tensor, updates: Tensor, scale: float, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Adds `scale` times the sum of `updates` [T, k, D] to `residual` [T, D]; returns that and its norm."""
    total = (residual + scale * updates.sum(1, dtype=torch.float32)).to(residual.dtype)
    return total, (rms(total, eps) * weight).to(residual.dtype)


@op
def swiglu(gate_up: Tensor) -> Tensor:
    """Contiguous [T, 2I], the gate's half first, to [T, I]."""
    gate, up = gate_up.float().chunk(2, -1)
    return (torch.nn.functional.silu(gate) * up).to(gate_up.dtype)


@op
def rotate_and_store(qkv: Tensor, norms: HeadNorms | None, rotations: Tensor, slots: Tensor, cache: Tensor) -> Tensor:
    """Norms and rotates the queries and keys, stores the keys and values, and returns the queries.

    Contiguous `qkv` [T, heads + 2 * KV heads, head size] holds queries, keys, then values. Float32 `rotations`
    [T, 2, head size / 2] holds cosines and sines; element i of a head turns with element i + head size / 2. A row
    whose slot is negative stores nothing. `cache` is that of `paged_attention`.
    """
    num_kv_heads = cache.shape[2]
    num_heads = qkv.shape[1] - 2 * num_kv_heads
    heads = qkv[:, :-num_kv_heads].float()
    if norms is not None:
        heads = rms(heads, norms.eps)
        heads[:, :num_heads] *= norms.query
        heads[:, num_heads:] *= norms.key
    (low, high), (cos, sin) = heads.chunk(2, -1), rotations.split(1, 1)
    turned = torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(qkv.dtype)
    stored = (slots >= 0).nonzero()[:, 0]
    cache[slots[stored]] = torch.stack([turned[:, num_heads:], qkv[:, -num_kv_heads:]], 1)[stored]
    return turned[:, :num_heads].contiguous()
