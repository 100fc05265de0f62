"""What `test_gemm.py` leaves out for weights in blocks: Blackwell's tiles, a cut K, sharded grids and the successor."""

import pytest

from finback_kernels.formats import Format, Layout
from finback_kernels.gpu import cards
from support.register import register_cpu_ci, register_cuda_ci, run_tests

scaled_gemm = pytest.importorskip("finback_kernels.gemm.scaled_gemm")

from registered.kernels import test_gemm as gemms  # noqa: E402

register_cpu_ci(est_time=6)
register_cuda_ci(est_time=60)

gpu = pytest.mark.gpu


@pytest.fixture
def grids(monkeypatch):
    """Those of `scaled_gemm`'s launches."""

    def run(*args, **kwargs):
        found.append(kwargs["grid"])
        return plain_run(*args, **kwargs)

    found, plain_run = [], scaled_gemm.scaled_gemm_kernel.run
    monkeypatch.setattr(scaled_gemm.scaled_gemm_kernel, "run", run)
    return found


@pytest.fixture(params=["native tiles", "withdrawn"])
def variant(request, monkeypatch, kernel_device, grids):
    """Hopper runs the native tiles' source, though Triton widens their codes there."""
    if cards.capability(kernel_device) not in (cards.NO_CARD, cards.HOPPER) and request.param == "native tiles":
        pytest.skip("test_gemm.py covers this card's tiles")
    monkeypatch.setattr(scaled_gemm, "is_native", lambda card: True)
    cards.withdraw([scaled_gemm.NAME] * (request.param == "withdrawn"), kernel_device)
    yield
    cards._withdrawn.cache_clear()
    assert bool(grids) == (request.param == "native tiles")


@pytest.mark.parametrize(
    "sizes",
    [
        (2, 160, 288, [19]),
        pytest.param((1, 1792, 5120, [1, 17, 2500]), marks=gpu),
        pytest.param((8, 1024, 4096, [1, 700]), marks=gpu),
    ],
    ids=str,
)
def test_linear(kernel_device, variant, sizes):
    gemms.test_linear(kernel_device, Layout.BLOCKS, *sizes)


@pytest.mark.parametrize(
    "sizes",
    [
        (Format.Q4I, 3, 2, 96, 32, [3]),
        pytest.param((Format.Q8, 16, 8, 7168, 2048, [2, 700]), marks=gpu),
        pytest.param((Format.Q4I, 48, 6, 5120, 288, [2, 300, 2048]), marks=gpu),
    ],
    ids=lambda sizes: f"{sizes[0].name}-{sizes[1]}",
)
def test_routed_experts(kernel_device, variant, sizes):
    gemms.test_routed_experts(kernel_device, Layout.BLOCKS, *sizes)


def test_few_rows_cut_k_into_uneven_parts(kernel_device, grids):
    gemms.test_linear(kernel_device, Layout.BLOCKS, 1, 40, 800, [3])
    assert grids[0] == (1, 1, 3)


def test_a_shard_that_gets_every_pair_takes_further_tiles(kernel_device, grids):
    experts, x = gemms.random_experts(Format.Q4I, 20, 512, 32, kernel_device), gemms.random_rows(3, 512, kernel_device)
    routing = gemms.random_routing(3, 20, 2, kernel_device)
    hidden = gemms.gemm(x, experts.gate_up, gemms.Lists.of(routing, num_shards=8), experts.limit)
    assert grids == [(2, 1, 2)] and routing.counts.count_nonzero() > 2
    for pair, index in enumerate(routing.experts.flatten().tolist()):
        row, factor = x.dequantize()[pair // 2], routing.weights.flatten()[pair]
        expected = gemms.swiglu(row, factor, experts, index, hidden.dtype)
        gemms.assert_rows_close(hidden[pair, None], expected, gemms.SWIGLU_TOLERANCE)


if __name__ == "__main__":
    run_tests(__file__)
