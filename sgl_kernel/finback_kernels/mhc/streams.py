"""Manifold-constrained hyper-connections: n residual streams around each sublayer.

A sublayer's *mix* is float32 [T, n(n + 2)]: n read weights for the next sublayer, n write weights for its own output,
and the n by n matrix that mixes the streams, source stream first.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from finback_kernels.elementwise.norm import rms, rms_norm
from finback_kernels.exchange.all_reduce import Mailboxes, custom_all_reduce
from finback_kernels.formats import Rows
from finback_kernels.gemm.linear import quantize_rows
from finback_kernels.op import op


class MixWeights(NamedTuple):
    projection: Tensor  # [2, n(n + 2), nD], from `split_projection`
    base: Tensor  # [n(n + 2)] float32
    scale: Tensor  # [3] float32
    sinkhorn_steps: int
    eps: float


class MixSums(NamedTuple):
    """A mix that a kernel has only begun. The `advance_streams` that writes the sublayer's output finishes it."""

    parts: Tensor  # [T, n(n + 2) + 1, P] float32: the streams' products with the projection, then their squares
    weights: MixWeights
    norm_eps: float


class Streams(NamedTuple):
    """The state between sublayers. The last one's output is still to be written into `values`, if there is one."""

    values: Tensor  # [T, n, D]
    mix: Tensor | MixSums
    output: Tensor | None = None  # [T, D]
    routed: Tensor | None = None  # [T, k, D], to be added to `output`
    mailboxes: Mailboxes | None = None  # if given, both are this rank's part, and their all-reduce is pending too

    def reduced(self, all_reduce: Callable[..., Tensor] = custom_all_reduce) -> "Streams":
        """With that all-reduce done, in a launch of its own."""
        if self.mailboxes is None or self.output is None:
            return self
        return Streams(self.values, self.mix, all_reduce(self.output, self.mailboxes, self.routed))

    @property
    def num_routed(self) -> int:
        return 0 if self.routed is None else self.routed.shape[1]

    @property
    def finished_mix(self) -> Tensor:
        """The mix of streams with nothing pending."""
        assert isinstance(self.mix, Tensor)
        return self.mix


class Advanced(NamedTuple):
    values: Tensor | None  # the new streams; None if nothing was pending
    x: Tensor  # [T, D], the next sublayer's input
    rows: Rows  # the same under Q8
    mix: Tensor | None = None  # the next sublayer's; None if it is left to `mix_coefficients`
    finished: Tensor | None = None  # the last sublayer's mix, if it came as sums


def split_projection(projection: Tensor, dtype: torch.dtype) -> Tensor:
    """Writes a float32 weight as the sum of two terms, which in BF16 keep 16 of its bits for the tensor cores."""
    high = projection.to(dtype)
    return torch.stack([high, (projection - high).to(dtype)])


@op
def advance_streams(
    streams: Streams, norm: Tensor, eps: float, quantize: bool, weights: MixWeights | None = None
) -> Advanced:
    """Writes the pending output into the streams, then reads and norms the next sublayer's input.

    Given that sublayer's `weights` it may compute its mix too. A kernel does so at the sizes where that pays.
    """
    streams = streams.reduced(custom_all_reduce.twin)
    values, n, dtype = streams.values, streams.values.shape[1], streams.values.dtype
    finished = finish_mix(streams.mix) if isinstance(streams.mix, MixSums) else None
    read, write, matrix = (streams.finished_mix if finished is None else finished).split([n, n, n * n], -1)
    if streams.output is not None:
        output = streams.output.float()
        if streams.routed is not None:
            output = (output + streams.routed.float().sum(1)).to(dtype).float()
        values = (write[..., None] * output[:, None] + matrix.unflatten(-1, (n, n)).mT @ values.float()).to(dtype)
    x = rms_norm.twin((read[..., None] * values.float()).sum(1).to(dtype), norm, eps)
    mix = None if weights is None else _mix(values, weights, eps)
    return Advanced(None if streams.output is None else values, x, quantize_rows.twin(x, quantize), mix, finished)


@op
def mix_coefficients(values: Tensor, weights: MixWeights, norm_eps: float) -> Tensor | MixSums:
    """Computes a sublayer's mix from the streams [T, n, D] that it starts with. A kernel may only begin it."""
    return _mix(values, weights, norm_eps)


def _mix(values: Tensor, weights: MixWeights, norm_eps: float) -> Tensor:
    return _coefficients(rms(values.flatten(1), norm_eps) @ weights.projection.float().sum(0).T, weights)


def finish_mix(sums: MixSums) -> Tensor:
    totals = sums.parts.sum(-1)
    factor = torch.rsqrt(totals[:, -1:] / sums.weights.projection.shape[-1] + sums.norm_eps)
    return _coefficients(totals[:, :-1] * factor, sums.weights)


def _coefficients(projected: Tensor, weights: MixWeights) -> Tensor:
    n, eps = math.isqrt(len(weights.base) + 1) - 1, weights.eps
    parts, bases = projected.split([n, n, n * n], -1), weights.base.split([n, n, n * n])
    read, write, matrix = (weights.scale[part] * parts[part] + bases[part] for part in range(3))
    matrix = matrix.unflatten(-1, (n, n)).softmax(-1) + eps
    matrix = matrix / (matrix.sum(-2, keepdim=True) + eps)
    for _ in range(weights.sinkhorn_steps - 1):
        matrix = matrix / (matrix.sum(-1, keepdim=True) + eps)
        matrix = matrix / (matrix.sum(-2, keepdim=True) + eps)
    return torch.cat([read.sigmoid() + eps, 2 * write.sigmoid(), matrix.flatten(1)], -1)
