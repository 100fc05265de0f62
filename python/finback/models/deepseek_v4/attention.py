"""V4's attention: a window, and the layer's own compressed entries, either all of them or an indexer's selection."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from finback.config.families import V4_RING
from finback.models.allocator import Allocator
from finback.models.deepseek_v4.config import SPARSE_RATIO, DeepseekV4Config
from finback.models.hyper.connections import Input
from finback.models.hyper.heads import AttentionMetadata, Heads
from finback.models.kv_cache import Pools
from finback.models.side_stream import SideStream
from finback.models.step import Step
from finback.models.weights import Part
from finback.parallel.exchange import Output
from finback_kernels.attention.sparse_attention import Entries, Keys, PagedKeys
from finback_kernels.formats import Matrix, Records, hadamard
from finback_kernels.gemm.linear import linear, plain_linear
from finback_kernels.indexer.entries import Queries, select_entries
from finback_kernels.kv_cache.block_pooling import Blocks, Places, Pooling, store_blocks


class LayerCache(NamedTuple):
    window: Records
    blocks: tuple[Blocks, ...]  # those that the layer has of: its entries, its index keys


Cache = dict[int, LayerCache]  # by layer; the drafter's are numbered after the target's


@dataclass(frozen=True)
class Compressors:
    """All that a layer computes from its input in float32, in one product."""

    projection: Tensor  # each pooling's values and gates, then the indexer's head weights
    poolings: tuple[Pooling, ...]  # in the order of `LayerCache.blocks`
    quantize: bool

    @classmethod
    def allocate(cls, allocator: Allocator, hf_config: DeepseekV4Config, ratio: int, quantize: bool) -> "Compressors":
        hidden, is_sparse = hf_config.hidden_size, ratio == SPARSE_RATIO
        frequencies = hf_config.frequencies(compressed=True).to(allocator.device)
        weights: list[Part] = []

        def allocate_pooling(name: str, width: int, basis: Tensor | None) -> Pooling:
            own, columns = allocator.below(name), 2 * width if is_sparse else width
            weights.extend(own.part(f"{part}.weight", columns, hidden) for part in ("wkv", "wgate"))
            gate_bias = own.float32("ape", ratio, columns)
            return Pooling(own.gain("norm.weight", width), gate_bias, frequencies, basis, hf_config.rms_norm_eps)

        poolings = [allocate_pooling("compressor", hf_config.head_dim, None)]
        if is_sparse:
            basis = hadamard(hf_config.index_head_dim).to(allocator.device, allocator.dtype)
            poolings.append(allocate_pooling("indexer.compressor", hf_config.index_head_dim, basis))
            weights.append(allocator.part("indexer.weights_proj.weight", hf_config.index_n_heads, hidden))
        return cls(allocator.joined(weights), tuple(poolings), quantize)

    def declare_cache(self, pools: Pools, layer: int) -> tuple[Blocks, ...]:
        def declare(pooling: Pooling) -> Blocks:
            (ratio, columns), norm = pooling.gate_bias.shape, pooling.norm
            return Blocks(
                pools.main(layer).records(pooling.format, len(norm), norm.dtype, ratio=ratio),
                pools.window(layer).tensor(1, V4_RING, 2 * columns, dtype=torch.float32),
            )

        return tuple(map(declare, self.poolings))

    def store(self, x: Tensor, step: Step, cache: LayerCache) -> Tensor:
        """Returns the indexer's head weights [T, Hi], of which there may be none."""
        places = Places(
            step.positions, step.req_indices, step.slots, step.window_slots, step.window_table, step.page_size
        )
        projected, num_pooled = plain_linear(x, self.projection), sum(pooling.num_inputs for pooling in self.poolings)
        store_blocks(self.poolings, projected[:, :num_pooled], cache.blocks, places, self.quantize)
        return projected[:, num_pooled:]


@dataclass(frozen=True)
class Attention:
    """The compressors, the indexer and the caches are the same on every rank of an attention group."""

    heads: Heads
    compressors: Compressors | None
    index_query: Matrix | None
    ratio: int
    layer: int | None

    @classmethod
    def allocate(cls, allocator: Allocator, hf_config: DeepseekV4Config, ratio: int, quantize: bool) -> "Attention":
        index_shape = hf_config.index_n_heads * hf_config.index_head_dim, hf_config.q_lora_rank
        return cls(
            heads=Heads.allocate(allocator, hf_config, ratio > 0, quantize),
            compressors=Compressors.allocate(allocator, hf_config, ratio, quantize) if ratio else None,
            index_query=allocator.linear("indexer.wq_b", *index_shape) if ratio == SPARSE_RATIO else None,
            ratio=ratio,
            layer=allocator.layer,
        )

    def declare_cache(self, pools: Pools, layer: int) -> LayerCache:
        window = self.heads.declare_window(pools.window(layer))
        return LayerCache(window, self.compressors.declare_cache(pools, layer) if self.compressors else ())

    def prepare(
        self, start: Input, metadata: AttentionMetadata, cache: LayerCache, side: SideStream
    ) -> tuple[Tensor, Entries]:
        """Writes the caches. Returns the queries [T, H, Dh] before norm and RoPE, and the entries that they see."""
        step = metadata.step
        if self.compressors is None:
            return self.heads.queries(start.quantized, metadata, cache.window), None
        side.fork()
        if self.index_query is None:
            q, index_q = self.heads.queries(start.quantized, metadata, cache.window), None
        else:
            latent = self.heads.latent(start.quantized, metadata, cache.window)
            q, index_q = self.heads.expand(latent), linear(latent, self.index_query)
        entries = cache.blocks[0].entries
        with side.join():
            head_weights = self.compressors.store(start.x, step, cache)
        if index_q is None:
            return q, PagedKeys(entries, step.page_table, step.positions, step.req_indices, step.page_size, self.ratio)
        queries = Queries(index_q, head_weights, metadata.compressed_rope, self.compressors.poolings[1].basis)
        keys, slots = cache.blocks[1].entries, step.positions.new_empty(len(q), self.heads.hf_config.index_topk)
        sequences, quantize = metadata.sequences(self.ratio), self.heads.quantize
        step.host.eagerly(select_entries, queries, keys, sequences, None, quantize, slots, step.top_k_provider)
        if step.choices is not None:
            step.choices.write_entries(self.layer, slots, self.ratio)
        return q, Keys(entries, slots)

    def attend(self, q: Tensor, metadata: AttentionMetadata, window: Records, entries: Entries) -> Output:
        """Each query head is normed without a weight."""
        return self.heads.attend(q, metadata, window, entries, norm_eps=self.heads.hf_config.rms_norm_eps)
