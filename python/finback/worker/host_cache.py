"""The host tier's memory, and the stream that copies pages to and from it.

A host page holds all the tensors of a device page side by side, so neighbouring host pages cross the bus together.
A staging buffer on the device gathers and scatters them. Nothing here waits for the device, except `reset`.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from finback.config.window import Pool
from finback.messages.plans import Capacity, Copies, Copy, Direction
from finback.models.kv_cache import KVCache
from finback.parallel.groups import Group
from finback.parallel.host_memory import pin, shared_bytes
from finback.worker.layout import int32s
from finback.worker.sampler import upload
from finback.worker.sizing import STAGING_BYTES

# A step's own small transfers share the copy engines, and should not queue behind a long one.
DMA_BYTES = 8 * 2**20
# Of the copies that no step waits for, about this much is launched with each step. It crosses PCIe 5 in 3 ms, and so
# holds up neither the next step's launch nor this one's results.
STEP_BYTES = 128 * 2**20


class _Piece(NamedTuple):
    """As much of a copy as is staged at once."""

    copy: Copy
    host_rows: np.ndarray  # ascending
    device_pages: np.ndarray
    is_last: bool


@dataclass(frozen=True)
class PendingCopies:
    num_launched: int
    unfinished: tuple[tuple[int, torch.cuda.Event], ...]  # by number, as they were when the step was launched

    def num_done(self) -> int:
        return next((number - 1 for number, event in self.unfinished if not event.query()), self.num_launched)


class HostCache:
    """On the CPU a copy is done as it is launched."""

    def __init__(self, kv_cache: KVCache, capacity: Capacity, device: torch.device) -> None:
        self._kv_cache = kv_cache
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._unfinished: deque[tuple[int, torch.cuda.Event]] = deque()
        self._waiting: deque[_Piece] = deque()
        self._num_launched = 0  # copies
        counts = {Pool.MAIN: capacity.num_host_pages, Pool.WINDOW: capacity.num_host_window_pages}
        self._pools = {
            pool: shared_bytes((count, page_bytes), Group())
            for pool, count in counts.items()
            if count and (page_bytes := kv_cache.page_bytes(pool))  # a pipeline stage may have nothing in a pool
        }
        if self._stream is not None:
            for pages in self._pools.values():
                pin(pages, "the host KV cache", "lower --hicache-ratio or --hicache-size")
        shapes = [pages.shape for pages in self._pools.values()]
        sizes = [min(count, max(STAGING_BYTES // page_bytes, 1)) * page_bytes for count, page_bytes in shapes]
        self._staging = torch.empty(max(sizes, default=0), dtype=torch.uint8, device=device)
        self._warm_up()

    @property
    def nbytes(self) -> int:
        return sum(pages.nbytes for pages in self._pools.values())

    def before_step(self, copies: Copies) -> None:
        """Puts a plan's copies behind the steps so far, and its step behind the copies that it needs."""
        while self._unfinished and self._unfinished[0][1].query():
            self._unfinished.popleft()
        self._enqueue(copies.copies)
        while self._num_launched < copies.wait_for:
            self._launch(self._waiting.popleft())
        for number, event in self._unfinished:
            if number == copies.wait_for:
                torch.cuda.current_stream().wait_event(event)

    def after_step(self, copies: Copies) -> PendingCopies:
        """Launches some of the rest. They run beside the step, which has not had to wait for their launches."""
        num_bytes = 0
        while self._waiting and num_bytes < STEP_BYTES // 2:
            num_bytes += self._launch(self._waiting.popleft())
        return PendingCopies(self._num_launched, tuple(self._unfinished))

    def launch_all(self, copies: list[Copy]) -> None:
        """These, and all that wait. No step waits for them."""
        self._enqueue(copies)
        while self._waiting:
            self._launch(self._waiting.popleft())

    def end_of_copies(self) -> torch.cuda.Event | None:
        """Of those that have been launched. None if they are done."""
        return None if self._stream is None else self._stream.record_event()

    def host_page(self, pool: Pool, page: int) -> np.ndarray:
        return self._pools[pool].numpy()[page - 1]

    def reset(self) -> None:
        """Copies are numbered from 1 again."""
        if self._stream is not None:
            self._stream.synchronize()
        self._unfinished.clear()
        self._waiting.clear()
        self._num_launched = 0

    def _warm_up(self) -> None:
        """Takes each pool's padding page there and back, so that no request pays for loading the kernels."""
        padding, first = np.int32(0).tobytes(), np.int32(1).tobytes()
        self.before_step(Copies([Copy(1, pool, way, padding, first) for pool in Pool for way in Direction], 1))
        self.reset()

    def _enqueue(self, copies: list[Copy]) -> None:
        if self._stream is not None and copies:
            self._stream.wait_stream(torch.cuda.current_stream())
        for copy in copies:
            self._waiting += self._split(copy)

    def _split(self, copy: Copy) -> Iterator[_Piece]:
        order = int32s(copy.host_pages).argsort()
        rows, pages = int32s(copy.host_pages)[order] - 1, int32s(copy.device_pages)[order].astype(np.int64)
        if copy.pool not in self._pools:
            yield _Piece(copy, rows[:0], pages[:0], is_last=True)
            return
        at_once = max(min(len(self._staging), STEP_BYTES) // self._pools[copy.pool].shape[1], 1)
        for first in range(0, len(rows), at_once):
            piece = slice(first, first + at_once)
            yield _Piece(copy, rows[piece], pages[piece], is_last=piece.stop >= len(rows))

    def _launch(self, piece: _Piece) -> int:
        """Returns its bytes."""
        if len(piece.host_rows):
            with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
                self._run(piece)
        if piece.is_last:
            self._num_launched = piece.copy.number
            if self._stream is not None:
                self._unfinished.append((piece.copy.number, self._stream.record_event()))
        return len(piece.host_rows) * self._kv_cache.page_bytes(piece.copy.pool)

    def _run(self, piece: _Piece) -> None:
        pool = piece.copy.pool
        host, page_ids = self._pools[pool], upload(piece.device_pages, self._staging.device)
        page_bytes = host.shape[1]
        staged = self._staging[: len(page_ids) * page_bytes].view(-1, page_bytes)
        spans = _runs(piece.host_rows, max(DMA_BYTES // page_bytes, 1))
        runs = [(staged[start:stop], host[row : row + stop - start]) for start, stop, row in spans]
        if piece.copy.direction == Direction.STORE:
            self._kv_cache.read_pages(pool, page_ids, staged)
            for on_device, on_host in runs:
                on_host.copy_(on_device, non_blocking=True)
        else:
            for on_device, on_host in runs:
                on_device.copy_(on_host, non_blocking=True)
            self._kv_cache.write_pages(pool, page_ids, staged)


def _runs(rows: np.ndarray, longest: int) -> list[tuple[int, int, int]]:
    """The start, the stop and the first value of each run of consecutive values."""
    gaps = (np.flatnonzero(np.diff(rows) != 1) + 1).tolist()
    bounds = sorted({*gaps, *range(0, len(rows), longest), len(rows)})
    return [(start, stop, rows.item(start)) for start, stop in pairwise(bounds)]
