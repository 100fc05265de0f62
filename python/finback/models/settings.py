"""Checks `config.json` against a family's schema."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec

from finback.errors import StartupError

Schema = TypeVar("Schema")
Count = Annotated[int, msgspec.Meta(gt=0)]
Width = Annotated[int, msgspec.Meta(gt=0, multiple_of=32)]  # whole quantiser blocks
# Weights compute the right thing only under their own settings, so no error advises changing one.
REMEDY = "use a checkpoint that finback supports (see docs/models.md), with the config.json that it was released with"


class Fp8(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`quantization_config`. The tensors' own types are checked as they are read."""

    quant_method: Literal["fp8"] = "fp8"
    fmt: Literal["e4m3"] = "e4m3"
    activation_scheme: Literal["dynamic"] = "dynamic"
    scale_fmt: Literal["ue8m0", "float"] = "ue8m0"
    # Tools write these when they save a model.
    dequantize: Literal[False] = False
    modules_to_not_convert: tuple[str, ...] = ()
    ignored_layers: tuple[str, ...] = ()


def check_rules(rules: dict[str, bool]) -> None:
    """For a schema's `__post_init__`. Each rule is named by the complaint to make if it does not hold."""
    for complaint, holds in rules.items():
        if not holds:
            raise ValueError(complaint)


def read_settings(settings: dict[str, Any], schema: type[Schema], family: str) -> Schema:
    try:
        return msgspec.convert(settings, schema)
    except msgspec.ValidationError as error:
        raise StartupError(
            f"config.json does not describe a {family} model that can be served: {error}; {REMEDY}"
        ) from None
