"""DeepSeek's experts, routed and shared, over any layout of ranks. The router is each family's own."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

from finback.errors import StartupError
from finback.models.allocator import Allocator
from finback.models.quantized import MXFP4
from finback.models.side_stream import SideStream
from finback.models.step import Step
from finback.models.weights import Encoding
from finback.parallel.collectives import all_reduce
from finback.parallel.exchange import Dispatching, Exchange, Inputs, Output, make_exchange, sum_output, sum_terms
from finback.parallel.groups import WHOLE, Group, Share
from finback.parallel.movable import MovableExperts, holds_everywhere
from finback.parallel.placement import home_placement
from finback_kernels.formats import SCALE_BLOCK, Layout, Rows
from finback_kernels.gpu import cards
from finback_kernels.moe.experts import Experts, empty_counters, routed_experts, shared_expert
from finback_kernels.moe.router import Routing


class ExpertWeights(NamedTuple):
    """How a checkpoint stores one kind of expert."""

    hidden_size: int
    width: int
    limit: float
    encoding: Encoding
    names: tuple[str, str, str] = ("w1", "w3", "w2")  # gate, up and down
    block: int = SCALE_BLOCK  # the width that a slice must be a multiple of

    def allocate(self, allocator: Allocator, experts: list[str], share: Share) -> Experts:
        """One slice of each named expert's width."""
        *inward, outward = self.names
        rows, columns = (allocator.encoded(self.encoding).split(share, axis) for axis in (0, 1))
        gate_up = [
            rows.quantized(f"{each}.{name}", self.width, self.hidden_size) for each in experts for name in inward
        ]
        down = [columns.quantized(f"{each}.{outward}", self.hidden_size, self.width) for each in experts]
        count = len(experts)
        return Experts(allocator.matrix(gate_up, count, gated=True), allocator.matrix(down, count), self.limit)


@dataclass(frozen=True)
class _HeldExperts:
    experts: Experts
    quantize: bool

    def __call__(self, inputs: Inputs, routing: Routing) -> Tensor:
        return routed_experts(Rows(*inputs), routing, self.experts, self.quantize)


@dataclass(frozen=True)
class FusedMoe:
    """`run_shared` makes no collective, so it may run on a side stream beside `run_routed`; `combine` takes both."""

    exchange: Exchange
    shared: Experts
    shared_is_split: bool  # over the attention group; one that is too narrow is whole on every rank
    attention: Group
    quantize: bool
    movable: MovableExperts | None = None
    layer: int | None = None

    @classmethod
    def allocate(
        cls,
        allocator: Allocator,
        count: int,
        num_chosen: int,
        routed: ExpertWeights,
        shared: ExpertWeights,
        quantize: bool,
    ) -> "FusedMoe":
        """This rank's part of `experts.0` and on, and of `shared_experts`."""
        ranks = allocator.ranks
        num_redundant = allocator.num_redundant_experts
        if num_redundant is None and count % ranks.experts.size:
            raise StartupError(
                f"the {count} experts of {allocator.prefix[:-1]} cannot be split {ranks.experts.size} ways; "
                "use an --ep-size that divides them"
            )
        home = home_placement(count, num_redundant or 0, ranks.experts.size)
        if num_redundant is not None:
            allocator = replace(allocator, agree=partial(holds_everywhere, ranks.replica, allocator.device))
        names = [f"experts.{index}" for index in home[ranks.experts.number]]
        pool, sizes = ranks.megamoe_pool, (len(names), num_chosen, routed.hidden_size, routed.width)
        layout = Layout.MEGA if pool and routed.encoding == MXFP4 and pool.reserve_deep_gemm(*sizes) else None
        held = routed.allocate(replace(allocator, layout=layout), names, ranks.expert_width)
        held = held._replace(num_shards=ranks.experts.size)
        movable = None
        if num_redundant is not None:
            movable = MovableExperts.create(allocator.prefix[:-1], allocator.layer, home, held, ranks)
            allocator.slots.movable.append(movable)
        transport = pool.transport(held, num_chosen) if pool else None
        local = _HeldExperts(held._replace(workspace=empty_counters(len(names), allocator.device)), quantize)
        exchange = make_exchange(ranks, local, home.size, transport)
        splits = ranks.attention.reduces and shared.width % (shared.block * ranks.attention.size) == 0
        own = shared.allocate(allocator, ["shared_experts"], ranks.attention.share if splits else WHOLE)
        return cls(exchange, own, splits, ranks.attention, quantize, movable, allocator.layer)

    def run_shared(self, x: Rows) -> Tensor:
        return shared_expert(x, self.shared, self.quantize)

    def run_routed(self, x: Rows, routing: Routing, step: Step, side: SideStream) -> Tensor:
        """`side` has been forked."""

        def between_segments(function: Callable[..., None], *args: Tensor) -> None:
            with side.pause():
                step.host.between_segments(function, *args)

        if step.choices is not None:
            step.choices.write_experts(self.layer, routing.experts)
        if self.movable is not None:
            routing = self.movable.place(routing)
        return self.exchange(x, routing, step.dp, between_segments)

    def combine(self, shared: Tensor, routed: Tensor) -> Output:
        if self.shared_is_split and isinstance(self.exchange, Dispatching) and cards.is_deterministic(shared.device):
            shared = all_reduce(shared, self.attention)  # apart, since a row's place decides which rank has its terms
        elif self.shared_is_split:
            return sum_output(shared, self.attention, routed)
        return Output(shared, sum_terms(routed, self.attention))
