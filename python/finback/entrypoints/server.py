"""The HTTP server's life: start the children, serve, and end with them or on a signal."""

import asyncio
import logging
import signal
import socket
import sys
from contextlib import closing, suppress

import uvloop

from finback.config import Config
from finback.config.keys import command_without_keys
from finback.entrypoints.frontend import Frontend
from finback.errors import ServingError, StartupError
from finback.messages.peers import Close, Listen, Retire
from finback.tokenizer.children import ChildProcesses
from finback.tokenizer.client import SchedulerClient
from finback.tokenizer.peers import Primary
from finback.tokenizer.text_files import keep_text_files

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.05
GOODBYE_SECONDS = 2.0  # that the clients of requests which are cut short get to read the error


def run_server(config: Config, listener: socket.socket) -> str | None:
    """Returns why the server failed, or nothing if it was asked to stop."""
    with closing(ChildProcesses(config)) as children:
        return uvloop.run(_serve(config, listener, children))


async def _serve(config: Config, listener: socket.socket, children: ChildProcesses) -> str | None:
    logger.info("Loading %s on %s in %s", config.model_path, config.device, config.dtype)
    keep_text_files(config, children.folder)
    loop = asyncio.get_running_loop()
    client = SchedulerClient(children, config.watchdog_timeout)
    host, port, *_ = listener.getsockname()
    primary = Primary(config, children.folder, client, Listen(host, port, command_without_keys(sys.orig_argv)))
    frontend = Frontend(config, client, primary)
    primary.answer = frontend.answer
    dispatcher, terminated = frontend.dispatcher, asyncio.Event()

    def terminate() -> None:
        if dispatcher.manager is None or terminated.is_set():
            client.close()
        terminated.set()
        dispatcher.drain()

    async def drain() -> None:
        while not (terminated.is_set() or children.leaving_node):
            await asyncio.sleep(POLL_SECONDS)
        dispatcher.drain()
        logger.info("Draining: %d open requests have %g s to finish", dispatcher.num_working, config.shutdown_timeout)
        with suppress(TimeoutError, ServingError):
            async with asyncio.timeout(config.shutdown_timeout):
                while dispatcher.num_working:
                    await asyncio.sleep(POLL_SECONDS)
                await primary.ask_all(Retire())
        if dispatcher.num_working:
            logger.warning("--shutdown-timeout has passed, so %d open requests get an error", dispatcher.num_working)
        is_unasked = children.leaving_node and not terminated.is_set()
        client.close(f"node {children.leaving_node}: it was stopped by a signal" if is_unasked else None)

    loop.add_signal_handler(signal.SIGTERM, terminate)
    loop.add_signal_handler(signal.SIGINT, client.close)
    url, draining = _url(config, listener), asyncio.create_task(drain())
    frontend.listen(listener)
    try:
        await frontend.load()
        await primary.open_port()
        logger.info("Serving %s at %s", config.served_model_name, url)
        logger.info("The server is fired up and ready to roll!")
        await client.closed.wait()
        if client.failure:
            logger.error("Stopping: %s", client.failure)
    except (StartupError, ServingError) as error:
        client.close(str(error))
    finally:
        client.close()
        draining.cancel()
        with closing(primary):
            await primary.say_goodbye(Close(client.failure), GOODBYE_SECONDS)
    return client.failure


def _url(config: Config, listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    scheme = "https" if config.tls else "http"
    return f"{scheme}://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"{scheme}://{host}:{port}"
