"""Launches `advance_streams.cu`."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from finback_kernels.exchange.all_reduce import Mailboxes
from finback_kernels.exchange.all_reduce_gpu import MailboxesStruct
from finback_kernels.formats import empty_rows
from finback_kernels.gpu import nvrtc
from finback_kernels.gpu.arguments import Pointer, absent
from finback_kernels.mhc.streams import Advanced, MixSums, MixWeights, Streams

SOURCE = "advance_streams.cu"
_THREADS = 128  # of eight columns each
_MAX_CLUSTER = 8
_GROUP, _PARTS = 8, 8  # so many tokens are projected together, by so many clusters
_MAX_TOKENS = 256
_MAX_PROJECTED_TOKENS = 16
_MAX_PROJECTED_STREAMS = 4
_MAX_OWN_READ_TOKENS = 64


class Problem(NamedTuple):
    """The kernel's first parameter."""

    values: Tensor
    mixes: Pointer = None
    output: Pointer = None
    routed: Pointer = None
    norm: Pointer = None
    projection: Pointer = None
    new_values: Pointer = None
    out: Pointer = None
    codes: Pointer = None
    scales: Pointer = None
    finished: Pointer = None
    sums: Pointer = None
    base: Pointer = None
    scale: Pointer = None
    num_tokens: int = 0
    num_projected: int = 0
    eps: float = 0.0
    mix_eps: float = 0.0


class Finish(NamedTuple):
    """Its second, `MixWeights` in `mix_sums.cuh`: what turns sums into a mix."""

    base: Tensor
    scale: Tensor
    sinkhorn_steps: int
    eps: float
    norm_eps: float

    @classmethod
    def of(cls, sums: MixSums) -> "Finish":
        weights = sums.weights
        return cls(weights.base, weights.scale, weights.sinkhorn_steps, weights.eps, sums.norm_eps)


def fits(streams: Streams, norm: Tensor, weights: MixWeights | None) -> bool:
    num_tokens, _, width = streams.values.shape
    return num_tokens <= _MAX_TOKENS and _cluster(width) <= _MAX_CLUSTER


def fits_own_read(streams: Streams, norm: Tensor, weights: MixWeights) -> bool:
    num_tokens, n, _ = streams.values.shape
    return fits(streams, norm, weights) and num_tokens <= _MAX_OWN_READ_TOKENS and n <= _MAX_PROJECTED_STREAMS


def projects(values: Tensor) -> bool:
    """Whether it can begin the mix of these streams."""
    num_tokens, n, width = values.shape
    return num_tokens <= _MAX_PROJECTED_TOKENS and n <= _MAX_PROJECTED_STREAMS and _cluster(width) <= _MAX_CLUSTER


def reduces(streams: Streams) -> bool:
    """Whether the launch can also do the all-reduce that is pending."""
    output, mailboxes = streams.output, streams.mailboxes
    return output is not None and mailboxes is not None and mailboxes.is_one_shot(output)


def begin_mix(values: Tensor, weights: MixWeights, eps: float) -> MixSums:
    num_tokens = len(values)
    parts = weights.base.new_empty(num_tokens, len(weights.base) + 1, _PARTS)
    problem = Problem(values, projection=weights.projection, sums=parts, num_tokens=num_tokens)
    _launch(problem, cdiv(num_tokens, _GROUP) * _PARTS)
    return MixSums(parts, weights, float(eps))


def advance(streams: Streams, norm: Tensor, eps: float, own: MixWeights | None = None) -> Advanced:
    """Given the sublayer's `own` weights to read with, it is `hc_post_pre`."""
    num_tokens, n, width = streams.values.shape
    values = None if streams.output is None else torch.empty_like(streams.values)
    x, mix = streams.values.new_empty(num_tokens, width), streams.mix
    rows, finish, finished = empty_rows(x), None, None
    if isinstance(mix, MixSums):
        finish, mix = Finish.of(mix), mix.parts
        finished = None if own else mix.new_empty(num_tokens, n * (n + 2))

    problem = Problem(
        values=streams.values,
        mixes=mix,
        output=streams.output,
        routed=streams.routed,
        norm=norm,
        new_values=values,
        out=x,
        codes=rows.values,
        scales=rows.scales,
        finished=finished,
        num_tokens=num_tokens,
        eps=eps,
    )
    if own:
        problem = problem._replace(
            projection=own.projection, base=own.base, scale=own.scale, num_projected=len(own.base), mix_eps=own.eps
        )
    _launch(problem, num_tokens, finish, streams.mailboxes)
    return Advanced(values, x, rows, None, finished)


def _cluster(width: int) -> int:
    return max(cdiv(width, _THREADS * 8), 2)


def _launch(
    problem: Problem, num_clusters: int, finish: Finish | None = None, mailboxes: Mailboxes | None = None
) -> None:
    _, n, width = problem.values.shape
    cluster, threads = _cluster(width), 2 * _THREADS if finish else _THREADS
    kernel = nvrtc.load_kernel(
        SOURCE,
        "advance_streams",
        N=n,
        WIDTH=width,
        CLUSTER=cluster,
        WRITES=problem.output is not None,
        ROUTED=0 if problem.routed is None else problem.routed.shape[1],
        FLOAT_NORM=problem.norm is not None and problem.norm.dtype == torch.float32,
        FINISHES=finish is not None,
        PROJECTS=problem.sums is not None,
        OWN_READ=problem.base is not None,
        RANKS=mailboxes.peers.num_ranks if mailboxes else 1,
    )
    peers = MailboxesStruct.of(mailboxes) if mailboxes else absent(MailboxesStruct)
    kernel.launch((cluster, num_clusters), threads, 0, problem, finish or absent(Finish), peers, cluster=cluster)
