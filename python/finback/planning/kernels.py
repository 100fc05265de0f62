"""Names the kernels of each op under a launch, by running warm-up's passes on a simulated card.

That changes torch and Triton for good, so `kernels_by_op` runs this module as a program.
"""

import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import msgspec

from finback.config import Config
from finback.errors import StartupError
from finback.planning.gpus import Gpu

if TYPE_CHECKING:
    from finback.parallel.groups import Ranks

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


def with_working_links(ranks: "Ranks", config: Config) -> "Ranks":
    """On a simulated card, the ranks as they are where the links pass their checks. This patches them for good."""
    import torch

    from finback.parallel import megamoe, symmetric
    from finback.parallel.links import Link
    from finback.worker.precompile.tracing import META
    from finback_kernels import providers

    def map_buffer(num_bytes: int, group: Any, device: torch.device) -> tuple[torch.Tensor, list[int]]:
        return torch.empty(num_bytes, dtype=torch.uint8, device=device), [0] * group.size()

    def process_group(group: Any) -> Any:
        return SimpleNamespace(rank=lambda: group.rank, size=lambda: group.size)

    vars(symmetric).update(map_buffer=map_buffer)
    vars(megamoe).update(first_problem=lambda problem, group: problem)
    custom, pool = None, None
    has_all_reduce = providers.choose("custom_all_reduce", META) != providers.NCCL
    if has_all_reduce and ranks.attention.size > 1 and not config.disable_custom_all_reduce:
        custom = symmetric.CustomAllReduce.create(process_group(ranks.attention), META, 1, config.max_decode_tokens)
    if ranks.dispatches and providers.choose("exchange_experts", META) != providers.NCCL:
        deep_gemm = None if providers.choose("mega_moe", META) == providers.BY_LAYOUT else Link()
        pool = megamoe.MegaMoePool(process_group(ranks.replica), META, config.max_step_tokens, 1, deep_gemm)
    return replace(ranks, attention=replace(ranks.attention, custom_all_reduce=custom), megamoe_pool=pool)


def _trace(config: Config, gpu: Gpu) -> Kernels:
    from finback.worker.op_watch import OpWatch
    from finback.worker.precompile.tracing import META, meta_runner
    from finback.worker.self_test.sample import lone_rank, sample_config
    from finback.worker.warm_up import passes, run_padding
    from finback_kernels.gpu import cards, dry_run

    card, watch = cards.Card(gpu.capability, gpu.num_sms, gpu.shared_bytes), OpWatch(META)
    dry_run.stop_launching(card)
    dry_run.simulate(card)
    dry_run.only_name_kernels(watch.on_launch)
    dry_run.assume_blackwell_extra()
    ranks = lone_rank(sample := sample_config(config))
    runner = meta_runner(sample, with_working_links(ranks, sample) if gpu.has_nvlink else ranks)
    with watch.watching():
        for shape, max_context in passes(runner):
            if max_context == runner.context_limit and shape.num_tokens.bit_count() == 1:
                run_padding(runner, shape, max_context)
    kernels = {op: sorted(names) or ["PyTorch"] for op, names in watch.kernels.items()}
    if config.attn_tp_size > 1 and "custom_all_reduce" not in kernels:
        kernels["all_reduce"] = ["NCCL"]
    if config.tp_size > 1 and "routed_experts" in kernels:
        kernels.setdefault("exchange_experts", []).append("NCCL")
    return dict(sorted(kernels.items()))


if __name__ == "__main__":
    print(msgspec.json.encode(_trace(*msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[Config, Gpu]))).decode())
