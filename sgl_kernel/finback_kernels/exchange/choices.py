"""What a rank that holds only some of the experts does before and after it runs them."""

from typing import NamedTuple

import torch
from torch import Tensor

from finback_kernels.moe.router import Routing, group_by_expert
from finback_kernels.op import any_dtype_op, op


class ExpertMap(NamedTuple):
    """Where a layer's E experts are, among the P slots of all ranks."""

    starts: Tensor  # [E + 1] int32: expert e is in `slots[starts[e] : starts[e + 1]]`
    slots: Tensor  # [P] int32
    loads: Tensor  # [P] int64: the choices that each slot has been given


@any_dtype_op
def place_choices(experts: Tensor, weights: Tensor, table: ExpertMap, turn: int) -> Routing:
    """The routing of contiguous choices [T, k] over the slots, whose `loads` grow.

    Rows take an expert's copies in turn: row t takes number `t + turn`, modulo their count.
    """
    first, end = table.starts[experts.clamp(min=0)], table.starts[experts.clamp(min=0) + 1]
    copy = (torch.arange(len(experts), device=experts.device)[:, None] + turn) % (end - first)
    routing = group_by_expert(torch.where(experts >= 0, table.slots[first + copy], -1), weights, len(table.slots))
    table.loads.add_(routing.counts)
    return routing


@any_dtype_op
def regroup(experts: Tensor, weights: Tensor, start: int, stop: int) -> Routing:
    """The routing of contiguous choices [T, k], with `counts` and `pairs` for the experts `start:stop` alone."""
    held = torch.where((experts >= start) & (experts < stop), experts - start, -1)
    return group_by_expert(held, weights, stop - start)._replace(experts=experts)


@op
def sum_choices(
    terms: Tensor, addend: Tensor | None = None, experts: Tensor | None = None, start: int = 0, stop: int = 0
) -> Tensor:
    """Sums contiguous `terms` [T, n, D] over n and adds `addend` [T, D], in float32.

    With `experts` [T, n], only the terms of the experts `start:stop` count, and the others may hold anything.
    """
    if experts is not None:
        terms = torch.where(((experts >= start) & (experts < stop))[..., None], terms, 0)
    total = terms.sum(1, dtype=torch.float32)
    return (total if addend is None else total + addend).to(terms.dtype)
