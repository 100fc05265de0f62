"""V3.2's attention: latent attention over the tokens that each layer's own indexer selects."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from finback.models.allocator import Allocator
from finback.models.deepseek_v32.checkpoint import allocate_gain
from finback.models.deepseek_v32.config import DeepseekV32Config
from finback.models.kv_cache import LayerPool
from finback.models.quantized import Quantized
from finback.models.step import Step
from finback.models.weights import Stored
from finback.parallel.exchange import Output, sum_output
from finback.parallel.groups import Group
from finback_kernels.attention.latent_attention import LatentCache, UpProjections, latent_attention
from finback_kernels.formats import Format, Matrix, Records, Rows, hadamard
from finback_kernels.gemm.linear import linear, plain_linear
from finback_kernels.indexer.entries import Queries, Sequences, select_entries
from finback_kernels.kv_cache.latent_store import KeyWeights, store_index_keys, store_latents

KEY_NORM_EPS = 1e-6  # the reference's, whatever `rms_norm_eps` is


class Cache(NamedTuple):
    """One layer's KV cache, by slot."""

    attention: LatentCache
    index_keys: Records


def _reordered(hf_config: DeepseekV32Config, x: Tensor) -> Tensor:
    """Reorders the rows of each indexer head, so that the attention's RoPE does the indexer's.

    The indexer turns channel i with i + R / 2 among its first R. The attention turns neighbours among its last R.
    """
    width, num_turning = hf_config.index_head_dim, hf_config.qk_rope_head_dim
    heads = x.unflatten(0, (-1, width))
    pairs = heads[:, :num_turning].unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    return torch.cat([heads[:, num_turning:], pairs], 1).flatten(0, 1)


@dataclass(frozen=True)
class Indexer:
    """Its two FP8 projections are the last rows of the attention's."""

    keys: KeyWeights
    head_weights: Tensor
    count: int
    quantize: bool
    layer: int | None

    @classmethod
    def allocate(cls, allocator: Allocator, hf_config: DeepseekV32Config, quantize: bool) -> "Indexer":
        width = hf_config.index_head_dim

        def vector(name: str, stored: Stored) -> Tensor:
            target, part = allocator.empty(width, dtype=torch.float32), allocator.part(name, width, stored=stored)
            return allocator.place(target, part, convert=partial(_reordered, hf_config))

        keys = KeyWeights(
            gain=vector("k_norm.weight", Stored.GAIN),
            bias=vector("k_norm.bias", Stored.BIAS),
            basis=_reordered(hf_config, hadamard(width)).to(allocator.device, allocator.dtype),
            eps=KEY_NORM_EPS,
        )
        head_weights = allocator.values("weights_proj.weight", hf_config.index_n_heads, hf_config.hidden_size)
        return cls(keys, head_weights, hf_config.index_topk, quantize, allocator.layer)

    def select(self, x: Tensor, q: Tensor, step: Step, rope: Tensor, cache: Records) -> Tensor:
        """The slots [T, K] that each token attends to."""
        queries = Queries(q, plain_linear(x, self.head_weights), rope, self.keys.basis, Format.Q8R)
        sequences = Sequences(
            step.positions, step.req_indices, step.segment_starts, step.page_table, step.page_size, 1, step.decoding
        )
        slots = step.positions.new_empty(len(x), self.count)
        step.host.eagerly(select_entries, queries, cache, sequences, None, self.quantize, slots, step.top_k_provider)
        if step.choices is not None:
            step.choices.write_entries(self.layer, slots, 1)
        return slots


@dataclass(frozen=True)
class Attention:
    """A rank has whole heads. The latents, the indexer and the caches are replicated."""

    latents: Matrix  # the query latent, the cached latent, the rotary key, then the indexer's key
    q_norm: Tensor
    kv_norm: Tensor
    queries: Matrix  # the heads', then the indexer's
    up: UpProjections
    output: Matrix
    indexer: Indexer
    hf_config: DeepseekV32Config
    group: Group
    quantize: bool

    @classmethod
    def allocate(cls, allocator: Allocator, hf_config: DeepseekV32Config, quantize: bool) -> "Attention":
        group = allocator.ranks.attention
        rows, columns = allocator.split(group.share), allocator.split(group.share, axis=1)
        hidden, heads = hf_config.hidden_size, hf_config.num_attention_heads
        rank, latent = hf_config.q_lora_rank, hf_config.kv_lora_rank
        plain, rotary, value = hf_config.qk_nope_head_dim, hf_config.qk_rope_head_dim, hf_config.v_head_dim

        def of_indexer(name: str, num_heads: int, num_inputs: int) -> Quantized:
            weight = allocator.quantized(f"indexer.{name}", num_heads * hf_config.index_head_dim, num_inputs)
            return weight._replace(reorder=partial(_reordered, hf_config))

        latents = [
            allocator.quantized("q_a_proj", rank, hidden),
            allocator.quantized("kv_a_proj_with_mqa", latent + rotary, hidden),
        ]
        queries = rows.quantized("q_b_proj", heads * (plain + rotary), rank)
        up = rows.dequantized("kv_b_proj", heads * (plain + value), latent)
        return cls(
            latents=allocator.matrix([*latents, of_indexer("wk", 1, hidden)]),
            q_norm=allocate_gain(allocator, "q_a_layernorm", rank),
            kv_norm=allocate_gain(allocator, "kv_a_layernorm", latent),
            queries=allocator.matrix([queries, of_indexer("wq_b", hf_config.index_n_heads, rank)]),
            up=UpProjections(*up.view(-1, plain + value, latent).split([plain, value], 1)),
            output=columns.linear("o_proj", hidden, heads * value),
            indexer=Indexer.allocate(allocator.below("indexer"), hf_config, quantize),
            hf_config=hf_config,
            group=group,
            quantize=quantize,
        )

    def declare_cache(self, pool: LayerPool) -> Cache:
        hf_config, dtype = self.hf_config, self.up.keys.dtype
        latents = pool.records(Format.Q8R, hf_config.kv_lora_rank, dtype)
        rotary = pool.tensor(pool.page_size, hf_config.qk_rope_head_dim, dtype=dtype)
        return Cache(LatentCache(latents, rotary), pool.records(Format.Q8R, hf_config.index_head_dim, dtype))

    def store(self, quantized: Rows, step: Step, rope: Tensor, cache: Cache) -> Rows:
        """Writes each token's latent and index key, and returns the query latent."""
        hf_config, quantize = self.hf_config, self.quantize
        projected, index_key = _cut_off(linear(quantized, self.latents), hf_config.index_head_dim)
        store_index_keys(index_key, self.indexer.keys, rope, cache.index_keys, step.slots, quantize)
        return store_latents(
            projected, self.q_norm, self.kv_norm, rope, cache.attention, step.slots, hf_config.rms_norm_eps, quantize
        )

    def __call__(self, x: Tensor, quantized: Rows, step: Step, rope: Tensor, cache: Cache) -> Output:
        """`quantized` is the normed input `x` under Q8."""
        hf_config, quantize, latent = self.hf_config, self.quantize, self.store(quantized, step, rope, cache)
        q, index_q = _cut_off(linear(latent, self.queries), hf_config.index_n_heads * hf_config.index_head_dim)
        slots = self.indexer.select(x, index_q, step, rope, cache.index_keys)
        q = q.unflatten(1, (len(self.up.keys), -1))
        heads = latent_attention(q, rope, self.up, cache.attention, slots, hf_config.softmax_scale, quantize)
        return sum_output(linear(heads, self.output), self.group)


def _cut_off(x: Tensor, num_columns: int) -> tuple[Tensor, Tensor]:
    return x[:, :-num_columns], x[:, -num_columns:]
