"""V4.1's config, checked, and each layer's role."""

from typing import Any, Literal, NamedTuple

from finback.models.hyper.config import Formats, HyperConfig


class QuantConfig(Formats, frozen=True, kw_only=True):
    weight_block_size: tuple[Literal[32], Literal[32]]
    engram_embed_quant: Literal["fp8", "mxfp4"] = "fp8"
    engram_embed_block_size: Literal[32] = 32
    engram_embed_scale_dtype: Literal["ue8m0"] = "ue8m0"
    engram_embed_layers: tuple[int, ...] | None = None  # those with that format; by default, all


class Role(NamedTuple):
    ratio: int  # tokens to a compressed entry; 0 if the layer sees its window only
    source: int | None  # the layer whose compressed cache it reads, which may be itself
    indexes: bool  # it selects entries; other layers reuse the last selection


class DeepseekV41Config(HyperConfig, frozen=True, kw_only=True):
    quantization_config: QuantConfig
    compress_ratios: tuple[Literal[0, 1, 2], ...]
    kv_source_layer_ids: frozenset[int]
    index_source_layer_ids: frozenset[int]
    candidate_source_layer_id: int = -1
    candidate_topk_blocks: int = 0
    candidate_block_size: int = 0

    engram_layer_ids: tuple[int, ...] = ()
    engram_num_embeddings: tuple[int, ...] = ()
    engram_max_ngram_size: int = 1
    engram_n_heads: int = 0
    engram_head_dim: int = 0
    engram_vocab_size: int = 0
    engram_compressed_vocab_size: int = 0
    engram_pad_token_id: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        for layer in range(self.num_hidden_layers):
            ratio, source, indexes = self.role(layer)
            if (ratio or indexes) and (source is None or self.compress_ratios[source] != ratio):
                raise ValueError(f"compress_ratios: layer {layer} has no KV source of ratio {ratio} at or below it")

    def normalizes_routing(self) -> bool:
        return self.norm_topk_prob and self.num_experts_per_tok > 1

    def role(self, layer: int) -> Role:
        """The drafter's stages are numbered after the last layer."""
        if layer >= self.num_hidden_layers:
            return Role(0, None, False)
        ratio = self.compress_ratios[layer]
        source = max((source for source in self.kv_source_layer_ids if source <= layer), default=None)
        return Role(ratio, source if ratio else None, layer in self.index_source_layer_ids)

    def source_across(self, cut: int) -> int | None:
        """The KV source below layer `cut` that a layer from there on reads. There is one at most."""
        sources = (self.role(layer).source for layer in range(cut, self.num_hidden_layers))
        return next((source for source in sources if source is not None and source < cut), None)

    @property
    def first_tail_layer(self) -> int:
        """The last KV source: only its compressor, and the layers below it, must see every token."""
        return max((layer for layer in self.kv_source_layer_ids if layer < self.num_hidden_layers), default=0)

    def _rules(self) -> dict[str, bool]:
        return super()._rules() | {
            "each of kv_source_layer_ids must be among index_source_layer_ids": (
                self.kv_source_layer_ids <= self.index_source_layer_ids
            ),
            "candidate_source_layer_id must be an index source, with a positive block count and size": (
                self.candidate_source_layer_id < 0
                or (
                    self.candidate_source_layer_id in self.index_source_layer_ids
                    and min(self.candidate_topk_blocks, self.candidate_block_size) > 0
                )
            ),
            "engram_num_embeddings needs an entry for each of engram_layer_ids": (
                len(self.engram_num_embeddings) >= len(self.engram_layer_ids)
            ),
            "engram_head_dim must be a multiple of 32": self.engram_head_dim % 32 == 0,
        }


def read_hf_config(settings: dict[str, Any]) -> DeepseekV41Config:
    return DeepseekV41Config.read(
        settings, "DeepSeek-V4.1", "dspark_n_routed_experts", "dspark_num_experts_per_tok", "vision_config"
    )
