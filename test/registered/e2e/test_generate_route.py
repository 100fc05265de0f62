"""`/generate` and the control routes, against a scheduler that repeats the prompt."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import parrot
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41, launch_server, wait_until

register_cpu_ci(est_time=10)

EOS = 1
ENDLESS = {"max_new_tokens": 2900, "ignore_eos": True}


@pytest.fixture(scope="module")
def server():
    with launch_server(TINY_V41, command=parrot.COMMAND, env=parrot.ENV) as server:
        yield server
        assert "Traceback" not in server.log()


def ids_of(server, text):
    server.generate(text=text, sampling_params={"max_new_tokens": 0})
    return server.state()["last"]["input_ids"]


def test_reply_has_sglangs_shape(server):
    ids = ids_of(server, "Hello, world")
    reply = server.generate(text="Hello, world", rid="r", sampling_params={"max_new_tokens": len(ids)}, lora_path=None)
    assert reply["meta_info"].pop("e2e_latency") > 0
    assert reply == {
        "text": "Hello, world",
        "output_ids": ids,
        "meta_info": {
            "id": "r",
            "finish_reason": {"type": "length", "length": len(ids), "ignored_stop": None},
            "prompt_tokens": len(ids),
            "completion_tokens": len(ids),
            "reasoning_tokens": 0,
            "cached_tokens": 0,
            "num_retractions": 0,
            "weight_version": "default",
        },
    }


def test_sampling_parameters_reach_the_scheduler(server):
    same = {"max_new_tokens": 3, "min_new_tokens": 2, "temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.1}
    same |= {"frequency_penalty": 0.25, "presence_penalty": -1.0, "repetition_penalty": 1.5}
    others = {"logit_bias": {"5": -3}, "stop_token_ids": [9, None, 119690], "sampling_seed": -4}
    server.generate(input_ids=[5], sampling_params=same | others)
    assert server.state()["last"]["sampling"] == same | {"logit_bias": [[5, -3]], "stop_token_ids": [1, 9], "seed": -4}
    server.generate(input_ids=[EOS], sampling_params={"temperature": 1e-7, "top_k": 2**31, "top_p": None})
    sampling = server.state()["last"]["sampling"]
    assert sampling["temperature"] == 0 and "top_k" not in sampling


def test_cache_namespaces_are_distinct(server):
    salts = set()
    for fields in ({}, {"cache_salt": "ab"}, {"extra_key": "ab"}, {"cache_salt": "a", "extra_key": "b"}):
        server.generate(input_ids=[EOS], **fields)
        salts.add(server.state()["last"]["cache_salt"])
    assert len(salts) == 4


def test_batch_with_samples_keeps_its_order(server):
    params = [{"max_new_tokens": 9, "n": 2}, {"max_new_tokens": 1}]
    replies = server.generate(input_ids=[[5], [6]], sampling_params=params, rid="b", return_logprob=[False, True])
    assert [reply["output_ids"] for reply in replies] == [[5] * 9, [5] * 9, [6]]
    assert [reply["meta_info"]["id"] for reply in replies] == ["b_0_0", "b_0_1", "b_1"]
    assert ["output_token_logprobs" in reply["meta_info"] for reply in replies] == [False, False, True]
    assert len(server.generate(input_ids=[[EOS]])) == 1
    events = list(server.stream(input_ids=[[5], [6]], sampling_params=params))
    assert {event["index"]: event["output_ids"] for event in events} == {0: [5] * 9, 1: [5] * 9, 2: [6]}


def test_stop_tokens_are_counted_but_not_shown(server):
    a, b = ids_of(server, "a")[0], ids_of(server, "b")[0]

    def run(**params):
        reply = server.generate(input_ids=[a, b, EOS], sampling_params={"max_new_tokens": 4, **params})
        return reply["text"], reply["output_ids"], reply["meta_info"]["finish_reason"]

    assert run() == ("ab", [a, b, EOS], {"type": "stop", "matched": EOS})
    assert run(stop_token_ids=[b]) == ("a", [a, b], {"type": "stop", "matched": b})
    assert run(stop_token_ids=[b], no_stop_trim=True)[0] == "ab"
    assert run(ignore_eos=True) == (
        "aba",
        [a, b, EOS, a],
        {"type": "length", "length": 4, "ignored_stop": {"position": 2}},
    )
    assert run(ignore_eos=True, skip_special_tokens=False)[0] == "ab<｜end▁of▁sentence｜>a"


def test_stop_string_ends_the_work_and_the_counts(server):
    body = {"text": "one two END three", "return_logprob": True, "sampling_params": {"stop": "END", **ENDLESS}}
    reply = server.generate(**body)
    assert server.http.post("/flush_cache").status_code == 200
    meta = reply["meta_info"]
    assert (reply["text"], meta["finish_reason"]) == ("one two ", {"type": "stop", "matched": "END"})
    assert reply["output_ids"] == ids_of(server, "one two END")
    assert meta["completion_tokens"] == len(meta["output_token_logprobs"]) == len(reply["output_ids"])
    assert all(reply["text"].startswith(event["text"]) for event in server.stream(**body))


def test_logprob_fields(server):
    body = {"input_ids": [50, 60, 70], "sampling_params": {"max_new_tokens": 2}, "return_logprob": True}
    body |= {"logprob_start_len": 1, "top_logprobs_num": 2, "token_ids_logprob": [7]}
    meta = server.generate(**body)["meta_info"]
    two, three, four = map(parrot.logprob, (2, 3, 4))
    expected = {
        "input_token_logprobs": [[None, 60, None], [two, 70, None]],
        "input_top_logprobs": [None, [[two, 70, None], [two - 1, 71, None]]],
        "input_token_ids_logprobs": [None, [[-7, 7, None]]],
        "output_token_logprobs": [[three, 50, None], [four, 60, None]],
        "output_top_logprobs": [[[three, 50, None], [three - 1, 51, None]], [[four, 60, None], [four - 1, 61, None]]],
        "output_token_ids_logprobs": [[[-7, 7, None]]] * 2,
        "output_token_logprobs_length": 2,
    }
    streamed = list(server.stream(**body))[-1]["meta_info"]
    assert {name: meta[name] for name in expected} == {name: streamed[name] for name in expected} == expected


@pytest.mark.parametrize(("start", "expected"), [(-1, []), (0, ["a", "!"]), (1, ["!"]), (2, [])])
def test_scoring_a_prompt_without_generating(server, start, expected):
    fields = {"return_logprob": True, "return_text_in_logprobs": True, "logprob_start_len": start}
    reply = server.generate(text="a!", sampling_params={"max_new_tokens": 0}, **fields)
    assert reply["output_ids"] == []
    assert [text for _, _, text in reply["meta_info"]["input_token_logprobs"]] == expected


def test_stream_is_cumulative_at_its_interval(server):
    events = list(server.stream(input_ids=[50, 60], sampling_params={"max_new_tokens": 7, "stream_interval": 3}))
    assert [event["output_ids"] for event in events] == [([50, 60] * 4)[:count] for count in (3, 6, 7)]
    assert [event["meta_info"]["finish_reason"] is None for event in events] == [True, True, False]


def test_output_is_cut_to_the_cache(server):
    for asked in (100, None):
        reply = server.generate(input_ids=[5] * (parrot.CACHE_TOKENS - 3), sampling_params={"max_new_tokens": asked})
        assert reply["meta_info"]["finish_reason"]["length"] == 3


BAD_FIELDS = [
    {"input_ids": [-1]},
    {"input_ids": [1024]},
    {"input_ids": [10**30]},
    {"input_ids": []},
    {"input_ids": [[5], []]},
    {"input_ids": [5, [5]]},
    {"input_ids": [5.5]},
    {"input_ids": [5] * 3000},
    {"text": "both"},
    {"top_logprobs_num": 1000000},
    {"top_logprobs_num": -1},
    {"top_logprobs_num": [1, 2]},
    {"token_ids_logprob": [1024]},
    {"token_ids_logprob": [1, None]},
    {"token_ids_logprob": [5] * 200_000},
    {"logprob_start_len": 3},
    {"sampling_params": "greedy"},
    {"sampling_params": [{}, {}]},
    {"rid": "\ud800"},
    {"stream": "maybe"},
    {"max_thinking_tokens": -2},
    {"image_data": "cat.png"},
    {"routed_dp_rank": 1},
]
BAD_PARAMETERS = [
    {"temperature": float("nan")},
    {"temperature": float("inf")},
    {"temperature": -1},
    {"top_p": 0},
    {"top_k": 0},
    {"top_k": 2.5},
    {"max_new_tokens": False},
    {"top_p": "nan"},
    {"min_p": 2},
    {"repetition_penalty": 0},
    {"frequency_penalty": 3},
    {"sampling_seed": 10**20},
    {"n": 5000000},
    {"n": 0},
    {"logit_bias": {"1024": 1}},
    {"logit_bias": {"x": 1}},
    {"logit_bias": {"1": float("nan")}},
    {"stop_token_ids": [-1]},
    {"stop": ["x"] * 33},
    {"stop_regex": "("},
    {"stop_regex": "a*"},
    {"stop_regex": "(a{9999}){9999}"},
    {"max_new_tokens": -1},
    {"max_new_tokens": 4095},
    {"min_new_tokens": 5, "max_new_tokens": 4},
    {"json_schema": "{"},
    {"regex": "("},
    {"max_tokens": 4},
]


def test_bad_values_are_named_and_harm_no_stream(server):
    stream = server.stream(input_ids=[5], sampling_params=ENDLESS, rid="healthy")
    next(stream)
    cases = [(bad, bad) for bad in BAD_FIELDS] + [(bad, {"sampling_params": bad}) for bad in BAD_PARAMETERS]
    for bad, fields in [*cases, ({"rid": 0}, {"rid": "healthy"})][::-1]:
        reply = server.http.post("/generate", content=json.dumps({"input_ids": [5, 6], **fields}))
        assert reply.status_code == 400, str(bad)[:80]
        assert reply.json()["error"]["message"].startswith(next(iter(bad)) + ":"), reply.text
    for body in (b"", b"[]", b"{", b"\xff", b"[" * 100_000, b"{}"):
        assert server.http.post("/generate", content=body).status_code == 400
    assert all("error" not in next(stream) for _ in range(20))
    stream.close()
    wait_until(lambda: server.state()["running"] == 0)


@pytest.mark.parametrize(
    "fields",
    [
        {"input_ids": [[5], [1024], [5]]},
        {"input_ids": [[5], [], [5]]},
        {"input_ids": [[5], 5, [5]]},
        {"input_ids": [[5], [5] * 3000, [5]]},
        {"text": ["a", "", "a"]},
        {"text": ["a"] * 3, "sampling_params": [{}, {"top_p": 0}, {}]},
        {"text": ["a"] * 3, "sampling_params": [{}, {"max_new_tokens": 5000}, {}]},
        {"text": ["a"] * 3, "logprob_start_len": [0, 9, 0]},
    ],
)
def test_a_batchs_error_gives_the_index(server, fields):
    message = server.http.post("/generate", json=fields).json()["error"]["message"]
    assert message.endswith("(at index 1 of the batch)")


def test_what_a_batch_shares_is_no_items_fault(server):
    reply = server.http.post("/generate", json={"text": ["a", "b"], "sampling_params": {"top_p": 0}})
    assert reply.status_code == 400 and "index" not in reply.text


def test_a_context_overflow_has_sglangs_words(server):
    for length, asked, words in [
        (3000, 1, "Input length (3000 tokens) exceeds the maximum allowed length (2999 tokens)."),
        (100, 4000, "This model's maximum context length is 4096 tokens on this server."),
    ]:
        reply = server.http.post(
            "/generate", json={"input_ids": [5] * length, "sampling_params": {"max_new_tokens": asked}}
        )
        assert reply.status_code == 400 and words in reply.json()["error"]["message"]


def test_a_thinking_budget_holds_while_a_thought_is_open(server):
    start, end = ids_of(server, "<think></think>")

    def sent(prompt, **fields):
        reply = server.generate(input_ids=prompt, sampling_params={"max_new_tokens": 6}, **fields)
        sampling = server.state()["last"]["sampling"]
        return (
            sampling.get("thought_end_id"),
            sampling.get("max_thinking_tokens"),
            reply["meta_info"]["reasoning_tokens"],
        )

    assert sent([50, end, start], max_thinking_tokens=4) == (end, 4, 2)
    assert sent([50], max_thinking_tokens=4) == (end, 4, 6)
    assert sent([start, end, 50], max_thinking_tokens=4) == (None, None, 0)
    assert sent([start, end, 50], max_thinking_tokens=4, require_reasoning=True) == (end, 4, 2)
    assert sent([50, start], max_thinking_tokens=10**30) == sent([50], require_reasoning=True) == (None, None, 6)
    server.generate(input_ids=[50], require_reasoning=True, sampling_params={"regex": "a", "max_new_tokens": 1})
    assert f"<[{end}]>" in server.state()["last"]["sampling"]["grammar"]


def test_runaway_stop_pattern_ends_only_its_request(server):
    reply = server.http.post("/generate", json={"text": "a", "sampling_params": {"stop_regex": r"(a|aa)+\1b"}})
    assert reply.status_code == 400 and reply.json()["error"]["param"] == "stop_regex"
    wait_until(lambda: server.state()["running"] == 0)


def test_abort_ends_exactly_the_named_request(server):
    with ThreadPoolExecutor() as pool:
        first = pool.submit(server.generate, input_ids=[5], sampling_params=ENDLESS | {"n": 2}, rid="a1")
        second = pool.submit(server.generate, input_ids=[5], sampling_params=ENDLESS, rid="a10")
        wait_until(lambda: server.state()["running"] == 3)
        assert server.http.post("/flush_cache").status_code == 400
        assert server.http.get("/health").status_code == 200
        assert server.http.post("/abort_request", json={"rid": "a1"}).status_code == 200
        assert [reply["meta_info"]["finish_reason"]["type"] for reply in first.result()] == ["abort"] * 2
        assert server.state()["running"] == 1
        server.http.post("/abort_request", json={"abort_all": True})
        assert second.result()["meta_info"]["finish_reason"]["type"] == "abort"
    assert server.http.get("/flush_cache?timeout=1").text.startswith("Cache flushed.")
    assert server.http.get("/flush_cache?timeout=nan").status_code == 400
    assert server.http.post("/abort_request", json={}).status_code == 400


def test_full_queue_gives_one_503(server):
    body = {"input_ids": [5], "sampling_params": ENDLESS | {"n": parrot.MAX_REQUESTS + 1}}
    assert server.http.post("/generate", json=body).status_code == 503
    errors = [event["error"] for event in server.stream(**body) if "error" in event]
    assert [(error["code"], error["retryable"]) for error in errors] == [(503, True)]
    wait_until(lambda: server.state()["running"] == 0)


def test_information_routes(server):
    for path in ("/health", "/health_generate", "/ready"):
        assert (server.http.get(path).status_code, server.http.get(path).content) == (200, b"")
    for prefix in ("/", "/get_"):
        info = server.http.get(prefix + "server_info").json()
        assert (info["tp_size"], info["page_size"], info["max_total_num_tokens"]) == (1, 64, parrot.CACHE_TOKENS)
        assert info["enable_decoder_swa_bounded_replay"] and len(info["internal_states"]) == 1
        assert server.http.get(prefix + "model_info").json()["model_path"] == TINY_V41


if __name__ == "__main__":
    run_tests(__file__)
