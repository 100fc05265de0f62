"""Messages between node 0's hub and the other nodes' relays."""

from typing import Any

from msgspec import Struct


class Hello(Struct, frozen=True, tag=True):
    """A node asks to join. Every version must be able to read this and `Stop`."""

    node_rank: int
    settings: dict[str, Any]  # what must be equal on all nodes


class Beat(Struct, frozen=True, tag=True):
    """The sender is alive. The hub's first one accepts a `Hello`."""


class Forward(Struct, frozen=True, tag=True):
    """An encoded message to or from a worker."""

    rank: int
    message: bytes


class Drain(Struct, frozen=True, tag=True):
    """A node has had SIGTERM, and works on until node 0 has finished the open requests. The hub tells its parent."""

    node_rank: int


class Stop(Struct, frozen=True, tag=True):
    """The sender is ending, and so must the receiver. It also passes between the hub and its parent."""

    failure: str | None  # None if node 0 was asked to stop


ToParent = Drain | Stop
ToHub = Hello | Beat | Forward | Drain | Stop
ToRelay = Beat | Forward | Stop
