"""Times sparse attention at V4.1's shapes beside FlashMLA: `python benchmark/sparse_attention.py [--plans]`.

A query has a window of 128 keys and 512 entries. Our time includes RoPE in both directions and the output's quantiser,
which FlashMLA's does not. It pads 8 heads to 64; in decode it reads V4's FP8 records, and in prefill BF16 keys.
With `--plans`, the columns are all our own ways to run each shape, which are first checked against the twin.
"""

import sys
from collections.abc import Callable
from functools import cache, partial

import torch
from timing import DEVICE, OURS, Calls, Row, Table, arange, ints, normal, num_calls, report
from torch import Tensor

from finback_kernels.attention import sparse_attention_hopper as hopper
from finback_kernels.attention import sparse_attention_portable as portable
from finback_kernels.attention.sparse_attention import Keys, sparse_attention
from finback_kernels.attention.sparse_attention_gpu import empty_output
from finback_kernels.formats import Format, Records, Rows
from finback_kernels.kv_cache.kv_store import rope_table

NUM_SLOTS, WIDTH, WINDOW, NUM_ENTRIES, PAGE = 2**19, 512, 128, 512, 64
PROMPT_SLOTS = 2**16  # one prompt's entries, of which each query picks some
MAX_DECODE = 384  # more queries than this are one prompt, whose windows overlap

Inputs = tuple[Tensor, Tensor, Keys, Keys, Tensor]


@cache
def records(format: Format) -> Records:
    return Records(*(part.repeat(NUM_SLOTS // 8192, 1) for part in format.encode(normal(8192, WIDTH))))


def make_inputs(num_queries: int, num_heads: int) -> list[Inputs]:
    decoding, inputs = num_queries <= MAX_DECODE, []
    for _ in range(num_calls(num_queries)):
        positions = ints(num_queries, low=WINDOW, high=NUM_SLOTS) if decoding else WINDOW + arange(num_queries)
        rope = rope_table.twin(positions, 10000 ** -torch.linspace(0, 1, 32, device=DEVICE))
        window = Keys(records(Format.Q8), positions[:, None] - arange(WINDOW))
        entries = Keys(
            records(Format.Q4C), ints(num_queries, NUM_ENTRIES, high=NUM_SLOTS if decoding else PROMPT_SLOTS)
        )
        sink = torch.linspace(-2, 8, num_heads, device=DEVICE)
        inputs.append((3 * normal(num_queries, num_heads, WIDTH), rope, window, entries, sink))
    return inputs


def ours(num_queries: int, num_heads: int) -> Calls:
    return [partial(sparse_attention, *inputs, num_heads // 8, True) for inputs in make_inputs(num_queries, num_heads)]


@cache
def v4_pages() -> Tensor:
    """A page holds 576 bytes of values for each token, then 8 of scales for each. The values are finite."""
    pages = ints(NUM_SLOTS // PAGE, (PAGE + 1) * 576, high=256, dtype=torch.uint8) & 0xBF
    pages[:, PAGE * 576 :] = 127
    return pages[:, : PAGE * 584].unflatten(1, (PAGE, 1, 584))


def flash_mla_decode(num_queries: int) -> Calls:
    from flash_mla import flash_mla_with_kvcache, get_mla_metadata

    schedule, pages = get_mla_metadata()[0], v4_pages()
    return [
        partial(
            flash_mla_with_kvcache,
            *(q[:, None], pages, None, None, WIDTH, schedule),
            indices=window.slots[:, None],
            attn_sink=sink,
            extra_k_cache=pages,
            extra_indices_in_kvcache=entries.slots[:, None],
            use_legacy=True,
        )
        for q, _, window, entries, sink in make_inputs(num_queries, 64)
    ]


def flash_mla_prefill(num_queries: int) -> Calls:
    from flash_mla import flash_mla_sparse_fwd

    options = {"use_legacy": True, "return_log2_lse": False}
    keys, calls = normal(PROMPT_SLOTS + WINDOW + num_queries, 1, WIDTH), []
    for q, _, window, entries, sink in make_inputs(num_queries, 64):
        slots = torch.cat([window.slots + PROMPT_SLOTS, entries.slots], 1)[:, None]
        calls.append(partial(flash_mla_sparse_fwd, q, keys, slots, WIDTH**-0.5, attn_sink=sink, **options))
    return calls


def checked(attend: Callable[..., None], num_queries: int, num_heads: int) -> Calls:
    """Compares the last queries with the unquantised twin. E4M3 alone is off by about 3% of a head's norm."""
    inputs = make_inputs(num_queries, num_heads)
    q, rope, window, entries, sink = inputs[0]
    out = empty_output(q, num_heads // 8)
    attend(hopper.Call(*inputs[0]), out)
    keys = (Keys(rows, slots[-64:]) for rows, slots in (window, entries))
    exact = sparse_attention.twin(q[-64:], rope[-64:], *keys, sink, 1, False).values.view_as(q[-64:]).float()
    actual = Rows(out.values[-64:], out.scales[-64:]).dequantize().view_as(exact)
    worst = ((actual - exact).norm(dim=-1) / exact.norm(dim=-1)).max()
    assert worst < 0.05, f"a head is off by {worst:.0%}"
    return [partial(attend, hopper.Call(*arguments), out) for arguments in inputs]


def row(num_queries: int, num_heads: int, others: dict[str, Callable[[], Calls]]) -> Row:
    label = f"{'decode' if num_queries <= MAX_DECODE else 'prefill'} {num_queries}, {num_heads} heads"
    num_flops = 4 * num_queries * num_heads * (WINDOW + NUM_ENTRIES) * WIDTH
    return Row(label, {OURS: partial(ours, num_queries, num_heads)} | others, num_flops)


def tables() -> list[Table]:
    rows = [
        row(count, heads, {"FlashMLA": partial(flash_mla_decode if count <= MAX_DECODE else flash_mla_prefill, count)})
        for heads in (64, 8)
        for count in (1, 8, 64, 384, 512, 8192)
    ]
    return [Table("Sparse attention", rows)]


def plan_table(num_heads: int) -> Table:
    geometry, rows = hopper.AttentionConfig(num_heads, 8, WIDTH, 64, WINDOW, NUM_ENTRIES), []
    for count in (1, 2, 4, 8, 16, 32, 64, 128, 512, 8192):
        ways = {"Triton": portable.attend} | {
            f"{plan.heads},{plan.warpgroups},{plan.splits}": partial(hopper.attend, plan=plan)
            for plan, _ in hopper.PLANS
            if plan.fits(geometry) and (plan.splits == 1 or count <= 128)
        }
        if count <= 128:
            ways["few"] = partial(hopper.attend_few, settled=False)
        if num_heads == 64:
            ways["wide"] = hopper.attend_wide
        rows.append(
            row(count, num_heads, {name: partial(checked, way, count, num_heads) for name, way in ways.items()})
        )
    return Table("By heads, warpgroups and splits", rows)


if __name__ == "__main__":
    report([plan_table(64), plan_table(8)] if "--plans" in sys.argv else tables())
