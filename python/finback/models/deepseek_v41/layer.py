"""One layer, which is attention and experts inside hyper-connections, and the final merge of the streams."""

from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from finback.models.allocator import Allocator
from finback.models.common import Common
from finback.models.deepseek_v41.attention import Attention, Cache, Compressor, Selection
from finback.models.deepseek_v41.config import DeepseekV41Config
from finback.models.deepseek_v41.engram import Engram
from finback.models.hyper.connections import FeedForward, HyperConnection, Input
from finback.models.hyper.heads import AttentionMetadata
from finback.models.hyper.moe import Moe
from finback.models.side_stream import SideStream
from finback.models.step import Step
from finback.models.weights import Stored
from finback_kernels.mhc.streams import Streams, advance_streams
from finback_kernels.moe.router import Gate


@dataclass(frozen=True)
class Merge:
    """Reads the streams with the last sublayer's mix, for the head."""

    norm: Tensor
    eps: float

    @classmethod
    def allocate(cls, allocator: Allocator, hf_config: DeepseekV41Config) -> "Merge":
        return cls(allocator.gain("norm.weight", hf_config.hidden_size), hf_config.rms_norm_eps)

    def read(self, streams: Streams) -> Input:
        return Input.of(streams, advance_streams(streams, self.norm, self.eps, quantize=True))

    def read_weights(self, end: Input) -> Tensor:
        return end.streams.finished_mix[:, : end.streams.values.shape[1]]


@dataclass(frozen=True)
class Layer:
    engram: Engram | None
    compressor: Compressor | None
    attention_connection: HyperConnection
    attention: Attention
    feed_forward: FeedForward
    side: SideStream

    @classmethod
    def allocate(
        cls,
        allocator: Allocator,
        index: int,
        common: Common[DeepseekV41Config],
        engram: Engram | None = None,
        *,
        sees_images: bool = False,
    ) -> "Layer":
        hf_config, quantize, own = common.hf_config, common.quantize, allocator.below("attn")
        role, moe = hf_config.role(index), Moe.allocate(allocator.below("ffn"), hf_config, quantize)
        if sees_images:
            bias = allocator.float32("ffn.gate.bias_vl", hf_config.n_routed_experts, stored=Stored.BIAS)
            assert isinstance(moe.gate, Gate)
            moe = replace(moe, gate=moe.gate._replace(marked_bias=bias))
        connection = HyperConnection.allocate(allocator, "ffn", hf_config, quantize)
        return cls(
            engram=engram,
            compressor=Compressor.allocate(own, hf_config, index, quantize) if role.source == index else None,
            attention_connection=HyperConnection.allocate(allocator, "attn", hf_config, quantize),
            attention=Attention.allocate(own, hf_config, index, quantize),
            feed_forward=FeedForward(connection, moe, common.side, common.second_side, common.expert_usage),
            side=common.side,
        )

    def enter(self, streams: Streams, step: Step, cache: Cache, *, attends: bool = True) -> Input:
        """Forms the attention's input and writes the compressed cache: all that later tokens need of a late layer."""
        connection = self.attention_connection
        if self.engram is not None:
            streams = connection.peek(streams).streams
            streams = Streams(self.engram.update(streams.values, step), streams.mix)
        start = connection.read(streams) if attends else connection.peek(streams)
        if self.compressor is not None:
            self.compressor.store(start.x, step, cache)
        return start

    def attend(
        self, start: Input, metadata: AttentionMetadata, cache: Cache, selection: Selection
    ) -> tuple[Streams, Selection]:
        q, selection = self.attention.prepare(start, metadata, cache, selection, self.side)
        attend = partial(self.attention.attend, q, metadata, cache, selection)
        return self.attention_connection.around(start, self.side, attend), selection
