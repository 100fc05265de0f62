"""Runs a GPU path without a GPU, by default V4.1's at its real widths, and reports kernel variants and peak memory.

Tensors are on the `meta` device, and a launch only notes the variant that it would compile. This patches torch and
Triton for good, so it is a program of its own: `python -m support.dry_run [flags as JSON]`. Of several ranks it is the
last, whose collectives move nothing.
"""

import json
import sys
import weakref

import numpy as np
import triton
from torch.utils._python_dispatch import TorchDispatchMode

from finback.config.memory import activation_bytes
from finback.parallel.groups import Group, Ranks
from finback.worker.layout import Stage, StageShape
from finback.worker.precompile.tracing import meta_runner
from finback.worker.warm_up import run_padding, sweeps
from finback_kernels.gpu import nvrtc
from finback_kernels.op import tensors_in
from support import kernels
from support.runner import tiny_config

REAL_WIDTHS = {
    "vocab_size": 129280,
    "hidden_size": 5120,
    "moe_intermediate_size": 2304,
    "num_attention_heads": 64,
    "q_lora_rank": 1280,
    "o_lora_rank": 1024,
    "o_groups": 8,
    "n_routed_experts": 48,
    "num_experts_per_tok": 6,
    "sliding_window": 128,
    "index_n_heads": 32,
    "index_topk": 512,
    "candidate_topk_blocks": 2048,
    "engram_head_dim": 256,
    "max_position_embeddings": 2**20,
    "dspark_markov_rank": 256,
    "dspark_n_routed_experts": 16,
    "dspark_num_experts_per_tok": 3,
}


def record_variants():
    """Returns the set that each launch adds its variant to."""
    variants = set()

    def note(self, key, *details):
        variants.add(f"{self.__name__} {key}")

    def compile_cubin(file, constants):
        variants.add(f"{file} {constants}")
        return b"", ""

    kernels.pretend_hopper()
    triton.JITFunction._do_compile, nvrtc.compile_cubin = note, compile_cubin
    return variants


def last_rank(config):
    sizes = config.tp_size, config.attn_tp_size, config.attn_dp_size, config.ep_size, config.moe_tp_size
    replica, attention, dp, experts, width = (Group(size - 1, size) for size in sizes)
    dispatches = config.moe_a2a_backend == "megamoe"
    return Ranks(replica, attention, dp, Group(), Group(), experts.share, width.share, dispatches)


def served_steps(runner, count):
    """Sizes, request counts and contexts that are spread evenly in their logarithms."""
    random, max_num_reqs, config = np.random.default_rng(0), runner.capacity.max_num_reqs, runner.stages.config

    def draw(largest):
        return round(largest ** random.random())

    def dp_counts(own, largest):
        return (*(draw(largest) for _ in range(config.attn_dp_size - 1)), own)

    for _ in range(count):
        size, batch = draw(config.chunked_prefill_size), draw(max_num_reqs)
        counts = dp_counts(size, config.chunked_prefill_size)
        yield StageShape(Stage.PREFILL, size, draw(min(size, max_num_reqs)), counts), draw(runner.context_limit)
        num_tokens = batch * draw(config.verify_width)
        counts = dp_counts(num_tokens, max_num_reqs * config.verify_width)
        yield StageShape(Stage.DECODE, num_tokens, batch, counts), draw(runner.context_limit)
        if config.speculation:
            counts = dp_counts(batch, max_num_reqs)
            shape = StageShape(Stage.DRAFT, batch, batch, counts, config.verify_width - 1)
            yield shape, draw(runner.context_limit)


class PeakMemory(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.peak_bytes = {}, 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **kwargs or {})
        known = {*self.live, *(tensor.untyped_storage()._cdata for tensor in tensors_in(args))}
        for storage in (tensor.untyped_storage() for tensor in tensors_in(results)):
            if storage._cdata not in known:
                self.live[storage._cdata] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, storage._cdata)
        self.peak_bytes = max(self.peak_bytes, sum(self.live.values()))
        return results


def chunk_peak_bytes(runner, max_context):
    config = runner.stages.config
    with PeakMemory() as memory:
        run_padding(runner, StageShape.of_bucket(Stage.PREFILL, config.chunked_prefill_size, config, 1), max_context)
    return memory.peak_bytes


def main():
    variants = record_variants()
    sizes = {"page_size": 64, "max_running_requests": 256, "chunked_prefill_size": 8192, "max_total_tokens": None}
    flags = {"json_model_override_args": REAL_WIDTHS} | sizes | json.loads(sys.argv[1] if sys.argv[1:] else "{}")
    config = tiny_config(dtype="bfloat16", load_format="dummy", **flags)
    runner = meta_runner(config, last_rank(config))
    counts = []
    for shape, contexts in sweeps(runner):
        run_padding(runner, shape, *contexts)
        counts.append(len(variants))
    warmed = set(variants)
    for step in served_steps(runner, 40):
        run_padding(runner, *step)
    report = {
        "num_at_first": counts[0],
        "num_warmed": len(warmed),
        "cuda_sources": sorted({file for variant in warmed if (file := variant.split()[0]).endswith(".cu")}),
        "missed": sorted(variants - warmed),
        "chunk_peak_bytes": [chunk_peak_bytes(runner, times * config.chunked_prefill_size) for times in (1, 8, 64)],
        "reserved_bytes": activation_bytes(config),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
