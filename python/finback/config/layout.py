"""Where each rank stands. Ranks are numbered over all nodes, replica after replica, as SGLang numbers them."""

from dataclasses import dataclass

from msgspec.structs import replace

from finback.config.server import Config


@dataclass(frozen=True)
class RankInfo:
    """A replica has `tp_size` ranks for each pipeline stage. Consecutive ones form attention and expert groups."""

    rank: int
    replica: int
    tp_rank: int  # within its pipeline stage
    attn_dp_rank: int  # which of the replica's attention groups it is in
    attn_tp_rank: int  # within that group
    ep_rank: int  # which share of the experts it holds
    moe_tp_rank: int  # which slice of each of those experts
    node: int
    local_rank: int  # within the node
    gpu: int
    pp_rank: int = 0  # its pipeline stage

    @classmethod
    def of(cls, config: Config, rank: int) -> "RankInfo":
        replica, within = divmod(rank, config.ranks_per_replica)
        pp_rank, tp_rank = divmod(within, config.tp_size)
        attn_dp_rank, attn_tp_rank = divmod(tp_rank, config.attn_tp_size)
        ep_rank, moe_tp_rank = divmod(tp_rank, config.moe_tp_size)
        node, local_rank = divmod(rank, config.ranks_per_node)
        gpu = config.base_gpu_id + local_rank * config.gpu_id_step
        return cls(
            rank, replica, tp_rank, attn_dp_rank, attn_tp_rank, ep_rank, moe_tp_rank, node, local_rank, gpu, pp_rank
        )

    @property
    def is_lead(self) -> bool:
        """The lead's tokens are its attention group's."""
        return self.attn_tp_rank == 0


@dataclass(frozen=True)
class PipelineStage:
    """A run of the model's layers. The first also embeds; the last has the head, the sampler and any drafter."""

    layers: range
    is_first: bool
    is_last: bool

    @classmethod
    def of(cls, config: Config, pp_rank: int) -> "PipelineStage":
        counts = config.pp_layer_partition or (config.model.settings["num_hidden_layers"],)
        start = sum(counts[:pp_rank])
        return cls(range(start, start + counts[pp_rank]), pp_rank == 0, pp_rank == len(counts) - 1)


def in_one_stage(config: Config) -> Config:
    """The same launch without its pipeline, for what runs a whole model on one rank."""
    return replace(config, pp_size=1, pp_layer_partition=(), pp_async_batch_depth=0, pp_max_micro_batch_size=None)


def node_ranks(config: Config, node: int) -> range:
    return range(node * config.ranks_per_node, (node + 1) * config.ranks_per_node)


def group_ranks(config: Config, group: int) -> list[int]:
    """An attention group's ranks, stage after stage and lead first. Groups are numbered over all replicas."""
    replica, attn_dp_rank = divmod(group, config.attn_dp_size)
    first = replica * config.ranks_per_replica + attn_dp_rank * config.attn_tp_size
    leads = range(first, first + config.ranks_per_replica, config.tp_size)
    return [lead + offset for lead in leads for offset in range(config.attn_tp_size)]


def store_address(config: Config) -> tuple[str, int]:
    """Where rank 0 hosts the `torch.distributed` store of a server on several nodes."""
    assert config.dist_init_addr is not None
    host, _, port = config.dist_init_addr.rpartition(":")
    return host.strip("[]"), int(port)
