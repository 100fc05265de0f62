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
from finback.entrypoints.connection import HttpProtocol
from finback.entrypoints.dispatcher import Dispatcher
from finback.entrypoints.routes import make_app
from finback.errors import StartupError
from finback.tokenizer.children import ChildProcesses
from finback.tokenizer.client import SchedulerClient
from finback.tokenizer.manager import TokenizerManager

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.05
GOODBYE_SECONDS = 2.0  # that the clients of requests which are cut short get to read the error


class QuietServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Uvicorn would raise a signal again after shutting down, which makes the exit status non-zero."""
        yield


def run_server(config: Config, listener: socket.socket) -> str | None:
    """Returns why the server failed, or nothing if it was asked to stop."""
    with contextlib.closing(ChildProcesses(config)) as children:
        return uvloop.run(_serve(config, listener, children))


async def _serve(config: Config, listener: socket.socket, children: ChildProcesses) -> str | None:
    logger.info("Loading %s on %s in %s", config.model_path, config.device, config.dtype)
    loop = asyncio.get_running_loop()
    client, dispatcher = SchedulerClient(children, config.watchdog_timeout), Dispatcher()
    server = QuietServer(_settings(config, dispatcher))
    terminated = asyncio.Event()

    def terminate() -> None:
        if dispatcher.manager is None or terminated.is_set():
            client.close()
        terminated.set()
        dispatcher.is_draining = True

    def finish() -> None:
        is_unasked = children.leaving_node and not terminated.is_set()
        client.close(f"node {children.leaving_node}: it was stopped by a signal" if is_unasked else None)

    async def drain() -> None:
        while not (terminated.is_set() or children.leaving_node):
            await asyncio.sleep(POLL_SECONDS)
        dispatcher.is_draining = True
        logger.info("Draining: %d open requests have %g s to finish", dispatcher.num_working, config.shutdown_timeout)
        deadline = loop.time() + config.shutdown_timeout
        while loop.time() < deadline:
            server.should_exit |= not dispatcher.num_working  # it ends once the last replies have left their sockets
            await asyncio.sleep(POLL_SECONDS)
        if dispatcher.num_working:
            logger.warning("--shutdown-timeout has passed, so %d open requests get an error", dispatcher.num_working)
        finish()

    loop.add_signal_handler(signal.SIGTERM, terminate)
    loop.add_signal_handler(signal.SIGINT, client.close)
    url = _url(listener)
    serving, draining = asyncio.create_task(server.serve([listener])), asyncio.create_task(drain())
    serving.add_done_callback(lambda _: finish())
    try:
        dispatcher.manager = await TokenizerManager.start(config, client)
        logger.info("Serving %s at %s", config.served_model_name, url)
        logger.info("The server is fired up and ready to roll!")
        await client.closed.wait()
        if client.failure:
            logger.error("Stopping: %s", client.failure)
    except StartupError as error:
        client.close(str(error))
    finally:
        client.close()
        draining.cancel()
        dispatcher.manager, server.should_exit = None, True
        await asyncio.wait([serving], timeout=GOODBYE_SECONDS)
    return client.failure


def _settings(config: Config, dispatcher: Dispatcher) -> uvicorn.Config:
    """Leaves nothing to "auto", which would go by the packages that happen to be installed."""
    return uvicorn.Config(
        make_app(config, dispatcher),
        http=HttpProtocol,
        ws="none",
        lifespan="off",
        workers=1,
        log_config=None,
        access_log=False,
        backlog=socket.SOMAXCONN,
        timeout_keep_alive=config.timeout_keep_alive,
    )


def _url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"
