"""Hyper-connections as in DeepSeek-V4, where a sublayer reads the streams with weights of its own."""

from torch import Tensor

from finback_kernels.elementwise.norm import rms, rms_norm
from finback_kernels.gemm.linear import quantize_rows
from finback_kernels.mhc.streams import Advanced, MixWeights, Streams, advance_streams
from finback_kernels.op import op


def pre_weights(values: Tensor, weights: MixWeights, eps: float) -> Tensor:
    """The float32 weights [T, n] that read the streams [T, n, D]."""
    n = values.shape[1]
    logits = rms(values.flatten(1), eps) @ weights.projection[:, :n].float().sum(0).T
    return (weights.scale[0] * logits + weights.base[:n]).sigmoid() + weights.eps


@op
def hc_post_pre(streams: Streams, weights: MixWeights, norm: Tensor, eps: float, quantize: bool) -> Advanced:
    """Like `advance_streams`, but reads with the first n coefficients that `weights` give for the written streams.

    `weights` may end there. If it is whole, a kernel may return the whole mix too. `streams.mix` is used only if an
    output is pending.
    """
    written = None if streams.output is None else advance_streams.twin(streams, norm, eps, False).values
    values = streams.values if written is None else written
    x = rms_norm.twin(
        (pre_weights(values, weights, eps)[..., None] * values.float()).sum(1).to(values.dtype), norm, eps
    )
    return Advanced(written, x, quantize_rows.twin(x, quantize))
