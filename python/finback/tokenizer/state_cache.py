"""The attention groups' figures, for those who must get an answer however stuck the server is."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import Any

from finback.messages.requests import GetState
from finback.tokenizer.client import SchedulerClient

WORKER_SECONDS = 1.0
SCHEDULER_SECONDS = 0.5


class StateCache:
    def __init__(self, client: SchedulerClient) -> None:
        self._client = client
        self._last: dict[str, Any] = {}
        self._heard = time.monotonic()

    async def current(self) -> dict[str, Any]:
        """Waits for every worker's step."""
        return await self._ask(waits=True)

    async def last_known(self) -> dict[str, Any]:
        """Current if the workers answer soon. If not, the scheduler's own figures are, unless it is silent too."""
        with suppress(TimeoutError):
            return await asyncio.wait_for(self._ask(waits=True), WORKER_SECONDS)
        return await self.at_once()

    async def at_once(self) -> dict[str, Any]:
        """The scheduler's own figures, unless it is silent, with the workers' last known ones."""
        with suppress(TimeoutError):
            return await asyncio.wait_for(self._ask(waits=False), SCHEDULER_SECONDS)
        return self._last | {"state_age_seconds": self._last["state_age_seconds"] + time.monotonic() - self._heard}

    async def _ask(self, *, waits: bool) -> dict[str, Any]:
        self._last = await self._client.call(partial(GetState, waits=waits))
        self._heard = time.monotonic()
        return self._last
