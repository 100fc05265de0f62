"""One layer. A plain residual is a hyper-connection with one stream and a mix of ones, so it shares that op."""

from dataclasses import dataclass

import torch
from torch import Tensor

from finback.models.allocator import Allocator
from finback.models.common import Common
from finback.models.deepseek_v32.attention import Attention, Cache
from finback.models.deepseek_v32.checkpoint import allocate_gain
from finback.models.deepseek_v32.config import DeepseekV32Config
from finback.models.deepseek_v32.feed_forward import Dense, Moe
from finback.models.step import Step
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
    def allocate(cls, allocator: Allocator, index: int, common: Common[DeepseekV32Config]) -> "Layer":
        """The layer below the allocator's prefix. `index` only says whether it is dense."""
        hf_config, quantize = common.hf_config, common.quantize
        dense, hidden = index < hf_config.first_k_dense_replace, hf_config.hidden_size
        return cls(
            attention_norm=allocate_gain(allocator, "input_layernorm", hidden),
            attention=Attention.allocate(allocator.below("self_attn"), hf_config, quantize),
            mlp_norm=allocate_gain(allocator, "post_attention_layernorm", hidden),
            mlp=Dense.allocate(allocator, hf_config, quantize) if dense else Moe.allocate(allocator, common),
            eps=hf_config.rms_norm_eps,
            quantize=quantize,
        )

    def __call__(self, residual: Streams, step: Step, rope: Tensor, cache: Cache) -> Streams:
        values, x, quantized = self._read(residual, self.attention_norm)
        residual = Streams(values, residual.mix, *self.attention(x, quantized, step, rope, cache))
        values, x, quantized = self._read(residual, self.mlp_norm)
        return Streams(values, residual.mix, *self.mlp(x, quantized, step))

    def store(self, residual: Streams, step: Step, rope: Tensor, cache: Cache) -> None:
        """Writes the layer's KV cache and computes nothing else."""
        self.attention.store(self._read(residual, self.attention_norm)[2], step, rope, cache)

    def written(self, residual: Streams) -> Tensor:
        """The residual [T, D] with its pending output added."""
        return self._read(residual, self.mlp_norm)[0][:, 0]

    def _read(self, residual: Streams, norm: Tensor) -> tuple[Tensor, Tensor, Rows]:
        values, x, quantized, *_ = advance_streams(residual, norm, self.eps, self.quantize)
        return residual.values if values is None else values, x, quantized
