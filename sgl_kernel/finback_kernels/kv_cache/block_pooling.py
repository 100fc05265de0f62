"""DeepSeek-V4's compressor: each channel of an entry is a softmax-weighted mean over a block of tokens.

A token has C values and C gates. With overlap, C is twice the entry's width: the first half serves the next block's
entry and the second half its own.

A token's *summary* stands for its block so far: the weighted mean of the values, and the logarithm of the weights'
sum. It pools like one token with that value and gate, so a later step needs one summary of an open block, and one of
the block before, instead of their tokens. Each window page has a ring of summaries, addressed by position. A step
leaves those of a request's last tokens, as many as the ring holds, and of each page's last token. So a request can go
on after a page boundary, or after any of its newest `ring - 3` tokens (`ring` without overlap).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from finback_kernels.elementwise.norm import rms_norm
from finback_kernels.formats import Format, Records
from finback_kernels.indexer.entries import change_basis
from finback_kernels.kv_cache.kv_store import rope_table, rotate
from finback_kernels.op import op


class Pooling(NamedTuple):
    norm: Tensor  # [width]
    gate_bias: Tensor  # [ratio, C] float32, by place in the block
    frequencies: Tensor  # [R / 2] float32
    basis: Tensor | None  # for index keys, the signs [width, width] of the Hadamard transform that follows RoPE
    eps: float

    @property
    def format(self) -> Format:
        return Format.Q8 if self.basis is None else Format.Q4I

    @property
    def num_inputs(self) -> int:
        """A token's values and gates."""
        return 2 * self.gate_bias.shape[1]


class Blocks(NamedTuple):
    """One compressor's pools."""

    entries: Records  # a token's entry is at `slot // ratio`
    summaries: Tensor  # [window pages, ring, 2C] float32


class Places(NamedTuple):
    """Where a step's tokens are. Those of a request are adjacent and in order; padding has slots of -1."""

    positions: Tensor
    req_indices: Tensor
    slots: Tensor
    window_slots: Tensor
    window_table: Tensor
    page_size: int


def _members(
    gate_bias: Tensor, projected: Tensor, summaries: Tensor, places: Places, tokens: Tensor, back: int
) -> tuple[Tensor, Tensor]:
    """Values and gates [N, members, C] of a block, up to `back` positions before each token. Absent ones weigh 0."""
    ratio, req_indices, last = len(gate_bias), places.req_indices[tokens, None], places.positions[tokens, None] - back
    num_members = torch.where(last >= 0, last % ratio + 1, 0)
    steps = torch.arange(min(ratio, len(projected)), device=tokens.device)
    sources = tokens[:, None] - back - steps
    in_step = (steps < num_members) & (sources >= 0) & (places.req_indices[sources.clamp(min=0)] == req_indices)
    values, gates = projected[sources.clamp(min=0)].chunk(2, -1)

    num_in_step = in_step.sum(1, keepdim=True)
    before = (last - num_in_step).clamp(min=0)
    pages = places.window_table[req_indices, before // places.page_size]
    mean, log_sum = summaries[pages, before % summaries.shape[1]].chunk(2, -1)
    present = torch.cat([in_step, num_in_step < num_members], 1)[..., None]
    values, gates = torch.cat([values, mean], 1), torch.cat([gates + gate_bias[(last - steps) % ratio], log_sum], 1)
    return torch.where(present, values, 0), torch.where(present, gates, -torch.inf)


def _store(pooling: Pooling, projected: Tensor, blocks: Blocks, places: Places, quantize: bool) -> None:
    ratio, width, ring = len(pooling.gate_bias), len(pooling.norm), blocks.summaries.shape[1]
    positions, req_indices, page_size = places.positions, places.req_indices, places.page_size
    sources = (pooling.gate_bias, projected, blocks.summaries, places)

    closing = ((positions % ratio == ratio - 1) & (places.slots >= 0)).nonzero()[:, 0]
    if len(closing):
        values, gates = (part[..., -width:] for part in _members(*sources, closing, 0))
        if pooling.gate_bias.shape[1] > width:
            earlier_values, earlier_gates = (part[..., :width] for part in _members(*sources, closing, ratio))
            values, gates = torch.cat([values, earlier_values], 1), torch.cat([gates, earlier_gates], 1)
        entries = rms_norm.twin((values * gates.softmax(1)).sum(1).to(pooling.norm.dtype), pooling.norm, pooling.eps)
        entries = rotate(entries, rope_table.twin(positions[closing] - (ratio - 1), pooling.frequencies))
        entries = change_basis(entries, pooling.basis)
        pooling.format.write(blocks.entries, places.slots[closing] // ratio, entries, quantize)

    newest = torch.cat([req_indices[ring:], req_indices.new_full((ring,), -1)])[: len(req_indices)] != req_indices
    kept = ((newest | (positions % page_size == page_size - 1)) & (places.window_slots >= 0)).nonzero()[:, 0]
    values, gates = _members(*sources, kept, 0)
    summaries = torch.cat([(values * gates.softmax(1)).sum(1), gates.logsumexp(1)], -1)
    blocks.summaries[places.window_slots[kept] // page_size, positions[kept] % ring] = summaries


@op
def store_blocks(
    poolings: tuple[Pooling, ...], projected: Tensor, blocks: tuple[Blocks, ...], places: Places, quantize: bool
) -> None:
    """Stores the entry of every block that a token completes, and the summaries that later steps may need.

    `projected` is float32, with 2C columns for each of one or two poolings, values before gates. An entry is normed and
    rotated to its block's first position.
    """
    parts = projected.split([pooling.num_inputs for pooling in poolings], 1)
    for pooling, part, own in zip(poolings, parts, blocks, strict=True):
        _store(pooling, part, own, places, quantize)
