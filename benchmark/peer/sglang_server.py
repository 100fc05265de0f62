"""SGLang's HTTP server, with dummy weights drawn as finback draws its own. It takes SGLang's flags.

This file runs in SGLang's environment, so it imports nothing of finback's. No change here adds a kernel to a step.
"""

import math
import os
import sys
from collections import defaultdict
from typing import Any

import torch

# Defaults, which the caller's environment overrides.
ENVIRONMENT = {
    "SGLANG_HUMMING_INPUT_QUANT_CONFIG": '{"dtype": "float8e4m3"}',  # FP8 activations for the experts, as finback has
    "SGLANG_OPT_DSV41_SM90_DEEPGEMM_PREFILL": "1",  # the indexer scores a prefill's requests in one launch
    "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0",  # the graphs' capture and the warm-up compile the shapes that are used
}

FP4_TYPICAL, FP8_TYPICAL = 6, 200  # the size of a product's codes, which its scales undo
SCALE_BLOCK = 32
NORMALS_AT_ONCE = 2**26
COMPRESSOR_SLOTS = ("raw_out_loc", "c1_out_loc", "c2_out_loc")


def draw_weights(model: torch.nn.Module) -> None:
    """SGLang's own draw leaves the FP4 codes unset, and its router bias sends every token to the same experts."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        data = parameter.data
        if not data.dim():  # the cache's scales, which a checkpoint leaves alone
            continue
        if name.endswith(("scale_inv", "embed.scale")):
            data.copy_(_draw_scales(name, data))
        elif data.dtype in (torch.int8, torch.uint8):
            data.view(torch.uint8).random_(0, 256)
        elif data.dtype == torch.float8_e4m3fn:
            for piece in data.view(-1).split(NORMALS_AT_ONCE):
                piece.copy_(torch.empty_like(piece, dtype=torch.bfloat16).normal_(0, 100).clamp_(-448, 448))
        elif name.endswith(("norm.weight", "q_weight", "k_weight")):
            data.fill_(1)
        elif "bias" in name:
            data.zero_()
        else:
            data.normal_(0, 1 if "embed_tokens" in name else data.shape[-1] ** -0.5)


def _draw_scales(name: str, like: torch.Tensor) -> torch.Tensor:
    """Powers of two, spread over four exponents."""
    num_summed = 1 if "embed." in name else SCALE_BLOCK * like.shape[-1]
    typical = num_summed**-0.5 / (FP4_TYPICAL if ".experts." in name else FP8_TYPICAL)
    exponents = torch.randint(-2, 2, like.shape, device=like.device, dtype=torch.int32) + round(math.log2(typical))
    return ((exponents + 127) << 23).view(torch.float32)


def report_experts_hit() -> None:
    """Adds `experts_hit` to `/server_info`: for each decode graph's size, the mean over the layers in its last replay.

    It holds on to the router's outputs from the capture, which every replay overwrites.
    """
    from sglang.srt.layers.moe.moe_runner.runner import MoeRunner
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import is_in_breakable_cuda_graph

    choices: dict[int, dict[MoeRunner, torch.Tensor]] = defaultdict(dict)
    run, get_internal_state = MoeRunner.run, Scheduler.get_internal_state

    def run_and_keep(runner: MoeRunner, dispatched: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.cuda.is_current_stream_capturing() and not is_in_breakable_cuda_graph():  # which prefill uses
            experts = dispatched.topk_output.topk_ids
            choices[len(experts)][runner] = experts
        return run(runner, dispatched, *args, **kwargs)

    def get_state_with_hits(scheduler: Scheduler, request: Any) -> Any:
        reply = get_internal_state(scheduler, request)
        reply.internal_state["experts_hit"] = {
            str(num_rows): sum(len(experts.cpu().unique()) for experts in layers.values()) / len(layers)
            for num_rows, layers in choices.items()
        }
        return reply

    MoeRunner.run, Scheduler.get_internal_state = run_and_keep, get_state_with_hits


def mend_padded_prefills() -> None:
    """On Hopper, SGLang 1.0.1 stops at a prefill that is padded to a graph's size.

    Its compressor gets the live rows, with the slots of all rows. This gives it views of the live rows' slots.
    """
    from sglang.srt.layers.attention.deepseek_v4_backend import DeepseekV4AttnBackend

    compress = DeepseekV4AttnBackend._low_ratio_compress_fused

    def compress_live_rows(backend: Any, layer: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        metadata = vars(backend.forward_metadata.core_metadata)
        slots = {name: metadata[name] for name in COMPRESSOR_SLOTS if metadata[name] is not None}
        metadata.update({name: padded[: len(x)] for name, padded in slots.items()})
        compress(backend, layer, x, *args, **kwargs)
        metadata.update(slots)

    DeepseekV4AttnBackend._low_ratio_compress_fused = compress_live_rows


def run_scheduler(*args: Any, **kwargs: Any) -> None:
    from sglang.srt.managers.scheduler import run_scheduler_process
    from sglang.srt.model_loader import loader

    loader.initialize_dummy_weights = draw_weights
    report_experts_hit()
    mend_padded_prefills()
    run_scheduler_process(*args, **kwargs)


def main(argv: list[str]) -> None:
    os.environ.update(ENVIRONMENT | dict(os.environ))
    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.server_args import prepare_server_args

    arguments = prepare_server_args(argv)
    arguments.resolve_once()
    launch_server(arguments, run_scheduler_process_func=run_scheduler)


if __name__ == "__main__":
    main(sys.argv[1:])
