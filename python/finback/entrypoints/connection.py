"""Lets a stream write to its connection directly. Through ASGI and h11, a token would take twice the CPU time."""

import asyncio
import socket
from contextlib import suppress

from starlette.types import Scope
from uvicorn.protocols.http.h11_impl import H11Protocol

STATE_KEY = "finback.transport"


class HttpProtocol(H11Protocol):
    """Shows each request its connection."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {STATE_KEY: transport}
        self._socket = transport.get_extra_info("socket")

    def shutdown(self) -> None:
        """TLS would wait 30 s for a farewell that a client's idle pool never sends. Unsent bytes still go out."""
        super().shutdown()
        if self.scheme == "https" and self.transport.is_closing():
            with suppress(OSError), self._socket.dup() as connection:
                connection.shutdown(socket.SHUT_RD)


class ChunkWriter:
    """For the middle of a reply that has no `Content-Length`. h11 keeps no count of its chunks, so it misses none."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    @classmethod
    def of(cls, scope: Scope) -> "ChunkWriter | None":
        """HTTP/1.0 has no chunks."""
        transport = scope.get("state", {}).get(STATE_KEY)
        return cls(transport) if transport and scope["http_version"] == "1.1" else None

    def is_clear(self) -> bool:
        """Whether the client has kept up."""
        return not (self._transport.get_write_buffer_size() or self._transport.is_closing())

    def write(self, data: bytes) -> None:
        if data:  # an empty chunk would end the reply
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))
