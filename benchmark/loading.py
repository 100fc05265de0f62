"""Writes a checkpoint in V4.1's released format, loads it, and prints the rate and the peak of host memory.

    python benchmark/loading.py [--layers 16] [--shares 1 8] [--cold] [flags of finback serve]

The checkpoint is the `v41-slice` preset with fewer layers, about 1.1 GB each. It goes to the temporary folder.
"""

import argparse
import functools
import json
import math
import os
import resource
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from tokenizers import Tokenizer, models

from finback.bench.presets import PRESETS
from finback.config import resolve_config
from finback.entrypoints.command_line import read_command_line
from finback.models import family
from finback.models.weights import FIXED_DTYPES, Catalog
from finback.parallel.groups import Group, Ranks, Share
from finback.planning.outline import META
from finback.worker.checkpoint import open_weights
from finback.worker.device import device_name, open_device, storage_bytes
from finback.worker.dummy import DummyWeights

CPU = torch.device("cpu")
BLOCK_ELEMENTS = 2**22  # a tensor repeats one random block
NUM_SHARDS = 8


@functools.cache
def random_block(stored, typical):
    return DummyWeights(0).read("", (BLOCK_ELEMENTS,), stored, CPU, typical=typical).view(torch.uint8).numpy().data


def write_shard(path, tensors):
    """Streams, where the library would want all of a shard's tensors in memory."""
    header, runs, start = {}, [], 0
    for name, shape, stored, _, typical, _ in tensors:
        dtype, size = (stored.value, math.prod(shape)) if stored in FIXED_DTYPES else ("BF16", 2 * math.prod(shape))
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, start := start + size]}
        runs.append((random_block(stored, 2.0 ** round(math.log2(typical))), size))
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for block, size in runs:
            file.writelines(block[: size - done] for done in range(0, size, len(block)))


def write_checkpoint(folder, flags):
    config = resolve_config(**flags | {"load_format": "dummy"})
    parts = family.allocate(config, Catalog(), META)[1].parts()
    words = {f"w{number}": number for number in range(config.model.settings["engram_compressed_vocab_size"])}
    Tokenizer(models.WordLevel(words, unk_token="w0")).save(str(folder / "tokenizer.json"))
    count = -(-len(parts) // NUM_SHARDS)
    shards = {folder / f"model-{i}.safetensors": parts[i * count : (i + 1) * count] for i in range(NUM_SHARDS)}
    with ThreadPoolExecutor(NUM_SHARDS) as threads:
        list(threads.map(write_shard, shards, shards.values()))
    weight_map = {name: path.name for path, tensors in shards.items() for name, *_ in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return list(shards)


def evict(path):
    with path.open("rb") as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def peak_host_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def load(config, device, num_ranks):
    """As the first rank of that many under tensor parallelism, without the others."""
    ranks = Ranks(Group(0, num_ranks), Group(0, num_ranks), Group(), Group(), Group(), expert_width=Share(0, num_ranks))
    began = time.perf_counter()
    with open_weights(config, quiet=True) as weights:
        model, slots = family.load(config, weights, device, ranks)
    if device.type == "cuda":
        torch.cuda.synchronize()
    seconds, gigabytes = time.perf_counter() - began, weights.num_bytes_loaded / 1e9
    print(
        f"TP{num_ranks}: {gigabytes:.1f} GB in {len(slots.parts())} tensors, {seconds:.1f} s, "
        f"{gigabytes / seconds:.2f} GB/s; peak host memory {peak_host_gigabytes():.2f} GB, "
        f"of which the model keeps {storage_bytes(model, 'cpu') / 1e9:.2f}",
        flush=True,
    )
    if device.type == "cuda":
        torch.cuda.empty_cache()
        held, reserved = storage_bytes(model, "cuda") / 1e9, torch.cuda.memory_reserved() / 1e9
        print(f"  GPU memory: {held:.1f} GB of weights in {reserved:.1f} GB reserved", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--shares", type=int, nargs="+", default=[1, 8], help="load one rank of each of these TP sizes")
    parser.add_argument("--cold", action="store_true", help="drop the files from the page cache before each load")
    options, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        folder, settings = Path(name), PRESETS["v41-slice"].settings | {"num_hidden_layers": options.layers}
        (folder / "config.json").write_text(json.dumps(settings))
        flags, began = read_command_line(others) | {"model_path": name}, time.perf_counter()
        paths = write_checkpoint(folder, flags)
        size, seconds = sum(path.stat().st_size for path in paths) / 1e9, time.perf_counter() - began
        config = resolve_config(**flags)
        device = open_device(config)
        torch.zeros(1, device=device)
        print(
            f"{device_name(device)}: wrote {size:.1f} GB in {seconds:.0f} s; host memory {peak_host_gigabytes():.2f} GB"
        )
        for num_ranks in options.shares:
            for path in paths if options.cold else ():
                evict(path)
            load(config, device, num_ranks)


if __name__ == "__main__":
    main()
