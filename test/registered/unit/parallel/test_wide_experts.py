"""The exchange between nodes, and experts that move, in one captured layer on several ranks."""

import numpy as np
import pytest
import torch

from finback.parallel.selective import address_rows
from support import wide
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.runner import tiny_config
from support.wide import CHOSEN, HIDDEN, NUM_EXPERTS, on_ranks, on_two_nodes

register_cpu_ci(est_time=12)
register_cuda_ci(est_time=120)

SHARED_GPU = {"device": "cuda", "gpu_id_step": 0, "watchdog_timeout": 60, "chunked_prefill_size": 1024}
DISPATCHING = {"tp_size": 4, "attn_dp_size": 4, "moe_a2a_backend": "megamoe"}
BALANCING = {"enable_eplb": True, "ep_num_redundant_experts": 4, "eplb_rebalance_num_iterations": 2}


def gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("device", ["cpu", gpu("cuda")])
def test_between_nodes_a_row_goes_once_to_each_rank_that_it_chose_and_to_no_other(device):
    config = tiny_config(**DISPATCHING, **on_two_nodes(), **(SHARED_GPU if device == "cuda" else {}))
    segments, results = zip(*on_ranks(config, wide.send_under_skews), strict=True)
    assert set(segments) == {3}
    value_bytes, sum_bytes = (1, 2) if device == "cuda" else (4, 4)
    out_bytes, back_bytes = HIDDEN * value_bytes + 4 + 8 * CHOSEN, HIDDEN * sum_bytes
    for name in results[0]:
        choices, sent = zip(*(result[name] for result in results), strict=True)
        chosen = [[{expert * 4 // NUM_EXPERTS for expert in row} for row in own] for own in choices]
        rows = np.array([[sum(rank in row for row in own) for rank in range(4)] for own in chosen])
        assert [out for out, _ in sent] == (rows * out_bytes).tolist(), name
        assert [back for _, back in sent] == (rows.T * back_bytes).tolist(), name
        assert name != "all to the last rank" or rows.tolist() == [[0, 0, 0, wide.ROWS]] * 4


@pytest.mark.parametrize(
    ("hidden", "num_experts", "num_chosen", "gathered", "selected"),
    [(7168, 256, 8, 0.83, 0.34), (5120, 384, 6, 0.59, 0.19)],
)
def test_the_documented_model_of_ep16(hidden, num_experts, num_chosen, gathered, selected):
    """Milliseconds for the bytes that a rank with 128 rows sends to the 15 others, at 50 GB/s."""
    torch.manual_seed(0)
    choices = torch.rand(64 * 128, num_experts).topk(num_chosen).indices
    num_sent = int(address_rows(choices, num_experts // 16, 16).counts[1:].sum()) / 64
    row_milliseconds = (3 * hidden + 4 + 8 * num_chosen) / 50e6
    assert (15 * 128 * row_milliseconds, num_sent * row_milliseconds) == pytest.approx((gathered, selected), abs=0.006)


@pytest.mark.parametrize(
    ("layout", "encodings", "served_by"),
    [
        (DISPATCHING | {"dtype": "bfloat16"}, ["nvfp4"], "Gloo"),
        slow({"tp_size": 8, "attn_dp_size": 2, "ep_size": 4}, ["fp8"], "Gloo"),
        gpu(DISPATCHING | SHARED_GPU, ["mxfp4", "fp8"], "finback"),
        gpu({"tp_size": 4, "attn_dp_size": 4, "ep_size": 4} | SHARED_GPU, ["mxfp4", "nvfp4"], "NCCL"),
    ],
    ids=["megamoe", "split-widths", "megamoe-on-a-gpu", "nccl"],
)
def test_twice_the_mean_load_ends_within_1_15_times_with_the_graph_intact(layout, encodings, served_by):
    links, results = zip(*on_ranks(tiny_config(**layout, **BALANCING), wide.balance_a_skew, encodings), strict=True)
    assert set(links) == {served_by}
    for encoding in encodings:
        first, *_ = ranks = [result[encoding] for result in results]
        print(encoding, first)
        assert first.before >= 2 and first.after <= 1.15
        assert not all(rank.was_home for rank in ranks) and all(rank.is_home for rank in ranks)


if __name__ == "__main__":
    run_tests(__file__)
