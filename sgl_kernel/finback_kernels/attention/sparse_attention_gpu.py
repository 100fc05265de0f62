"""Sparse attention on the packed caches: checks the arguments and chooses the kernel."""

import torch
from torch import Tensor

from finback_kernels import providers
from finback_kernels.attention import sparse_attention_hopper as hopper
from finback_kernels.attention import sparse_attention_portable as portable
from finback_kernels.attention.sparse_attention import Entries, Keys
from finback_kernels.formats import Rows
from finback_kernels.libraries import flash_mla
from finback_kernels.libraries.entries import FLASH_MLA
from finback_kernels.libraries.joined_records import joined_stride


def empty_output(q: Tensor, num_groups: int) -> Rows:
    values = q.new_empty(len(q), q.shape[1] * q.shape[2], dtype=torch.float8_e4m3fn)
    return Rows(values, q.new_empty(len(q), num_groups, dtype=torch.float32))


def sparse_attention(
    q: Tensor,
    rope: Tensor,
    window: Keys,
    entries: Entries,
    sink: Tensor,
    num_groups: int,
    settled: bool = False,
    norm_eps: float | None = None,
) -> Rows:
    assert q.dtype == torch.bfloat16, "the kernels serve the quantised BF16 model"
    assert rope.dtype == sink.dtype == torch.float32 and q.shape[1] % num_groups == 0
    assert q.is_contiguous() and rope.is_contiguous() and sink.is_contiguous()
    for cache, slots, *paging in filter(None, (window, entries)):
        assert cache.codes.dtype == torch.uint8 and slots.dtype == torch.int32 and (paging or len(slots) == len(q))
        assert slots.is_contiguous() and bool(joined_stride(cache)) == bool(joined_stride(window.cache))
    out = empty_output(q, num_groups)
    if not len(q):
        return out
    call = hopper.Call(q, rope, window, entries, sink, norm_eps)
    provider = providers.choose("sparse_attention", q.device, hopper.AttentionConfig.of(call, num_groups), q, settled)
    if provider == hopper.FEW_SOURCE:
        hopper.attend_few(call, out, settled)
    elif provider == hopper.WIDE_SOURCE:
        hopper.attend_wide(call, out)
    elif provider == hopper.SOURCE:
        hopper.attend(call, out)
    elif provider == FLASH_MLA:
        flash_mla.attend(call, out)
    else:
        portable.attend(call, out)
    return out
