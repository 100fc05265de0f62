"""Allocates one rank's model on the `meta` device, where tensors have sizes and no memory, and measures it."""

from collections.abc import Container
from dataclasses import dataclass, replace

import torch

from finback.config import Config
from finback.config.choices import ChoiceShape
from finback.models.family import allocate
from finback.models.weights import Catalog, Part
from finback.parallel.groups import Group, Ranks, Share
from finback.worker.device import measure_pages, storage_bytes
from finback.worker.sizing import PageBytes
from finback_kernels.formats import Layout
from finback_kernels.gpu import cards
from finback_kernels.matrices import has_tiles

META = torch.device("meta")


@dataclass(frozen=True)
class Outline:
    weight_bytes: int  # without Engram's tables
    engram_bytes: int  # this rank's share on the GPU, or the node's one copy in host memory
    page_bytes: PageBytes
    has_deep_gemm: bool  # whether the card can run it; its extra is taken to be installed


class _Outlined(Catalog):
    def fold(self, scales: list[tuple[Part, Part]]) -> bool:
        """A plan allows for NVFP4's own size. The check before a launch must not refuse what fits once it is folded."""
        return self.lists(scales[0][0].name)


def outline_stages(config: Config, capability: tuple[int, int], names: Container[str] | None = None) -> list[Outline]:
    return [outline_rank(config, capability, names, pp_rank) for pp_rank in range(config.pp_size)]


def outline_rank(
    config: Config, capability: tuple[int, int], names: Container[str] | None = None, pp_rank: int = 0
) -> Outline:
    """A stage's first rank, whose share of what does not divide is the largest. `names` are the checkpoint's."""
    catalog = _Outlined(names, Layout.TILES if has_tiles(capability) else Layout.BLOCKS)
    replica, attention, dp = (Group(0, size) for size in (config.tp_size, config.attn_tp_size, config.attn_dp_size))
    ranks = Ranks(replica, attention, dp, Group(), Group(), Share(0, config.ep_size), Share(0, config.moe_tp_size))
    model, slots = allocate(config, catalog, META, replace(ranks, pipeline=Group(pp_rank, config.pp_size)))
    engram_bytes = storage_bytes([slot.target for slot in slots.declared if slot.is_table], META.type)
    weight_bytes = storage_bytes(model, META.type) - engram_bytes
    page_bytes = measure_pages(model, config.page_size, ChoiceShape.of(config))
    features = cards.FEATURES.get(capability, cards.Feature.NONE)
    return Outline(weight_bytes, engram_bytes, page_bytes, cards.Feature.TCGEN05 in features)
