"""Host memory that a node's ranks hold once between them, on huge pages where the kernel gives them.

They fill three times as fast. A gather took the same time on the one host measured; see `benchmark/host_table.py`.
"""

import ctypes
import mmap
import os
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from finback.errors import StartupError
from finback.parallel.collectives import share_integers, wait_for_all
from finback.parallel.groups import Group

HUGE_PAGE_BYTES = mmap.PAGESIZE**2 // 8  # what one page of page table entries maps
_RUN_BYTES = max(2**28, HUGE_PAGE_BYTES)  # a thread's turn, and what one refusal by the kernel can cost
_NUM_THREADS = 16
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25

# Through ctypes, since portable builds of Python lack `os.memfd_create`, and `mmap` takes no address and holds the GIL.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def shared_bytes(shape: tuple[int, int], node: Group) -> Tensor:
    """Zeroed uint8 memory that every rank of the node maps.

    It is an anonymous file, which the others open through the first rank's descriptor. So it has no name to leave
    behind however the ranks end, and does not count against the size of `/dev/shm`.
    """
    size, descriptor = shape[0] * shape[1], -1
    whole_pages = -(-size // HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES
    if node.rank == 0:
        descriptor = _checked(_libc.memfd_create(b"finback-table", 0), "memfd_create")
        os.ftruncate(descriptor, whole_pages + HUGE_PAGE_BYTES)
    pid, number = share_integers([os.getpid(), descriptor], node)[0]
    if node.rank:
        descriptor = os.open(f"/proc/{pid}/fd/{number}", os.O_RDWR)
    memory = _map_aligned(descriptor, whole_pages)
    runs = memory.split(_RUN_BYTES)
    with ThreadPoolExecutor(_NUM_THREADS) as threads:
        list(threads.map(_allocate, runs[node.share.span(len(runs))]))
    wait_for_all(node)
    os.close(descriptor)
    for run in runs:  # maps the other ranks' huge pages whole
        _advise(run, _MADV_COLLAPSE)
    wait_for_all(node)
    return memory[:size].view(shape)


def pin(table: Tensor, purpose: str = "a table", remedy: str = "use less") -> Tensor:
    """Registers memory of the exact size: torch's pinned allocator would round a 100 GB table up to a power of two."""
    runtime = torch.cuda.cudart()
    if int(runtime.cudaHostRegister(table.data_ptr(), table.nbytes, 0)):
        size = f"{table.nbytes / 1e9:.1f} GB"
        raise StartupError(f"cannot pin {size} of host memory for {purpose}; free some, or {remedy}")
    weakref.finalize(table, runtime.cudaHostUnregister, table.data_ptr()).atexit = False
    return table


def huge_page_share(table: Tensor) -> float:
    """How much of a result of `shared_bytes` is on huge pages, by the kernel's count."""
    mapping = rf"(?ms)^0*{table.data_ptr():x}-.*?^Size: +(\d+).*?^ShmemPmdMapped: +(\d+)"
    found = re.search(mapping, Path("/proc/self/smaps").read_text(errors="replace"))
    return int(found[2]) / int(found[1]) if found else 0.0


def _map_aligned(descriptor: int, size: int) -> Tensor:
    """Only a mapping that starts on a huge page's boundary can use them. It lies inside a larger one that owns it."""
    outer = torch.frombuffer(mmap.mmap(descriptor, size + HUGE_PAGE_BYTES), dtype=torch.uint8)
    inner = outer[-outer.data_ptr() % HUGE_PAGE_BYTES :][:size]
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    _checked(_libc.mmap(inner.data_ptr(), size, protection, flags, descriptor, 0), "mmap")
    _advise(inner, mmap.MADV_HUGEPAGE)
    return inner


def _allocate(run: Tensor) -> None:
    """Most systems give shared memory no huge pages on a fault, whatever the advice. From Linux 6.1 a collapse makes
    them all the same, out of any range that holds one small page."""
    run[::HUGE_PAGE_BYTES].zero_()
    _advise(run, _MADV_COLLAPSE)


def _advise(memory: Tensor, advice: int) -> None:
    """A refusal leaves small pages, which `huge_page_share` shows."""
    _libc.madvise(memory.data_ptr(), memory.nbytes, advice)


def _checked(result: int, call: str) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), call)
    return result
