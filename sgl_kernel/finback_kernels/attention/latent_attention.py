"""Sparse multi-head latent attention: every head's keys and values are projections of one cached latent a token."""

from typing import NamedTuple

import torch
from torch import Tensor

from finback_kernels.formats import Format, Records, Rows
from finback_kernels.gemm.linear import quantize_rows
from finback_kernels.kv_cache.kv_store import rotate
from finback_kernels.op import op


class LatentCache(NamedTuple):
    latents: Records  # Q8R, C wide
    rotary: Tensor  # [slots, R] in the activation dtype: the channels of a key that RoPE turned, the same for all heads


class UpProjections(NamedTuple):
    """What turns a latent into each head's key and value, in the activation dtype."""

    keys: Tensor  # [H, P, C]
    values: Tensor  # [H, V, C]


@op
def latent_attention(
    q: Tensor, rope: Tensor, up: UpProjections, cache: LatentCache, slots: Tensor, scale: float, quantize: bool
) -> Rows:
    """Attends with `q` [T, H, P + R], not yet rotated, and returns [T, H * V] under Q8.

    `slots` [T, K] holds each query's rows, then -1; a query with none gives zeros. The key projection is applied to the
    query and the value projection to the weighted sum, so that no head's keys or values are ever formed.
    """
    num_plain, mixed = up.keys.shape[1], q.new_empty(*q.shape[:2], up.keys.shape[2])
    absorbed = torch.einsum("thp,hpc->thc", q[..., :num_plain].float(), up.keys.float()).to(q.dtype)
    queries = torch.cat([absorbed, rotate(q[..., num_plain:], rope)], -1).float()
    for first in range(0, len(q), 64):  # in parts, to bound the gathered rows' memory
        part = slice(first, first + 64)
        chosen = slots[part, : max(int((slots[part] >= 0).sum(1).max()), 1)]
        distinct, places = chosen.clamp(min=0).unique(return_inverse=True)
        rows = torch.cat([Format.Q8R.read(cache.latents, distinct), cache.rotary[distinct].float()], -1)[places]
        seen = chosen >= 0
        rows.masked_fill_(~seen[..., None], 0)
        logits = torch.where(seen[:, None], queries[part] @ rows.mT * scale, torch.finfo(torch.float32).min)
        mixed[part] = logits.softmax(-1) @ rows[..., : mixed.shape[2]]
    heads = torch.einsum("thc,hvc->thv", mixed.float(), up.values.float()).to(q.dtype)
    return quantize_rows.twin(heads.flatten(1), quantize)
