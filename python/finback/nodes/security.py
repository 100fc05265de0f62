"""The sockets between nodes, which only those that have the secret can open."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import zmq

from finback.config import Config
from finback.config.layout import store_address
from finback.config.secret import read_secret
from finback.errors import StartupError
from finback.messages.curve import Keys, make_dealer, make_router, resolve_endpoint, start_authenticator


def node_keys() -> Keys:
    return Keys.derive(read_secret(), b"finback nodes")


def describe_hub(config: Config) -> str:
    host, port = store_address(config)
    return f"{host} port {port + 1}"


@contextmanager
def listen(context: zmq.Context, config: Config) -> Iterator[zmq.Socket]:
    """The hub's socket. A send to a peer that has gone raises."""
    keys = node_keys()
    authenticator = start_authenticator(context, keys)
    try:
        with make_router(context, keys) as router:
            try:
                router.bind(_endpoint(router, config))
            except zmq.ZMQError as error:
                raise StartupError(
                    f"cannot listen on {describe_hub(config)} ({os.strerror(error.errno or 0)}); give --dist-init-addr "
                    "node 0's own address, and the first of two free ports"
                ) from None
            yield router
    finally:
        authenticator.stop()


def connect(context: zmq.Context, config: Config) -> tuple[zmq.Socket, zmq.Socket]:
    """A relay's socket, and one that becomes readable when its connection is refused by the hub or lost."""
    dealer = make_dealer(context, node_keys())
    disconnections = dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED)
    dealer.connect(_endpoint(dealer, config))
    return dealer, disconnections


def _endpoint(user: zmq.Socket, config: Config) -> str:
    host, port = store_address(config)
    try:
        return resolve_endpoint(user, host, port + 1)
    except (OSError, UnicodeError):
        raise StartupError(f"cannot resolve {host} of --dist-init-addr; give node 0's IP address") from None
