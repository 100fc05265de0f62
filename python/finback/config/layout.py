"""Where each rank stands. Ranks are numbered over all nodes, replica after replica, as SGLang numbers them."""

from dataclasses import dataclass

from finback.config.server import Config


@dataclass(frozen=True)
class RankInfo:
    """A replica's `tp_size` ranks form attention groups of consecutive ranks, and expert groups likewise."""

    rank: int
    replica: int
    tp_rank: int  # within the replica
    attn_dp_rank: int  # which of the replica's attention groups it is in
    attn_tp_rank: int  # within that group
    ep_rank: int  # which share of the experts it holds
    moe_tp_rank: int  # which slice of each of those experts
    node: int
    local_rank: int  # within the node
    gpu: int

    @classmethod
    def of(cls, config: Config, rank: int) -> "RankInfo":
        replica, tp_rank = divmod(rank, config.tp_size)
        attn_dp_rank, attn_tp_rank = divmod(tp_rank, config.attn_tp_size)
        ep_rank, moe_tp_rank = divmod(tp_rank, config.moe_tp_size)
        node, local_rank = divmod(rank, config.ranks_per_node)
        gpu = config.base_gpu_id + local_rank * config.gpu_id_step
        return cls(rank, replica, tp_rank, attn_dp_rank, attn_tp_rank, ep_rank, moe_tp_rank, node, local_rank, gpu)

    @property
    def is_lead(self) -> bool:
        """The lead's tokens are its attention group's."""
        return self.attn_tp_rank == 0


def node_ranks(config: Config, node: int) -> range:
    return range(node * config.ranks_per_node, (node + 1) * config.ranks_per_node)


def group_ranks(config: Config, group: int) -> range:
    """The ranks of an attention group, lead first. Groups are numbered over all replicas, as `dp_rank` is."""
    return range(group * config.attn_tp_size, (group + 1) * config.attn_tp_size)


def store_address(config: Config) -> tuple[str, int]:
    """Where rank 0 hosts the `torch.distributed` store of a server on several nodes."""
    assert config.dist_init_addr is not None
    host, _, port = config.dist_init_addr.rpartition(":")
    return host.strip("[]"), int(port)
