"""Whole servers with pipeline stages."""

import json
import re
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import save_file

from finback.entrypoints import cli
from support import formats, parrot, timed_stages, vision
from support.checkpoints import read_tensors, write_changed
from support.drafted import GREEDY, V4, V4_DSPARK, V32, V41, assert_lossless, assert_verified_logprobs, random_ids
from support.nodes import two_nodes
from support.oracle import (
    CASES,
    assert_clean,
    assert_rule_a,
    assert_rule_b,
    generate,
    golden,
    num_golden_steps,
    rank_states,
    scheduler_state,
)
from support.processes import children_of
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.server import LAUNCH, TINY_V41, launch_server
from support.v4 import DATA
from support.widened import write_widened

register_cpu_ci(est_time=12)
register_cuda_ci(est_time=150)
register_cuda_ci(est_time=120, stage="base-c", runner_config="4-gpu")

SLOW = pytest.mark.slow
GRAPHS = {"cuda_graph_bs_prefill": [64], "cuda_graph_bs_tail": [24], "cuda_graph_bs_decode": [2]}
TWO_GROUPS = {"attn_dp_size": 2, "moe_a2a_backend": "megamoe"}
BALANCING = {"enable_eplb": True, "eplb_rebalance_num_iterations": 2, "ep_num_redundant_experts": 2}
WEATHER = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "strict": True, "parameters": WEATHER}}]


def test_v41_goldens_with_images_dspark_and_a_grammar(tmp_path):
    """The cut lies among the late layers, which share a cache."""
    flags = {"model_path": vision.write_model(tmp_path), "pp_size": 2, "pp_layer_partition": "6,3"}
    with V41.start(**flags, chunked_prefill_size=64) as engine:
        assert_rule_a(engine, ["len97", "len17"], replay=True, max_new_tokens=4)
        vision.assert_rule_a(engine, list(vision.CASES)[:1], replay=True, max_new_tokens=2)
        reply = engine.generate("Say", GREEDY | {"ignore_eos": False, "regex": "(ab){3}c"})
        assert reply["text"] == "abababc"
        assert_clean(engine)
        assert [(rank["pp_rank"], rank["num_images_encoded"] > 0) for rank in rank_states(engine)] == [(0, 1), (1, 0)]


def write_deep_v4(folder):
    """The tiny V4 with DSpark, its two compressed layers twice more, in NVFP4, and with V4.1's tokenizer."""
    source, order = DATA / "v4-dspark-tiny/model", [0, 1, 2, 1, 2, 1, 2]
    settings, tensors = json.loads((source / "config.json").read_text()), read_tensors(source)
    layers = {name: tensors.pop(name) for name in list(tensors) if name.startswith("layers.")}
    for new, old in enumerate(order):
        own = (name for name in layers if name.startswith(f"layers.{old}."))
        tensors |= {re.sub(r"\d+", str(new), name, count=1): layers[name].clone() for name in own}
    for name, tensor in tensors.items():
        if re.search(r"^(embed|head)\.weight$|tid2eid|markov_w", name):  # the tokenizer has twice as many ids
            tensors[name] = tensor.repeat(2, 1)[np.r_[0:512, 1023:511:-1].tolist()]
    tensors["head.weight"][512:] *= 0.9
    ratios = [settings["compress_ratios"][old] for old in order] + settings["compress_ratios"][3:]
    settings |= {"num_hidden_layers": len(order), "compress_ratios": ratios, "vocab_size": 1024}
    settings["dspark_target_layer_ids"] = [3, 6]
    formats.cast_with_drafter(tensors, settings["quantization_config"])
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(Path(TINY_V41, name), folder / name)
    return str(folder)


def two_rounds(engine):
    """A forced call, and the answer to its result."""
    options = {"tools": TOOLS, "temperature": 0, "logprobs": True}
    messages = [{"role": "user", "content": "What is the weather like?"}]
    first = engine.chat(messages, **options, tool_choice=TOOLS[0], max_tokens=200)
    (call,) = first["choices"][0]["message"]["tool_calls"]
    assert call["function"]["name"] == "weather"
    assert json.loads(call["function"]["arguments"])["city"] in ("Oslo", "Lima")
    messages += [first["choices"][0]["message"], {"role": "tool", "tool_call_id": call["id"], "content": "Sunny"}]
    second = engine.chat(messages, **options, max_tokens=8)
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] >= first["usage"]["prompt_tokens"] // 128 * 128 > 0
    return [token for reply in (first, second) for token in reply["choices"][0]["logprobs"]["content"]]


@SLOW
def test_v4_in_nvfp4_at_pp5_with_a_dspark_block_of_5(tmp_path):
    """The reference is the same checkpoint on one rank, with no drafter."""
    flags = {"model_path": write_deep_v4(tmp_path), "skip_tokenizer_init": False, "enable_cache_report": True}
    flags |= {"quantization": "modelopt_fp4", "max_total_tokens": 4096}
    with V4_DSPARK.start(**flags, pp_size=5) as engine, V4_DSPARK.start(drafting=False, **flags) as whole:
        assert engine.get_server_info()["pp_layer_partition"] == [1, 1, 2, 2, 1]
        prompts = [random_ids(length, length) for length in range(4, 17)]
        replies = assert_lossless(engine, whole, prompts, GREEDY | {"max_new_tokens": 6})
        assert all(reply["meta_info"]["spec_num_proposed_drafts"] >= 5 for reply in replies)
        staged, expected = two_rounds(engine), two_rounds(whole)
        assert [token["bytes"] for token in staged] == [token["bytes"] for token in expected]
        assert [each["logprob"] for each in staged] == pytest.approx([each["logprob"] for each in expected], abs=1e-4)
        assert_clean(engine)


@SLOW
@pytest.mark.parametrize(
    ("model", "lengths", "layout"),
    [
        pytest.param(V41, [46, 17, 11], TWO_GROUPS | BALANCING, id="v41-dp2-ep2-eplb"),
        pytest.param(V32, [65, 1, 11], {}, id="v32-tp2"),
    ],
)
def test_stages_of_two_ranks_with_graphs_and_drafters(model, lengths, layout):
    with model.start(pp_size=2, tp_size=2, **layout, **GRAPHS, chunked_prefill_size=128) as engine:
        routes = {"routed_dp_rank": [0, 1, 1]} if layout else {}
        model.assert_tokens(engine, lengths, replay=True, **routes)
        model.assert_runs(engine, [7])  # which leaves a second group idle
        assert_clean(engine)
        counts = [rank["step_counts"] for rank in rank_states(engine)]
        assert not layout or all(rank["expert_balance"]["num_moved_experts"] for rank in rank_states(engine))
    assert all(each["decode_graph"] and each["prefill_graph"] for each in counts)
    assert sum(each["draft_graph"] > 0 for each in counts) == 2


@SLOW
def test_a_trainer_releases_memory_and_updates_every_stage(tmp_path):
    changed = write_changed(DATA / "v4-tiny/model", tmp_path / "changed")
    with V4.start(pp_size=2, enable_memory_saver=True) as engine:
        before = V4.assert_runs(engine, [11])
        assert engine.update_weights_from_disk(changed)[0]
        assert generate(engine, [V4.cases[11]["input_ids"]], 12)[0]["output_ids"] != before[0]["output_ids"]
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        tensors = read_tensors(DATA / "v4-tiny/model")
        assert engine.update_weights_from_tensor(list(tensors.items()))[0]
        V4.assert_runs(engine, [11, 7])
        succeeded, message = engine.update_weights_from_tensor([("layers.2.odd", tensors["norm.weight"])])
        assert not succeeded and "no tensor layers.2.odd" in message


@SLOW
def test_a_stage_on_each_of_two_nodes_and_one_of_them_lost():
    with two_nodes("--pp-size", 2, "--dtype", "float32", "--page-size", 16, command=LAUNCH) as (_, server, far):
        reply = server.generate(input_ids=CASES["len46"]["input_ids"], sampling_params=GREEDY | {"max_new_tokens": 6})
        assert reply["output_ids"] == golden("len46", replay=True)["greedy_ids"][:6]
        events = server.stream(input_ids=[5], sampling_params=GREEDY | {"max_new_tokens": 4000})
        next(events)
        children_of(far.process)[0]["finback.worker 1"].kill()
        assert server.process.wait(60) == far.process.wait(60) == 1


@SLOW
def test_a_real_scheduler_keeps_sleeping_stages_busy():
    flags = "--device", "cpu", "--pp-size", 4, "--skip-tokenizer-init", "--no-enable-decoder-swa-bounded-replay"
    sizes = "--chunked-prefill-size", 64, "--max-running-requests", 32
    with launch_server(TINY_V41, *flags, *sizes, command=timed_stages.COMMAND, env=parrot.ENV) as server:
        for what, prompts, num_tokens in (("decoding", [[5]] * 32, 40), ("a long prompt", [[5] * 4000], 1)):
            start = time.monotonic()
            server.generate(input_ids=prompts, sampling_params={"max_new_tokens": num_tokens, "ignore_eos": True})
            spans = [np.array([span for span in rank["spans"] if span[0] > start]) for rank in server.state()["ranks"]]
            busy = [np.diff(own).sum() / (spans[-1][-1, 1] - spans[0][0, 0]) for own in spans]
            print(f"\n{what}: {min(busy):.0%} to {max(busy):.0%} busy")
            assert min(busy) >= 0.85, (what, busy)


def assert_packed_kernels(drafting=True, **layout):
    buckets = {"cuda_graph_bs_prefill": [128], "cuda_graph_bs_tail": [32], "cuda_graph_bs_decode": [4]}
    sizes = {"chunked_prefill_size": 128, "max_running_requests": 4, "context_length": 512, "watchdog_timeout": 120}
    sizes |= {"speculative_full_verify_rows": 0} if drafting else {}
    with V41.start(drafting, device="cuda", dtype="bfloat16", **buckets, **sizes, **layout) as engine:
        names = ["len203", "len17", "len46"]
        for name, reply in zip(names, generate(engine, names), strict=True):
            num_golden_steps(name, reply, replay=True)
        assert_rule_b(engine)
        states = rank_states(engine)
        if drafting:
            assert scheduler_state(engine)["avg_spec_accept_length"] > 1.25 and states[-1]["step_counts"]["draft_graph"]
    for state in states:
        counts = state["step_counts"]
        assert all(counts[kind] for kind in ("decode_graph", "prefill_graph", "tail_graph", "tail_eager")), counts
        assert state["compilations_since_ready"] == 0


@pytest.mark.gpu
def test_v41_on_a_shared_gpu():
    """Both cuts lie between layers that share a cache."""
    assert_packed_kernels(pp_size=3, pp_layer_partition="3,3,3", gpu_id_step=0)


@pytest.mark.gpu
def test_the_kernels_of_the_real_widths_hand_on_too(tmp_path):
    assert_packed_kernels(False, model_path=write_widened(tmp_path), pp_size=2, pp_layer_partition="7,2", gpu_id_step=0)


@pytest.mark.gpu
def test_stages_with_megamoe_on_a_shared_gpu():
    assert_packed_kernels(pp_size=2, tp_size=2, moe_a2a_backend="megamoe", gpu_id_step=0)


@pytest.mark.gpu
@pytest.mark.parametrize("model", [V4_DSPARK, V32], ids=["v4-dspark", "v32-mtp"])
def test_other_families_on_a_shared_gpu(model):
    flags = {"device": "cuda", "dtype": "bfloat16", "gpu_id_step": 0, "max_running_requests": 4, "context_length": 1024}
    flags |= {"cuda_graph_bs_prefill": [256], "cuda_graph_bs_decode": [2], "chunked_prefill_size": 256}
    with model.start(pp_size=2, **flags, speculative_full_verify_rows=0) as engine:
        limit = (V4 if model is V4_DSPARK else model).golden["pass_rule"]["quantized_activations"]["main"]["median"]
        assert_verified_logprobs(engine, model, list(model.cases), limit)
        assert scheduler_state(engine)["avg_spec_accept_length"] > 1.25
        states = rank_states(engine)
    assert all(state["step_counts"]["decode_graph"] and not state["compilations_since_ready"] for state in states)


@pytest.mark.gpu
def test_the_doctor_compares_each_stages_layers(monkeypatch, capsys):
    flags = "--model-path", TINY_V41, "--pp-size", "2", "--gpu-id-step", "0", "--disable-self-test"
    monkeypatch.setattr(sys, "argv", ["finback", "doctor", *flags])
    status, report = cli.main(), capsys.readouterr().out
    assert status == 0 and all(f"layers.{layer} attention" in report for layer in range(9)), report


@pytest.mark.gpu(4)
@pytest.mark.parametrize("layout", [{"pp_size": 4}, {"pp_size": 2, "tp_size": 2}], ids=["pp4", "pp2-tp2"])
def test_v41_on_a_gpu_for_each_rank(layout):
    assert_packed_kernels(**layout)


if __name__ == "__main__":
    run_tests(__file__)
