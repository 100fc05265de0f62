"""The layer stack, in two stages that meet inside the last KV source."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from finback.config import Config
from finback.models.common import Common, make_common
from finback.models.deepseek_v41.attention import Cache, Selection
from finback.models.deepseek_v41.config import DeepseekV41Config, read_hf_config
from finback.models.deepseek_v41.drafter import load_drafter
from finback.models.deepseek_v41.engram import Engram
from finback.models.deepseek_v41.layer import Layer, Merge
from finback.models.deepseek_v41.ngrams import read_classes
from finback.models.hyper.dspark import Dspark, stream_mean
from finback.models.hyper.shell import Shell
from finback.models.kv_cache import Pools
from finback.models.step import Step
from finback.models.weight_loader import WeightLoader
from finback.models.weights import Weights
from finback.parallel.groups import ALONE, Ranks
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
    drafter: Dspark | None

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
        streams, selection, means = self.shell.start(step.token_ids), Selection(), []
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


def load(
    config: Config, weights: Weights, device: torch.device, ranks: Ranks = ALONE, *, quantize: bool = False
) -> DeepseekV41:
    """Loads the text model. `quantize` turns the run-time quantisers on in float32."""
    hf_config, root = read_hf_config(config.model.settings), WeightLoader.open(config, weights, device, ranks)
    common, shell = make_common(hf_config, root, quantize), Shell.load(root, hf_config, computes_pre=False)
    drafter, classes = load_drafter(config, root, common, shell), None
    if hf_config.engram_layer_ids:
        classes = read_classes(config.model.folder, hf_config, dummy=config.load_format == "dummy").to(device)

    def load_layer(index: int) -> Layer:
        loader, engram = root.below(f"layers.{index}"), None
        if classes is not None and index in hf_config.engram_layer_ids:
            on_host = config.engram_placement == "cpu"
            engram = Engram.load(loader.below("engram"), hf_config, index, classes, on_host, common.quantize)
        return Layer.load(loader, index, common, engram)

    layers = tuple(map(load_layer, range(hf_config.num_hidden_layers)))
    return DeepseekV41(common, shell, layers, Merge.load(root, hf_config), drafter)
