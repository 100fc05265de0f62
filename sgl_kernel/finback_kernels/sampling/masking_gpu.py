"""Masks logits in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback_kernels.gpu.common import launch_options, pdl_wait_and_trigger
from finback_kernels.sampling import masking as spec

_BLOCK = 2048
MASKED, WORD_BITS, INF = map(tl.constexpr, (spec.MASKED, spec.WORD_BITS, float("inf")))


def mask_logits(logits: Tensor, masks: Tensor, mask_indices: Tensor) -> Tensor:
    logits = logits.contiguous()
    masked, (num_rows, vocab_size) = torch.empty_like(logits), logits.shape
    grid = (num_rows, triton.cdiv(vocab_size, _BLOCK))
    _mask_kernel[grid](masked, logits, masks, mask_indices, masks.stride(0), vocab_size, _BLOCK, **launch_options())
    return masked


@triton.jit
def _mask_kernel(
    masked: tl.tensor,
    logits: tl.tensor,
    masks: tl.tensor,
    mask_indices: tl.tensor,
    NUM_WORDS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait_and_trigger()
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, index = tokens < VOCAB, tl.load(mask_indices + row).to(tl.int64)
    values = tl.load(logits + row * VOCAB + tokens, inside, 0.0)
    words = tl.load(masks + index * NUM_WORDS + tokens // WORD_BITS, inside & (index >= 0), -1)
    forbidden = (((words >> (tokens % WORD_BITS)) & 1) == 0) & (tl.abs(values) < INF)
    tl.store(masked + row * VOCAB + tokens, tl.where(forbidden, MASKED, values), inside)
