"""V4's two drafters, of which a checkpoint holds one: MTP in V4-Flash, and DSpark in V4-Flash-0731."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from finback.config import Config
from finback.models.common import Common
from finback.models.deepseek_v4.attention import Cache
from finback.models.deepseek_v4.geometry import Geometry, Role
from finback.models.deepseek_v4.layer import Layer, OwnConnection, load_merge
from finback.models.drafter_checks import require_drafter
from finback.models.hyper import dspark
from finback.models.hyper.heads import Heads, Lookups, Positioning
from finback.models.hyper.shell import Shell, unmixed
from finback.models.mtp import Mtp
from finback.models.settings import read_settings
from finback.models.step import Step
from finback.models.tensors import Tensors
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
    def load(cls, root: Tensors, number: int, common: Common[Geometry]) -> "Stage":
        return cls(Layer.load(root.below(f"mtp.{number}"), Role(), common), common.geometry.num_hidden_layers + number)

    @property
    def heads(self) -> Heads:
        return self.layer.attention.heads

    def window(self, cache: Cache) -> Records:
        return cache[self.cache_index].window

    def __call__(self, streams: Streams, lookups: Lookups, cache: Cache) -> Streams:
        streams = self.layer.attend(self.layer.enter(streams), lookups, cache[self.cache_index])
        return self.layer.feed_forward(streams, lookups.step)


class NormedMap(NamedTuple):
    norm: Tensor
    weight: Matrix

    @classmethod
    def load(cls, tensors: Tensors, letter: str, width: int) -> "NormedMap":
        return cls(tensors.gain(f"{letter}norm.weight", width), tensors.linear(f"{letter}_proj", width, width))


@dataclass(frozen=True)
class NextLayer:
    """Its features are all the streams, unmerged and unnormed, flattened to [T, nD]."""

    stream_map: NormedMap
    token_map: NormedMap
    stage: Stage
    merge: OwnConnection
    positioning: Positioning

    def store(self, features: Tensor, embedded: Tensor, step: Step, cache: Cache) -> None:
        start = self.stage.layer.enter(self._join(features, embedded))
        self.stage.heads.store(start.rows, step, self.positioning.plain_rope(step), self.stage.window(cache))

    def __call__(self, features: Tensor, embedded: Tensor, step: Step, cache: Cache) -> tuple[Tensor, Tensor]:
        end = self.merge.read(self.stage(self._join(features, embedded), self.positioning.lookups(step), cache))
        return end.x, end.streams.values.flatten(1)

    def _join(self, features: Tensor, embedded: Tensor) -> Streams:
        streams = self._map(features.reshape(-1, embedded.shape[1]), self.stream_map).unflatten(0, (len(embedded), -1))
        return unmixed(streams + self._map(embedded, self.token_map)[:, None])

    def _map(self, x: Tensor, by: NormedMap) -> Tensor:
        return linear(quantize_rows(rms_norm(x, by.norm, self.merge.eps), self.stage.heads.quantize), by.weight)


Drafter = dspark.Dspark | Mtp[NextLayer]


def stages_of(drafter: Drafter | None) -> tuple[dspark.Stage, ...]:
    if drafter is None:
        return ()
    return (drafter.layer.stage,) if isinstance(drafter, Mtp) else drafter.stages


def load_drafter(config: Config, root: Tensors, common: Common[Geometry], shell: Shell) -> Drafter | None:
    if config.speculation is None:
        return None
    require_drafter(config.speculation, root.weights, mtp="mtp.0.h_proj.weight", dspark=dspark.TELLTALE)
    geometry, own, num_drafts = common.geometry, common.for_drafter(), config.speculation.num_drafts
    if config.speculation.drafter == "mtp":
        tensors, hidden = root.below("mtp.0"), geometry.hidden_size
        maps = NormedMap.load(tensors, "h", hidden), NormedMap.load(tensors, "e", hidden)
        layer = NextLayer(*maps, Stage.load(root, 0, own), load_merge(tensors, geometry), shell.positioning)
        return Mtp(layer, shell.embedding, shell.head, geometry.hc_mult * hidden, num_drafts)
    settings = read_settings(config.model.settings, DsparkSettings, "DSpark")
    stages = tuple(Stage.load(root, number, own) for number in range(settings.num_stages))
    merge = load_merge(root.below(f"mtp.{len(stages) - 1}"), geometry)
    return dspark.Dspark.load(root, settings, shell, stages, merge, ("markov_w1", "markov_w2"), num_drafts)
