"""The transport between nodes: a row goes only to the ranks that hold one of its experts, and once to each.

NCCL takes a message's size from the host, and a size fixed at capture must either have room for every row or drop
some. So a graph breaks at each of the two transfers, and the host sizes them by counts that the device has just made.
The buffers have room for any routing, but only their filled rows travel.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from finback.parallel.collectives import Counts, pack_rows, return_rows, send_rows, unpack_rows
from finback.parallel.groups import Group
from finback_kernels.exchange.choices import sum_choices
from finback_kernels.moe.router import Routing

# Up to so many rows in the whole replica, a gather takes less time than the host's part in this transport.
MAX_GATHERED_ROWS = 512

BetweenSegments = Callable[..., None]  # as `Host.between_segments`
# Takes rows with their choices and weights. Returns each row's sum [T, D] over the experts that this rank holds.
HeldSums = Callable[[tuple[Tensor, ...], Tensor, Tensor], Tensor]


class Outbox(NamedTuple):
    """One rank's T rows, listed by the rank that they go to. A row goes to at most n = min(k, R) ranks."""

    counts: Tensor  # [R] the rows for each rank
    rows: Tensor  # [n T] the row at each place; beyond the counts' sum, any
    places: Tensor  # [T, n] each row's places, in the order of the ranks; then n T, which stands for none


def address_rows(choices: Tensor, num_held: int, num_ranks: int) -> Outbox:
    """`choices` [T, k] are -1 in padding rows, which go nowhere. Rank r holds the r-th `num_held` experts."""
    (num_rows, num_chosen), device = choices.shape, choices.device
    fan_out = min(num_chosen, num_ranks)
    room = fan_out * num_rows
    is_sent = (choices // num_held == torch.arange(num_ranks, device=device)[:, None, None]).any(2)  # [R, T]
    places = torch.where(is_sent, is_sent.flatten().cumsum(0).view(num_ranks, num_rows) - 1, room)
    numbers = torch.arange(num_rows, device=device).repeat(num_ranks)
    rows = places.new_zeros(room + 1).scatter_(0, places.flatten(), numbers)[:room]
    return Outbox(is_sent.sum(1), rows, places.T.sort(1).values[:, :fan_out])


class _RoundTrip:
    """The host's part of one exchange. It lives on in a graph's breaks, and each replay gives it new counts."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._sent: Counts = ()
        self._received: Counts = ()

    def out(self, counts: Tensor, outbox: Tensor, inbox: Tensor) -> None:
        self._sent, self._received = map(tuple, counts.tolist())  # which waits for the device
        send_rows(outbox, self._sent, inbox, self._received, self._group)

    def back(self, sums: Tensor, returned: Tensor) -> None:
        send_rows(sums, self._received, returned, self._sent, self._group)


@dataclass(frozen=True)
class Selective:
    replica: Group
    held_sums: HeldSums
    num_held: int

    def __call__(
        self, inputs: tuple[Tensor, ...], routing: Routing, counts: Counts, between_segments: BetweenSegments
    ) -> Tensor:
        """As a `Transport`."""
        group, trip = self.replica, _RoundTrip(self.replica)
        addressed = address_rows(routing.experts, self.num_held, group.size)
        received = return_rows(addressed.counts, (1,) * group.size, group).flatten()
        parts = (routing.experts, routing.weights, *inputs)
        outbox = pack_rows(parts).index_select(0, addressed.rows)
        inbox = outbox.new_empty(sum(counts), outbox.shape[1])
        between_segments(trip.out, torch.stack([addressed.counts, received]), outbox, inbox)

        choices, weights, *rows = unpack_rows(inbox, parts)
        is_filled = torch.arange(len(inbox), device=inbox.device)[:, None] < received.sum()
        sums = self.held_sums(tuple(rows), torch.where(is_filled, choices, -1), weights)
        returned = sums.new_empty(len(outbox) + 1, sums.shape[1])
        returned[-1].zero_()
        between_segments(trip.back, sums, returned)

        terms = returned.index_select(0, addressed.places.flatten()).unflatten(0, addressed.places.shape)
        return sum_choices(terms)[:, None]
