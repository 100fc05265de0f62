"""Which kernel serves an op, by the card, the shape and what the self-test has withdrawn."""

from pathlib import Path

import pytest
import torch

from finback_kernels.attention.latent_attention import LatentCache
from finback_kernels.formats import Format, Layout, Matrix, Records, Rows
from finback_kernels.gemm.tiles import empty_tiles
from finback_kernels.gpu import cards
from finback_kernels.libraries import entries
from finback_kernels.libraries.entries import ENTRIES
from finback_kernels.matrices import empty_matrix
from finback_kernels.mhc.streams import MixWeights, Streams
from finback_kernels.moe.experts import Experts, empty_counters
from finback_kernels.moe.router import Gate, empty_workspace
from support.cards import WITHOUT_WGMMA
from support.register import register_cpu_ci, run_tests

providers = pytest.importorskip("finback_kernels.providers")

register_cpu_ci(est_time=5)

META, BY_LAYOUT = torch.device("meta"), providers.BY_LAYOUT
OTHERS = {"Triton", "NCCL", "cuBLAS", BY_LAYOUT}


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device=META)


def route(num_tokens):
    return (
        "route",
        empty(num_tokens, 5120),
        Gate(empty(384, 5120), empty(384), 6, True, 1.5, workspace=empty_workspace(384, META)),
    )


def gemm(format, batch, num_outputs, num_inputs, num_tokens, limit=None):
    weight = empty_tiles(format, (batch, num_outputs, num_inputs), META, gated=limit is not None)
    lists = providers.few_gemm.Lists(None, None, empty(num_tokens, 6), 1) if batch > 1 else None
    x = empty(num_tokens, num_inputs)
    return "gemm", providers.few_gemm.Call(x if lists and not limit else Rows(x, x), weight, lists, limit)


def nvfp4(batch, num_outputs, num_inputs, num_tokens):
    _, call = gemm(Format.Q4I, batch, num_outputs, num_inputs, num_tokens, limit=10.0)
    shape = batch, num_outputs, num_inputs
    return "gemm", call._replace(weight=empty_matrix(Layout.BLOCKS, Format.Q4C, shape, torch.bfloat16, META))


def experts(num_tokens, width=288):
    _, gate_up = gemm(Format.Q4I, 384, 2 * width, 5120, num_tokens, limit=10.0)
    _, down = gemm(Format.Q4I, 384, 5120, width, num_tokens)
    weights = Experts(gate_up.weight, down.weight, 10.0, workspace=empty_counters(384, META))
    return "routed_experts", gate_up.x, gate_up.lists, weights


def boundary(op, num_tokens, width):
    weights = MixWeights(empty(2, 24, 4 * width), empty(24), empty(3), 20, 1e-6)
    return op, Streams(empty(num_tokens, 4, width), empty(num_tokens, 24)), empty(width), weights


def attention(num_queries, width=512, num_heads=8, joined=False):
    config = providers.attention.AttentionConfig(num_heads, 8, width, 64, 128, 512, joined=joined)
    return "sparse_attention", config, empty(num_queries, num_heads, width), False


def latent(num_queries, num_heads=128, width=512):
    cache = LatentCache(Records(empty(9, width), empty(9, 1)), empty(9, 64))
    return "latent_attention", empty(num_queries, num_heads, 192), cache, empty(num_queries, 2048)


def select_entries(decoding=True):
    sizes = {"width": 128, "num_heads": 32, "top_k": 512}
    config = providers.indexer.IndexerConfig(**dict.fromkeys(providers.indexer.IndexerConfig._fields, 0) | sizes)
    return "select_entries", config, decoding


CASES = [
    (("linear",), "tiled_gemm.cu", "Triton"),
    (gemm(Format.Q8, 1, 1792, 5120, 8), "few_gemm.cu", BY_LAYOUT),
    (gemm(Format.Q8, 1, 1792, 5120, 9), BY_LAYOUT, BY_LAYOUT),
    (gemm(Format.Q8, 1, 32768, 1280, 1), BY_LAYOUT, BY_LAYOUT),
    (gemm(Format.Q4I, 384, 576, 5120, 1, limit=10.0), "few_gemm.cu", BY_LAYOUT),
    (gemm(Format.Q4I, 384, 576, 5120, 6, limit=10.0), BY_LAYOUT, BY_LAYOUT),
    (gemm(Format.Q4I, 384, 5120, 288, 6), "few_down.cu", BY_LAYOUT),
    (gemm(Format.Q4I, 48, 5120, 2304, 1), BY_LAYOUT, BY_LAYOUT),
    (nvfp4(48, 4608, 5120, 4), "nvfp4_experts.cu", BY_LAYOUT),
    (nvfp4(48, 4608, 5120, 5), "nvfp4_wide.cu", "nvfp4_experts.cu"),
    (nvfp4(384, 576, 5120, 512), "nvfp4_experts.cu", BY_LAYOUT),
    (nvfp4(384, 576, 5120, 1024), "nvfp4_wide.cu", "nvfp4_experts.cu"),
    (nvfp4(384, 5120, 288, 8192), "nvfp4_experts.cu", BY_LAYOUT),
    (experts(2), BY_LAYOUT, BY_LAYOUT),
    (experts(3), "narrow_experts.cu", BY_LAYOUT),
    (experts(217), "narrow_experts.cu", BY_LAYOUT),
    (experts(218), BY_LAYOUT, BY_LAYOUT),
    (experts(8, width=2304), BY_LAYOUT, BY_LAYOUT),
    (("plain_linear", empty(8, 5120), empty(32, 5120)), "few_plain.cu", "cuBLAS"),
    (("plain_linear", empty(1, 5120), empty(16160, 5120)), "cuBLAS", "cuBLAS"),
    (boundary("hc_post_pre", 64, 4096), "advance_streams.cu", "Triton"),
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
    (select_entries(decoding=False), "indexer_scores.cu", "indexer_select.cu"),
    (("custom_all_reduce",), "all_reduce.cu", "NCCL"),
    (("exchange_experts",), "tiled_gemm.cu", "dispatch.cu"),
]


@pytest.fixture(autouse=True)
def h100(monkeypatch):
    monkeypatch.setattr(cards, "capability", lambda device: cards.HOPPER)
    monkeypatch.setattr(entries, "is_installed", lambda entry: False)
    monkeypatch.setattr(providers, "TRUSTS_TCGEN05", True)
    yield
    cards._withdrawn.cache_clear()
    cards.set_deterministic(META, False)


def choose(op, *shape):
    return providers.choose(op, META, *shape)


@pytest.mark.parametrize(
    "call",
    [
        route,
        experts,
        attention,
        latent,
        lambda count: attention(count, num_heads=64),
        lambda count: gemm(Format.Q8, 1, 1792, 5120, count),
        lambda count: ("plain_linear", empty(count, 5120), empty(1024, 5120)),
        lambda count: boundary("advance_streams", count, 5120),
        lambda count: boundary("hc_post_pre", count, 4096),
    ],
)
def test_deterministic_inference_has_one_provider_for_any_number_of_rows(call):
    counts = 1, 8, 64, 300, 8192
    assert len({choose(*call(count)) for count in counts}) > 1
    cards.set_deterministic(META, True)
    assert len({choose(*call(count)) for count in counts}) == 1


@pytest.mark.parametrize(("call", "first", "successor"), CASES)
def test_hopper_gets_the_first_that_fits_and_then_its_successor(call, first, successor):
    assert choose(*call) == first
    cards.withdraw([first] if first.endswith(".cu") else [], META)
    assert choose(*call) == successor


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (13, 0)])
def test_an_older_or_unknown_card_gets_no_cuda_kernel(monkeypatch, capability):
    monkeypatch.setattr(cards, "capability", lambda device: capability)
    assert {choose(*call) for call, *_ in CASES} == OTHERS


@pytest.mark.parametrize("capability", [(10, 0), (10, 3), (12, 0), (12, 1)])
def test_blackwell_gets_the_kernels_that_need_no_wgmma(monkeypatch, capability):
    monkeypatch.setattr(cards, "capability", lambda device: capability)
    chosen = {name for call, *_ in CASES if (name := choose(*call)).endswith(".cu")}
    assert chosen == WITHOUT_WGMMA | {"nvfp4_experts.cu"}


FP8 = Matrix(empty(1, 1792, 5120), empty(1).byte(), Layout.BLOCKS, Format.Q8, 1792, 5120)


@pytest.mark.parametrize(
    ("call", "entry", "successor"),
    [
        (attention(64, num_heads=64, joined=True), entries.FLASH_MLA, "Triton"),
        (latent(8), entries.FLASH_MLA, "Triton"),
        (("mix_coefficients", empty(2048, 4, 5120)), entries.HC_GEMM, "Triton"),
        (select_entries(decoding=False), entries.MQA_LOGITS, "indexer_select.cu"),
        (("linear_in_blocks", FP8, 2048, None, None), entries.MXFP8, "scaled_gemm"),
        (("mega_moe",), entries.MEGA_MOE, BY_LAYOUT),
    ],
)
def test_a_library_serves_blackwell_if_it_is_installed_and_not_withdrawn(monkeypatch, call, entry, successor):
    def choices():
        found = []
        for capability in ((10, 0), (10, 3), (12, 0)):
            monkeypatch.setattr(cards, "capability", lambda device, own=capability: own)
            found.append(choose(*call))
        return found

    assert choices() == [successor] * 3
    monkeypatch.setattr(entries, "is_installed", lambda entry: True)
    assert choices() == [entry, entry, successor]
    cards.withdraw([entry], META)
    assert choices() == [successor] * 3


@pytest.mark.parametrize(("decoding", "native"), [(True, "scaled_scores"), (False, entries.MQA_LOGITS)])
def test_blackwells_native_scores_need_a_triton_that_compiles_them_rightly(monkeypatch, decoding, native):
    monkeypatch.setattr(cards, "capability", lambda device: (10, 0))
    monkeypatch.setattr(entries, "is_installed", lambda entry: True)
    assert choose(*select_entries(decoding)) == native
    monkeypatch.setattr(providers, "TRUSTS_TCGEN05", False)
    assert choose(*select_entries(decoding)) == "indexer_select.cu"


@pytest.mark.parametrize("cause", ["an old Triton", "scaled_scores", "indexer_select.cu"])
def test_the_log_names_no_library_that_is_left_out(monkeypatch, cause):
    from finback.worker.providers import _libraries_in_use

    monkeypatch.setattr(cards, "capability", lambda device: (10, 3))
    monkeypatch.setattr(entries, "is_installed", lambda entry: True)
    assert _libraries_in_use(META) == list(ENTRIES)
    monkeypatch.setattr(providers, "TRUSTS_TCGEN05", cause != "an old Triton")
    cards.withdraw([cause], META)
    assert set(ENTRIES) - set(_libraries_in_use(META)) == {entries.MQA_LOGITS}


def test_the_indexers_scores_are_withdrawn_with_its_selection():
    cards.withdraw(["indexer_select.cu"], META)
    assert choose(*select_entries()) == "Triton"


def test_the_table_lists_every_cuda_file_and_no_two_share_a_name():
    rows = [provider for choices in providers.PROVIDERS.values() for provider in choices]
    others = {*OTHERS, *ENTRIES, "scaled_gemm", "scaled_scores", "ordered_gemm", "PyTorch"}
    listed = {name for row in rows for name in (row.name, *row.partners)} - others
    assert sorted(listed) == sorted(path.name for path in Path(providers.__file__).parent.rglob("*.cu"))


if __name__ == "__main__":
    run_tests(__file__)
