"""What a device can run: its features, less the kernels that the self-test or deterministic inference rules out."""

import functools
from collections.abc import Iterable
from enum import Flag, auto
from typing import Any, NamedTuple

import torch

NO_CARD, HOPPER = (0, 0), (9, 0)  # compute capabilities


class Feature(Flag):
    """What a provider may need beyond Triton."""

    NONE = 0
    CUDA_CPP = auto()  # `nvrtc.py` builds for the card, which has PDL, clusters and TMA
    WGMMA = auto()  # Hopper's asynchronous tensor-core instructions
    TCGEN05 = auto()  # those of Blackwell's data-centre cards, which the libraries' kernels need
    SCALED_DOT = auto()  # Triton's product of two scaled operands, which is made of those


# By compute capability. A card that is not listed runs the Triton kernels alone.
FEATURES = {
    HOPPER: Feature.CUDA_CPP | Feature.WGMMA,
    (10, 0): Feature.CUDA_CPP | Feature.TCGEN05 | Feature.SCALED_DOT,
    (10, 3): Feature.CUDA_CPP | Feature.TCGEN05 | Feature.SCALED_DOT,
    (12, 0): Feature.CUDA_CPP,
    (12, 1): Feature.CUDA_CPP,
}


class Card(NamedTuple):
    """What chooses kernels, and sizes their tiles and grids."""

    capability: tuple[int, int]
    num_sms: int
    shared_bytes: int  # the most for one block


H100 = Card(HOPPER, 132, 227 * 1024)


@functools.cache
def card_of(device: torch.device) -> Card:
    """Without a card, as under Triton's interpreter, launches have an H100's sizes."""
    if device.type != "cuda":
        return H100._replace(capability=NO_CARD)
    found: Any = torch.cuda.get_device_properties(device)  # whose stub lacks a field
    return Card((found.major, found.minor), found.multi_processor_count, found.shared_memory_per_block_optin)


def capability(device: torch.device) -> tuple[int, int]:
    return card_of(device).capability


def features(device: torch.device) -> Feature:
    return FEATURES.get(capability(device), Feature.NONE)


@functools.cache
def _withdrawn(device: torch.device) -> set[str]:
    """It belongs to the device, as the kernels that are loaded on it do."""
    return set()


def withdraw(files: Iterable[str], device: torch.device) -> None:
    """Takes faulty kernels out of use. It must come before weights are packed and graphs are captured."""
    _withdrawn(device).update(files)


_deterministic: set[torch.device] = set()


def set_deterministic(device: torch.device, value: bool) -> None:
    """If so, no launch chooses its order of summation by its number of rows. It must come before the first launch."""
    (_deterministic.add if value else _deterministic.discard)(device)


def is_deterministic(device: torch.device) -> bool:
    return device in _deterministic


def can_run(files: Iterable[str], needs: Feature, device: torch.device) -> bool:
    return needs in features(device) and _withdrawn(device).isdisjoint(files)
