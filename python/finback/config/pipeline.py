"""Deals a model's layers into pipeline stages."""

import os

from finback.config.flags import ServerArgs
from finback.config.model import ModelConfig
from finback.config.speculation import SpeculativeConfig
from finback.errors import StartupError

PARTITION_VARIABLE = "SGLANG_PP_LAYER_PARTITION"  # SGLang has no flag for it


def resolve_partition(flags: ServerArgs, model: ModelConfig, speculation: SpeculativeConfig | None) -> tuple[int, ...]:
    """The number of layers in each stage, or nothing without a pipeline."""
    if flags.pp_size == 1:
        if flags.pp_layer_partition:
            raise StartupError("--pp-layer-partition needs a --pp-size above 1, with a number for each stage")
        return ()
    num_layers = model.settings.get("num_hidden_layers")
    if not isinstance(num_layers, int):
        raise StartupError("--pp-size needs the model's num_hidden_layers, which its config.json does not give")
    if flags.pp_size > num_layers:
        raise StartupError(f"--pp-size {flags.pp_size} exceeds the model's {num_layers} layers; each stage needs one")
    even = _even_partition(num_layers, flags.pp_size, _drafter_layers(model, speculation))
    source = "--pp-layer-partition" if flags.pp_layer_partition else PARTITION_VARIABLE
    given = flags.pp_layer_partition
    if isinstance(given, list):
        given = ",".join(map(str, given))
    text = given or os.environ.get(PARTITION_VARIABLE, "").strip()
    if not text:
        return even
    counts = tuple(int(word) if word.strip().isdecimal() else 0 for word in text.split(","))
    if len(counts) != flags.pp_size or min(counts) < 1 or sum(counts) != num_layers:
        raise StartupError(
            f"{source} cannot be {text}: give each of the {flags.pp_size} stages one or more of the model's "
            f"{num_layers} layers, as in {','.join(map(str, even))}"
        )
    return counts


def _even_partition(num_layers: int, num_stages: int, num_drafter_layers: int) -> tuple[int, ...]:
    """The last stage also holds the drafter and the head, and the first the embedding, so spare layers go between."""
    last = max(1, (num_layers + num_drafter_layers) // num_stages - num_drafter_layers)
    base, num_longer = divmod(num_layers - last, num_stages - 1)
    return *[base] * (num_stages - 1 - num_longer), *[base + 1] * num_longer, last


def _drafter_layers(model: ModelConfig, speculation: SpeculativeConfig | None) -> int:
    if speculation is None:
        return 0
    ratios = model.settings.get("compress_ratios")  # which goes on through DSpark's layers
    return max(1, len(ratios) - model.settings["num_hidden_layers"]) if isinstance(ratios, list) else 1
