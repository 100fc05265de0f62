"""Launches `advance_streams.cu`."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from finback_kernels.exchange.all_reduce_gpu import MailboxesStruct
from finback_kernels.gemm.linear_gpu import empty_rows
from finback_kernels.gpu import nvrtc
from finback_kernels.gpu.arguments import Argument, Pointer, absent
from finback_kernels.mhc.streams import Advanced, MixSums, MixWeights, Streams

SOURCE = "advance_streams.cu"
_THREADS = 128  # of eight columns each
_MAX_CLUSTER = 8
_GROUP, _PARTS = 8, 8  # so many tokens are projected together, by so many clusters
_MAX_TOKENS = 256
_MAX_PROJECTED_TOKENS = 16
_MAX_PROJECTED_STREAMS = 4


class Problem(NamedTuple):
    """The kernel's first parameter."""

    values: Tensor
    mixes: Tensor
    output: Pointer
    routed: Pointer
    norm: Tensor
    projection: Pointer
    new_values: Pointer
    out: Tensor
    codes: Tensor
    scales: Tensor
    finished: Pointer
    sums: Pointer
    num_tokens: int
    eps: float


class Finish(NamedTuple):
    """Its second, `MixWeights` in `mix_sums.cuh`: what turns sums into a mix."""

    base: Tensor
    scale: Tensor
    sinkhorn_steps: int
    eps: float
    norm_eps: float


def fits(streams: Streams, norm: Tensor, weights: MixWeights | None) -> bool:
    num_tokens, _, width = streams.values.shape
    return num_tokens <= _MAX_TOKENS and width <= _MAX_CLUSTER * _THREADS * 8


def reduces(streams: Streams) -> bool:
    """Whether the launch can also do the all-reduce that is pending."""
    return (
        streams.output is not None and streams.mailboxes is not None and streams.mailboxes.is_one_shot(streams.output)
    )


def advance(streams: Streams, norm: Tensor, eps: float, weights: MixWeights | None) -> Advanced:
    num_tokens, n, width = streams.values.shape
    values = None if streams.output is None else torch.empty_like(streams.values)
    x = streams.values.new_empty(num_tokens, width)
    rows, cluster = empty_rows(x), max(cdiv(width, _THREADS * 8), 2)

    mix, finished = streams.mix, None
    finish: Argument = absent(Finish)
    if isinstance(mix, MixSums):
        finish = Finish(
            base=mix.weights.base,
            scale=mix.weights.scale,
            sinkhorn_steps=mix.weights.sinkhorn_steps,
            eps=mix.weights.eps,
            norm_eps=mix.norm_eps,
        )
        mix = mix.parts
        finished = mix.new_empty(num_tokens, n * (n + 2))

    sums, projection, num_clusters = None, None, num_tokens
    if weights is not None and num_tokens <= _MAX_PROJECTED_TOKENS and n <= _MAX_PROJECTED_STREAMS:
        sums = MixSums(mix.new_empty(num_tokens, n * (n + 2) + 1, _PARTS), weights, float(eps))
        projection, num_clusters = weights.projection, num_tokens + cdiv(num_tokens, _GROUP) * _PARTS

    kernel = nvrtc.load_kernel(
        SOURCE,
        "advance_streams",
        N=n,
        WIDTH=width,
        CLUSTER=cluster,
        WRITES=values is not None,
        ROUTED=streams.num_routed,
        FLOAT_NORM=norm.dtype == torch.float32,
        FINISHES=finished is not None,
        PROJECTS=sums is not None,
        RANKS=1 if streams.mailboxes is None else streams.mailboxes.peers.num_ranks,
    )
    problem = Problem(
        values=streams.values,
        mixes=mix,
        output=streams.output,
        routed=streams.routed,
        norm=norm,
        projection=projection,
        new_values=values,
        out=x,
        codes=rows.values,
        scales=rows.scales,
        finished=finished,
        sums=None if sums is None else sums.parts,
        num_tokens=num_tokens,
        eps=eps,
    )
    mailboxes = absent(MailboxesStruct) if streams.mailboxes is None else MailboxesStruct.of(streams.mailboxes)
    kernel.launch((cluster, num_clusters), _THREADS, 0, problem, finish, mailboxes, cluster=cluster)
    return Advanced(values, x, rows, sums, finished)
