"""The self-test's stand-in for the model: a layer of each kind."""

from typing import Any

from finback.models.deepseek_v32.config import read_hf_config


def sample_settings(settings: dict[str, Any]) -> dict[str, Any]:
    hf_config = read_hf_config(settings)
    num_dense = min(hf_config.first_k_dense_replace, 1)
    has_experts = hf_config.num_hidden_layers > hf_config.first_k_dense_replace
    return {"num_hidden_layers": num_dense + has_experts, "first_k_dense_replace": num_dense}
