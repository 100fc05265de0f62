"""NIXL, as far as a hand-over uses it: one process lends host memory, and others read it.

This calls NIXL's bindings, since its Python agent cannot keep the thread that serves reads from spinning when idle.
"""

import importlib
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from torch import Tensor

from finback.config.secret import has_secret
from finback.errors import StartupError

IDLE_MICROSECONDS = 100_000  # that the serving thread sleeps, unless a read wakes it
POLL_SECONDS = 5e-5
UCX_DEFAULTS = {
    "UCX_TCP_CONN_NB": "y",  # or a host that is down would block the caller
    # Over loopback, 8 MiB take half the time of UCX's own segments.
    "UCX_TCP_TX_SEG_SIZE": "512K",
    "UCX_TCP_RX_SEG_SIZE": "512K",
}


class TransferError(Exception):
    """Its text completes "The prefill server ..."."""


class Read(NamedTuple):
    agent: str  # from `Agent.meet`
    address: int
    target: Tensor  # registered


class Agent:
    """Any thread may call it."""

    def __init__(self, *, serves_reads: bool) -> None:
        if not has_secret():
            os.environ["UCX_NET_DEVICES"] = "lo"
            os.environ.setdefault("UCX_TLS", "^sm")  # TCP; a container may forbid reading another process's memory
        for name, value in UCX_DEFAULTS.items():
            os.environ.setdefault(name, value)
        nixl = self._nixl = importlib.import_module("nixl_cu13._bindings")
        settings = nixl.nixlAgentConfig()
        settings.useProgThread, settings.pthrDelay = serves_reads, IDLE_MICROSECONDS
        settings.useListenThread = settings.captureTelemetry = False
        settings.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        self._agent = nixl.nixlAgent(uuid.uuid4().hex, settings)
        try:
            self._agent.createBackend("UCX", {})
        except nixl.nixlBackendError:
            raise StartupError("NIXL cannot start UCX, as its log says; check UCX_TLS and UCX_NET_DEVICES") from None

    def register(self, memory: Tensor) -> None:
        self._agent.registerMem(self._region(memory), [])

    def deregister(self, memory: Tensor) -> None:
        self._agent.deregisterMem(self._region(memory), [])

    def metadata(self) -> bytes:
        """What another agent needs to read the memory that is registered so far."""
        return self._agent.getLocalMD()

    def meet(self, metadata: bytes) -> str:
        """Returns the other agent's name."""
        with self._translating():
            return self._agent.loadRemoteMD(metadata).decode()

    def forget(self, name: str) -> None:
        with suppress(TransferError), self._translating():  # NIXL may have dropped it already
            self._agent.invalidateRemoteMD(name)

    def start(self, read: Read) -> Any:
        """Returns a handle. The target may be written until `has_ended` says so, however long that takes."""
        own, theirs = (
            self._nixl.nixlXferDList(self._nixl.DRAM_SEG, [(address, read.target.nbytes, 0)])
            for address in (read.target.data_ptr(), read.address)
        )
        with self._translating():
            handle = self._agent.createXferReq(self._nixl.NIXL_READ, own, theirs, read.agent, b"", [])
            self._agent.postXferReq(handle, b"")
        return handle

    def has_ended(self, handle: Any, seconds: float = 0.0) -> bool:
        """Waits for that long at most. Once it has returned True or raised, the handle is gone."""
        deadline = time.monotonic() + seconds
        with self._translating():
            try:
                while self._agent.getXferStatus(handle) == self._nixl.NIXL_IN_PROG:
                    if time.monotonic() >= deadline:
                        return False
                    time.sleep(POLL_SECONDS)
            except Exception:
                self._agent.releaseXferReq(handle)
                raise
            self._agent.releaseXferReq(handle)
        return True

    def _region(self, memory: Tensor) -> Any:
        return self._nixl.nixlRegDList(self._nixl.DRAM_SEG, [(memory.data_ptr(), memory.nbytes, 0, "")])

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # NIXL's have no narrower base
            raise TransferError(f"could not be read from ({error})") from None
