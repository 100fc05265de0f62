"""Engram: table rows addressed by hashed n-grams, gated into the residual streams."""

from typing import NamedTuple

import torch
from torch import Tensor

from finback_kernels.elementwise.norm import rms
from finback_kernels.formats import SCALE_BLOCK, Format, Records
from finback_kernels.op import any_dtype_op, op


class Hasher(NamedTuple):
    classes: Tensor  # [V] int32: each token id's class
    pad_token_id: int  # stands for positions before the sequence
    multipliers: Tensor  # [Ng] int64
    primes: Tensor  # [Ng - 1, He] int64, by n-gram size and head
    offsets: Tensor  # the same shape: each column's first table row


def hash_rows(token_ids: Tensor, history: Tensor, hasher: Hasher) -> Tensor:
    """The table rows of each token: int64 [T, (Ng - 1) * He]."""
    ids = torch.cat([token_ids[:, None], torch.where(history < 0, hasher.pad_token_id, history)], 1)
    terms = hasher.classes[ids] * hasher.multipliers
    hashes = [terms[:, 0]]
    for back in range(1, terms.shape[1]):
        hashes.append(hashes[-1] ^ terms[:, back])
    return (torch.stack(hashes[1:], 1)[..., None] % hasher.primes + hasher.offsets).flatten(1)


def table_format(table: Records) -> Format:
    return Format.Q4I if table.codes.shape[1] == table.scales.shape[1] * SCALE_BLOCK // 2 else Format.Q8


def row_width(table: Records) -> int:
    return table.codes.shape[1] * (1 if table_format(table).is_fp8 else 2)


@any_dtype_op
def engram_gather(token_ids: Tensor, history: Tensor, hasher: Hasher, table: Records, dtype: torch.dtype) -> Tensor:
    """Each token's dequantised rows, side by side: [T, columns * De]. The table may be in pinned host memory.

    It is in Q8 or Q4I. A row outside it gives zeros, so that a rank can hold a share of it.
    """
    rows = hash_rows(token_ids, history, hasher).to(table.codes.device)
    held = (rows >= 0) & (rows < len(table.codes))
    out = rows.new_zeros(*rows.shape, row_width(table), dtype=torch.float32)
    out[held] = table_format(table).read(table, rows[held])
    return out.flatten(1).to(token_ids.device, dtype)


@op
def engram_update(values: Tensor, key_values: Tensor, gains: Tensor, eps: float, marks: Tensor | None = None) -> Tensor:
    """Adds the gated value to the streams [T, n, D], except those of tokens with one of the bool `marks` [T, 1].

    `key_values` [T, (n + 1) D] holds a key for each stream and then the value. `gains` [n, D] is the float32 product
    of the query's and the key's norm weights.
    """
    n, width = gains.shape
    keys, value = key_values.float().unflatten(-1, (n + 1, width)).split([n, 1], 1)
    agreement = (rms(values, eps) * gains * rms(keys, eps)).sum(-1, keepdim=True) * width**-0.5
    gate = agreement.abs().clamp(min=1e-6).sqrt().copysign(agreement).sigmoid()
    updated = (values.float() + gate * value).to(values.dtype)
    return updated if marks is None else torch.where(marks[..., None], values, updated)
