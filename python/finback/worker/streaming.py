"""Copies part of a stored tensor to its place in pieces, so that a thread never holds more than one piece.

Files are read and not mapped: mapped pages would count as the process's memory, and arrive one fault at a time.
"""

import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from io import FileIO
from typing import NamedTuple

import torch
from torch import Tensor

from finback.errors import StartupError

PIECE_BYTES = 16 * 2**20
NUM_THREADS = 8


class Source(NamedTuple):
    """Where a tensor's first row lies, or would lie: in its shard, or in bytes that the node has read already."""

    store: FileIO | Tensor
    offset: int


class Piece(NamedTuple):
    """A run of stored bytes, of which `part` belongs in `target`."""

    store: FileIO | Tensor
    offset: int
    shape: tuple[int, ...]
    part: tuple[slice, ...]
    target: Tensor


def make_threads() -> ThreadPoolExecutor:
    """A new thread would start on GPU 0, and might leave a context there."""
    if not torch.cuda.is_initialized():
        return ThreadPoolExecutor(NUM_THREADS)
    return ThreadPoolExecutor(NUM_THREADS, initializer=torch.cuda.set_device, initargs=(torch.cuda.current_device(),))


def pieces_of(source: Source, shape: tuple[int, ...], part: tuple[slice, ...], target: Tensor) -> list[Piece]:
    """Those that fill contiguous `target`, whose elements are as wide as the stored ones."""
    if not target.numel():
        return []
    return list(_cut(Piece(*source, (*shape, target.itemsize), part, target[..., None].view(torch.uint8))))


def stream(pieces: list[Piece], threads: ThreadPoolExecutor) -> int:
    """Returns the number of bytes that came from files."""
    return sum((map if len(pieces) == 1 else threads.map)(_copy, pieces))


def _cut(whole: Piece) -> Iterator[Piece]:
    """Pieces are whole rows, since the columns that a rank does not want share their pages with those it does."""
    store, offset, (num_rows, *inner), part, target = whole
    rows, row_bytes = range(num_rows)[part[0] if part else slice(None)], math.prod(inner)
    if row_bytes > PIECE_BYTES:
        for row, place in zip(rows, target, strict=True):
            yield from _cut(Piece(store, offset + row * row_bytes, tuple(inner), part[1:], place))
        return
    count = PIECE_BYTES // row_bytes
    for row, place in zip(rows[::count], target.split(count), strict=True):
        yield Piece(store, offset + row * row_bytes, (len(place), *inner), (slice(None), *part[1:]), place)


def _copy(piece: Piece) -> int:
    """Pinned buffers come from torch's cache, and are free again at once because the copies block."""
    store, offset, shape, part, target = piece
    if isinstance(store, Tensor):
        staged = target if target.is_cpu else torch.empty(target.shape, dtype=torch.uint8, pin_memory=True)
        # numpy copies on this thread alone, where torch would start a team for each of ours.
        staged.numpy()[:] = store.numpy()[offset : offset + math.prod(shape)].reshape(shape)[part]
        target.copy_(staged)
        return 0
    is_whole = target.shape == shape
    if is_whole and target.is_cpu:
        return _read(store, offset, target)
    staged = torch.empty(shape, dtype=torch.uint8, pin_memory=target.is_cuda)
    count = _read(store, offset, staged)
    target.copy_(staged if is_whole else staged.to(target.device)[part])
    return count


def _read(file: FileIO, offset: int, buffer: Tensor) -> int:
    memory, done = buffer.view(-1).numpy().data, 0
    while done < len(memory):
        try:
            count = os.preadv(file.fileno(), [memory[done:]], offset + done)
        except OSError as error:
            raise StartupError(f"cannot read {file.name} ({error.strerror}); check its file system") from error
        if not count:
            raise StartupError(f"{file.name} was truncated while it was being read; start again once it is whole")
        done += count
    return done
