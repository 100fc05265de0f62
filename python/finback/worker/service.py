"""The worker's loop. One thread launches plans as they come; another reports each as soon as the device is done."""

import logging
import os
import queue
import select
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn

import msgspec
import torch
import zmq
from torch.distributed import DistError

from finback.messages.control import Control
from finback.messages.handover import Connect, Describe, Description, Disconnect, Fetch, Pack
from finback.messages.links import Link
from finback.messages.plans import Compiled, Plan, RunCopies, ToWorker, WorkerState
from finback.messages.requests import Compile, Failed, StartProfile, StopProfile
from finback.messages.storage import CancelRead, Find, Read, Save
from finback.parallel.collectives import CollectiveError
from finback.parallel.votes import cause_of
from finback.worker.control.commands import Commands
from finback.worker.device import is_out_of_memory
from finback.worker.handover.courier import Courier
from finback.worker.handover.fetcher import Fetcher
from finback.worker.handover.packer import Packer
from finback.worker.profiling import Profiler
from finback.worker.results import AsyncOutput
from finback.worker.storage.tier import StorageTier, open_store
from finback.worker.weights_digest import WeightsDigest
from finback.worker.worker import Worker

logger = logging.getLogger(__name__)

# How long a rank whose collective broke holds back, so that the rank at fault is the one that is reported.
PEER_FAILURE_SECONDS = 5


class SharedLink:
    """Lets one thread wait for messages while another sends. A ZeroMQ socket may change threads under a lock."""

    def __init__(self, link: Link[ToWorker]) -> None:
        self._link = link
        self._lock = threading.Lock()
        self._socket_signal = link.socket.getsockopt(zmq.FD)
        # A send may consume the socket's edge-triggered signal, so it wakes the waiting thread to look again.
        self._wake_reader, self._wake_writer = os.pipe()

    def send(self, message: msgspec.Struct) -> None:
        with self._lock:
            self._link.send(message)
        os.write(self._wake_writer, b"\0")

    def receive(self) -> list[ToWorker]:
        """Waits for at least one message."""
        timeout: int | None = 0
        while True:
            if self._wake_reader in select.select([self._socket_signal, self._wake_reader], [], [], timeout)[0]:
                os.read(self._wake_reader, 4096)
            with self._lock:
                if messages := self._link.drain():
                    return messages
            timeout = None

    def fail(self, message: str) -> NoReturn:
        """Sends a last message and ends the process, without waiting for a device that may be stuck."""
        with self._lock:
            self._link.send(Failed(message))
            self._link.socket.context.destroy()
            os._exit(1)


def serve(worker: Worker, digest: WeightsDigest | None, link: SharedLink) -> None:
    in_flight: queue.SimpleQueue[AsyncOutput] = queue.SimpleQueue()
    is_lead = worker.ranks.attention.rank == 0
    prepare_grammar = worker.runner.grammar_manager.open() if is_lead and worker.runner.stages.samples else None
    commands = Commands(worker, digest)
    profiler = Profiler(worker.device, worker.ranks.server.rank)
    courier, storage = _open_courier(worker, link), _open_storage(worker, link)

    def compile_grammar(message: Compile) -> None:
        if prepare_grammar is not None:
            prepare_grammar(message.grammar, lambda problem: link.send(Compiled(message.key, problem)))

    def report() -> None:
        link.send(in_flight.get().timed_result())

    def launch() -> None:
        for message in link.receive():
            match message:
                case Plan():
                    with profiler.step(message):
                        launched = worker.runner.launch(message)
                    if is_lead:
                        in_flight.put(launched)
                    if worker.balancer:
                        worker.balancer.after_step()
                    profiler.count_step()
                    if courier:
                        courier.note_step()
                case Pack() | Connect() | Fetch() | Disconnect():
                    assert courier is not None
                    courier.take(message)
                case Save() | Find() | RunCopies() | Read() | CancelRead():
                    assert storage is not None
                    storage.take(message)
                case Describe():
                    columns = worker.runner.kv_cache.columns()
                    link.send(Description(columns, commands.weights_digest, courier.slots if courier else None))
                case Compile():
                    compile_grammar(message)
                case StartProfile(key):
                    link.send(WorkerState(key, profiler.start(message)))
                case StopProfile(key):
                    link.send(WorkerState(key, profiler.stop()))
                case Control(key, command):
                    link.send(WorkerState(key, commands.run(command)))
                case _:
                    writes = {"storage_writes": storage.state()} if storage else {}
                    link.send(WorkerState(message.key, commands.state() | writes))

    link.send(worker.capacity)
    threading.Thread(target=_repeat, args=(report, link, worker.device), name="reporter", daemon=True).start()
    _repeat(launch, link, worker.device)


def describe_crash(error: Exception) -> str:
    """Logs the traceback and returns one line."""
    if isinstance(error, CollectiveError):
        time.sleep(PEER_FAILURE_SECONDS)
    logger.error("The worker failed", exc_info=error)
    if is_out_of_memory(error):
        return "the worker ran out of memory; lower --mem-fraction-static or --chunked-prefill-size"
    cause = cause_of(error) if isinstance(error, DistError) else str(error).partition("\n")[0]
    return f"the worker failed with {type(error).__name__}: {cause}"


def _open_courier(worker: Worker, link: SharedLink) -> Courier | None:
    config = worker.runner.stages.config
    spawn = partial(_spawn, "courier", link, worker.device)
    arguments = config, worker.runner.kv_cache, worker.device, link.send, spawn
    if config.disaggregation_mode == "prefill":
        return Packer(*arguments)
    return Fetcher(*arguments, worker.ranks.server.rank) if config.disaggregation_mode == "decode" else None


def _open_storage(worker: Worker, link: SharedLink) -> StorageTier | None:
    runner, spawn = worker.runner, partial(_spawn, "storage", link, worker.device)
    if runner.stages.config.storage is None or runner.host_cache is None:
        return None
    store = open_store(runner.stages.config)
    is_lead = worker.ranks.attention.rank == 0
    return StorageTier(store, runner.kv_cache, runner.host_cache, worker.device, link.send, spawn, is_lead=is_lead)


def _spawn(name: str, link: SharedLink, device: torch.device, task: Callable[[], None]) -> None:
    threading.Thread(target=_guard, args=(task, link, device), name=name, daemon=True).start()


def _repeat(task: Callable[[], None], link: SharedLink, device: torch.device) -> None:
    def loop() -> None:
        while True:
            task()

    _guard(loop, link, device)


def _guard(task: Callable[[], None], link: SharedLink, device: torch.device) -> None:
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)  # each thread starts on GPU 0
        task()
    except Exception as error:
        link.fail(describe_crash(error))
