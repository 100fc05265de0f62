"""A sublayer's place among the streams: its hyper-connection, and the experts inside one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

from torch import Tensor

from finback.models.allocator import Allocator
from finback.models.hyper.config import HyperConfig
from finback.models.hyper.moe import Moe
from finback.models.side_stream import SideStream
from finback.models.step import Step
from finback.models.weights import Stored
from finback.parallel.exchange import Output
from finback_kernels.formats import Rows
from finback_kernels.mhc.streams import (
    Advanced,
    MixSums,
    MixWeights,
    Streams,
    advance_streams,
    mix_coefficients,
    split_projection,
)


class Input(NamedTuple):
    """The start of a sublayer."""

    streams: Streams  # with nothing pending
    x: Tensor  # [T, D], normed
    quantized: Rows  # the same under Q8
    mix: Tensor | MixSums | None = None  # the sublayer's own, if it came with the input

    @classmethod
    def of(cls, streams: Streams, advanced: Advanced) -> "Input":
        """From the streams that an op advanced, and its results."""
        values = streams.values if advanced.values is None else advanced.values
        mix = streams.mix if advanced.finished is None else advanced.finished
        return cls(Streams(values, mix), advanced.x, advanced.rows, advanced.mix)


def allocate_projection(allocator: Allocator, name: str, *shape: int) -> Tensor:
    """For `MixWeights`, in its two terms."""
    terms, part = allocator.empty(2, *shape), allocator.part(name, *shape)
    return allocator.place(terms, part, convert=lambda weight: split_projection(weight.float(), terms.dtype))


@dataclass(frozen=True)
class HyperConnection:
    """A sublayer's input norm and hyper-connection weights."""

    norm: Tensor
    weights: MixWeights
    eps: float
    quantize: bool

    @classmethod
    def allocate(cls, allocator: Allocator, name: str, hf_config: HyperConfig, quantize: bool) -> Self:
        n, hidden = hf_config.hc_mult, hf_config.hidden_size
        weights = MixWeights(
            projection=allocate_projection(allocator, f"hc_{name}_fn", n * (n + 2), n * hidden),
            base=allocator.float32(f"hc_{name}_base", n * (n + 2)),
            scale=allocator.float32(f"hc_{name}_scale", 3, stored=Stored.GAIN),
            sinkhorn_steps=hf_config.hc_sinkhorn_iters,
            eps=hf_config.hc_eps,
        )
        return cls(allocator.gain(f"{name}_norm.weight", hidden), weights, hf_config.rms_norm_eps, quantize)

    def read(self, streams: Streams) -> Input:
        return Input.of(streams, advance_streams(streams, self.norm, self.eps, self.quantize, self.weights))

    def peek(self, streams: Streams) -> Input:
        """As `read`, where the sublayer will not run on this input and so needs no mix."""
        return Input.of(streams, advance_streams(streams, self.norm, self.eps, self.quantize))

    def mix(self, start: Input) -> Tensor | MixSums:
        return mix_coefficients(start.streams.values, self.weights, self.eps) if start.mix is None else start.mix

    def around(self, start: Input, side: SideStream, sublayer: Callable[[], Output]) -> Streams:
        """Runs the sublayer. Its mix is first needed when its output is written, so a missing one runs beside it."""
        if start.mix is not None:
            return Streams(start.streams.values, start.mix, *sublayer())
        side.fork()
        output = sublayer()
        with side.join():
            return Streams(start.streams.values, self.mix(start), *output)


@dataclass(frozen=True)
class FeedForward:
    """The experts inside their hyper-connection. The shared one runs beside them, as does a missing mix."""

    connection: HyperConnection
    moe: Moe
    side: SideStream
    second_side: SideStream
    expert_usage: Tensor

    def __call__(self, streams: Streams, step: Step) -> Streams:
        start, experts = self.connection.read(streams), self.moe.experts
        self.side.fork()
        routed = experts.run_routed(start.quantized, self.moe.route(start.x, step, self.expert_usage), step, self.side)
        with self.side.join():
            mix, shared = self._run_aside(start)
        return Streams(start.streams.values, mix, *experts.combine(shared, routed))

    def _run_aside(self, start: Input) -> tuple[Tensor | MixSums, Tensor]:
        """The mix and the shared expert. Whichever starts after the routed experts finds the multiprocessors full."""
        experts = self.moe.experts
        if start.mix is not None or experts.shared_is_split:  # a slice is short, and would only slow the router
            return self.connection.mix(start), experts.run_shared(start.quantized)
        self.second_side.fork()
        shared = experts.run_shared(start.quantized)
        with self.second_side.join():
            return self.connection.mix(start), shared
