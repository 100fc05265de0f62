"""The only routes of a node other than 0, for whatever supervises it."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from finback.config import Config
from finback.config.tls import server_context

logger = logging.getLogger(__name__)

PATHS = ("/health", "/health_generate", "/ready")
POLL_SECONDS = 0.1


@contextmanager
def serve_health(config: Config, ready: threading.Event) -> Iterator[None]:
    """A busy port is no failure: with the same command on two nodes of one machine, node 0 has it."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            self.send_response(404 if self.path.partition("?")[0] not in PATHS else 200 if ready.is_set() else 503)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, format: str, *args: Any) -> None:
            """There is no access log."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in config.host else socket.AF_INET

        def handle_error(self, request: Any, client_address: Any) -> None:
            logger.debug("A health check from %s broke off", client_address[0], exc_info=True)

    try:
        server = Server((config.host.strip("[]"), config.port), Handler)
    except OSError as error:
        logger.warning("This node has no /health: cannot listen on port %d (%s)", config.port, error.strerror)
        server = None
    if server is None:
        yield
        return
    if config.tls:  # each handshake is left to its connection's thread
        context = server_context(config.tls)
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    logger.info("Serving /health on %s port %d", *server.server_address[:2])
    threading.Thread(target=server.serve_forever, args=(POLL_SECONDS,), daemon=True).start()
    with server:
        try:
            yield
        finally:
            server.shutdown()
