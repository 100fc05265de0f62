"""Brings token rows and the experts that they chose together, wherever those are."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from finback.parallel.collectives import Counts, all_reduce, gather_together, reduce_rows, sum_returned
from finback.parallel.geometry import DpGeometry
from finback.parallel.groups import Group, Ranks, Share
from finback.parallel.selective import MAX_GATHERED_ROWS, BetweenSegments, Selective
from finback_kernels.exchange.all_reduce import Mailboxes
from finback_kernels.exchange.choices import regroup, sum_choices
from finback_kernels.moe.router import Routing

Inputs = tuple[Tensor, ...]  # what the experts read of each row, as [T, width] tensors
# Runs this rank's experts, which `counts` and `pairs` cover alone. Returns each choice's weighted output [T, k, D].
LocalExperts = Callable[[Inputs, Routing], Tensor]


class Exchange(Protocol):
    def __call__(self, inputs: Inputs, routing: Routing, dp: DpGeometry, between_segments: BetweenSegments) -> Tensor:
        """Takes the attention group's rows, routed over all the experts. Every rank calls it, idle or not.

        Returns terms [T, n, D], whose sum over n and over the group's ranks is the output; `sum_terms` takes that sum.
        """


class Transport(Protocol):
    def __call__(self, inputs: Inputs, routing: Routing, counts: Counts) -> Tensor:
        """Takes rows that no other rank sends; returns terms [T, n, D] of their output. `counts` is each rank's T."""


def make_exchange(
    ranks: Ranks, experts: LocalExperts, num_experts: int, transport: Transport | None = None
) -> Exchange:
    """`megamoe` takes the `transport` if there is one."""
    held = ranks.experts.span(num_experts)
    if not ranks.dispatches:
        return Gathering(ranks.dp, experts, held)
    selective = None
    if transport is None and ranks.node.size < min(ranks.replica.size, ranks.server.size):
        selective = Selective(ranks.replica, partial(_run_received, experts, held), held.stop - held.start)
    return Dispatching(ranks.attention, transport or AllToAll(ranks.replica, experts, held), selective)


def sum_terms(terms: Tensor, attention: Group) -> Tensor:
    """Sums an exchange's result over the group. Returns [T, 1, D].

    A group of one gets its terms back, since the kernel that reads them next sums them for free.
    """
    if attention.size == 1:
        return terms
    return all_reduce(terms[:, 0] if terms.shape[1] == 1 else sum_choices(terms), attention)[:, None]


class Output(NamedTuple):
    """A sublayer's output, as the last fields of `Streams`."""

    rows: Tensor  # [T, D]
    terms: Tensor | None = None  # [T, n, D], still to be added to them
    mailboxes: Mailboxes | None = None  # if given, both are still to be summed over the ranks


def sum_output(rows: Tensor, attention: Group, terms: Tensor | None = None) -> Output:
    """Sums each rank's rows and terms over the group. Our own all-reduce is left to the kernel that reads them next."""
    if attention.custom_all_reduce is not None and attention.custom_all_reduce.takes(rows):
        return Output(rows, terms, attention.custom_all_reduce.mailboxes)
    if attention.size == 1:
        return Output(rows, terms)
    return Output(all_reduce(rows if terms is None else sum_choices(terms, rows), attention))


@dataclass(frozen=True)
class Gathering:
    """`none`: every rank runs its experts, or its slice of them, on the rows of all the attention groups."""

    groups: Group
    experts: LocalExperts
    held: slice

    def __call__(self, inputs: Inputs, routing: Routing, dp: DpGeometry, between_segments: BetweenSegments) -> Tensor:
        if self.groups.size > 1:
            outputs = _run_gathered(self.experts, self.held, inputs, routing, dp.counts, self.groups)
            return reduce_rows(outputs, dp.counts, self.groups)[:, None]
        if self.held == slice(0, len(routing.counts)):
            return self.experts(inputs, routing)
        own = routing._replace(counts=routing.counts[self.held], pairs=routing.pairs[self.held])
        return _run_held(self.experts, self.held, inputs, own)[:, None]


@dataclass(frozen=True)
class Dispatching:
    """`megamoe`: each rank of an attention group sends its share of the group's rows to their experts."""

    attention: Group
    transport: Transport
    selective: Selective | None = None  # on several nodes, it takes all but the smallest stages

    def __call__(self, inputs: Inputs, routing: Routing, dp: DpGeometry, between_segments: BetweenSegments) -> Tensor:
        share, num_tokens = self.attention.share, len(routing.experts)
        counts = tuple(share.block(count) for count in dp.counts for _ in range(share.size))
        transport = self.transport
        if self.selective is not None and sum(counts) > MAX_GATHERED_ROWS:
            transport = partial(self.selective, between_segments=between_segments)
        if share.size == 1:
            return transport(inputs, routing, counts)
        experts, weights = _take(routing.experts, share, -1), _take(routing.weights, share, 0)
        own = regroup(experts, weights, 0, len(routing.counts))
        total = sum_choices(transport(tuple(_take(part, share, 0) for part in inputs), own, counts))
        span = share.span(num_tokens)
        rows = total[: span.stop - span.start, None]
        return torch.nn.functional.pad(rows, (0, 0, 0, 0, span.start, num_tokens - span.stop))


@dataclass(frozen=True)
class AllToAll:
    """The transport for any device and any network that leaves a graph in one piece.

    The host does not learn how many rows go where, so each rank has room for all of another's, and the way out is
    a gather. On the way back each rank sends one row for a token: the sum over the experts that it holds.
    """

    replica: Group
    experts: LocalExperts
    held: slice

    def __call__(self, inputs: Inputs, routing: Routing, counts: Counts) -> Tensor:
        outputs = _run_gathered(self.experts, self.held, inputs, routing, counts, self.replica)
        return sum_returned(outputs, counts, self.replica)[:, None]


def _run_gathered(
    experts: LocalExperts, held: slice, inputs: Inputs, routing: Routing, counts: Counts, group: Group
) -> Tensor:
    choices, weights, *gathered = gather_together((routing.experts, routing.weights, *inputs), counts, group)
    return _run_received(experts, held, tuple(gathered), choices, weights)


def _run_received(experts: LocalExperts, held: slice, inputs: Inputs, choices: Tensor, weights: Tensor) -> Tensor:
    return _run_held(experts, held, inputs, regroup(choices, weights, held.start, held.stop))


def _run_held(experts: LocalExperts, held: slice, inputs: Inputs, routing: Routing) -> Tensor:
    """Each row's sum [T, D] over the experts that this rank holds."""
    return sum_choices(experts(inputs, routing), None, routing.experts, held.start, held.stop)


def _take(x: Tensor, share: Share, filler: int) -> Tensor:
    """A share of the rows, padded to a whole block. It is a copy, because kernels are compiled for aligned tensors."""
    rows, block = x[share.span(len(x))], share.block(len(x))
    if len(rows) == block:
        return rows.clone()
    padded = x.new_full((block, x.shape[1]), filler)
    padded[: len(rows)] = rows
    return padded
