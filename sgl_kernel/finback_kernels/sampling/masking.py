"""Takes the tokens that a grammar forbids out of a draw."""

import torch
from torch import Tensor

from finback_kernels.op import any_dtype_op

# Sampling refuses infinite logits. This stays finite through any penalty and temperature, and outweighs any bias.
MASKED = -1e31
WORD_BITS = 32


@any_dtype_op
def mask_logits(logits: Tensor, masks: Tensor, mask_indices: Tensor) -> Tensor:
    """Float32 [T, V] logits, with `MASKED` for each token whose bit is clear. Logits that are not finite stay.

    `masks` is int32 [M, ceil(V / 32)], lowest bit first. `mask_indices` is int32 [T], with -1 for a row left alone.
    """
    shifts = torch.arange(WORD_BITS, dtype=torch.int32, device=logits.device)
    bits = (masks[mask_indices.clamp(min=0), :, None] >> shifts) & 1
    forbidden = (bits.flatten(1)[:, : logits.shape[1]] == 0) & (mask_indices >= 0)[:, None]
    return logits.masked_fill(forbidden & logits.isfinite(), MASKED)
