"""The layer stack, as a body and a tail that meet inside the last KV source.

A pipeline may cut it between any two layers. A stage whose layers read an earlier stage's compressed cache keeps a
copy, which it fills from the source's projection of every token. The selection that is in force crosses the cut too.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from finback.config import Config
from finback.config.layout import PipelineStage
from finback.models.allocator import Allocator
from finback.models.common import Common, make_common
from finback.models.crossing import Crossing, Row
from finback.models.deepseek_v41.attention import Cache, CacheWriter, Selection, projected_name
from finback.models.deepseek_v41.config import DeepseekV41Config, read_hf_config
from finback.models.deepseek_v41.drafter import allocate_drafter
from finback.models.deepseek_v41.engram import Engram
from finback.models.deepseek_v41.layer import Layer, Merge
from finback.models.deepseek_v41.ngrams import allocate_classes
from finback.models.deepseek_v41.vision import Tower
from finback.models.hyper.dspark import Dspark, received_means, stream_mean, tapped_layers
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
    stage: PipelineStage
    borrowed: CacheWriter | None  # of an earlier stage's KV source
    layers: tuple[Layer, ...]  # the stage's
    merge: Merge | None  # on the last stage, as is the drafter
    drafter: Dspark[Cache] | None
    tapped: frozenset[int]  # the layers whose input the drafter reads
    tower: Tower | None  # on the first stage

    def declare_cache(self, pools: Pools) -> Cache:
        heads = [layer.attention.heads for layer in self.layers]
        heads += [stage.heads for stage in self.drafter.stages] if self.drafter else []
        writers = [self.borrowed] if self.borrowed else []
        writers += [layer.compressor.writer for layer in self.layers if layer.compressor]
        numbered = enumerate(heads, self.stage.layers.start)
        # Other servers know a layer's tensors by their order. A stage may borrow these alone, so they come first.
        compressed = {writer.source: writer.declare_cache(pools) for writer in writers}
        windows = {index: each.declare_window(pools.window(index)) for index, each in numbered}
        return Cache(windows=windows, compressed=compressed)

    def declare_crossing(self, cut: int) -> Crossing:
        hf_config, shared = self.common.hf_config, {}
        n, hidden = hf_config.hc_mult, hf_config.hidden_size
        rows = {"streams": Row((n, hidden)), "mix": Row((n * (n + 2),), torch.float32)}
        if num_means := sum(layer < cut for layer in self.tapped):
            rows["means"] = Row((num_means * hidden,))
        if 0 <= hf_config.candidate_source_layer_id < cut <= max(hf_config.index_source_layer_ids):
            rows["candidate_blocks"] = Row((hf_config.candidate_topk_blocks,), torch.int32)
        if (source := hf_config.source_across(cut)) is not None:
            width = hf_config.compress_ratios[source] * hf_config.head_dim
            shared[projected_name(source)] = Row((width,), torch.float32)
            if not hf_config.role(cut).indexes:
                rows["selected_slots"] = Row((hf_config.index_topk,), torch.int32)
        return Crossing(shared, rows) if cut > hf_config.first_tail_layer else Crossing(shared | rows, {})

    def body(self, step: Step, cache: Cache) -> Carried | None:
        """It carries nothing unless the stage has the layer in which the body ends."""
        split, first = self.common.hf_config.first_tail_layer, self.stage.layers.start
        if self.borrowed is not None:
            self.borrowed.store(step.received[projected_name(self.borrowed.source)], step, cache)
        if first > split:
            return None
        streams, selection, means = self._run_layers(range(first, split), step, cache, None)
        if split not in self.stage.layers:
            self._hand_on(step, streams, selection, means)
            return None
        streams = self.layers[split - first].enter(streams, step, cache, attends=False).streams
        return Carried(tuple(means), streams.values, streams.finished_mix, selection.candidate_blocks)

    def tail(self, step: Step, cache: Cache, carried: Carried | None) -> Tensor:
        return self._run_tail(step, cache, carried)[0]

    def tail_with_features(self, step: Step, cache: Cache, carried: Carried | None) -> tuple[Tensor, Tensor]:
        hidden, means = self._run_tail(step, cache, carried)
        return hidden, torch.cat(means, 1)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.shell.logits(hidden)

    def counters(self) -> dict[str, int]:
        return self.common.counters()

    def _run_tail(self, step: Step, cache: Cache, carried: Carried | None) -> tuple[Tensor, list[Tensor]]:
        late_layers = range(self.common.hf_config.first_tail_layer, self.stage.layers.stop)
        streams, selection, means = self._run_layers(late_layers, step, cache, carried)
        if self.merge is None:
            return self._hand_on(step, streams, selection, means), means
        return self.merge.read(streams).x, means

    def _run_layers(
        self, indices: range, step: Step, cache: Cache, carried: Carried | None
    ) -> tuple[Streams, Selection, list[Tensor]]:
        """Those of them that the stage has. If something is `carried`, the body has entered the first."""
        metadata = self.shell.metadata_builder.build(step)
        streams, selection, means = self._start(step, carried)
        for index, layer in enumerate(self.layers, self.stage.layers.start):
            if index not in indices:
                continue
            is_entered = carried is not None and index == indices.start
            start = layer.attention_connection.read(streams) if is_entered else layer.enter(streams, step, cache)
            if index in self.tapped:
                means.append(stream_mean(start))
            streams, selection = layer.attend(start, metadata, cache, selection)
            del start
            streams = layer.feed_forward(streams, step)
        return streams, selection, means

    def _start(self, step: Step, carried: Carried | None) -> tuple[Streams, Selection, list[Tensor]]:
        if carried is not None:
            return Streams(carried.values, carried.mix), Selection(None, carried.candidate_blocks), list(carried.means)
        if self.stage.is_first:
            return self.shell.start(step.token_ids, step.images), Selection(), []
        selection = Selection(step.received.get("selected_slots"), step.received.get("candidate_blocks"))
        return Streams(step.received["streams"], step.received["mix"]), selection, received_means(step)

    def _hand_on(self, step: Step, streams: Streams, selection: Selection, means: list[Tensor]) -> Tensor:
        """Any reader writes the pending output. Returns the streams that it has written."""
        written = self.layers[-1].attention_connection.peek(streams).streams
        step.hand_on(
            streams=written.values,
            mix=written.finished_mix,
            means=torch.cat(means, 1) if means else None,
            selected_slots=selection.slots,
            candidate_blocks=selection.candidate_blocks,
        )
        return written.values


def skipped_patterns(config: Config) -> dict[str, str]:
    images = {"for images": r"vision\.|aligner\.|image_(start|end|newline)$|.*\.ffn\.gate\.bias_vl$"}
    if config.vision:
        images = {"for images": r"mtp\..*\.ffn\.gate\.bias_vl$"}  # drafts are text
    return SKIPPED | images | ({} if config.speculation else {"the drafter's": r"mtp\."})


def allocate(config: Config, root: Allocator) -> DeepseekV41:
    hf_config = read_hf_config(config.model.settings)
    root = root.encoded(fp8_as_stored(root, "layers.0.attn.wq_a"))
    common = make_common(hf_config, root)
    stage = PipelineStage.of(config, root.ranks.pipeline.rank)
    shell = Shell.allocate(root, hf_config, stage, drafts=config.speculation is not None, computes_pre=False)
    drafter = allocate_drafter(config, root, common, shell) if stage.is_last else None
    has_engram = any(layer in stage.layers for layer in hf_config.engram_layer_ids)
    classes = allocate_classes(config, root, hf_config) if has_engram else None
    borrowed = None
    if (source := hf_config.source_across(stage.layers.start)) is not None:
        borrowed = CacheWriter.allocate(root.below(f"layers.{source}.attn"), hf_config, source, common.quantize)

    def allocate_layer(index: int) -> Layer:
        allocator, engram = root.below(f"layers.{index}"), None
        if classes is not None and index in hf_config.engram_layer_ids:
            on_host = config.engram_placement == "cpu"
            engram = Engram.allocate(allocator.below("engram"), hf_config, index, classes, on_host, common.quantize)
        return Layer.allocate(allocator, index, common, engram, sees_images=config.vision is not None)

    layers = tuple(map(allocate_layer, stage.layers))
    tower = Tower.allocate(root, config.vision, hf_config.hidden_size) if config.vision and stage.is_first else None
    merge = Merge.allocate(root, hf_config) if stage.is_last else None
    return DeepseekV41(common, shell, stage, borrowed, layers, merge, drafter, tapped_layers(config), tower)
