"""V3.2's attention: latent attention over the tokens that each layer's own indexer selects."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from finback.models.deepseek_v32.checkpoint import Fp8Reader, read_gain
from finback.models.deepseek_v32.geometry import Geometry
from finback.models.kv_cache import LayerPool
from finback.models.step import Step
from finback.models.tensors import Tensors
from finback.models.weights import Stored
from finback.parallel.collectives import all_reduce
from finback.parallel.groups import Group
from finback_kernels.attention.latent_attention import LatentCache, UpProjections, latent_attention
from finback_kernels.formats import Format, Matrix, Records, Rows, hadamard
from finback_kernels.gemm.linear import linear, plain_linear
from finback_kernels.indexer.entries import Queries, Sequences, select_entries
from finback_kernels.kv_cache.latent_store import KeyWeights, store_index_keys, store_latents

KEY_NORM_EPS = 1e-6  # the reference's, whatever `rms_norm_eps` is


class Cache(NamedTuple):
    """One layer's rows, by slot."""

    attention: LatentCache
    index_keys: Records


def _reordered(geometry: Geometry, x: Tensor) -> Tensor:
    """Reorders the rows of each indexer head, so that the attention's RoPE does the indexer's.

    The indexer turns channel i with i + R / 2 among its first R. The attention turns neighbours among its last R.
    """
    width, num_turning = geometry.index_head_dim, geometry.qk_rope_head_dim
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

    @classmethod
    def load(cls, tensors: Tensors, geometry: Geometry, quantize: bool) -> "Indexer":
        width = geometry.index_head_dim
        keys = KeyWeights(
            gain=_reordered(geometry, read_gain(tensors, "k_norm", width)),
            bias=_reordered(geometry, tensors.float32("k_norm.bias", width, stored=Stored.BIAS)),
            basis=_reordered(geometry, hadamard(width)).to(tensors.device, tensors.dtype),
            eps=KEY_NORM_EPS,
        )
        head_weights = tensors.values("weights_proj.weight", geometry.index_n_heads, geometry.hidden_size)
        return cls(keys, head_weights, geometry.index_topk, quantize)

    def select(self, x: Tensor, q: Tensor, step: Step, rope: Tensor, cache: Records) -> Tensor:
        """The slots [T, K] that each row attends to."""
        queries = Queries(q, plain_linear(x, self.head_weights), rope, self.keys.basis, Format.Q8R)
        sequences = Sequences(
            step.positions, step.rows, step.segment_starts, step.page_table, step.page_size, 1, step.decoding
        )
        slots = step.positions.new_empty(len(x), self.count)
        step.host.eagerly(select_entries, queries, cache, sequences, None, self.quantize, slots, step.top_k_provider)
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
    geometry: Geometry
    group: Group
    quantize: bool

    @classmethod
    def load(cls, tensors: Tensors, geometry: Geometry, quantize: bool) -> "Attention":
        read, group = Fp8Reader(geometry.quantization_config.weight_block_size), tensors.ranks.attention
        rows, columns = tensors.split(group.share), tensors.split(group.share, axis=1)
        hidden, heads = geometry.hidden_size, geometry.num_attention_heads
        rank, latent = geometry.q_lora_rank, geometry.kv_lora_rank
        plain, rotary, value = geometry.qk_nope_head_dim, geometry.qk_rope_head_dim, geometry.v_head_dim

        def read_indexer(name: str, num_heads: int, num_inputs: int) -> Records:
            weight = read(tensors, f"indexer.{name}", num_heads * geometry.index_head_dim, num_inputs)
            return Records(*(_reordered(geometry, part) for part in weight))

        latents = [
            read(tensors, "q_a_proj", rank, hidden),
            read(tensors, "kv_a_proj_with_mqa", latent + rotary, hidden),
        ]
        queries = read(rows, "q_b_proj", heads * (plain + rotary), rank)
        up = Format.Q8.decode(read(rows, "kv_b_proj", heads * (plain + value), latent)).to(tensors.dtype)
        return cls(
            latents=tensors.matrix([*latents, read_indexer("wk", 1, hidden)]),
            q_norm=read_gain(tensors, "q_a_layernorm", rank),
            kv_norm=read_gain(tensors, "kv_a_layernorm", latent),
            queries=tensors.matrix([queries, read_indexer("wq_b", geometry.index_n_heads, rank)]),
            up=UpProjections(*up.view(-1, plain + value, latent).split([plain, value], 1)),
            output=tensors.matrix([read(columns, "o_proj", hidden, heads * value)]),
            indexer=Indexer.load(tensors.below("indexer"), geometry, quantize),
            geometry=geometry,
            group=group,
            quantize=quantize,
        )

    def declare_cache(self, pool: LayerPool) -> Cache:
        geometry, dtype = self.geometry, self.up.keys.dtype
        latents = pool.records(Format.Q8R, geometry.kv_lora_rank, dtype)
        rotary = pool.tensor(pool.page_size, geometry.qk_rope_head_dim, dtype=dtype)
        return Cache(LatentCache(latents, rotary), pool.records(Format.Q8R, geometry.index_head_dim, dtype))

    def store(self, rows: Rows, step: Step, rope: Tensor, cache: Cache) -> Rows:
        """Writes each row's latent and index key, and returns the query latent."""
        geometry, quantize = self.geometry, self.quantize
        projected, index_key = _cut_off(linear(rows, self.latents), geometry.index_head_dim)
        store_index_keys(index_key, self.indexer.keys, rope, cache.index_keys, step.slots, quantize)
        return store_latents(
            projected, self.q_norm, self.kv_norm, rope, cache.attention, step.slots, geometry.rms_norm_eps, quantize
        )

    def __call__(self, x: Tensor, rows: Rows, step: Step, rope: Tensor, cache: Cache) -> Tensor:
        """`rows` is the normed input `x` under Q8."""
        geometry, quantize, latent = self.geometry, self.quantize, self.store(rows, step, rope, cache)
        q, index_q = _cut_off(linear(latent, self.queries), geometry.index_n_heads * geometry.index_head_dim)
        slots = self.indexer.select(x, index_q, step, rope, cache.index_keys)
        q = q.unflatten(1, (len(self.up.keys), -1))
        heads = latent_attention(q, rope, self.up, cache.attention, slots, geometry.softmax_scale, quantize)
        return all_reduce(linear(heads, self.output), self.group)


def _cut_off(x: Tensor, num_columns: int) -> tuple[Tensor, Tensor]:
    return x[:, :-num_columns], x[:, -num_columns:]
