"""Compiles the Triton kernels that a GPU other than Hopper launches, at the real widths and without a GPU.

`python -m support.portable [--every-variant] [PATTERN]` runs each family on the `meta` device, compiles the launched
kernels whose names match for SM90 and SM100, and prints JSON. As `dry_run` does, it patches Triton for good.
"""

import argparse
import importlib
import inspect
import json
import multiprocessing
import os
import pkgutil
import re
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from finback.bench.presets import PRESETS
from finback.worker.layout import Stage
from finback.worker.warm_up import passes, run_padding
from finback_kernels import gpu
from finback_kernels.gpu import indexer, nvrtc, tiles
from finback_kernels.ops.masking import WORD_BITS, mask_logits
from support import dry_run
from support.pipelines import overwritten_operands
from support.runner import tiny_config

CAPABILITIES = (90, 100)
SHARED_BYTES, TENSOR_MEMORY_COLUMNS = 227 * 1024, 512  # a block's limits

GQA = {
    "architectures": ["Qwen3MoeForCausalLM"],
    **{"vocab_size": 151_936, "hidden_size": 2048, "intermediate_size": 6144, "max_position_embeddings": 40_960},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "num_hidden_layers": 2},
    **{"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 768, "mlp_only_layers": [0]},
}


def few_layers(preset, count):
    settings = PRESETS[preset].settings | {"num_hidden_layers": count}
    if ratios := settings.get("compress_ratios"):
        settings["compress_ratios"] = ratios[:count] + [0] * 3
    return settings


def launches():
    """Pairs of `config.json` and flags."""
    v41 = json.loads((Path(tiny_config().model_path) / "config.json").read_text())
    yield v41, {"json_model_override_args": dry_run.REAL_WIDTHS, "speculative_algorithm": "DSPARK", "page_size": 64}
    yield few_layers("v4-slice", 4), {"page_size": 128, "speculative_algorithm": "EAGLE", "tp_size": 2, "ep_size": 2}
    yield few_layers("v32-slice", 4), {"dsa_topk_backend": "flashinfer", "tp_size": 2, "moe_a2a_backend": "megamoe"}
    yield GQA, {}


def declared_kernels():
    """The Triton functions that their package launches anywhere."""
    names = [info.name for info in pkgutil.iter_modules(gpu.__path__)]
    modules = [importlib.import_module(f"{gpu.__name__}.{name}") for name in names]
    return {
        name_of(value)
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, triton.JITFunction)
        and (name.endswith("_kernel") or re.search(rf"\b{name}\[", inspect.getsource(module)))
    }


def name_of(function):
    return f"{function.fn.__module__.rpartition('.')[2]}.{function.__name__}"


def record_launches(every_size):
    """Returns each kernel's variants, as sources and options, and the CUDA C++ kernels that were asked for."""
    variants, cuda_kernels = defaultdict(dict), dry_run.record_variants()

    def note(self, key, signature, device, constexprs, options, attributes, warmup):
        variants[name_of(self)][key] = self.ASTSource(self, signature, constexprs, attributes), vars(options)

    triton.JITFunction._do_compile, nvrtc.is_hopper, tiles.empty_tiles = note, lambda device: False, lambda same: same
    indexer.propose = lambda provider, scores, lengths, count: lengths.new_empty(len(lengths), count)
    for settings, flags in launches():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(settings))
            sizes = {"max_running_requests": 64, "chunked_prefill_size": 8192, "max_total_tokens": None}
            config = tiny_config(model_path=folder, dtype="bfloat16", load_format="dummy", **sizes | flags)
        runner = dry_run.meta_runner(config)
        steps = passes(runner)
        for stage in Stage:
            own = [step for step in steps if step[0].stage is stage]
            longest = [step for step in own if step[1] == runner.context_limit]
            for step in own if every_size else longest[-1 if stage is not Stage.PREFILL else 0 :][:1]:
                run_padding(runner, *step)
    logits = torch.empty(1, GQA["vocab_size"], device=dry_run.META)
    words = logits.new_empty(1, GQA["vocab_size"] // WORD_BITS, dtype=torch.int32)
    mask_logits(logits, words, words.new_empty(1))
    return {name: list(by_key.values()) for name, by_key in variants.items()}, cuda_kernels


def fault_of(source, options, capability):
    try:
        kernel = triton.compile(source, GPUTarget("cuda", capability, 32), options | {"arch": f"sm{capability}"})
    except Exception as error:
        return str(error)[-1500:]
    assert f".target sm_{capability}" in kernel.asm["ptx"] and kernel.asm["cubin"]
    if kernel.metadata.shared > SHARED_BYTES or (kernel.metadata.tmem_size or 0) > TENSOR_MEMORY_COLUMNS:
        return f"needs {kernel.metadata.shared} shared bytes and {kernel.metadata.tmem_size} tensor memory columns"
    if racing := overwritten_operands(kernel.asm["ttgir"]):
        return f"refills {racing} while a product reads it; see support/pipelines.py"
    return None


JOBS = []  # inherited by the forked compilers, since a source cannot be pickled


def run_job(number):
    return fault_of(*JOBS[number][1:])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--every-variant", action="store_true", help="all that warm-up reaches, not one a kernel")
    arguments = parser.parse_args()
    variants, cuda_kernels = record_launches(arguments.every_variant)
    JOBS.extend(
        (name, *variant, capability)
        for name, found in variants.items()
        if re.search(arguments.pattern, name)
        for variant in found[: None if arguments.every_variant else 1]
        for capability in CAPABILITIES
    )
    with multiprocessing.get_context("fork").Pool(max(len(os.sched_getaffinity(0)) // 2, 1)) as pool:
        faults = pool.map(run_job, range(len(JOBS)), chunksize=1)
    report = {
        "left_out": sorted(declared_kernels() - variants.keys()),
        "cuda_kernels": sorted(cuda_kernels),
        "num_kernels": len(variants),
        "compiled": [f"{name} SM{capability}" for name, *_, capability in JOBS],
        "faults": [f"{job[0]} SM{job[-1]}: {fault}" for job, fault in zip(JOBS, faults, strict=True) if fault],
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
