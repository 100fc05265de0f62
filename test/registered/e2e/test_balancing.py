"""Whole servers whose experts move while they serve."""

import itertools
import json
import re
import shutil

import pytest
from safetensors.torch import save_file

from finback import Engine
from support import ranks
from support.checkpoints import read_tensors, unquantized, write_changed
from support.drafted import GREEDY, V4, V4_DSPARK, V32, V41, random_ids
from support.oracle import assert_rule_b
from support.ranks import Prompt, assert_matches_one_rank, run_ranks
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.runner import Driver, tiny_config
from support.server import TINY_V41, launch_server
from support.wide import on_two_nodes

register_cpu_ci(est_time=15)
register_cuda_ci(est_time=200)

TWO_GROUPS = {"tp_size": 2, "attn_dp_size": 2, "ep_size": 2}
RESTLESS = {"enable_eplb": True, "eplb_rebalance_num_iterations": 2, "eplb_rebalance_layers_per_chunk": 4}
GRAPHS = {"cuda_graph_bs_decode": [2], "cuda_graph_bs_prefill": [32]}


def first_rank(engine):
    return engine.get_server_info()["internal_states"][0]["ranks"][0]


def balance(engine):
    return first_rank(engine)["expert_balance"]


def assert_goldens_while_moving(model, engine):
    before = balance(engine)["num_moved_experts"]
    check = model.assert_tokens if model is V41 else model.assert_runs  # its goldens have few drafts
    check(engine, sorted(model.cases)[:2])
    assert balance(engine)["num_moved_experts"] > before


def test_goldens_drafts_updates_and_a_release_with_hashed_layers(tmp_path):
    first = str(V4.folder)
    second, prompt = write_changed(first, tmp_path), random_ids(0, 20)
    expected = Driver(tiny_config(model_path=second, page_size=128)).generate([prompt], 8)[0].token_ids
    flags = {"ep_num_redundant_experts": 4, "moe_a2a_backend": "megamoe", "enable_memory_saver": True}
    with V4.start(**TWO_GROUPS, **RESTLESS, **GRAPHS, **flags) as engine:
        engine.weights_checker("snapshot")
        assert_goldens_while_moving(V4, engine)
        state = first_rank(engine)
        assert state["step_counts"]["decode_graph"] and any("mtp" in name for name in balance(engine)["imbalance"])
        assert any(row != [*range(10), *range(8, 16), 0, 1] for row in balance(engine)["physical_to_logical_map"])

        assert engine.update_weights_from_disk(second)[0]
        assert engine.generate(None, GREEDY | {"max_new_tokens": 8}, prompt)["output_ids"] == expected
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        assert engine.update_weights_from_tensor(list(unquantized(read_tensors(first)).items()))[0]
        assert_goldens_while_moving(V4, engine)
        assert engine.update_weights_from_disk(first)[0]
        assert_goldens_while_moving(V4, engine)
        assert engine.weights_checker("compare")["success"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "flags"),
    [
        (
            V41,
            {
                "pp_size": 2,
                "tp_size": 2,
                "ep_size": 2,
                "ep_num_redundant_experts": 2,
                "enable_decoder_swa_bounded_replay": False,
            },
        ),
        (V4_DSPARK, {"tp_size": 3, "attn_dp_size": 3, "ep_size": 3, "ep_num_redundant_experts": 1}),
    ],
    ids=["v41-pipeline-and-attention-tp", "v4-experts-that-do-not-divide"],
)
def test_the_goldens_hold_under_dspark(model, flags):
    with model.start(**flags, **RESTLESS, **GRAPHS) as engine:
        assert_goldens_while_moving(model, engine)


@pytest.mark.slow
def test_a_router_that_gives_one_rank_twice_the_mean_ends_within_1_15_times(tmp_path):
    folder, tensors = shutil.copytree(V32.folder, tmp_path / "model"), read_tensors(V32.folder)
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    tensors["model.layers.2.mlp.gate.e_score_correction_bias"][:2] += 10  # half of all choices
    save_file(tensors, folder / "model.safetensors")
    first = [*range(16), *range(8, 16)]
    flags = {"model_path": str(folder), "tp_size": 4, "ep_size": 4, "ep_num_redundant_experts": 8}
    flags |= {"init_expert_location": json.dumps({"physical_to_logical_map": [[], [], first]})}
    counts, seeds = {}, itertools.count()
    with V32.start(drafting=False, **flags, enable_eplb=True, eplb_rebalance_num_iterations=6) as engine:
        assert balance(engine)["physical_to_logical_map"][2] == first
        while 2 not in counts:
            engine.generate(None, GREEDY | {"max_new_tokens": 1}, [random_ids(next(seeds), 6) for _ in range(32)])
            state = balance(engine)
            (counts[state["num_counts"]],) = state["imbalance"].values()
    assert counts[1] >= 2 and counts[2] <= 1.15, counts


@pytest.mark.slow
def test_graphs_that_break_at_the_exchange_between_nodes_give_the_tokens_of_one_rank():
    graphs = GRAPHS | {"cuda_graph_bs_tail": [16], "ep_num_redundant_experts": 2, "moe_a2a_backend": "megamoe"}
    config = tiny_config(**TWO_GROUPS, **graphs, **on_two_nodes())
    short, long = Prompt(0, 5), Prompt(1, 70)
    steps = [{long: 40}, {short: 5, long: 30}, {short: 1, long: 1}, {short: 1}]
    reports = run_ranks(config, steps, ranks.no_stage_is_small_enough_to_gather)
    assert_matches_one_rank(config, reports)
    assert reports[0].stages[1:] == [{"prefill_graph", "tail_graph"}, {"decode_graph"}, {"decode_graph"}]
    assert all([name for _, name, *_ in log].count("send_rows") == 2 * 9 for log in reports[0].collectives[1:])


@pytest.mark.slow
def test_the_balance_is_reported_without_moving_anything():
    flags = "--expert-balancedness-report-mode", "both", "--eplb-rebalance-num-iterations", 2, "--enable-metrics"
    with launch_server(TINY_V41, "--device", "cpu", "--tp", 2, "--ep", 2, *flags) as server:
        server.generate(input_ids=random_ids(0, 9), sampling_params=GREEDY | {"max_new_tokens": 8})
        count, total = map(float, re.findall(r"eplb_balancedness_\w+{.*} (\S+)", server.http.get("/metrics").text))
        assert 0.5 <= total / count < 1 and "times the mean load" in server.log()
        assert not server.state()["expert_balance"]["num_moved_experts"]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["none", "megamoe"])
def test_rule_b_on_a_shared_gpu(backend):
    graphs = {"cuda_graph_bs_prefill": [128], "cuda_graph_bs_tail": [32], "cuda_graph_bs_decode": [8]}
    sizes = {"context_length": 512, "max_total_tokens": 2048, "chunked_prefill_size": 256, "max_running_requests": 16}
    flags = {"device": "cuda", "gpu_id_step": 0, "moe_a2a_backend": backend, "ep_num_redundant_experts": 2}
    with Engine(model_path=TINY_V41, page_size=16, **TWO_GROUPS, **RESTLESS, **graphs, **sizes, **flags) as engine:
        assert_rule_b(engine)
        state = first_rank(engine)
    assert state["expert_balance"]["num_moved_experts"] and state["step_counts"]["decode_graph"]
    assert state["compilations_since_ready"] == 0


if __name__ == "__main__":
    run_tests(__file__)
