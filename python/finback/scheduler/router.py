"""Chooses the attention group for a request: the one that holds its prefix, unless that one is overloaded."""

from itertools import count

from finback.scheduler.group import GroupScheduler
from finback.scheduler.request import Request

# Load is counted in requests. This many prompt tokens, to compute or to save, count as one.
TOKENS_PER_REQUEST = 1024
# A group is overloaded once it has this much more than the least loaded: a ratio, and then a number of requests.
OVERLOAD_RATIO = 1.25
OVERLOAD_SLACK = 4
# A prefix that this many sequences branch off, such as a system prompt, is worth computing in other groups too.
COMMON_BRANCHES = 5


class Router:
    def __init__(self, groups: list[GroupScheduler]) -> None:
        self._groups = groups
        self._turns = count(1)
        self._last_turn = [0] * len(groups)

    def choose(self, request: Request) -> int:
        """Among equals, the group that has gone longest without a request."""
        if len(self._groups) == 1:
            return 0
        loads = [group.num_requests + group.num_unplanned_tokens / TOKENS_PER_REQUEST for group in self._groups]
        least = min(loads)

        preferences = [
            (group.is_queue_full, -_useful_hit(group, request, load, least), load, turn)
            for group, load, turn in zip(self._groups, loads, self._last_turn, strict=True)
        ]
        chosen = preferences.index(min(preferences))
        self._last_turn[chosen] = next(self._turns)
        return chosen


def _useful_hit(group: GroupScheduler, request: Request, load: float, least_load: float) -> int:
    """The group's prefix hit, or 0 if that is no reason to choose it. The longer a hit, the more it makes up for."""
    fork, num_branches = group.find_fork(request)
    if not fork or num_branches >= COMMON_BRANCHES + fork // TOKENS_PER_REQUEST:  # as in nearly every group
        return 0
    hit, num_coming = group.look_up(request, fork)
    allowance = hit // TOKENS_PER_REQUEST
    would_wait = load >= group.max_num_reqs + allowance and least_load < group.max_num_reqs
    overloaded = would_wait or load > least_load * OVERLOAD_RATIO + OVERLOAD_SLACK + allowance
    return 0 if overloaded or num_branches + num_coming >= COMMON_BRANCHES + allowance else hit
