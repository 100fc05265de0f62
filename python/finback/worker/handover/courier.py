"""What packing and fetching share: both copy pages beside the steps, on threads and a stream of their own."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from finback.config import Config
from finback.config.window import Pool
from finback.messages.handover import Moved, Slots, ToCourier
from finback.models.kv_cache import KVCache
from finback.worker.layout import int32s
from finback.worker.sampler import upload

Spawn = Callable[[Callable[[], None]], None]  # runs a task on a new thread, whose failure ends the worker
Moment = torch.cuda.Event | None  # on the CPU a step is done once it is launched


class Courier(ABC):
    slots: Slots | None = None

    def __init__(
        self, config: Config, kv_cache: KVCache, device: torch.device, send: Callable[[Moved], None], spawn: Spawn
    ) -> None:
        self._config = config
        self._kv_cache = kv_cache
        self._device = device
        self._send = send
        self._spawn = spawn
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._lock = threading.Lock()
        self._step_ends: deque[Moment] = deque(maxlen=config.max_steps_in_flight + 1)
        self._warm_up()

    @abstractmethod
    def take(self, message: ToCourier) -> None:
        """Returns at once."""

    def note_step(self) -> None:
        """Comes after each step's launch."""
        if self._stream is not None:
            self._step_ends.append(torch.cuda.current_stream().record_event())

    def _end_of_steps(self, but_newest: int = 0) -> Moment:
        return self._step_ends[-1 - but_newest] if but_newest < len(self._step_ends) else None

    @contextmanager
    def _copying(self, after: Moment) -> Iterator[None]:
        """The device runs the block's work after that moment, and has done so when the block ends."""
        if self._stream is None:
            yield
            return
        with self._lock, torch.cuda.stream(self._stream):
            if after is not None:
                self._stream.wait_event(after)
            yield
            self._stream.synchronize()

    def _host_bytes(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=self._stream is not None)

    def _page_ids(self, pages: bytes) -> Tensor:
        return upload(int32s(pages).astype(np.int64), self._device)

    def _gather(self, pool: Pool, page_ids: Tensor) -> Tensor:
        packed = torch.empty(len(page_ids), self._kv_cache.page_bytes(pool), dtype=torch.uint8, device=self._device)
        self._kv_cache.read_pages(pool, page_ids, packed)
        return packed

    def _warm_up(self) -> None:
        """Takes each pool's padding page out and back, so that no request pays for loading the kernels."""
        self.note_step()
        with self._copying(self._end_of_steps()):
            for pool in filter(self._kv_cache.page_bytes, Pool):
                padding = self._page_ids(np.int32(0).tobytes())
                self._kv_cache.write_pages(pool, padding, self._gather(pool, padding))
