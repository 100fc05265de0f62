"""Joins a server's ranks. Gloo links all of them, for start-up; a GPU replica's groups are NCCL's."""

import os
import socket
import warnings
import zlib
from collections.abc import Callable, Hashable
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from finback.config import Config
from finback.config.layout import RankInfo, store_address
from finback.errors import StartupError
from finback.parallel import collectives
from finback.parallel.environment import configure_libraries
from finback.parallel.groups import ALONE, Group, Ranks, Share
from finback.parallel.link_choice import choose_links
from finback.parallel.numa import bind_to_numa_node

# The longest wait for a peer that is still loading. While serving, the scheduler's watchdog ends a stall.
MIN_TIMEOUT_SECONDS = 3600
LARGE_MESSAGE_BYTES = 16 * 2**20
HOST = torch.device("cpu")

Connect = Callable[[Group, torch.device], None]


def join_ranks(config: Config, folder: str, place: RankInfo, device: torch.device) -> Ranks:
    """Returns once every rank has called it. `folder` is private to the server, and common to a node's ranks."""
    if device.type == "cuda":
        bind_to_numa_node(config, place)
    if config.num_ranks == 1:
        return choose_links(ALONE, config, Group(), Group(), device)
    # The names that torch 2.13 asks for are not in 2.11.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated", FutureWarning)
    timeout = timedelta(seconds=max(MIN_TIMEOUT_SECONDS, 2 * config.watchdog_timeout))
    configure_libraries(config)
    store = _open_store(config, folder, place.rank, timeout)
    dist.init_process_group("gloo", store=store, rank=place.rank, world_size=config.num_ranks, timeout=timeout)
    server, groups = Group(place.rank, config.num_ranks, dist.group.WORLD), _Groups(config, place, timeout)
    per_device = _share_gpu(server, device) if device.type == "cuda" else config.ranks_per_node
    pairs = [groups.by(partial(_pair_of, parity), device, _connect_pair) for parity in (0, 1)]
    ranks = Ranks(
        replica=groups.by(_replica_of, device),
        attention=groups.by(_attention_group_of, device),
        dp=groups.by(lambda peer: (peer.replica, peer.pp_rank, peer.attn_tp_rank), device),
        node=groups.by(lambda peer: (peer.node, peer.pp_rank), HOST),
        server=server,
        experts=Share(place.ep_rank, config.ep_size),
        expert_width=Share(place.moe_tp_rank, config.moe_tp_size),
        dispatches=config.moe_a2a_backend == "megamoe" and config.tp_size > 1,
        per_device=per_device,
        pipeline=Group(place.pp_rank, config.pp_size),
        with_previous=pairs[1 - place.pp_rank % 2],
        with_next=pairs[place.pp_rank % 2],
    )
    return choose_links(ranks, config, groups.by(_attention_group_of, HOST), groups.by(_replica_of, HOST), device)


def _replica_of(place: RankInfo) -> Hashable:
    return place.replica, place.pp_rank


def _attention_group_of(place: RankInfo) -> Hashable:
    return place.replica, place.pp_rank, place.attn_dp_rank


def _pair_of(parity: int, place: RankInfo) -> Hashable:
    """Joins each even pipeline stage to the next, or each odd one."""
    return place.replica, place.tp_rank, (place.pp_rank + parity) // 2


class _Groups:
    """Makes each set of groups once. All ranks must ask for the same sets in the same order."""

    def __init__(self, config: Config, place: RankInfo, timeout: timedelta) -> None:
        self._places = [RankInfo.of(config, rank) for rank in range(config.num_ranks)]
        self._own = place
        self._timeout = timeout
        self._made: dict[Hashable, Group] = {}

    def by(self, key: Callable[[RankInfo], Hashable], device: torch.device, connect: Connect | None = None) -> Group:
        """The ranks whose key equals this one's, for tensors on `device`."""
        members: dict[Hashable, list[int]] = {}
        for place in self._places:
            members.setdefault(key(place), []).append(place.rank)
        own, backend = members[key(self._own)], "nccl" if device.type == "cuda" else "gloo"
        if len(members) == len(self._places):
            return Group()
        if (name := (backend, connect, *map(tuple, members.values()))) not in self._made:
            process_group, _ = dist.new_subgroups_by_enumeration(list(members.values()), self._timeout, backend)
            self._made[name] = Group(own.index(self._own.rank), len(own), process_group)
            (connect or _connect)(self._made[name], device)
        return self._made[name]


def _connect(group: Group, device: torch.device) -> None:
    """NCCL connects and allocates on first use, which must come before memory is measured and graphs are captured.

    A large message takes algorithms and channels that a small one does not.
    """
    counts = (1,) * group.size
    for width in (1, LARGE_MESSAGE_BYTES // 4 // group.size) if device.type == "cuda" else (1,):
        x = collectives.from_lead(torch.zeros(group.size, width, device=device), group)
        collectives.return_rows(collectives.all_reduce(x, group), counts, group)
        collectives.gather_rows(collectives.reduce_rows(x, counts, group), counts, group)[0, 0].item()


def _connect_pair(pair: Group, device: torch.device) -> None:
    """Likewise for two neighbours in a pipeline."""
    if pair.size == 1:
        return
    for size in (1, LARGE_MESSAGE_BYTES) if device.type == "cuda" else (1,):
        message = torch.zeros(size, dtype=torch.uint8, device=device)
        if pair.rank == 0:
            collectives.send_to_next(message, pair)()
        else:
            collectives.receive_from_previous(message, pair)
        message[0].item()


def _share_gpu(server: Group, device: torch.device) -> int:
    """Returns how many ranks use this GPU. NCCL accepts several only if each seems to be on a host of its own."""
    own = [zlib.crc32(str(torch.cuda.get_device_properties(device).uuid).encode())]
    count = collectives.share_integers(own, server).count(own)
    if count > 1:
        os.environ["NCCL_HOSTID"] = f"finback-rank-{server.rank}"
        os.environ["NCCL_IB_DISABLE"] = "1"
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    return count


def _open_store(config: Config, folder: str, rank: int, timeout: timedelta) -> dist.Store:
    if config.nnodes == 1:
        store = dist.FileStore(f"{folder}/store", config.num_ranks)
        store.set_timeout(timeout)
        return store
    host, port = store_address(config)
    listener = _listen(host, port) if rank == 0 else None
    return dist.TCPStore(
        host, port, is_master=rank == 0, timeout=timeout, wait_for_workers=False, master_listen_fd=listener
    )


def _listen(host: str, port: int) -> int:
    """Left to itself, the store would listen on every interface."""
    try:
        family, *_ = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server((host, port), family=family).detach()
    except OSError as error:
        raise StartupError(
            f"cannot listen on {host}:{port} ({error.strerror}); give --dist-init-addr a free port of node 0"
        ) from None
