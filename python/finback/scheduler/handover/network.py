"""The sockets between prefill and decode servers. No call waits for a peer."""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

from finback.config import Config
from finback.config.secret import SECRET_VARIABLE, has_secret, read_secret
from finback.errors import StartupError
from finback.messages.curve import Keys, make_dealer, make_router, resolve_endpoint, start_authenticator
from finback.messages.handover import ToDecode, ToPrefill
from finback.messages.links import waiting_frames

logger = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 2**16  # to a prefill server, which any host may try


class Network:
    """It has a context of its own, whose thread may wait for a name to resolve without holding up the plans.

    Without the secret the keys are no secret either, and both sides keep to loopback.
    """

    def __init__(self, config: Config) -> None:
        self._context = zmq.Context()
        self._keys = Keys.derive(read_secret() if has_secret() else b"", b"finback hand-over")
        self.listener = Listener(self._context, self._keys, config) if config.disaggregation_mode == "prefill" else None

    def connect(self, host: str, port: int) -> "Connection":
        return Connection(make_dealer(self._context, self._keys), host, port)


class Listener:
    """A prefill server's bootstrap port. A peer is one connection of a decode server."""

    def __init__(self, context: zmq.Context, keys: Keys, config: Config) -> None:
        self._authenticator = start_authenticator(context, keys)
        self.socket = make_router(context, keys)
        self.socket.maxmsgsize = MAX_MESSAGE_BYTES
        self._decoder = msgspec.msgpack.Decoder(ToPrefill)
        port = config.disaggregation_bootstrap_port
        try:
            self.socket.bind(resolve_endpoint(self.socket, config.host, port))
        except (zmq.ZMQError, OSError, UnicodeError) as error:
            self.close()
            cause = os.strerror(error.errno or 0) if isinstance(error, zmq.ZMQError) else error
            raise StartupError(
                f"cannot listen on {config.host} port {port} ({cause}); give each prefill server on a machine its own "
                "--disaggregation-bootstrap-port"
            ) from None

    def receive(self) -> Iterator[tuple[bytes, ToPrefill]]:
        for peer, *frames in waiting_frames(self.socket):
            if (message := _decode(self._decoder, frames)) is not None:
                yield peer, message

    def send(self, peer: bytes, message: ToDecode) -> bool:
        """Returns whether the peer is still connected."""
        try:
            self.socket.send_multipart([peer, msgspec.msgpack.encode(message)], zmq.NOBLOCK)
        except zmq.ZMQError:
            return False
        return True

    def close(self) -> None:
        self.socket.close(linger=0)
        self._authenticator.stop()


class Connection:
    """A decode server's, to one bootstrap port. Once it has failed it is closed, and never made again."""

    def __init__(self, dealer: zmq.Socket, host: str, port: int) -> None:
        self.socket = dealer
        self._decoder = msgspec.msgpack.Decoder(ToDecode)
        self._monitor = dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED)
        dealer.ipv6 = ":" in host
        self._problem = ""
        try:
            dealer.connect(f"tcp://[{host}]:{port}" if dealer.ipv6 else f"tcp://{host}:{port}")
        except zmq.ZMQError as error:
            self._problem = f"cannot be reached ({os.strerror(error.errno or 0)})"

    def receive(self) -> list[ToDecode]:
        messages = (_decode(self._decoder, frames) for frames in waiting_frames(self.socket))
        return [message for message in messages if message is not None]

    def send(self, message: ToPrefill) -> None:
        with suppress(zmq.Again):  # the connection has failed, which `problem` will say
            self.socket.send(msgspec.msgpack.encode(message), zmq.NOBLOCK)

    def problem(self) -> str:
        """Empty unless the connection has failed."""
        if not self._monitor.poll(0):
            return self._problem
        if recv_monitor_message(self._monitor)["event"] == zmq.EVENT_CONNECT_RETRIED:
            return "cannot be reached; check that it runs, and that the router has its bootstrap port"
        return f"closed the connection; it has stopped, or its {SECRET_VARIABLE} is not this server's"

    def close(self) -> None:
        self.socket.disable_monitor()
        self._monitor.close(linger=0)
        self.socket.close(linger=0)


def _decode(decoder: msgspec.msgpack.Decoder, frames: list[bytes]) -> Any:
    try:
        return decoder.decode(b"".join(frames))
    except (msgspec.DecodeError, RecursionError) as error:
        logger.warning("Dropped a malformed message from another server: %s", error)
        return None
