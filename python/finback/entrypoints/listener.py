"""The server's listening sockets."""

import socket

from finback.errors import StartupError

LISTEN_BACKLOG = 4096


def open_port(host: str, port: int, *, is_shared: bool) -> socket.socket:
    """Even a port that is to be shared is first taken alone, or this server could join another that has it."""
    listener = _listen(host, port, reuse_port=False)
    if not is_shared:
        return listener
    with listener:
        port = listener.getsockname()[1]
    return join_port(host, port)


def join_port(host: str, port: int) -> socket.socket:
    """The kernel spreads new connections over the sockets that share a port."""
    return _listen(host, port, reuse_port=True)


def _listen(host: str, port: int, *, reuse_port: bool) -> socket.socket:
    try:
        address, family = (host.strip("[]"), port), socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server(address, family=family, backlog=LISTEN_BACKLOG, reuse_port=reuse_port)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise StartupError(f"cannot listen on {host} port {port} ({cause}); choose another --port or --host") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
