"""A small stand-in for one rank of a launch: its real widths and layout, a layer of each kind, and random weights."""

import itertools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from finback.config import Config
from finback.models.deepseek_v4 import config as v4
from finback.models.deepseek_v32 import config as v32
from finback.models.deepseek_v41 import config as v41
from finback.models.deepseek_v41.ngrams import primes_from
from finback.parallel.groups import Group, Ranks, Share

Settings = dict[str, Any]

MAX_TOKENS, MAX_REQUESTS = 8192, 512  # in a step. No launcher chooses another kernel beyond these
ENGRAM_VOCABULARY = 1000
SWIGLU_LIMIT = 1.0  # random weights would never reach the released one


def sample_config(config: Config) -> Config:
    settings = config.model.settings | SAMPLES[config.model.family](config.model.settings)
    num_requests = min(config.max_running_requests, MAX_REQUESTS)
    return replace(
        config,
        model=replace(config.model, settings=settings),
        load_format="dummy",
        random_seed=0,
        context_length=2**20,
        max_running_requests=num_requests,
        chunked_prefill_size=min(max(config.max_step_tokens, selective_context(settings) // 32), MAX_TOKENS),
        cuda_graph_bs_decode=(),
        cuda_graph_bs_prefill=(),
        cuda_graph_bs_tail=(),
    )


def selective_context(settings: Settings) -> int:
    """A context at which every indexer has to leave entries and candidate blocks out."""
    candidates = settings.get("candidate_topk_blocks", 0) * settings.get("candidate_block_size", 0)
    return max(5 * settings.get("index_topk", 0), candidates * 9 // 8)


def _first_of_each_kind(num_layers: int, kind_of: Callable[[int], Hashable]) -> list[int]:
    return sorted({kind_of(layer): layer for layer in reversed(range(num_layers))}.values())


def _with_layers(settings: Settings, kept: list[int]) -> Settings:
    """The keys that V4.1 shares with V4. The ratios past the last layer are the drafter's."""
    ratios, taps = settings["compress_ratios"], settings.get("dspark_target_layer_ids") or ()
    return {
        "num_hidden_layers": len(kept),
        "compress_ratios": [ratios[layer] for layer in kept] + ratios[settings["num_hidden_layers"] :],
        "dspark_target_layer_ids": list(range(len(kept)))[len(kept) - len(taps) :],
        "swiglu_limit": SWIGLU_LIMIT,
    }


def _and_enough_to_tap(settings: Settings, kept: list[int]) -> list[int]:
    """DSpark's projection is as wide as the layers that it reads are many."""
    missing = len(settings.get("dspark_target_layer_ids") or ()) - len(kept)
    return sorted(
        kept + [layer for layer in range(settings["num_hidden_layers"]) if layer not in kept][: max(missing, 0)]
    )


def _v41(settings: Settings) -> Settings:
    hf_config = v41.read_hf_config(settings)
    chooser, engram = hf_config.candidate_source_layer_id, hf_config.engram_layer_ids[:1]

    def kind_of(layer: int) -> Hashable:
        ratio, source, indexes = hf_config.role(layer)
        return ratio, source == layer, indexes, layer == chooser, layer > chooser, layer in engram

    kept = _first_of_each_kind(hf_config.num_hidden_layers, kind_of)
    kept = _and_enough_to_tap(settings, sorted({*kept, *(hf_config.role(layer).source or 0 for layer in kept)}))

    def renumbered(layers: Any) -> list[int]:
        return [number for number, layer in enumerate(kept) if layer in layers]

    num_hashes = (hf_config.engram_max_ngram_size - 1) * hf_config.engram_n_heads
    return _with_layers(settings, kept) | {
        "kv_source_layer_ids": renumbered(hf_config.kv_source_layer_ids),
        "index_source_layer_ids": renumbered(hf_config.index_source_layer_ids),
        "candidate_source_layer_id": kept.index(chooser) if chooser in kept else -1,
        "engram_layer_ids": renumbered(engram),
        "engram_vocab_size": ENGRAM_VOCABULARY,
        "engram_num_embeddings": [sum(itertools.islice(primes_from(ENGRAM_VOCABULARY), num_hashes))],
    }


def _v4(settings: Settings) -> Settings:
    hf_config = v4.read_hf_config(settings)
    kept = _and_enough_to_tap(settings, _first_of_each_kind(hf_config.num_hidden_layers, hf_config.role))
    return _with_layers(settings, kept) | {"num_hash_layers": sum(hf_config.role(layer).hashed for layer in kept)}


def _v32(settings: Settings) -> Settings:
    hf_config = v32.read_hf_config(settings)
    num_dense = min(hf_config.first_k_dense_replace, 1)
    has_experts = hf_config.num_hidden_layers > hf_config.first_k_dense_replace
    return {"num_hidden_layers": num_dense + has_experts, "first_k_dense_replace": num_dense}


def _gqa(settings: Settings) -> Settings:
    has_dense = settings.get("mlp_only_layers") or settings.get("decoder_sparse_step", 1) != 1
    layers = {"num_hidden_layers": 2, "decoder_sparse_step": 1, "mlp_only_layers": [0] if has_dense else []}
    return layers | {"sliding_window": None}


SAMPLES = {"deepseek_v41": _v41, "deepseek_v4": _v4, "deepseek_v32": _v32, "gqa": _gqa}


def lone_rank(config: Config) -> Ranks:
    """The first rank of a replica, without process groups. `ECHOES` stands in for the others."""
    replica, attention, dp = (Group(0, size) for size in (config.tp_size, config.attn_tp_size, config.attn_dp_size))
    shares = Share(0, config.ep_size), Share(0, config.moe_tp_size)
    dispatches = config.moe_a2a_backend == "megamoe" and config.tp_size > 1
    return Ranks(replica, attention, dp, Group(), Group(), *shares, dispatches=dispatches)


# Each collective, as if every peer sent the same rows as this rank, and zeros for a sum.
ECHOES: dict[str, Callable[..., Tensor]] = {
    "_all_reduce": lambda x, group: x,
    "_broadcast": lambda x, group: x,
    "_all_gather": lambda x, counts, group: torch.cat([x] * group.size),
    "_all_to_all": lambda x, counts, group: torch.stack([x[: counts[0]]] * group.size),
    "_reduce_scatter": lambda x, group: x[: len(x) // group.size].clone(),
}
