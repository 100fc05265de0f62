"""Times the cache stores and Engram at V4.1's shapes, and V4's compressors: `python benchmark/stores.py`."""

from functools import cache, partial

import torch
from timing import DEVICE, OURS, Calls, Row, Table, arange, ints, normal, num_calls, report

from finback_kernels.engram import ngrams as engram
from finback_kernels.formats import Format, Records, hadamard
from finback_kernels.kv_cache import block_pooling, kv_store

NUM_SLOTS, KEY_WIDTH, PAGE, TABLE_ROWS, EPS = 8200, 128, 64, 20011, 1e-20


def pool(format: Format, width: int) -> Records:
    return format.allocate(NUM_SLOTS, width, torch.bfloat16, DEVICE)


def rope_table(num_rows: int) -> partial[torch.Tensor]:
    return partial(kv_store.rope_table, arange(num_rows), normal(32).float())


def window_lookup(num_rows: int) -> partial[torch.Tensor]:
    positions = arange(num_rows)
    return partial(kv_store.window_lookup, positions, 0 * positions, 0 * positions, ints(1, 256, high=100), PAGE, 128)


def store_window(num_rows: int) -> partial[object]:
    inputs = (normal(num_rows, 1792), normal(1280), normal(512), rope_table(num_rows)())
    return partial(kv_store.store_window, *inputs, pool(Format.Q8, 512), arange(num_rows), EPS, True)


def store_compressed(num_rows: int, ratio: int) -> partial[None]:
    tensors = (normal(512), normal(KEY_WIDTH, 512), normal(KEY_WIDTH), normal(32).float())
    open_groups, positions = normal(NUM_SLOTS // 2, 1024).float(), arange(1, num_rows + 1)
    pools = kv_store.CompressedCache(pool(Format.Q4C, 512), pool(Format.Q4I, KEY_WIDTH), open_groups)
    weights, projected = kv_store.CompressorWeights(*tensors, ratio, EPS), normal(num_rows, ratio * 512).float()
    return partial(kv_store.store_compressed, weights, projected, pools, positions, positions, positions, True)


def store_blocks(num_rows: int, ratio: int) -> partial[None]:
    """Up to 64 rows each close a block of their own request, and more are one prompt."""
    poolings, blocks, rows, page = [], [], arange(num_rows), 128
    for width, basis in [(512, None), (KEY_WIDTH, hadamard(KEY_WIDTH).to(normal(1)))][: 2 if ratio == 4 else 1]:
        columns = 2 * width if ratio == 4 else width
        pooling = block_pooling.Pooling(normal(width), normal(ratio, columns).float(), normal(32).float(), basis, EPS)
        poolings.append(pooling)
        blocks.append(block_pooling.Blocks(pool(pooling.format, width), normal(64, 16, 2 * columns).float()))
    if num_rows <= 64:
        slots = page * rows + page - 1
        places = block_pooling.Places(slots % page, rows, slots, slots, rows[:, None], page)
    else:
        places = block_pooling.Places(rows, 0 * rows, rows, rows, arange(64)[None], page)
    projected = normal(num_rows, sum(pooling.num_inputs for pooling in poolings)).float()
    return partial(block_pooling.store_blocks, tuple(poolings), projected, tuple(blocks), places, True)


@cache
def engram_table(on_host: bool) -> Records:
    parts = (ints(24 * TABLE_ROWS, width, high=127, dtype=torch.uint8) for width in (256, 8))
    return Records(*(part.cpu().pin_memory() if on_host else part for part in parts))


def engram_gather(num_rows: int, on_host: bool) -> partial[torch.Tensor]:
    sizes, multipliers = torch.full((3, 8), TABLE_ROWS, device=DEVICE), ints(4, high=2**45, dtype=torch.int64)
    hasher = engram.Hasher(ints(1000, high=99092), 2, multipliers, sizes, sizes.flatten().cumsum(0).view(3, 8) - sizes)
    tokens = (ints(num_rows, high=1000), ints(num_rows, 3, high=1000))
    return partial(engram.engram_gather, *tokens, hasher, engram_table(on_host), torch.bfloat16)


def engram_update(num_rows: int) -> partial[torch.Tensor]:
    inputs = (normal(num_rows, 4, 5120), normal(num_rows, 5 * 5120), normal(4, 5120).float())
    return partial(engram.engram_update, *inputs, EPS)


MAKERS = {
    "rope_table": rope_table,
    "window_lookup": window_lookup,
    "store_window": store_window,
    "store_compressed, ratio 1": partial(store_compressed, ratio=1),
    "store_compressed, ratio 2": partial(store_compressed, ratio=2),
    "store_blocks, ratio 4": partial(store_blocks, ratio=4),
    "store_blocks, ratio 128": partial(store_blocks, ratio=128),
    "engram_gather": partial(engram_gather, on_host=False),
    "engram_gather, host table": partial(engram_gather, on_host=True),
    "engram_update": engram_update,
}


def calls(name: str, num_rows: int) -> Calls:
    return [MAKERS[name](num_rows) for _ in range(num_calls(num_rows))]


def tables() -> list[Table]:
    rows = [
        Row(f"{name}, {size} rows", {OURS: partial(calls, name, size)}) for name in MAKERS for size in (1, 64, 8192)
    ]
    return [Table("Stores and Engram", rows)]


if __name__ == "__main__":
    report(tables())
