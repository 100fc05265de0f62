"""The layer stack, in two stages that meet inside the last KV source."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from finback.config import Config
from finback.models.allocator import Allocator
from finback.models.common import Common, make_common
from finback.models.deepseek_v41.attention import Cache, Selection
from finback.models.deepseek_v41.config import DeepseekV41Config, read_hf_config
from finback.models.deepseek_v41.drafter import allocate_drafter
from finback.models.deepseek_v41.engram import Engram
from finback.models.deepseek_v41.layer import Layer, Merge
from finback.models.deepseek_v41.ngrams import allocate_classes
from finback.models.deepseek_v41.vision import Tower
from finback.models.hyper.dspark import Dspark, stream_mean
from finback.models.hyper.formats import SKIPPED, fp8_as_stored
from finback.models.hyper.shell import Shell
from finback.models.kv_cache import Pools
from finback.models.step import Step
from finback_kernels.mhc.streams import Streams


class Carried(NamedTuple):
    """What the body hands to the tail."""

    means: tuple[Tensor, ...]  # of the streams at the drafter's target layers so far
    values: Tensor  # the streams'
    mix: Tensor
    candidate_blocks: Tensor | None


@dataclass(frozen=True)
class DeepseekV41:
    common: Common[DeepseekV41Config]
    shell: Shell
    layers: tuple[Layer, ...]
    merge: Merge
    drafter: Dspark[Cache] | None
    tower: Tower | None

    def declare_cache(self, pools: Pools) -> Cache:
        heads = [layer.attention.heads for layer in self.layers]
        heads += [stage.heads for stage in self.drafter.stages] if self.drafter else []
        return Cache(
            windows=tuple(each.declare_window(pools.window(index)) for index, each in enumerate(heads)),
            compressed={
                index: layer.compressor.declare_cache(pools, index)
                for index, layer in enumerate(self.layers)
                if layer.compressor is not None
            },
        )

    def body(self, step: Step, cache: Cache) -> Carried:
        split, metadata = self.common.hf_config.first_tail_layer, self.shell.metadata_builder.build(step)
        streams, selection, means = self.shell.start(step.token_ids, step.images), Selection(), []
        for index, layer in enumerate(self.layers[:split]):
            start = layer.enter(streams, step, cache)
            if index in self._tapped:
                means.append(stream_mean(start))
            streams, selection = layer.attend(start, metadata, cache, selection)
            del start
            streams = layer.feed_forward(streams, step)
        streams = self.layers[split].enter(streams, step, cache, attends=False).streams
        return Carried(tuple(means), streams.values, streams.finished_mix, selection.candidate_blocks)

    def tail(self, step: Step, cache: Cache, carried: Carried) -> Tensor:
        return self._run_tail(step, cache, carried)[0]

    def tail_with_features(self, step: Step, cache: Cache, carried: Carried) -> tuple[Tensor, Tensor]:
        hidden, means = self._run_tail(step, cache, carried)
        return hidden, torch.cat(means, 1)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.shell.head.logits(hidden)

    def counters(self) -> dict[str, int]:
        return self.common.counters()

    @property
    def _tapped(self) -> frozenset[int]:
        """The layers whose input the drafter reads."""
        return self.drafter.target_layers if self.drafter else frozenset()

    def _run_tail(self, step: Step, cache: Cache, carried: Carried) -> tuple[Tensor, list[Tensor]]:
        split, metadata = self.common.hf_config.first_tail_layer, self.shell.metadata_builder.build(step)
        streams, selection = Streams(carried.values, carried.mix), Selection(None, carried.candidate_blocks)
        means = list(carried.means)
        for index, layer in enumerate(self.layers[split:], split):
            start = layer.enter(streams, step, cache) if index > split else layer.attention_connection.read(streams)
            if index in self._tapped:
                means.append(stream_mean(start))
            streams, selection = layer.attend(start, metadata, cache, selection)
            del start
            streams = layer.feed_forward(streams, step)
        return self.merge.read(streams).x, means


def skipped_patterns(config: Config) -> dict[str, str]:
    images = {"for images": r"vision\.|aligner\.|image_(start|end|newline)$|.*\.ffn\.gate\.bias_vl$"}
    if config.vision:
        images = {"for images": r"mtp\..*\.ffn\.gate\.bias_vl$"}  # drafts are text
    return SKIPPED | images | ({} if config.speculation else {"the drafter's": r"mtp\."})


def allocate(config: Config, root: Allocator) -> DeepseekV41:
    hf_config = read_hf_config(config.model.settings)
    root = root.encoded(fp8_as_stored(root, "layers.0.attn.wq_a"))
    common, shell = make_common(hf_config, root), Shell.allocate(root, hf_config, computes_pre=False)
    drafter = allocate_drafter(config, root, common, shell)
    classes = allocate_classes(config, root, hf_config) if hf_config.engram_layer_ids else None

    def allocate_layer(index: int) -> Layer:
        allocator, engram = root.below(f"layers.{index}"), None
        if classes is not None and index in hf_config.engram_layer_ids:
            on_host = config.engram_placement == "cpu"
            engram = Engram.allocate(allocator.below("engram"), hf_config, index, classes, on_host, common.quantize)
        return Layer.allocate(allocator, index, common, engram, sees_images=config.vision is not None)

    layers = tuple(map(allocate_layer, range(hf_config.num_hidden_layers)))
    tower = Tower.allocate(root, config.vision, hf_config.hidden_size) if config.vision else None
    return DeepseekV41(common, shell, layers, Merge.allocate(root, hf_config), drafter, tower)
