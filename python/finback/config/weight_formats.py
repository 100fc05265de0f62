"""Names a format or a variant of DeepSeek's models that finback cannot serve, from its `config.json`."""

from collections.abc import Iterator
from typing import Any

from finback.config.families import Family
from finback.errors import StartupError

_METHODS = {"awq": "AWQ", "gptq": "GPTQ", "gguf": "GGUF", "modelopt_fp4": "NVFP4", "mxfp8": "MXFP8"}


def lacking(weights: str) -> str:
    """No setting makes a tensor readable, so the only remedy is another checkpoint."""
    return f"finback does not support {weights}; serve DeepSeek's own release of this model"


def check_weight_format(settings: dict[str, Any], family: Family) -> None:
    if family.is_deepseek and (weights := next(_foreign_weights(settings, family), None)):
        raise StartupError(lacking(weights))


def check_variant(settings: dict[str, Any], family: str) -> None:
    """This one has V4's architecture name, and its text layers would load."""
    if family == "deepseek_v4" and (key := next(filter(settings.get, ("vision_n_layers", "vision_config")), None)):
        raise StartupError(
            f"finback does not support DeepSeek-V4-Flash-Vision-Exp, or another V4 with a vision tower ({key} in "
            "config.json); serve DeepSeek-V4.1-Flash or DeepSeek-V4-Flash"
        )


def _foreign_weights(settings: dict[str, Any], family: Family) -> Iterator[str]:
    formats = settings.get("quantization_config")
    if not formats:
        yield "DeepSeek's models in BF16, or in another format that has no quantization_config in config.json"
    if not isinstance(formats, dict):  # the model says what is wrong
        return
    for key in ("quant_algo", "format", *(() if family.has_fp4_experts else ("moe_quant_algo",))):
        if "nvfp4" in str(formats.get(key)).lower() and not (family.has_fp4_experts and has_nvfp4_experts(settings)):
            yield f"NVFP4 weights ({key} in config.json), except as NVIDIA stores the experts of V4 and V4.1"
    if (method := str(formats.get("quant_method", "fp8"))) != "fp8":
        yield f"{_METHODS.get(method, method)} weights (quant_method in config.json)"
    if family.has_fp4_experts:
        yield from _foreign_experts(settings, formats)
        yield from _foreign_tables(formats)


def has_nvfp4_experts(settings: dict[str, Any]) -> bool:
    formats = settings.get("quantization_config")
    return isinstance(formats, dict) and formats.get("moe_quant_algo") == "NVFP4"


def _foreign_experts(settings: dict[str, Any], formats: dict[str, Any]) -> Iterator[str]:
    for experts in (formats.get("expert_dtype"), settings.get("expert_dtype")):
        if experts not in (None, "fp4", "fp8"):
            yield f"{str(experts).upper()} routed experts (expert_dtype in config.json)"
    if (algorithm := formats.get("moe_quant_algo")) not in (None, "NVFP4"):
        yield f"{algorithm} routed experts (moe_quant_algo in config.json)"
    for size in _group_sizes(formats):
        if size not in (None, 16):
            yield f"NVFP4 in groups of {size} (group_size in config.json), only of 16"


def _group_sizes(formats: dict[str, Any]) -> Iterator[Any]:
    """ModelOpt repeats the size for each layer."""
    yield formats.get("group_size")
    for value in formats.values():
        if isinstance(value, dict):
            yield from _group_sizes(value)


def _foreign_tables(formats: dict[str, Any]) -> Iterator[str]:
    if (tables := str(formats.get("engram_embed_quant", "fp8"))) not in ("fp8", "mxfp4"):
        yield f"{tables.upper()} Engram tables (engram_embed_quant in config.json)"
    for key, served in (("engram_embed_block_size", 32), ("engram_embed_scale_dtype", "ue8m0")):
        if formats.get(key, served) != served:
            yield f"Engram tables whose {key} is {formats[key]}, only {served}"
