"""DSpark: a few extra layers draft a whole block in one pass, and a Markov head links each draft to the one before.

The target's tokens reach those layers only as window KV, made from stream means that the target records.
"""

from dataclasses import dataclass
from typing import Annotated, Generic, NamedTuple, Protocol, TypeVar

import msgspec
import torch
from torch import Tensor

from finback.config import Config
from finback.models.allocator import Allocator
from finback.models.drafter import Drafting, Drafts
from finback.models.hyper.connections import Input
from finback.models.hyper.heads import AttentionMetadata, Heads
from finback.models.hyper.shell import Shell
from finback.models.settings import Count, check_rules, read_settings
from finback.models.step import Step
from finback_kernels.elementwise.norm import rms_norm
from finback_kernels.formats import Matrix, Records
from finback_kernels.gemm.linear import linear, plain_linear, quantize_rows
from finback_kernels.mhc.streams import Streams

TELLTALE = "mtp.0.main_proj.weight"

Index = Annotated[int, msgspec.Meta(ge=0)]
Cache = TypeVar("Cache", contravariant=True)


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """Keys of `config.json`, under their own names. The block's size is the server's number of drafts."""

    vocab_size: Count
    num_hidden_layers: Count
    compress_ratios: tuple[int, ...]
    dspark_noise_token_id: Index
    dspark_target_layer_ids: Annotated[tuple[Index, ...], msgspec.Meta(min_length=1)]
    dspark_markov_rank: Count

    def __post_init__(self) -> None:
        check_rules(self._rules())

    def _rules(self) -> dict[str, bool]:
        layers, num_layers = self.dspark_target_layer_ids, self.num_hidden_layers
        return {
            "dspark_noise_token_id is not in the vocabulary": self.dspark_noise_token_id < self.vocab_size,
            "dspark_target_layer_ids repeats a layer": len(set(layers)) == len(layers),
            "dspark_target_layer_ids names a layer past the last": max(layers) < num_layers,
            "compress_ratios must be 0 past the last layer": not any(self.compress_ratios[num_layers:]),
        }


class Stage(Protocol[Cache]):
    """One of the family's own layers, with a window and no compressed cache. `cache` is the whole model's."""

    @property
    def heads(self) -> Heads: ...

    def window(self, cache: Cache) -> Records: ...

    def __call__(self, streams: Streams, metadata: AttentionMetadata, cache: Cache) -> Streams: ...


class Merge(Protocol):
    def read(self, streams: Streams) -> Input:
        """The head's input."""

    def read_weights(self, end: Input) -> Tensor:
        """The float32 weights [T, n] with which `read` summed the streams."""


class Markov(NamedTuple):
    """Whole on every rank: a block's drafts are serial, and each would otherwise wait for two collectives."""

    embedding: Tensor  # [V, Rm]
    head: Tensor  # [V, Rm]
    confidence: Tensor  # [D + Rm] float32

    @classmethod
    def allocate(cls, allocator: Allocator, settings: Settings, hidden_size: int, names: tuple[str, str]) -> "Markov":
        rank = settings.dspark_markov_rank
        embedding, head = (allocator.values(f"markov_head.{name}.weight", settings.vocab_size, rank) for name in names)
        return cls(embedding, head, allocator.float32("confidence_head.proj.weight", 1, hidden_size + rank)[0])


def tapped_layers(config: Config) -> frozenset[int]:
    """The target's layers that DSpark reads, if it is the drafter. They may lie on any pipeline stage."""
    if config.speculation is None or config.speculation.drafter != "dspark":
        return frozenset()
    return frozenset(read_settings(config.model.settings, Settings, "DSpark").dspark_target_layer_ids)


def received_means(step: Step) -> list[Tensor]:
    """Those of earlier pipeline stages, side by side."""
    return [step.received["means"]] if "means" in step.received else []


def stream_mean(start: Input) -> Tensor:
    """What DSpark reads of a target layer: [T, D]."""
    return start.streams.values.mean(1)


@dataclass(frozen=True)
class Dspark(Generic[Cache]):
    shell: Shell  # the target's
    context_projection: Matrix
    context_norm: Tensor
    stages: tuple[Stage[Cache], ...]
    merge: Merge
    markov: Markov
    noise_id: int
    num_drafts: int
    kept_width: int = 0

    @classmethod
    def allocate(
        cls,
        root: Allocator,
        settings: Settings,
        shell: Shell,
        stages: tuple[Stage[Cache], ...],
        merge: Merge,
        markov_names: tuple[str, str],
        num_drafts: int,
    ) -> "Dspark[Cache]":
        hidden, layers = stages[0].heads.hf_config.hidden_size, frozenset(settings.dspark_target_layer_ids)
        return cls(
            shell=shell,
            context_projection=root.linear("mtp.0.main_proj", hidden, len(layers) * hidden),
            context_norm=root.gain("mtp.0.main_norm.weight", hidden),
            stages=stages,
            merge=merge,
            markov=Markov.allocate(root.below(f"mtp.{len(stages) - 1}"), settings, hidden, markov_names),
            noise_id=settings.dspark_noise_token_id,
            num_drafts=num_drafts,
        )

    def absorb(self, step: Step, cache: Cache, features: Tensor, next_ids: Tensor) -> None:
        eps, quantize = self.stages[0].heads.hf_config.rms_norm_eps, self.stages[0].heads.quantize
        context = rms_norm(linear(quantize_rows(features, quantize), self.context_projection), self.context_norm, eps)
        quantized, rope = quantize_rows(context, quantize), self.shell.metadata_builder.plain_rope(step)
        for stage in self.stages:
            stage.heads.store(quantized, step, rope, stage.window(cache))

    def draft(self, drafting: Drafting, cache: Cache) -> Drafts:
        token_ids, blocks = drafting.anchor_ids, (-1, self.num_drafts)
        end = self._run_blocks(drafting, cache)
        bases = self.shell.logits(end.x).unflatten(0, blocks)
        drafts, links = [], []
        for index in range(self.num_drafts):
            links.append(self.markov.embedding.index_select(0, token_ids))
            token_ids = drafting.choose(index, bases[:, index] + plain_linear(links[-1], self.markov.head))
            drafts.append(token_ids)
        unnormed = (self.merge.read_weights(end)[..., None] * end.streams.values).sum(1).to(end.x.dtype)
        evidence = torch.cat([unnormed.unflatten(0, blocks), torch.stack(links, 1)], -1)
        return Drafts(torch.stack(drafts, 1), (evidence * self.markov.confidence).sum(-1))

    def _run_blocks(self, drafting: Drafting, cache: Cache) -> Input:
        """A block's own keys go to the window, from the anchor's position on, where `absorb` later replaces them."""
        metadata = self.shell.metadata_builder.build_block(drafting.step(0, self.num_drafts), self.num_drafts)
        token_ids = torch.nn.functional.pad(drafting.anchor_ids[:, None], (0, self.num_drafts - 1), value=self.noise_id)
        streams = self.shell.start(token_ids.flatten())
        for stage in self.stages:
            streams = stage(streams, metadata, cache)
        return self.merge.read(streams)
