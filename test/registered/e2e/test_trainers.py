"""The example of training, and the calls that RL frameworks make."""

import importlib.util
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from finback import Engine
from finback.messages.tensors import pack
from finback.tokenizer.control import read_command
from support.checkpoints import read_tensors, unquantized, write_changed
from support.families import FAMILIES
from support.fleet import engine_pair
from support.gqa import random_model
from support.register import register_cpu_ci, run_tests
from support.server import launch_server, wait_until
from support.trainer import start_trainer

register_cpu_ci(est_time=15)

LETTERS = "?7.a"
ASKING = {"input_ids": [1, 2, 3], "sampling_params": {"temperature": 0, "max_new_tokens": 2}, "return_logprob": True}


def tiny_policy():
    return random_model("Llama", vocab_size=len(LETTERS))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy")
    tiny_policy().save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({letter: index for index, letter in enumerate(LETTERS)}, unk_token="?"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Whitespace(), decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


@pytest.fixture(scope="module")
def server(folder):
    flags = "--device", "cpu", "--dtype", "float32", "--max-total-tokens", 2048, "--disable-self-test"
    with launch_server(folder, *flags, "--enable-memory-saver", "--load-balance-method", "round_robin") as server:
        yield server


@pytest.fixture(scope="module")
def example():
    spec = importlib.util.spec_from_file_location("example", Path(__file__).parents[3] / "examples/policy_gradient.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_the_examples_reward_rises_and_its_logprobs_are_the_servers(server, example, monkeypatch):
    """A random model can learn one sum."""
    monkeypatch.setattr(example, "make_problem", lambda rng: ("a ? a", 7))
    reports = list(example.train(server.url, tiny_policy(), num_steps=8, learning_rate=1e-3, seed=0))
    assert reports[0].reward < 0.3 and reports[-1].reward > 0.8
    assert max(report.gaps.max() for report in reports) < 1e-4
    assert server.http.get("/get_weight_version").json() == {"weight_version": "8"}


def test_the_example_rewards_the_number_alone(example):
    assert all(example.reward_of(text, 7) for text in (" 7", "7.", " 7\nQ"))
    assert not any(example.reward_of(text, 7) for text in ("", " 77", " 7 +", " 3"))


def test_server_info_has_what_slime_and_miles_check(server):
    expected = dict.fromkeys(("tp_size", "dp_size", "pp_size", "ep_size", "nnodes", "num_gpus", "gpu_id_step"), 1)
    expected |= {"host": "127.0.0.1", "node_rank": 0, "base_gpu_id": 0, "enable_memory_saver": True}
    expected |= {"load_balance_method": "round_robin", "enable_return_routed_experts": False}
    assert expected.items() <= server.http.get("/get_server_info").json().items()


def test_a_colocated_round_flushes_and_probes_while_memory_is_released(server, folder):
    def probe():
        for path in ("/flush_cache", "/health_generate", "/v1/loads?include=core", "/model_info"):
            assert server.http.get(path).status_code == 200, path

    checking = {"allow_quant_error": True, "selector": "all"}
    server.post("/update_weights_from_disk", model_path=folder)
    expected = server.generate(**ASKING)["meta_info"]["output_token_logprobs"]
    server.post("/weights_checker", action="snapshot", **checking)
    server.post("/release_memory_occupation", tags=None)
    probe()
    server.post("/resume_memory_occupation", tags=["weights"])
    server.post("/pause_generation", mode="retract")
    probe()
    server.post("/begin_weight_update", selector="all")
    server.post("/update_weights_from_disk", model_path=folder)
    server.post("/end_weight_update")
    server.post("/update_weight_version", new_version="2", abort_all_requests=False)
    server.post("/continue_generation")
    server.post("/weights_checker", action="compare", **checking)
    probe()
    server.post("/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])
    assert server.generate(**ASKING)["meta_info"]["output_token_logprobs"] == expected
    (rank,) = server.post("/weights_checker", action="checksum", **checking)["ranks"]
    assert [role["rank"] for role in rank["parallelism_info"]] == [0]


def test_a_group_may_be_named_as_areal_does():
    given = {"master_address": "[::1]", "master_port": "29500", "rank_offset": 1, "world_size": 2, "pp_rank": 1}
    command = read_command("init_weights_update_group", given)
    assert (command.master_address, command.master_port, command.pp_rank) == ("::1", 29500, 1)


@pytest.mark.slow
def test_a_stage_must_get_what_another_stages_group_was_sent_of_its_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    first = FAMILIES["v4"]["model_path"]
    flags = {"device": "cpu", "pp_size": 2, "max_total_tokens": 2048, "skip_tokenizer_init": True}
    with (
        start_trainer(write_changed(first, tmp_path), 1) as trainer,
        Engine(model_path=first, **flags, disable_self_test=True) as engine,
    ):
        assert "pp_rank must be below" in engine.init_weights_update_group(**trainer.group, pp_rank=2)[1]
        assert engine.init_weights_update_group(**trainer.group, pp_rank=0)[0]
        before = engine.weights_checker()["ranks"]
        assert [rank["parallelism_info"][0]["pp_rank"] for rank in before] == [0, 1]
        assert engine.update_weights_from_distributed(**trainer.send(["embed.weight"]))[0]
        after = engine.weights_checker()["ranks"]
        assert after[0] != before[0] and after[1] == before[1] and engine.generate(**ASKING)["output_ids"]

        assert engine.update_weights_from_distributed(**trainer.send(["norm.weight"]))[0]  # the last stage's
        with pytest.raises(RuntimeError, match=r"until an update brings norm\.weight"):
            engine.generate(**ASKING)
        assert engine.update_weights_from_tensor({"norm.weight": read_tensors(first)["norm.weight"]})[0]
        assert engine.generate(**ASKING)["output_ids"] and engine.destroy_weights_update_group("trainer")[0]


@pytest.mark.slow
def test_each_rank_may_get_its_own_experts_but_none_may_be_left_out(tmp_path):
    first = FAMILIES["v32"]["model_path"]
    tensors = unquantized(read_tensors(write_changed(first, tmp_path / "second")))
    names = [f"model.layers.2.mlp.experts.{expert}.up_proj.weight" for expert in (0, 15)]
    ends = [[(name, tensors[name])] for name in names]
    flags = {"device": "cpu", "tp_size": 2, "ep_size": 2, "max_total_tokens": 2048, "skip_tokenizer_init": True}
    store = {"enable_hierarchical_cache": True, "hicache_storage_backend": "file", "file_storage_path": str(tmp_path)}
    store["hicache_storage_backend_extra_config"] = {
        "prefetch_threshold": 1,
        "prefetch_timeout_base": 30,
        "min_free_space": 0,
    }
    asking = ASKING | {"input_ids": list(range(5, 80))}
    with Engine(model_path=first, **flags, **store, disable_self_test=True) as engine:

        def send(*by_rank):
            payloads = [pack(each, flattened=True) if each else pack_nothing() for each in by_rank]
            assert engine.update_weights_from_tensor(payloads, "flattened_bucket")[0]
            return [rank["per_gpu_checksum"] for rank in engine.weights_checker()["ranks"]]

        def is_stored():
            engine.flush_cache()
            return engine.generate(**asking)["meta_info"]["cached_tokens"] > 0

        wait_until(is_stored)
        before, after = send([], []), send([], ends[1])
        assert after[0] == before[0] and after[1] != before[1] and not is_stored()

        assert send([], ends[0]) == after  # to the rank that does not hold it
        with pytest.raises(RuntimeError, match=f"until an update brings {names[0]}"):
            engine.generate(**ASKING)
        assert send(*ends)[0] != after[0] and engine.generate(**ASKING)["output_ids"]


@pytest.mark.slow
def test_a_handed_over_request_outlasts_a_release_and_an_update_of_both_servers():
    first = FAMILIES["v4"]["model_path"]
    flags = {"device": "cpu", "dtype": "float32", "max_total_tokens": 2048, "skip_tokenizer_init": True}
    asking = {"input_ids": list(range(5, 45)), "sampling_params": {"temperature": 0, "max_new_tokens": 30}}
    with (
        engine_pair({}, {}, model_path=first, **flags, disable_self_test=True, enable_memory_saver=True) as pair,
        ThreadPoolExecutor() as threads,
    ):

        def step_counts():
            return sum(pair.decode.get_server_info()["internal_states"][0]["step_counts"].values())

        expected, before = pair.generate(**asking)["output_ids"], step_counts()
        interrupted = threads.submit(pair.generate, **asking)
        wait_until(lambda: step_counts() > before + 4)
        for engine in (pair.decode, pair.prefill):
            engine.pause_generation("retract")
            engine.release_memory_occupation()
            engine.resume_memory_occupation()
            assert engine.update_weights_from_tensor(unquantized(read_tensors(first)), weight_version="2")[0]
        for engine in (pair.decode, pair.prefill):
            engine.continue_generation()
        reply = interrupted.result()
        assert reply["output_ids"] == pair.generate(**asking)["output_ids"] == expected
        assert (reply["meta_info"]["weight_version"], reply["meta_info"]["num_retractions"]) == ("2", 1)
        pair.assert_at_rest()


def pack_nothing():
    """As slime does for a rank that has no tensor in a call."""
    return pickle.dumps({"flattened_tensor": torch.empty(0, dtype=torch.uint8), "metadata": []})


if __name__ == "__main__":
    run_tests(__file__)
