"""The indexer's scores in Triton.

Q4I vectors are multiplied as BF16, which holds them exactly, and Q8R vectors as E4M3. ReLU commutes with positive
factors, so a Q8R query's scale goes into its head weight and a key's multiplies the finished score.

There are two kernels. One serves a row at a time, with keys on M and heads on N. The other serves a block of rows that
mostly belong to one request, with rows on M and keys on N: it widens a tile of keys once for all of them, and walks
over the heads, whose sum then needs no exchange between threads.
"""

import triton
import triton.language as tl

from finback_kernels.gpu.common import inverse_of_power, pdl_wait_and_trigger, q8_scale, round_bf16
from finback_kernels.gpu.e4m3 import as_operand, to_e4m3
from finback_kernels.gpu.pairs import from_e8m0, load_angles, q4i_scale, round_e2m1, split_pairs, spread, turn

NO_SCORE = tl.constexpr(float("-inf"))
LEAST_SCORE = tl.constexpr(-3e38)


@triton.jit
def count_columns(num_visible: tl.tensor, G: tl.constexpr) -> tl.tensor:
    num_columns = num_visible
    if G.within:  # the last candidate is the newest block, which may be partly filled
        limit = (G.num_blocks - 1) * G.block_size + (num_visible - 1) % G.block_size + 1
        num_columns = tl.minimum(num_visible, limit)
    return num_columns


@triton.jit
def _entry_slots(entry: tl.tensor, wanted: tl.tensor, pages: tl.tensor, G: tl.constexpr) -> tl.tensor:
    return tl.load(pages + entry // G.per_page, wanted, other=0) * G.per_page + entry % G.per_page


@triton.jit
def column_slots(
    column: tl.tensor, wanted: tl.tensor, num_visible: tl.tensor, blocks: tl.tensor, pages: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    """The cache slots of a row's columns. `blocks` and `pages` point at its candidates and its page table row."""
    entry = column
    if G.within:
        limited = num_visible > G.num_blocks * G.block_size
        block = tl.load(blocks + column // G.block_size, wanted & limited, other=0)
        entry = tl.where(limited, block * G.block_size + column % G.block_size, column)
    return _entry_slots(entry, wanted, pages, G)


@triton.jit
def change_basis(x: tl.tensor, basis: tl.tensor) -> tl.tensor:
    """For at least 16 float32 rows of BF16 values."""
    WIDTH: tl.constexpr = x.shape[1]
    channel = tl.arange(0, WIDTH)
    return round_bf16(tl.dot(x.to(tl.bfloat16), tl.load(basis + channel[:, None] * WIDTH + channel)) * WIDTH**-0.5)


@triton.jit
def _load_query(
    values: tl.tensor, head_weights: tl.tensor, rope: tl.tensor, basis: tl.tensor, G: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One token's heads, rotated and quantised. The factors include the head weights."""
    head = tl.arange(0, G.padded_heads)
    channel = tl.arange(0, G.padded_width)[None, :]
    inside = (head[:, None] < G.num_heads) & (channel < G.width)
    x = tl.load(values + head[:, None] * G.width + channel, inside, other=0.0).to(tl.float32)
    weights = tl.load(head_weights + head, head < G.num_heads, other=0.0)
    cos, sin = load_angles(rope, G.padded_width, G.width, G.num_angles)
    even, odd = split_pairs(x)
    even, odd = turn(even, odd, cos, sin)
    if basis is not None:
        even, odd = split_pairs(change_basis(tl.interleave(even, odd), basis))
    if G.fp8:
        x = tl.interleave(even, odd)
        largest = q8_scale(tl.max(tl.abs(x), 1))
        query, weights = as_operand(to_e4m3(x * inverse_of_power(largest)[:, None])), weights * largest
    else:
        scale = q4i_scale(even, odd)
        inverse, scale = spread(inverse_of_power(scale), 32), spread(scale, 32)
        query = tl.interleave(round_e2m1(even * inverse) * scale, round_e2m1(odd * inverse) * scale).to(tl.bfloat16)
    return query, weights


@triton.jit
def _widen(nibbles: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """An E2M1 code's bits, put in a float16's places, are its value over 2^14."""
    bits = ((nibbles & 7) << 9 | (nibbles & 8) << 12).to(tl.uint16)
    return (bits.to(tl.float16, bitcast=True) * 2.0**14).to(tl.bfloat16) * scale


@triton.jit
def _load_keys(codes: tl.tensor, scales: tl.tensor, slots: tl.tensor, G: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if G.fp8:
        keys = tl.load(codes + slots.to(tl.int64)[:, None] * G.width + tl.arange(0, G.width)[None, :])
        keys, factors = as_operand(keys), from_e8m0(tl.load(scales + slots))
    else:
        keys, factors = _widen_keys(codes, scales, slots, G), tl.full(slots.shape, 1.0, tl.float32)
    return keys, factors


@triton.jit
def _widen_keys(codes: tl.tensor, scales: tl.tensor, slots: tl.tensor, G: tl.constexpr) -> tl.tensor:
    slots = slots.to(tl.int64)[:, None]
    pair = tl.arange(0, G.padded_width // 2)[None, :]
    block = tl.arange(0, G.padded_width // 32)[None, :]
    packed = tl.load(codes + slots * (G.width // 2) + pair, pair < G.width // 2, other=0).to(tl.uint16)
    exponent = tl.load(scales + slots * (G.width // 32) + block, block < G.width // 32, other=0)
    scale = spread(from_e8m0(exponent).to(tl.bfloat16), 32)
    return tl.interleave(_widen(packed, scale), _widen(packed >> 4, scale))


@triton.jit
def _finish(scores: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """NaN becomes the least score, so that a selection is complete whatever the activations are."""
    return tl.where(wanted, tl.where(scores > LEAST_SCORE, scores, LEAST_SCORE), NO_SCORE)


@triton.jit
def _sharing_rows(
    positions: tl.tensor, req_indices: tl.tensor, local: tl.tensor, num_rows: int, G: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For the block of rows `local`: a request, and each row's columns if it shares that request's tiles, else 0.

    Sharing pays from about half a block. The request is that of the first half's last row, so that padding at the end
    of a step changes no row's kernel, and hence no bit of its scores.
    """
    request = tl.load(req_indices + tl.minimum(tl.min(local) + G.block_rows // 2 - 1, num_rows - 1))
    num_visible = (tl.load(positions + local, local < num_rows, other=-1) + 1) // G.ratio
    shares = (tl.load(req_indices + local, local < num_rows, other=-1) == request) & (num_visible > G.unscored)
    if G.within:
        shares &= num_visible <= G.num_blocks * G.block_size
    return request, tl.where(shares & (tl.sum(shares.to(tl.int32)) >= G.block_rows // 2), num_visible, 0)


@triton.jit(do_not_specialize=["positions", "req_indices", "table_stride", "first_token", "num_tiles", "may_share"])
def score_rows_kernel(
    values: tl.tensor,
    head_weights: tl.tensor,
    rope: tl.tensor,
    basis: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    positions: tl.tensor,
    req_indices: tl.tensor,
    page_table: tl.tensor,
    blocks: tl.tensor,
    scores: tl.tensor,
    maxima: tl.tensor,
    shared_queries: tl.tensor,
    shared_weights: tl.tensor,
    value_stride: int,
    weight_stride: int,
    table_stride: int,
    first_token: int,
    num_tiles: int,
    may_share: int,
    G: tl.constexpr,
) -> None:
    """The programs of a row take its tiles of KEYS columns in turn, or leave its query to `score_blocks_kernel`."""
    KEYS: tl.constexpr = G.tile
    local, split = tl.program_id(0), tl.program_id(1)
    token = first_token + local.to(tl.int64)
    scores += local * num_tiles * G.tile
    maxima += local * num_tiles * (G.tile // G.group)
    blocks += token * G.num_blocks
    pdl_wait_and_trigger()
    num_visible = (tl.load(positions + token) + 1) // G.ratio
    pages = page_table + tl.load(req_indices + token).to(tl.int64) * table_stride
    num_columns = count_columns(num_visible, G)
    if (num_columns <= G.unscored) | (split * KEYS >= num_columns):
        return
    shares = False
    if may_share:
        neighbour = local // G.block_rows * G.block_rows + tl.arange(0, G.block_rows)
        _, shared_columns = _sharing_rows(
            positions + first_token, req_indices + first_token, neighbour, tl.num_programs(0), G
        )
        shares = tl.max(tl.where(neighbour == local, shared_columns, 0)) > 0
    if shares & (split > 0):
        return
    query, weights = _load_query(
        values + token * value_stride, head_weights + token * weight_stride, rope + token * 2 * G.num_angles, basis, G
    )
    if shares:
        head = tl.arange(0, G.padded_heads)
        offset = (local // G.block_rows * G.num_heads + head) * G.block_rows + local % G.block_rows
        tl.store(shared_weights + offset, weights, head < G.num_heads)
        target = shared_queries + offset[:, None] * G.padded_width + tl.arange(0, G.padded_width)[None, :]
        tl.store(target, query, head[:, None] < G.num_heads)
        return
    # Two tiles are in flight at each step of the chain: candidate block, page, keys.
    STAGES: tl.constexpr = 7 if G.within else 5
    for tile in tl.range(split, tl.cdiv(num_columns, KEYS), tl.num_programs(1), num_stages=STAGES):
        column = tile * KEYS + tl.arange(0, KEYS)
        slots = column_slots(column, column < num_columns, num_visible, blocks, pages, G)
        keys, factors = _load_keys(codes, scales, slots, G)
        products = tl.dot(keys, tl.trans(query))
        score = _finish(tl.sum(tl.maximum(products, 0.0) * weights[None, :], 1) * factors, column < num_columns)
        tl.store(scores + column, score)
        group = tile * (KEYS // G.group) + tl.arange(0, KEYS // G.group)
        tl.store(maxima + group, tl.max(tl.reshape(score, [KEYS // G.group, G.group]), 1))


@triton.jit(do_not_specialize=["positions", "req_indices", "table_stride", "first_token", "num_tiles", "num_rows"])
def score_blocks_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    positions: tl.tensor,
    req_indices: tl.tensor,
    page_table: tl.tensor,
    scores: tl.tensor,
    maxima: tl.tensor,
    shared_queries: tl.tensor,
    shared_weights: tl.tensor,
    table_stride: int,
    first_token: int,
    num_tiles: int,
    num_rows: int,
    G: tl.constexpr,
) -> None:
    """The programs of a block of rows take its tiles of KEYS columns in turn."""
    ROWS: tl.constexpr = G.block_rows
    KEYS: tl.constexpr = G.tile
    lane = tl.arange(0, ROWS)
    local = tl.program_id(1) * ROWS + lane
    pdl_wait_and_trigger()
    request, num_columns = _sharing_rows(positions + first_token, req_indices + first_token, local, num_rows, G)
    pages = page_table + request.to(tl.int64) * table_stride
    longest = tl.max(num_columns)
    for tile in range(tl.program_id(0), tl.cdiv(longest, KEYS), tl.num_programs(0)):
        column = tile * KEYS + tl.arange(0, KEYS)
        keys, factors = _load_keys(codes, scales, _entry_slots(column, column < longest, pages, G), G)
        total = tl.zeros([ROWS, KEYS], tl.float32)
        for head in tl.range(G.num_heads, num_stages=3):
            offset = (tl.program_id(1) * G.num_heads + head) * ROWS + lane
            queries = tl.load(shared_queries + offset[:, None] * G.padded_width + tl.arange(0, G.padded_width)[None, :])
            total += tl.maximum(tl.dot(queries, tl.trans(keys)), 0.0) * tl.load(shared_weights + offset)[:, None]

        score = _finish(total * factors[None, :], column[None, :] < num_columns[:, None])
        best = tl.max(tl.reshape(score, [ROWS, KEYS // G.group, G.group]), 2)
        first_tile, shares = local[:, None] * num_tiles, num_columns[:, None] > 0
        group = tile * (KEYS // G.group) + tl.arange(0, KEYS // G.group)
        tl.store(scores + first_tile * KEYS + column[None, :], score, shares)
        tl.store(maxima + first_tile * (KEYS // G.group) + group[None, :], best, shares)
