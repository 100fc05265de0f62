"""A second CUDA stream, for work that is off a layer's critical path."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class SideStream:
    """The work inside `join` runs beside all that was launched since `fork`. See `pause` for a break between them.

    The side work is launched last because a CUDA graph treats the branch that it captured first as the trunk, and only
    along the trunk does a kernel start before its predecessor has ended: 2 us for each join on an H100.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def fork(self) -> None:
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream())

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Lets a graph break after a fork. The side work then runs beside what is launched after the break."""
        with self.join():
            pass
        yield
        self.fork()

    @contextmanager
    def join(self) -> Iterator[None]:
        """The work may read only what was there at the fork, and that must not have been freed since."""
        if self._stream is None:
            yield
            return
        with self._stream:
            yield
        torch.cuda.current_stream().wait_stream(self._stream)
