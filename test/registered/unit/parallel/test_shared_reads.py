"""A node's ranks read each byte of a checkpoint about once, and get the weights that one rank gets."""

from itertools import islice

import pytest

from support.ranks import Prompt, assert_matches_one_rank, run_ranks, shared_buffer_is_small
from support.reference import primes_from
from support.register import register_cpu_ci, run_tests
from support.runner import tiny_config
from support.trained_v41 import settings_of, write_trained_v41

register_cpu_ci(est_time=15)

# More experts than one round of shared reads takes.
SIZES = settings_of(4) | {
    **{"vocab_size": 1024, "dspark_noise_token_id": 1023, "dspark_markov_rank": 32, "max_position_embeddings": 1024},
    **{"hidden_size": 256, "q_lora_rank": 128, "o_lora_rank": 64, "head_dim": 128},
    **{"num_attention_heads": 4, "o_groups": 4, "index_n_heads": 4, "index_topk": 16},
    **{"n_routed_experts": 72, "dspark_n_routed_experts": 8, "moe_intermediate_size": 128},
    **{"engram_head_dim": 64, "engram_vocab_size": 50, "engram_num_embeddings": [sum(islice(primes_from(50), 24))]},
}
DRAFTING = {"speculative_algorithm": "DSPARK"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_trained_v41(tmp_path_factory.mktemp("trained"), SIZES, "cpu")


def share_read(folder, plant=None, **flags):
    """The bytes that the system gave all ranks, over the checkpoint's. Their counter must agree."""
    config = tiny_config(model_path=str(folder), **flags, **DRAFTING)
    reports = run_ranks(config, [{Prompt(0, 9, scored=True): 9}], plant)
    assert_matches_one_rank(config, reports)
    total = sum(report.file_bytes for report in reports)
    assert {report.counted_bytes for report in reports} == {total}
    return total / sum(path.stat().st_size for path in folder.glob("*.safetensors"))


@pytest.mark.parametrize(
    "layout",
    [
        {"tp_size": 4},
        {"tp_size": 2, "attn_dp_size": 2, "moe_a2a_backend": "megamoe"},
        pytest.param({"tp_size": 2, "dp_size": 2, "engram_config": {"placement": "cpu"}}, marks=pytest.mark.slow),
    ],
    ids=["tp4", "tp2-dp2-ep2", "two-replicas"],
)
def test_a_node_reads_each_byte_about_once(folder, layout):
    assert 0.97 < share_read(folder, **layout) < 1.03


@pytest.mark.slow
def test_what_the_buffer_cannot_hold_is_read_by_each_rank(folder):
    assert share_read(folder, shared_buffer_is_small, tp_size=2) > 1.15


if __name__ == "__main__":
    run_tests(__file__)
