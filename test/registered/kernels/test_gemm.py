"""The FP8 and FP4 GEMMs against their twins, in both weight layouts."""

import pytest
import torch

from finback_kernels.formats import Format, Layout
from finback_kernels.gemm.linear import linear, plain_linear, quantize_rows, quantized_linear
from finback_kernels.moe.experts import Experts, empty_counters, project_down, routed_experts, shared_expert, swiglu
from finback_kernels.moe.router import Gate, group_by_expert, route
from support.kernels import assert_rows_close, relative_errors
from support.matrices import random_matrix, random_routing, to_tiles
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=10)
register_cuda_ci(est_time=60)

tiles = pytest.importorskip("finback_kernels.gemm.tiles")
gemm = pytest.importorskip("finback_kernels.gemm.linear_gpu").gemm
tilings = pytest.importorskip("finback_kernels.gemm.tilings")
tiled_gemm = pytest.importorskip("finback_kernels.gemm.tiled_gemm").tiled_gemm
narrow_experts = pytest.importorskip("finback_kernels.moe.narrow_experts")
Lists = tilings.Lists

gpu = pytest.mark.gpu
layouts = pytest.mark.parametrize(
    "layout", [Layout.BLOCKS, pytest.param(Layout.TILES, marks=gpu)], ids=lambda x: x.name
)
# One BF16 rounding is 0.2%, and Hopper's FP8 sums keep only 14 bits. SwiGLU multiplies two such sums.
LINEAR_TOLERANCE, SWIGLU_TOLERANCE = 0.008, 0.016


def laid_out(matrix, layout, gated=False):
    if layout is Layout.TILES and matrix.data.is_cuda and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return to_tiles(matrix, gated=gated) if layout is Layout.TILES else matrix


def random_rows(num_tokens, width, device, num_groups=1):
    sizes = 2.0 ** torch.randint(-1, 2, (num_tokens, num_groups, 1), device=device)
    x = torch.randn(num_tokens, num_groups, width, device=device) * sizes
    return quantize_rows.kernel(x.flatten(1).bfloat16(), True, num_groups)


def random_experts(format, count, hidden, width, device):
    """Wide enough outputs that the clamps matter."""
    gate_up = random_matrix(format, count, 2 * width, hidden, device, gain=8.0)
    return Experts(gate_up, random_matrix(format, count, hidden, width, device), 4.0)


def experts_laid_out(experts, layout):
    return Experts(laid_out(experts.gate_up, layout, gated=True), laid_out(experts.down, layout), experts.limit)


def assert_expert_right(actual, hidden, x, factors, experts, index):
    """Checks each half alone: a last-bit difference in a hidden value can flip its FP8 code and move a row by 5%."""
    assert_rows_close(hidden, swiglu(x, factors, experts, index, torch.bfloat16), SWIGLU_TOLERANCE)
    assert_rows_close(actual, project_down(hidden, experts, index, True), LINEAR_TOLERANCE)


def assert_like_twin_and_clamped(actual, twin, experts):
    assert relative_errors(actual, twin(experts)).median() < 0.03
    assert relative_errors(actual, twin(experts._replace(limit=1e9))).median() > 0.06


def check_routed(x, routing, experts, packed, hidden=None):
    actual, values = routed_experts.kernel(x, routing, packed, True), x.dequantize()[:, 0]
    hidden = gemm(x, packed.gate_up, Lists.of(routing), packed.limit) if hidden is None else hidden
    for index in routing.counts.nonzero().flatten().tolist():
        pairs = routing.pairs[index, : routing.counts[index]]
        inputs, factors = values[pairs // routing.experts.shape[1]], routing.weights.flatten()[pairs, None]
        assert_expert_right(actual.flatten(0, 1)[pairs], hidden[pairs], inputs, factors, experts, index)
    live = routing.experts >= 0
    assert_like_twin_and_clamped(actual[live], lambda each: routed_experts.twin(x, routing, each, True)[live], experts)


@pytest.mark.parametrize(("width", "num_groups"), [(32, 1), (288, 1), (1024, 4), (8192, 1)])
def test_quantize_rows_gives_q8_values(kernel_device, width, num_groups):
    x = torch.randn(5, num_groups * width, device=kernel_device).bfloat16()
    x[0], x[1, :32] = 0, x[1, :32] * 100
    actual, expected = (run(x, True, num_groups).dequantize() for run in (quantize_rows.kernel, quantize_rows.twin))
    largest = expected.abs().amax(-1, keepdim=True)
    normal = expected.abs() >= largest * 2**-13
    assert torch.equal(actual[normal], expected[normal])
    assert ((actual - expected).abs() <= largest * 2**-17).all()


@layouts
@pytest.mark.parametrize(
    ("num_groups", "num_outputs", "num_inputs", "token_counts"),
    [
        (1, 544, 128, [1, 19]),
        (4, 32, 1024, [3]),
        (1, 160, 288, [70]),
        (1, 96, 32, [9]),
        pytest.param(1, 1024, 4096, [1, 3, 8], marks=gpu),
        pytest.param(2, 1024, 4096, [2, 5], marks=gpu),
        pytest.param(1, 4096, 1280, [1, 6], marks=gpu),
        pytest.param(1, 1792, 5120, [1, 6, 9, 17, 64, 200, 2500], marks=gpu),
        pytest.param(1, 32768, 1280, [1, 90, 130], marks=gpu),
        pytest.param(8, 1024, 4096, [1, 33, 700], marks=gpu),
        pytest.param(1, 5120, 8192, [8, 64, 2200], marks=gpu),
        pytest.param(1, 5120, 288, [2, 1000], marks=gpu),
        pytest.param(1, 4608, 5120, [24, 64], marks=gpu),
        pytest.param(1, 5120, 2336, [24, 63], marks=gpu),  # fetches ahead, up to a ragged end
    ],
)
def test_linear(kernel_device, layout, num_groups, num_outputs, num_inputs, token_counts):
    weight = random_matrix(Format.Q8, num_groups, num_outputs, num_inputs, kernel_device)
    packed = laid_out(weight, layout)
    for num_tokens in token_counts:
        x = random_rows(num_tokens, num_inputs, kernel_device, num_groups)
        actual = linear.kernel(x, packed)
        assert_rows_close(actual, linear.twin(x, weight), LINEAR_TOLERANCE)
        assert torch.equal(actual, linear.kernel(x, packed))


@layouts
@pytest.mark.parametrize(
    ("num_groups", "num_outputs", "num_inputs"),
    [
        (1, 160, 288),
        (3, 96, 32),
        pytest.param(1, 5120, 8192, marks=gpu),
        pytest.param(1, 5120, 1024, marks=gpu),
        pytest.param(1, 256, 5152, marks=gpu),
        pytest.param(1, 32768, 3200, marks=gpu),
    ],
)
def test_quantized_linear(kernel_device, layout, num_groups, num_outputs, num_inputs):
    """The halves of a row differ in size, so the blocks of a cluster choose different scales."""
    weight = random_matrix(Format.Q8, num_groups, num_outputs, num_inputs, kernel_device)
    packed = laid_out(weight, layout)
    for num_tokens in (1, 3, 8, 9):
        sizes = 2.0 ** torch.randint(-2, 3, (num_tokens, 2 * num_groups, 1), device=kernel_device)
        x = (torch.randn(*sizes.shape[:2], num_inputs // 2, device=kernel_device) * sizes).flatten(1).bfloat16()
        actual = quantized_linear.kernel(x, packed, True)
        assert_rows_close(actual, quantized_linear.twin(x, weight, True), LINEAR_TOLERANCE)
        assert relative_errors(actual, quantized_linear.twin(x, weight, False)).min() > LINEAR_TOLERANCE


@layouts
@pytest.mark.parametrize(
    ("hidden", "width", "token_counts"),
    [
        (128, 96, [1, 20]),
        pytest.param(5120, 288, [1, 3, 8], marks=gpu),
        pytest.param(5120, 2304, [1, 6, 16, 30, 64, 512, 1500], marks=gpu),
    ],
)
def test_shared_expert(kernel_device, layout, hidden, width, token_counts):
    experts = random_experts(Format.Q8, 1, hidden, width, kernel_device)
    packed = experts_laid_out(experts, layout)
    for num_tokens in token_counts:
        x = random_rows(num_tokens, hidden, kernel_device)
        actual = shared_expert.kernel(x, packed, True)
        hidden_rows = gemm(x, packed.gate_up, limit=packed.limit, aside=True)
        assert_expert_right(actual, hidden_rows, x.dequantize()[:, 0], 1.0, experts, 0)
        assert_like_twin_and_clamped(actual, lambda each, x=x: shared_expert.twin(x, each, True), experts)


@layouts
@pytest.mark.parametrize(
    ("format", "num_experts", "num_chosen", "hidden", "width", "token_counts"),
    [
        (Format.Q4I, 8, 3, 128, 128, [2, 50]),
        (Format.Q4I, 3, 1, 96, 32, [7]),
        (Format.Q8, 4, 2, 128, 64, [9]),
        pytest.param(Format.Q4I, 8, 6, 4096, 256, [2, 4, 8], marks=gpu),  # a few tokens that share their experts
        pytest.param(Format.Q8, 16, 8, 7168, 2048, [2, 64, 700], marks=gpu),
        pytest.param(Format.Q4I, 48, 6, 5120, 2304, [2, 8, 64, 128, 300, 512, 600, 2048, 2900], marks=gpu),
        pytest.param(Format.Q4I, 384, 6, 5120, 288, [2, 3, 8, 33, 512, 1024, 2048, 4096], marks=gpu),
    ],
)
def test_routed_experts(kernel_device, layout, format, num_experts, num_chosen, hidden, width, token_counts):
    experts = random_experts(format, num_experts, hidden, width, kernel_device)
    packed = experts_laid_out(experts, layout)
    for num_tokens in token_counts:
        x = random_rows(num_tokens, hidden, kernel_device)
        x.scales[-1] = torch.nan  # a padding row
        routing = random_routing(num_tokens, num_experts, num_chosen, kernel_device, num_padding=1)
        check_routed(x, routing, experts, packed)


@gpu
@pytest.mark.parametrize(
    ("num_experts", "hidden", "width", "token_counts"),
    [(384, 5120, 288, [3, 6, 16, 64, 200]), (256, 4096, 256, [6, 33]), (96, 2176, 512, [9, 50]), (32, 128, 32, [9])],
)
def test_narrow_experts_in_one_launch(num_experts, hidden, width, token_counts):
    device = torch.device("cuda")
    experts = random_experts(Format.Q4I, num_experts, hidden, width, device)
    packed = experts_laid_out(experts, Layout.TILES)._replace(workspace=empty_counters(num_experts, device))
    for num_tokens in token_counts:
        x = random_rows(num_tokens, hidden, device)
        x.scales[-1] = torch.nan
        chosen, weights, *_ = random_routing(num_tokens, num_experts - 1, 6, device, num_padding=1)
        chosen[:-1, 0] = num_experts - 1  # several tiles of one expert
        routing = group_by_expert(chosen, weights, num_experts)
        lists, rows = Lists.of(routing), torch.empty(6 * num_tokens, width, dtype=torch.bfloat16, device=device)
        assert narrow_experts.fits(x, lists, packed)
        tiled_gemm(x, packed.gate_up, rows, narrow_experts.choose_tiling(lists, packed), lists, packed.limit)
        check_routed(x, routing, experts, packed, rows)
        repeats = [routed_experts.kernel(x, routing, packed, True)[:-1] for _ in range(50)]
        assert all(map(repeats[0].equal, repeats)) and not packed.workspace.any()


@gpu
@pytest.mark.parametrize(
    ("format", "tokens", "units"),
    [(Format.Q4I, 48, 4), (Format.Q4I, 96, 3), (Format.Q4I, 160, 2), (Format.Q4I, 256, 1), (Format.Q8, 160, 2)],
)
def test_wide_tiles_give_narrow_ones_bits_at_every_size(format, tokens, units):
    """Real routing is uneven. Both weights end in fewer units than a tile has, and one in half a unit."""
    counts = torch.tensor([0, 1, *range(15, 258, 16), 256, 257, 700, 4500])
    choices = torch.arange(0, 384, 17)[: len(counts)].repeat_interleave(counts)[torch.randperm(int(counts.sum())), None]
    lists = Lists.of(group_by_expert(choices.int().cuda(), torch.rand(len(choices), 1, device="cuda") + 0.1, 384))
    experts = experts_laid_out(random_experts(format, 384, 896, 288, "cuda"), Layout.TILES)
    for weight, width, limit in ((experts.gate_up, 288, experts.limit), (experts.down, 896, None)):
        x = random_rows(len(choices), weight.num_inputs, "cuda")
        wide, narrow = torch.full((2, len(choices), width), torch.nan, dtype=torch.bfloat16, device="cuda")
        tiled_gemm(x, weight, wide, tilings.wide_tiling(weight, tokens, units, routed=True), lists, limit)
        tiled_gemm(x, weight, narrow, tilings.Tiling(tokens=64, consumers=1, stages=4), lists, limit)
        assert torch.equal(wide, narrow)


@gpu
@layouts
def test_384_experts_reach_beyond_four_gibibytes(kernel_device, layout):
    """The router's bias leads to a few experts, on both sides of bytes 2^31 and 2^32. All others are zero."""
    ids, hidden, width = [0, 171, 182, 342, 343, 364, 365, 383], 5120, 2304
    torch.cuda.empty_cache()

    def among_all(part):
        whole = part.new_zeros(384, *part.shape[1:])
        for index, own in zip(ids, part, strict=True):
            whole[index] = own
        return whole

    def placed(experts, place):
        matrices = (matrix._replace(data=place(matrix.data), scales=place(matrix.scales)) for matrix in experts[:2])
        return Experts(*matrices, experts.limit)

    few = random_experts(Format.Q4I, len(ids), hidden, width, kernel_device)
    packed = placed(experts_laid_out(few, layout), among_all)
    for_twin = placed(few, lambda part: dict(zip(ids, part, strict=True)))
    assert packed.gate_up.data[: ids[-1]].nbytes > 2**32 and packed.down.data[: ids[-1]].nbytes > 2**31
    weight = (torch.randn(384, hidden, device=kernel_device) * hidden**-0.5).bfloat16()
    gate = Gate(weight, among_all(torch.full((len(ids),), 9.0, device=kernel_device)), 6, True, 1.5)
    for num_tokens in (16, 300):
        x, usage = random_rows(num_tokens, hidden, kernel_device), weight.new_zeros(2, dtype=torch.int64)
        num_live = torch.tensor([num_tokens], dtype=torch.int32, device=kernel_device)
        routing = route.kernel(x.dequantize()[:, 0].bfloat16(), gate, num_live, usage)
        assert routing.counts.nonzero().flatten().tolist() == ids
        check_routed(x, routing, for_twin, packed)


@layouts
def test_every_token_may_choose_one_expert(kernel_device, layout):
    experts = random_experts(Format.Q4I, 40, 128, 64, kernel_device)
    routing = random_routing(90, 1, 1, kernel_device)
    routing = routing._replace(
        counts=torch.nn.functional.pad(routing.counts, (39, 0)), pairs=routing.pairs.repeat(40, 1)
    )
    check_routed(random_rows(90, 128, kernel_device), routing, experts, experts_laid_out(experts, layout))


@gpu
@pytest.mark.parametrize("shape", [(3, 1024, 5120), (1, 32, 5120), (8, 2624, 4096), (5, 13, 136), (9, 1024, 5120)])
def test_plain_linear(shape):
    *counts, width = shape
    x, weight = (torch.randn(rows, width, device="cuda").bfloat16() for rows in counts)
    assert_rows_close(plain_linear.kernel(x, weight), plain_linear.twin(x, weight), 1e-4)


if __name__ == "__main__":
    run_tests(__file__)
