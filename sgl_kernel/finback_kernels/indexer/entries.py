"""The indexer: which compressed entries each query attends to."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from finback_kernels.formats import Format, Records
from finback_kernels.kv_cache.kv_store import rotate
from finback_kernels.op import op

OWN_TOP_K = "finback"


class Queries(NamedTuple):
    values: Tensor  # [T, Hi * Di], not yet rotated or quantised
    head_weights: Tensor  # [T, Hi] float32, without the model's constant factor, which cannot change a choice
    rope: Tensor  # [T, 2, R / 2]
    basis: Tensor | None = None  # see `change_basis`, which follows RoPE
    format: Format = Format.Q4I  # or Q8R; the keys' too


class Sequences(NamedTuple):
    """Where each query's entries are. Position p sees the first `(p + 1) // ratio` of its request."""

    positions: Tensor  # [T]
    req_indices: Tensor  # [T]
    segment_starts: Tensor  # [S + 1]; rows past the last are padding, at position 0 of request row 0
    page_table: Tensor
    page_size: int
    ratio: int
    decoding: bool  # no segment is long enough for its rows to share their reads of the keys


class Candidates(NamedTuple):
    blocks: Tensor  # [T, Kb] int32: block numbers ascending, then -1
    block_size: int
    choose: bool  # this call writes them; otherwise it selects within them


def change_basis(x: Tensor, basis: Tensor | None) -> Tensor:
    """Applies a Hadamard matrix [Di, Di] in the activation dtype, normalised. It spreads outliers for a quantiser."""
    return x if basis is None else (x.float() @ basis.float() * len(basis) ** -0.5).to(x.dtype)


def _best(scores: Tensor, count: int) -> Tensor:
    """The columns of each row's `count` highest scores above -inf, ascending, then -1. Lower columns win ties."""
    scores = torch.nn.functional.pad(scores, (0, max(count - scores.shape[1], 0)), value=-torch.inf)
    width = scores.shape[1]
    best, columns = (part[:, :count] for part in scores.sort(dim=-1, descending=True, stable=True))
    columns = torch.where(best > -torch.inf, columns, width).sort(-1).values
    return torch.where(columns < width, columns, -1).int()


def _apply_candidates(scores: Tensor, num_visible: Tensor, candidates: Candidates, part: slice) -> Tensor:
    size, width = candidates.block_size, scores.shape[1]
    by_block = torch.nn.functional.pad(scores, (0, size - width % size), value=-torch.inf).unflatten(-1, (-1, size))
    numbers = torch.arange(by_block.shape[1], device=scores.device)
    if candidates.choose:
        newest = numbers == (num_visible - 1) // size
        candidates.blocks[part] = _best(torch.where(newest, torch.inf, by_block.amax(-1)), candidates.blocks.shape[1])
        return scores
    kept = torch.zeros(len(scores), len(numbers) + 1, dtype=torch.bool, device=scores.device)
    kept[torch.arange(len(scores), device=scores.device)[:, None], candidates.blocks[part]] = True
    return torch.where(kept[:, :-1, None], by_block, -torch.inf).flatten(1)[:, :width]


@op
def select_entries(
    max_context: int,
    queries: Queries,
    keys: Records,
    sequences: Sequences,
    candidates: Candidates | None,
    quantize: bool,
    out: Tensor,
    provider: str = OWN_TOP_K,
) -> None:
    """Fills `out` [T, K] with the slots of each query's best entries, oldest first, then -1.

    `max_context` bounds `position + 1` and only sizes launches. The selections of padding rows hold valid slots or -1.
    `provider` names whose kernel finds the best scores on a GPU, which changes no result.
    """
    num_heads, ratio = queries.head_weights.shape[1], sequences.ratio
    values = change_basis(rotate(queries.values.unflatten(-1, (num_heads, -1)), queries.rope), queries.basis)
    values = queries.format.round(values, quantize).float()
    per_page = sequences.page_size // ratio
    out.fill_(-1)
    for start, stop in itertools.pairwise(sequences.segment_starts.tolist()):
        for first in range(start, stop, 64):  # in parts, to bound the scores' memory
            part = slice(first, min(first + 64, stop))
            num_visible = (sequences.positions[part, None] + 1) // ratio
            entries = torch.arange(max(int(num_visible.max()), 1), device=out.device)
            pages = sequences.page_table[sequences.req_indices[start], entries // per_page]
            slots = pages * per_page + entries % per_page
            products = values[part] @ queries.format.read(keys, slots).T
            scores = (products.relu() * queries.head_weights[part, :, None]).sum(1)
            scores = torch.where(entries < num_visible, scores, -torch.inf)
            if candidates is not None:
                scores = _apply_candidates(scores, num_visible, candidates, part)
            chosen = _best(scores, out.shape[1])
            out[part] = torch.where(chosen >= 0, slots[chosen], -1)
