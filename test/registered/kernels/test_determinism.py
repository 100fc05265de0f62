"""Under deterministic inference a row has the same bits among any number of rows, and is still right."""

import pytest
import torch

from finback_kernels.formats import Format
from finback_kernels.gemm.linear import plain_linear, quantize_rows, quantized_linear
from finback_kernels.gpu import cards
from finback_kernels.kv_cache.block_pooling import store_blocks
from finback_kernels.mhc.streams import MixWeights, Streams, advance_streams, split_projection
from finback_kernels.moe.experts import Experts, routed_experts, shared_expert
from finback_kernels.moe.router import group_by_expert
from finback_kernels.sampling.logprobs import Queries, score_tokens
from registered.kernels.test_block_pooling import Sequences
from support.kernels import relative_errors
from support.matrices import random_matrix, random_routing, to_tiles
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=5)
register_cuda_ci(est_time=60)

SIZES = (2100, 700, 130, 64, 17, 8, 1)


@pytest.fixture
def device(kernel_device):
    cards.set_deterministic(kernel_device, True)
    yield kernel_device
    cards.set_deterministic(kernel_device, False)


def assert_same_bits(last_rows):
    """`last_rows(n)` computes the last n rows of one input. Returns them all."""
    whole = last_rows(SIZES[0])
    unequal = {size: int((last_rows(size) != whole[-size:]).sum()) for size in SIZES[1:]}
    assert not any(unequal.values()), unequal
    return whole


@pytest.mark.gpu
@pytest.mark.parametrize("span", [3, 12], ids=["folded scales", "spread scales"])
@pytest.mark.parametrize(("num_outputs", "num_inputs"), [(1792, 5120), (5120, 8192), (5120, 288), (7168, 18432)])
def test_linear_layers(device, num_outputs, num_inputs, span):
    blocks = random_matrix(Format.Q8, 1, num_outputs, num_inputs, device, span=span)
    weight, x = to_tiles(blocks, gated=False), torch.randn(SIZES[0], num_inputs, device=device).bfloat16()
    whole = assert_same_bits(lambda size: quantized_linear(x[-size:].clone(), weight, True))
    assert relative_errors(whole, quantized_linear.twin(x, blocks, True)).max() < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "width", "span"), [(Format.Q4I, 288, 3), (Format.Q4I, 2304, 3), (Format.Q8, 256, 12)], ids=str
)
def test_experts(device, format, width, span):
    gate_up = to_tiles(random_matrix(format, 16, 2 * width, 5120, device, span=span), gated=True)
    experts = Experts(gate_up, to_tiles(random_matrix(format, 16, 5120, width, device, span=span), gated=False), 10.0)
    x, routing = torch.randn(SIZES[0], 5120, device=device).bfloat16(), random_routing(SIZES[0], 16, 2, "cpu")

    def last_rows(size):
        own = group_by_expert(routing.experts[-size:], routing.weights[-size:], 16)
        own = type(own)(*(part.to(device) for part in own))
        return routed_experts(quantize_rows(x[-size:].clone(), True), own, experts, True)

    assert_same_bits(last_rows)


@pytest.mark.gpu
def test_a_shared_expert_with_spread_scales(device):
    gate_up = to_tiles(random_matrix(Format.Q8, 1, 576, 5120, device, span=12), gated=True)
    expert = Experts(gate_up, to_tiles(random_matrix(Format.Q8, 1, 5120, 288, device, span=12), gated=False), 10.0)
    x = torch.randn(SIZES[0], 5120, device=device).bfloat16()
    assert_same_bits(lambda size: shared_expert(quantize_rows(x[-size:].clone(), True), expert, True))


@pytest.mark.gpu
@pytest.mark.parametrize("num_outputs", [32, 1024, 16160])
def test_plain_linear_layers(device, num_outputs):
    x, weight = (torch.randn(count, 5120, device=device).bfloat16() for count in (SIZES[0], num_outputs))
    whole = assert_same_bits(lambda size: plain_linear(x[-size:].clone(), weight))
    assert relative_errors(whole, plain_linear.twin(x, weight)).max() < 1e-4


@pytest.mark.gpu
def test_hyper_connections(device):
    def draw(*shape):
        return torch.randn(*shape, device=device)

    weights = MixWeights(split_projection(draw(24, 4 * 5120) / 140, torch.bfloat16), draw(24), draw(3), 20, 1e-6)
    inputs = draw(SIZES[0], 4, 5120).bfloat16(), draw(SIZES[0], 24), draw(SIZES[0], 5120).bfloat16()
    norm = draw(5120).bfloat16()

    def last_rows(size):
        advanced = advance_streams(Streams(*(part[-size:].clone() for part in inputs)), norm, 1e-6, True, weights)
        return torch.cat([advanced.values.flatten(1), advanced.x, advanced.mix], 1)

    assert_same_bits(last_rows)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_ordered_gemm_takes_strided_groups(device, is_transposed):
    from finback_kernels.gemm.ordered_gemm import ordered_gemm  # imports Triton

    x = torch.randn(70, 3, 320, device=device).bfloat16()[..., :288]
    weight = torch.randn(3, 24, 288, device=device).bfloat16()
    out = torch.empty(70, 3, 24, device=device)
    ordered_gemm(x, weight.mT.contiguous().mT if is_transposed else weight, out)
    assert relative_errors(out, torch.einsum("tgk,gnk->tgn", x.float(), weight.float())).max() < 1e-4


@pytest.mark.parametrize(
    ("ratio", "width", "page_size", "length"),
    [
        (4, 32, 16, 13),
        pytest.param(4, 512, 128, 700, marks=pytest.mark.gpu),
        pytest.param(128, 512, 128, 700, marks=pytest.mark.gpu),
    ],
)
def test_v4s_compressor_does_not_depend_on_where_steps_end(device, ratio, width, page_size, length):
    """The summaries that it keeps are float32, so they show a difference that the entries would round away."""
    sequences, kept = Sequences(ratio, width, False, page_size, length, torch.bfloat16), {}

    def store(poolings, projected, blocks, *others):
        store_blocks.kernel(poolings, projected, blocks, *others)
        page = sequences.window_pages[1, (length - 2) // page_size]
        kept["summary"] = blocks[0].summaries[page, (length - 2) % blocks[0].summaries.shape[1]].clone()

    whole = sequences.run(store, sequences.schedule([length], 0), device)
    summary = kept["summary"]
    assert sequences.run(store, sequences.schedule([1, 2, 3, length // 2], 2), device).equal(whole)
    assert kept["summary"].equal(summary)
    assert relative_errors(whole, sequences.run(store_blocks.twin, sequences.schedule([length], 0))).max() < 0.02


def test_a_long_list_of_top_tokens_breaks_ties_as_a_short_one(device):
    logits, ids = torch.randint(4, (1, 300), device=device).float(), torch.zeros(2, dtype=torch.int32, device=device)
    queries = Queries(ids[:1], torch.ones(1, device=device), ids, ids[:0])
    short, long = (score_tokens.kernel(logits, ids[:1], queries, count).top_ids for count in (5, 200))
    assert long[:, :5].equal(short)


if __name__ == "__main__":
    run_tests(__file__)
