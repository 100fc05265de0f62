"""Which CUDA C++ kernels a device runs. Launchers ask here, and take the next kernel for a file that does not serve."""

import functools
from collections.abc import Iterable

import torch

from finback_kernels.gpu import nvrtc


@functools.cache
def _withdrawn(device: torch.device) -> set[str]:
    """It belongs to the device, as the kernels that are loaded on it do."""
    return set()


def serves(file: str, device: torch.device) -> bool:
    return nvrtc.is_hopper(device) and file not in _withdrawn(device)


def withdraw(files: Iterable[str], device: torch.device) -> None:
    """Takes faulty kernels out of use. It must come before weights are packed and graphs are captured."""
    _withdrawn(device).update(files)
