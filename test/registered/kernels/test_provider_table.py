"""Which kernel serves an op, by the card, the shape and what the self-test has withdrawn."""

from pathlib import Path

import pytest
import torch

from finback_kernels.attention.latent_attention import LatentCache
from finback_kernels.formats import Records
from finback_kernels.gpu import cards
from finback_kernels.mhc.streams import MixWeights, Streams
from finback_kernels.moe.router import Gate, empty_workspace
from support.cards import WITHOUT_WGMMA
from support.register import register_cpu_ci, run_tests

providers = pytest.importorskip("finback_kernels.providers")

register_cpu_ci(est_time=5)

META = torch.device("meta")


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device=META)


def route(num_tokens):
    return (
        "route",
        empty(num_tokens, 5120),
        Gate(empty(384, 5120), empty(384), 6, True, 1.5, workspace=empty_workspace(384, META)),
    )


def boundary(op, num_tokens, width):
    weights = MixWeights(empty(2, 24, 4 * width), empty(24), empty(3), 20, 1e-6)
    return op, Streams(empty(num_tokens, 4, width), empty(num_tokens, 24)), empty(width), weights


def attention(num_queries, width=512, num_heads=8):
    config = providers.attention.AttentionConfig(num_heads, 8, width, 64, 128, 512)
    return "sparse_attention", config, empty(num_queries, num_heads, width), False


def latent(num_queries, num_heads=128, width=512):
    cache = LatentCache(Records(empty(9, width), empty(9, 1)), empty(9, 64))
    return "latent_attention", empty(num_queries, num_heads, 192), cache, empty(num_queries, 2048)


def select_entries():
    sizes = {"width": 128, "num_heads": 32, "top_k": 512}
    config = providers.indexer.IndexerConfig(**dict.fromkeys(providers.indexer.IndexerConfig._fields, 0) | sizes)
    return "select_entries", config


CASES = [
    (("linear",), "tiled_gemm.cu", "Triton"),
    (route(32), "route_few.cu", "Triton"),
    (route(33), "Triton", "Triton"),
    (boundary("advance_streams", 176, 5120), "advance_streams.cu", "Triton"),
    (boundary("advance_streams", 177, 5120), "wide_boundary.cu", "advance_streams.cu"),
    (boundary("advance_streams", 257, 5120), "wide_boundary.cu", "Triton"),
    (boundary("advance_streams", 257, 7168), "Triton", "Triton"),
    (boundary("hc_post_pre", 176, 4096), "Triton", "Triton"),
    (boundary("hc_post_pre", 177, 4096), "wide_boundary.cu", "Triton"),
    (attention(16), "sparse_attention_few.cu", "sparse_attention.cu"),
    (attention(17), "sparse_attention.cu", "Triton"),
    (attention(17, 256), "Triton", "Triton"),
    (attention(8192), "sparse_attention.cu", "Triton"),
    (attention(16, num_heads=64), "sparse_attention.cu", "Triton"),
    (attention(128, num_heads=64), "sparse_attention_wide.cu", "sparse_attention.cu"),
    (latent(8), "Triton", "Triton"),
    (latent(64), "latent_attention.cu", "Triton"),
    (latent(8192, num_heads=16), "Triton", "Triton"),
    (latent(64, width=256), "Triton", "Triton"),
    (select_entries(), "indexer_scores.cu", "indexer_select.cu"),
    (("custom_all_reduce",), "all_reduce.cu", "NCCL"),
    (("exchange_experts",), "tiled_gemm.cu", "NCCL"),
]


@pytest.fixture(autouse=True)
def h100(monkeypatch):
    monkeypatch.setattr(cards, "capability", lambda device: cards.HOPPER)
    yield
    cards._withdrawn.cache_clear()


def choose(op, *shape):
    return providers.choose(op, META, *shape)


@pytest.mark.parametrize(("call", "first", "successor"), CASES)
def test_hopper_gets_the_first_that_fits_and_then_its_successor(call, first, successor):
    assert choose(*call) == first
    cards.withdraw([first] if first.endswith(".cu") else [], META)
    assert choose(*call) == successor


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (13, 0)])
def test_an_older_or_unknown_card_gets_no_cuda_kernel(monkeypatch, capability):
    monkeypatch.setattr(cards, "capability", lambda device: capability)
    assert {choose(*call) for call, *_ in CASES} == {"Triton", "NCCL"}


@pytest.mark.parametrize("capability", [(10, 0), (10, 3), (12, 0), (12, 1)])
def test_blackwell_gets_the_kernels_that_need_no_wgmma(monkeypatch, capability):
    monkeypatch.setattr(cards, "capability", lambda device: capability)
    assert {name for call, *_ in CASES if (name := choose(*call)).endswith(".cu")} == WITHOUT_WGMMA


def test_the_indexers_scores_are_withdrawn_with_its_selection():
    cards.withdraw(["indexer_select.cu"], META)
    assert choose(*select_entries()) == "Triton"


def test_the_table_lists_every_cuda_file_and_no_two_share_a_name():
    rows = [provider for choices in providers.PROVIDERS.values() for provider in choices]
    listed = {name for row in rows for name in (row.name, *row.partners)} - {"Triton", "NCCL", "scaled_gemm"}
    assert sorted(listed) == sorted(path.name for path in Path(providers.__file__).parent.rglob("*.cu"))


if __name__ == "__main__":
    run_tests(__file__)
