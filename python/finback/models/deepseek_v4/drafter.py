"""V4's two drafters, of which a checkpoint holds one: MTP in V4-Flash, and DSpark in V4-Flash-0731."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from finback.config import Config
from finback.models.allocator import Allocator
from finback.models.common import Common
from finback.models.deepseek_v4.attention import Cache
from finback.models.deepseek_v4.config import DeepseekV4Config, Role
from finback.models.deepseek_v4.layer import Layer, OwnConnection, allocate_merge
from finback.models.drafter_checks import require_drafter
from finback.models.hyper import dspark
from finback.models.hyper.heads import AttentionMetadata, Heads, MetadataBuilder
from finback.models.hyper.shell import Shell, unmixed
from finback.models.mtp import Mtp
from finback.models.settings import read_settings
from finback.models.step import Step
from finback_kernels.elementwise.norm import rms_norm
from finback_kernels.formats import Matrix, Records
from finback_kernels.gemm.linear import linear, quantize_rows
from finback_kernels.mhc.streams import Streams


class DsparkSettings(dspark.Settings, frozen=True, kw_only=True):
    @property
    def num_stages(self) -> int:
        """The released config's `num_nextn_predict_layers` is MTP's."""
        return len(self.compress_ratios) - self.num_hidden_layers

    def _rules(self) -> dict[str, bool]:
        return super()._rules() | {"compress_ratios needs an entry for each DSpark stage": self.num_stages > 0}


@dataclass(frozen=True)
class Stage:
    """A layer of either drafter. Its cache follows those of the target's layers."""

    layer: Layer
    cache_index: int

    @classmethod
    def allocate(cls, root: Allocator, number: int, common: Common[DeepseekV4Config]) -> "Stage":
        return cls(
            Layer.allocate(root.below(f"mtp.{number}"), Role(), common), common.hf_config.num_hidden_layers + number
        )

    @property
    def heads(self) -> Heads:
        return self.layer.attention.heads

    def window(self, cache: Cache) -> Records:
        return cache[self.cache_index].window

    def __call__(self, streams: Streams, metadata: AttentionMetadata, cache: Cache) -> Streams:
        streams = self.layer.attend(self.layer.enter(streams), metadata, cache[self.cache_index])
        return self.layer.feed_forward(streams, metadata.step)


class NormedLinear(NamedTuple):
    norm: Tensor
    weight: Matrix

    @classmethod
    def allocate(cls, allocator: Allocator, letter: str, width: int) -> "NormedLinear":
        return cls(allocator.gain(f"{letter}norm.weight", width), allocator.linear(f"{letter}_proj", width, width))


@dataclass(frozen=True)
class NextLayer:
    """Its features are all the streams, unmerged and unnormed, flattened to [T, nD]."""

    h_proj: NormedLinear
    e_proj: NormedLinear
    stage: Stage
    merge: OwnConnection
    metadata_builder: MetadataBuilder

    def store(self, features: Tensor, embedded: Tensor, step: Step, cache: Cache) -> None:
        start = self.stage.layer.enter(self._join(features, embedded))
        self.stage.heads.store(start.quantized, step, self.metadata_builder.plain_rope(step), self.stage.window(cache))

    def __call__(self, features: Tensor, embedded: Tensor, step: Step, cache: Cache) -> tuple[Tensor, Tensor]:
        end = self.merge.read(self.stage(self._join(features, embedded), self.metadata_builder.build(step), cache))
        return end.x, end.streams.values.flatten(1)

    def _join(self, features: Tensor, embedded: Tensor) -> Streams:
        streams = self._project(features.reshape(-1, embedded.shape[1]), self.h_proj).unflatten(0, (len(embedded), -1))
        return unmixed(streams + self._project(embedded, self.e_proj)[:, None])

    def _project(self, x: Tensor, by: NormedLinear) -> Tensor:
        return linear(quantize_rows(rms_norm(x, by.norm, self.merge.eps), self.stage.heads.quantize), by.weight)


Drafter = dspark.Dspark[Cache] | Mtp[NextLayer]


def stages_of(drafter: Drafter | None) -> tuple[dspark.Stage[Cache], ...]:
    if drafter is None:
        return ()
    return (drafter.layer.stage,) if isinstance(drafter, Mtp) else drafter.stages


def allocate_drafter(config: Config, root: Allocator, common: Common[DeepseekV4Config], shell: Shell) -> Drafter | None:
    if config.speculation is None:
        return None
    require_drafter(config.speculation, root.catalog, mtp="mtp.0.h_proj.weight", dspark=dspark.TELLTALE)
    hf_config, own, num_drafts = common.hf_config, common.for_drafter(), config.speculation.num_drafts
    if config.speculation.drafter == "mtp":
        allocator, hidden = root.below("mtp.0"), hf_config.hidden_size
        projections = NormedLinear.allocate(allocator, "h", hidden), NormedLinear.allocate(allocator, "e", hidden)
        layer = NextLayer(
            *projections, Stage.allocate(root, 0, own), allocate_merge(allocator, hf_config), shell.metadata_builder
        )
        assert shell.embedding is not None and shell.head is not None
        return Mtp(layer, shell.embedding, shell.head, hf_config.hc_mult * hidden)
    settings = read_settings(config.model.settings, DsparkSettings, "DSpark")
    stages = tuple(Stage.allocate(root, number, own) for number in range(settings.num_stages))
    merge = allocate_merge(root.below(f"mtp.{len(stages) - 1}"), hf_config)
    return dspark.Dspark.allocate(root, settings, shell, stages, merge, ("markov_w1", "markov_w2"), num_drafts)
