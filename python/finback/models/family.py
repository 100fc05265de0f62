"""What a family's package offers, and the two steps that make a model of it: allocating, and filling."""

import importlib
from dataclasses import replace
from typing import Any, Protocol, cast

import torch

from finback.config import Config
from finback.models.allocator import Allocator
from finback.models.model import Model
from finback.models.slots import Slots
from finback.models.weights import Catalog, Weights
from finback.parallel.groups import ALONE, Ranks


class Package(Protocol):
    def allocate(self, config: Config, root: Allocator) -> Model:
        """One rank's model, with a drafter if `config` asks for one. Its weights have no values yet."""

    def skipped_patterns(self, config: Config) -> dict[str, str]:
        """For each reason to leave a checkpoint's tensor unread, a pattern that the start of its name matches."""

    def sample_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        """The overrides that cut the model down to a layer of each kind, for the self-test."""


def package_of(config: Config) -> Package:
    return cast(Package, importlib.import_module(f"finback.models.{config.model.family}"))


def allocate(
    config: Config, catalog: Catalog, device: torch.device, ranks: Ranks = ALONE, *, quantize: bool = False
) -> tuple[Model, Slots]:
    """On `meta` it takes no memory. The run-time quantisers are on in bfloat16; `quantize` turns them on in float32."""
    dtype, slots = torch.float32 if config.dtype == "float32" else torch.bfloat16, Slots()
    root = Allocator(catalog, slots, device, dtype, ranks, quantize or dtype != torch.float32)
    if config.places_experts and ranks.experts.size > 1:
        root = replace(root, num_redundant_experts=config.ep_num_redundant_experts)
    model = package_of(config).allocate(config, root)
    catalog.check(config, slots.parts(), ranks.pipeline.rank)
    return model, slots


def load(
    config: Config, weights: Weights, device: torch.device, ranks: Ranks = ALONE, *, quantize: bool = False
) -> tuple[Model, Slots]:
    model, slots = allocate(config, weights, device, ranks, quantize=quantize)
    slots.fill(weights, device)
    return model, slots
