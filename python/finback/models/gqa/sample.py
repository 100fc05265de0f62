"""The self-test's stand-in for the model: a layer of each kind."""

from typing import Any


def sample_settings(settings: dict[str, Any]) -> dict[str, Any]:
    has_dense = settings.get("mlp_only_layers") or settings.get("decoder_sparse_step", 1) != 1
    layers = {"num_hidden_layers": 2, "decoder_sparse_step": 1, "mlp_only_layers": [0] if has_dense else []}
    return layers | {"sliding_window": None}
