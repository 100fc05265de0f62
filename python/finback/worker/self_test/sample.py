"""A small stand-in for one rank of a launch: its real widths and layout, a layer of each kind, and random weights."""

from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from finback.config import Config
from finback.config.layout import in_one_stage
from finback.models.family import package_of
from finback.parallel.groups import Group, Ranks, Share

Settings = dict[str, Any]

MAX_TOKENS, MAX_REQUESTS = 8192, 512  # in a step. No launcher chooses another kernel beyond these


def sample_config(config: Config) -> Config:
    settings = config.model.settings | package_of(config).sample_settings(config.model.settings)
    num_requests = min(config.max_running_requests, MAX_REQUESTS)
    return replace(
        in_one_stage(config),
        model=replace(config.model, settings=settings),
        vision=config.vision and replace(config.vision, num_hidden_layers=1),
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
