"""The layer stack. Every layer writes a cache of its own, so all of it is the body."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from finback.config import Config
from finback.config.layout import PipelineStage
from finback.models.allocator import Allocator
from finback.models.common import Common, make_common
from finback.models.crossing import Crossing, Row
from finback.models.deepseek_v4.attention import Cache, LayerCache
from finback.models.deepseek_v4.config import FP8_BLOCK, DeepseekV4Config, read_hf_config
from finback.models.deepseek_v4.drafter import Drafter, allocate_drafter, stages_of
from finback.models.deepseek_v4.layer import Layer, OwnConnection, allocate_merge
from finback.models.hyper.dspark import received_means, stream_mean, tapped_layers
from finback.models.hyper.formats import SKIPPED, fp8_as_stored
from finback.models.hyper.shell import Shell, unmixed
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
    stage: PipelineStage
    layers: tuple[Layer, ...]  # the stage's
    merge: OwnConnection | None  # on the last stage, as is the drafter
    drafter: Drafter | None
    tapped: frozenset[int]  # the layers whose output DSpark reads

    def declare_cache(self, pools: Pools) -> Cache:
        layers = enumerate(self.layers, self.stage.layers.start)
        cache = {index: layer.attention.declare_cache(pools, index) for index, layer in layers}
        for index, stage in enumerate(stages_of(self.drafter), self.stage.layers.stop):
            cache[index] = LayerCache(stage.heads.declare_window(pools.window(index)), ())
        return cache

    def declare_crossing(self, cut: int) -> Crossing:
        hf_config = self.common.hf_config
        rows = {"streams": Row((hf_config.hc_mult, hf_config.hidden_size))}
        if num_means := sum(layer + 1 < cut for layer in self.tapped):
            rows["means"] = Row((num_means * hf_config.hidden_size,))
        return Crossing(rows, {})

    def body(self, step: Step, cache: Cache) -> Carried | None:
        """DSpark reads the streams that leave its target layers, as the next reader writes them. MTP reads the last."""
        metadata = self.shell.metadata_builder.build(step)
        means = received_means(step)
        streams = self.shell.start(step.token_ids) if self.stage.is_first else unmixed(step.received["streams"])
        for index, layer in enumerate(self.layers, self.stage.layers.start):
            start = layer.enter(streams)
            del streams  # a layer's inputs are large, so each is dropped as soon as it is read
            if index - 1 in self.tapped:
                means.append(stream_mean(start))
            streams = layer.attend(start, metadata, cache[index])
            del start
            streams = layer.feed_forward(streams, step)
        if self.merge is None:  # any reader writes the pending output
            written = self.layers[-1].enter(streams).streams
            step.hand_on(streams=written.values, means=torch.cat(means, 1) if means else None)
            return None
        end = self.merge.read(streams)
        if self.stage.layers[-1] in self.tapped:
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
        return self.shell.logits(hidden)

    def counters(self) -> dict[str, int]:
        return self.common.counters()


def skipped_patterns(config: Config) -> dict[str, str]:
    return SKIPPED if config.speculation else SKIPPED | {"the drafter's": r"mtp\."}


def allocate(config: Config, root: Allocator) -> DeepseekV4:
    hf_config, root = read_hf_config(config.model.settings), root.encoded(fp8(FP8_BLOCK))
    root = root.encoded(fp8_as_stored(root, "layers.0.attn.wq_a"))
    common = make_common(hf_config, root)
    stage = PipelineStage.of(config, root.ranks.pipeline.rank)
    shell = Shell.allocate(root, hf_config, stage, drafts=config.speculation is not None, computes_pre=True)
    drafter = allocate_drafter(config, root, common, shell) if stage.is_last else None
    layers = [Layer.allocate(root.below(f"layers.{index}"), hf_config.role(index), common) for index in stage.layers]
    merge = allocate_merge(root, hf_config) if stage.is_last else None
    return DeepseekV4(common, shell, stage, tuple(layers), merge, drafter, tapped_layers(config))
