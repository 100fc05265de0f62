"""The GEMM of NVFP4 experts that do not fold to MXFP4."""

import pytest
import torch

from finback_kernels.formats import Format, Layout, Matrix
from finback_kernels.gemm.linear import linear, quantize_rows
from finback_kernels.gemm.linear_gpu import gemm
from finback_kernels.gemm.tilings import Lists
from finback_kernels.gpu import cards
from finback_kernels.moe.experts import Experts, project_down, routed_experts, swiglu
from finback_kernels.moe.router import Routing, group_by_expert
from support.kernels import assert_rows_close
from support.matrices import random_routing
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=3)
register_cuda_ci(est_time=50)

GPU = pytest.mark.gpu


def nvfp4_matrix(count, num_outputs, num_inputs, device, gain=1.0):
    """Block scales take every value from 2^-9 to 448, and each half of each weight has a global scale of its own."""
    codes = torch.randint(256, (count, num_outputs, num_inputs // 2), dtype=torch.uint8, device=device)
    scales = torch.randint(1, 127, (count, num_outputs, num_inputs // 16), dtype=torch.uint8, device=device)
    halves = (torch.rand(count, 2, device=device) + 0.5) * gain / (300 * num_inputs**0.5)
    global_scales = halves.repeat_interleave(num_outputs // 2, 1)
    return Matrix(codes, scales, Layout.BLOCKS, Format.Q4C, num_outputs, num_inputs, global_scales=global_scales)


@pytest.mark.parametrize("num_inputs", [96, 128])
def test_every_value_is_exact(kernel_device, num_inputs):
    """Unit rows read the matrix back, so that a lost small scale cannot hide in a sum."""
    matrix = nvfp4_matrix(1, 80, num_inputs, kernel_device)
    matrix = matrix._replace(global_scales=matrix.global_scales.log2().round().exp2())
    x = quantize_rows.kernel(torch.eye(num_inputs, device=kernel_device).bfloat16(), True)
    assert torch.equal(linear.kernel(x, matrix).float(), matrix.dequantize(0).T)


@pytest.mark.parametrize("num_inputs", [96, pytest.param(288, marks=GPU), pytest.param(2304, marks=GPU)])
def test_every_value_of_an_expert_is_exact(kernel_device, num_inputs):
    matrix = nvfp4_matrix(1, 80, num_inputs, kernel_device)
    matrix = matrix._replace(global_scales=matrix.global_scales.log2().round().exp2())
    lists = Lists.of(random_routing(num_inputs, 1, 1, kernel_device))
    out = gemm(torch.eye(num_inputs, device=kernel_device).bfloat16(), matrix, lists)
    assert torch.equal(out.float(), matrix.dequantize(0).T)


@pytest.mark.parametrize(
    ("count", "hidden_size", "width", "num_tokens"),
    [
        (4, 128, 96, 5),
        *(pytest.param(8, 5120, 2304, num_tokens, marks=GPU) for num_tokens in (1, 7, 32, 128, 600)),
        *(pytest.param(70, 7168, 384, num_tokens, marks=GPU) for num_tokens in (1, 64, 2500)),
        *(pytest.param(384, 1024, width, 4000, marks=GPU) for width in (256, 288)),
    ],
)
def test_experts_clamp_after_their_own_global_scales(kernel_device, count, hidden_size, width, num_tokens):
    gate_up = nvfp4_matrix(count, 2 * width, hidden_size, kernel_device, gain=10.0)
    down = nvfp4_matrix(count, hidden_size, width, kernel_device)
    x = quantize_rows.kernel(torch.randn(num_tokens, hidden_size, device=kernel_device).bfloat16(), True)
    values = x.dequantize()[:, 0]
    assert ((values @ gate_up.dequantize(0).T).abs() > 10).float().mean() > 0.03
    routing, experts = random_routing(num_tokens, count, 2, kernel_device), Experts(gate_up, down, 10.0)
    hidden = gemm(x, gate_up, Lists.of(routing), experts.limit)
    out = routed_experts.kernel(x, routing, experts, True).flatten(0, 1)
    for index in routing.experts.unique().tolist():
        pairs = routing.pairs[index, : routing.counts[index]]
        factors = routing.weights.flatten()[pairs, None]
        assert_rows_close(hidden[pairs], swiglu(values[pairs // 2], factors, experts, index, torch.bfloat16), 0.016)
        assert_rows_close(out[pairs], project_down(hidden[pairs], experts, index, True), 0.008)


@GPU
@pytest.mark.parametrize("counts", [(0, 0, 0), (0, 700, 1), (16, 17, 48, 0, 49, 96, 97, 0)], ids=str)
@pytest.mark.parametrize("num_shards", [1, 16], ids=["long tiles", "short tiles"])
def test_any_counts_give_each_pair_the_bits_that_it_gets_in_any_other_tile(kernel_device, counts, num_shards):
    """The other tokens chose no expert of this rank, and their rows stay as they were."""
    from finback_kernels.gemm.nvfp4_wide import nvfp4_wide

    if cards.capability(kernel_device) != cards.HOPPER:
        pytest.skip("needs Hopper")
    num_tokens, matrix = 60 * len(counts) + sum(counts), nvfp4_matrix(len(counts), 272, 512, kernel_device)
    x = quantize_rows.kernel(torch.randn(num_tokens, 512, device=kernel_device).bfloat16(), True)

    def run(chosen, num_shards):
        routing = group_by_expert(chosen.int()[:, None], torch.ones(num_tokens, 1), len(counts))
        out = torch.full((num_tokens, 272), 7.0, dtype=torch.bfloat16, device=kernel_device)
        nvfp4_wide(x, matrix, out, Lists.of(Routing(*(part.to(kernel_device) for part in routing)), num_shards), None)
        return out.cpu()

    chosen = torch.arange(-1, len(counts)).repeat_interleave(torch.tensor([60 * len(counts), *counts]))
    chosen = chosen[torch.randperm(num_tokens)]
    out = run(chosen, num_shards)
    assert (out[chosen < 0] == 7).all()
    for index in range(len(counts)):
        assert torch.equal(out[chosen == index], run(torch.full_like(chosen, index), 1)[chosen == index])


if __name__ == "__main__":
    run_tests(__file__)
