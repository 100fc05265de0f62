"""All of a server's scheduling, free of sockets. Its only clock is the step times in the results."""

import logging
from collections.abc import Iterator
from itertools import islice

from finback.config import Config
from finback.config.window import WindowShape
from finback.errors import StartupError
from finback.messages.identity import CacheIdentity
from finback.messages.plans import Capacity
from finback.messages.requests import Decoded, Finish, Generate, Output, Outputs, Ready
from finback.scheduler.group import ABORTED
from finback.scheduler.replica import Replica
from finback.scheduler.request import Request
from finback.scheduler.router import Router

logger = logging.getLogger(__name__)

LOPSIDED_PINS = 256  # requests that name a group, before it is clear that the others are never named
SWEPT_AT_ONCE = 500  # entries of a flushed cache; under a millisecond's worth


class Scheduler:
    """`capacity` is each attention group's."""

    def __init__(self, config: Config, capacity: Capacity) -> None:
        self._config = config
        self._identity: CacheIdentity | None = None
        self._outbox: list[Output | Decoded] = []
        max_num_reqs, num_tokens = usable_requests(config, capacity), capacity.num_pages * config.page_size
        self.ready = Ready(num_tokens, min(config.context_length, num_tokens), max_num_reqs)
        self.replicas = [Replica(config, capacity, self.ready, self._outbox) for _ in range(config.dp_size)]
        self.groups = [group for replica in self.replicas for group in replica.groups]
        self._router = Router(self.groups)
        self._flushed: list[Iterator[None]] = []
        self._num_pins = self._highest_pin = 0

    @property
    def identity(self) -> CacheIdentity | None:
        """Of its pages, if the config `shares_pages`."""
        return self._identity

    @identity.setter
    def identity(self, identity: CacheIdentity) -> None:
        self._identity = identity
        for group in self.groups:
            if group.storage:
                group.storage.identity = identity.digest()

    @property
    def has_requests(self) -> bool:
        return any(group.num_requests for group in self.groups)

    @property
    def has_steps_in_flight(self) -> bool:
        return any(replica.num_in_flight for replica in self.replicas)

    @property
    def is_at_rest(self) -> bool:
        """Whether no rank is at work on any page."""
        return not (self.has_steps_in_flight or any(group.has_pins for group in self.groups))

    def submit(self, message: Generate) -> None:
        request = Request(message, self._config)
        if request.max_length > self.ready.max_request_tokens:
            reason = (
                f"The prompt's {request.prompt_length} tokens and max_new_tokens of {request.sampling.max_new_tokens} "
                f"exceed the {self.ready.max_request_tokens} tokens that a request can have."
            )
            self._outbox.append(request.end(Finish("abort", reason, 400)))
            return
        request.dp_rank = self._router.choose(request) if message.dp_rank is None else message.dp_rank
        self.replicas[request.dp_rank // self._config.attn_dp_size].note_arrival()
        self.groups[request.dp_rank].submit(request)
        if message.dp_rank is not None:
            self._note_pin(message.dp_rank)

    def _note_pin(self, dp_rank: int) -> None:
        self._num_pins, self._highest_pin = self._num_pins + 1, max(self._highest_pin, dp_rank)
        config = self._config
        if self._num_pins == LOPSIDED_PINS and self._highest_pin < config.dp_size < config.num_groups:
            logger.warning(
                "%d requests have named their attention group, and none has named one above %d of %d. A router that "
                "reads dp_size alone needs the launch to say --dp-size N --enable-dp-attention, not --attn-dp-size N",
                *(LOPSIDED_PINS, self._highest_pin, config.num_groups),
            )

    def abort(self, keys: list[int], finish: Finish = ABORTED) -> None:
        for group in self.groups:
            group.abort(keys, finish)

    def abort_all(self, finish: Finish) -> None:
        for group in self.groups:
            group.abort_all(finish)

    def refuse(self, message: Generate, finish: Finish) -> None:
        """Ends a request that was never submitted."""
        self._outbox.append(Request(message, self._config).end(finish))

    def retract_all(self) -> None:
        """Also gives up asking the store, whose answer would start copies while the pools may be released."""
        for group in self.groups:
            group.retract_all()
            if group.storage:
                group.storage.abandon_all()

    def flush_cache(self, *, may_wait: bool = False) -> bool:
        """Empties every group's cache, or none. Requests that only wait hold no page."""
        is_in_use = any(group.num_running for group in self.groups) if may_wait else self.has_requests
        if is_in_use or not self.is_at_rest:
            return False
        self._flushed += [group.flush_cache() for group in self.groups]
        return True

    def sweep(self) -> bool:
        """Frees a little of the memory of flushed caches. Returns whether there may be more."""
        if self._flushed and len(list(islice(self._flushed[-1], SWEPT_AT_ONCE))) < SWEPT_AT_ONCE:
            self._flushed.pop()
        return bool(self._flushed)

    def progress(self) -> dict[str, list[int]]:
        return {
            "num_requests": [group.num_requests for group in self.groups],
            "num_steps": [group.num_steps for group in self.groups],
        }

    def take_outputs(self) -> Outputs:
        outputs = Outputs(self._outbox.copy())
        self._outbox.clear()
        return outputs


def usable_requests(config: Config, capacity: Capacity) -> int:
    if not config.model.window:
        return capacity.max_num_reqs
    pages_per_request = WindowShape.of(config).pages_per_request
    if capacity.num_window_pages < pages_per_request:
        raise StartupError(
            f"the window pool has {capacity.num_window_pages} pages and a request needs {pages_per_request}; "
            "raise --swa-full-tokens-ratio or --max-total-tokens"
        )
    return min(capacity.max_num_reqs, capacity.num_window_pages // pages_per_request)
