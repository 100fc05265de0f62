"""Attention by FlashMLA's sparse decoding kernel, which takes each query as a request of its own.

V4's and V4.1's caches are read as they lie (see `joined_records`). One kernel of ours first norms and rotates the
queries and pads their heads, and another rotates the results back and quantises them. V3.2's format has float32 scales
and is 2% larger than ours, so each query's rows are copied into it. That is the one form that also runs on Hopper.

A schedule is made anew by every call: an old one would be used silently, whatever the lengths have become.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from finback_kernels.attention.latent_attention import LatentCache
from finback_kernels.attention.sparse_attention import Keys, PagedKeys
from finback_kernels.attention.sparse_attention_hopper import AttentionConfig, Call
from finback_kernels.formats import Records, Rows
from finback_kernels.gpu.common import inverse_of_power, launch_options, pdl_wait_and_trigger, q8_scale, round_bf16
from finback_kernels.gpu.e4m3 import to_e4m3
from finback_kernels.gpu.pairs import from_e8m0, load_angles, split_pairs, turn
from finback_kernels.libraries import entries
from finback_kernels.libraries.joined_records import WIDTH, joined_stride

_HEADS, _KEYS = 64, 64  # the library takes once or twice so many heads, and lists in multiples of so many keys
_ROTARY, _LATENT_BYTES = 64, 656  # of V3.2's row: 512 codes, four float32 scales, then the rotated channels in BF16
_PASS_QUERIES, _PASS_LATENT_BYTES = 1024, 200 * 2**20  # either keeps the temporaries below the indexer's scratch
_BLOCK_HEADS, _BLOCK_SLOTS, _BLOCK_ROWS = 8, 1024, 16


@triton.jit
def _rotated(x: tl.tensor, rope: tl.tensor, sign: tl.constexpr, ANGLES: tl.constexpr) -> tl.tensor:
    cos, sin = load_angles(rope, x.shape[1], x.shape[1], ANGLES)
    even, odd = split_pairs(x)
    even, odd = turn(even, odd, cos, sign * sin)
    return tl.interleave(even, odd)


@triton.jit
def _rotate_queries_kernel(
    q: tl.tensor,
    rope: tl.tensor,
    out: tl.tensor,
    norm_eps: float | None,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ANGLES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The heads past HEADS become zeros."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    channel = tl.arange(0, DIM)[None, :]
    pdl_wait_and_trigger()
    x = tl.load(q + (token * HEADS + head) * DIM + channel, head < HEADS, 0.0).to(tl.float32)
    if norm_eps is not None:
        x = round_bf16(x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + norm_eps))
    x = _rotated(x, rope + token * 2 * ANGLES, 1.0, ANGLES)
    tl.store(out + (token * tl.num_programs(1) * BLOCK + head) * DIM + channel, x)


@triton.jit
def _quantize_heads_kernel(
    mixed: tl.tensor,
    rope: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    PADDED_HEADS: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ANGLES: tl.constexpr,
) -> None:
    token, group = tl.program_id(0).to(tl.int64), tl.program_id(1)
    cells = (group * GROUP_HEADS + tl.arange(0, GROUP_HEADS)[:, None]) * DIM + tl.arange(0, DIM)[None, :]
    pdl_wait_and_trigger()
    x = tl.load(mixed + token * PADDED_HEADS * DIM + cells).to(tl.float32)
    x = _rotated(x, rope + token * 2 * ANGLES, -1.0, ANGLES)
    scale = q8_scale(tl.max(tl.abs(x)))
    tl.store(values + token * tl.num_programs(1) * GROUP_HEADS * DIM + cells, to_e4m3(x * inverse_of_power(scale)))
    tl.store(scales + token * tl.num_programs(1) + group, scale)


@triton.jit(do_not_specialize=["positions", "req_indices", "table_stride", "width"])
def _list_entries_kernel(
    page_table: tl.tensor,
    positions: tl.tensor,
    req_indices: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    table_stride: int,
    width: int,
    RATIO: tl.constexpr,
    PER_PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A query that sees no entry gets a list of one -1, as the library is not known to take an empty one."""
    token, entry = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait_and_trigger()
    count = (tl.load(positions + token) + 1) // RATIO
    pages = page_table + tl.load(req_indices + token).to(tl.int64) * table_stride
    listed = tl.load(pages + entry // PER_PAGE, entry < count, 0) * PER_PAGE + entry % PER_PAGE
    tl.store(slots + token * width + entry, tl.where(entry < count, listed, -1), entry < width)
    tl.store(lengths + token, tl.maximum(count, 1))


def fits(config: AttentionConfig, q: Tensor, settled: bool) -> bool:
    return config.joined and config.heads <= 2 * _HEADS and config.group_heads in (1, 2, 4, 8, 16)


def attend(call: Call, out: Rows) -> None:
    """Fills `out`."""
    (_, num_heads, dim), num_groups, num_angles = call.q.shape, out.scales.shape[1], call.rope.shape[2]
    padded_heads = _round_up(num_heads, _HEADS)
    sink = call.sink if padded_heads == num_heads else pad(call.sink, (0, padded_heads - num_heads))
    for first in range(0, len(call.q), _PASS_QUERIES):
        part = slice(first, first + _PASS_QUERIES)
        q, rope = call.q[part], call.rope[part]
        rotated = q.new_empty(len(q), 1, padded_heads, dim)
        _rotate_queries_kernel[len(q), padded_heads // _BLOCK_HEADS](
            q, rope, rotated, call.norm_eps, num_heads, dim, num_angles, _BLOCK_HEADS, **launch_options()
        )
        options = _extra_keys(call.entries, part) if call.entries else {}
        window = _as_pages(call.window.cache), _as_lists(call.window.slots[part])
        mixed = _decode(rotated, *window, dim**-0.5, attn_sink=sink, **options)
        _quantize_heads_kernel[len(q), num_groups](
            *(mixed, rope, out.values[part], out.scales[part], padded_heads, num_heads // num_groups, dim, num_angles),
            **launch_options(),
        )


def _extra_keys(keys: Keys | PagedKeys, part: slice) -> dict[str, Tensor]:
    cache = {"extra_k_cache": _as_pages(keys.cache)}
    if isinstance(keys, Keys):
        return cache | {"extra_indices_in_kvcache": _as_lists(keys.slots[part])}
    positions, per_page = keys.positions[part], keys.page_size // keys.ratio
    width = _round_up(keys.page_table.shape[1] * per_page, _KEYS)
    slots, lengths = positions.new_empty(len(positions), 1, width), torch.empty_like(positions)
    _list_entries_kernel[len(positions), triton.cdiv(width, _BLOCK_SLOTS)](
        *(keys.page_table, positions, keys.req_indices[part], slots, lengths, keys.page_table.stride(0), width),
        *(keys.ratio, per_page, _BLOCK_SLOTS),
        **launch_options(),
    )
    return cache | {"extra_indices_in_kvcache": slots, "extra_topk_length": lengths}


def _as_pages(cache: Records) -> Tensor:
    """The library only multiplies a page's number by its size, so any size that divides the cache will do."""
    row_bytes, page_rows = joined_stride(cache), math.gcd(len(cache.codes), _KEYS)
    assert row_bytes == cache.codes.shape[1] + cache.scales.shape[1], "FlashMLA reads only joined records"
    return cache.codes.as_strided((len(cache.codes), row_bytes), (row_bytes, 1)).view(-1, page_rows, 1, row_bytes)


def _as_lists(slots: Tensor) -> Tensor:
    missing = -slots.shape[1] % _KEYS
    return (pad(slots, (0, missing), value=-1) if missing else slots)[:, None]


def _decode(q: Tensor, cache: Tensor, indices: Tensor, scale: float, **options: Tensor | bool) -> Tensor:
    library = entries.load(entries.FLASH_MLA)
    schedule, _ = library.get_mla_metadata()
    return library.flash_mla_with_kvcache(
        q, cache, None, None, WIDTH, schedule, softmax_scale=scale, is_fp8_kvcache=True, indices=indices, **options
    )[0]


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


@triton.jit
def _join_queries_kernel(
    absorbed: tl.tensor,
    q: tl.tensor,
    rope: tl.tensor,
    out: tl.tensor,
    q_stride: int,
    HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    channel, turning = tl.arange(0, LATENT)[None, :], tl.arange(0, ROTARY)[None, :]
    out += (token * tl.num_programs(1) * BLOCK + head) * (LATENT + ROTARY)
    pdl_wait_and_trigger()
    tl.store(out + channel, tl.load(absorbed + (token * HEADS + head) * LATENT + channel, head < HEADS, 0.0))
    x = tl.load(q + token * q_stride + head * (PLAIN + ROTARY) + PLAIN + turning, head < HEADS, 0.0).to(tl.float32)
    tl.store(out + LATENT + turning, _rotated(x, rope + token * ROTARY, 1.0, ROTARY // 2))


@triton.jit
def _copy_latents_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    rotary: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    indices: tl.tensor,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Copies the row at each slot to that slot's place. Codes, rotated channels and `rows` are counted in words."""
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    word, turning = tl.arange(0, LATENT)[None, :], tl.arange(0, ROTARY)[None, :]
    rows += place * (LATENT + 4 + ROTARY)
    pdl_wait_and_trigger()
    slot = tl.load(slots + place).to(tl.int64)
    is_used = slot >= 0
    tl.store(indices + place, tl.where(is_used, place, -1))
    # An unused place gets zeros, since the library may load a row for it and weigh that by 0.
    tl.store(rows + word, tl.load(codes + slot * LATENT + word, is_used, 0))
    scale = from_e8m0(tl.load(scales + slot, is_used, 127)).to(tl.int32, bitcast=True)
    tl.store(rows + LATENT + tl.arange(0, 4)[None, :], scale)
    tl.store(rows + LATENT + 4 + turning, tl.load(rotary + slot * ROTARY + turning, is_used, 0))


def fits_latents(q: Tensor, cache: LatentCache, slots: Tensor) -> bool:
    return (cache.latents.codes.shape[1], cache.rotary.shape[1]) == (WIDTH, _ROTARY) and q.shape[1] <= 2 * _HEADS


def attend_latents(latents: Tensor, q: Tensor, rope: Tensor, cache: LatentCache, slots: Tensor, scale: float) -> None:
    """Replaces the absorbed queries `latents` [T, H, C] by their results. `scale` takes logits to base 2."""
    num_heads, padded_heads, lists = q.shape[1], _round_up(q.shape[1], _HEADS), _as_lists(slots)
    num_queries = max(_PASS_LATENT_BYTES // (lists.shape[2] * _LATENT_BYTES) // 4 * 4, 4)  # parts stay aligned
    for first in range(0, len(q), num_queries):
        part = slice(first, first + num_queries)
        own, indices = latents[part], torch.empty_like(lists[part])
        joined = q.new_empty(len(own), 1, padded_heads, WIDTH + _ROTARY)
        _join_queries_kernel[len(own), padded_heads // _BLOCK_HEADS](
            *(own, q[part], rope[part], joined, q.stride(0), num_heads, q.shape[2] - _ROTARY, WIDTH, _ROTARY),
            _BLOCK_HEADS,
            **launch_options(),
        )
        rows = indices.new_empty(indices.numel() // _KEYS, _KEYS, 1, _LATENT_BYTES // 4)
        _copy_latents_kernel[(indices.numel() // _BLOCK_ROWS,)](
            *(cache.latents.codes.view(torch.int32), cache.latents.scales, cache.rotary.view(torch.int32)),
            *(lists[part], rows, indices, WIDTH // 4, _ROTARY // 2, _BLOCK_ROWS),
            **launch_options(),
        )
        mixed = _decode(joined, rows.view(torch.uint8), indices, scale * math.log(2), use_legacy=True)
        own.copy_(mixed[:, 0, :num_heads])
