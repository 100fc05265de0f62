"""Collectives over rows. Each is one opaque op, and in a group of one it is no call at all.

`counts` gives the rows of each rank of the group, and is the same on all of them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from finback.parallel.groups import Group
from finback.parallel.votes import cause_of
from finback_kernels.exchange.choices import sum_choices
from finback_kernels.gpu import cards
from finback_kernels.op import Op

Params = ParamSpec("Params")
Result = TypeVar("Result")
Counts = tuple[int, ...]


class CollectiveError(RuntimeError):
    """A collective broke off, most likely because another rank has failed."""


@contextmanager
def _naming(call: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CollectiveError(f"{call}: {cause_of(error)}") from error


class _Collective(Op[Params, Result]):
    """The same code on every device. A recorder that saw the copies inside it would replay them without the call."""

    def __init__(self, function: Callable[Params, Result]) -> None:
        def call(*args: Params.args, **kwargs: Params.kwargs) -> Result:
            with _naming(function.__name__.lstrip("_")):
                return function(*args, **kwargs)

        super().__init__(function, float32_kernel=True)
        self.twin = self.kernel = call


def all_reduce(x: Tensor, group: Group) -> Tensor:
    """The sum of contiguous `x` over the group, with the same bits on every rank. It may overwrite `x`."""
    if group.custom_all_reduce is not None and group.custom_all_reduce.takes(x):
        return group.custom_all_reduce(x)
    if group.size == 1:
        return x
    if not (cards.is_deterministic(x.device) and x.is_floating_point()):
        return _all_reduce(x, group)
    counts = (group.share.block(len(x)),) * group.size  # NCCL's own order depends on the size and on a row's place
    padded = torch.nn.functional.pad(x.reshape(len(x), -1), (0, 0, 0, sum(counts) - len(x)))
    return gather_rows(sum_returned(padded, counts, group), counts, group)[: len(x)].view(x.shape)


def from_lead(x: Tensor, group: Group) -> Tensor:
    """The first rank's `x`. It overwrites the others'."""
    return x if group.size == 1 else _broadcast(x, group)


def gather_rows(x: Tensor, counts: Counts, group: Group) -> Tensor:
    """Every rank's contiguous `x`, end to end."""
    if group.size == 1:
        return x
    _check(counts, group, len(x), counts[group.rank])
    return _all_gather(x, counts, group)


def gather_together(parts: Sequence[Tensor], counts: Counts, group: Group) -> tuple[Tensor, ...]:
    """`gather_rows` of several [T, width] tensors of any types, in one collective."""
    if group.size == 1:
        return tuple(parts)
    return unpack_rows(gather_rows(pack_rows(parts), counts, group), parts)


def pack_rows(parts: Sequence[Tensor]) -> Tensor:
    """The bytes of several [T, width] tensors of any types, side by side."""
    return torch.cat([part.view(torch.uint8) for part in parts], 1)


def unpack_rows(packed: Tensor, like: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The inverse of `pack_rows`, for any number of rows."""
    bounds = pairwise(accumulate((part.shape[1] * part.itemsize for part in like), initial=0))
    return tuple(packed[:, a:b].contiguous().view(part.dtype) for (a, b), part in zip(bounds, like, strict=True))


def send_rows(x: Tensor, sent: Counts, out: Tensor, received: Counts, group: Group) -> None:
    """Deals the first rows of `x` out to the ranks, and writes what they send to the first rows of `out`.

    Unlike `counts`, `sent` and `received` are this rank's own: the rows that it has for each rank, and each for it.
    """
    _send_rows(x[: sum(sent)], sent, out[: sum(received)], received, group)


def return_rows(x: Tensor, counts: Counts, group: Group) -> Tensor:
    """Sends gathered rows back to where they came from. Returns [size, own rows, ...]: each rank's version of them."""
    _check(counts, group, len(x), sum(counts))
    return _all_to_all(x, counts, group)


def sum_returned(x: Tensor, counts: Counts, group: Group) -> Tensor:
    """The sum of what `return_rows` gives for `x` [T, D]. Deterministic inference adds it in rank order."""
    versions = return_rows(x, counts, group)
    return sum_choices(versions.transpose(0, 1).contiguous()) if cards.is_deterministic(x.device) else versions.sum(0)


def reduce_rows(x: Tensor, counts: Counts, group: Group) -> Tensor:
    """Sums gathered rows over the group, and leaves each rank with its own."""
    if group.size == 1:
        return x
    if len(set(counts)) > 1 or cards.is_deterministic(x.device):
        return sum_returned(x, counts, group)
    _check(counts, group, len(x), sum(counts))
    return _reduce_scatter(x, group)


def send_to_next(x: Tensor, pair: Group) -> Callable[[], None]:
    """The pair's first rank starts to send `x` beside its later work. Calling the result waits for the transfer."""
    return _transfer(dist.P2POp(dist.isend, x, group=pair.process_group, group_peer=1))


def receive_from_previous(out: Tensor, pair: Group) -> None:
    _transfer(dist.P2POp(dist.irecv, out, group=pair.process_group, group_peer=0))()


def _transfer(operation: dist.P2POp) -> Callable[[], None]:
    """As a batch of one, for which torch uses the pair's own communicator and stream."""
    with _naming(operation.op.__name__):
        (work,) = dist.batch_isend_irecv([operation])

    def finish() -> None:
        with _naming(operation.op.__name__):
            work.wait()

    return finish


def share_integers(values: Sequence[int], group: Group) -> list[list[int]]:
    """Every rank's `values`, through a group for host tensors."""
    return gather_rows(torch.tensor([values], dtype=torch.int64), (1,) * group.size, group).tolist()


def wait_for_all(group: Group) -> None:
    share_integers([0], group)


def _check(counts: Counts, group: Group, num_rows: int, expected: int) -> None:
    """NCCL would hang on a mismatch, or move the wrong rows."""
    assert len(counts) == group.size and num_rows == expected, f"{num_rows} rows meet an exchange sized for {counts}"


@_Collective
def _all_reduce(x: Tensor, group: Group) -> Tensor:
    dist.all_reduce(x, group=group.process_group)
    return x


@_Collective
def _broadcast(x: Tensor, group: Group) -> Tensor:
    dist.broadcast(x, group=group.process_group, group_src=0)
    return x


@_Collective
def _all_gather(x: Tensor, counts: Counts, group: Group) -> Tensor:
    out = x.new_empty(sum(counts), *x.shape[1:])
    if len(set(counts)) == 1:
        dist.all_gather_into_tensor(out, x, group.process_group)
    else:
        copies = torch.cat([x] * group.size)
        dist.all_to_all_single(out, copies, list(counts), [len(x)] * group.size, group.process_group)
    return out


@_Collective
def _all_to_all(x: Tensor, counts: Counts, group: Group) -> Tensor:
    own = counts[group.rank]
    out = x.new_empty(group.size, own, *x.shape[1:])
    dist.all_to_all_single(out.flatten(0, 1), x, [own] * group.size, list(counts), group.process_group)
    return out


@_Collective
def _send_rows(x: Tensor, sent: Counts, out: Tensor, received: Counts, group: Group) -> None:
    dist.all_to_all_single(out, x, list(received), list(sent), group.process_group)


@_Collective
def _reduce_scatter(x: Tensor, group: Group) -> Tensor:
    out = x.new_empty(len(x) // group.size, *x.shape[1:])
    dist.reduce_scatter_tensor(out, x, group=group.process_group)
    return out
