"""Times a prefill's gather from an Engram table in host memory, on huge pages and on small ones.

    python benchmark/host_table.py [--gigabytes 64.5] [--tokens 8192] [--pages huge small]

The table is made, pinned and read as in a server. For small pages the kernel is told to give this process no huge ones.
"""

import argparse
import ctypes
import os
import platform
import statistics
import time
from pathlib import Path

import torch

from finback.bench.presets import PRESETS
from finback.models.deepseek_v41.config import read_hf_config
from finback.parallel.groups import Group
from finback.parallel.host_memory import huge_page_share, pin, shared_bytes
from finback_kernels.engram.ngrams import Hasher, engram_gather
from finback_kernels.formats import SCALE_BLOCK, Records

PR_SET_THP_DISABLE = 41
E4M3_ONE, E8M0_ONE = 0x38, 127
REPEATS = 9
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def describe_host():
    print(f"{torch.cuda.get_device_name() if DEVICE.type == 'cuda' else 'No GPU'}; Linux {platform.release()}")
    for name in ("enabled", "shmem_enabled", "defrag"):
        path = Path("/sys/kernel/mm/transparent_hugepage", name)
        print(f"  {path}: {path.read_text().strip() if path.exists() else 'absent'}")
    print(f"  IOMMU groups: {len(list(Path('/sys/kernel/iommu_groups').glob('*')))}", flush=True)


def even_hasher(hf_config, num_rows):
    """Each n-gram size and head has an equal run of the rows."""
    shape = (hf_config.engram_max_ngram_size - 1, hf_config.engram_n_heads)
    sizes = torch.full(shape, num_rows // (shape[0] * shape[1])) - torch.arange(shape[0] * shape[1]).view(shape)
    multipliers = 2 * torch.randint(2**44, (shape[0] + 1,)) + 1
    classes = torch.arange(hf_config.vocab_size, dtype=torch.int32)
    offsets = sizes.flatten().cumsum(0).view(shape) - sizes
    return Hasher(classes.to(DEVICE), 0, multipliers.to(DEVICE), sizes.to(DEVICE), offsets.to(DEVICE))


def gather_milliseconds(hasher, table, num_tokens):
    """Of fresh tokens, since rows that were just read are still in the TLB."""
    ids = torch.randint(len(hasher.classes), (num_tokens, len(hasher.multipliers)), dtype=torch.int32, device=DEVICE)
    token_ids, history = ids[:, 0].contiguous(), ids[:, 1:].contiguous()
    ids.sum().item()
    began = time.perf_counter()
    rows = engram_gather(token_ids, history, hasher, table, torch.bfloat16)
    rows[0, 0].item()
    seconds = time.perf_counter() - began
    assert (rows == 1).all()
    return 1000 * seconds


def measure(pages, hf_config, num_rows, num_tokens):
    ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (pages == "small", 0, 0, 0)))
    began, width = time.perf_counter(), hf_config.engram_head_dim
    table = Records(*(shared_bytes((num_rows, columns), Group()) for columns in (width, width // SCALE_BLOCK)))
    table.codes.fill_(E4M3_ONE)
    table.scales.fill_(E8M0_ONE)
    size, share, filled = table.codes.nbytes + table.scales.nbytes, huge_page_share(table.codes), time.perf_counter()
    print(
        f"{pages} pages: {size / 1e9:.1f} GB, {share:.0%} on huge pages, filled in {filled - began:.1f} s", flush=True
    )
    if DEVICE.type == "cuda":
        table = Records(*map(pin, table))
        print(f"  pinned in {time.perf_counter() - filled:.1f} s", flush=True)
    hasher = even_hasher(hf_config, num_rows)
    times = [gather_milliseconds(hasher, table, num_tokens) for _ in range(1 + REPEATS)][1:]  # the first compiles
    print(
        f"  gather of {num_tokens} tokens: median {statistics.median(times):.2f} ms, "
        f"from {min(times):.2f} to {max(times):.2f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--gigabytes", type=float, default=64.5)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--pages", nargs="+", choices=("huge", "small"), default=["huge", "small"])
    options = parser.parse_args()
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    describe_host()
    hf_config = read_hf_config(PRESETS["v41-slice"].settings)
    row_bytes = hf_config.engram_head_dim + hf_config.engram_head_dim // SCALE_BLOCK
    for pages in options.pages:
        measure(pages, hf_config, int(options.gigabytes * 1e9 / row_bytes), options.tokens)


if __name__ == "__main__":
    main()
