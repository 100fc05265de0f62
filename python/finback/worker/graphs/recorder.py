"""Imitates CUDA graphs on the CPU, so that capture faults show without a GPU.

A replay repeats the recorded calls on the same memory, with every Python value as it was at capture. As on a GPU, all
graphs share one pool, where a result's memory is reused once the forward pass has dropped it.
"""

import bisect
import functools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from finback.worker.graphs.backends import Backend, Segment
from finback.worker.graphs.calls import address_of, borrow, map_tensors, on_storage
from finback_kernels.op import tensors_in


class _Call(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    destinations: list[Tensor | None]  # for each result; None if it is a view of an argument


class _Pool:
    def __init__(self) -> None:
        self.blocks: dict[int, Tensor] = {}  # by address
        self._free: list[tuple[int, int]] = []  # (bytes, address), ascending

    def move_in(self, tensor: Tensor) -> Tensor:
        """Copies a tensor to the smallest free block, which is free again when the copy and its views are gone."""
        num_bytes = tensor.untyped_storage().nbytes()
        index = bisect.bisect_left(self._free, (num_bytes, 0))
        if index < len(self._free):
            block = self.blocks[self._free.pop(index)[1]]
        else:
            block = torch.empty(num_bytes, dtype=torch.uint8)
            self.blocks[address_of(block)] = block
        lease = block.numpy()
        weakref.finalize(lease, bisect.insort, self._free, (len(block), address_of(block))).atexit = False
        return on_storage(torch.from_numpy(lease).untyped_storage(), tensor).copy_(tensor)


class Recorder(Backend):
    records = True

    def __init__(self) -> None:
        self._pool = _Pool()
        self._calls: list[_Call] = []

    def begin(self) -> None:
        self._calls = []

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        held_args, held_kwargs = map_tensors(self.hold, (args, kwargs))
        given = {0, *map(address_of, tensors_in((args, kwargs)))}
        results = map_tensors(
            lambda result: result if address_of(result) in given else self._pool.move_in(result),
            function(*args, **kwargs),
        )
        destinations = [None if address_of(result) in given else self.hold(result) for result in tensors_in(results)]
        if _may_write(function) or any(destination is not None for destination in destinations):
            self._calls.append(_Call(function, held_args, held_kwargs, destinations))
        return results

    def end(self) -> Segment:
        return functools.partial(_replay, self._pool, self._calls)

    def hold(self, tensor: Tensor) -> Tensor:
        return borrow(tensor) if address_of(tensor) in self._pool.blocks else tensor

    def memory_bytes(self) -> int:
        return sum(map(len, self._pool.blocks.values()))


def _may_write(function: Any) -> bool:
    if not isinstance(function, OpOverload):
        return True
    return function._schema.is_mutable and torch.Tag.inplace_view not in function.tags


def _replay(pool: _Pool, calls: list[_Call]) -> None:
    """Takes the pool only to keep its memory alive."""
    for function, args, kwargs, destinations in calls:
        for destination, result in zip(destinations, tensors_in(function(*args, **kwargs)), strict=True):
            if destination is not None:
                destination.copy_(result)
