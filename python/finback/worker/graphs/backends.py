"""What turns the calls of a segment into something that can be replayed."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar

import torch
from torch import Tensor

from finback.worker.device import settled_free_bytes
from finback.worker.graphs.calls import borrow

Segment = Callable[[], None]


class Backend:
    """Runs the calls and records nothing; subclasses record. A segment's work is queued by the time `end` returns."""

    records: ClassVar[bool] = False

    def begin(self) -> None:
        """Starts a segment."""

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def end(self) -> Segment | None:
        """Returns the segment, if there is anything to replay."""
        return None

    def abandon(self) -> None:
        """Drops the open segment, if any, after an error."""

    def hold(self, tensor: Tensor) -> Tensor:
        """The form in which a break or a graph's caller keeps a tensor."""
        return tensor

    def memory_bytes(self) -> int:
        """The device memory that all captures so far have taken."""
        return 0


class CudaGraphs(Backend):
    """All segments of all buckets allocate from one pool.

    `torch.cuda.graph` is not used because it synchronises and empties the allocator's cache for each capture.
    """

    records = True

    def __init__(self, pool: Any = None) -> None:
        self._pool = pool or torch.cuda.graph_pool_handle()
        self._home_stream = torch.cuda.current_stream()
        self._capture_stream = torch.cuda.Stream()
        self._open: torch.cuda.CUDAGraph | None = None
        self._streams_used: set[torch.cuda.Stream] = set()  # by the open segment
        self._free_bytes_before = settled_free_bytes()

    def begin(self) -> None:
        self._open, self._streams_used = torch.cuda.CUDAGraph(), set()
        torch.cuda.set_stream(self._capture_stream)
        # Relaxed, because a kernel variant that only this bucket uses is loaded during its capture.
        self._open.capture_begin(self._pool, capture_error_mode="relaxed")

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._streams_used.add(torch.cuda.current_stream())
        return function(*args, **kwargs)

    def end(self) -> Segment:
        graph = self._close()
        graph.replay()  # gives the next break real inputs, and takes the cost of a first launch out of serving
        return graph.replay

    def abandon(self) -> None:
        if self._open is None:
            return
        # A capture with an unjoined stream fails to end, and leaves torch's allocator and generators mid-capture.
        with suppress(RuntimeError):
            for stream in self._streams_used - {self._capture_stream}:
                self._capture_stream.wait_stream(stream)
        with suppress(RuntimeError):
            self._close()

    def hold(self, tensor: Tensor) -> Tensor:
        return borrow(tensor) if tensor.is_cuda and tensor.numel() else tensor

    def memory_bytes(self) -> int:
        return max(0, self._free_bytes_before - settled_free_bytes())  # the pool, and the driver's copy of each graph

    def _close(self) -> torch.cuda.CUDAGraph:
        graph, self._open = self._open, None
        assert graph is not None
        try:
            torch.cuda.set_stream(self._capture_stream)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # as between two adjacent breaks
                graph.capture_end()
        finally:
            torch.cuda.set_stream(self._home_stream)
        return graph
