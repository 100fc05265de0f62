"""Names the kernels of each op under a launch, by running warm-up's passes on a simulated card.

That changes torch and Triton for good, so `kernels_by_op` runs this module as a program.
"""

import subprocess
import sys
from importlib.util import find_spec

import msgspec

from finback.config import Config
from finback.errors import StartupError
from finback.planning.gpus import Gpu

Kernels = dict[str, list[str]]


def kernels_by_op(config: Config, gpu: Gpu) -> Kernels:
    if config.dtype == "float32":
        raise StartupError("--dtype float32 runs the model in PyTorch, so it has no kernels to name; remove --kernels")
    if not (find_spec("triton") and find_spec("cuda")):
        raise StartupError("--kernels needs the packages triton and cuda-bindings, which torch's CUDA builds bring")
    question = msgspec.json.encode((config, gpu))
    run = subprocess.run([sys.executable, "-m", __name__], input=question, stdout=subprocess.PIPE)
    if run.returncode:
        raise StartupError("the dry run failed with the error above; remove --kernels to plan memory alone")
    return msgspec.json.decode(run.stdout.splitlines()[-1], type=Kernels)


def _trace(config: Config, gpu: Gpu) -> Kernels:
    from finback.worker.op_watch import OpWatch
    from finback.worker.precompile.tracing import META, meta_runner
    from finback.worker.self_test.sample import lone_rank, sample_config
    from finback.worker.warm_up import passes, run_padding
    from finback_kernels import providers
    from finback_kernels.gpu import cards, dry_run

    card, watch = cards.Card(gpu.capability, gpu.num_sms, gpu.shared_bytes), OpWatch(META)
    dry_run.stop_launching(card)
    dry_run.simulate(card)
    dry_run.only_name_kernels(watch.on_launch)
    runner = meta_runner(sample := sample_config(config), lone_rank(sample))
    with watch.watching():
        for shape, max_context in passes(runner):
            if max_context == runner.context_limit and shape.num_tokens.bit_count() == 1:
                run_padding(runner, shape, max_context)
    kernels = {op: sorted(names) or ["PyTorch"] for op, names in watch.kernels.items()}
    if config.attn_tp_size > 1:  # the dry run has no links, so these two are what a launch tries on them
        is_off = config.disable_custom_all_reduce
        kernels["all_reduce"] = [providers.NCCL if is_off else providers.choose("custom_all_reduce", META)]
    if config.tp_size > 1 and config.model.traits.is_deepseek:
        is_on = config.moe_a2a_backend == "megamoe"
        kernels["exchange_experts"] = [providers.choose("exchange_experts", META) if is_on else providers.NCCL]
    return dict(sorted(kernels.items()))


if __name__ == "__main__":
    print(msgspec.json.encode(_trace(*msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[Config, Gpu]))).decode())
