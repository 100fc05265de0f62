"""What adapts our tensors to the libraries, against each op's twin: through the fakes, and on a GPU the real ones."""

from bisect import bisect
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

from finback_kernels.attention.latent_attention import latent_attention
from finback_kernels.attention.sparse_attention import sparse_attention
from finback_kernels.exchange.peers import Peers
from finback_kernels.formats import Format, Layout, Records
from finback_kernels.gemm.linear import linear
from finback_kernels.gpu import cards
from finback_kernels.kv_cache.block_pooling import store_blocks
from finback_kernels.kv_cache.kv_store import store_window
from finback_kernels.libraries import entries, joined_records, mega_layout
from finback_kernels.libraries.mega_moe import Geometry, MegaBuffer, mega_moe
from finback_kernels.matrices import empty_matrix, write_rows
from finback_kernels.mhc.streams import MixWeights, mix_coefficients, split_projection
from finback_kernels.moe.experts import Experts
from support import libraries
from support.kernels import assert_rows_close, relative_errors, to_device
from support.matrices import random_matrix, random_routing
from support.register import register_cpu_ci, register_cuda_ci, run_tests

flash_mla = pytest.importorskip("finback_kernels.libraries.flash_mla")

from finback.parallel import megamoe, symmetric  # noqa: E402
from finback.parallel.link_checks import for_deep_gemm  # noqa: E402
from finback.parallel.links import Link  # noqa: E402
from finback_kernels.libraries import hc_gemm, mega_moe_gpu, mxfp8  # noqa: E402
from registered.kernels import test_block_pooling as pooling  # noqa: E402
from registered.kernels import test_gemm as gemms  # noqa: E402
from registered.kernels import test_kv_store as stores  # noqa: E402
from registered.kernels import test_latent_attention as latent  # noqa: E402
from registered.kernels import test_sparse_attention as sparse  # noqa: E402

register_cpu_ci(est_time=10)
register_cuda_ci(est_time=90)

gpu = pytest.mark.gpu


def on_gpu(*values):
    return pytest.param(*values, marks=gpu)


@pytest.fixture(params=["fake", on_gpu("real")])
def library(request, monkeypatch, kernel_device):
    """Takes the entry that must serve the test's calls. The real one is also replayed from a graph."""

    def use(entry, runs_on_hopper=False):
        if request.param == "real":
            package = entries.RELEASES[entries.module_of(entry)][0]
            if not any(metadata.distributions(name=package)):
                pytest.skip(f"needs {package}")
            if not (is_blackwell or (runs_on_hopper and cards.capability(kernel_device) == cards.HOPPER)):
                pytest.skip("needs Blackwell")
            monkeypatch.setattr(entries, "_import", real_import)
        wanted.append(entry)
        return (lambda call: call()) if request.param == "fake" else from_graph

    is_blackwell, real_import, wanted = cards.Feature.TCGEN05 in cards.features(kernel_device), entries._import, []
    called = libraries.use_fakes(monkeypatch)
    libraries.choose_as_blackwell(monkeypatch, kernel_device)
    yield use
    assert set(called) == set(wanted)


def from_graph(call):
    """The second replay's result, so that a stale schedule or counter would show."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    graph.replay()
    (result[0] if isinstance(result, tuple) else result).view(torch.uint8).zero_()
    graph.replay()
    return result


def joined(cache):
    return joined_records.split(torch.cat(cache, 1), Format.Q8 if cache.codes.shape[1] == 512 else Format.Q4C)


def joined_inputs(shape, num_tokens, device):
    inputs = to_device(sparse.make_inputs(shape, num_tokens), device)
    window, listed = (keys and keys._replace(cache=joined(keys.cache)) for keys in (inputs.window, inputs.entries))
    return inputs._replace(window=window, entries=listed)


def assert_attends(rows, inputs):
    exact = sparse.run_twin(inputs, inputs.q.device)
    assert_rows_close(sparse.less_rounding(rows, exact), exact, sparse.TOLERANCE)


@pytest.mark.parametrize(
    ("shape", "num_tokens"),
    [
        (sparse.TINY, 5),
        (sparse.TINY._replace(entries=0, window=21), 2),
        (sparse.TINY._replace(entries=71, q8_entries=True, ratio=128, norm_eps=2.0), 5),
        on_gpu(sparse.Shape(), 300),
        on_gpu(sparse.TP8._replace(window=133), 300),
        on_gpu(sparse.V4._replace(entries=1501, ratio=128), 40),
    ],
    ids=str,
)
def test_flash_mla_reads_the_caches_as_they_lie(library, kernel_device, monkeypatch, shape, num_tokens):
    run, inputs = library(entries.FLASH_MLA), joined_inputs(shape, num_tokens, kernel_device)
    monkeypatch.setattr(flash_mla, "_PASS_QUERIES", 4 if num_tokens < 8 else 128)
    cards.withdraw(["sparse_attention_few.cu"], kernel_device)
    assert flash_mla._as_pages(inputs.window.cache).data_ptr() == inputs.window.cache.codes.data_ptr()
    assert_attends(run(lambda: sparse_attention.kernel(*inputs)), inputs)


@pytest.mark.parametrize(
    ("shape", "num_tokens"),
    [(sparse.TINY, 2), on_gpu(sparse.TP8, 3), on_gpu(sparse.V4, 2), on_gpu(sparse.Shape(), 64)],
    ids=str,
)
def test_our_kernels_read_joined_caches(kernel_device, monkeypatch, shape, num_tokens):
    libraries.choose_as_blackwell(monkeypatch, kernel_device)
    cards.withdraw([entries.FLASH_MLA], kernel_device)
    inputs = joined_inputs(shape, num_tokens, kernel_device)
    assert_attends(sparse_attention.kernel(*inputs), inputs)


def test_stores_write_the_same_bytes_into_joined_caches(kernel_device):
    def window(cache):
        store_window.kernel(*rows, cache, slots, 1e-20, True)

    def blocks(cache):
        store_blocks.kernel((own,), projected, (pooling.Blocks(cache, summaries.clone()),), places, True)

    rows, slots = to_device((stores.window_arguments(32, 512, 32), torch.arange(-1, 8).int()), kernel_device)
    sequences = pooling.Sequences(4, 512, False, 32, 8, torch.bfloat16)
    step = sequences.pooling, *sequences.step([(1, 0, 8, 0)]), sequences.allocate().summaries
    own, projected, places, summaries = to_device(step, kernel_device)
    for store in (window, blocks):
        apart = Format.Q8.allocate(64, 512, torch.bfloat16, kernel_device)
        store(together := joined(apart))
        store(apart)
        assert apart.scales.any() and all(map(torch.equal, together, apart))


@pytest.mark.parametrize(
    ("shape", "lengths"),
    [
        (latent.TINY._replace(count=50), [1, 50, 0, 33, 7]),
        on_gpu(latent.REAL, [*range(0, 2049, 12)]),
        on_gpu(latent.REAL._replace(heads=16), [2047, 3]),
    ],
    ids=["tiny", "real", "real-sharded"],
)
def test_flash_mla_attends_to_latents(library, kernel_device, monkeypatch, shape, lengths):
    run, call = library(entries.FLASH_MLA, runs_on_hopper=True), latent.attention_call(shape, lengths, kernel_device)
    if shape.count < 64:
        monkeypatch.setattr(flash_mla, "_PASS_LATENT_BYTES", 1)
    actual = run(lambda: latent_attention.kernel(*call)).dequantize()[:, 0]
    assert_rows_close(actual, latent.attend(latent_attention.twin, *call), latent.ATTENTION_TOLERANCE)


@pytest.mark.parametrize(("num_tokens", "width"), [(3, 256), on_gpu(300, 5120), on_gpu(2100, 4096)])
def test_deep_gemm_projects_the_streams(library, kernel_device, monkeypatch, num_tokens, width):
    run = library(entries.HC_GEMM, runs_on_hopper=True)
    monkeypatch.setattr(hc_gemm, "_LEAST_TOKENS", 1)
    cards.withdraw(["advance_streams.cu"], kernel_device)
    projection = split_projection(torch.randn(24, 4 * width) * width**-0.5, torch.bfloat16)
    weights = to_device(MixWeights(projection, torch.randn(24), torch.rand(3) + 0.5, 20, 1e-6), kernel_device)
    values = torch.randn(num_tokens, 4, width, device=kernel_device).bfloat16()
    actual = run(lambda: mix_coefficients.kernel(values, weights, 1e-6))
    errors = relative_errors(actual, mix_coefficients.twin(values, weights, 1e-6))
    assert errors.median() < 0.0005 and errors.max() < 0.002  # half of what the self-test allows


@pytest.mark.parametrize("sizes", [(130, 256, 384), on_gpu((2000, 1792, 5120))], ids=str)
def test_flashinfer_multiplies_fp8(library, kernel_device, monkeypatch, sizes):
    run, (num_tokens, num_outputs, num_inputs) = library(entries.MXFP8), sizes
    monkeypatch.setattr(mxfp8, "_LEAST_TOKENS", 1)
    weight = random_matrix(Format.Q8, 1, num_outputs, num_inputs, kernel_device)
    x = gemms.random_rows(num_tokens, num_inputs, kernel_device)
    assert_rows_close(run(lambda: linear.kernel(x, weight)), linear.twin(x, weight), gemms.LINEAR_TOLERANCE)


def test_rows_that_are_written_for_deep_gemm_read_back_as_released():
    released = random_matrix(Format.Q4I, 2, 256, 256, "cpu")
    matrix = empty_matrix(Layout.MEGA, Format.Q4I, (2, 256, 256), torch.bfloat16, torch.device("cpu"), gated=True)
    for rows in torch.randperm(512).split(200):
        write_rows(matrix, rows, Records(released.data.flatten(0, 1)[rows], released.scales.flatten(0, 1)[rows]))
    assert torch.equal(matrix.dequantize(1), released.dequantize(1)) and not torch.equal(matrix.data, released.data)
    assert not mega_layout.fits(5120, 288, 48, 8) and mega_layout.fits(5120, 2304, 48, 8)


@pytest.mark.parametrize("sizes", [(5, 512, 128), on_gpu((500, 5120, 2304))], ids=str)
def test_deep_gemms_mega_moe_as_one_rank(library, kernel_device, sizes):
    run, (num_tokens, hidden, width) = library(entries.MEGA_MOE), sizes
    released, geometry = (
        gemms.random_experts(Format.Q4I, 4, hidden, width, kernel_device),
        Geometry(4, 500, 3, *sizes[1:]),
    )
    memory = torch.zeros(mega_moe_gpu.buffer_bytes(geometry, 1), dtype=torch.uint8, device=kernel_device)
    buffer = MegaBuffer(Peers(memory[:8], 0, 1, 1.0, None), memory, (memory.data_ptr(),), geometry)
    x, experts = gemms.random_rows(num_tokens, hidden, kernel_device), for_deep_gemm(released)
    routing = random_routing(num_tokens, 4, 3, kernel_device, num_padding=1)
    actual = run(lambda: mega_moe.kernel(x, routing, experts, buffer, num_tokens, True))
    gemms.assert_like_twin_and_clamped(
        actual, lambda each: mega_moe.twin(x, routing, each, buffer, num_tokens, True), released
    )
    assert not actual[-1].any()
    idle = type(x)(*(part[:0] for part in x)), routing._replace(experts=routing.experts[:0])
    assert mega_moe.kernel(*idle, experts, buffer, 0, True).shape == (0, hidden)


def test_warm_up_reaches_every_tile_of_mega_moe(monkeypatch):
    """The ranges are `get_block_m_for_mega_moe`'s in sgl-deep-gemm 0.2.5. No power of two is in the last but one."""

    def record(x, routing, experts, buffer, all_tokens, quantize):
        assert (routing.experts == -1).all()
        sizes.append(all_tokens)
        return x.values

    sizes, firsts, cpu = [], [0, 641, 1537, 3616, 7500, 11_433, 14_401], torch.device("cpu")
    libraries.use_fakes(monkeypatch)
    monkeypatch.setattr(symmetric, "map_buffer", lambda *_: (torch.empty(0), [0] * 4))
    monkeypatch.setattr(megamoe, "mega_moe", record)
    monkeypatch.setattr(megamoe, "regroup", megamoe.regroup.twin)
    pool = megamoe.MegaMoePool(SimpleNamespace(rank=lambda: 0, size=lambda: 4), cpu, 3840, 1.0, Link())
    assert pool.reserve_deep_gemm(1, 2, 512, 128)
    gate_up, down = (mega_layout.empty_matrix(shape, cpu, False) for shape in ((1, 256, 512), (1, 512, 128)))
    pool.transport(Experts(gate_up, down, 10.0), 2)
    pool.warm_up()
    assert {bisect(firsts, size) for size in sizes} == set(range(1, 8)) and max(sizes) == 4 * 3840


if __name__ == "__main__":
    run_tests(__file__)
