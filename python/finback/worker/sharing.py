"""Reads once what several ranks of a node want, such as a matrix of which each takes some columns.

The ranks tell each other which rows they are about to read. Those that two or more named are read into shared memory,
an equal part by each rank, and stay there until the next round.
"""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from finback.models.slots import BATCH_SIZE
from finback.parallel.collectives import share_integers, wait_for_all
from finback.parallel.groups import Group
from finback.parallel.host_memory import shared_bytes
from finback.worker.shards import Entry
from finback.worker.streaming import Source, pieces_of, stream

MAX_BUFFER_BYTES = 4 * 2**30  # what does not fit is left to each rank, and to the page cache
MAX_RUNS = 3 * BATCH_SIZE  # a weight, its scales, and NVFP4's global one


class Run(NamedTuple):
    """Some of one tensor's bytes."""

    number: int  # of the tensor
    start: int
    stop: int


_NO_RUN = Run(0, 0, 0)


class SharedReads:
    def __init__(self, entries: dict[str, Entry], node: Group, threads: ThreadPoolExecutor) -> None:
        self.node_bytes_read = 0  # by all ranks, before the latest round
        self._entries = list(entries.values())
        self._numbers = {name: number for number, name in enumerate(entries)}
        self._node, self._threads = node, threads
        self._buffer = torch.empty(0, dtype=torch.uint8)
        self._places: dict[Run, int] = {}

    def source(self, name: str, part: tuple[slice, ...]) -> Source:
        run = self._run(name, part)
        if run in self._places:
            return Source(self._buffer, self._places[run] - run.start)
        return Source(self._entries[run.number].file, self._entries[run.number].offset)

    def announce(self, reads: list[tuple[str, tuple[slice, ...]]], own_bytes_read: int) -> int:
        """One round, which every rank enters once it has finished with the last. Returns the bytes that it read."""
        own = [self._run(*read) for read in reads[:MAX_RUNS]]
        padded = [number for run in own + [_NO_RUN] * (MAX_RUNS - len(own)) for number in run]
        offers = share_integers([own_bytes_read, *padded], self._node)
        self.node_bytes_read = sum(offer[0] for offer in offers)
        wanted = Counter(run for offer in offers for run in zip(offer[1::3], offer[2::3], offer[3::3], strict=True))
        common = [Run(*run) for run, count in wanted.items() if count > 1 and run[1] < run[2]]
        if all(run in self._places for run in common):
            return 0
        size = self._lay_out(common)
        if size > len(self._buffer):
            self.release()
            self._buffer = shared_bytes((1, size), self._node)[0]
        count = self._read_part(self._node.share.span(size))
        wait_for_all(self._node)
        return count

    def release(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8)

    def _run(self, name: str, part: tuple[slice, ...]) -> Run:
        number = self._numbers[name]
        entry = self._entries[number]
        if not part or not entry.num_bytes:
            return Run(number, 0, entry.num_bytes)
        rows, row_bytes = range(entry.shape[0])[part[0]], entry.num_bytes // entry.shape[0]
        return Run(number, rows.start * row_bytes, rows.stop * row_bytes)

    def _lay_out(self, runs: list[Run]) -> int:
        self._places, size = {}, 0
        for run in runs:
            if size + run.stop - run.start <= MAX_BUFFER_BYTES:
                self._places[run], size = size, size + run.stop - run.start
        return size

    def _read_part(self, own: slice) -> int:
        pieces = []
        for run, place in self._places.items():
            start, stop = max(place, own.start), min(place + run.stop - run.start, own.stop)
            if start < stop:
                entry = self._entries[run.number]
                source = Source(entry.file, entry.offset + run.start + start - place)
                pieces += pieces_of(source, (stop - start,), (), self._buffer[start:stop])
        return stream(pieces, self._threads)
