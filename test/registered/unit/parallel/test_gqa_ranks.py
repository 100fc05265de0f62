"""The GQA architectures on several ranks, against one."""

import pytest

from support.gqa import random_model
from support.ranks import Prompt, assert_equal_collectives, assert_matches_one_rank, run_ranks
from support.register import register_cpu_ci, run_tests
from support.runner import tiny_config

register_cpu_ci(est_time=5)

GRAPHS = {"cuda_graph_bs_prefill": [16], "cuda_graph_bs_decode": [2]}
CASES = {
    "biases": ("Llama", {}, {"tp_size": 2}),
    "fewer-kv-heads-than-ranks": ("Qwen3", {"num_attention_heads": 8, "vocab_size": 321}, {"tp_size": 4}),
    "dense-layer-among-experts": ("Qwen3Moe", {}, {"tp_size": 4, "attn_dp_size": 2, "ep_size": 2}),
    "megamoe": ("Mixtral", {}, {"tp_size": 4, "attn_dp_size": 2, "moe_a2a_backend": "megamoe"}),
    "stacked-experts": ("GraniteMoe", {"num_local_experts": 6}, {"tp_size": 4, "attn_dp_size": 2, "ep_size": 2}),
}


@pytest.mark.parametrize(("architecture", "settings", "layout"), CASES.values(), ids=CASES)
def test_ranks_match_one(tmp_path, architecture, settings, layout):
    random_model(architecture, **settings).save_pretrained(tmp_path)
    config = tiny_config(model_path=str(tmp_path), skip_tokenizer_init=True, **layout, **GRAPHS)
    short, long = Prompt(0, 3), Prompt(config.attn_dp_size - 1, 37, scored=True)
    reports = run_ranks(config, [{short: 3}, {short: 1, long: 37}, {short: 1, long: 1}, {long: 1}])
    assert reports[0].stages == [{"prefill_graph"}, {"prefill_eager"}, {"decode_graph"}, {"decode_graph"}]
    assert_matches_one_rank(config, reports)
    assert_equal_collectives(reports)


if __name__ == "__main__":
    run_tests(__file__)
