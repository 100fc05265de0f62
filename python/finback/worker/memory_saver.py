"""Gives GPU memory back to the driver and takes it again at the same addresses, so that captured graphs stay valid.

Each tag has a pool of torch's allocator, whose segments are reserved addresses that memory is mapped to. What is alive
in a pool and not discarded waits in host memory. Everything else comes back as zeros.
"""

import ctypes
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from finback.messages.control import TAGS, Tag
from finback.parallel.groups import Group
from finback.parallel.host_memory import pin, shared_bytes

# torch's pluggable allocator: a size, a GPU and a stream, after the address to free.
_Allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
_Free = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)


class MemorySaver:
    """Unless it is enabled on a GPU, tensors are allocated as ever, and a release only zeroes what it discards."""

    def __init__(self, device: torch.device, *, is_enabled: bool = False) -> None:
        self._regions = {tag: _Region(device) for tag in TAGS} if is_enabled and device.type == "cuda" else {}

    def allocating(self, tag: Tag) -> AbstractContextManager[Any]:
        return torch.cuda.use_mem_pool(self._regions[tag].pool) if self._regions else nullcontext()

    @property
    def graph_pool(self) -> Any:
        return self._regions["cuda_graph"].pool.id if self._regions else None

    def release(self, tag: Tag, discarded: list[Tensor]) -> None:
        """The whole storage of each `discarded` tensor is lost."""
        if not self._regions:
            for tensor in discarded:
                tensor.zero_()
            return
        torch.cuda.synchronize()
        self._regions[tag].release({tensor.untyped_storage().data_ptr() for tensor in discarded})
        torch.cuda.empty_cache()

    def resume(self, tag: Tag) -> None:
        if self._regions:
            self._regions[tag].resume()


class _Region:
    def __init__(self, device: torch.device) -> None:
        from cuda.bindings import driver

        torch.cuda.synchronize(device)  # which makes the context that the driver's calls need
        self._driver = driver
        self._memory = driver.CUmemAllocationProp()
        self._memory.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access = driver.CUmemAccessDesc()
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._memory.location, self._access.location):
            location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, device.index
        self._segments: dict[int, int] = {}  # sizes by address. torch asks for multiples of the driver's 2 MiB
        self._kept: list[tuple[int, Tensor]] = []  # while released: addresses, and what belongs there
        self._backup: Tensor | None = None  # which stays pinned as long as this very tensor lives
        self._callbacks = _Allocate(self._allocate), _Free(self._free)
        self._allocator = torch._C._cuda_customAllocator(
            *(ctypes.cast(each, ctypes.c_void_p).value or 0 for each in self._callbacks)
        )
        self.pool = torch.cuda.MemPool(self._allocator)

    def release(self, discarded: set[int]) -> None:
        sizes = {
            block["address"]: block["size"]
            for segment in torch.cuda.memory_snapshot()
            if segment["address"] in self._segments
            for block in segment["blocks"]
            if block["state"] == "active_allocated" and block["address"] not in discarded
        }
        if sizes:
            self._backup = pin(shared_bytes((1, sum(sizes.values())), Group()), "what a release keeps", "keep less")
            self._kept = list(zip(sizes, self._backup[0].split(list(sizes.values())), strict=True))
        for address, copy in self._kept:
            _checked(self._driver.cuMemcpyDtoH(copy.data_ptr(), address, len(copy)))
        for address, size in self._segments.items():
            _checked(self._driver.cuMemUnmap(address, size))

    def resume(self) -> None:
        """Takes all of its memory, or none."""
        mapped = []
        try:
            for address, size in self._segments.items():
                self._map(address, size)
                mapped.append((address, size))
        except RuntimeError as error:
            for address, size in mapped:
                _checked(self._driver.cuMemUnmap(address, size))
            wanted = sum(self._segments.values()) / 2**30
            raise RuntimeError(
                f"cannot take back {wanted:.1f} GiB of the GPU ({error}); free them, and try again"
            ) from None
        for address, size in mapped:
            _checked(self._driver.cuMemsetD8(address, 0, size))
        for address, copy in self._kept:
            _checked(self._driver.cuMemcpyHtoD(address, copy.data_ptr(), len(copy)))
        torch.cuda.synchronize()
        self._kept, self._backup = [], None

    def _map(self, address: int, size: int) -> None:
        """The mapping is the memory's only owner."""
        handle = _checked(self._driver.cuMemCreate(size, self._memory, 0))
        try:
            _checked(self._driver.cuMemMap(address, size, 0, handle, 0))
        finally:
            _checked(self._driver.cuMemRelease(handle))
        _checked(self._driver.cuMemSetAccess(address, size, [self._access], 1))

    def _allocate(self, size: int, gpu: int, stream: int | None) -> int | None:
        """torch takes a null address for a lack of memory."""
        address = int(_checked(self._driver.cuMemAddressReserve(size, 0, 0, 0)))
        try:
            self._map(address, size)
        except RuntimeError:
            _checked(self._driver.cuMemAddressFree(address, size))
            return None
        self._segments[address] = size
        return address

    def _free(self, address: int, size: int, gpu: int, stream: int | None) -> None:
        size = self._segments.pop(address)
        self._driver.cuMemUnmap(address, size)  # unless it is released
        _checked(self._driver.cuMemAddressFree(address, size))


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status.value:
        raise RuntimeError(status.name)
    return values[0] if values else None
