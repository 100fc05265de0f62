"""One layer. A plain residual is a hyper-connection with one stream and a mix of ones, so it shares that op."""

from dataclasses import dataclass

import torch
from torch import Tensor

from finback.models.common import Common
from finback.models.deepseek_v32.attention import Attention, Cache
from finback.models.deepseek_v32.checkpoint import read_gain
from finback.models.deepseek_v32.feed_forward import Dense, Moe
from finback.models.deepseek_v32.geometry import Geometry
from finback.models.step import Step
from finback.models.tensors import Tensors
from finback_kernels.formats import Rows
from finback_kernels.mhc.streams import Streams, advance_streams


def start_residual(x: Tensor) -> Streams:
    """What a first layer takes, from contiguous `x` [T, D]."""
    return Streams(x[:, None], x.new_ones(len(x), 3, dtype=torch.float32))


def finish_residual(residual: Streams, norm: Tensor, eps: float) -> Tensor:
    """The normed state [T, D] after a last layer."""
    return advance_streams(residual, norm, eps, quantize=True).x


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    attention: Attention
    mlp_norm: Tensor
    mlp: Dense | Moe
    eps: float
    quantize: bool

    @classmethod
    def load(cls, tensors: Tensors, index: int, common: Common[Geometry]) -> "Layer":
        """Reads the layer below `tensors`' prefix. `index` only says whether it is dense."""
        geometry, quantize = common.geometry, common.quantize
        dense, hidden = index < geometry.first_k_dense_replace, geometry.hidden_size
        return cls(
            attention_norm=read_gain(tensors, "input_layernorm", hidden),
            attention=Attention.load(tensors.below("self_attn"), geometry, quantize),
            mlp_norm=read_gain(tensors, "post_attention_layernorm", hidden),
            mlp=Dense.load(tensors, geometry, quantize) if dense else Moe.load(tensors, common),
            eps=geometry.rms_norm_eps,
            quantize=quantize,
        )

    def __call__(self, residual: Streams, step: Step, rope: Tensor, cache: Cache) -> Streams:
        values, x, rows = self._read(residual, self.attention_norm)
        residual = Streams(values, residual.mix, self.attention(x, rows, step, rope, cache))
        values, x, rows = self._read(residual, self.mlp_norm)
        return Streams(values, residual.mix, *self.mlp(x, rows, step))

    def store(self, residual: Streams, step: Step, rope: Tensor, cache: Cache) -> None:
        """Writes the layer's cache rows and computes nothing else."""
        self.attention.store(self._read(residual, self.attention_norm)[2], step, rope, cache)

    def _read(self, residual: Streams, norm: Tensor) -> tuple[Tensor, Tensor, Rows]:
        values, x, rows, *_ = advance_streams(residual, norm, self.eps, self.quantize)
        return residual.values if values is None else values, x, rows
