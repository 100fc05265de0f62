"""The HTTP server's life: start the children, serve, and end with them or on a signal."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Iterator

import uvicorn
import uvloop

from finback.config import Config
from finback.entrypoints.routes import Routes
from finback.errors import StartupError
from finback.tokenizer.children import Children
from finback.tokenizer.client import SchedulerClient
from finback.tokenizer.service import Service

logger = logging.getLogger(__name__)

DRAIN_SECONDS = 10.0  # that SIGTERM gives open requests to finish
GOODBYE_SECONDS = 2.0  # that their clients then get to read the error


class QuietServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Uvicorn would raise a signal again after shutting down, which makes the exit status non-zero."""
        yield


def run_server(config: Config, listener: socket.socket) -> str | None:
    """Returns why the server failed, or nothing if it was asked to stop."""
    with contextlib.closing(Children(config)) as children:
        return uvloop.run(_serve(config, listener, children))


async def _serve(config: Config, listener: socket.socket, children: Children) -> str | None:
    logger.info("Loading %s on %s in %s", config.model_path, config.device, config.dtype)
    loop = asyncio.get_running_loop()
    client = SchedulerClient(children, config.watchdog_timeout)
    routes = Routes()
    settings = uvicorn.Config(
        routes.app, lifespan="off", ws="none", log_config=None, access_log=False, backlog=socket.SOMAXCONN
    )
    server = QuietServer(settings)

    def drain() -> None:
        if routes.service is None:
            client.close()
        routes.service, server.should_exit = None, True
        loop.call_later(DRAIN_SECONDS, client.close)

    loop.add_signal_handler(signal.SIGTERM, drain)
    loop.add_signal_handler(signal.SIGINT, client.close)
    url = _url(listener)
    serving = asyncio.create_task(server.serve([listener]))
    serving.add_done_callback(lambda _: client.close())
    try:
        routes.service = await Service.start(config, client)
        logger.info("Serving %s at %s", config.served_model_name, url)
        logger.info("The server is fired up and ready to roll!")
        await client.closed.wait()
        if client.failure:
            logger.error("Stopping: %s", client.failure)
    except StartupError as error:
        client.close(str(error))
    finally:
        client.close()
        routes.service, server.should_exit = None, True
        await asyncio.wait([serving], timeout=GOODBYE_SECONDS)
    return client.failure


def _url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"
