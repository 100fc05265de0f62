"""Times V3.2's attention, up projections included, and its indexer at the real shapes, inside CUDA graphs.

python benchmark/latent_attention.py
"""

from collections.abc import Callable
from functools import partial

import torch
from triton.testing import do_bench_cudagraph

from finback_kernels.attention.latent_attention import LatentCache, UpProjections, latent_attention
from finback_kernels.formats import Format, hadamard
from finback_kernels.indexer.entries import Queries, Sequences, select_entries
from finback_kernels.kv_cache.kv_store import rope_table

QUERY_COUNTS = (1, 8, 64, 512, 8192)
CONTEXT, NUM_SELECTED, PAGE_SIZE = 32_768, 2048, 64
FLOPS_PER_KEY = 2 * (576 + 512)  # for each head


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def last_rows(count: int) -> Sequences:
    """The end of one request. Up to 64 rows are launched as decode rows are."""
    positions = torch.arange(CONTEXT - count, CONTEXT, dtype=torch.int32)
    pages = torch.randperm(CONTEXT // PAGE_SIZE, dtype=torch.int32)[None]
    return Sequences(positions, 0 * positions, positions.new_tensor([0, count]), pages, PAGE_SIZE, 1, count <= 64)


def microseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()  # the inputs were made on another stream than the one that is timed
    return 1000 * do_bench_cudagraph(call, rep=5)


def main() -> None:
    torch.set_default_device("cuda")
    cache = LatentCache(Format.Q8R.encode(normal(CONTEXT, 512)), normal(CONTEXT, 64))
    keys, basis = Format.Q8R.encode(normal(CONTEXT, 128)), hadamard(128).bfloat16()
    print(f"{torch.cuda.get_device_name()}, {NUM_SELECTED} of {CONTEXT} keys")
    for count in QUERY_COUNTS:
        sequences, slots = last_rows(count), torch.empty(count, NUM_SELECTED, dtype=torch.int32)
        rope = rope_table(sequences.positions, torch.rand(32))
        queries = Queries(normal(count, 64 * 128), torch.randn(count, 64), rope, basis, Format.Q8R)
        select = partial(select_entries, CONTEXT, queries, keys, sequences, None, True, slots)
        print(f"{count:5} queries: indexer {microseconds(select):8.1f} us", end="")
        for num_heads in (128, 16):
            up = UpProjections(*(normal(num_heads, 256, 512) / 23).split(128, 1))
            attend = partial(latent_attention, normal(count, num_heads, 192), rope, up, cache, slots, 0.135, True)
            micros = microseconds(attend)
            teraflops = count * num_heads * NUM_SELECTED * FLOPS_PER_KEY / micros / 1e6
            print(f"; {num_heads} heads {micros:8.1f} us, {teraflops:3.0f} TFLOP/s", end="")
        print(flush=True)


if __name__ == "__main__":
    main()
