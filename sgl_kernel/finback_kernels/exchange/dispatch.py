"""Launches `dispatch.cu`, which gives MegaMoE to experts that are not in tiles."""

from typing import NamedTuple

from torch import Tensor
from triton import cdiv

from finback_kernels.exchange import peers
from finback_kernels.gemm.tiled_gemm_structs import Exchange
from finback_kernels.gpu import nvrtc

SOURCE = "dispatch.cu"
_WARPS = 8
_BLOCKS_PER_SM = 2
_PAIRS_PER_WARP = 8  # as in a ticket of `dispatch_tokens`


class RecvBuffers(NamedTuple):
    """In `exchange.cuh`."""

    x: Tensor
    x_scales: Tensor
    counts: Tensor
    pairs: Tensor
    factors: Tensor
    num_experts: int
    num_inputs: int
    num_chosen: int

    @classmethod
    def of(cls, recv: peers.RecvBuffers) -> "RecvBuffers":
        return cls(
            x=recv.rows.values,
            x_scales=recv.rows.scales,
            counts=recv.counts,
            pairs=recv.pairs,
            factors=recv.factors,
            num_experts=len(recv.counts),
            num_inputs=recv.rows.values.shape[1],
            num_chosen=recv.factors.shape[1],
        )


def dispatch(exchange: Exchange, recv: peers.RecvBuffers) -> None:
    """A warp for each ticket, as far as the GPU holds them."""
    num_tickets = 2 * len(exchange.counts) + exchange.experts.numel() // _PAIRS_PER_WARP
    num_blocks = min(cdiv(num_tickets, _WARPS), _BLOCKS_PER_SM * nvrtc.num_sms(recv.counts.device))
    kernel = nvrtc.load_kernel(SOURCE, "dispatch", THREADS=32 * _WARPS)
    kernel.launch((num_blocks,), 32 * _WARPS, 0, exchange, RecvBuffers.of(recv))


def finish(exchange: Exchange, recv: peers.RecvBuffers) -> None:
    nvrtc.load_kernel(SOURCE, "finish", THREADS=32 * _WARPS).launch((1,), 32, 0, exchange, RecvBuffers.of(recv))
