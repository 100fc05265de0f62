"""The layer stack. Every layer writes a cache of its own, so all of it is the body."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from finback.config import Config
from finback.models.allocator import Allocator
from finback.models.common import Common, make_common
from finback.models.deepseek_v4.attention import Cache, LayerCache
from finback.models.deepseek_v4.config import FP8_BLOCK, DeepseekV4Config, read_hf_config
from finback.models.deepseek_v4.drafter import Drafter, allocate_drafter, stages_of
from finback.models.deepseek_v4.layer import Layer, OwnConnection, allocate_merge
from finback.models.hyper.dspark import Dspark, stream_mean
from finback.models.hyper.formats import SKIPPED, fp8_as_stored
from finback.models.hyper.shell import Shell
from finback.models.kv_cache import Pools
from finback.models.mtp import Mtp
from finback.models.quantized import fp8
from finback.models.step import Step


class Carried(NamedTuple):
    hidden: Tensor  # the final states
    features: Tensor | None  # for the drafter, if there is one


@dataclass(frozen=True)
class DeepseekV4:
    common: Common[DeepseekV4Config]
    shell: Shell
    layers: tuple[Layer, ...]
    merge: OwnConnection
    drafter: Drafter | None

    def declare_cache(self, pools: Pools) -> Cache:
        stages = enumerate(stages_of(self.drafter), len(self.layers))
        drafts = (LayerCache(stage.heads.declare_window(pools.window(index)), ()) for index, stage in stages)
        return *(layer.attention.declare_cache(pools, index) for index, layer in enumerate(self.layers)), *drafts

    def body(self, step: Step, cache: Cache) -> Carried:
        """DSpark reads the streams that leave its target layers, as the next reader writes them. MTP reads the last."""
        tapped = self.drafter.target_layers if isinstance(self.drafter, Dspark) else frozenset()
        metadata, streams, means = self.shell.metadata_builder.build(step), self.shell.start(step.token_ids), []
        for index, layer in enumerate(self.layers):
            start = layer.enter(streams)
            del streams  # a layer's inputs are large, so each is dropped as soon as it is read
            if index - 1 in tapped:
                means.append(stream_mean(start))
            streams = layer.attend(start, metadata, cache[index])
            del start
            streams = layer.feed_forward(streams, step)
        end = self.merge.read(streams)
        if len(self.layers) - 1 in tapped:
            means.append(stream_mean(end))
        if isinstance(self.drafter, Mtp):
            return Carried(end.x, end.streams.values.flatten(1))
        return Carried(end.x, torch.cat(means, 1) if means else None)

    def tail(self, step: Step, cache: Cache, carried: Carried) -> Tensor:
        return carried.hidden

    def tail_with_features(self, step: Step, cache: Cache, carried: Carried) -> tuple[Tensor, Tensor]:
        assert carried.features is not None
        return carried.hidden, carried.features

    def logits(self, hidden: Tensor) -> Tensor:
        return self.shell.head.logits(hidden)

    def counters(self) -> dict[str, int]:
        return self.common.counters()


def skipped_patterns(config: Config) -> dict[str, str]:
    return SKIPPED if config.speculation else SKIPPED | {"the drafter's": r"mtp\."}


def allocate(config: Config, root: Allocator) -> DeepseekV4:
    hf_config, root = read_hf_config(config.model.settings), root.encoded(fp8(FP8_BLOCK))
    root = root.encoded(fp8_as_stored(root, "layers.0.attn.wq_a"))
    common, shell = make_common(hf_config, root), Shell.allocate(root, hf_config, computes_pre=True)
    drafter, indices = allocate_drafter(config, root, common, shell), range(hf_config.num_hidden_layers)
    layers = tuple(Layer.allocate(root.below(f"layers.{index}"), hf_config.role(index), common) for index in indices)
    return DeepseekV4(common, shell, layers, allocate_merge(root, hf_config), drafter)
