"""Sockets between machines: ZeroMQ's CURVE, with both key pairs derived from a secret that the two ends share."""

import hashlib
import socket
from typing import NamedTuple

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

LINGER_MILLISECONDS = 1000


class Keys(NamedTuple):
    """The secret keys of the end that listens, and of those that connect."""

    server: bytes
    client: bytes

    @classmethod
    def derive(cls, secret: bytes, purpose: bytes) -> "Keys":
        """A recorded handshake lets anyone test guesses at the secret, so each guess is made slow."""
        material = hashlib.scrypt(secret, salt=purpose, n=2**14, r=8, p=1, dklen=64)
        return cls(z85.encode(material[:32]), z85.encode(material[32:]))

    def callback(self, domain: str, public_key: bytes) -> bool:
        """Tells ZeroMQ's authenticator whether to let a peer in."""
        return public_key == zmq.curve_public(self.client)


def start_authenticator(context: zmq.Context, keys: Keys) -> ThreadAuthenticator:
    """It must run before a socket of the context listens, and be stopped before the context ends."""
    authenticator = ThreadAuthenticator(context)
    authenticator.start()
    authenticator.configure_curve_callback(credentials_provider=keys)
    return authenticator


def make_router(context: zmq.Context, keys: Keys) -> zmq.Socket:
    """A send to a peer that has gone raises."""
    router = _socket(context, zmq.ROUTER)
    router.curve_secretkey, router.curve_server, router.router_mandatory = keys.server, True, True
    return router


def make_dealer(context: zmq.Context, keys: Keys) -> zmq.Socket:
    dealer = _socket(context, zmq.DEALER)
    dealer.curve_secretkey = keys.client
    dealer.curve_publickey = zmq.curve_public(keys.client)
    dealer.curve_serverkey = zmq.curve_public(keys.server)
    return dealer


def resolve_endpoint(user: zmq.Socket, host: str, port: int) -> str:
    """Also sets the socket's address family. ZeroMQ cannot bind to a name. Raises `OSError` or `UnicodeError`."""
    family, _, _, _, (address, *_) = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    user.ipv6 = family == socket.AF_INET6
    return f"tcp://[{address}]:{port}" if user.ipv6 else f"tcp://{address}:{port}"


def _socket(context: zmq.Context, kind: int) -> zmq.Socket:
    made = context.socket(kind)
    made.set_hwm(0)
    made.linger = LINGER_MILLISECONDS
    return made
