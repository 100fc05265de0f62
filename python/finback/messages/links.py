"""The ZeroMQ links between the processes of one server: IPC sockets in a private folder."""

import logging
import re
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import msgspec
import zmq

from finback.errors import RequestError

logger = logging.getLogger(__name__)

Incoming = TypeVar("Incoming")


def frontend_address(folder: str, index: int = 0) -> str:
    """Where a tokenizer process binds and the scheduler connects."""
    return f"ipc://{folder}/frontend{index}"


def peer_address(folder: str, index: int) -> str:
    """Where a further tokenizer process binds and the first connects."""
    return f"ipc://{folder}/peer{index}"


def worker_address(folder: str, rank: int) -> str:
    """Where a worker connects: to the scheduler, or on another node to the relay that stands in for it."""
    return f"ipc://{folder}/worker{rank}"


def hub_address(folder: str) -> str:
    """Where the tokenizer process binds and the hub of a server on several nodes connects."""
    return f"ipc://{folder}/hub"


def waiting_frames(socket: zmq.Socket) -> Iterator[list[bytes]]:
    """The frames of each message that has arrived, without waiting."""
    while socket.poll(0):
        yield socket.recv_multipart()


def encode_checked(message: msgspec.Struct) -> bytes:
    """For what a request may have shaped. Raises `RequestError` if the receiver would drop it, and so never answer."""
    try:
        encoded = msgspec.msgpack.encode(message)
        msgspec.msgpack.decode(encoded, type=type(message))
    except (msgspec.MsgspecError, TypeError, ValueError, OverflowError, RecursionError) as error:
        problem, _, path = str(error).partition(" - at ")
        *_, field = "request", *re.findall(r"\.(\w+)", path)
        raise RequestError(field, problem[:1].lower() + problem[1:]) from None
    return encoded


class Link(Generic[Incoming]):
    """One end of a two-way, ordered, unbounded channel. Like its socket, it belongs to one thread."""

    def __init__(self, context: zmq.Context, address: str, incoming: Any, *, bind: bool) -> None:
        self.socket = context.socket(zmq.PAIR)
        self.socket.set_hwm(0)
        self.socket.linger = 1000
        if bind:
            self.socket.bind(address)
        else:
            self.socket.connect(address)
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder = msgspec.msgpack.Decoder(incoming)

    def send(self, *messages: msgspec.Struct) -> None:
        """Messages sent together arrive in one `drain`."""
        self.socket.send_multipart([self._encoder.encode(message) for message in messages])

    def send_encoded(self, message: bytes) -> None:
        """With `socket.sndtimeo` at 0, a message to a process that is gone is dropped: its parent reports that."""
        try:
            self.socket.send(message)
        except zmq.Again:
            return

    def drain(self) -> list[Incoming]:
        """Returns the messages that have arrived, without waiting."""
        messages = []
        while (message := self.receive(zmq.NOBLOCK)) is not None:
            messages.append(message)
        return messages

    def receive(self, flags: int = 0) -> Incoming | None:
        """Waits for a message for as long as `socket.rcvtimeo`. Malformed ones are dropped; see `encode_checked`."""
        while True:
            try:
                return self._decoder.decode(self.socket.recv(flags))
            except zmq.Again:
                return None
            except (msgspec.DecodeError, RecursionError) as error:
                logger.warning("Dropped a malformed internal message: %s", error)
