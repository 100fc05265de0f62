"""Compiles our kernels as the four families launch them at their real widths, without a GPU.

`python -m support.compilation [--card NUMBER]... [--every-variant] [PATTERN]` runs each family on the `meta` device, as
each card does, compiles the launched kernels whose names match, and prints JSON. Hopper, the default, is run with its
own features, with none and with Blackwell's. As `dry_run` does, this patches Triton for good.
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
from typing import NamedTuple

import pytest
import torch
import triton

import finback_kernels
from finback.bench.presets import PRESETS, V41_VISION
from finback.planning.kernels import with_working_links
from finback.worker.layout import Stage
from finback.worker.precompile.tracing import META, meta_runner
from finback.worker.warm_up import passes, run_padding
from finback_kernels.exchange.choices import ExpertMap, place_choices
from finback_kernels.formats import Format, Layout, empty_rows
from finback_kernels.gemm.ordered_gemm import ordered_gemm
from finback_kernels.gemm.scaled_gemm import is_native
from finback_kernels.gpu import cards, nvrtc
from finback_kernels.gpu.dry_run import assume_libraries, simulate
from finback_kernels.gpu.nvrtc import compile_cubin
from finback_kernels.indexer import entries_gpu as indexer
from finback_kernels.libraries.entries import ENTRIES
from finback_kernels.matrices import empty_matrix
from finback_kernels.moe.experts import Experts, empty_counters, routed_experts
from finback_kernels.moe.router import Routing
from finback_kernels.sampling.logprobs import Queries, score_tokens
from finback_kernels.sampling.masking import WORD_BITS, mask_logits
from finback_kernels.step.speculation import cut_drafts
from support import dry_run
from support.cards import CARDS
from support.layouts import assertions, layout_fault
from support.machine_code import native_gemm_fault, native_scores_fault
from support.pipelines import lowering_fault
from support.runner import tiny_config

HOPPER = 90
TENSOR_MEMORY_COLUMNS = 512
EXACT_MACROS = ("TOKENS", "HEADS")  # each value has instructions of its own
GEMM_ROLES = ("GATED", "EXCHANGE", "CONSUMERS")  # each is compiled for each kind of weights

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
    real = {"json_model_override_args": dry_run.REAL_WIDTHS, "page_size": 64}
    yield v41, real | {"speculative_algorithm": "DSPARK"}
    yield v41 | V41_VISION, real | {"tp_size": 8}
    yield v41, real | {"tp_size": 8, "attn_dp_size": 8, "moe_a2a_backend": "megamoe"}
    yield few_layers("v4-slice", 4), {"page_size": 128, "speculative_algorithm": "EAGLE", "tp_size": 2, "ep_size": 2}
    yield few_layers("v32-slice", 4), {"dsa_topk_backend": "flashinfer", "tp_size": 2, "moe_a2a_backend": "megamoe"}
    yield GQA, {}


def declared_kernels():
    """The CUDA C++ files, and the Triton functions that their package launches anywhere."""
    found = pkgutil.walk_packages(finback_kernels.__path__, "finback_kernels.")
    modules = [importlib.import_module(info.name) for info in found]
    return {path.name for path in nvrtc.SOURCES.glob("*/*.cu")} | {
        name_of(value)
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, triton.JITFunction)
        and (name.endswith("_kernel") or re.search(rf"\b{name}\[", inspect.getsource(module)))
    }


def name_of(function):
    return f"{function.fn.__module__.rpartition('.')[2]}.{function.__name__}"


class Variant(NamedTuple):
    constants: dict
    source: object = None  # Triton's, with its options
    options: dict | None = None

    def traits(self):
        """What chooses the code that is compiled: each macro being 0, 1 or more, a tile's rows, Triton's switches."""
        if self.source:
            return {(name, value) for name, value in self.constants.items() if isinstance(value, bool | None)}
        weights = self.constants.get("FP4")
        alone = {(name, value if name in EXACT_MACROS else min(value, 2)) for name, value in self.constants.items()}
        return alone | {(weights, name, self.constants.get(name)) for name in GEMM_ROLES}


def run_family(settings, flags, every_size):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        sizes = {"max_running_requests": 64, "chunked_prefill_size": 8192, "max_total_tokens": None}
        config = tiny_config(model_path=folder, dtype="bfloat16", load_format="dummy", **sizes | flags)
    ranks, card_is_hopper = dry_run.last_rank(config), cards.capability(META) == cards.HOPPER and cards.features(META)
    runner = meta_runner(config, with_working_links(ranks, config))
    if config.vision:
        runner.stages.model.tower.encode(torch.empty(42, 42, 3, dtype=torch.uint8, device=META))
    steps = passes(runner)
    for stage in Stage:
        own = [step for step in steps if step[0].stage is stage]
        longest = [step for step in own if step[1] == runner.context_limit]
        for step in own if every_size else longest[:1] + longest[-1:] if card_is_hopper else longest:
            run_padding(runner, *step)


def run_unwarmed_ops():
    logits = torch.empty(1, GQA["vocab_size"], device=META)
    words = logits.new_empty(1, GQA["vocab_size"] // WORD_BITS, dtype=torch.int32)
    mask_logits(logits, words, words.new_empty(1))
    ids = words.new_empty(2)
    score_tokens(logits, ids, Queries(ids[:1], logits.new_empty(1), ids, ids), 5)
    cut_drafts(logits.new_empty(256, 5), ids, (ids,) * 3, 1, 1, 6, (1, 0, 0))
    place_choices(words.new_empty(2, 6), logits.new_empty(2, 6), ExpertMap(ids, ids, ids.long()), 0)


def run_nvfp4_experts():
    """Without a checkpoint to ask, NVFP4 is taken to fold."""
    shapes = (48, 4608, 5120), (48, 5120, 2304)
    experts = Experts(*(empty_matrix(Layout.BLOCKS, Format.Q4C, each, torch.bfloat16, META) for each in shapes), 10.0)
    for count in (1, 64, 512):
        x, ids = torch.empty(count, 5120, device=META), torch.empty(48, count, dtype=torch.int32, device=META)
        routed_experts.kernel(empty_rows(x), Routing(ids[:6].T, x[:, :6], ids[:, 0], ids), experts, True)


def run_narrow_experts():
    """They serve the sizes between the smallest and the largest."""
    shapes = (384, 576, 5120), (384, 5120, 288)
    matrices = (empty_matrix(Layout.TILES, Format.Q4I, each, torch.bfloat16, META) for each in shapes)
    experts = Experts(*matrices, 10.0, workspace=empty_counters(384, META))
    x, ids = torch.empty(16, 5120, device=META), torch.empty(384, 16, dtype=torch.int32, device=META)
    routed_experts.kernel(empty_rows(x), Routing(ids[:6].T, x[:, :6], ids[:, 0], ids), experts, True)


def run_ordered_gemm():
    """Only deterministic inference launches it."""
    x, weight = (torch.empty(*shape, 5120, dtype=torch.bfloat16, device=META) for shape in ((64, 1), (1, 1024)))
    ordered_gemm(x, weight, torch.empty(64, 1, 1024, device=META))


def record_launches(number, every_size):
    """Returns the variants of each kernel that a card launches, and the argument layouts."""
    variants, layouts = defaultdict(dict), {}

    def note_triton(self, key, signature, device, constexprs, options, attributes, warmup):
        constants = {self.arg_names[path[0]]: value for path, value in constexprs.items() if len(path) == 1}
        source = self.ASTSource(self, signature, constexprs, attributes)
        variants[name_of(self)][key] = Variant(constants, source, vars(options))

    def note_cuda(file, constants):
        variants[file][str(constants)] = Variant({name: int(value) for name, value in constants.items()})
        return constants, ""

    simulate(CARDS[number])
    assume_libraries()

    class Kernel(nvrtc.Kernel):
        def __init__(self, constants, name):
            self.constants, self.name = constants, name

        def launch(self, grid, threads, shared_bytes, *arguments, cluster=1, most_shared=False):
            assert shared_bytes <= CARDS[number].shared_bytes, f"{self.file} takes too much shared memory"
            layouts.setdefault((self.file, self.name, assertions(self.name, arguments)), self.constants)

    nvrtc.Kernel = Kernel
    triton.JITFunction._do_compile, nvrtc.compile_cubin = note_triton, note_cuda
    indexer.propose = lambda provider, scores, lengths, count: lengths.new_empty(len(lengths), count)
    if number == HOPPER:
        run_narrow_experts()
        run_ordered_gemm()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cards, "FEATURES", {})
            for settings, flags in launches():
                run_family(settings, flags, every_size)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(cards.FEATURES, cards.HOPPER, cards.FEATURES[CARDS[100].capability])
            for settings, flags in list(launches())[2:-1]:
                run_family(settings, flags, every_size)
    for settings, flags in launches():
        if settings is not GQA or number != HOPPER:
            run_family(settings, flags, every_size)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cards, "_withdrawn", lambda device: {"tiled_gemm.cu", "scaled_gemm", *ENTRIES})
        v41, *_, v32, _ = launches()  # only V3.2 has latent attention, which a library otherwise serves
        for settings, flags in (v41, v32) if cards.Feature.TCGEN05 in cards.features(META) else (v41,):
            run_family(settings, flags, every_size)
    run_unwarmed_ops()
    run_nvfp4_experts()
    return {name: list(by_key.values()) for name, by_key in variants.items()}, layouts


def covering(variants):
    """A few variants that between them have every trait."""
    chosen, missing = [], set().union(*(variant.traits() for variant in variants))
    while missing or not chosen:
        chosen.append(max(variants, key=lambda variant: len(variant.traits() & missing)))
        missing -= chosen[-1].traits()
    return chosen


def triton_fault(variant, number):
    kernel = triton.compile(variant.source, options=variant.options)
    assert f".target sm_{number}" in kernel.asm["ptx"] and kernel.asm["cubin"]
    if kernel.metadata.shared > CARDS[number].shared_bytes or (kernel.metadata.tmem_size or 0) > TENSOR_MEMORY_COLUMNS:
        return f"needs {kernel.metadata.shared} shared bytes and {kernel.metadata.tmem_size} tensor memory columns"
    if fault := lowering_fault(kernel):
        return fault
    if kernel.name == "scaled_gemm_kernel" and (config := variant.constants["G"]).native:
        return native_gemm_fault(kernel, config)
    if kernel.name == "scaled_scores_kernel" and is_native(CARDS[number]):
        return native_scores_fault(kernel, variant.constants["G"])
    if not kernel.metadata.launch_pdl == ("griddepcontrol.wait" in kernel.asm["ptx"]) == (number >= HOPPER):
        return "must be launched with `**launch_options()`, and call `pdl_wait_and_trigger`"
    if re.search(r"tt\.dot .*: tensor<\w+xf32> \*", kernel.asm["ttir"]):
        return "multiplies float32 tiles, whose precision is a default of Triton's"
    return None if kernel.metadata.enable_fp_fusion else "is compiled without fused multiply-adds"


JOBS = []  # inherited by the forked compilers, since a source cannot be pickled


def run_job(number):
    """Returns what is wrong, if anything."""
    name, variant, capability = JOBS[number]
    simulate(CARDS[capability])
    try:
        if variant.source:
            return triton_fault(variant, capability)
        assert compile_cubin(name, variant.constants)[0].startswith(b"\x7fELF")
    except Exception as error:
        while error.__cause__:  # Triton wraps it once for each function on the way
            error = error.__cause__
        return f"{type(error).__name__}: {str(error)[-1500:]}"


def representatives(name, variants, number):
    """The narrow GEMM's sizes decide whether it meets Triton's race, and whether it fits in shared memory."""
    if name.startswith("narrow_gemm") or (name.endswith("scaled_scores_kernel") and number != HOPPER):
        return variants
    if name.endswith("scaled_gemm_kernel") and number != HOPPER:
        configs = [variant.constants["G"] for variant in variants]
        return {(each.packing, each.tokens): variant for each, variant in zip(configs, variants, strict=True)}.values()
    return covering(variants) if number == HOPPER else variants[:1]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--card", action="append", type=int, choices=CARDS, help="such as 103 for capability 10.3")
    parser.add_argument("--every-variant", action="store_true", help="all that warm-up reaches")
    arguments, launched, layouts = parser.parse_args(), {}, {}
    dry_run.record_variants()
    for number in arguments.card or [HOPPER]:
        variants, own_layouts = record_launches(number, arguments.every_variant)
        launched[number], layouts = sorted(variants), own_layouts if number == HOPPER else layouts
        for name, found in variants.items():
            if re.search(arguments.pattern, name):
                chosen = found if arguments.every_variant else representatives(name, found, number)
                JOBS.extend((name, each, number) for each in chosen)
    with multiprocessing.get_context("fork").Pool(max(len(os.sched_getaffinity(0)) // 2, 1)) as pool:
        faults = pool.map(run_job, range(len(JOBS)), chunksize=1)
    compiled = [
        {"name": name, "capability": capability, "macros": {} if each.source else each.constants, "fault": fault}
        for (name, each, capability), fault in zip(JOBS, faults, strict=True)
    ]
    checked = [
        {"name": file, "kernel": kernel, "fault": layout_fault(file, constants, text)}
        for (file, kernel, text), constants in layouts.items()
        if re.search(arguments.pattern, file)
    ]
    declared = sorted(declared_kernels())
    print(json.dumps({"declared": declared, "launched": launched, "compiled": compiled, "layouts": checked}))


if __name__ == "__main__":
    main()
