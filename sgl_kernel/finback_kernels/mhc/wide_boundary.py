"""Launches `wide_boundary.cu`, which takes a prefill's streams from one sublayer to the next in one pass."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from finback_kernels.formats import empty_rows
from finback_kernels.gpu import cards, nvrtc
from finback_kernels.mhc.streams import Advanced, MixWeights, Streams

SOURCE = "wide_boundary.cu"
MIN_TOKENS = 177
_NUM_STREAMS, _MIX_WIDTH, _CLUSTER = 4, 24, 8
_STEP = 64 * _CLUSTER  # columns
_MAX_ROUTED = 6
_TILES = (32, 48, 64)  # tokens; of those that need as few rounds, the smallest is the fastest


class Problem(NamedTuple):
    """The kernel's last parameter."""

    streams: Tensor
    mixes: Tensor
    norm: Tensor
    base: Tensor
    scale: Tensor
    out: Tensor
    codes: Tensor
    scales: Tensor
    new_mixes: Tensor
    num_tokens: int
    tile_size: int
    sinkhorn_steps: int
    norm_eps: float
    eps: float


class _Plan(NamedTuple):
    kernel: nvrtc.Kernel
    max_tile: int  # tokens
    shared_bytes: int
    max_clusters: int

    def num_rounds(self, num_tokens: int) -> int:
        return cdiv(num_tokens, self.max_clusters * self.max_tile)


def fits(streams: Streams, norm: Tensor, weights: MixWeights | None, *, computes_pre: bool) -> bool:
    """Registers limit the width, and shared memory the number of experts."""
    num_tokens, n, width = streams.values.shape
    return (
        weights is not None
        and (num_tokens >= MIN_TOKENS or cards.is_deterministic(norm.device))
        and (n, len(weights.base)) == (_NUM_STREAMS, _MIX_WIDTH)
        and width % _STEP == 0
        and width <= (7168 if computes_pre else 5120)
        and streams.num_routed <= _MAX_ROUTED
        and streams.values.dtype == norm.dtype == torch.bfloat16
    )


@functools.cache
def _plan(tokens: int, width: int, writes: bool, num_routed: int, computes_pre: bool) -> _Plan:
    """The stages fill shared memory."""
    stages = 3 if tokens > 32 else 4 if num_routed else 5
    term_stages = stages if num_routed <= 1 else 1 if tokens > 32 else 2
    constants = dict(WIDTH=width, TOKENS=tokens, STAGES=stages, TERM_STAGES=term_stages)
    rows = stages * _NUM_STREAMS * (tokens + 2 * _MIX_WIDTH) + term_stages * (1 + num_routed) * tokens
    shared_bytes = 128 * rows + 3072  # the rest holds the gains, bases and barriers
    kernel = nvrtc.load_kernel(
        SOURCE, "wide_boundary", **constants, WRITES=writes, ROUTED=num_routed, COMPUTES_PRE=computes_pre
    )
    return _Plan(kernel, tokens, shared_bytes, kernel.max_clusters(8 * tokens, shared_bytes, _CLUSTER))


def advance(streams: Streams, norm: Tensor, eps: float, weights: MixWeights, *, computes_pre: bool) -> Advanced:
    num_tokens, _, width = streams.values.shape
    # A thread that keeps all four streams needs twice the registers. Each size adds the blocks' sums in its own order.
    sizes = _TILES[:1] if computes_pre or cards.is_deterministic(norm.device) else _TILES
    plans = [_plan(size, width, streams.output is not None, streams.num_routed, computes_pre) for size in sizes]
    plan = min(plans, key=lambda plan: plan.num_rounds(num_tokens))
    tile = cdiv(num_tokens, plan.max_clusters * plan.num_rounds(num_tokens))
    values = None if streams.output is None else torch.empty_like(streams.values)
    x, mix = streams.values.new_empty(num_tokens, width), weights.base.new_empty(num_tokens, _MIX_WIDTH)
    rows = empty_rows(x)
    maps = [  # the kernel does not touch the stand-ins for absent tensors
        nvrtc.TensorMap(x if tensor is None else tensor.flatten(1), tile)
        for tensor in (streams.values, streams.output, streams.routed, values)
    ]
    projection = nvrtc.TensorMap(weights.projection.flatten(0, 1), 2 * _MIX_WIDTH)
    problem = Problem(
        streams=streams.values if values is None else values,
        mixes=streams.finished_mix,
        norm=norm,
        base=weights.base,
        scale=weights.scale,
        out=x,
        codes=rows.values,
        scales=rows.scales,
        new_mixes=mix,
        num_tokens=num_tokens,
        tile_size=tile,
        sinkhorn_steps=weights.sinkhorn_steps,
        norm_eps=eps,
        eps=weights.eps,
    )
    grid = (_CLUSTER, min(plan.max_clusters, cdiv(num_tokens, tile)))
    plan.kernel.launch(grid, 8 * plan.max_tile, plan.shared_bytes, *maps, projection, problem, cluster=_CLUSTER)
    return Advanced(values, x, rows, mix)
