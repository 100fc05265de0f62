"""The decode side: takes pages for a prompt, has them filled, and then lets the request run from its last token."""

import logging
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import zmq

from finback import __version__
from finback.config import Config
from finback.config.window import Pool, WindowShape
from finback.messages import handover
from finback.messages.handover import Description, Parcel
from finback.messages.requests import Finish, Generate, Refused, Room
from finback.scheduler.control import Controller
from finback.scheduler.core import Scheduler
from finback.scheduler.handover.network import Connection, Network
from finback.scheduler.handover.side import HANDED_OVER, Half, Side, mismatch, room_of, unavailable
from finback.scheduler.kv_cache import RunningRequest
from finback.scheduler.workers import Workers

logger = logging.getLogger(__name__)

MAX_LINKS = 256  # requests name the hosts, and ZeroMQ has room for about a thousand sockets


@dataclass(eq=False)
class _Link:
    """To one prefill server."""

    number: int
    address: tuple[str, int]
    connection: Connection
    heard: float
    groups: list[list[Description]] = field(default_factory=list)  # its ranks
    told: set[int] = field(default_factory=set)  # the groups here whose ranks know those
    is_open: bool = True

    def send(self, message: handover.ToPrefill) -> None:
        if self.is_open:
            self.connection.send(message)


@dataclass(eq=False, kw_only=True)
class _Receiving(Half):
    link: _Link


class DecodeSide(Side[_Receiving]):
    def __init__(
        self, config: Config, scheduler: Scheduler, controller: Controller, workers: Workers, network: Network
    ) -> None:
        super().__init__(config, scheduler, controller, workers)
        self._network = network
        self._shape = WindowShape.of(config)
        self._links: dict[tuple[str, int], _Link] = {}
        self._num_received = dict.fromkeys(Pool, 0)  # pages

    def submit(self, message: Generate) -> None:
        assert message.room is not None
        if not (link := self._link_to(message.room)):
            refusal = unavailable(f"The decode server has links to {MAX_LINKS} prefill servers, and takes no more.")
            self._scheduler.refuse(message, refusal)
            return
        self._halves[message.key] = _Receiving(message=message, link=link)
        link.send(handover.Open(message.key, room_of(message), self._identity, handover.prompt_digest(message)))

    def pass_on(self, message: Refused) -> None:
        for room in message.rooms:
            if link := self._link_to(room):
                link.send(handover.Absent(room.number, message.finish))

    def state(self) -> dict[str, Any]:
        return {
            "num_open": len(self._halves),
            "num_peers": len(self._links),
            "num_pages": {pool.name.lower(): count for pool, count in self._num_received.items()},
        }

    def _link_to(self, room: Room) -> _Link | None:
        address = room.host, room.port
        return self._links.get(address) or (self._connect(address) if len(self._links) < MAX_LINKS else None)

    def _connect(self, address: tuple[str, int]) -> _Link:
        link = _Link(next(self._numbers), address, self._network.connect(*address), time.monotonic())
        self._links[address] = link
        self._workers.poller.register(link.connection.socket, zmq.POLLIN)
        link.send(handover.Hello(__version__))
        return link

    def _read(self) -> None:
        for link in list(self._links.values()):
            for message in link.connection.receive():
                link.heard = time.monotonic()
                self._from_link(link, message)

    def _from_link(self, link: _Link, message: handover.ToDecode) -> None:
        match message:
            case handover.Welcome(groups):
                link.groups = groups
            case handover.Bye(finish):
                self._drop(link, finish)
            case handover.Met(key) if half := self._halves.get(key):
                self._start(half, half.message)
            case Parcel(key=key) if (half := self._halves.get(key)) and half.running:
                self._fetch(link, half.running, message)
            case Parcel(number):
                link.send(handover.Taken(number))
            case handover.Done(key) if (half := self._halves.get(key)) and half.running:
                del self._halves[key]
                if refusal := mismatch(message.identity, self._identity):
                    self._finish([half], refusal)
                else:
                    self._group(half.running).resume(half.running, message.cached_tokens, message.prompt_logprobs)
            case handover.Leave(key, finish) if key in self._halves:
                self._finish([self._halves.pop(key)], finish)

    def _admitted(self, half: _Receiving, running: RunningRequest) -> None:
        first_page = running.hit // self._config.page_size
        first_needed = self._shape.first_needed(running.request.prompt_length)
        first_window_page = first_page if running.window_pages else first_needed
        half.link.send(handover.Want(half.message.key, first_page, first_window_page))

    def _retracted(self, half: _Receiving) -> None:
        """Like any retracted request, it will be prefilled here."""
        self._leave(self._halves.pop(half.message.key), HANDED_OVER)

    def _fetch(self, link: _Link, running: RunningRequest, parcel: Parcel) -> None:
        dp_rank = running.request.dp_rank
        if dp_rank not in link.told:
            link.told.add(dp_rank)
            self._workers.send(dp_rank, handover.Connect(link.number, link.groups))
        fetch = handover.Fetch(
            number=next(self._numbers),
            pool=parcel.pool,
            pages=self._group(running).pages_to_fill(running, parcel.pool, parcel.start, parcel.stop).tobytes(),
            slot=parcel.slot,
            link=link.number,
            dp_rank=parcel.dp_rank,
            steps_in_flight=self._scheduler.replicas[dp_rank // self._config.attn_dp_size].num_in_flight,
        )
        self._move(running, fetch, partial(self._fetched, link, parcel))

    def _fetched(self, link: _Link, parcel: Parcel, problem: str) -> None:
        if problem:
            self._fail(link, problem)
        else:
            self._num_received[parcel.pool] += parcel.stop - parcel.start
            link.send(handover.Taken(parcel.number))

    def _leave(self, half: _Receiving, finish: Finish) -> None:
        half.link.send(handover.Leave(half.message.key, finish))

    def _tick(self, now: float) -> None:
        for link in list(self._links.values()):
            if problem := link.connection.problem():
                self._fail(link, problem)
            elif now - link.heard > self._timeout:
                self._fail(link, f"was silent for --disaggregation-timeout ({self._timeout:g} s)")
            else:
                link.send(handover.Beat())

    def _fail(self, link: _Link, problem: str) -> None:
        host, port = link.address
        self._drop(link, unavailable(f"The prefill server at {host} port {port} {problem}."))

    def _drop(self, link: _Link, finish: Finish) -> None:
        """Ends all its halves. The next request for that server makes a new link."""
        if not link.is_open:
            return
        logger.warning("%s", finish.message)
        link.is_open = False
        del self._links[link.address]
        self._workers.poller.unregister(link.connection.socket)
        link.connection.close()
        for dp_rank in link.told:
            self._workers.send(dp_rank, handover.Disconnect(link.number))
        keys = [key for key, half in self._halves.items() if half.link is link]
        self._finish(map(self._halves.pop, keys), finish)
