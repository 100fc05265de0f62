"""The attention that V4.1 shares with V4: low-rank queries, one key a token that is also its value, grouped outputs."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from finback.models.hyper.geometry import BaseGeometry
from finback.models.kv_cache import LayerPool
from finback.models.step import Step
from finback.models.tensors import Tensors
from finback.parallel.collectives import all_reduce
from finback.parallel.groups import Group
from finback_kernels.attention.queries import QueryWeights, project_queries
from finback_kernels.attention.sparse_attention import Entries, Keys, sparse_attention
from finback_kernels.formats import Format, Matrix, Records, Rows
from finback_kernels.gemm.linear import linear, quantized_linear
from finback_kernels.indexer.entries import Sequences
from finback_kernels.kv_cache.kv_store import rope_table, store_window, window_lookup


class Lookups(NamedTuple):
    """What all the layers of a stage derive from its step."""

    step: Step
    plain_rope: Tensor
    compressed_rope: Tensor
    window_slots: Tensor  # [T, W] the keys that each row sees; more in a drafter's block

    def sequences(self, ratio: int) -> Sequences:
        step = self.step
        return Sequences(
            step.positions, step.rows, step.segment_starts, step.page_table, step.page_size, ratio, step.decoding
        )


class Positioning(NamedTuple):
    """What makes a step's lookups."""

    plain_frequencies: Tensor
    compressed_frequencies: Tensor
    window: int

    @classmethod
    def of(cls, geometry: BaseGeometry, device: torch.device) -> "Positioning":
        plain, compressed = (geometry.frequencies(compressed=kind).to(device) for kind in (False, True))
        return cls(plain, compressed, geometry.sliding_window)

    def lookups(self, step: Step) -> Lookups:
        return Lookups(
            step,
            self.plain_rope(step),
            rope_table(step.positions, self.compressed_frequencies),
            window_lookup(step.positions, step.rows, step.floors, step.window_table, step.page_size, self.window),
        )

    def block_lookups(self, step: Step, width: int) -> Lookups:
        """For segments of `width` rows that all see the whole segment, and a full window before it."""
        positions, rope = step.positions.view(-1, width), self.plain_rope(step)
        lasts = positions[:, -1:].repeat(1, width).flatten()
        floors = torch.maximum(step.floors.view(-1, width), positions[:, :1] - self.window).flatten()
        seen = window_lookup(lasts, step.rows, floors, step.window_table, step.page_size, self.window + width)
        return Lookups(step, rope, rope, seen)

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
    geometry: BaseGeometry
    compressed: bool  # the layer sees compressed entries, and so uses their RoPE
    group: Group
    quantize: bool

    @classmethod
    def load(cls, tensors: Tensors, geometry: BaseGeometry, compressed: bool, quantize: bool) -> "Heads":
        hidden, rank, width = geometry.hidden_size, geometry.q_lora_rank, geometry.head_dim
        heads, groups, group = geometry.num_attention_heads, geometry.o_groups, tensors.ranks.attention
        rows, columns = tensors.split(group.share), tensors.split(group.share, axis=1)
        return cls(
            latents=tensors.matrix([tensors.fp8("wq_a", rank, hidden), tensors.fp8("wkv", width, hidden)]),
            q_norm=tensors.gain("q_norm.weight", rank),
            kv_norm=tensors.gain("kv_norm.weight", width),
            query=rows.linear("wq_b", heads * width, rank),
            sink=rows.float32("attn_sink", heads),
            output_groups=rows.linear("wo_a", groups * geometry.o_lora_rank, heads * width // groups, groups),
            output=columns.linear("wo_b", hidden, groups * geometry.o_lora_rank),
            geometry=geometry,
            compressed=compressed,
            group=group,
            quantize=quantize,
        )

    def declare_window(self, pool: LayerPool) -> Records:
        return pool.records(Format.Q8, len(self.kv_norm), self.kv_norm.dtype)

    def store(self, x: Rows, step: Step, rope: Tensor, window: Records) -> Rows:
        """Stores the window rows, and returns the query latent."""
        latents, eps = linear(x, self.latents), self.geometry.rms_norm_eps
        return store_window(latents, self.q_norm, self.kv_norm, rope, window, step.window_slots, eps, self.quantize)

    def project(self, x: Rows, lookups: Lookups, window: Records) -> tuple[Rows, Tensor]:
        """Stores the window rows. Returns the query latent, and the queries [T, H, Dh] before RoPE."""
        latent = self.store(x, lookups.step, self._rope(lookups), window)
        return latent, linear(latent, self.query).unflatten(1, (len(self.sink), -1))

    def queries(self, x: Rows, lookups: Lookups, window: Records) -> Tensor:
        """`project` for a layer without an indexer, which needs no latent."""
        weights = QueryWeights(self.q_norm, self.kv_norm, self.geometry.rms_norm_eps, self.query)
        latents, slots = linear(x, self.latents), lookups.step.window_slots
        q = project_queries(latents, weights, self._rope(lookups), window, slots, self.quantize)
        return q.unflatten(1, (len(self.sink), -1))

    def attend(self, q: Tensor, lookups: Lookups, window: Records, entries: Entries, settled: bool = False) -> Tensor:
        """See `sparse_attention` for `settled`."""
        keys, num_groups = Keys(window, lookups.window_slots), self.geometry.o_groups // self.group.size
        heads = sparse_attention(q, self._rope(lookups), keys, entries, self.sink, num_groups, self.quantize, settled)
        return all_reduce(quantized_linear(linear(heads, self.output_groups), self.output, self.quantize), self.group)

    def _rope(self, lookups: Lookups) -> Tensor:
        return lookups.compressed_rope if self.compressed else lookups.plain_rope
