"""Runs a `TokenizerManager` on a thread and loop of its own, so that `Engine` works whatever its caller is running."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any, TypeVar

from finback.config import Config
from finback.errors import ServingError
from finback.tokenizer.children import ChildProcesses
from finback.tokenizer.client import Job, SchedulerClient
from finback.tokenizer.grammar_sandbox import GrammarSandbox
from finback.tokenizer.manager import TokenizerManager, start_tracing

Result = TypeVar("Result")


class ManagerThread:
    def __init__(self, config: Config) -> None:
        """Returns once the model is ready."""
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._lock = threading.RLock()  # the garbage collector may call `stop` from inside `run`
        self._is_stopped = False
        self._tracing = start_tracing(config)
        self._client: SchedulerClient | None = None
        self._trials: GrammarSandbox | None = None
        self._thread = threading.Thread(target=self._main, name="finback", daemon=True)
        self._thread.start()
        try:
            self.manager = self.run(self._start(config)).result()
        except BaseException:
            self.stop()
            raise

    def run(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        """Work that is accepted is seen through, even if `stop` follows at once."""
        with self._lock:
            if self._is_stopped:
                work.close()
                raise ServingError("finback has been shut down")
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def cancel(self, job: Job) -> None:
        with suppress(RuntimeError):  # the loop has closed, and the job ended with it
            self._loop.call_soon_threadsafe(self.manager.client.cancel, job)

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            self._loop.call_soon_threadsafe(self._stopping.set)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _main(self) -> None:
        with closing(self._loop):
            self._loop.run_until_complete(self._serve())

    async def _start(self, config: Config) -> TokenizerManager:
        self._client = SchedulerClient(ChildProcesses(config), config.watchdog_timeout)
        manager = await TokenizerManager.start(config, self._client, self._tracing)
        self._trials = manager.grammar_sandbox
        return manager

    async def _serve(self) -> None:
        await self._stopping.wait()
        await asyncio.sleep(0)  # lets accepted work begin
        if self._client:
            self._client.close()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
        if self._trials:
            self._trials.close()
        if self._tracing:
            self._tracing.close()
