"""One tokenizer process's HTTP server, and what it answers the other processes."""

import asyncio
import contextlib
import gc
import socket
from collections.abc import Iterator
from typing import Any

import uvicorn

from finback.config import Config
from finback.config.tls import server_context
from finback.entrypoints.connection import HttpProtocol
from finback.entrypoints.dispatcher import Dispatcher
from finback.entrypoints.routes import make_app
from finback.entrypoints.tally import take_tally
from finback.entrypoints.tracking import HttpCounts
from finback.messages.peers import AbortRid, Close, GetTally, IsBusy, Retire, ToPeer
from finback.tokenizer.client import SchedulerClient
from finback.tokenizer.manager import TokenizerManager, start_tracing
from finback.tokenizer.peers import Peers

# Above what one step's events hold at a time. With Python's default, collections take a sixth of streaming's CPU time.
YOUNG_OBJECTS = 10_000


class QuietServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Uvicorn would raise a signal again after shutting down, which makes the exit status non-zero."""
        yield


class Frontend:
    def __init__(self, config: Config, client: SchedulerClient, peers: Peers) -> None:
        self.dispatcher = Dispatcher(peers)
        self._config = config
        self._client = client
        self._is_bulk = peers.lane > 0
        self._tracing = start_tracing(config)
        self._server = QuietServer(self._settings())
        self._serving: list[asyncio.Task[None]] = []

    def listen(self, listener: socket.socket) -> None:
        self._serving.append(asyncio.create_task(self._serve(listener)))

    async def load(self) -> None:
        """Every route answers 503 until this has returned."""
        self.dispatcher.manager = await TokenizerManager.start(self._config, self._client, self._tracing)
        gc.set_threshold(YOUNG_OBJECTS)
        gc.freeze()  # or each full collection would pause the streams to walk every module

    async def answer(self, question: ToPeer) -> Any:
        match question:
            case AbortRid(rid):
                self._client.abort(rid)
            case IsBusy():
                return self._client.is_busy
            case GetTally():  # a bulk process's HTTP requests were counted where they arrived
                return take_tally(self._client.metrics, HttpCounts() if self._is_bulk else self.dispatcher.counts)
            case Retire():
                await self._stop()
            case Close(failure):
                self._client.close(failure)
                self.dispatcher.manager = None
                await self._stop()
                if self._tracing:
                    await asyncio.to_thread(self._tracing.close)
        return None

    async def _serve(self, listener: socket.socket) -> None:
        try:
            await self._server.serve([listener])
        except Exception as error:
            self._client.close(f"the HTTP server failed: {error}")
            raise

    async def _stop(self) -> None:
        self._server.should_exit = True
        if self._serving:
            await asyncio.wait(self._serving)

    def _settings(self) -> uvicorn.Config:
        """Leaves nothing to "auto", which would go by the packages that happen to be installed."""
        settings = uvicorn.Config(
            make_app(self._config, self.dispatcher, self._tracing),
            http=HttpProtocol,
            ws="none",
            lifespan="off",
            workers=1,
            log_config=None,
            access_log=False,
            backlog=socket.SOMAXCONN,
            timeout_keep_alive=self._config.timeout_keep_alive,
            forwarded_allow_ips="*" if self._is_bulk else None,  # only this server can reach a bulk process
        )
        if self._config.tls and not self._is_bulk:
            settings.load()
            settings.ssl = server_context(self._config.tls)
        return settings
