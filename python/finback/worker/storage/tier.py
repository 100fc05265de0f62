"""A rank's end of the store. Only threads of its own ever wait for the store, so no step does."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

import numpy as np
import torch

from finback.config import Config
from finback.config.window import Pool
from finback.errors import StartupError
from finback.messages.hashes import HASH_BYTES
from finback.messages.plans import RunCopies
from finback.messages.storage import CancelRead, Find, Found, Read, Save, ToStore
from finback.models.kv_cache import KVCache
from finback.worker.handover.courier import Spawn
from finback.worker.host_cache import HostCache
from finback.worker.layout import int32s
from finback.worker.results import Mark, to_host
from finback.worker.sampler import upload
from finback.worker.storage.entries import Entries
from finback.worker.storage.files import FileStore
from finback.worker.storage.store import Store

logger = logging.getLogger(__name__)

BATCH_BYTES = 16 * 2**20  # of one call to the store
KEYS_AT_ONCE = 512  # of one question whether it has them
BACKLOG_BYTES = 512 * 2**20  # that wait in host memory to be written. Further pages are left out
WARNING_SECONDS = 60.0
# Each kind of task has its own threads, so that a question never waits behind a long read.
NUM_THREADS = {Find: 2, Read: 4, Save: 1}


def open_store(config: Config) -> Store:
    assert config.storage is not None
    if config.hicache_storage_backend == "mooncake":
        from finback.worker.storage.mooncake import MooncakeStore  # an optional dependency

        return MooncakeStore(config.storage, config.num_ranks)
    try:
        return FileStore(config.storage)
    except OSError as error:
        folder = config.storage.file_storage_path
        raise StartupError(f"cannot keep pages in {folder} ({error.strerror}); change --file-storage-path") from None


class StorageTier:
    """Every rank reads its own part of a page. A part that all of a group's ranks hold is written by their lead."""

    def __init__(
        self,
        store: Store,
        kv_cache: KVCache,
        host_cache: HostCache,
        device: torch.device,
        send: Callable[[Found], None],
        spawn: Spawn,
        *,
        is_lead: bool,
    ) -> None:
        self._kv_cache = kv_cache
        self._host_cache = host_cache
        self._device = device
        self._send = send
        columns = kv_cache.columns()
        self._entries = {pool: Entries(store, columns, pool) for pool in Pool}
        self._written_pools = {column.pool for column in columns if is_lead or column.first_head}
        self._lock = threading.Lock()  # for what follows, and for writes to host pages
        self._open_reads: set[int] = set()
        self._counts = Counter(backlog_bytes=0, num_saved=0, num_dropped=0, num_errors=0)
        self._warned = -math.inf
        self._tasks: dict[type, SimpleQueue[Callable[[], None]]] = {kind: SimpleQueue() for kind in NUM_THREADS}
        for kind, count in NUM_THREADS.items():
            for _ in range(count):
                spawn(partial(_serve, self._tasks[kind]))

    def state(self) -> dict[str, int]:
        return dict(self._counts)

    def take(self, message: ToStore | RunCopies) -> None:
        """Runs on the thread that launches steps, in their order."""
        match message:
            case Save() if message.pool in self._written_pools:
                self._save(message)
            case Find(number):
                self._tasks[Find].put(partial(self._answer, number, partial(self._find, message)))
            case RunCopies(copies):
                self._host_cache.launch_all(copies)
            case Read(number):
                self._open_reads.add(number)
                read = partial(self._read, message, self._host_cache.end_of_copies())
                self._tasks[Read].put(partial(self._answer, number, read))
            case CancelRead(number):
                with self._lock:
                    self._open_reads.discard(number)

    def _save(self, save: Save) -> None:
        """The pages leave the device between two steps, so the next may reuse them."""
        page_ids = int32s(save.pages).astype(np.int64)
        page_bytes = self._entries[save.pool].page_bytes
        for batch in _batches(len(page_ids), BATCH_BYTES // page_bytes):
            count = batch.stop - batch.start
            if self._counts["backlog_bytes"] >= BACKLOG_BYTES:
                self._count(num_dropped=count)
                continue
            self._count(backlog_bytes=count * page_bytes)
            packed = torch.empty(count, page_bytes, dtype=torch.uint8, device=self._device)
            self._kv_cache.read_pages(save.pool, upload(page_ids[batch], self._device), packed)
            self._tasks[Save].put(partial(self._write, save, batch, to_host(packed), Mark(self._device)))

    def _write(self, save: Save, batch: slice, pages: torch.Tensor, copied: Mark) -> None:
        copied.wait()
        entries = self._entries[save.pool]
        hashes = save.hashes[batch.start * HASH_BYTES : batch.stop * HASH_BYTES]
        try:
            entries.write(entries.keys(save.identity, hashes), pages.numpy())
            self._count(backlog_bytes=-pages.nbytes, num_saved=len(pages))
        except OSError as error:
            self._count(backlog_bytes=-pages.nbytes, num_dropped=len(pages))
            self._note_error(error)

    def _answer(self, number: int, look: Callable[[], Found]) -> None:
        try:
            found = look()
        except OSError as error:
            found = Found(number, has_failed=True)
            self._note_error(error)
        self._open_reads.discard(number)
        self._send(found)

    def _find(self, find: Find) -> Found:
        main, window = self._entries[Pool.MAIN], self._entries[Pool.WINDOW]
        num_asked, num_pages = len(find.hashes) // HASH_BYTES, 0
        for batch in _batches(num_asked, KEYS_AT_ONCE):
            hashes = find.hashes[batch.start * HASH_BYTES : batch.stop * HASH_BYTES]
            num_pages += _num_leading(main.find(main.keys(find.identity, hashes)))
            if num_pages < batch.stop:
                break
        # A window page is of no use without its main page.
        num_useful = max(0, len(find.window_hashes) // HASH_BYTES - (num_asked - num_pages))
        keys = window.keys(find.identity, find.window_hashes[: num_useful * HASH_BYTES])
        are_there = b"".join(bytes(window.find(keys[batch])) for batch in _batches(len(keys), KEYS_AT_ONCE))
        return Found(find.number, num_pages, are_there)

    def _read(self, read: Read, end_of_copies: torch.cuda.Event | None) -> Found:
        if end_of_copies is not None:  # an earlier copy may still be using a host page that has been freed
            end_of_copies.synchronize()
        main = self._read_pool(read, Pool.MAIN, read.hashes, read.host_pages)
        window = self._read_pool(read, Pool.WINDOW, read.window_hashes, read.host_window_pages)
        return Found(read.number, _num_leading(main), bytes(window))

    def _read_pool(self, read: Read, pool: Pool, hashes: bytes, host_pages: bytes) -> list[bool]:
        """Whether each page has come. It goes on past a damaged one, so that all of those are removed at once."""
        entries, targets = self._entries[pool], int32s(host_pages).tolist()
        if not entries.page_bytes:
            return [True] * len(targets)
        keys = entries.keys(read.identity, hashes)
        have_come: list[bool] = []
        for batch in _batches(len(keys), BATCH_BYTES // entries.page_bytes):
            if read.number not in self._open_reads:
                break
            for target, page in zip(targets[batch], entries.read(keys[batch]), strict=True):
                have_come.append(page is not None)
                with self._lock:
                    if page is not None and read.number in self._open_reads:
                        self._host_cache.host_page(pool, target)[:] = page
        return have_come

    def _count(self, **changes: int) -> None:
        with self._lock:
            self._counts.update(changes)

    def _note_error(self, error: OSError) -> None:
        self._count(num_errors=1)
        if time.monotonic() - self._warned > WARNING_SECONDS:
            self._warned = time.monotonic()
            logger.warning("The store has failed, which costs only hits: %s", error)


def _serve(tasks: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        tasks.get()()


def _batches(count: int, size: int) -> list[slice]:
    size = max(size, 1)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def _num_leading(flags: list[bool]) -> int:
    return [*flags, False].index(False)
