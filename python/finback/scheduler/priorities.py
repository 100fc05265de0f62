"""`--enable-priority-scheduling`: a group that admits, preempts and retracts by priority, and starves nobody."""

from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from typing import Any

from finback.messages.requests import Finish
from finback.scheduler.group import QUEUE_FULL, Blocked, GroupScheduler
from finback.scheduler.kv_cache import RunningRequest
from finback.scheduler.request import FIRST_RANK, Request

DISPLACED = Finish("abort", "The request queue is full, and a request of a higher priority took the place.", 503)
MAX_OVERTAKEN = 16  # later requests that may be admitted before the oldest one that waits

_rank = attrgetter("rank")
_place = attrgetter("rank", "arrived")


class PriorityScheduler(GroupScheduler):
    """The queue is in order of rank, and then of arrival.

    The oldest waiting request is *promoted* once enough others have overtaken it: it has the first rank until it ends.
    Only one is at a time, so a backlog of old requests takes no more than one place from the urgent ones.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._is_sorted = True
        self._blocked: Blocked | None = None  # by the last admission
        self._promoted: Request | None = None
        self._num_preemptions = 0

    def submit(self, request: Request) -> None:
        last = next(reversed(self._waiting.values()), None)
        self._is_sorted &= last is None or last.rank <= request.rank
        super().submit(request)

    def prepare(self, *, is_awaited: bool) -> bool:
        """As for any retraction, the group's steps in flight must come back first."""
        if not super().prepare(is_awaited=is_awaited):
            return False
        while self._blocked and (victim := self._find_victim(self._blocked)):
            if self._batch.num_in_flight:
                self._may_admit = True  # they may end a request, and spare the victim
                return False
            self._requeue(victim)
            self._num_preemptions += 1
            self._admit(gradually=is_awaited)
        return True

    def state(self) -> dict[str, Any]:
        return super().state() | {"num_preemptions": self._num_preemptions}

    def _admit(self, *, gradually: bool = False) -> Blocked | None:
        if not self._is_sorted:
            self._waiting = {request.key: request for request in sorted(self._waiting.values(), key=_place)}
            self._is_sorted = True
        num_before = len(self._batch.running)
        self._blocked = super()._admit(gradually=gradually)
        if self._waiting and len(self._batch.running) > num_before:
            self._note_overtaking(list(self._batch.running.values())[num_before:])
        return self._blocked

    def _candidates(self) -> Iterator[Request]:
        """Only its equals pass one that waits for a prefix, or a victim would take back the place that it gave up."""
        for _, equals in groupby(self._waiting.values(), _rank):
            yield from equals
            if self._batch.awaited:
                return

    def _note_overtaking(self, admitted: list[RunningRequest]) -> None:
        oldest = min(self._waiting.values(), key=attrgetter("arrived"))
        oldest.num_overtaken += sum(running.request.arrived > oldest.arrived for running in admitted)
        if oldest.num_overtaken >= MAX_OVERTAKEN and (self._promoted is None or self._promoted.ended):
            self._promoted, oldest.rank = oldest, FIRST_RANK
            self._is_sorted, self._may_admit, self._blocked = False, True, None

    def _find_victim(self, blocked: Blocked) -> RunningRequest | None:
        """The least urgent of those that the request may preempt, if all of them together would make room for it."""
        if self._config.disable_priority_preemption:
            return None
        # A promoted request preempts only on behalf of the one that it holds up.
        urgent = blocked.request
        if urgent is self._promoted:
            urgent = next((request for request in self._waiting.values() if request is not urgent), urgent)
        if urgent is self._promoted:
            return None
        safe_rank = urgent.rank + self._config.priority_scheduling_preemption_threshold
        victims = [each for each in self._batch.running.values() if each.request.rank > safe_rank and _may_yield(each)]
        if not victims or sum(map(self._most_pages_freed, victims)) < blocked.num_missing_pages:
            return None
        return max(victims, key=lambda running: _place(running.request))

    def _most_pages_freed(self, running: RunningRequest) -> int:
        """Fewer are if it shares some."""
        num_pages = len(running.pages)
        return num_pages + self._growth(running.request, self._batch.num_known_tokens(running), num_pages)

    def _next_to_retract(self) -> RunningRequest:
        return max(self._batch.running.values(), key=lambda running: _place(running.request))

    def _requeue(self, running: RunningRequest) -> None:
        super()._requeue(running)
        self._is_sorted = False

    def _limit_queue(self, newest: Request, limit: int) -> None:
        """Requests that have begun are not turned away, and so do not count."""
        fresh = [request for request in self._waiting.values() if not request.num_retractions]
        if len(fresh) > limit:
            last = self._waiting.pop(max(fresh, key=_place).key)
            self._outputs.append(last.end(QUEUE_FULL if last is newest else DISPLACED))
            self._may_admit = True


def _may_yield(running: RunningRequest) -> bool:
    """A hand-over is never interrupted: the other server has set pages aside for it, or is computing them."""
    request = running.request
    return not (request.ended or running.num_pins or request.sends_pages or request.awaits_pages)
