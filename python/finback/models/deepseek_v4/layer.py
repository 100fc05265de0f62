"""One layer and the final merge of the streams. Both load from any prefix, so that draft layers are the same code."""

from dataclasses import dataclass

from torch import Tensor

from finback.models.common import Common
from finback.models.deepseek_v4.attention import Attention, LayerCache
from finback.models.deepseek_v4.geometry import Geometry, Role
from finback.models.hyper.connections import Connection, FeedForward, Input
from finback.models.hyper.heads import Lookups
from finback.models.hyper.moe import Moe
from finback.models.hyper.shell import unmixed
from finback.models.side_stream import SideStream
from finback.models.tensors import Tensors
from finback.models.weights import Stored
from finback_kernels.mhc.post_pre import hc_post_pre, pre_weights
from finback_kernels.mhc.streams import MixWeights, Streams, split_projection


class OwnConnection(Connection):
    """V4.1 reads the streams with the previous sublayer's mix, and V4 with this one's."""

    def read(self, streams: Streams) -> Input:
        advanced = hc_post_pre(streams, self.weights, self.norm, self.eps, self.quantize)
        return Input.of(unmixed(streams.values), advanced)

    def read_weights(self, start: Input) -> Tensor:
        return pre_weights(start.streams.values, self.weights, self.eps)


def load_merge(tensors: Tensors, geometry: Geometry) -> OwnConnection:
    """`hc_head_*` and `norm`: a connection that only reads. It gives the final streams and the head's input."""
    n, hidden = geometry.hc_mult, geometry.hidden_size
    weights = MixWeights(
        projection=split_projection(tensors.float32("hc_head_fn", n, n * hidden), tensors.dtype),
        base=tensors.float32("hc_head_base", n),
        scale=tensors.float32("hc_head_scale", 1, stored=Stored.GAIN),
        sinkhorn_steps=0,
        eps=geometry.hc_eps,
    )
    return OwnConnection(tensors.gain("norm.weight", hidden), weights, geometry.rms_norm_eps, quantize=True)


@dataclass(frozen=True)
class Layer:
    """A layer is `feed_forward(attend(enter(streams)))`. Its output is written by whatever reads the streams next."""

    attention_connection: OwnConnection
    attention: Attention
    feed_forward: FeedForward
    side: SideStream

    @classmethod
    def load(cls, tensors: Tensors, role: Role, common: Common[Geometry]) -> "Layer":
        geometry, quantize = common.geometry, common.quantize
        connection = OwnConnection.load(tensors, "ffn", geometry, quantize)
        moe = Moe.load(tensors.below("ffn"), geometry, quantize, hashed=role.hashed)
        return cls(
            attention_connection=OwnConnection.load(tensors, "attn", geometry, quantize),
            attention=Attention.load(tensors.below("attn"), geometry, role.ratio, quantize),
            feed_forward=FeedForward(connection, moe, common.side, common.expert_usage),
            side=common.side,
        )

    def enter(self, streams: Streams) -> Input:
        """The result's streams are those that leave the layer below."""
        return self.attention_connection.read(streams)

    def attend(self, start: Input, lookups: Lookups, cache: LayerCache) -> Streams:
        q, entries = self.attention.prepare(start, lookups, cache, self.side)
        self.side.fork()
        output = self.attention.heads.attend(q, lookups, cache.window, entries)
        with self.side.join():
            mix = self.attention_connection.mix(start)
        return Streams(start.streams.values, mix, output)
