"""Puts a rank's rows and choices into DeepGEMM's buffer, and calls its MegaMoE."""

from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback_kernels.formats import Layout, Matrix, Rows
from finback_kernels.gpu.common import launch_options, pdl_wait_and_trigger
from finback_kernels.gpu.pairs import to_e8m0
from finback_kernels.libraries import entries
from finback_kernels.libraries.mega_layout import scale_words
from finback_kernels.libraries.mega_moe import Geometry, MegaBuffer
from finback_kernels.moe.experts import Experts
from finback_kernels.moe.router import Routing


@triton.jit(do_not_specialize=["num_tokens"])
def _stage_rows_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    staged: tl.tuple,
    num_tokens: int,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row's one scale is repeated for each 32 channels. A row past the last chooses no expert."""
    staged_codes, staged_scales, staged_experts, staged_weights = staged
    token, channel, word, choice = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, BLOCK // 128), tl.arange(0, 32)
    is_live, cells, pairs = token < num_tokens, token * WIDTH + channel, token * CHOSEN + choice
    pdl_wait_and_trigger()
    tl.store(staged_codes + cells, tl.load(codes + cells, is_live & (channel < WIDTH), 0), channel < WIDTH)
    scale = to_e8m0(tl.load(scales + token, is_live, 1.0)).to(tl.int32) * 0x01010101
    tl.store(staged_scales + token * (WIDTH // 128) + word, scale, word < WIDTH // 128)
    tl.store(staged_experts + pairs, tl.load(experts + pairs, is_live & (choice < CHOSEN), -1), choice < CHOSEN)
    tl.store(staged_weights + pairs, tl.load(weights + pairs, is_live & (choice < CHOSEN), 0.0), choice < CHOSEN)


def buffer_bytes(geometry: Geometry, num_ranks: int) -> int:
    library = entries.load(entries.MEGA_MOE)._C
    max_tokens = geometry.max_tokens + -geometry.max_tokens % library.get_token_alignment_for_mega_moe()
    sizes = geometry._replace(max_tokens=max_tokens)
    return library.get_symm_buffer_size_for_mega_moe(num_ranks, *sizes, "fp8xfp4", "swiglu", 0)


def stop_helpers() -> None:
    """To learn which die each SM is on, the library's first call may start an MPS server, which holds GPU memory."""
    entries.load(entries.MEGA_MOE).destroy_localizer()


def _views(library: Any, buffer: MegaBuffer) -> Any:
    """The library's buffer, on memory that we have mapped: its own rendezvous has no vote and no time limit."""
    group = SimpleNamespace(rank=lambda: buffer.peers.rank, size=lambda: buffer.peers.num_ranks)
    handle = SimpleNamespace(buffer_ptrs=list(buffer.addresses))
    base = SimpleNamespace(buffer=buffer.memory.view(torch.int8), handle=handle, group=group)
    return library.SymmBuffer(group, *buffer.geometry, base=base)


def _weights(matrix: Matrix) -> tuple[Tensor, Tensor]:
    assert matrix.layout is Layout.MEGA
    return matrix.data.view(torch.int8), scale_words(matrix)


def mega_moe(x: Rows, routing: Routing, experts: Experts, buffer: MegaBuffer, all_tokens: int) -> Tensor:
    (num_tokens, width), library = x.values.shape, entries.load(entries.MEGA_MOE)
    assert num_tokens <= buffer.geometry.max_tokens and routing.experts.shape[1] == buffer.geometry.num_chosen <= 32
    views = _views(library, buffer)
    out = x.values.new_empty(max(num_tokens, 1), width, dtype=torch.bfloat16)  # the library takes no empty tensor
    staged = views.x.view(torch.uint8), views.x_sf, views.topk_idx, views.topk_weights
    _stage_rows_kernel[(len(out),)](
        *(x.values.view(torch.uint8), x.scales, routing.experts, routing.weights, staged, num_tokens),
        *(width, buffer.geometry.num_chosen, triton.next_power_of_2(width)),
        **launch_options(),
    )
    library.fp8_fp4_mega_moe(
        *(out, _weights(experts.gate_up), _weights(experts.down), views),
        recipe=(1, 1, 32),
        activation_clamp=experts.limit,
        global_num_tokens=all_tokens,
    )
    return out[:num_tokens]
