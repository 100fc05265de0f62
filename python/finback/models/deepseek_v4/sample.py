"""The self-test's stand-in for the model: a layer of each kind."""

from finback.models.deepseek_v4.config import read_hf_config
from finback.models.hyper.sample import Settings, and_enough_to_tap, first_of_each_kind, with_layers


def sample_settings(settings: Settings) -> Settings:
    hf_config = read_hf_config(settings)
    kept = and_enough_to_tap(settings, first_of_each_kind(hf_config.num_hidden_layers, hf_config.role))
    return with_layers(settings, kept) | {"num_hash_layers": sum(hf_config.role(layer).hashed for layer in kept)}
