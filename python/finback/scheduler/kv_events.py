"""Tells routers what each attention group's prefix cache holds, in SGLang's wire format.

A block is a page of the tree, wherever that lies: on the device or in the host tier.
"""

import itertools
import threading
import time
from collections import deque

import msgspec
import numpy as np
import zmq
from msgspec import Struct

from finback.config import Config
from finback.config.flags import KvEventsFlags
from finback.config.kv_events import endpoint_of_group
from finback.errors import StartupError
from finback.messages.hashes import HASH_BYTES
from finback.scheduler.request import Request

MEDIUM = "GPU"
END_OF_REPLAY = (-1).to_bytes(8, signed=True)
MAX_REQUEST_BYTES = 1024  # of a message from a subscriber


class BlockStored(Struct, tag=True, omit_defaults=True, gc=False):
    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int] | list[tuple[int, int]]
    block_size: int
    lora_id: None
    medium: str
    cache_salt: str | None = None


class BlockRemoved(Struct, tag=True, gc=False):
    block_hashes: list[int]
    medium: str


class AllBlocksCleared(Struct, tag=True, gc=False):
    pass


Event = BlockStored | BlockRemoved | AllBlocksCleared


def block_hashes(hashes: bytearray) -> list[int]:
    """The first 8 bytes of each page's hash, as a signed number."""
    return np.frombuffer(hashes, ">i8")[:: HASH_BYTES // 8].tolist()


class EventLog:
    """What has happened to one group's tree since the last batch."""

    def __init__(self, config: Config) -> None:
        self._page_size = config.page_size
        self._has_pairs = bool(config.speculation and config.speculation.lookahead)
        self._events: list[Event] = [AllBlocksCleared()]  # for a subscriber that knew the server before a restart

    def stored(self, request: Request, start: int, stop: int) -> None:
        """The request's pages `start:stop` are new."""
        if stop <= start:
            return
        hashes = block_hashes(request.hashes.up_to(stop)[max(0, start - 1) * HASH_BYTES : stop * HASH_BYTES])
        parent = hashes.pop(0) if start else None
        tokens = request.tokens[start * self._page_size : stop * self._page_size + self._has_pairs].tolist()
        token_ids = list(itertools.pairwise(tokens)) if self._has_pairs else tokens  # MTP's KV depends on the next
        salt = request.cache_salt or None
        self._events.append(BlockStored(hashes, parent, token_ids, self._page_size, None, MEDIUM, salt))

    def removed(self, hashes: bytearray) -> None:
        """A sequence's last pages. Each is named before its parent."""
        self._events.append(BlockRemoved(block_hashes(hashes)[::-1], MEDIUM))

    def cleared(self) -> None:
        self._events.append(AllBlocksCleared())

    def take(self) -> list[Event]:
        events, self._events = self._events, []
        return events


class Publisher:
    """One group's sockets. A send never waits: a subscriber that falls behind loses batches, and may replay them."""

    def __init__(self, settings: KvEventsFlags, dp_rank: int, context: zmq.Context) -> None:
        assert settings.endpoint is not None
        self._dp_rank, self._topic = dp_rank, settings.topic.encode()
        self._numbers = itertools.count()
        self._history: deque[tuple[int, bytes]] = deque(maxlen=settings.buffer_steps if settings.replay_endpoint else 0)
        endpoint = endpoint_of_group(settings.endpoint, dp_rank)
        self._socket = _open(context, zmq.PUB, endpoint, settings.hwm, binds=bool(settings.bind))
        if settings.replay_endpoint:
            # Its thread never ends, so the socket has a context that nobody closes.
            endpoint, limit = endpoint_of_group(settings.replay_endpoint, dp_rank), 2 * settings.buffer_steps + 2
            socket = _open(zmq.Context(), zmq.ROUTER, endpoint, limit, binds=True)
            threading.Thread(target=self._serve_replays, args=(socket,), name="replay", daemon=True).start()

    def publish(self, events: list[Event]) -> None:
        if events:
            number, batch = next(self._numbers), msgspec.msgpack.encode((time.time(), events, self._dp_rank))
            self._history.append((number, batch))
            self._socket.send_multipart((self._topic, number.to_bytes(8), batch))

    def _serve_replays(self, socket: zmq.Socket) -> None:
        while True:
            match socket.recv_multipart():
                case [client, _, start] if len(start) == 8:
                    for number, batch in self._history.copy():
                        if number >= int.from_bytes(start):
                            socket.send_multipart((client, b"", self._topic, number.to_bytes(8), batch), copy=False)
                    socket.send_multipart((client, b"", b"", END_OF_REPLAY, b""))


def _open(context: zmq.Context, kind: int, endpoint: str, max_messages: int, *, binds: bool) -> zmq.Socket:
    socket = context.socket(kind)
    socket.sndhwm, socket.linger, socket.maxmsgsize, socket.ipv6 = max_messages, 0, MAX_REQUEST_BYTES, "[" in endpoint
    try:
        socket.bind(endpoint) if binds else socket.connect(endpoint)
    except zmq.ZMQError as error:
        raise StartupError(f"--kv-events-config cannot use {endpoint} ({zmq.strerror(error.errno or 0)})") from None
    return socket
