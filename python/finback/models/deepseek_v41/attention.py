"""V4.1's attention: a window of its own, and entries that an indexer selects from a source layer's compressed cache."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from finback.models.allocator import Allocator
from finback.models.deepseek_v41.config import DeepseekV41Config, Role
from finback.models.hyper.connections import Input
from finback.models.hyper.heads import AttentionMetadata, Heads
from finback.models.kv_cache import Pools
from finback.models.side_stream import SideStream
from finback.models.step import Step
from finback.parallel.exchange import Output
from finback_kernels.attention.sparse_attention import Keys
from finback_kernels.formats import Format, Matrix, Records
from finback_kernels.gemm.linear import linear, plain_linear
from finback_kernels.indexer.entries import Candidates, Queries, select_entries
from finback_kernels.kv_cache.kv_store import CompressedCache, CompressorWeights, store_compressed


class Cache(NamedTuple):
    windows: dict[int, Records]  # by layer, in the window pool
    compressed: dict[int, CompressedCache]  # by KV source


class Selection(NamedTuple):
    """What the indexers so far have chosen for each token."""

    slots: Tensor | None = None  # [T, K]
    candidate_blocks: Tensor | None = None  # [T, Kb]


def projected_name(source: int) -> str:
    """Under which a KV source's projection of each token crosses to the next pipeline stage."""
    return f"projected_{source}"


@dataclass(frozen=True)
class CacheWriter:
    """Fills a KV source's compressed cache. A later pipeline stage that reads the cache fills a copy with its own."""

    weights: CompressorWeights
    source: int
    quantize: bool

    @classmethod
    def allocate(cls, allocator: Allocator, hf_config: DeepseekV41Config, source: int, quantize: bool) -> "CacheWriter":
        width, key_width = hf_config.head_dim, hf_config.index_head_dim
        weights = CompressorWeights(
            norm=allocator.gain("compressor.norm.weight", width),
            key_projection=allocator.values("indexer.wk.weight", key_width, width),
            key_norm=allocator.gain("indexer.k_norm.weight", key_width),
            frequencies=hf_config.frequencies(compressed=True).to(allocator.device),
            ratio=hf_config.compress_ratios[source],
            eps=hf_config.rms_norm_eps,
        )
        return cls(weights, source, quantize)

    def declare_cache(self, pools: Pools) -> CompressedCache:
        ratio = self.weights.ratio
        dtype = self.weights.norm.dtype
        key_width, width = self.weights.key_projection.shape
        num_groups = pools.page_size // 2 if ratio == 2 else 0
        return CompressedCache(
            entries=pools.main(self.source).records(Format.Q4C, width, dtype, ratio=ratio),
            keys=pools.main(self.source).records(Format.Q4I, key_width, dtype, ratio=ratio),
            open_groups=pools.window(self.source).tensor(num_groups, 2 * width, dtype=torch.float32),
        )

    def store(self, projected: Tensor, step: Step, cache: Cache) -> None:
        own = cache.compressed[self.source]
        store_compressed(self.weights, projected, own, step.positions, step.slots, step.window_slots, self.quantize)
        step.hand_on(**{projected_name(self.source): projected})


@dataclass(frozen=True)
class Compressor:
    projection: Tensor  # the values' rows, then at ratio 2 the gates'
    writer: CacheWriter

    @classmethod
    def allocate(cls, allocator: Allocator, hf_config: DeepseekV41Config, layer: int, quantize: bool) -> "Compressor":
        shape, names = (hf_config.head_dim, hf_config.hidden_size), ["wkv", "wgate"][: hf_config.compress_ratios[layer]]
        writer = CacheWriter.allocate(allocator, hf_config, layer, quantize)
        return cls(allocator.joined([allocator.part(f"compressor.{name}.weight", *shape) for name in names]), writer)

    def store(self, x: Tensor, step: Step, cache: Cache) -> None:
        self.writer.store(plain_linear(x, self.projection), step, cache)


@dataclass(frozen=True)
class Indexer:
    query: Matrix
    head_weights: Tensor
    hf_config: DeepseekV41Config
    layer: int
    quantize: bool

    @classmethod
    def allocate(cls, allocator: Allocator, hf_config: DeepseekV41Config, layer: int, quantize: bool) -> "Indexer":
        num_heads = hf_config.index_n_heads
        query = allocator.linear("wq_b", num_heads * hf_config.index_head_dim, hf_config.q_lora_rank)
        return cls(
            query, allocator.values("weights_proj.weight", num_heads, hf_config.hidden_size), hf_config, layer, quantize
        )

    def select(self, queries: Queries, metadata: AttentionMetadata, keys: Records, blocks: Tensor | None) -> Selection:
        hf_config, step = self.hf_config, metadata.step
        sequences = metadata.sequences(hf_config.compress_ratios[self.layer])
        chooses = self.layer == hf_config.candidate_source_layer_id
        if chooses:
            blocks = step.positions.new_empty(len(step.positions), hf_config.candidate_topk_blocks)
        candidates = None if blocks is None else Candidates(blocks, hf_config.candidate_block_size, chooses)
        slots = step.positions.new_empty(len(step.positions), hf_config.index_topk)
        step.host.eagerly(
            select_entries, queries, keys, sequences, candidates, self.quantize, slots, step.top_k_provider
        )
        if step.choices is not None:
            step.choices.write_entries(self.layer, slots, sequences.ratio)
        return Selection(slots, blocks)


@dataclass(frozen=True)
class Attention:
    """The indexer and the caches are the same on every rank of an attention group."""

    heads: Heads
    indexer: Indexer | None
    layer: int
    role: Role

    @classmethod
    def allocate(cls, allocator: Allocator, hf_config: DeepseekV41Config, layer: int, quantize: bool) -> "Attention":
        role = hf_config.role(layer)
        indexer = Indexer.allocate(allocator.below("indexer"), hf_config, layer, quantize) if role.indexes else None
        return cls(Heads.allocate(allocator, hf_config, role.ratio > 0, quantize), indexer, layer, role)

    def prepare(
        self, start: Input, metadata: AttentionMetadata, cache: Cache, selection: Selection, side: SideStream
    ) -> tuple[Tensor, Selection]:
        """Stores the window's KV. Returns the queries, and the selection in force from this layer on."""
        heads, indexer, window = self.heads, self.indexer, cache.windows[self.layer]
        if indexer is None or self.role.source is None:
            return heads.queries(start.quantized, metadata, window), selection
        side.fork()
        latent = heads.latent(start.quantized, metadata, window)
        index_q = linear(latent, indexer.query)
        with side.join():
            queries = Queries(index_q, plain_linear(start.x, indexer.head_weights), metadata.compressed_rope)
        keys = cache.compressed[self.role.source].keys
        select = partial(indexer.select, queries, metadata, keys, selection.candidate_blocks)
        if not metadata.step.decoding:  # its graph breaks at the selection
            return heads.expand(latent), select()
        side.fork()
        selection = select()
        with side.join():
            return heads.expand(latent), selection

    def attend(self, q: Tensor, metadata: AttentionMetadata, cache: Cache, selection: Selection) -> Output:
        entries = None
        if self.role.source is not None and selection.slots is not None:
            entries = Keys(cache.compressed[self.role.source].entries, selection.slots)
        settled = entries is not None and not self.role.indexes  # the layer that selected them has attended since
        return self.heads.attend(q, metadata, cache.windows[self.layer], entries, settled)
