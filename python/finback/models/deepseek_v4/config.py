"""V4's config, checked, and each layer's role."""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from finback.models.hyper.config import Formats, HyperConfig

FP8_BLOCK = 128
SPARSE_RATIO = 4  # such layers have overlapping blocks, and an indexer that selects among the entries


class QuantConfig(Formats, frozen=True, kw_only=True):
    weight_block_size: tuple[Literal[128], Literal[128]]


class Role(NamedTuple):
    """The default is a draft layer's."""

    ratio: int = 0  # tokens to a compressed entry; 0 if the layer sees its window only
    hashed: bool = False  # a token's id fixes its experts


class DeepseekV4Config(HyperConfig, frozen=True, kw_only=True):
    quantization_config: QuantConfig
    compress_ratios: tuple[Literal[0, 4, 128], ...]  # those past `num_hidden_layers` are the draft layers'
    num_hash_layers: Annotated[int, msgspec.Meta(ge=0)]

    def role(self, layer: int) -> Role:
        return Role(self.compress_ratios[layer], layer < self.num_hash_layers)

    def _rules(self) -> dict[str, bool]:
        return super()._rules() | {"index_head_dim must be a power of two": self.index_head_dim.bit_count() == 1}


def read_hf_config(settings: dict[str, Any]) -> DeepseekV4Config:
    return DeepseekV4Config.read(settings, "DeepSeek-V4")
