"""MegaMoE and the small all-reduce, between processes that share a GPU or have one each."""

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
def test_ranks_match_the_one_rank_kernel(num_ranks, tmp_path):
    if cards.capability(torch.device("cuda", 0)) != cards.HOPPER:
        pytest.skip("needs a Hopper GPU")
    torch.multiprocessing.spawn(peers.run_rank, (num_ranks, tmp_path / "store"), num_ranks)


GEMM = dict(FP4=1, LANE_EXPERTS=2, RAGGED=0, TOKENS=8, CONSUMERS=1, HELD_CHUNKS=0, NORMS=0, RESCALES=0)


@pytest.mark.parametrize(
    ("file", "constants"),
    [
        ("tiled_gemm.cu", {**GEMM, "GATED": 1, "EXCHANGE": 1}),
        ("tiled_gemm.cu", {**GEMM, "GATED": 0, "EXCHANGE": 1}),
        ("all_reduce.cu", {"BF16": 1}),
    ],
    ids=["dispatch", "combine", "all-reduce"],
)
def test_flags_are_released_and_acquired_at_system_scope(file, constants):
    """Ranks on one GPU share its L2, which would hide a narrower scope or a relaxed flag."""
    orderings = ordered_accesses(nvrtc.compile_ptx(file, constants))
    assert {"st.release.sys", "ld.acquire.sys"} <= orderings <= {"st.release.sys", "ld.acquire.sys", "atom.acq_rel.sys"}


def test_one_rank_pays_for_no_ordering():
    assert not ordered_accesses(nvrtc.compile_ptx("tiled_gemm.cu", {**GEMM, "GATED": 1, "EXCHANGE": 0}))


def ordered_accesses(ptx):
    assert "ld.global.nc" not in ptx, "a non-coherent load could miss what a peer wrote"
    return set(re.findall(r"\b(?:ld|st|atom|red)\.(?:volatile|(?:relaxed|acquire|release|acq_rel)\.\w+)", ptx))


if __name__ == "__main__":
    run_tests(__file__)
