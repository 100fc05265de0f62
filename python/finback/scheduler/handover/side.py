"""What the prefill side and the decode side of a hand-over have in common.

A router sends a request to both servers. Each holds its *half* back from the scheduler until the other is known to be
there, so a half that is lost costs no page.
"""

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from finback.config import Config
from finback.config.layout import group_ranks
from finback.messages.handover import Fetch, Moved, Pack, RoomId
from finback.messages.identity import CacheIdentity
from finback.messages.requests import Finish, Generate, Output, Outputs, Refused
from finback.scheduler.control import Controller
from finback.scheduler.core import Scheduler
from finback.scheduler.group import ABORTED, GroupScheduler
from finback.scheduler.kv_cache import RunningRequest
from finback.scheduler.workers import Workers

TICK_SECONDS = 0.2  # between heartbeats, and between looks at the deadlines
HANDED_OVER = Finish("length")  # how a prefill half ends, with no token


def unavailable(reason: str) -> Finish:
    """A router tries such a request again."""
    return Finish("abort", reason, 503)


def mismatch(prefill: CacheIdentity, decode: CacheIdentity) -> Finish | None:
    if differences := prefill.differences(decode):
        return Finish("abort", f"The prefill and decode servers differ in their {differences}.", 500)
    return None


def room_of(message: Generate) -> RoomId:
    assert message.room is not None
    return message.room.number, message.room.sequence


@dataclass(eq=False, kw_only=True)
class Half:
    message: Generate
    is_submitted: bool = False
    running: RunningRequest | None = None


OwnHalf = TypeVar("OwnHalf", bound=Half)


@dataclass
class _Move:
    """A `Pack` or a `Fetch` that some ranks have yet to answer."""

    running: RunningRequest
    num_ranks: int
    then: Callable[[str], None]  # takes the first problem, if any
    problem: str = ""


class Side(ABC, Generic[OwnHalf]):
    """The scheduler's loop calls `receive`, then `follow` after each plan, and at last `note`, in every turn."""

    def __init__(self, config: Config, scheduler: Scheduler, controller: Controller, workers: Workers) -> None:
        self._config, self._scheduler, self._controller, self._workers = config, scheduler, controller, workers
        self._timeout = config.disaggregation_timeout
        self._halves: dict[int, OwnHalf] = {}  # by key
        self._moves: dict[int, _Move] = {}  # by number
        self._numbers = itertools.count()
        self._ticked = time.monotonic()

    @property
    def awaits_ranks(self) -> bool:
        return bool(self._moves)

    @abstractmethod
    def submit(self, message: Generate) -> None:
        """Takes a request that has a `room`."""

    @abstractmethod
    def pass_on(self, message: Refused) -> None:
        """Ends the other half of a request that this server has refused."""

    def abort(self, keys: list[int]) -> None:
        """The scheduler aborts those that it has been given."""
        for half in filter(None, map(self._halves.get, keys)):
            if not half.is_submitted:
                self._end(half, ABORTED)

    def receive(self) -> None:
        """Takes the other servers' messages, and gives up on what is overdue."""
        self._read()
        if (now := time.monotonic()) - self._ticked >= TICK_SECONDS:
            self._ticked = now
            self._tick(now)
            for dp_rank in {half.running.request.dp_rank for half in self._halves.values() if half.running}:
                self._scheduler.groups[dp_rank].note_waiting()
        self.follow()

    def follow(self) -> None:
        """Acts on the halves that have been admitted or retracted."""
        for group in self._scheduler.groups:
            for running in group.take_changed_halves():
                if running.request.ended or not (half := self._halves.get(running.request.key)):
                    continue
                if running.request.num_retractions:
                    self._retracted(half)
                else:
                    half.running = running
                    self._admitted(half, running)

    def note(self, outputs: Outputs) -> None:
        """Finds the halves that the scheduler has ended."""
        for output in outputs.items if self._halves else ():
            if isinstance(output, Output) and output.finish and output.key in self._halves:
                self._leave(self._halves.pop(output.key), output.finish)

    def take(self, answer: Moved) -> None:
        move = self._moves[answer.number]
        move.num_ranks, move.problem = move.num_ranks - 1, move.problem or answer.problem
        if not move.num_ranks:
            del self._moves[answer.number]
            self._group(move.running).unpin(move.running)
            move.then(move.problem)

    @property
    def _identity(self) -> CacheIdentity:
        assert self._scheduler.identity is not None
        return self._scheduler.identity

    def _group(self, running: RunningRequest) -> GroupScheduler:
        return self._scheduler.groups[running.request.dp_rank]

    def _start(self, half: OwnHalf, message: Generate) -> None:
        half.is_submitted = True
        self._controller.submit(message)

    def _move(self, running: RunningRequest, message: Pack | Fetch, then: Callable[[str], None]) -> None:
        """The request keeps its pages until every rank has answered, even if it ends."""
        dp_rank = running.request.dp_rank
        running.num_pins += 1
        self._moves[message.number] = _Move(running, len(group_ranks(self._config, dp_rank)), then)
        self._workers.send(dp_rank, message)

    def _end(self, half: OwnHalf, finish: Finish) -> None:
        """Ends both halves."""
        self._leave(self._halves.pop(half.message.key), finish)
        self._finish([half], finish)

    def _finish(self, halves: Iterable[OwnHalf], finish: Finish) -> None:
        """Ends this side's requests."""
        keys = []
        for half in halves:
            if half.is_submitted:
                keys.append(half.message.key)
            else:
                self._scheduler.refuse(half.message, finish)
        if keys:
            self._controller.abort(keys, finish)

    @abstractmethod
    def _read(self) -> None: ...

    @abstractmethod
    def _tick(self, now: float) -> None: ...

    @abstractmethod
    def _admitted(self, half: OwnHalf, running: RunningRequest) -> None: ...

    @abstractmethod
    def _retracted(self, half: OwnHalf) -> None: ...

    @abstractmethod
    def _leave(self, half: OwnHalf, finish: Finish) -> None:
        """Forgets a half that has ended with `finish`, and tells the other server."""
