"""What trainers read beside logprobs: routed experts, the indexers' selections, and the tokens that top-p kept."""

import base64

import numpy as np
import pytest
import torch
from torch.nn.functional import softplus

from finback import Engine
from finback.errors import RequestError, StartupError
from support.checkpoints import read_tensors
from support.drafted import GREEDY, V4, V32, V41, random_ids
from support.families import GQA
from support.oracle import assert_exact, cached_tokens, output_logprobs
from support.reference import Reference
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.server import TINY_V41, launch_server

register_cpu_ci(est_time=15)
register_cuda_ci(est_time=90)

RECORDING = {"enable_return_routed_experts": True, "enable_return_indexer_topk": True}
BOTH = {"return_routed_experts": True, "return_indexer_topk": True}
GRAPHS = {"cuda_graph_bs_decode": [4], "cuda_graph_bs_prefill": [32], "chunked_prefill_size": 32}
SLIME = {"custom_params": {"return_top_p_token_ids": True}}


class Choosing(Reference):
    """Notes what the dense reference chooses."""

    def choices(self, ids, floor=0):
        self.experts, self.entries = [], []
        self.run(ids, floor)
        return np.stack(self.experts, 1), np.stack(self.entries, 1)

    def _moe(self, name, x):
        ranked = softplus(self._linear(f"{name}.gate", x)).sqrt() + self.weights[f"{name}.gate.bias"]
        self.experts.append(ranked.topk(self.config.num_experts_per_tok).indices.numpy())
        return super()._moe(name, x)

    def _select(self, *arguments):
        selected, width = super()._select(*arguments), self.config.index_topk
        self.entries.append([[*np.flatnonzero(row), *[-1] * width][:width] for row in selected.numpy()])
        return selected


@pytest.fixture(scope="module")
def reference():
    return Choosing(TINY_V41)


@pytest.fixture(scope="module")
def engine():
    with V41.start(
        **RECORDING, **GRAPHS, max_total_tokens=128, enable_hierarchical_cache=True, hicache_ratio=8
    ) as engine:
        yield engine


def ints(reply, field):
    return np.frombuffer(base64.b64decode(reply["meta_info"][field]), np.int32)


def rollouts(engine, prompts, num_tokens=6, **fields):
    return engine.generate(None, GREEDY | {"max_new_tokens": num_tokens}, prompts, **BOTH | fields)


def assert_chosen(reference, prompt, reply, floor=0):
    experts, entries = reference.choices([*prompt, *reply["output_ids"]][:-1], floor)
    late = max(reference.config.kv_source_layer_ids)
    experts[:floor, late:] = -1
    entries[:floor, sum(layer < late for layer in reference.config.index_source_layer_ids) :] = -1
    np.testing.assert_array_equal(ints(reply, "routed_experts").reshape(experts.shape), experts)
    np.testing.assert_array_equal(ints(reply, "indexer_topk").reshape(entries.shape), entries)
    assert reply["meta_info"]["indexer_topk_num_layers"] == entries.shape[1]


def test_choices_under_a_drafter_and_hits_on_pages_that_others_computed(engine, reference):
    shared = random_ids(1, 50)
    engine.generate(None, GREEDY | {"max_new_tokens": 1}, shared)
    engine.generate(None, GREEDY | {"max_new_tokens": 1}, random_ids(2, 110))  # which sends it to the host tier
    prompt = shared + random_ids(3, 5)
    reply = rollouts(engine, prompt)
    assert cached_tokens(reply) == 48 and reply["meta_info"]["spec_verify_ct"]
    assert "output_token_logprobs" not in reply["meta_info"]
    assert_chosen(reference, prompt, reply)
    whole = ints(reply, "routed_experts").reshape(60, -1)
    for start, first in ((20, 20), (-1, 54), (55, 55)):
        part = rollouts(engine, prompt, routed_experts_start_len=start)
        assert part["meta_info"]["routed_experts_start_len"] == first
        np.testing.assert_array_equal(ints(part, "routed_experts"), whole[first:].ravel())


def test_choices_in_streams_under_retraction(engine, reference):
    prompts = [random_ids(seed, 27) for seed in range(10, 14)]
    events = rollouts(engine, prompts, 20, stream=True)
    next(events)
    engine.pause_generation("retract")
    engine.continue_generation()
    finals = {event["index"]: event for event in events if "routed_experts" in event["meta_info"]}
    assert len(finals) == 4 and any(reply["meta_info"]["num_retractions"] for reply in finals.values())
    for index, reply in finals.items():
        assert reply["meta_info"]["finish_reason"]
        assert_chosen(reference, prompts[index], reply)


def kept_by(logprobs, top_p=1.0, top_k=None, min_p=0.0, **_):
    order = np.argsort(-logprobs)
    shares = np.exp(logprobs[order])
    passes = (shares.cumsum() - shares < top_p) & (shares >= min_p * shares[0])
    return sorted(order[:top_k][passes[:top_k]].tolist())


def assert_kept_tokens(engine, filters):
    """Against the whole distribution of a request with the same seed."""
    params = filters | {"max_new_tokens": 5, "sampling_seed": 3, "ignore_eos": True, "temperature": 0.7}
    vocabulary = list(range(1024))
    scored = {"input_ids": random_ids(4, 9), "return_logprob": True}
    plain = engine.generate(None, params, **scored, token_ids_logprob=vocabulary, return_sampling_mask=True)
    *_, reply = engine.generate(None, params | SLIME, **scored, stream=True)
    assert reply["output_ids"] == plain["output_ids"]
    rows = np.array([[entry[0] for entry in row] for row in plain["meta_info"]["output_token_ids_logprobs"]])
    kept, offsets = [kept_by(row, **filters) for row in rows], ints(reply, "top_p_token_offsets")
    assert [part.tolist() for part in np.split(ints(reply, "top_p_token_ids"), offsets[1:-1])] == kept
    assert plain["meta_info"]["output_token_sampling_mask"] == kept and len(offsets) == 6
    among_kept = output_logprobs(plain) - np.array(
        [np.logaddexp.reduce(row[ids]) for row, ids in zip(rows, kept, strict=True)]
    )
    assert_exact(output_logprobs(reply), among_kept, "slime's logprobs")
    assert_exact(plain["meta_info"]["output_token_sampling_logprobs"], among_kept, "SGLang's")


@pytest.mark.parametrize(
    "filters", [{"top_p": 0.8}, {"top_k": 7, "top_p": 0.9, "frequency_penalty": 1.5}, {"min_p": 0.2}], ids=str
)
def test_the_kept_tokens(engine, filters):
    assert_kept_tokens(engine, filters)


def test_a_greedy_token_is_kept_alone_and_no_filter_lists_none(engine):
    params = [{"temperature": temperature, "max_new_tokens": 2, "ignore_eos": True} | SLIME for temperature in (0, 1)]
    greedy, unfiltered = engine.generate(None, params, [[5], [5]])
    assert ints(greedy, "top_p_token_ids").tolist() == greedy["output_ids"]
    assert ints(unfiltered, "top_p_token_offsets").tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("params", "fields", "message"),
    [
        ({}, BOTH | {"routed_experts_start_len": 3}, "routed_experts_start_len: must be from -1 to the prompt's 2"),
        ({"max_new_tokens": 0}, BOTH, "ask for at least one"),
        ({}, {"return_sampling_mask": True}, "set top_p"),
        ({"custom_params": {"other": 1}}, {}, "custom parameters but return_top_p_token_ids"),
        ({"custom_params": {"return_top_p_token_ids": [1]}}, {}, "custom_params"),
    ],
)
def test_bad_requests_are_named(engine, params, fields, message):
    with pytest.raises(RequestError, match=message):
        engine.generate(None, {"max_new_tokens": 2} | params, [5, 6], **fields)


@pytest.mark.slow
def test_under_decoder_replay_and_moving_experts_unreached_layers_are_marked(reference):
    flags = {"tp_size": 2, "ep_size": 2, "ep_num_redundant_experts": 2, "enable_decoder_swa_bounded_replay": True}
    with V41.start(**RECORDING, **GRAPHS, **flags, enable_eplb=True, eplb_rebalance_num_iterations=1) as engine:
        for prompt, hit in ((random_ids(5, 40), 0), (random_ids(5, 40) + random_ids(6, 20), 32)):
            reply = rollouts(engine, prompt, 12)
            assert cached_tokens(reply) == hit
            assert_chosen(reference, prompt, reply, floor=len(prompt) - 16)
        assert engine.get_server_info()["internal_states"][0]["ranks"][0]["expert_balance"]["num_moved_experts"]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "ratio", "width"), [(V4, 4, 16), (V32, 1, 64)], ids=["v4", "v32"])
def test_a_hit_and_a_drafter_give_the_choices_of_one_prefill(model, ratio, width):
    prompt = random_ids(7, 140)
    with model.start(**RECORDING, **GRAPHS) as engine:
        engine.generate(None, GREEDY | {"max_new_tokens": 1}, [*prompt[:135], 2])
        reply = rollouts(engine, prompt)
        ids = [*prompt, *reply["output_ids"]][:-1]
        prefilled = rollouts(engine, ids, 1, cache_salt="apart")
    assert (cached_tokens(reply), cached_tokens(prefilled)) == (128, 0)
    for field in ("routed_experts", "indexer_topk"):
        np.testing.assert_array_equal(ints(reply, field), ints(prefilled, field))
    entries = ints(reply, "indexer_topk").reshape(len(ids), -1, width)
    visible = (np.arange(len(ids))[:, None] + 1) // ratio
    assert ((entries >= 0).sum(2) == np.minimum(visible, width)).all() and (entries.max(2) < visible).all()
    assert (entries[ratio * width - 1] == np.arange(width)).all()
    if model is V4:
        table = read_tensors(V4.folder)["layers.0.ffn.gate.tid2eid"].numpy()
        np.testing.assert_array_equal(ints(reply, "routed_experts").reshape(len(ids), -1, 6)[:, 0], table[ids])


@pytest.mark.slow
def test_openai_routes_and_a_flag_that_is_off():
    with launch_server(TINY_V41, "--device", "cpu", "--enable-return-routed-experts") as server:
        body = {"prompt": [5, 6, 7], "max_tokens": 3, "temperature": 0, "return_routed_experts": True}
        native = server.generate(
            input_ids=[5, 6, 7], sampling_params={"max_new_tokens": 3, "temperature": 0}, return_routed_experts=True
        )
        experts = native["meta_info"]["routed_experts"]
        assert server.post("/v1/completions", **body)["sglext"] == {"routed_experts": experts}
        assert server.http.post("/v1/completions", json=body | {"stream": True}).text.count(experts) == 1
        chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2, "return_routed_experts": True}
        reply = server.post("/v1/chat/completions", **chat, return_meta_info=True)
        assert reply["choices"][0]["meta_info"]["routed_experts"] == reply["sglext"]["routed_experts"]
        refused = server.http.post("/generate", json={"input_ids": [5], "return_indexer_topk": True})
        assert refused.status_code == 400 and "--enable-return-indexer-topk" in refused.text


@pytest.mark.slow
def test_a_gqa_models_experts_are_those_of_transformers(tmp_path):
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    torch.manual_seed(0)
    sizes = {name: value for name, value in GQA.items() if name != "architectures"}
    sizes |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "initializer_range": 0.2}
    model, prompt = Qwen3MoeForCausalLM(Qwen3MoeConfig(**sizes)), list(range(5, 25))
    model.save_pretrained(tmp_path)
    flags = {"model_path": str(tmp_path), "device": "cpu", "dtype": "float32", "skip_tokenizer_init": True}
    with pytest.raises(StartupError, match="no index_topk"):
        Engine(**flags, **RECORDING)
    with Engine(**flags, enable_return_routed_experts=True) as engine:
        reply = rollouts(engine, prompt, return_indexer_topk=False)
    logits = model(torch.tensor([[*prompt, *reply["output_ids"]][:-1]]), output_router_logits=True).router_logits
    assert ints(reply, "routed_experts").tolist() == torch.stack(logits, 1).topk(2).indices.flatten().tolist()


@pytest.mark.gpu
def test_on_a_gpu_most_choices_are_the_references(reference):
    """Rounding flips close choices. A row from another layer or position would share about a third of them."""
    small = {"context_length": 128, "max_running_requests": 1, "disable_self_test": True}
    with V41.start(**RECORDING, **GRAPHS, **small, device="cuda", dtype="bfloat16") as engine:
        prompt = random_ids(1, 55)
        engine.generate(None, GREEDY | {"max_new_tokens": 1}, prompt[:50])
        reply = rollouts(engine, prompt, 12)
        assert cached_tokens(reply) == 48
        for field, expected in zip(
            ("routed_experts", "indexer_topk"), reference.choices([*prompt, *reply["output_ids"]][:-1]), strict=True
        ):
            is_shared = (ints(reply, field).reshape(expected.shape)[..., None] == expected[..., None, :]).any(3)
            print(field, is_shared.mean(), is_shared[55:].mean())
            assert is_shared.mean() > 0.85 and is_shared[55:].mean() > 0.8
        assert_kept_tokens(engine, {"top_p": 0.8, "frequency_penalty": 1.5})


if __name__ == "__main__":
    run_tests(__file__)
