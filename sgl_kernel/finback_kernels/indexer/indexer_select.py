"""Exact top-k over the indexer's scores, one program a row.

The k-th score is found by closing in on it, counting over values that stay in registers or L1. One more pass writes
the chosen columns in ascending order, and takes ties from the left. A long row is narrowed first: its k best columns
lie in the k groups with the best maxima, since each better group holds a column that beats all of this one's.
"""

import triton
import triton.language as tl

from finback_kernels.gpu.common import pdl_wait_and_trigger
from finback_kernels.indexer.indexer_scores import NO_SCORE, column_slots, count_columns

# Guesses find the k-th of a smooth distribution in six to ten steps. After this many, the search halves the range of
# the scores' bits instead, which ends within 32 more steps whatever the values are.
MAX_GUESSES = tl.constexpr(14)


@triton.jit
def _rank(score: tl.tensor) -> tl.tensor:
    """Numbers the float32 values in order."""
    bits = score.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _score(rank: tl.tensor) -> tl.tensor:
    return _rank(rank).to(tl.float32, bitcast=True)


@triton.jit
def _load_whole(values: tl.tensor, item: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    """An item is the maximum of SPAN values."""
    best = tl.load(values + item * SPAN)
    for offset in tl.static_range(1, SPAN):
        best = tl.maximum(best, tl.load(values + item * SPAN + offset))
    return best


@triton.jit
def _load_items(values: tl.tensor, item: tl.tensor, num_items: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    if SPAN == 1:  # the mask is rounded up so that the loads are vectors
        items = tl.load(values + item, item < tl.cdiv(num_items, 4) * 4)
    else:
        items = _load_whole(values, tl.minimum(item, num_items - 1), SPAN)
    return tl.where(item < num_items, items, NO_SCORE)


@triton.jit
def _is_below(items: tl.tensor, score: tl.tensor) -> tl.tensor:
    """1 or 0. Adding up sign bits takes half the instructions of comparing. `0.0 - score` makes -0 tie with +0."""
    return (items + (0.0 - score)).to(tl.uint32, bitcast=True) >> 31


@triton.jit
def _guess(
    low: tl.tensor, high: tl.tensor, from_low: tl.tensor, above_high: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """Interpolates by the counts once they are near each other. Until then the range spans a tail, so halve it."""
    share = (from_low - COUNT).to(tl.float32) / (from_low - above_high).to(tl.float32)
    share = tl.where(from_low > 4 * above_high, 0.5, tl.minimum(tl.maximum(share, 0.05), 0.95))
    return tl.minimum(tl.maximum(_rank(_score(low) * (1.0 - share) + _score(high) * share), low + 1), high)


@triton.jit
def _find_threshold(
    values: tl.tensor, num_items: tl.tensor, COUNT: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a score and a number n: the best COUNT items are those above the score and the first n equal to it."""
    lane = tl.arange(0, BLOCK)
    num_whole = (num_items - 1) // BLOCK * BLOCK
    last = _load_items(values, num_whole + lane, num_items, SPAN)
    lows, highs = tl.where(last > NO_SCORE, last, -NO_SCORE), last
    for first in range(0, num_whole, BLOCK):
        items = _load_whole(values, first + lane, SPAN)
        lows, highs = tl.minimum(lows, items), tl.maximum(highs, items)
    low, high = _rank(tl.min(lows)), _rank(tl.max(highs))

    from_low, above_high, step = num_items, 0, 0
    while (low < high) & (from_low > COUNT):
        halfway = (low >> 1) + (high >> 1) + ((low | high) & 1)
        middle = tl.where(step < MAX_GUESSES, _guess(low, high, from_low, above_high, COUNT), halfway)
        below = _is_below(last, _score(middle))
        for first in range(0, num_whole, BLOCK):
            below += _is_below(_load_whole(values, first + lane, SPAN), _score(middle))
        count = num_whole + BLOCK - tl.sum(below).to(tl.int32)
        enough = count >= COUNT
        low, from_low = tl.where(enough, middle, low), tl.where(enough, count, from_low)
        high, above_high = tl.where(enough, high, middle - 1), tl.where(enough, above_high, count)
        step += 1
    return _score(low), COUNT - above_high


@triton.jit
def _write_best(
    values: tl.tensor,
    num_items: tl.tensor,
    out: tl.tensor,
    COUNT: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes the numbers of the best COUNT items in ascending order, for the whole program to read."""
    threshold, num_ties = _find_threshold(values, num_items, COUNT, SPAN, BLOCK)
    _write_down_to(values, num_items, out, threshold, num_ties, SPAN, BLOCK)


@triton.jit
def _write_proposed(
    scores: tl.tensor,
    num_columns: tl.tensor,
    proposed: tl.tensor,
    out: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """As `_write_best`, with the threshold that a provider's columns imply, if a count bears it out."""
    place, num_proposed = tl.arange(0, WIDTH), tl.minimum(num_columns, WIDTH)
    values = tl.load(scores + tl.minimum(tl.maximum(tl.load(proposed + place), 0), num_columns - 1))
    best = proposed.to(tl.pointer_type(tl.float32))
    tl.debug_barrier()  # several threads may read one place
    tl.store(best + place, values)
    tl.debug_barrier()
    threshold, _ = _find_threshold(best, num_proposed, COUNT, 1, BLOCK)
    above, reaching = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    for first in range(0, num_columns, BLOCK):
        items = _load_items(scores, first + tl.arange(0, BLOCK), num_columns, 1)
        above += (items > threshold).to(tl.int32)
        reaching += (items >= threshold).to(tl.int32)
    num_ties = COUNT - tl.sum(above)
    if (num_ties < 0) | (tl.sum(reaching) < COUNT):
        threshold, num_ties = _find_threshold(scores, num_columns, COUNT, 1, BLOCK)
    _write_down_to(scores, num_columns, out, threshold, num_ties, 1, BLOCK)


@triton.jit
def _write_down_to(
    values: tl.tensor,
    num_items: tl.tensor,
    out: tl.tensor,
    threshold: tl.tensor,
    num_ties: tl.tensor,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    num_above, num_equal = 0, 0
    for first in range(0, num_items, BLOCK):
        item = first + tl.arange(0, BLOCK)
        items = _load_items(values, item, num_items, SPAN)
        marks = tl.where(items == threshold, 1 << 16, (items > threshold).to(tl.int32))  # two counts in one scan
        running = tl.cumsum(marks, 0)
        above, equal = num_above + (running & 0xFFFF), num_equal + (running >> 16)
        taken = (items > threshold) | ((items == threshold) & (equal <= num_ties))
        tl.store(out + above + tl.minimum(equal, num_ties) - 1, item, taken)
        total = tl.sum(marks)
        num_above += total & 0xFFFF
        num_equal += total >> 16
    tl.debug_barrier()


@triton.jit
def _choose_blocks(
    maxima: tl.tensor, num_visible: tl.tensor, blocks: tl.tensor, G: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    num_blocks = tl.cdiv(num_visible, G.block_size)
    if num_blocks > G.num_blocks:
        _write_best(maxima, num_blocks - 1, blocks, G.num_blocks - 1, G.block_size // G.group, BLOCK)
        tl.store(blocks + G.num_blocks - 1, num_blocks - 1)
    else:
        for first in range(0, G.num_blocks, BLOCK):
            block = first + tl.arange(0, BLOCK)
            tl.store(blocks + block, tl.where(block < num_blocks, block, -1), block < G.num_blocks)


@triton.jit
def _narrow(
    scores: tl.tensor,
    maxima: tl.tensor,
    num_columns: tl.tensor,
    groups: tl.tensor,
    kept: tl.tensor,
    G: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Lists the best groups and copies their scores to `kept`."""
    _write_best(maxima, tl.cdiv(num_columns, G.group), groups, G.top_k, 1, BLOCK)
    place = tl.arange(0, G.padded_top_k)[:, None]
    member = tl.arange(0, G.group)[None, :]
    group = tl.load(groups + place, place < G.top_k, other=0)
    tl.store(kept + place * G.group + member, tl.load(scores + group * G.group + member), place < G.top_k)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["positions"])
def count_columns_kernel(positions: tl.tensor, lengths: tl.tensor, G: tl.constexpr) -> None:
    pdl_wait_and_trigger()
    row = tl.program_id(0)
    tl.store(lengths + row, count_columns((tl.load(positions + row) + 1) // G.ratio, G))


@triton.jit(do_not_specialize=["positions", "req_indices", "table_stride", "first_token", "num_tiles"])
def select_kernel(
    positions: tl.tensor,
    req_indices: tl.tensor,
    page_table: tl.tensor,
    blocks: tl.tensor,
    scores: tl.tensor,
    maxima: tl.tensor,
    groups: tl.tensor,
    kept: tl.tensor,
    proposed: tl.tensor,
    out: tl.tensor,
    table_stride: int,
    first_token: int,
    num_tiles: int,
    G: tl.constexpr,
    NUM_PROPOSED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """In the layer that chooses candidates, a row has a second program for that."""
    local = tl.program_id(0)
    token = first_token + local.to(tl.int64)
    scores += local * num_tiles * G.tile
    maxima += local * num_tiles * (G.tile // G.group)
    groups += local * G.padded_top_k
    kept += local * G.padded_top_k * G.group
    blocks += token * G.num_blocks
    out += token * G.top_k
    # The kernel before this one is a scorer, which does not write these, and has waited for whatever did.
    num_visible = (tl.load(positions + token) + 1) // G.ratio
    pages = page_table + tl.load(req_indices + token).to(tl.int64) * table_stride
    pdl_wait_and_trigger()
    if G.choose:  # noqa: SIM102 (resolved at compile time)
        if tl.program_id(1) == 1:
            _choose_blocks(maxima, num_visible, blocks, G, BLOCK)
            return

    num_columns = count_columns(num_visible, G)
    place = tl.arange(0, G.padded_top_k)
    filled = place < tl.minimum(num_columns, G.top_k)
    column = place
    if NUM_PROPOSED > 0:
        if num_columns > G.top_k:
            _write_proposed(scores, num_columns, proposed + local * NUM_PROPOSED, out, G.top_k, NUM_PROPOSED, BLOCK)
            column = tl.load(out + place, filled, other=0)
    elif num_columns > G.top_k:
        narrowed = num_columns > G.unnarrowed
        if narrowed:
            _narrow(scores, maxima, num_columns, groups, kept, G, BLOCK)
            scores = kept
            num_columns = G.top_k * G.group
        _write_best(scores, num_columns, out, G.top_k, 1, BLOCK)
        column = tl.load(out + place, filled, other=0)
        if narrowed:
            column = tl.load(groups + column // G.group) * G.group + column % G.group
    slots = column_slots(column, filled, num_visible, blocks, pages, G)
    tl.debug_barrier()  # several threads may read one place of `out`
    tl.store(out + place, tl.where(filled, slots, -1), place < G.top_k)
