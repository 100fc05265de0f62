"""MegaMoE and the custom all-reduce, between processes that share a GPU or have one each."""

import functools
import re

import pytest
import torch

from finback_kernels.gpu import cards
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=5)
register_cuda_ci(est_time=60)

nvrtc = pytest.importorskip("finback_kernels.gpu.nvrtc")
peers = pytest.importorskip("support.peers")


@pytest.mark.gpu
@pytest.mark.parametrize("num_ranks", [2, 4])
@pytest.mark.parametrize("in_tiles", [True, False], ids=["tiles", "blocks"])
def test_ranks_match_the_one_rank_kernel(num_ranks, in_tiles, tmp_path):
    if (cards.Feature.WGMMA if in_tiles else cards.Feature.CUDA_CPP) not in cards.features(torch.device("cuda", 0)):
        pytest.skip("this GPU lacks the kernels")
    torch.multiprocessing.spawn(peers.run_rank, (num_ranks, tmp_path / "store", in_tiles), num_ranks)


@pytest.mark.gpu
@pytest.mark.parametrize("num_ranks", [3, 8])
def test_all_reduces_are_exact_while_ranks_race(num_ranks):
    if cards.Feature.CUDA_CPP not in cards.features(torch.device("cuda", 0)):
        pytest.skip("needs Hopper or Blackwell")
    torch.multiprocessing.spawn(peers.race_all_reduces, (num_ranks,))


GEMM = dict(FP4=1, LANE_EXPERTS=2, RAGGED=0, TOKENS=8, CONSUMERS=1, UNITS=1, HELD_CHUNKS=0, NORMS=0, RUN=0)


@functools.cache
def exchange_ptx(gated):
    return nvrtc.compile_ptx("tiled_gemm.cu", {**GEMM, "GATED": gated, "EXCHANGE": 1})


@pytest.mark.parametrize("gated", [1, 0], ids=["dispatch", "combine"])
def test_the_exchange_orders_its_flags_at_system_scope_with_one_fence(gated):
    """Ranks on one GPU share its L2, which would hide a narrower scope or a missing fence."""
    ptx, on_this_gpu = exchange_ptx(gated), {"fence.acq_rel.gpu", "atom.relaxed.gpu"}
    assert ordered_accesses(ptx) == {"fence.acq_rel.sys", "st.relaxed.sys", "ld.acquire.sys"} | on_this_gpu
    assert ptx.count("fence.acq_rel.sys") == 1 and ptx.index("fence.acq_rel.sys") < ptx.index("st.relaxed.sys")


def test_the_kernels_of_their_own_each_have_that_fence():
    kernels = nvrtc.compile_ptx("dispatch.cu", {"THREADS": 256}).split(".entry")[1:]
    assert len(kernels) == 2
    for ptx in kernels:
        assert ordered_accesses(ptx) >= {"fence.acq_rel.sys", "st.relaxed.sys", "ld.acquire.sys"} and "trap;" in ptx
        assert ptx.index("griddepcontrol.wait") < ptx.index("fence.acq_rel.sys") < ptx.index("st.relaxed.sys")


def test_results_leave_in_stores_of_16_bytes():
    stores = re.findall(r"st\.global\S*", exchange_ptx(0).partition("fence.acq_rel.gpu")[0].partition("wgmma")[2])
    assert stores and all(".v4." in store for store in stores), stores


@pytest.mark.parametrize(
    ("one_shot", "expected"),
    [(1, {"ld.relaxed.sys", "ld.relaxed.gpu", "red.relaxed.gpu"}), (0, {"ld.relaxed.sys", "atom.relaxed.sys"})],
    ids=["one-shot", "two-shot"],
)
def test_the_all_reduce_polls_its_data_at_system_scope_and_has_no_fence(one_shot, expected):
    ptx = nvrtc.compile_ptx("all_reduce.cu", {"RANKS": 8, "ONE_SHOT": one_shot, "BF16": 1, "TERMS": 0})
    assert ordered_accesses(ptx) == {"st.relaxed.sys", *expected}
    assert "trap;" in ptx


def test_one_rank_pays_for_no_ordering():
    assert not ordered_accesses(nvrtc.compile_ptx("tiled_gemm.cu", {**GEMM, "GATED": 1, "EXCHANGE": 0}))


def ordered_accesses(ptx):
    assert "ld.global.nc" not in ptx, "a non-coherent load could miss what a peer wrote"
    orders = r"volatile|(?:relaxed|acquire|release|acq_rel)\.\w+"
    return set(re.findall(rf"\b(?:ld|st|atom|red|fence)\.(?:{orders})", ptx))


if __name__ == "__main__":
    run_tests(__file__)
