"""A client of the scheduler: sends requests, hands out their results, and notices when no more can come."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import zmq

from finback.errors import RequestError, ServingError, StartupError
from finback.messages.control import Control, Status
from finback.messages.frontends import Attach, FromFrontend, GenerateAll, query_keys
from finback.messages.requests import (
    Abort,
    Compile,
    Decoded,
    Failed,
    GetProgress,
    GetState,
    Output,
    Outputs,
    Query,
    Ready,
    Refused,
    Reply,
)
from finback.tokenizer.children import SchedulerLink
from finback.tokenizer.codec import Codec
from finback.tokenizer.metrics_collector import MetricsCollector
from finback.tokenizer.request_log import RequestLog
from finback.tokenizer.sequence import RequestOutput, Sequence, TokenizedRequest

if TYPE_CHECKING:
    from finback.tokenizer.tracing import RequestTrace

TICK_SECONDS = 0.1
LAST_WORDS_SECONDS = 1.0  # a failing worker exits before its message has come through the scheduler
DUPLICATE_RID = "must differ from that of every other open request"

Write = Callable[[], None]
Shortcut = Callable[[list[RequestOutput]], Write | None]


class Job:
    """The sequences of one request. Whoever submits it must `cancel` it when done with it."""

    def __init__(
        self,
        reqs: list[TokenizedRequest],
        log: RequestLog | None = None,
        trace: "RequestTrace | None" = None,
        *,
        is_probe: bool = False,
    ) -> None:
        self.reqs = reqs
        self.is_probe = is_probe  # a health check's, which no client is to notice
        self.trace = trace
        self.observers = tuple(observer for observer in (log, trace) if observer)
        self.num_open = len(reqs)
        self._updates: list[RequestOutput] = []
        self._shortcut: Shortcut | None = None
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    @property
    def num_unread(self) -> int:
        return len(self._updates)

    def add(self, update: RequestOutput) -> None:
        self.num_open -= update.finish_reason is not None
        self._updates.append(update)
        for observer in self.observers:
            observer.observe(update)

    def announce(self) -> Write | None:
        """Hands what has been added to the reader. If its shortcut took that, the caller must make the write."""
        try:
            write = self._shortcut(self._updates) if self._shortcut else None
        except Exception as error:  # it is the reader's, and must not cost other jobs their updates
            self._updates, self._shortcut = [], None
            self.fail(error)
            return None
        if write:
            self._updates = []
        else:
            self._changed.set()
        return write

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        for observer in self.observers:
            observer.fail(self._error)
        self._changed.set()

    def wake(self) -> None:
        """Ends the wait of `poll`."""
        self._changed.set()

    async def take(self) -> list[RequestOutput]:
        """Waits for updates and returns all there are: none once every sequence has ended."""
        while not (updates := await self.poll()) and self.num_open:
            pass
        return updates

    async def poll(self, shortcut: Shortcut | None = None) -> list[RequestOutput]:
        """Like `take`, but may also return none when woken.

        Waking a task costs as much as rendering an event. So while it waits, updates go to `shortcut` first, and
        those for which that returns a write are done with.
        """
        if not self._updates and self.num_open:
            if self._error:
                raise self._error
            self._changed.clear()
            self._shortcut = shortcut
            try:
                await self._changed.wait()
            finally:
                self._shortcut = None
        updates, self._updates = self._updates, []
        return updates


class SchedulerClient:
    """Lives on one event loop. `closed` is set once the children are gone; `failure` then says why, if unasked."""

    def __init__(self, children: SchedulerLink, watchdog_seconds: float) -> None:
        self.index = children.index  # of this tokenizer process
        self.closed = asyncio.Event()
        self.failure: str | None = None
        self.status = Status()
        self.metrics = MetricsCollector()
        self._children = children
        self._watchdog_seconds = watchdog_seconds
        self._loop = asyncio.get_running_loop()
        self._ready: Ready | None = None
        self._settled = asyncio.Event()
        self._open: dict[int, tuple[Sequence, Job]] = {}
        self._rids: set[str] = set()
        self._updated: dict[Job, None] = {}  # since the last announcement
        self._calls: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._call_keys = query_keys(self.index)
        self._silent_seconds = 0.0
        self._descriptor = int(children.link.socket.getsockopt(zmq.FD))
        self._loop.add_reader(self._descriptor, self._receive)
        self._watcher = self._loop.create_task(self._watch())

    @property
    def is_busy(self) -> bool:
        return any(not job.is_probe for _, job in self._open.values())

    async def ready(self) -> Ready:
        await self._settled.wait()
        if self._ready is None:
            raise StartupError(self.failure or "shut down while starting")
        return self._ready

    def submit(
        self,
        reqs: list[TokenizedRequest],
        codec: Codec | None,
        log: RequestLog | None = None,
        trace: "RequestTrace | None" = None,
        *,
        is_probe: bool = False,
    ) -> Job:
        self.check_open()
        rids = {req.rid for req in reqs}
        if len(rids) < len(reqs) or not self._rids.isdisjoint(rids):
            raise RequestError("rid", DUPLICATE_RID)
        self._send(GenerateAll([req.message for req in reqs]))  # first, so that a refusal leaves nothing open
        self._rids |= rids
        job = Job(reqs, log, trace, is_probe=is_probe)
        for observer in job.observers:
            observer.begin()
        for index, req in enumerate(reqs):
            self._open[req.message.key] = Sequence(req, index, codec), job
            if not is_probe:
                self.metrics.start(req.message)
        return job

    def cancel(self, job: Job) -> None:
        """Stops what is left of a job that nobody will read."""
        keys = [req.message.key for req in job.reqs if req.message.key in self._open]
        for key in keys:
            self._forget(key)
        if keys:
            job.fail(ServingError("the request was cancelled"))
            self._send(Abort(keys))

    def abort(self, rid: str | None) -> None:
        """Ends the sequences with this id, or all, with an `abort` finish that their readers see."""
        reqs = [sequence.req for sequence, job in self._open.values() if not job.is_probe]
        if keys := [req.message.key for req in reqs if rid in (None, req.rid, *req.parent_rids)]:
            self._send(Abort(keys))

    def pass_on(self, refused: Refused) -> None:
        if not self.closed.is_set():
            self._send(refused)

    def attach(self, index: int) -> None:
        """Has the scheduler serve that tokenizer process too."""
        self._send(Attach(index))

    async def call(self, kind: Callable[[int], Query | GetProgress | Compile | Control]) -> dict[str, Any]:
        self.check_open()
        key = next(self._call_keys)
        self._send(kind(key))
        answer = self._calls[key] = self._loop.create_future()
        try:
            return await answer
        finally:
            del self._calls[key]

    def close(self, failure: str | None = None) -> None:
        """Ends the children and fails whatever is open."""
        if self.closed.is_set():
            return
        self.failure = failure
        self.closed.set()
        self._settled.set()
        self._watcher.cancel()
        self._loop.remove_reader(self._descriptor)
        self._children.close(failure)
        for _, job in self._open.values():
            job.fail(self._closed_error())
        self._open.clear()
        for answer in self._calls.values():
            if not answer.done():
                answer.set_exception(self._closed_error())

    def _closed_error(self) -> ServingError:
        return ServingError(f"finback has stopped: {self.failure}" if self.failure else "finback has been shut down")

    def check_open(self) -> None:
        if self.closed.is_set():
            raise self._closed_error()

    def _send(self, message: FromFrontend) -> None:
        self._children.send(message)
        # ZeroMQ's descriptor signals edges, and a send can swallow one.
        self._loop.call_soon(self._receive)

    def _receive(self) -> None:
        if self.closed.is_set():
            return
        for message in self._children.link.drain():
            self._silent_seconds = 0.0
            match message:
                case Outputs(items):
                    for item in items:
                        self._deliver_item(item)
                case Reply(key, value) if key in self._calls and not self._calls[key].done():
                    self._calls[key].set_result(value)
                case Status():
                    self.status = message
                case Ready():
                    self._ready = message
                    self._settled.set()
                case Failed(cause):
                    self.close(cause)
        # Only now, so that a server that has fallen behind writes several events at a time, and catches up.
        updated, self._updated = self._updated, {}
        # Rendering all and then writing all takes a quarter less time than going to and fro.
        for write in [write for job in updated if (write := job.announce())]:
            write()

    def _deliver_item(self, item: Output | Decoded) -> None:
        if isinstance(item, Output):
            if item.key in self._open and (trace := self._open[item.key][1].trace):
                trace.note(item)
            self._deliver(item)
            return
        stop = 0  # the keys are those of every tokenizer process
        keys, token_ids, run_lengths = item.columns()
        for key, length in zip(keys, run_lengths or [1] * len(keys), strict=True):
            start, stop = stop, stop + length
            if key in self._open:
                num_accepted = length - 1 if run_lengths else None
                self._deliver(self._open[key][0].plain_output(token_ids[start:stop], num_accepted))

    def _deliver(self, output: Output) -> None:
        if output.key not in self._open:  # cancelled, or ended by a stop string
            return
        sequence, job = self._open[output.key]
        self.metrics.observe(output)
        try:
            update = sequence.absorb(output, self.status.weight_version)
        except (RequestError, ServingError) as error:
            job.fail(error)
            self.cancel(job)
            return
        if update:
            job.add(update)
            self._updated[job] = None
        if sequence.finish_reason:
            self._forget(output.key)
            if not output.finish:
                self._send(Abort([output.key]))

    def _forget(self, key: int) -> None:
        sequence, _ = self._open.pop(key)
        self._rids.remove(sequence.req.rid)
        self.metrics.end(key, is_aborted=sequence.finish_reason is None or sequence.finish_reason.kind == "abort")

    async def _watch(self) -> None:
        """Counts ticks, not the clock, so that a suspended parent does not blame its children.

        A long prefill is silent too, so silence first earns a ping. The scheduler watches the worker's steps.
        """
        ping_after = self._watchdog_seconds / 4
        while not (faults := self._children.faults()):
            await asyncio.sleep(TICK_SECONDS)
            before = self._silent_seconds
            self._silent_seconds = before + TICK_SECONDS if before or self._open or self._calls else 0.0
            if before <= ping_after < self._silent_seconds:
                self._send(GetState(next(self._call_keys)))
            if self._silent_seconds > ping_after + self._watchdog_seconds + LAST_WORDS_SECONDS:
                self.close(f"the scheduler did not answer within --watchdog-timeout, {self._watchdog_seconds:g} s")
                return
        await asyncio.sleep(LAST_WORDS_SECONDS)
        self.close(self._children.hub_failure() or faults)
