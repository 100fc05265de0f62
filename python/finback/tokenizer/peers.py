"""Makes the tokenizer processes of a server act as one.

They stand in lanes of `--tokenizer-worker-num` each. Those of lane 0 share the server's port. Parsing a large body or
rendering a large reply holds the interpreter for too long, so each passes such requests to its own bulk process in a
later lane, which starts when it is first needed.
"""

import asyncio
import fcntl
import os
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

import zmq

from finback.config import Config
from finback.messages.links import peer_address
from finback.messages.peers import (
    AskAll,
    ClaimRids,
    Close,
    GetTally,
    IsBusy,
    Listen,
    ReleaseRids,
    Start,
    ToPeer,
    ToPrimary,
)
from finback.messages.processes import Processes
from finback.tokenizer.channel import Answerer, Channel
from finback.tokenizer.client import TICK_SECONDS, SchedulerClient
from finback.tokenizer.ledger import Ledger
from finback.tokenizer.limits import LANE_BYTES

MODULE = "finback.entrypoints.peer"
TALLY_SECONDS = 1.0  # after which a process's last known counts stand in


def bulk_path(folder: str, index: int) -> str:
    """Where a bulk process takes HTTP requests."""
    return f"{folder}/bulk{index}"


class Peers(ABC):
    """One process's view of all of them. Its owner sets `answer`, for this process's part in `ask_all`."""

    answer: Answerer
    listen: Listen  # what the primary tells each process that it starts

    def __init__(self, config: Config, folder: str, index: int) -> None:
        self.folder = folder
        self.index = index
        self.lane = index // config.tokenizer_worker_num
        self.ledger = Ledger(folder, index, len(LANE_BYTES) * config.tokenizer_worker_num)
        self._lane_size = config.tokenizer_worker_num

    @abstractmethod
    async def ask_primary(self, question: ToPrimary) -> Any: ...

    @abstractmethod
    def release_rids(self, digests: list[bytes]) -> None: ...

    async def ask_all(self, question: ToPeer) -> list[Any]:
        """This process too."""
        return await self.ask_primary(AskAll(question))

    async def is_busy(self) -> bool:
        return any(await self.ask_all(IsBusy()))

    async def start_bulk(self, lane: int) -> str:
        """Returns the path of its socket."""
        index = lane * self._lane_size + self.index % self._lane_size
        await self.ask_primary(Start(index))
        return bulk_path(self.folder, index)


class Secondary(Peers):
    """Any process but the first."""

    def __init__(self, config: Config, folder: str, index: int) -> None:
        super().__init__(config, folder, index)
        self._primary = Channel(zmq.Context(), peer_address(folder, index), lambda asked: self.answer(asked), bind=True)

    async def ask_primary(self, question: ToPrimary) -> Any:
        return await self._primary.ask(question)

    def release_rids(self, digests: list[bytes]) -> None:
        self._primary.tell(ReleaseRids(digests))


class Primary(Peers):
    """Process 0, which starts and watches the others. If one of them ends, it closes `client`."""

    def __init__(self, config: Config, folder: str, client: SchedulerClient, listen: Listen) -> None:
        super().__init__(config, folder, 0)
        self._client = client
        self.listen = listen
        self._context = zmq.Context()
        self._processes = Processes(config, folder)
        self._channels: dict[int, Channel] = {}
        self._starts: dict[int, asyncio.Task[None]] = {}
        self._watcher: asyncio.Task[None] | None = None
        self._rids: set[bytes] = set()
        self._tallies: dict[int, Any] = {}
        # A process may start weeks from now. systemd does not clear out a temporary folder that is locked.
        self._folder_lock = os.open(self.folder, os.O_RDONLY)
        with suppress(OSError):  # not every file system has locks
            fcntl.flock(self._folder_lock, fcntl.LOCK_SH)
        for index in range(1, self._lane_size):
            self._spawn(index)

    async def open_port(self) -> None:
        """Returns once all of lane 0 take requests."""
        await asyncio.gather(*map(self._start, range(1, self._lane_size)))

    async def ask_primary(self, question: ToPrimary) -> Any:
        match question:
            case AskAll():
                others = (self._ask(index, question.question) for index in self._listening())
                return await asyncio.gather(self.answer(question.question), *others)
            case ClaimRids(digests):
                return await self._claim_rids(digests)
            case ReleaseRids(digests):
                self.release_rids(digests)
            case Start(index):
                await self._start(index)
            case Close(failure):
                self._client.close(failure)
        return None

    def release_rids(self, digests: list[bytes]) -> None:
        self._rids.difference_update(digests)

    async def say_goodbye(self, close: Close, seconds: float) -> None:
        """Waits for each process whatever becomes of the others."""
        others = (self._ask(index, close) for index in self._listening())
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(self.answer(close), *others, return_exceptions=True), seconds)

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()
        self._processes.close()
        self._context.destroy(linger=0)
        os.close(self._folder_lock)

    async def _claim_rids(self, digests: list[bytes]) -> bool:
        if not self._rids.isdisjoint(digests):
            # A client that has read its reply may be ahead of the release, which any answer from its holder follows.
            await self.ask_all(IsBusy())
            if not self._rids.isdisjoint(digests):
                return False
        self._rids.update(digests)
        return True

    async def _ask(self, index: int, question: ToPeer) -> Any:
        if not isinstance(question, GetTally):
            return await self._channels[index].ask(question)
        with suppress(TimeoutError):
            self._tallies[index] = await asyncio.wait_for(self._channels[index].ask(question), TALLY_SECONDS)
        return self._tallies.get(index)

    def _listening(self) -> list[int]:
        started = (index for index, start in self._starts.items() if start.done() and not start.exception())
        return [index for index in started if not self._channels[index].is_closed]

    async def _start(self, index: int) -> None:
        if index not in self._channels:
            self._client.check_open()
            self._spawn(index)
        if index not in self._starts:
            self._client.attach(index)
            self._starts[index] = asyncio.create_task(self._channels[index].ask(self.listen))
        await asyncio.shield(self._starts[index])

    def _spawn(self, index: int) -> None:
        self._processes.spawn(_name(index), MODULE, str(index))
        self._channels[index] = Channel(self._context, peer_address(self.folder, index), self.ask_primary, bind=False)
        self._watcher = self._watcher or asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        """At the server's end, it leaves nobody waiting for a process that cannot answer."""
        while not self._client.closed.is_set():
            if faults := self._processes.faults():
                self._client.close(faults)
            else:
                await asyncio.sleep(TICK_SECONDS)
        listening = self._listening()
        for index, channel in self._channels.items():
            if not channel.is_closed and (index not in listening or self._processes.fault(_name(index))):
                channel.close()


def _name(index: int) -> str:
    return f"tokenizer process {index}"
