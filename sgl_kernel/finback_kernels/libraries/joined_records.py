"""Cache rows as FlashMLA reads them: a row's scales follow its codes, and `Records` holds two views of one buffer."""

import torch
from torch import Tensor

from finback_kernels.formats import Format, Records
from finback_kernels.gpu import cards

WIDTH = 512  # of FlashMLA's keys


def should_join(format: Format, width: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Hopper's attention kernels read two tensors, whose rows begin on cache lines."""
    is_attended = width == WIDTH and format in (Format.Q8, Format.Q4C) and dtype != torch.float32
    return is_attended and cards.Feature.TCGEN05 in cards.features(device)


def split(rows: Tensor, format: Format) -> Records:
    num_scales = format.num_blocks(WIDTH)
    return Records(rows[:, :-num_scales], rows[:, -num_scales:])


def joined_stride(cache: Records) -> int:
    """The bytes of a joined row, or 0 if the codes and the scales are tensors of their own."""
    return 0 if cache.codes.stride(0) == cache.codes.shape[1] else cache.codes.stride(0)
