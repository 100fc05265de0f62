"""A second CUDA stream, for work that is off a layer's critical path."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class SideStream:
    """Each `fork` needs one `join` before its results are read, its inputs are freed or a graph breaks."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._forked = False

    @contextmanager
    def fork(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        self._stream.wait_stream(torch.cuda.current_stream())
        self._forked = True
        with self._stream:
            yield

    def join(self) -> None:
        """Does nothing unless a fork is open."""
        if self._stream is not None and self._forked:
            torch.cuda.current_stream().wait_stream(self._stream)
        self._forked = False
