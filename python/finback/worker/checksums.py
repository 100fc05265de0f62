"""Checksums of tensors, made on the device."""

import torch
from torch import Tensor

from finback.messages.control import digest

_CHUNK_WORDS = 2**22


def make_factors(device: torch.device) -> Tensor:
    """The same in every process."""
    words = torch.randint(-(2**63), 2**63 - 1, (_CHUNK_WORDS,), generator=torch.Generator().manual_seed(0))
    return words.to(device) | 1


def checksum(tensors: list[Tensor], factors: Tensor) -> str:
    """Each run of 32-bit words is summed on the device, times random odd factors, so one changed word always shows."""
    sums = []
    for tensor in tensors:
        for run in tensor.reshape(-1).view(torch.uint8).split(4 * len(factors)):
            words = torch.cat([run.to(factors.device), factors.new_zeros(-len(run) % 4, dtype=torch.uint8)]).view(
                torch.int32
            )
            sums.append((words * factors[: len(words)]).sum())
    return digest(torch.stack(sums).tolist() if sums else ())
