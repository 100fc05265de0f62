"""Sparse multi-query attention over a sliding window and selected compressed entries, with a sink."""

from typing import NamedTuple

import torch
from torch import Tensor

from finback_kernels.elementwise.norm import rms
from finback_kernels.formats import Format, Records, Rows
from finback_kernels.gemm.linear import quantize_rows
from finback_kernels.kv_cache.kv_store import rotate
from finback_kernels.op import op


class Keys(NamedTuple):
    """Cache rows that serve as both key and value."""

    cache: Records
    slots: Tensor  # [T, count] int32: each query's rows, then -1


class PagedKeys(NamedTuple):
    """Every entry that a query can see: at position p, the first `(p + 1) // ratio` of its request."""

    cache: Records
    page_table: Tensor
    positions: Tensor  # [T]
    req_indices: Tensor  # [T]
    page_size: int
    ratio: int


Entries = Keys | PagedKeys | None


def format_of(cache: Records, dim: int) -> Format:
    """Q8 and Q4C rows differ in width."""
    return Format.Q8 if cache.codes.shape[1] == dim else Format.Q4C


def _slots(keys: Keys | PagedKeys, part: slice) -> Tensor:
    if isinstance(keys, Keys):
        return keys.slots[part]
    num_visible, per_page = (keys.positions[part, None] + 1) // keys.ratio, keys.page_size // keys.ratio
    entries = torch.arange(int(num_visible.max()), device=num_visible.device)
    slots = keys.page_table[keys.req_indices[part, None], entries // per_page] * per_page + entries % per_page
    return torch.where(entries < num_visible, slots, -1)


def _gather(keys: Keys | PagedKeys, dim: int, part: slice) -> tuple[Tensor, Tensor]:
    slots = _slots(keys, part)
    rows = format_of(keys.cache, dim).read(keys.cache, slots.clamp(min=0))
    return torch.where(slots[..., None] >= 0, rows, 0), slots >= 0


@op
def sparse_attention(
    q: Tensor,
    rope: Tensor,
    window: Keys,
    entries: Entries,
    sink: Tensor,
    num_groups: int,
    quantize: bool,
    settled: bool = False,
    norm_eps: float | None = None,
) -> Rows:
    """Rotates `q` [T, H, Dh], attends, rotates back, and returns [T, H * Dh] under Q8 in `num_groups` groups.

    One softmax covers the window's Q8 rows, the Q8 or Q4C entries and `sink` [H], a float32 logit with no value.
    With `norm_eps`, each head of `q` is first normed without a gain, and rounded.

    `settled` promises that only `q` and the window's rows were written since this op's last call on the stream. A
    kernel may then read the rest while the kernels before it still run.
    """
    out = torch.empty_like(q)
    q = rotate(q if norm_eps is None else rms(q, norm_eps).to(q.dtype), rope)
    for first in range(0, len(q), 64):  # in parts, to bound the gathered rows' memory
        part = slice(first, first + 64)
        sets = [_gather(keys, q.shape[-1], part) for keys in (window, entries) if keys]
        rows, seen = (torch.cat(tensors, 1) for tensors in zip(*sets, strict=True))
        logits = torch.where(seen[:, None], q[part].float() @ rows.mT * q.shape[-1] ** -0.5, -torch.inf)
        weights = torch.cat([logits, sink[:, None].expand(len(logits), -1, 1)], -1).softmax(-1)
        out[part] = weights[..., :-1] @ rows
    return quantize_rows.twin(rotate(out, rope, back=True).flatten(1), quantize, num_groups)
