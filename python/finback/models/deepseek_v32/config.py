"""V3.2's config, checked."""

import math
from typing import Annotated, Any, Literal

import msgspec
from torch import Tensor

from finback.models.settings import Count, Fp8, Width, check_rules, read_settings
from finback.models.unread import refuse_unread
from finback.models.yarn import Yarn, rope_frequencies

Positive = Annotated[float, msgspec.Meta(gt=0)]
Multiple = Annotated[int, msgspec.Meta(gt=0, multiple_of=16)]  # of a matrix instruction's depth


class SharpenedYarn(Yarn, frozen=True, kw_only=True):
    """YaRN that also sharpens the softmax."""

    mscale: Positive
    mscale_all_dim: Positive


class QuantConfig(Fp8, frozen=True, kw_only=True):
    weight_block_size: tuple[Count, Width]


class DeepseekV32Config(msgspec.Struct, frozen=True, kw_only=True):
    """The keys of `config.json`, under their own names."""

    quantization_config: QuantConfig
    vocab_size: Count
    hidden_size: Width
    num_hidden_layers: Count
    rms_norm_eps: float
    tie_word_embeddings: bool = False

    num_attention_heads: Count
    q_lora_rank: Width
    kv_lora_rank: Width
    qk_nope_head_dim: Multiple
    qk_rope_head_dim: Multiple
    v_head_dim: Width
    attention_bias: bool = False
    rope_theta: Annotated[float, msgspec.Meta(gt=1)]
    rope_scaling: SharpenedYarn | None = None
    rope_interleave: bool = True

    index_n_heads: Count
    index_head_dim: Literal[32, 64, 128, 256]  # the order of a Hadamard matrix
    index_topk: Count

    first_k_dense_replace: Annotated[int, msgspec.Meta(ge=0)]
    intermediate_size: Width
    moe_layer_freq: Literal[1] = 1
    moe_intermediate_size: Width
    n_routed_experts: Count
    n_shared_experts: Count = 1
    num_experts_per_tok: Count
    n_group: Count
    topk_group: Count
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    hidden_act: Literal["silu"] = "silu"
    norm_topk_prob: bool = True
    routed_scaling_factor: float

    def __post_init__(self) -> None:
        yarn, (group_size, ungrouped) = self.rope_scaling, divmod(self.n_routed_experts, self.n_group)
        rules = {
            "tie_word_embeddings must be false": not self.tie_word_embeddings,
            "attention_bias must be false": not self.attention_bias,
            "rope_interleave must be true": self.rope_interleave,
            "rope_scaling's mscale must equal its mscale_all_dim": yarn is None or yarn.mscale == yarn.mscale_all_dim,
            "qk_rope_head_dim exceeds index_head_dim": self.qk_rope_head_dim <= self.index_head_dim,
            "n_group must divide n_routed_experts into groups of two or more": group_size > 1 and not ungrouped,
            "topk_group exceeds n_group": self.topk_group <= self.n_group,
            "num_experts_per_tok exceeds the experts of topk_group groups": (
                self.num_experts_per_tok <= self.topk_group * group_size
            ),
        }
        check_rules(rules)

    @property
    def softmax_scale(self) -> float:
        yarn = self.rope_scaling
        sharpening = 1 + 0.1 * yarn.mscale_all_dim * math.log(max(yarn.factor, 1)) if yarn else 1
        return sharpening**2 / math.sqrt(self.qk_nope_head_dim + self.qk_rope_head_dim)

    def frequencies(self) -> Tensor:
        return rope_frequencies(self.qk_rope_head_dim, self.rope_theta, self.rope_scaling)


def read_hf_config(settings: dict[str, Any]) -> DeepseekV32Config:
    hf_config = read_settings(settings, DeepseekV32Config, "DeepSeek-V3.2")
    implied: dict[str, list[Any]] = {
        "head_dim": [hf_config.qk_rope_head_dim],  # to Transformers, the width that RoPE turns
        "qk_head_dim": [hf_config.qk_nope_head_dim + hf_config.qk_rope_head_dim],
        "layer_types": ["indexed_attention", "deepseek_sparse_attention"],
    }
    refuse_unread(
        settings, (*DeepseekV32Config.__struct_fields__, "num_nextn_predict_layers", "num_key_value_heads"), implied
    )
    return hf_config
