"""What a device can run: its features, and the kernels that the self-test has withdrawn from it."""

import functools
from collections.abc import Iterable
from enum import Flag, auto

import torch

NO_CARD, HOPPER = (0, 0), (9, 0)  # compute capabilities


class Feature(Flag):
    """What a provider may need beyond Triton."""

    NONE = 0
    CUDA_CPP = auto()  # `nvrtc.py` builds for the card, which has PDL, clusters and TMA
    WGMMA = auto()  # Hopper's asynchronous tensor-core instructions


FEATURES = {HOPPER: Feature.CUDA_CPP | Feature.WGMMA}  # by compute capability


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else NO_CARD


def features(device: torch.device) -> Feature:
    return FEATURES.get(capability(device), Feature.NONE)


@functools.cache
def _withdrawn(device: torch.device) -> set[str]:
    """It belongs to the device, as the kernels that are loaded on it do."""
    return set()


def withdraw(files: Iterable[str], device: torch.device) -> None:
    """Takes faulty kernels out of use. It must come before weights are packed and graphs are captured."""
    _withdrawn(device).update(files)


def can_run(files: Iterable[str], needs: Feature, device: torch.device) -> bool:
    return needs in features(device) and _withdrawn(device).isdisjoint(files)
