"""One layer and the final merge of the streams. Both take any prefix, so that draft layers are the same code."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from finback.models.allocator import Allocator
from finback.models.common import Common
from finback.models.deepseek_v4.attention import Attention, LayerCache
from finback.models.deepseek_v4.config import DeepseekV4Config, Role
from finback.models.hyper.connections import FeedForward, HyperConnection, Input, allocate_projection
from finback.models.hyper.heads import AttentionMetadata
from finback.models.hyper.moe import Moe
from finback.models.hyper.shell import unmixed
from finback.models.side_stream import SideStream
from finback.models.weights import Stored
from finback_kernels.mhc.post_pre import hc_post_pre, pre_weights
from finback_kernels.mhc.streams import MixWeights, Streams


class OwnConnection(HyperConnection):
    """V4.1 reads the streams with the previous sublayer's mix, and V4 with this one's."""

    def read(self, streams: Streams) -> Input:
        advanced = hc_post_pre(streams, self.weights, self.norm, self.eps, self.quantize)
        return Input.of(unmixed(streams.values), advanced)

    def read_weights(self, start: Input) -> Tensor:
        return pre_weights(start.streams.values, self.weights, self.eps)


def allocate_merge(allocator: Allocator, hf_config: DeepseekV4Config) -> OwnConnection:
    """`hc_head_*` and `norm`: a connection that only reads. It gives the final streams and the head's input."""
    n, hidden = hf_config.hc_mult, hf_config.hidden_size
    weights = MixWeights(
        projection=allocate_projection(allocator, "hc_head_fn", n, n * hidden),
        base=allocator.float32("hc_head_base", n),
        scale=allocator.float32("hc_head_scale", 1, stored=Stored.GAIN),
        sinkhorn_steps=0,
        eps=hf_config.hc_eps,
    )
    return OwnConnection(allocator.gain("norm.weight", hidden), weights, hf_config.rms_norm_eps, quantize=True)


@dataclass(frozen=True)
class Layer:
    """A layer is `feed_forward(attend(enter(streams)))`. Its output is written by whatever reads the streams next."""

    attention_connection: OwnConnection
    attention: Attention
    feed_forward: FeedForward
    side: SideStream

    @classmethod
    def allocate(cls, allocator: Allocator, role: Role, common: Common[DeepseekV4Config]) -> "Layer":
        hf_config, quantize = common.hf_config, common.quantize
        connection = OwnConnection.allocate(allocator, "ffn", hf_config, quantize)
        moe = Moe.allocate(allocator.below("ffn"), hf_config, quantize, hashed=role.hashed)
        return cls(
            attention_connection=OwnConnection.allocate(allocator, "attn", hf_config, quantize),
            attention=Attention.allocate(allocator.below("attn"), hf_config, role.ratio, quantize),
            feed_forward=FeedForward(connection, moe, common.side, common.second_side, common.expert_usage),
            side=common.side,
        )

    def enter(self, streams: Streams) -> Input:
        """The result's streams are those that leave the layer below."""
        return self.attention_connection.read(streams)

    def attend(self, start: Input, metadata: AttentionMetadata, cache: LayerCache) -> Streams:
        q, entries = self.attention.prepare(start, metadata, cache, self.side)
        attend = partial(self.attention.attend, q, metadata, cache.window, entries)
        return self.attention_connection.around(start, self.side, attend)
