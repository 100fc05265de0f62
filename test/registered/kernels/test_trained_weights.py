"""The GEMMs on weights and activations as training leaves them: the tile format, and errors against float32."""

import pytest
import torch

from finback_kernels.formats import Format, Layout, Records, Rows
from finback_kernels.gemm import tiles
from finback_kernels.gemm.linear import linear, quantize_rows, quantized_linear
from finback_kernels.matrices import prepare_matrix
from finback_kernels.moe.experts import Experts, routed_experts, shared_expert
from support.kernels import assert_rows_close
from support.matrices import random_matrix, random_routing, to_tiles
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.trained import WIDE_SPAN, balanced_columns, channel_gains, trained_matrix

register_cpu_ci(est_time=10)
register_cuda_ci(est_time=60)

gpu = pytest.mark.gpu
formats = pytest.mark.parametrize("format", [Format.Q8, Format.Q4I], ids=lambda format: format.name)
MAX_ERROR_RATIO = 1.5
# How the weights of the outlier channels compare with the others.
COLUMNS = {"ignored": lambda gains: (gains == 1).float(), "balanced": balanced_columns, "dominant": torch.ones_like}


def packed(matrix, gated=False):
    """As a launch packs it. The interpreter runs the portable GEMM."""
    if not matrix.data.is_cuda:
        return matrix
    result = prepare_matrix(Records(matrix.data, matrix.scales), matrix.format, torch.bfloat16, gated=gated)
    assert result.layout is Layout.TILES or torch.cuda.get_device_capability() != (9, 0)
    return result


def spans(matrix):
    scales = matrix.scales[0].int()
    return scales.amax(1) - scales.masked_fill(scales == 0, 255).amin(1)


@formats
def test_the_generator_gives_what_it_claims(format):
    matrix = trained_matrix(format, 1, 6400, torch.ones(512))
    assert (spans(matrix) == WIDE_SPAN).sum() == 64
    zeros = matrix.scales[0] == 0
    assert zeros.any() and not matrix.dequantize(0).unflatten(1, (-1, 32))[zeros].any()


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("format", "span"), [(Format.Q4I, tiles.MAX_FP4_SHIFT), (Format.Q8, 9), (Format.Q8, 60)])
def test_tiles_are_exact_over_wide_spans(format, span, gated):
    weight = random_matrix(format, 2, 160, 288, "cpu", span=span)
    weight.scales[..., 1], weight.scales[..., 2] = weight.scales.max(), weight.scales.min()  # in every row
    weight.data[1, 5, :32], weight.scales[1, 5, 0] = 0x80, 0  # the scale of a block of zeros does not count
    assert torch.equal(to_tiles(weight, gated=gated).dequantize(1), weight.dequantize(1))


def test_fp8_rows_of_a_narrow_span_are_folded_within_their_bound():
    weight = random_matrix(Format.Q8, 1, 288, 288, "cpu", span=tiles.MAX_FOLDED_SHIFT)
    assert not to_tiles(weight, gated=False).shifts.any()
    weight.scales[0, 130, 2] -= 20
    tiled = to_tiles(weight, gated=False)
    assert tiled.shifts[0].any(1).flatten().nonzero().tolist() == [[130]]
    errors = (tiled.dequantize(0) - weight.dequantize(0)).unflatten(-1, (-1, 32)).abs().amax(-1)
    assert (errors <= 448 * 2.0 ** (weight.scales[0].float() - 127 - 10)).all() and not errors[130].any()


def in_wide_blocks(count, num_outputs, num_inputs, device):
    """A matrix with a scale for every 128 inputs, far apart in a few rows, and its tiles."""
    weight = random_matrix(Format.Q8, count, num_outputs, num_inputs, device, span=0)
    weight.scales.unflatten(2, (-1, 4))[:, ::300, ::2] -= 12
    weight.data[:, 0, :32] = 0
    tiled = tiles.empty_tiles(Format.Q8, (count, num_outputs, num_inputs), device, gated=False, wide_blocks=True)
    rows = torch.arange(count * num_outputs, device=device)
    tiles.write_tiles(tiled, rows, Records(weight.data.flatten(0, 1), weight.scales.flatten(0, 1)))
    return weight, tiled


def test_blocks_of_128_inputs_keep_one_shift():
    weight, tiled = in_wide_blocks(2, 160, 384, "cpu")
    assert tiled.shifts.shape == (2, 2, 3, 128) and torch.equal(tiled.dequantize(1), weight.dequantize(1))


@gpu
@pytest.mark.parametrize("num_tokens", [1, 30, 64, 2048])
def test_the_kernel_reads_one_shift_for_128_inputs(num_tokens):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("tiles are Hopper's")
    weight, tiled = in_wide_blocks(2, 1664, 5120, "cuda")
    x = quantize_rows(torch.randn(num_tokens, 2 * 5120, device="cuda").bfloat16(), True, 2)
    actual, expected = linear(x, tiled), linear.twin(x, weight)
    assert_rows_close(actual, expected, 0.008)
    assert_rows_close(*(each.unflatten(1, (2, -1))[..., ::300].reshape(1, -1) for each in (actual, expected)), 0.008)


@formats
def test_blocks_beyond_any_span_move_by_less_than_float32_resolves(format):
    weight = random_matrix(format, 1, 32, 288, "cpu")
    weight.scales[0, :, 1], weight.scales[0, :16, 2], weight.scales[0, 16:, 2] = 1, 90, 50
    exact = weight.dequantize(0)
    errors = (to_tiles(weight, gated=False).dequantize(0) - exact).abs()[:, 32:96]
    assert (errors <= exact.abs().amax(1, keepdim=True) * 2**-26).all()


@gpu
@pytest.mark.parametrize(
    ("format", "batch", "num_outputs", "num_inputs"),
    [
        (Format.Q8, 1, 1792, 5120),
        (Format.Q8, 8, 1024, 4096),
        (Format.Q8, 1, 32768, 1280),
        (Format.Q8, 1, 5248, 288),
        (Format.Q4I, 1, 4608, 5120),
    ],
)
def test_the_smallest_blocks_of_a_row_count(format, batch, num_outputs, num_inputs):
    """Some tokens are zero wherever the wide rows' scales are not the least, so that nothing hides those blocks."""
    weight = random_matrix(format, batch, num_outputs, num_inputs, "cuda")
    is_small = torch.rand(num_inputs // 32, device="cuda") < 0.5
    is_small[0], is_small[-1] = False, True
    wide = torch.arange(40, num_outputs, 400, device="cuda")
    weight.scales[:, wide] += WIDE_SPAN * (~is_small).to(torch.uint8)
    others, tiled = torch.ones(num_outputs, dtype=torch.bool, device="cuda").index_fill(0, wide, False), packed(weight)
    for num_tokens in (2, 8, 16, 30, 64, 200, 2500):
        x = torch.randn(num_tokens, batch, num_inputs, device="cuda").bfloat16()
        x[::2] *= is_small.repeat_interleave(32)
        actual, expected = (
            run(x.flatten(1), matrix, True).unflatten(1, (batch, -1))
            for run, matrix in ((quantized_linear.kernel, tiled), (quantized_linear.twin, weight))
        )
        for columns in (wide, others):
            assert_rows_close(actual[..., columns].flatten(1), expected[..., columns].flatten(1), 0.008)


def activations(num_tokens, width, device):
    return (torch.randn(num_tokens, width, device=device) * channel_gains(width, device)).bfloat16()


def assert_near_the_twins_error(what, kernel, twin, exact):
    """By the RMS error of each output over its own RMS, so that large outputs do not hide the small ones."""
    sizes = exact.square().mean(0).sqrt()
    ours, theirs = (((each.float() - exact) / sizes).square().mean().sqrt().item() for each in (kernel, twin))
    print(f"{what}: kernel {ours:.4f}, twin {theirs:.4f}, ratio {ours / theirs:.2f}")
    assert ours <= MAX_ERROR_RATIO * theirs


def unrounded(x):
    return Rows(x.float(), torch.ones(len(x), 1, device=x.device))


@pytest.mark.parametrize("outliers", COLUMNS)
@pytest.mark.parametrize(
    ("num_outputs", "num_inputs", "step_sizes"),
    [
        (64, 256, [64]),
        pytest.param(1792, 5120, [8, 64, 2048], marks=gpu),
        pytest.param(32768, 1280, [8, 2048], marks=gpu),
        pytest.param(5120, 8192, [8, 2048], marks=gpu),
    ],
)
def test_linear_error(kernel_device, outliers, num_outputs, num_inputs, step_sizes):
    weight = trained_matrix(Format.Q8, 1, num_outputs, COLUMNS[outliers](channel_gains(num_inputs, kernel_device)))
    tiled = packed(weight)
    for size in step_sizes:
        x = activations(max(size, 64), num_inputs, kernel_device)
        actual = torch.cat([linear.kernel(quantize_rows.kernel(step, True), tiled) for step in x.split(size)])
        twin, exact = quantized_linear.twin(x, weight, True), linear.twin(unrounded(x), weight)
        assert_near_the_twins_error(f"{outliers}, {num_outputs} by {num_inputs}, {size} tokens", actual, twin, exact)


@gpu
@pytest.mark.parametrize("num_tokens", [8, 2048])
@pytest.mark.parametrize("cosine", [0.1, 0.3, 1])
def test_a_token_that_points_along_a_row_loses_no_more_than_documented(num_tokens, cosine):
    """The worst case for short sums: many products of one size, of which most have one sign."""
    weight = random_matrix(Format.Q8, 1, 5120, 8192, "cuda", span=0)
    rows = weight.dequantize(0)[:num_tokens]
    x = (cosine * rows / rows.std() + (1 - cosine**2) ** 0.5 * torch.randn_like(rows)).bfloat16()
    actual, exact = quantized_linear.kernel(x, packed(weight), True), linear.twin(unrounded(x), weight)
    loss = 1 - (actual.diagonal() / exact.diagonal()).mean().item()
    print(f"cosine {cosine}, {num_tokens} tokens: the output is {loss:.2%} short")
    assert abs(loss) <= 0.05 * cosine


@gpu
@pytest.mark.parametrize("outliers", COLUMNS)
@pytest.mark.parametrize(("format", "count"), [(Format.Q4I, 8), (Format.Q8, 8), (Format.Q8, 1)], ids=str)
def test_expert_error(outliers, format, count):
    hidden, width, gains = 5120, 2304, channel_gains(5120, "cuda")
    columns = COLUMNS[outliers](gains)
    gate_up = trained_matrix(format, count, 2 * width, columns / (columns * gains).square().mean().sqrt())
    experts = Experts(gate_up, trained_matrix(format, count, hidden, torch.ones(width, device="cuda")), 10.0)
    tiled = Experts(packed(experts.gate_up, gated=True), packed(experts.down), experts.limit)
    op = shared_expert if count == 1 else routed_experts
    for size in (8, 64, 2048):
        results = []
        for x in activations(max(size, 64), hidden, "cuda").split(size):
            routing = () if count == 1 else (random_routing(size, count, 2, "cuda"),)
            results += [
                op.kernel(quantize_rows.kernel(x, True), *routing, tiled, True).flatten(0, -2),
                op.twin(quantize_rows.twin(x, True), *routing, experts, True).flatten(0, -2),
                op.twin(unrounded(x), *routing, experts, False).flatten(0, -2),
            ]
        what = f"{outliers}, {count} {format.name} experts, {size} tokens"
        assert_near_the_twins_error(what, *(torch.cat(results[kind::3]) for kind in range(3)))


if __name__ == "__main__":
    run_tests(__file__)
