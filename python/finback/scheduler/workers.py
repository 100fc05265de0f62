"""The scheduler's links to the workers, one for each rank."""

from collections.abc import Iterable

import msgspec
import zmq

from finback.config import Config
from finback.config.layout import group_ranks
from finback.messages.handover import Describe, Description
from finback.messages.links import Link, worker_address
from finback.messages.plans import Capacity, FromWorker, ToWorker
from finback.messages.requests import Failed

RECEIVE_MILLISECONDS = 1


class WorkerError(RuntimeError):
    """A worker has failed or is stuck."""


class Workers:
    def __init__(self, config: Config, context: zmq.Context, folder: str) -> None:
        addresses = [worker_address(folder, rank) for rank in range(config.num_ranks)]
        self._links: list[Link[FromWorker]] = [Link(context, address, FromWorker, bind=True) for address in addresses]
        self._ranks = {link.socket: rank for rank, link in enumerate(self._links)}
        self._groups = [[self._links[rank] for rank in group_ranks(config, n)] for n in range(config.num_groups)]
        self._encoder = msgspec.msgpack.Encoder()
        self.poller = zmq.Poller()  # for the other sockets that end a wait
        for link in self._links:
            link.socket.sndtimeo, link.socket.rcvtimeo = 0, RECEIVE_MILLISECONDS

    def wait_for_capacity(self) -> Capacity:
        """Returns what every rank has room for."""
        capacities: list[tuple[int, ...]] = []
        while len(capacities) < len(self._links):
            messages = map(self.receive, self.poll(range(len(self._links)), timeout_seconds=None))
            capacities += [msgspec.structs.astuple(message) for message in messages if isinstance(message, Capacity)]
        return Capacity(*map(min, zip(*capacities, strict=True)))

    def describe(self, config: Config) -> list[list[Description]]:
        """Each attention group's ranks, at start-up."""
        for group in range(config.num_groups):
            self.send(group, Describe())
        answers: dict[int, Description] = {}
        while len(answers) < len(self._links):
            for rank in self.poll(range(len(self._links)), timeout_seconds=None):
                if isinstance(message := self.receive(rank), Description):
                    answers[rank] = message
        return [[answers[rank] for rank in group_ranks(config, group)] for group in range(config.num_groups)]

    def poll(self, ranks: Iterable[int], timeout_seconds: float | None) -> list[int]:
        """Waits for one of these ranks, or for a socket of `poller`. Returns those that have sent something."""
        sockets = [self._links[rank].socket for rank in ranks] + [socket for socket, _ in self.poller.sockets]
        readable, _, _ = zmq.select(sockets, [], [], timeout_seconds)
        return [self._ranks[socket] for socket in readable if socket in self._ranks]

    def receive(self, rank: int) -> FromWorker | None:
        """Waits for a moment at most. Raises `WorkerError` if the rank has failed."""
        message = self._links[rank].receive()
        if isinstance(message, Failed):
            raise WorkerError(f"rank {rank}: {message.message}" if len(self._links) > 1 else message.message)
        return message

    def send(self, group: int, message: ToWorker) -> None:
        encoded = self._encoder.encode(message)
        for link in self._groups[group]:
            link.send_encoded(encoded)
