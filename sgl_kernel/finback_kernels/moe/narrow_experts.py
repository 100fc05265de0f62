"""Launches `narrow_experts.cu`."""

import torch
from torch import Tensor
from triton import cdiv

from finback_kernels.formats import Format, Layout, Rows
from finback_kernels.gemm import few_gemm
from finback_kernels.gemm.tiled_gemm_structs import Problem
from finback_kernels.gemm.tilings import Lists, Tiling
from finback_kernels.gpu import nvrtc
from finback_kernels.moe.experts import Experts

SOURCE = "narrow_experts.cu"
_THREADS = 192
_TOKENS = 8  # of a tile
_MAX_WIDTH = 512  # the hidden rows take the place of four stages' tokens
_MAX_MEAN_TOKENS = 3.4  # of an expert; with more, too many would be read again for a second tile


def _num_teams(lists: Lists, experts: Experts) -> int:
    """An upper bound: the counts stay on the device."""
    num_tiles = Tiling(_TOKENS, consumers=1, stages=0).num_tiles(experts.gate_up, len(lists.factors), lists)
    return num_tiles // experts.gate_up.data.shape[1]


def fits(x: Rows, lists: Lists, experts: Experts) -> bool:
    """The fewest tokens are left to `few_gemm.cu`, which spreads an expert over more SMs."""
    gate_up, down = experts.gate_up, experts.down
    if not all(matrix.layout is Layout.TILES and matrix.format is Format.Q4I for matrix in (gate_up, down)):
        return False
    mean = lists.mean_tokens(down)
    has_counters = experts.workspace is not None and _num_teams(lists, experts) <= len(experts.workspace)
    is_few = few_gemm.fits(few_gemm.Call(x, gate_up, lists, experts.limit))
    is_narrow = down.num_inputs <= _MAX_WIDTH and gate_up.num_inputs % 128 == 0
    return has_counters and is_narrow and mean <= _MAX_MEAN_TOKENS and not is_few


def choose_tiling(lists: Lists, experts: Experts) -> Tiling:
    """Of the gate and up projection. Few tiles are split as far as one wave holds, of three blocks on each SM."""
    gate_up = experts.gate_up
    num_tiles, num_sms = _num_teams(lists, experts) * gate_up.data.shape[1], nvrtc.num_sms(gate_up.data.device)
    if (most := 3 * num_sms // num_tiles) > 1:
        split, stages = min(most, 3), 6
    else:
        split, stages = 2 if num_tiles <= 4 * num_sms else 1, 5
    return Tiling(_TOKENS, 1, stages, max(min(split, gate_up.num_inputs // 640), 1), once=True, holds=True)


def launch(x: Rows, lists: Lists, experts: Experts) -> Tensor:
    """Returns a row for each pair."""
    gate_up, down, num_teams = experts.gate_up, experts.down, _num_teams(lists, experts)
    hidden = x.values.new_empty(lists.factors.numel(), down.num_inputs, dtype=torch.bfloat16)
    out, num_units = hidden.new_empty(len(hidden), down.num_outputs), gate_up.data.shape[1]
    tiling = choose_tiling(lists, experts)
    sizes = {"LANE_EXPERTS": cdiv(len(gate_up.data), 32), "RECORDS": down.num_inputs // 32}
    kernel = nvrtc.load_kernel(SOURCE, "narrow_experts", **sizes)
    problems = Problem.of(x, gate_up, hidden, lists, experts.limit).tiled(tiling), Problem.of(hidden, down, out, lists)
    grid, shared_bytes = (tiling.split, num_units, num_teams), tiling.shared_bytes(gate_up, routed=True)
    kernel.launch(grid, _THREADS, shared_bytes, *problems, experts.workspace, cluster=tiling.split)
    return out
