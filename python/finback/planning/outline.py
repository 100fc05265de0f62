"""Loads one rank's model on the `meta` device, where tensors have sizes and no memory, and measures it."""

import importlib
import math
from collections.abc import Container
from dataclasses import dataclass

import torch
from torch import Tensor

from finback.config import Config
from finback.errors import StartupError
from finback.models.weights import FIXED_DTYPES, Stored, Weights, part_shape
from finback.parallel.groups import Group, Ranks, Share
from finback.worker.device import measure_pages, storage_bytes
from finback.worker.sizing import PageBytes
from finback_kernels.formats import SCALE_BLOCK

META = torch.device("meta")
_TABLE = ".engram.embed."


@dataclass(frozen=True)
class Outline:
    weight_bytes: int  # without Engram's tables
    spread_bytes: int  # the most that FP8 weights grow by if their scales are widely spread
    engram_bytes: int  # this rank's share on the GPU, or the node's one copy in host memory
    page_bytes: PageBytes


class Shapes(Weights):
    """Weights with no values. Notes the name, shape, kind and typical size of each part that is read.

    It holds the tensors of `names`, a checkpoint's index, or else every tensor.
    """

    def __init__(self, names: Container[str] | None = None) -> None:
        self._names = names
        self.reads: list[tuple[str, tuple[int, ...], Stored, float]] = []

    def __contains__(self, name: str) -> bool:
        return self._names is None or name in self._names

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        stored: Stored,
        device: torch.device,
        *,
        typical: float = 1.0,
        part: tuple[slice, ...] = (),
    ) -> Tensor:
        if name not in self:
            raise StartupError(
                f"tensor {name} is missing from the checkpoint's index; use the checkpoint in its released format, and "
                "check that config.json and any --json-model-override-args describe it"
            )
        shape = part_shape(shape, part)
        self.reads.append((name, shape, stored, typical))
        return torch.empty(shape, dtype=FIXED_DTYPES.get(stored, torch.bfloat16), device=META)


def outline_rank(config: Config, shapes: Shapes) -> Outline:
    """Rank 0, whose share of whatever does not divide is the largest."""
    replica, attention, dp = (Group(0, size) for size in (config.tp_size, config.attn_tp_size, config.attn_dp_size))
    ranks = Ranks(replica, attention, dp, Group(), Group(), Share(0, config.ep_size), Share(0, config.moe_tp_size))
    model = importlib.import_module(f"finback.models.{config.model.family}").load(config, shapes, META, ranks)
    engram_bytes = sum(math.prod(shape) for name, shape, *_ in shapes.reads if _TABLE in name)  # packed
    fp8_bytes = sum(
        math.prod(shape) for name, shape, kind, _ in shapes.reads if kind is Stored.E4M3 and _TABLE not in name
    )
    return Outline(
        weight_bytes=storage_bytes(model, META.type) - engram_bytes,
        spread_bytes=fp8_bytes // SCALE_BLOCK,  # a tile that is rescaled keeps a byte for each block
        engram_bytes=engram_bytes,
        page_bytes=measure_pages(model, config.page_size),
    )
