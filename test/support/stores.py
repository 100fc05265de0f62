"""Stores for tests: a simulated one, and Mooncake's real master."""

import fcntl
import importlib.util
import socket
import struct
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from finback.config.storage import StorageConfig
from finback.config.window import Pool
from finback.messages.hashes import split_hashes
from finback.messages.identity import CacheIdentity
from finback.messages.plans import Copies, RunCopies
from finback.messages.storage import CancelRead, Find, Found, Save
from support.server import wait_until
from support.simulation import NOTHING, Simulation, check_agreement, ints

NAMES = {Pool.MAIN: ("main", "draft"), Pool.WINDOW: ("body", "tail")}
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


class StoreSimulation(Simulation):
    """One group, whose worker saves to `entries` and reads from them. A question waits in `asked` for `answer`."""

    def __init__(self, entries, weights="first", host_pages=(200, 100), settings=None, **fields):
        storage = StorageConfig(**{"prefetch_threshold": 1, "prefetch_timeout_base": 1e3} | (settings or {}))
        super().__init__(**{"pages": 48, "window_pages": 32, "host_pages": host_pages, "storage": storage} | fields)
        self.scheduler.identity = CacheIdentity(weights, "", "", "")
        self.entries, self.asked, self.cancelled, self.num_reads = entries, [], set(), 0
        (self.group,), (self.worker,) = self.scheduler.groups, self.workers
        self._results = []

    def send(self):
        """The worker takes plans and the store's messages in one order."""
        self.group.expire_lookups()
        while plans := self.scheduler.replicas[0].plan():
            self._take_messages()
            check_agreement(self.config, plans)
            self.steps.append(plans)
            self._unanswered[0].append(plans[0])
            self._results.append(self.worker.run(plans[0]))
        self._take_messages()

    def step(self, answers=True):
        self.send()
        assert self.in_flight or self.asked or not self.scheduler.has_requests, "requests wait and nothing runs"
        if self.in_flight:
            self._unanswered[0].popleft()
            self.scheduler.replicas[0].absorb(0, self._results.pop(0))
        if answers and self.asked:
            self.answer()
        self._deliver()
        self._take_messages()

    def answer(self, index=0):
        question = self.asked.pop(index)
        if isinstance(question, Find):
            main = [key in self.entries for key in _keys(question, Pool.MAIN, question.hashes)]
            window = [key in self.entries for key in _keys(question, Pool.WINDOW, question.window_hashes)]
        else:
            self.num_reads += 1
            main = self._read(question, Pool.MAIN, question.hashes, question.host_pages)
            window = self._read(question, Pool.WINDOW, question.window_hashes, question.host_window_pages)
        self.group.take_found(Found(question.number, [*main, False].index(False), bytes(window)))

    def _take_messages(self):
        for message in self.group.storage.take_messages():
            match message:
                case Save(pool=pool):
                    for key, page in zip(_keys(message, pool, message.hashes), ints(message.pages), strict=True):
                        slots = [(name, offset) for name in NAMES[pool] for offset in range(self.config.page_size)]
                        content = {slot: self.worker.stores[slot[0]].get((page, slot[1]), NOTHING) for slot in slots}
                        self.entries.setdefault(key, content)
                case RunCopies(copies):
                    stream = self.worker.copy_stream
                    stream.launch(Copies(copies, stream.num_launched + len(copies)))
                case CancelRead(number):
                    self.cancelled.add(number)
                case _:
                    self.asked.append(message)

    def _read(self, read, pool, hashes, host_pages):
        keys = [] if read.number in self.cancelled else _keys(read, pool, hashes)
        for key, page in zip(keys, ints(host_pages), strict=False):
            for (name, offset), value in self.entries.get(key, {}).items():
                self.worker.copy_stream.host[name][page, offset] = value
        return [key in self.entries for key in keys]


def _keys(message, pool, hashes):
    return [(message.identity, pool, page_hash) for page_hash in split_hashes(bytearray(hashes))]


def is_isolated(request):
    """Mooncake's clients listen on every interface, so a test of them runs in a network that has loopback alone.

    Outside one, this runs the test again inside one and returns False.
    """
    if not importlib.util.find_spec("mooncake"):
        pytest.skip("Mooncake is not installed")
    if "finback_isolated" in sys._xoptions:
        with socket.socket() as handle:
            fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        return True
    unshare = ["unshare", "--user", "--map-root-user", "--net"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a network namespace")
    test = f"{request.node.path}::{request.node.name}"
    command = [*unshare, sys.executable, "-X", "finback_isolated", "-m", "pytest", "-q", "-m", "slow or not slow", test]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0 and "1 passed" in run.stdout, run.stdout[-8000:] + run.stderr[-2000:]
    return False


@contextmanager
def _mooncake(program, port, *flags):
    path = Path(importlib.util.find_spec("mooncake").submodule_search_locations[0], program)

    def listens():
        assert process.poll() is None, f"{program} has ended"
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen([path, *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(listens, 60)
            yield process
        finally:
            process.kill()


MASTER = "127.0.0.1:50051"  # in an isolated network every port is free


def mooncake_master():
    return _mooncake("mooncake_master", 50051, "--rpc_address=127.0.0.1", "--metrics_host=127.0.0.1")


def mooncake_memory():
    """A client that only lends memory, so that pages outlive the servers."""
    flags = "--host=127.0.0.1", "--metadata_server=P2PHANDSHAKE", "--global_segment_size=128MB"
    return _mooncake("mooncake_client", 50052, f"--master_server_address={MASTER}", *flags)
