"""Launches the expert exchange of `exchange.cuh`."""

import triton
import triton.language as tl
from torch import Tensor

from finback_kernels.exchange import dispatch
from finback_kernels.exchange.peers import RecvBuffers
from finback_kernels.formats import Layout, Rows, empty_rows
from finback_kernels.gemm import tiled_gemm_structs as structs
from finback_kernels.gemm.linear_gpu import quantize_row
from finback_kernels.gemm.scaled_gemm import Sources, scaled_gemm
from finback_kernels.gemm.tiled_gemm import tiled_gemm
from finback_kernels.gemm.tilings import Lists, choose_tiling
from finback_kernels.gpu.common import launch_options, pdl_wait_and_trigger
from finback_kernels.moe.experts import Experts
from finback_kernels.moe.router import Routing


@triton.jit(do_not_specialize=["capacity"])
def quantize_listed_kernel(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    capacity: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Only one pair in R has an expert here, so programs follow the experts' lists."""
    pdl_wait_and_trigger()
    expert = tl.program_id(1)
    for place in range(tl.program_id(0), tl.load(counts + expert), tl.num_programs(0)):
        quantize_row(x, values, scales, tl.load(pairs + expert * capacity + place), WIDTH, BLOCK)


def exchange_experts(x: Rows, routing: Routing, experts: Experts, recv: RecvBuffers, max_tokens: int) -> None:
    peers, num_local, width = recv.peers, len(recv.counts), experts.down.num_inputs
    assert experts.gate_up.layout is experts.down.layout in (Layout.TILES, Layout.BLOCKS)
    assert len(x.values) <= max_tokens <= len(recv.results) and len(routing.counts) == peers.num_ranks * num_local
    capacity = peers.num_ranks * max_tokens
    lists = Lists(recv.counts, recv.pairs, recv.factors[:capacity], peers.num_ranks)
    exchange = structs.Exchange(
        peers=structs.Peers.of(peers),
        counters=recv.counters,
        arrived=recv.arrived,
        finished=recv.finished,
        x=x.values,
        x_scales=x.scales,
        experts=routing.experts,
        weights=routing.weights,
        counts=routing.counts,
        pairs=routing.pairs,
        num_tokens=len(x.values),
        max_tokens=max_tokens,
    )

    hidden = recv.results.new_empty(lists.factors.numel(), width)
    if experts.down.layout is Layout.BLOCKS:
        dispatch.dispatch(exchange, recv)
        scaled_gemm(recv.rows, experts.gate_up, hidden, lists, experts.limit)
        sources = Sources(peers.distances, max_tokens * lists.factors.shape[1])
        scaled_gemm(_quantize_listed(hidden, recv, capacity), experts.down, recv.results, lists, None, sources)
        dispatch.finish(exchange, recv)
        return
    up, down = (
        choose_tiling(weight, capacity, lists, gated, aside=False)._replace(split=1)
        for weight, gated in ((experts.gate_up, True), (experts.down, False))
    )
    tiled_gemm(recv.rows, experts.gate_up, hidden, up, lists, experts.limit, exchange=exchange)
    rows = hidden if down.quantizes(experts.down) else _quantize_listed(hidden, recv, capacity)
    tiled_gemm(rows, experts.down, recv.results, down, lists, exchange=exchange)


def _quantize_listed(hidden: Tensor, recv: RecvBuffers, capacity: int) -> Rows:
    rows, width, num_local = empty_rows(hidden), hidden.shape[1], len(recv.counts)
    grid = (min(triton.cdiv(2 * len(hidden), recv.peers.num_ranks * num_local), capacity, 256), num_local)
    block = triton.next_power_of_2(width)
    quantize_listed_kernel[grid](hidden, *rows, recv.counts, recv.pairs, capacity, width, block, **launch_options())
    return rows
