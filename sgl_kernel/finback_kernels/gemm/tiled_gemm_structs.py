"""The parameters of `tiled_gemm.cu`. The headers say what each field holds."""

from typing import NamedTuple

from torch import Tensor

from finback_kernels.exchange import peers as exchange
from finback_kernels.gpu.arguments import Pointer


class Problem(NamedTuple):
    """In `gemm_schedule.cuh`."""

    weights: Tensor
    weight_scales: Tensor
    shifts: Pointer
    x: Tensor
    x_scales: Pointer
    out: Tensor
    counts: Pointer
    pairs: Pointer
    factors: Pointer
    num_tokens: int
    batch: int
    num_units: int
    num_inputs: int
    width: int
    num_chosen: int
    shift_span: int
    stages: int
    once: bool
    holds: bool
    ahead: int
    settled: bool
    limit: float


class Window(NamedTuple):
    """In `gemm_inputs.cuh`."""

    query_gain: Tensor
    gain: Tensor
    rope: Tensor
    codes: Tensor
    scales: Tensor
    slots: Tensor
    width: int
    num_angles: int
    eps: float


class Peers(NamedTuple):
    """In `exchange/peers.cuh`. `all_reduce.cu` takes it too."""

    distances: Tensor
    rank: int
    num_ranks: int
    timeout: float

    @classmethod
    def of(cls, peers: exchange.Peers) -> "Peers":
        return cls(distances=peers.distances, rank=peers.rank, num_ranks=peers.num_ranks, timeout=peers.timeout)


class Exchange(NamedTuple):
    """In `exchange/exchange.cuh`."""

    peers: Peers
    counters: Tensor
    arrived: Tensor
    finished: Tensor
    x: Tensor
    x_scales: Tensor
    experts: Tensor
    weights: Tensor
    counts: Tensor
    pairs: Tensor
    num_tokens: int
    max_tokens: int
