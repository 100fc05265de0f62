"""Times a trainer's round on the `v41-slice` preset: releasing memory, resuming it, and updating every weight.

    python benchmark/weight_updates.py [flags of finback serve]

The tensors are on the server's GPU and go to `Engine` a layer at a time. Every layer gets the same ones, so that the
trainer's side takes a few GB.
"""

import json
import re
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import torch
from tokenizers import Tokenizer, models

from finback import Engine
from finback.bench.presets import PRESETS
from finback.config import resolve_config
from finback.entrypoints.command_line import read_command_line
from finback.messages.tensors import pack
from finback.models.family import allocate
from finback.models.weights import Catalog, Stored
from finback.planning.outline import META
from finback.worker.control.arrivals import scales_name
from finback.worker.dummy import DummyWeights

LAYER = re.compile(r"layers\.\d+\.")
REQUEST = {"input_ids": list(range(100)), "sampling_params": {"temperature": 0, "max_new_tokens": 8}}


def make_buckets(parts, device, *, unquantized):
    scales = {scales_name(part) for part in parts if part.encoding} if unquantized else ()
    weights, made, buckets = DummyWeights(0), {}, defaultdict(list)
    for part in (part for part in parts if part.name not in scales):
        if (kind := (LAYER.sub("", part.name), part.shape)) not in made:
            if unquantized and part.encoding:
                shape = part.shape[0], part.shape[1] * (1 if part.stored is Stored.E4M3 else 2)
                part = part._replace(shape=shape, stored=Stored.VALUES, typical=shape[1] ** -0.5)
            tensor = weights.read_part(part, device)
            made[kind] = tensor.view(torch.float8_e4m3fn) if part.stored is Stored.E4M3 else tensor
        buckets[layer[0] if (layer := LAYER.match(part.name)) else ""].append((part.name, made[kind]))
    return list(buckets.values())


@contextmanager
def timed(label):
    began = time.perf_counter()
    yield
    print(f"{label}: {time.perf_counter() - began:.2f} s", flush=True)


def update(engine, label, buckets, *, flattened=True):
    def send(bucket):
        if not flattened:
            return engine.update_weights_from_tensor(bucket)
        return engine.update_weights_from_tensor([pack(bucket, flattened=True)], "flattened_bucket")

    tensors = [tensor for bucket in buckets for _, tensor in bucket]
    with timed(f"Update from {label}, {sum(each.nbytes for each in tensors) / 1e9:.1f} GB in {len(tensors)} tensors"):
        outcomes = [engine.begin_weight_update(), *map(send, buckets)]
        outcomes.append(engine.end_weight_update())
    assert all(has_succeeded for has_succeeded, _ in outcomes), outcomes


def measure(engine, released, unquantized, free_gigabytes):
    update(engine, "released tensors, in the place of dummy weights", released)
    expected, while_serving = engine.generate(**REQUEST)["output_ids"], free_gigabytes()
    with timed("Release"):
        engine.release_memory_occupation()
    given_back = free_gigabytes() - while_serving
    with timed(f"Resume of {given_back:.1f} GB"):
        engine.resume_memory_occupation()
    update(engine, "released tensors in flattened buckets", released)
    assert engine.generate(**REQUEST)["output_ids"] == expected
    update(engine, "BF16 tensors in flattened buckets", unquantized)
    torch.cuda.empty_cache()  # the flattened copies would leave the server no room on a shared card
    update(engine, "released tensors with a handle each", released, flattened=False)
    engine.shutdown()
    total = free_gigabytes() - while_serving
    print(f"The server took {total:.1f} GB in all" + (f", and released {given_back / total:.1%}" if total > 0 else ""))


def main(arguments):
    with tempfile.TemporaryDirectory() as folder:
        settings = PRESETS["v41-slice"].settings
        Path(folder, "config.json").write_text(json.dumps(settings))
        words = {f"w{number}": number for number in range(settings["engram_compressed_vocab_size"])}
        Tokenizer(models.WordLevel(words, unk_token="w0")).save(f"{folder}/tokenizer.json")
        own = {"model_path": folder, "load_format": "dummy", "skip_tokenizer_init": True, "enable_memory_saver": True}
        config = resolve_config(**(flags := read_command_line(arguments) | own))
        parts, device = allocate(config, Catalog(), META)[1].parts(), torch.device(config.device)
        forms = [make_buckets(parts, device, unquantized=each) for each in (False, True)]
        with Engine(**flags) as engine:
            measure(engine, *forms, lambda: torch.cuda.mem_get_info()[0] / 1e9 if device.type == "cuda" else 0.0)


if __name__ == "__main__":
    main(sys.argv[1:])
