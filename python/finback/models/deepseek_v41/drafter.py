"""V4.1's DSpark drafter, whose stages have expert counts of their own."""

from dataclasses import dataclass, replace

import msgspec

from finback.config import Config
from finback.models.allocator import Allocator
from finback.models.common import Common
from finback.models.deepseek_v41.attention import Cache, Selection
from finback.models.deepseek_v41.config import DeepseekV41Config
from finback.models.deepseek_v41.layer import Layer, Merge
from finback.models.drafter_checks import require_drafter
from finback.models.hyper import dspark
from finback.models.hyper.heads import AttentionMetadata, Heads
from finback.models.hyper.shell import Shell
from finback.models.settings import Count, read_settings
from finback_kernels.formats import Records
from finback_kernels.mhc.streams import Streams


class Settings(dspark.Settings, frozen=True, kw_only=True):
    num_nextn_predict_layers: Count
    dspark_n_routed_experts: Count
    dspark_num_experts_per_tok: Count

    def _rules(self) -> dict[str, bool]:
        fits = self.dspark_num_experts_per_tok <= self.dspark_n_routed_experts
        return super()._rules() | {"dspark_num_experts_per_tok exceeds dspark_n_routed_experts": fits}


@dataclass(frozen=True)
class Stage:
    layer: Layer

    @property
    def heads(self) -> Heads:
        return self.layer.attention.heads

    def window(self, cache: Cache) -> Records:
        return cache.windows[self.layer.attention.layer]

    def __call__(self, streams: Streams, metadata: AttentionMetadata, cache: Cache) -> Streams:
        streams, _ = self.layer.attend(self.layer.enter(streams, metadata.step, cache), metadata, cache, Selection())
        return self.layer.feed_forward(streams, metadata.step)


def allocate_drafter(
    config: Config, root: Allocator, common: Common[DeepseekV41Config], shell: Shell
) -> dspark.Dspark[Cache] | None:
    if config.speculation is None:
        return None
    require_drafter(config.speculation, root.catalog, dspark=dspark.TELLTALE)
    settings = read_settings(config.model.settings, Settings, "DSpark")
    hf_config = msgspec.structs.replace(
        common.hf_config,
        n_routed_experts=settings.dspark_n_routed_experts,
        num_experts_per_tok=settings.dspark_num_experts_per_tok,
    )
    own = replace(common.for_drafter(), hf_config=hf_config)
    parts = [root.below(f"mtp.{index}") for index in range(settings.num_nextn_predict_layers)]
    stages = tuple(
        Stage(Layer.allocate(part, index, own)) for index, part in enumerate(parts, hf_config.num_hidden_layers)
    )
    merge = Merge.allocate(parts[-1], hf_config)
    return dspark.Dspark.allocate(
        root, settings, shell, stages, merge, ("embed", "head"), config.speculation.num_drafts
    )
