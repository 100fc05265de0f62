"""Hand-overs between engines, for every family and drafter, with other layouts of ranks on the two sides."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from finback.config.names import spelling
from finback.config.secret import SECRET_VARIABLE
from finback.errors import ServingError
from support import drafted, oracle, vision
from support.families import family_flags
from support.fleet import LOOPBACK, ON_LOOPBACK, engine_pair, free_port
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.server import TINY_V41, launch

pytest.importorskip("nixl_cu13")

register_cpu_ci(est_time=1)
register_cuda_ci(est_time=420)

BENCHMARK = Path(__file__).parents[3] / "benchmark" / "handover.py"
EXACT = {"device": "cpu", "dtype": "float32", "max_total_tokens": 2048}
TP, DP = {"tp_size": 2}, {"tp_size": 2, "attn_dp_size": 2, "ep_size": 2}
CHUNKED = {"chunked_prefill_size": 64}


def assert_as_one_server(pair, prompts):
    """Against the prefill engine, which also serves whole requests."""
    replies, expected = (oracle.generate(engine, prompts, 4) for engine in (pair, pair.prefill))
    drafted.assert_same(replies, expected)
    return replies


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "prefill", "decode", "moved_again"),
    [
        (drafted.V4, TP, {}, {"main": 1, "window": 1}),
        (drafted.V4_DSPARK, {}, {"disable_radix_cache": True}, {"main": 3, "window": 2}),
        (drafted.V32, {}, DP, {"main": 1, "window": 0}),
    ],
    ids=["v4-mtp", "v4-dspark", "v32-mtp"],
)
def test_the_goldens_and_their_drafts(model, prefill, decode, moved_again):
    flags = {"model_path": str(drafted.DATA / model.name / "model"), "skip_tokenizer_init": True}
    with engine_pair(prefill | CHUNKED, decode, page_size=model.page_size, **flags, **EXACT, **model.drafter) as pair:
        lengths = sorted(model.cases)
        model.assert_runs(pair, [lengths[0], lengths[len(lengths) // 2], lengths[-1]])
        # The last token, which the decode side runs again, ends a page or begins one.
        assert_as_one_server(pair, [drafted.random_ids(0, 2 * model.page_size + more) for more in (0, 1)])
        counts = []
        for _ in range(2):
            assert_as_one_server(pair, [drafted.random_ids(1, 2 * model.page_size + 5)])
            counts.append(pair.decode.get_server_info()["disaggregation"]["num_pages"])
        assert {pool: counts[1][pool] - counts[0][pool] for pool in moved_again} == moved_again
        pair.assert_at_rest()


@pytest.mark.slow
def test_stages_that_are_cut_at_other_layers():
    flags = {"model_path": TINY_V41, "page_size": 16, **EXACT, **drafted.DSPARK}
    with engine_pair({"pp_size": 3} | CHUNKED, {"pp_size": 2}, **flags) as pair:
        oracle.assert_rule_a(pair, ["len1", "len17", "len46", "len203"], True, scored={2}, max_new_tokens=8)
        pair.assert_at_rest()


@pytest.mark.slow
def test_a_prefill_server_on_two_nodes(monkeypatch):
    for name, value in (ON_LOOPBACK | {SECRET_VARIABLE: "a secret that all have"}).items():
        monkeypatch.setenv(name, value)
    nodes = TP | {"nnodes": 2, "dist_init_addr": f"{LOOPBACK}:{free_port()}"}
    flags = {"page_size": 16, **EXACT}
    second = flags | nodes | {"node_rank": 1, "disaggregation_mode": "prefill"}
    words = [word for name, value in second.items() for word in (spelling(name), value)]
    with launch(TINY_V41, *words), engine_pair(nodes, TP, model_path=TINY_V41, **flags) as pair:
        oracle.assert_rule_a(pair, ["len46"], True, max_new_tokens=2)
        pair.assert_at_rest()


@pytest.mark.slow
def test_images_from_attention_groups_to_tensor_parallel_ranks(tmp_path, monkeypatch):
    for name, value in (ON_LOOPBACK | {SECRET_VARIABLE: "a secret that both have"}).items():
        monkeypatch.setenv(name, value)
    graphs = {"cuda_graph_bs_decode": [4], "cuda_graph_bs_prefill": [32], "cuda_graph_bs_tail": [32]}
    with engine_pair(DP | CHUNKED, TP | graphs, model_path=vision.write_model(tmp_path), page_size=16, **EXACT) as pair:
        vision.assert_rule_a(pair, ["one", "last", "across"], True, scored={0})
        for name in ("twin_a", "twin_b"):  # the same ids, so only the images keep their pages apart
            vision.assert_rule_a(pair, [name], True, max_new_tokens=1)
        pair.assert_at_rest()


@pytest.mark.slow
def test_encoder_replay_a_host_tier_and_a_trainer():
    flags = {"model_path": TINY_V41, "page_size": 16, "enable_encoder_swa_bounded_replay": True}
    small = {"max_total_tokens": 256, "enable_hierarchical_cache": True}
    with engine_pair(small, {}, **flags, **EXACT) as pair:
        oracle.assert_rule_a(pair, ["len203"], True, max_new_tokens=2)
        oracle.generate(pair, [drafted.random_ids(0, 240)], 1)
        assert pair.decode.flush_cache()
        (reply,) = assert_as_one_server(pair, ["len203"])
        assert oracle.cached_tokens(reply) == 176
        assert oracle.scheduler_state(pair.prefill)["host_pools"]["main"]["num_loaded"]

        shard = json.loads(Path(TINY_V41, "model.safetensors.index.json").read_text())["weight_map"]["norm.weight"]
        update = [("norm.weight", 2 * load_file(Path(TINY_V41, shard))["norm.weight"])]
        assert pair.decode.update_weights_from_tensor(update)[0]
        with pytest.raises(ServingError, match="differ in their weights"):
            oracle.generate(pair, ["len7"], 1)
        assert pair.prefill.update_weights_from_tensor(update)[0]
        assert_as_one_server(pair, ["len17"])
        pair.assert_at_rest()


@pytest.mark.slow
def test_kv_heads_from_two_ranks_and_a_decode_side_that_runs_out_of_pages(tmp_path):
    with engine_pair(TP, {"max_total_tokens": 128}, **family_flags("gqa", tmp_path), **EXACT) as pair:
        prompts = [[3 + (seed * index) % 200 for index in range(14 + seed)] for seed in range(1, 13)]
        replies, expected = (oracle.generate(engine, prompts, 24) for engine in (pair, pair.prefill))
        drafted.assert_same(replies, expected)
        assert any(reply["meta_info"]["num_retractions"] for reply in replies)
        pair.assert_at_rest()


@pytest.mark.gpu
def test_a_hand_over_on_the_gpu_meets_the_lossy_rule():
    flags = {"model_path": TINY_V41, "device": "cuda", "max_total_tokens": 4096, "max_running_requests": 16}
    with engine_pair(CHUNKED, {}, **flags) as pair:
        oracle.assert_rule_b(pair)
        pair.assert_at_rest()


@pytest.mark.gpu
def test_a_hand_over_adds_under_30_ms_to_a_long_prompt():
    command = [sys.executable, BENCHMARK, "--preset", "v41-tp8-rank"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert 0 < report["added_ms"] < 30, report


if __name__ == "__main__":
    run_tests(__file__)
