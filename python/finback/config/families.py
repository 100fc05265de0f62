"""The one list of model families. Each has a package of its name under `finback.models`; see `models/family.py`."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import msgspec

from finback.config.flags import Count

# V4's compressors keep their state for a request's newest 16 tokens, and resuming looks up to 4 tokens back.
V4_RING, V4_REACH = 16, 4

Drafter = Literal["dspark", "mtp"]


class RequestState(NamedTuple):
    """What the scheduler must keep of a request. `ModelConfig` explains the fields."""

    window: int = 0
    history: int = 0
    allows_decoder_replay: bool = False
    allows_encoder_replay: bool = False
    max_rewind: int | None = None
    min_page_size: int = 1


class Family(NamedTuple):
    """What the processes without torch know of a family."""

    architectures: tuple[str, ...]
    is_deepseek: bool = True  # it has quantised weights and caches, an indexer, and DeepSeek's keys in config.json
    has_fp4_experts: bool = False
    sees_images: bool = False  # if config.json has a `vision_config`
    drafters: tuple[Drafter, ...] = ()
    request_state: Callable[[dict[str, Any]], RequestState] = lambda settings: RequestState()
    page_size: int = 16  # the default


class _V41Settings(msgspec.Struct):
    sliding_window: Count
    kv_source_layer_ids: list[int]
    engram_layer_ids: list[int] | None = None
    engram_max_ngram_size: Count = 1


class _V4Settings(msgspec.Struct):
    sliding_window: Count
    compress_ratios: list[Literal[0, 4, 128]]


def _v41_state(given: dict[str, Any]) -> RequestState:
    settings = msgspec.convert(given, _V41Settings)
    engram_layers, sources = settings.engram_layer_ids or [], settings.kv_source_layer_ids
    return RequestState(
        window=settings.sliding_window,
        history=settings.engram_max_ngram_size - 1 if engram_layers else 0,
        allows_decoder_replay=bool(sources) and max(engram_layers, default=0) <= max(sources),
        allows_encoder_replay=True,
    )


def _v4_state(given: dict[str, Any]) -> RequestState:
    settings = msgspec.convert(given, _V4Settings)
    return RequestState(
        window=max(settings.sliding_window, V4_REACH),
        max_rewind=V4_RING - V4_REACH,
        min_page_size=max([1, *settings.compress_ratios]),
    )


FAMILIES = {
    "deepseek_v41": Family(
        ("DeepseekV41ForCausalLM",),
        has_fp4_experts=True,
        sees_images=True,
        drafters=("dspark",),
        request_state=_v41_state,
        page_size=64,
    ),
    "deepseek_v4": Family(
        ("DeepseekV4ForCausalLM",), has_fp4_experts=True, drafters=("dspark", "mtp"), request_state=_v4_state
    ),
    "deepseek_v32": Family(("DeepseekV32ForCausalLM",), drafters=("mtp",)),
    "gqa": Family(
        ("LlamaForCausalLM", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM", "MixtralForCausalLM", "GraniteMoeForCausalLM"),
        is_deepseek=False,
    ),
}
ARCHITECTURES = {architecture: name for name, family in FAMILIES.items() for architecture in family.architectures}
