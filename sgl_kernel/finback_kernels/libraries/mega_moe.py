"""DeepGEMM's MegaMoE, which dispatches, runs both GEMMs and combines in one kernel. Every rank must make each call."""

from typing import NamedTuple

from torch import Tensor

from finback_kernels.exchange.choices import sum_choices
from finback_kernels.exchange.peers import Peers, exchanged_results
from finback_kernels.formats import Rows
from finback_kernels.moe.experts import Experts
from finback_kernels.moe.router import Routing
from finback_kernels.op import op


class Geometry(NamedTuple):
    """What lays a buffer out, in the order of the library's arguments."""

    num_experts: int  # of all ranks
    max_tokens: int  # of one rank in one call
    num_chosen: int
    hidden_size: int
    width: int


class MegaBuffer(NamedTuple):
    peers: Peers
    memory: Tensor  # symmetric bytes, zero at first
    addresses: tuple[int, ...]  # of each rank's memory, as this rank maps it
    geometry: Geometry


@op
def mega_moe(
    x: Rows, routing: Routing, experts: Experts, buffer: MegaBuffer, all_tokens: int, quantize: bool
) -> Tensor:
    """Each row's sum [T, D] over its experts, of which rank r holds the r-th share, in `Layout.MEGA`.

    `all_tokens` is the sum of the ranks' T, and only chooses tiles. A row with no expert gives zeros.
    """
    results = exchanged_results(x, routing, experts, buffer.peers, quantize)
    return sum_choices.twin(results, None, routing.experts, 0, buffer.geometry.num_experts)
