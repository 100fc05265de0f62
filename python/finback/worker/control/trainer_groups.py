"""The process groups that trainers broadcast weights through. The trainer is rank 0 of each."""

import math
import os
import socket
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from finback.config import Config
from finback.config.layout import RankInfo
from finback.messages.control import JoinGroup, UpdateFromGroup
from finback.messages.tensors import NamedTensors, view_as
from finback.parallel.environment import LOOPBACK
from finback.parallel.votes import cause_of
from finback.worker.control.arrivals import ControlError

# Such a group has no watchdog thread. At a trainer's death, that would end this process or hold it for minutes.
_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"
_MAX_IN_FLIGHT = 16  # broadcasts. Each must be aborted if the trainer dies, and a full queue would block for good


class TrainerGroups:
    def __init__(self, config: Config, rank: int, device: torch.device) -> None:
        self._config, self._rank, self._device = config, rank, device
        self._timeout = timedelta(seconds=config.watchdog_timeout)
        self._groups: dict[str, tuple[dist.ProcessGroup, torch.device]] = {}  # with the device that it delivers to
        self._of_other_stages: set[str] = set()  # the groups that another pipeline stage has joined alone

    def check_new(self, command: JoinGroup) -> None:
        if self._is_known(command.group_name):
            raise ControlError(f"the group {command.group_name} exists already; destroy it first")
        if not (num_members := len(self._members(command))):
            raise ControlError(f"pp_rank must be below the server's --pp-size, {self._config.pp_size}")
        if command.rank_offset + num_members > command.world_size:
            raise ControlError(f"world_size has no room for the server's {num_members} ranks from rank_offset")
        if command.backend == "nccl" and self._device.type != "cuda":
            raise ControlError("a server on the CPU needs the backend gloo")
        variable = f"{command.backend.upper()}_SOCKET_IFNAME"
        if os.environ.get(variable) == LOOPBACK and not _is_this_machine(command.master_address):
            raise ControlError(
                f"the ranks listen on loopback only; for a trainer elsewhere, launch with {variable} set"
            )

    def join(self, command: JoinGroup) -> None:
        """Trainers make theirs by this private function, whose keys in the store both sides must share."""
        name: Any = command.group_name  # later releases of torch have a type for it
        if self._rank not in (members := self._members(command)):
            self._of_other_stages.add(name)
            return
        rank = command.rank_offset + members.index(self._rank)
        size = command.world_size
        store = dist.TCPStore(command.master_address, command.master_port, size, timeout=self._timeout)
        os.environ[_BLOCKING_WAIT] = "1"  # the ranks' own groups are all made by now
        group, _ = distributed_c10d._new_process_group_helper(
            size, rank, [], command.backend, dist.PrefixStore(name, store), group_name=name, timeout=self._timeout
        )
        distributed_c10d._world.pg_group_ranks[group] = {number: number for number in range(size)}
        self._groups[name] = group, self._device if command.backend == "nccl" else torch.device("cpu")

    def leave(self, name: str) -> None:
        """Passes over a group that is not there."""
        self._of_other_stages.discard(name)
        if name in self._groups:
            group, _ = self._groups.pop(name)
            group.abort()  # which, unlike an orderly end, waits for no transfer and no peer
            with suppress(RuntimeError):  # the trainer may have gone already
                dist.destroy_process_group(group)

    def leave_all(self) -> None:
        for name in [*self._groups, *self._of_other_stages]:
            self.leave(name)

    def check_known(self, name: str) -> None:
        if not self._is_known(name):
            raise ControlError(f"there is no group {name}; make it with /init_weights_update_group")

    def receive(self, command: UpdateFromGroup, dtypes: list[torch.dtype]) -> NamedTensors:
        """Takes all that the trainer sends, even if it is to be refused, so that the group stays in step."""
        if command.group_name in self._of_other_stages:
            return []
        group, device = self._groups[command.group_name]
        forms = list(zip(dtypes, command.shapes, strict=True))
        sizes = [math.prod(shape) * dtype.itemsize for dtype, shape in forms]
        try:
            buffers = [
                torch.empty(size, dtype=torch.uint8, device=device)
                for size in ([sum(sizes)] if command.load_format else sizes)
            ]
            for first in range(0, len(buffers), _MAX_IN_FLIGHT):
                for work in [group.broadcast(buffer, 0) for buffer in buffers[first : first + _MAX_IN_FLIGHT]]:
                    work.wait(self._timeout)
        except (RuntimeError, TypeError) as error:  # the latter for a size beyond 64 bits
            raise ControlError(f"the transfer has failed ({cause_of(error)}); make the group again") from None
        runs = buffers[0].split(sizes) if command.load_format else buffers
        return [(name, view_as(run, *form)) for name, run, form in zip(command.names, runs, forms, strict=True)]

    def _is_known(self, name: str) -> bool:
        return name in self._groups or name in self._of_other_stages

    def _members(self, command: JoinGroup) -> list[int]:
        places = (RankInfo.of(self._config, rank) for rank in range(self._config.num_ranks))
        return [place.rank for place in places if command.pp_rank in (None, place.pp_rank)]


def read_dtypes(command: UpdateFromGroup) -> list[torch.dtype]:
    if not len(command.names) == len(command.dtypes) == len(command.shapes):
        raise ControlError("names, dtypes and shapes must be equally long")
    dtypes = [vars(torch).get(name.removeprefix("torch.")) for name in command.dtypes]
    for name, dtype in zip(command.dtypes, dtypes, strict=True):
        if not isinstance(dtype, torch.dtype):
            raise ControlError(f"{name} is not a dtype of torch")
    return [dtype for dtype in dtypes if dtype is not None]


def _is_this_machine(host: str) -> bool:
    """Only an address of its own can be bound."""
    try:
        family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind(address)
    except OSError:
        return False
    return True
