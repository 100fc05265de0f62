"""The self-test's stand-in for the model: a layer of each kind."""

import itertools
from collections.abc import Hashable
from typing import Any

from finback.models.deepseek_v41.config import read_hf_config
from finback.models.deepseek_v41.ngrams import primes_from
from finback.models.hyper.sample import Settings, and_enough_to_tap, first_of_each_kind, with_layers

ENGRAM_VOCABULARY = 1000


def sample_settings(settings: Settings) -> Settings:
    hf_config = read_hf_config(settings)
    chooser, engram = hf_config.candidate_source_layer_id, hf_config.engram_layer_ids[:1]

    def kind_of(layer: int) -> Hashable:
        ratio, source, indexes = hf_config.role(layer)
        return ratio, source == layer, indexes, layer == chooser, layer > chooser, layer in engram

    kept = first_of_each_kind(hf_config.num_hidden_layers, kind_of)
    kept = and_enough_to_tap(settings, sorted({*kept, *(hf_config.role(layer).source or 0 for layer in kept)}))

    def renumbered(layers: Any) -> list[int]:
        return [number for number, layer in enumerate(kept) if layer in layers]

    num_hashes = (hf_config.engram_max_ngram_size - 1) * hf_config.engram_n_heads
    return with_layers(settings, kept) | {
        "kv_source_layer_ids": renumbered(hf_config.kv_source_layer_ids),
        "index_source_layer_ids": renumbered(hf_config.index_source_layer_ids),
        "candidate_source_layer_id": kept.index(chooser) if chooser in kept else -1,
        "engram_layer_ids": renumbered(engram),
        "engram_vocab_size": ENGRAM_VOCABULARY,
        "engram_num_embeddings": [sum(itertools.islice(primes_from(ENGRAM_VOCABULARY), num_hashes))],
    }
