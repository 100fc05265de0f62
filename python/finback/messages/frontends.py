"""The scheduler's links to the tokenizer processes. A key tells which of them a request or a query came from."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec
import zmq

from finback.messages.control import Status
from finback.messages.links import Link, frontend_address
from finback.messages.requests import Generate, Output, Outputs, Ready, Reply, ToScheduler, ToTokenizer

MAX_FRONTENDS = 256


class Attach(msgspec.Struct, frozen=True, tag=True):
    """From tokenizer process 0, which has started another."""

    index: int


class GenerateAll(msgspec.Struct, frozen=True, tag=True):
    """Requests that arrive together, so that a batch on an idle server always makes the same steps and bits."""

    requests: list[Generate]


FromFrontend = ToScheduler | Attach | GenerateAll


def sequence_keys(index: int) -> Iterator[int]:
    return itertools.count(index, MAX_FRONTENDS)


def query_keys(index: int) -> Iterator[int]:
    return itertools.count(index - MAX_FRONTENDS, -MAX_FRONTENDS)


class Frontends:
    """Acts as one link. `Ready` must be sent before the first `drain`."""

    def __init__(self, context: zmq.Context, folder: str) -> None:
        self._context = context
        self._folder = folder
        self._links = {0: self._connect(0)}
        self._poller = zmq.Poller()
        self._ready: Ready | None = None
        self._status = Status()

    def register(self, poller: zmq.Poller) -> None:
        """Has `poller` watch the links, later ones too."""
        self._poller = poller
        poller.register(self._links[0].socket, zmq.POLLIN)

    def drain(self) -> list[ToScheduler]:
        messages: list[ToScheduler] = []
        for link in list(self._links.values()):
            for message in link.drain():
                if isinstance(message, Attach):
                    self._attach(message.index)
                elif isinstance(message, GenerateAll):
                    messages += message.requests
                else:
                    messages.append(message)
        return messages

    def send(self, message: ToTokenizer) -> None:
        match message:
            case Outputs(items) if len(self._links) > 1:
                for index, own in self._split(items).items():
                    self._links[index].send(Outputs(own))
            case Reply(key) if len(self._links) > 1:
                self._links[key % MAX_FRONTENDS].send(message)
            case Status():
                self._status = message
                for link in self._links.values():
                    link.send(message)
            case _:
                self._ready = message if isinstance(message, Ready) else self._ready
                self._links[0].send(message)

    def _split(self, items: list[Any]) -> dict[int, list[Any]]:
        """Sorting a `Decoded` by key would lengthen the step. So all get it whole, and pass over the others' keys."""
        by_index: dict[int, list[Any]] = defaultdict(list)
        for item in items:
            if isinstance(item, Output):
                by_index[item.key % MAX_FRONTENDS].append(item)
                continue
            encoded = msgspec.Raw(msgspec.msgpack.encode(item))
            for index in self._links:
                by_index[index].append(encoded)
        return by_index

    def _attach(self, index: int) -> None:
        assert self._ready
        link = self._links[index] = self._connect(index)
        self._poller.register(link.socket, zmq.POLLIN)
        if self._status != Status():
            link.send(self._status)
        link.send(self._ready)

    def _connect(self, index: int) -> Link[FromFrontend]:
        return Link(self._context, frontend_address(self._folder, index), FromFrontend, bind=False)
