"""A decode rank reads parcels into host memory, and copies them from there into its pages.

Each prefill server gets a thread and a buffer. One that is frozen thus holds up no other, and what it sends after the
timeout lands where nothing will read it.
"""

import queue
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from finback.config import Config
from finback.config.window import Pool
from finback.messages.handover import Connect, Description, Disconnect, Fetch, Moved, Slots, ToCourier
from finback.messages.identity import page_bytes
from finback.messages.requests import ID_BYTES
from finback.models.kv_cache import KVCache
from finback.worker.handover.agent import Agent, Read, TransferError
from finback.worker.handover.courier import Courier, Moment, Spawn
from finback.worker.handover.routes import find_route

ABANDONED_POLL_SECONDS = 1.0
WORD_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Fetches = queue.SimpleQueue[tuple[Fetch, Moment] | None]  # None once the link is gone


class Fetcher(Courier):
    def __init__(
        self,
        config: Config,
        kv_cache: KVCache,
        device: torch.device,
        send: Callable[[Moved], None],
        spawn: Spawn,
        rank: int,
    ) -> None:
        super().__init__(config, kv_cache, device, send, spawn)
        self._rank = rank
        self._agent = Agent(serves_reads=False)
        self._links: dict[int, Fetches] = {}

    def take(self, message: ToCourier) -> None:
        match message:
            case Connect(link, groups):
                self._links[link] = queue.SimpleQueue()
                self._spawn(partial(self._serve, groups, self._links[link]))
            case Fetch(link=link):
                self._links[link].put((message, self._end_of_steps(message.steps_in_flight)))
            case Disconnect(link):
                self._links.pop(link).put(None)

    def _serve(self, groups: list[list[Description]], fetches: Fetches) -> None:
        own, theirs = self._kv_cache.columns(), [rank.columns for rank in groups[0]]
        routes = {pool: find_route(pool, own, theirs, self._rank) for pool in Pool}
        with self._copying(None):
            words = {
                pool: torch.from_numpy(route.words).to(self._device)
                for pool, route in routes.items()
                if route.words is not None
            }
        size = max(sum(_slots(groups[0][rank]).slot_bytes for rank in route.ranks) for route in routes.values())
        reader = _Reader(self._agent, self._host_bytes(max(size, 1)), self._config.disaggregation_timeout)
        for fetch, after in iter(fetches.get, None):
            route = routes[fetch.pool]
            parts = reader.read(fetch, [groups[fetch.dp_rank][rank] for rank in route.ranks])
            if parts:
                with self._copying(after):
                    self._scatter(fetch, parts, words.get(fetch.pool), WORD_TYPES[route.word_bytes])
            self._send(Moved(fetch.number, reader.problem))
        reader.close()

    def _scatter(self, fetch: Fetch, parts: list[Tensor], words: Tensor | None, word_type: torch.dtype) -> None:
        parts = [part.to(self._device, non_blocking=True) for part in parts]
        packed = parts[0]
        if words is not None:
            packed = torch.cat(parts, 1).view(word_type).index_select(1, words).view(torch.uint8)
        self._kv_cache.write_pages(fetch.pool, self._page_ids(fetch.pages), packed)


class _Reader:
    """Reads one prefill server's slots, until a read fails."""

    def __init__(self, agent: Agent, buffer: Tensor, timeout: float) -> None:
        self.problem = ""
        self._agent, self._buffer, self._timeout = agent, buffer, timeout
        self._names: dict[bytes, str] = {}  # by metadata
        self._handles: list[Any] = []  # of the reads that have not ended
        agent.register(buffer)

    def read(self, fetch: Fetch, ranks: list[Description]) -> list[Tensor]:
        """Each rank's packed pages, which stay until the next call. It returns none if there is a `problem`."""
        if self.problem:
            return []
        count = len(fetch.pages) // ID_BYTES
        sizes = [page_bytes(rank.columns, fetch.pool) for rank in ranks]
        parts = self._buffer[: count * sum(sizes)].split([count * size for size in sizes])
        try:
            for slots, part in zip(map(_slots, ranks), parts, strict=True):
                address = slots.address + fetch.slot * slots.slot_bytes
                self._handles.append(self._agent.start(Read(self._name(slots), address, part)))
            self._wait()
        except TransferError as error:
            self.problem = str(error)
            for name in self._names.values():  # so that the next link connects anew
                self._agent.forget(name)
        return [] if self.problem else [part.view(count, -1) for part in parts]

    def close(self) -> None:
        """The buffer must outlive every read."""
        for handle in self._handles:
            with suppress(TransferError):
                while not self._agent.has_ended(handle):
                    time.sleep(ABANDONED_POLL_SECONDS)
        self._agent.deregister(self._buffer)

    def _name(self, slots: Slots) -> str:
        if slots.agent not in self._names:
            self._names[slots.agent] = self._agent.meet(slots.agent)
        return self._names[slots.agent]

    def _wait(self) -> None:
        deadline = time.monotonic() + self._timeout
        while self._handles and not self.problem:
            handle = self._handles.pop()
            if not self._agent.has_ended(handle, deadline - time.monotonic()):
                self._handles.append(handle)
                self.problem = f"did not deliver its pages within --disaggregation-timeout ({self._timeout:g} s)"


def _slots(rank: Description) -> Slots:
    assert rank.slots is not None
    return rank.slots
