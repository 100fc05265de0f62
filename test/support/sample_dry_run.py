"""Runs the self-test's sample as `support.dry_run` runs a model, and reports the kernel variants that it leaves out.

python -m support.sample_dry_run PRESET FLAGS_AS_JSON
"""

import json
import sys
import tempfile
from pathlib import Path

import triton

from finback.bench.presets import PRESETS
from finback.worker.layout import lay_out
from finback.worker.precompile.tracing import META, meta_runner
from finback.worker.self_test import comparison
from finback.worker.self_test.journal import Journal
from finback.worker.self_test.sample import ECHOES, lone_rank, sample_config
from finback.worker.self_test.steps import Steps
from finback.worker.warm_up import passes, run_padding
from finback_kernels.gpu import nvrtc
from support import dry_run
from support.runner import tiny_config


class Counting(comparison.Comparison):
    """Notes what it would check."""

    num_checks, checked = 0, frozenset()

    def _check(self, *arguments):
        self.num_checks += 1
        self.checked |= {variant[0] for _, variant in self.launched}


def report_launches(listen):
    class Kernel(nvrtc.Kernel):
        def __init__(self, cubin, name):
            self.constants = cubin

        def launch(self, grid, threads, shared_bytes, *arguments, cluster=1, most_shared=False):
            listen(self.file, (f"{self.file} {self.constants}", threads, shared_bytes, cluster))

    nvrtc.Kernel, nvrtc.compile_cubin = Kernel, lambda file, constants: (constants, "")
    triton.JITFunction._do_compile = lambda self, key, *_: listen(self.__name__, (f"{self.__name__} {key}",))


def main(folder):
    dry_run.record_variants()
    config = config_of(folder)
    comparison.address_of, comparison.Trial = lambda tensor: tensor.untyped_storage()._cdata, lambda *_: True
    steps = Steps(sample := sample_config(config))
    runner = meta_runner(sample, lone_rank(sample))
    watch, launched = Counting(runner.stages.model, META, Journal(folder, "sample"), (), ECHOES), set()
    report_launches(lambda kernel, variant: launched.add(variant[0]) or watch.on_launch(kernel, variant))
    with watch.watching():
        for watch.place, plan in steps.plans():
            layout = lay_out(plan, sample, steps.capacity.max_num_reqs)
            for stage in filter(None, (layout.draft, layout.first)):
                run_padding(runner, stage.shape, plan.max_context)

    launched.clear()
    whole = meta_runner(config, lone_rank(config))
    for step in (*passes(whole), *dry_run.served_steps(whole, 60)):
        run_padding(whole, *step)
    print(json.dumps({"num_checks": watch.num_checks, "missed": sorted(launched - watch.checked)}))


def config_of(folder):
    Path(folder, "config.json").write_text(json.dumps(PRESETS[sys.argv[1]].settings))
    sizes = {"page_size": None, "max_running_requests": 256, "chunked_prefill_size": 8192, "max_total_tokens": None}
    flags = {"dtype": "bfloat16", "load_format": "dummy", "skip_tokenizer_init": True} | json.loads(sys.argv[2])
    return tiny_config(model_path=folder, **sizes | flags)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
