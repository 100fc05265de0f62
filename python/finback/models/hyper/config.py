"""The part of the config that V4.1 shares with V4."""

from typing import Annotated, Any, Literal, Self

import msgspec
from torch import Tensor

from finback.models.settings import Count, Fp8, Width, check_rules, read_settings
from finback.models.unread import refuse_unread
from finback.models.yarn import Yarn, rope_frequencies

# The drafters check these, if they run.
_DRAFTER_KEYS = (
    "num_nextn_predict_layers dspark_block_size dspark_noise_token_id dspark_target_layer_ids dspark_markov_rank"
)


class Formats(Fp8, frozen=True, kw_only=True):
    """`config/weight_formats.py` names the values that are refused, and `formats.py` asks the tensors."""

    expert_dtype: Literal["fp4", "fp8"] = "fp4"
    # ModelOpt's account of what it has converted.
    moe_quant_algo: Literal["NVFP4"] | None = None
    quant_algo: Literal["MIXED_PRECISION", "NVFP4"] | None = None
    kv_cache_quant_algo: None = None
    group_size: Literal[16] | None = None
    quantized_layers: dict[str, Any] | None = None
    config_groups: dict[str, Any] | None = None
    ignore: tuple[str, ...] = ()
    producer: dict[str, Any] | None = None


class HyperConfig(msgspec.Struct, frozen=True, kw_only=True):
    """Keys of `config.json`, under their own names."""

    quantization_config: Formats
    expert_dtype: Literal["fp4", "fp8"] | None = None

    vocab_size: Count
    hidden_size: Width
    num_hidden_layers: Count
    rms_norm_eps: float

    num_attention_heads: Count
    head_dim: Width
    qk_rope_head_dim: Annotated[int, msgspec.Meta(gt=0, multiple_of=2)]
    q_lora_rank: Width
    o_groups: Count
    o_lora_rank: Width
    sliding_window: Count
    rope_theta: float
    compress_rope_theta: float
    rope_scaling: Yarn | None = None

    compress_ratios: tuple[int, ...]
    index_n_heads: Count
    index_head_dim: Width
    index_topk: Count

    hc_mult: Count
    hc_sinkhorn_iters: Count
    hc_eps: float

    n_routed_experts: Count
    num_experts_per_tok: Count
    n_shared_experts: Literal[1] = 1
    moe_intermediate_size: Width
    scoring_func: Literal["sqrtsoftplus"] = "sqrtsoftplus"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    hidden_act: Literal["silu"] = "silu"
    norm_topk_prob: bool = True
    routed_scaling_factor: float
    swiglu_limit: Annotated[float, msgspec.Meta(gt=0)]

    @classmethod
    def read(cls, settings: dict[str, Any], family: str, *other_keys: str) -> Self:
        hf_config = read_settings(settings, cls, family)
        implied: dict[str, list[Any]] = {"num_key_value_heads": [1]}
        refuse_unread(settings, (*cls.__struct_fields__, *_DRAFTER_KEYS.split(), *other_keys), implied)
        return hf_config

    def __post_init__(self) -> None:
        check_rules(self._rules())

    def normalizes_routing(self) -> bool:
        return self.norm_topk_prob

    def frequencies(self, *, compressed: bool) -> Tensor:
        """RoPE's float32 frequencies. Layers with a compressed cache use YaRN's, for everything in them."""
        if compressed:
            return rope_frequencies(self.qk_rope_head_dim, self.compress_rope_theta, self.rope_scaling)
        return rope_frequencies(self.qk_rope_head_dim, self.rope_theta, None)

    def _rules(self) -> dict[str, bool]:
        return {
            "compress_ratios needs an entry for each layer": len(self.compress_ratios) >= self.num_hidden_layers,
            "o_groups must divide num_attention_heads": self.num_attention_heads % self.o_groups == 0,
            "qk_rope_head_dim exceeds a head": self.qk_rope_head_dim <= min(self.head_dim, self.index_head_dim),
            "num_experts_per_tok exceeds n_routed_experts": self.num_experts_per_tok <= self.n_routed_experts,
        }
