"""Names the format of a DeepSeek checkpoint that has been converted to one that finback cannot read."""

from typing import Any

from finback.config.families import Family
from finback.errors import StartupError

_METHODS = {"awq": "AWQ", "gptq": "GPTQ", "gguf": "GGUF", "modelopt_fp4": "NVFP4", "mxfp8": "MXFP8"}


def lacking(weights: str) -> str:
    """No setting makes a tensor readable, so the only remedy is another checkpoint."""
    return f"finback does not support {weights}; serve DeepSeek's own release of this model"


def check_weight_format(settings: dict[str, Any], family: Family) -> None:
    if family.is_deepseek and (weights := _foreign_weights(settings, has_fp4_experts=family.has_fp4_experts)):
        raise StartupError(lacking(weights))


def _foreign_weights(settings: dict[str, Any], *, has_fp4_experts: bool) -> str:
    formats = settings.get("quantization_config")
    if not formats:
        return "DeepSeek's models in BF16, or in another format that has no quantization_config in config.json"
    if not isinstance(formats, dict):  # the model says what is wrong
        return ""
    for key in ("moe_quant_algo", "quant_algo", "format"):
        if "nvfp4" in str(formats.get(key)).lower():
            return f"NVFP4 weights ({key} in config.json)"
    if (method := str(formats.get("quant_method", "fp8"))) != "fp8":
        return f"{_METHODS.get(method, method)} weights (quant_method in config.json)"
    if (tables := str(formats.get("engram_embed_quant", "fp8"))) != "fp8":
        return f"{tables.upper()} Engram tables (engram_embed_quant in config.json)"
    for experts in (formats.get("expert_dtype"), settings.get("expert_dtype")):
        if has_fp4_experts and experts not in (None, "fp4"):
            return f"{str(experts).upper()} routed experts (expert_dtype in config.json), only MXFP4 ones"
    return ""
