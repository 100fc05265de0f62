"""DeepSeek's experts, routed and shared, over any layout of ranks. The router is each family's own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from finback.errors import StartupError
from finback.models.step import Step
from finback.models.weight_loader import WeightLoader
from finback.parallel.exchange import Exchange, Inputs, Output, make_exchange, sum_output, sum_terms
from finback.parallel.groups import WHOLE, Group, Share
from finback_kernels.formats import SCALE_BLOCK, Format, Records, Rows
from finback_kernels.moe.experts import Experts, routed_experts, shared_expert
from finback_kernels.moe.router import Routing


class ExpertWeights(NamedTuple):
    """How a checkpoint stores one kind of expert."""

    hidden_size: int
    width: int
    limit: float
    read: Callable[[WeightLoader, str, int, int], Records]  # such as `WeightLoader.fp4`
    format: Format
    names: tuple[str, str, str] = ("w1", "w3", "w2")  # gate, up and down
    block: int = SCALE_BLOCK  # the width that a slice must be a multiple of

    def load(self, loader: WeightLoader, experts: list[str], share: Share) -> Experts:
        """Reads one slice of each named expert's width."""
        *inward, outward = self.names
        rows, columns = loader.split(share), loader.split(share, axis=1)
        names = [f"{expert}.{name}" for expert in experts for name in inward]
        gate_up = rows.each(lambda name: self.read(rows, name, self.width, self.hidden_size), names)
        names = [f"{expert}.{outward}" for expert in experts]
        down = columns.each(lambda name: self.read(columns, name, self.hidden_size, self.width), names)
        return Experts(
            loader.matrix(gate_up, self.format, len(experts), gated=True),
            loader.matrix(down, self.format, len(experts)),
            self.limit,
        )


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

    @classmethod
    def load(
        cls,
        loader: WeightLoader,
        count: int,
        num_chosen: int,
        routed: ExpertWeights,
        shared: ExpertWeights,
        quantize: bool,
    ) -> "FusedMoe":
        """Reads this rank's part of `experts.0` and on, and of `shared_experts`."""
        ranks = loader.ranks
        if count % ranks.experts.size:
            raise StartupError(
                f"the {count} experts of {loader.prefix[:-1]} cannot be split {ranks.experts.size} ways; "
                "use an --ep-size that divides them"
            )
        names = [f"experts.{index}" for index in range(count)[ranks.experts.span(count)]]
        held = routed.load(loader, names, ranks.expert_width)._replace(num_shards=ranks.experts.size)
        transport = ranks.megamoe_pool.transport(held, num_chosen) if ranks.megamoe_pool else None
        exchange = make_exchange(ranks, _HeldExperts(held, quantize), count, transport)
        splits = ranks.attention.reduces and shared.width % (shared.block * ranks.attention.size) == 0
        own = shared.load(loader, ["shared_experts"], ranks.attention.share if splits else WHOLE)
        return cls(exchange, own, splits, ranks.attention, quantize)

    def run_shared(self, x: Rows) -> Tensor:
        return shared_expert(x, self.shared, self.quantize)

    def run_routed(self, x: Rows, routing: Routing, step: Step) -> Tensor:
        return self.exchange(x, routing, step.dp)

    def combine(self, shared: Tensor, routed: Tensor) -> Output:
        if self.shared_is_split:
            return sum_output(shared, self.attention, routed)
        return Output(shared, sum_terms(routed, self.attention))
