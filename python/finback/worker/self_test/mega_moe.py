"""Runs DeepGEMM's MegaMoE as a group of one rank, so that it may fail here and not in the server's process."""

from typing import Any

import torch

from finback.config import Config
from finback.config.mega_buffer import suits_deep_gemm
from finback.parallel.link_checks import random_experts
from finback.worker.trees import named
from finback_kernels.exchange.choices import regroup
from finback_kernels.exchange.peers import Peers
from finback_kernels.formats import Format, Layout, Matrix
from finback_kernels.gemm.linear import quantize_rows
from finback_kernels.libraries import mega_layout
from finback_kernels.libraries.entries import MEGA_MOE
from finback_kernels.libraries.mega_moe import Geometry, MegaBuffer, mega_moe
from finback_kernels.moe.experts import Experts

MAX_EXPERTS = 16  # of a layer's. The twin goes through them one at a time
NUM_TOKENS = (4, 1024)
NUM_PADDING = 1
# The library would size this, but a failure to load must be blamed on a call. It checks that this is enough.
BYTES_PER_PAIR_AND_CHANNEL, LEAST_BYTES = 16, 2**30


def run_deep_gemm_alone(model: Any, config: Config, device: torch.device) -> None:
    """On the first routed experts that it would serve, at their real widths, or else on those of the links' check."""
    if device.type != "cuda" or not suits_deep_gemm(config):
        return
    from finback_kernels import providers  # needs CUDA's bindings

    served = [experts for _, experts in named(Experts, model) if _is_served(experts)]
    if providers.choose("mega_moe", device) == MEGA_MOE:
        run_alone(served[0] if served else random_experts(0, device), config.model.settings["num_experts_per_tok"])


def _is_served(experts: Experts) -> bool:
    down = experts.down
    is_fp4 = all(each.layout is Layout.BLOCKS and each.format is Format.Q4I for each in (experts.gate_up, down))
    return is_fp4 and experts.num_shards > 1 and mega_layout.fits(down.num_outputs, down.num_inputs, len(down.data), 1)


def run_alone(layer: Experts, num_chosen: int) -> None:
    def first_experts(matrix: Matrix, gated: bool) -> Matrix:
        first = matrix._replace(data=matrix.data[:MAX_EXPERTS], scales=matrix.scales[:MAX_EXPERTS])
        return mega_layout.from_blocks(first, gated)

    experts = Experts(first_experts(layer.gate_up, True), first_experts(layer.down, False), layer.limit)
    count = len(experts.down.data)
    hidden_size = experts.down.num_outputs
    device = experts.down.data.device
    geometry = Geometry(count, max(NUM_TOKENS), min(num_chosen, count), hidden_size, experts.down.num_inputs)
    num_bytes = LEAST_BYTES + BYTES_PER_PAIR_AND_CHANNEL * geometry.max_tokens * geometry.num_chosen * hidden_size
    memory = torch.zeros(num_bytes, dtype=torch.uint8, device=device)
    peers = Peers(memory.new_zeros(1, dtype=torch.int64), 0, 1, 0.0, None)
    buffer = MegaBuffer(peers, memory, (memory.data_ptr(),), geometry)
    random = torch.Generator(device).manual_seed(0)
    for num_tokens in NUM_TOKENS:
        x = torch.randn(num_tokens, hidden_size, generator=random, device=device, dtype=torch.bfloat16)
        weights, choices = torch.rand(num_tokens, count, generator=random, device=device).topk(geometry.num_chosen)
        choices[-NUM_PADDING:] = -1
        mega_moe(quantize_rows(x, True), regroup(choices.int(), weights, 0, count), experts, buffer, num_tokens, True)
