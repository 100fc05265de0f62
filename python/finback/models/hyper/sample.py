"""What V4.1 and V4 share in cutting a model down to a layer of each kind."""

from collections.abc import Callable, Hashable
from typing import Any

Settings = dict[str, Any]

SWIGLU_LIMIT = 1.0  # random weights would never reach the released one


def first_of_each_kind(num_layers: int, kind_of: Callable[[int], Hashable]) -> list[int]:
    return sorted({kind_of(layer): layer for layer in reversed(range(num_layers))}.values())


def with_layers(settings: Settings, kept: list[int]) -> Settings:
    """The ratios past the last layer are the drafter's."""
    ratios, taps = settings["compress_ratios"], settings.get("dspark_target_layer_ids") or ()
    return {
        "num_hidden_layers": len(kept),
        "compress_ratios": [ratios[layer] for layer in kept] + ratios[settings["num_hidden_layers"] :],
        "dspark_target_layer_ids": list(range(len(kept)))[len(kept) - len(taps) :],
        "swiglu_limit": SWIGLU_LIMIT,
    }


def and_enough_to_tap(settings: Settings, kept: list[int]) -> list[int]:
    """DSpark's projection is as wide as the layers that it reads are many."""
    missing = len(settings.get("dspark_target_layer_ids") or ()) - len(kept)
    return sorted(
        kept + [layer for layer in range(settings["num_hidden_layers"]) if layer not in kept][: max(missing, 0)]
    )
