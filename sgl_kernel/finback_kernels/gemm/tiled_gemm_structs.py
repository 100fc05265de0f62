"""The parameters of `tiled_gemm.cu`. The headers say what each field holds."""

from typing import NamedTuple

from torch import Tensor

from finback_kernels.exchange import peers as exchange
from finback_kernels.formats import Matrix, Rows
from finback_kernels.gemm.tilings import Lists, Tiling
from finback_kernels.gpu.arguments import Pointer


class Problem(NamedTuple):
    """In `gemm_problem.cuh`. The other kernels on the same tiles take it too."""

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

    @classmethod
    def of(
        cls, x: Rows | Tensor, weight: Matrix, out: Tensor, lists: Lists | None = None, limit: float | None = None
    ) -> "Problem":
        """See `gemm.linear_gpu.gemm`. It has no ring yet."""
        num_tokens, num_chosen = (len(out), 1) if lists is None else lists.factors.shape
        batch, num_units, num_records, _ = weight.data.shape
        return cls(
            weights=weight.data,
            weight_scales=weight.scales,
            shifts=weight.shifts,
            x=x if isinstance(x, Tensor) else x.values,
            x_scales=None if isinstance(x, Tensor) else x.scales,
            out=out,
            counts=lists.counts if lists else None,
            pairs=lists.pairs if lists else None,
            factors=lists.factors if lists else None,
            num_tokens=num_tokens,
            batch=batch,
            num_units=num_units,
            num_inputs=weight.num_inputs,
            width=out.shape[-1] // (batch if lists is None else 1),
            num_chosen=num_chosen,
            shift_span=0 if weight.shifts is None else (num_records // weight.shifts.shape[2]).bit_length() - 1,
            stages=0,
            once=False,
            holds=False,
            ahead=0,
            settled=lists is not None and lists.settled,
            limit=limit or 0.0,
        )

    def tiled(self, tiling: Tiling) -> "Problem":
        return self._replace(stages=tiling.stages, once=tiling.once, holds=tiling.holds, ahead=tiling.ahead)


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
