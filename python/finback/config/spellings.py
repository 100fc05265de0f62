"""Turns a `config.json` as Transformers 5 saves it into the spelling of the released ones, which the models read.

A key that cannot be translated is left as it is, and the model then refuses it as unknown.
"""

import logging
from typing import Annotated, Any, Literal

import msgspec

from finback.config.flags import Count

logger = logging.getLogger(__name__)

Settings = dict[str, Any]
Rope = dict[str, Any]

_RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}


class _Ropes(msgspec.Struct):
    """Either may hold the other's content: to Transformers 5 they are two names of one attribute."""

    rope_parameters: Rope | None = None
    rope_scaling: Rope | None = None


class _Rotary(msgspec.Struct):
    head_dim: Count
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)]


class _V4Layers(msgspec.Struct):
    layer_types: list[Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]]
    compress_ratios: list[int] | None = None
    dspark_target_layer_ids: list[int] | None = None
    num_nextn_predict_layers: Annotated[int, msgspec.Meta(ge=0, le=1024)] | None = None


class _MlpLayers(msgspec.Struct):
    mlp_layer_types: list[str]


def respell(given: Settings, family: str, beneath: Settings) -> Settings:
    """`given` is the file's keys, or overrides that will be laid over `beneath`. Raises `ValueError`.

    Where it has a setting in both spellings, the one that Transformers 5 obeys is kept.
    """
    settings = dict(given)
    _respell_rope(settings, family)
    if family == "gqa":
        _rename(settings, "num_experts", "num_local_experts")
        return settings
    if isinstance(formats := settings.get("quantization_config"), dict):
        settings["quantization_config"] = _without_nulls(formats)
    for name in ("num_experts", "num_local_experts"):
        _rename(settings, name, "n_routed_experts")
    if family == "deepseek_v32":
        _count_first_layers(settings, "first_k_dense_replace", "dense", "sparse")
        return settings
    if settings.get("partial_rotary_factor") is not None:
        rotary = msgspec.convert(beneath | settings, _Rotary)
        del settings["partial_rotary_factor"]
        _put(settings, "qk_rope_head_dim", int(rotary.head_dim * rotary.partial_rotary_factor), "partial_rotary_factor")
    if family == "deepseek_v4":
        _count_first_layers(settings, "num_hash_layers", "hash_moe", "moe")
        _respell_layer_types(settings, beneath)
    return settings


def _without_nulls(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if value is not None}


def _put(settings: Settings, key: str, value: Any, origin: str) -> None:
    if settings.get(key) not in (None, value):
        logger.warning("%s is ignored, as in Transformers: %s gives %s", key, origin, value)
    settings[key] = value


def _rename(settings: Settings, old: str, new: str) -> None:
    if settings.get(old) is not None:
        _put(settings, new, settings.pop(old), old)


def _respell_rope(settings: Settings, family: str) -> None:
    """`rope_scaling` comes last, since recipes add it to a config that has `rope_parameters`."""
    ropes = msgspec.structs.asdict(msgspec.convert(settings, _Ropes))
    settings.pop("rope_parameters", None)
    if "rope_scaling" in settings:
        settings["rope_scaling"] = None
    for origin, rope in ropes.items():
        if not rope:
            continue
        if family in ("deepseek_v4", "deepseek_v41") and rope.keys() == {"main", "compress"}:
            main, compress = (msgspec.convert(rope[label], Rope) for label in ("main", "compress"))
            if main.get("partial_rotary_factor") != compress.get("partial_rotary_factor"):
                raise ValueError(f"{origin} must give main and compress the same partial_rotary_factor")
            if _lift(settings, main, "rope_theta", origin) is not None:
                raise ValueError(f"{origin} must not scale main, since only layers with a compressor are scaled")
            settings["rope_scaling"] = _lift(settings, compress, "compress_rope_theta", origin)
        else:
            settings["rope_scaling"] = _lift(settings, rope, "rope_theta", origin)


def _lift(settings: Settings, rope: Rope, theta_key: str, origin: str) -> Rope | None:
    """Moves to the top what the released configs have there, and returns the scaling that is left, if any."""
    scaling = _without_nulls(rope)
    for inner, outer in (("rope_theta", theta_key), ("partial_rotary_factor", "partial_rotary_factor")):
        if inner in scaling:
            _put(settings, outer, scaling.pop(inner), origin)
    return scaling if any(value != "default" for value in scaling.values()) else None


def _count_first_layers(settings: Settings, key: str, first: str, rest: str) -> None:
    if settings.get("mlp_layer_types") is None:
        return
    types = msgspec.convert(settings, _MlpLayers).mlp_layer_types
    count = types.count(first)
    if types != [first] * count + [rest] * (len(types) - count):
        raise ValueError(f"mlp_layer_types must list the {first} layers first, and then only {rest}")
    del settings["mlp_layer_types"]
    _put(settings, key, count, "mlp_layer_types")


def _respell_layer_types(settings: Settings, beneath: Settings) -> None:
    """Transformers drops the drafter's entries of `compress_ratios`. DSpark has a stage for each layer it reads."""
    if settings.get("compress_rates") == {name: ratio for name, ratio in _RATIOS.items() if ratio}:
        del settings["compress_rates"]
    if settings.get("layer_types") is None:
        return
    layers = msgspec.convert(beneath | settings, _V4Layers)
    ratios = [_RATIOS[name] for name in settings.pop("layer_types")]
    num_stages = len(layers.dspark_target_layer_ids or ()) or layers.num_nextn_predict_layers or 0
    drafters = (layers.compress_ratios or [])[len(ratios) :] or [0] * num_stages
    _put(settings, "compress_ratios", ratios + drafters, "layer_types")
