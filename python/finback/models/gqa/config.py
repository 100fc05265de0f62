"""Reads the five architectures' configs into one description, and refuses what the decoder does not compute."""

from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from finback.config import Config
from finback.errors import StartupError
from finback.models.settings import REMEDY
from finback.models.unread import refuse_unread

Size = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0)]
Parsed = TypeVar("Parsed")

_SHARED_KEYS = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim "
    "rms_norm_eps tie_word_embeddings"
)
# Those that the rotary embedding reads, and the checks below.
_OTHER_KEYS = (
    "rope_theta rope_scaling original_max_position_embeddings hidden_act sliding_window use_sliding_window "
    "max_window_layers"
)
_EXPERT_KEYS = "num_local_experts num_experts_per_tok"
_MULTIPLIER_KEYS = "embedding_multiplier residual_multiplier attention_multiplier logits_scaling"

# Architecture -> the further keys that it reads, and its values where they differ from `GqaConfig`'s defaults.
_ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "LlamaForCausalLM": ("attention_bias mlp_bias", {}),
    "Qwen3ForCausalLM": ("attention_bias", {"head_norms": True, "head_dim": 128}),
    "Qwen3MoeForCausalLM": (
        f"attention_bias {_EXPERT_KEYS} moe_intermediate_size norm_topk_prob decoder_sparse_step mlp_only_layers",
        {"head_norms": True, "norm_topk_prob": False, "num_local_experts": 128, "num_experts_per_tok": 8},
    ),
    "MixtralForCausalLM": (_EXPERT_KEYS, {"num_local_experts": 8, "rms_norm_eps": 1e-5, "default_theta": 1e6}),
    "GraniteMoeForCausalLM": (
        f"attention_bias {_EXPERT_KEYS} {_MULTIPLIER_KEYS}",
        {"num_local_experts": 8, "attention_multiplier": 1.0},
    ),
}


class GqaConfig(Struct, frozen=True, kw_only=True):
    """Fields keep the names that `config.json` gives them, so that an error can name its key."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False
    default_theta: float = 1e4

    num_local_experts: Annotated[int, Meta(ge=0)] = 0
    num_experts_per_tok: Size = 2
    moe_intermediate_size: Size | None = None
    norm_topk_prob: bool = True
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] = ()

    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    attention_multiplier: Positive | None = None
    logits_scaling: Positive = 1.0

    @property
    def num_kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def attention_scale(self) -> float:
        return self.attention_multiplier or self.head_size**-0.5

    @property
    def expert_size(self) -> int:
        return self.moe_intermediate_size or self.intermediate_size

    def has_experts(self, layer: int) -> bool:
        scheduled = (layer + 1) % self.decoder_sparse_step == 0 and layer not in self.mlp_only_layers
        return self.num_local_experts > 0 and scheduled


def parse(values: dict[str, Any], kind: type[Parsed], what: str) -> Parsed:
    """A null stands for the default, as it does in transformers."""
    try:
        return msgspec.convert({key: value for key, value in values.items() if value is not None}, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"bad {what}: {error}; {REMEDY}") from error


def read_hf_config(config: Config) -> GqaConfig:
    settings = config.model.settings
    keys, defaults = _ARCHITECTURES[config.model.architecture]
    given = {key: settings[key] for key in f"{_SHARED_KEYS} {keys}".split() if settings.get(key) is not None}
    hf_config = parse(defaults | given, GqaConfig, "model config")
    _check_sizes(hf_config)
    _check_features(settings)
    _check_window(config, hf_config)
    implied = {"layer_types": ["full_attention", "sliding_attention"]}  # a window that matters is refused above
    refuse_unread(settings, f"{_SHARED_KEYS} {keys} {_OTHER_KEYS}".split(), implied)
    return hf_config


def _check_sizes(hf_config: GqaConfig) -> None:
    if hf_config.num_attention_heads % hf_config.num_kv_heads:
        raise StartupError(f"num_key_value_heads does not divide num_attention_heads; {REMEDY}")
    if hf_config.head_size % 2 or not hf_config.head_size:
        raise StartupError(f"head_dim is {hf_config.head_size}, but rotary embeddings need an even size; {REMEDY}")
    if 0 < hf_config.num_local_experts < hf_config.num_experts_per_tok:
        raise StartupError(f"num_experts_per_tok exceeds the {hf_config.num_local_experts} experts; {REMEDY}")


def _check_features(settings: dict[str, Any]) -> None:
    for key in ("quantization_config", "quantization", "compression_config"):
        if settings.get(key):
            raise StartupError(
                f"the model config has a {key}, but this architecture is served from unquantised weights only; "
                "use a BF16, F16 or F32 checkpoint"
            )
    if (activation := settings.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise StartupError(f"hidden_act {activation!r} is not supported; use a checkpoint with silu")


def _check_window(config: Config, hf_config: GqaConfig) -> None:
    """A window that covers the whole context changes nothing."""
    settings, architecture = config.model.settings, config.model.architecture
    window = settings.get("sliding_window")
    if architecture.startswith("Qwen3"):
        window = settings.get("sliding_window", 4096) if settings.get("use_sliding_window") else None
    if architecture == "Qwen3ForCausalLM":
        types, first = settings.get("layer_types"), settings.get("max_window_layers", 28)
        slides = "sliding_attention" in types if types else first < hf_config.num_hidden_layers
        window = window if slides else None
    if window and window < config.context_length:
        raise StartupError(
            f"sliding_window {window} is shorter than the context of {config.context_length} tokens, and sliding "
            f"attention is not supported for this architecture; pass --context-length {window}"
        )
