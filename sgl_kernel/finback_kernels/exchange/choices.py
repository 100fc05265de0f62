"""What a rank that holds only some of the experts does before and after it runs them."""

import torch
from torch import Tensor

from finback_kernels.moe.router import Routing, group_by_expert
from finback_kernels.op import any_dtype_op, op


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
