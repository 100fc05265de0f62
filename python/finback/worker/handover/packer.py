"""A prefill rank copies pages into slots of host memory, from which any decode rank may read them."""

import queue
from collections.abc import Callable

import torch

from finback.config import Config
from finback.config.window import Pool
from finback.messages.handover import NUM_SLOTS, SLOT_BYTES, Moved, Pack, Slots, ToCourier
from finback.models.kv_cache import KVCache
from finback.worker.handover.agent import Agent
from finback.worker.handover.courier import Courier, Moment, Spawn


class Packer(Courier):
    def __init__(
        self, config: Config, kv_cache: KVCache, device: torch.device, send: Callable[[Moved], None], spawn: Spawn
    ) -> None:
        super().__init__(config, kv_cache, device, send, spawn)
        slot_bytes = max(SLOT_BYTES, *map(kv_cache.page_bytes, Pool))
        self._memory = self._host_bytes(NUM_SLOTS * slot_bytes).view(NUM_SLOTS, slot_bytes)
        self._agent = Agent(serves_reads=True)
        self._agent.register(self._memory)
        self.slots = Slots(self._agent.metadata(), self._memory.data_ptr(), slot_bytes)
        self._waiting: queue.SimpleQueue[tuple[Pack, Moment]] = queue.SimpleQueue()
        spawn(self._serve)

    def take(self, message: ToCourier) -> None:
        assert isinstance(message, Pack)
        self._waiting.put((message, self._end_of_steps()))

    def _serve(self) -> None:
        while True:
            pack, after = self._waiting.get()
            if self._kv_cache.page_bytes(pack.pool):
                with self._copying(after):
                    packed = self._gather(pack.pool, self._page_ids(pack.pages)).view(-1)
                    self._memory[pack.slot, : len(packed)].copy_(packed, non_blocking=True)
            self._send(Moved(pack.number))
