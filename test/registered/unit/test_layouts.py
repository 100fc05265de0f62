"""The parallel flags of both generations, and the place that they give each rank."""

import json
from dataclasses import astuple

import pytest

from finback.config import resolve_config
from finback.config.layout import RankInfo, group_ranks, node_ranks, store_address
from finback.entrypoints.command_line import read_command_line
from finback.errors import StartupError
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41

register_cpu_ci(est_time=5)

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 99,
    "max_position_embeddings": 512,
    "num_attention_heads": 12,
    "num_key_value_heads": 3,
    "intermediate_size": 90,
}


def launch(line, model=TINY_V41):
    return resolve_config(**read_command_line(["--model", str(model), "--device", "cpu", *line.split()]))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--tp 4 --attn-dp-size 2 --ep 4", (4, 2, 4, 1)),
        ("--tp 4 --dp 2 --enable-dp-attention --enable-dp-lm-head --moe-dense-tp-size 1", (4, 2, 1, 1)),
        ("--tp 2 --enable-dp-attention", (2, 1, 1, 1)),
        ("--dp-size 3", (1, 1, 1, 3)),
        ("--tp 2 --attn-dp-size 2 --dp 2", (2, 2, 1, 2)),
        ("--tensor-parallel-size 8 --attn-dp-size 2 --ep-size 2 --moe-a2a-backend megamoe", (8, 2, 8, 1)),
    ],
)
def test_spellings(line, expected):
    config = launch(line)
    assert (config.tp_size, config.attn_dp_size, config.ep_size, config.dp_size) == expected


def test_limits_are_divided_among_a_replicas_groups():
    def limits(line):
        config = launch(f"--cuda-graph-bs-decode 99 --cuda-graph-bs-prefill 9999 {line}")
        sizes = config.max_running_requests, config.chunked_prefill_size
        assert config.cuda_graph_bs_decode + config.cuda_graph_bs_prefill == sizes
        return sizes

    assert limits("--tp 4 --attn-dp-size 4") == (8, 512)
    assert limits("--tp 4 --attn-dp-size 4 --max-running-requests 3 --chunked-prefill-size 101") == (1, 25)
    assert limits("--tp 4 --dp 2") == (32, 2048)
    assert limits("--tp 2 --attn-dp-size 2 --chunked-prefill-size -1") == (16, 4096 + 16)


def test_places():
    nodes = "--nnodes 4 --dist-init-addr [::1]:5000 --base-gpu-id 1 --gpu-id-step 2"
    config = launch(f"--tp 8 --attn-dp-size 2 --ep 4 --dp 2 {nodes}")
    assert astuple(RankInfo.of(config, 13)) == (13, 1, 5, 1, 1, 2, 1, 3, 1, 3, 0)
    assert (group_ranks(config, 3), node_ranks(config, 1)) == ([12, 13, 14, 15], range(4, 8))
    assert [rank for rank in range(16) if RankInfo.of(config, rank).is_lead] == [0, 4, 8, 12]
    assert store_address(config) == ("::1", 5000)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--tp 3", "8 attention heads cannot be split 3 ways; use --tp-size 1, 2 or 4$"),
        ("--tp 8", "4 output groups .* or --tp-size 8 with --attn-dp-size 2, 4 or 8 and --ep-size 2, 4 or 8$"),
        ("--tp 8 --attn-dp-size 8", "4 blocks of 32 in an expert's width cannot be split 8 ways"),
        ("--tp 3 --attn-dp-size 3 --ep 3", "8 experts cannot be split 3 ways; use --tp-size 1 --attn-dp-size 1"),
        ("--tp 16 --attn-dp-size 4 --moe-a2a-backend megamoe", "8 experts .* use --tp-size 4 or 8$"),
        ("--tp 4 --attn-dp-size 3", "--attn-dp-size 3 does not divide --tp-size 4; use 1, 2 or 4"),
        ("--ep 2", "--ep-size 2 does not divide --tp-size 1"),
        ("--tp 4 --dp 2 --attn-dp-size 4 --enable-dp-attention", "means --attn-dp-size 2, not 4"),
        ("--tp 0", "--tp-size cannot be 0"),
        ("--moe-a2a-backend mori", "mori; use megamoe, none|mori; use none, megamoe"),
        ("--node-rank 1", "--node-rank 1 is not below --nnodes 1"),
        ("--tp 4 --nnodes 3", "--nnodes 3 does not divide the 4 ranks"),
        ("--tp 2 --nnodes 2", "needs --dist-init-addr"),
        ("--tp 2 --nnodes 2 --dist-init-addr node0", "needs --dist-init-addr"),
        ("--tp 2 --nnodes 2 --dist-init-addr node0:65535", "port below 65535"),
    ],
)
def test_refusals_give_the_sizes_that_work(line, words):
    with pytest.raises(StartupError, match=words):
        launch(line)


def test_sizes_that_are_padded_or_replicated_never_refuse():
    odd = {"vocab_size": 1021, "engram_num_embeddings": [1523, 2297], "moe_intermediate_size": 32}
    assert resolve_config(model_path=TINY_V41, json_model_override_args=odd, tp_size=4, ep_size=4).tp_size == 4


def test_a_dense_gqa_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    assert launch("--tp 6", tmp_path).attn_tp_size == 6
    for line, words in [
        ("--tp 2", "3 KV heads cannot be split 2 ways; use --tp-size 1, 3 or 6, or --tp-size 2 with --attn-dp-size 2"),
        ("--tp 12", "90 channels of a dense layer"),
        ("--tp 3 --ep 3", "it has no experts; use --tp-size 3 with --attn-dp-size 1 or 3 and --ep-size 1"),
    ]:
        with pytest.raises(StartupError, match=words):
            launch(line, tmp_path)


if __name__ == "__main__":
    run_tests(__file__)
