"""The attention that V4.1 shares with V4: low-rank queries, one key a token that is also its value, grouped outputs."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from finback.models.allocator import Allocator
from finback.models.hyper.config import HyperConfig
from finback.models.kv_cache import LayerPool
from finback.models.step import Step
from finback.parallel.exchange import Output, sum_output
from finback.parallel.groups import Group
from finback_kernels.attention.queries import QueryWeights, project_queries
from finback_kernels.attention.sparse_attention import Entries, Keys, sparse_attention
from finback_kernels.formats import Format, Matrix, Records, Rows
from finback_kernels.gemm.linear import linear, quantized_linear
from finback_kernels.indexer.entries import Sequences
from finback_kernels.kv_cache.kv_store import rope_table, store_window, window_lookup


class AttentionMetadata(NamedTuple):
    """What all the layers of a stage derive from its step."""

    step: Step
    plain_rope: Tensor
    compressed_rope: Tensor
    window_slots: Tensor  # [T, W] the keys that each token sees; more in a drafter's block

    def sequences(self, ratio: int) -> Sequences:
        step = self.step
        return Sequences(
            step.positions, step.req_indices, step.segment_starts, step.page_table, step.page_size, ratio, step.decoding
        )


class MetadataBuilder(NamedTuple):
    """Makes a step's `AttentionMetadata`."""

    plain_frequencies: Tensor
    compressed_frequencies: Tensor
    window: int

    @classmethod
    def of(cls, hf_config: HyperConfig, device: torch.device) -> "MetadataBuilder":
        plain, compressed = (hf_config.frequencies(compressed=kind).to(device) for kind in (False, True))
        return cls(plain, compressed, hf_config.sliding_window)

    def build(self, step: Step) -> AttentionMetadata:
        return AttentionMetadata(
            step,
            self.plain_rope(step),
            rope_table(step.positions, self.compressed_frequencies),
            window_lookup(
                step.positions, step.req_indices, step.floors, step.window_table, step.page_size, self.window
            ),
        )

    def build_block(self, step: Step, width: int) -> AttentionMetadata:
        """For segments of `width` tokens that all see the whole segment, and a full window before it."""
        positions, rope = step.positions.view(-1, width), self.plain_rope(step)
        lasts = positions[:, -1:].repeat(1, width).flatten()
        floors = torch.maximum(step.floors.view(-1, width), positions[:, :1] - self.window).flatten()
        seen = window_lookup(lasts, step.req_indices, floors, step.window_table, step.page_size, self.window + width)
        return AttentionMetadata(step, rope, rope, seen)

    def plain_rope(self, step: Step) -> Tensor:
        return rope_table(step.positions, self.plain_frequencies)


@dataclass(frozen=True)
class Heads:
    """A rank has whole output groups, with their heads. The latents and the window are replicated."""

    latents: Matrix  # wq_a above wkv
    q_norm: Tensor
    kv_norm: Tensor
    query: Matrix
    sink: Tensor
    output_groups: Matrix
    output: Matrix
    hf_config: HyperConfig
    compressed: bool  # the layer sees compressed entries, and so uses their RoPE
    group: Group
    quantize: bool

    @classmethod
    def allocate(cls, allocator: Allocator, hf_config: HyperConfig, compressed: bool, quantize: bool) -> "Heads":
        hidden, rank, width = hf_config.hidden_size, hf_config.q_lora_rank, hf_config.head_dim
        heads, groups, group = hf_config.num_attention_heads, hf_config.o_groups, allocator.ranks.attention
        rows, columns = allocator.split(group.share), allocator.split(group.share, axis=1)
        return cls(
            latents=allocator.matrix(
                [allocator.quantized("wq_a", rank, hidden), allocator.quantized("wkv", width, hidden)]
            ),
            q_norm=allocator.gain("q_norm.weight", rank),
            kv_norm=allocator.gain("kv_norm.weight", width),
            query=rows.linear("wq_b", heads * width, rank),
            sink=rows.float32("attn_sink", heads),
            output_groups=rows.recoded("wo_a", groups * hf_config.o_lora_rank, heads * width // groups, groups),
            output=columns.linear("wo_b", hidden, groups * hf_config.o_lora_rank),
            hf_config=hf_config,
            compressed=compressed,
            group=group,
            quantize=quantize,
        )

    def declare_window(self, pool: LayerPool) -> Records:
        return pool.records(Format.Q8, len(self.kv_norm), self.kv_norm.dtype)

    def store(self, x: Rows, step: Step, rope: Tensor, window: Records) -> Rows:
        """Stores the window's KV, and returns the query latent."""
        latents, eps = linear(x, self.latents), self.hf_config.rms_norm_eps
        return store_window(latents, self.q_norm, self.kv_norm, rope, window, step.window_slots, eps, self.quantize)

    def latent(self, x: Rows, metadata: AttentionMetadata, window: Records) -> Rows:
        """`store` for the step's own tokens."""
        return self.store(x, metadata.step, self._rope(metadata), window)

    def expand(self, latent: Rows) -> Tensor:
        """The queries [T, H, Dh] before RoPE."""
        return linear(latent, self.query).unflatten(1, (len(self.sink), -1))

    def queries(self, x: Rows, metadata: AttentionMetadata, window: Records) -> Tensor:
        """`latent` and `expand`, for a layer without an indexer, which needs no latent."""
        weights = QueryWeights(self.q_norm, self.kv_norm, self.hf_config.rms_norm_eps, self.query)
        latents, slots = linear(x, self.latents), metadata.step.window_slots
        q = project_queries(latents, weights, self._rope(metadata), window, slots, self.quantize)
        return q.unflatten(1, (len(self.sink), -1))

    def attend(
        self,
        q: Tensor,
        metadata: AttentionMetadata,
        window: Records,
        entries: Entries,
        settled: bool = False,
        norm_eps: float | None = None,
    ) -> Output:
        """See `sparse_attention` for `settled` and `norm_eps`."""
        keys, num_groups = Keys(window, metadata.window_slots), self.hf_config.o_groups // self.group.size
        rope = self._rope(metadata)
        heads = sparse_attention(q, rope, keys, entries, self.sink, num_groups, self.quantize, settled, norm_eps)
        return sum_output(quantized_linear(linear(heads, self.output_groups), self.output, self.quantize), self.group)

    def _rope(self, metadata: AttentionMetadata) -> Tensor:
        return metadata.compressed_rope if self.compressed else metadata.plain_rope
