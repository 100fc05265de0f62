"""Sends every field of the table on each of its routes, and compares what the scheduler and the client then get."""

import json
import re
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from finback.tokenizer.field_table import ROWS, Alias, Api, Inert, Refused, Works
from support import parrot
from support.chats import CALLING, EOS, SHELL, TOOLS, ids_of, saying
from support.register import register_cpu_ci, run_tests
from support.routes import ASK, ONE_REPLY, events_of, request_to
from support.server import TINY_V41, launch_server

register_cpu_ci(est_time=30)

pytest.importorskip("deepseek_recipe")

OTHERS = json.loads((Path(__file__).parents[2] / "data/request_fields.json").read_text())
SHORT = {"seed": 1, "max_tokens": 4}
GENERATE = {"input_ids": [50, 60], "sampling_params": {"sampling_seed": 1, "max_new_tokens": 4}}
ROUTES = {
    Api.GENERATE: ("/generate", GENERATE),
    Api.SAMPLING: ("/generate", GENERATE["sampling_params"]),
    Api.COMPLETIONS: ("/v1/completions", {"prompt": [50, 60], **SHORT}),
    Api.CHAT: ("/v1/chat/completions", {"messages": ASK, **SHORT}),
    Api.MESSAGES: ("/v1/messages", {"messages": ASK, **SHORT}),
    Api.RESPONSES: ("/v1/responses", {"input": ASK, "seed": 1, "max_output_tokens": 4}),
    Api.TOKENIZE: ("/tokenize", {"messages": ASK}),
    Api.DETOKENIZE: ("/detokenize", {"tokens": [0, 50]}),
}
VARYING = re.compile(r'[0-9a-f]{32}|(?:(?<="created":)|(?<=ed_at":)|(?<=latency":))[-0-9.e]+')
THINKING, STREAM, SCORED = {"chat_template_kwargs": {"thinking": True}}, {"stream": True}, {"return_logprob": True}
NARROW, META = {"top_p": 0.5}, {"return_meta_info": True}
SCHEMA = {"type": "object", "required": ["a"]}
FORMAT = {"type": "json_schema", "name": "a", "schema": SCHEMA}
OWN_TOOLS = {
    Api.MESSAGES: [{"name": "shell", "input_schema": SHELL["parameters"]}],
    Api.RESPONSES: [{"type": "function", **SHELL}],
}


def examples(api):
    """For each field that works: a value, and what the request needs for that value to show."""
    tools, stopping = OWN_TOOLS.get(api, TOOLS), {"stop_regex": "."}
    calling = {"tools": tools, "max_tokens": 500, "max_output_tokens": 500, **THINKING, **saying(CALLING)}
    special = {} if api is Api.DETOKENIZE else {"input_ids": [0]} if api is Api.SAMPLING else parrot.say([0])
    values = dict.fromkeys(("max_tokens", "max_new_tokens", "max_completion_tokens", "max_output_tokens"), 2)
    values |= dict.fromkeys(("min_tokens", "min_new_tokens", "n", "top_k", "seed", "sampling_seed"), 2)
    values |= dict.fromkeys(("temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty"), 0.5)
    values |= dict.fromkeys(("rid", "cache_salt", "extra_key", "model", "regex", "system", "instructions"), "a")
    values |= dict.fromkeys(("stream", "ignore_eos", "echo", "return_logprob", "require_reasoning", "logprobs"), True)
    values |= dict.fromkeys(("return_token_ids", "return_prompt_token_ids", "return_meta_info"), True)
    values |= dict.fromkeys(("reasoning_effort", "reasoning.effort", "output_config.effort"), "max")
    values |= {"routing_key": "a", "priority": 2}
    values |= {"routed_dp_rank": 0, "data_parallel_rank": 0, "repetition_penalty": 0.5, "logit_bias": {"5": 1}}
    values |= {"input_ids": [70], "tokens": [70], "input": "b", "messages": [{"role": "user", "content": "b"}]}
    values |= {"sampling_params": {"max_new_tokens": 1, "sampling_seed": 1}, "stop_token_ids": [9], "stop_regex": "."}
    values |= {"json_schema": SCHEMA, "ebnf": 'root ::= "a"', "text.format": FORMAT, "output_config.format": FORMAT}
    values |= {"response_format": {"type": "json_schema", "json_schema": FORMAT}, "metadata": {"a": "b"}}
    values |= {"tools": tools, "thinking": {"type": "enabled"}, **THINKING}
    letter = {"input_ids": ids_of("a")} if api is Api.SAMPLING else saying("a")
    return {name: (value, {}) for name, value in values.items()} | {
        "text": ("b", {"input_ids": None, "text": "a"}),
        "prompt": ("b", {"messages": None, "prompt": "a"}),
        "add_special_tokens": (False, {"messages": None, "prompt": "a", "input_ids": None, "text": "a"}),
        "stop": ("a", letter),
        "stop_sequences": (["a"], letter),
        "no_stop_trim": (True, stopping | letter),
        "include_stop_str_in_output": (True, stopping | letter),
        "skip_special_tokens": (False, special),
        "stream_interval": (3, STREAM | letter),
        "stream_options.include_usage": (True, STREAM),
        "stream_options.continuous_usage_stats": (True, STREAM),
        "max_thinking_tokens": (2, THINKING),
        "thinking_token_budget": (2, THINKING),
        "thinking.budget_tokens": (2, {"thinking": {"type": "enabled"}}),
        "logprob_start_len": (0, SCORED),
        "top_logprobs_num": (2, SCORED),
        "token_ids_logprob": ([2], SCORED),
        "return_text_in_logprobs": (True, SCORED),
        "return_routed_experts": (True, {}),
        "routed_experts_start_len": (1, {"return_routed_experts": True}),
        "return_indexer_topk": (True, META),
        "return_sampling_mask": (True, {"sampling_params": GENERATE["sampling_params"] | NARROW, **NARROW, **META}),
        "top_logprobs": (2, {"logprobs": True}),
        "tool_choice": ({"type": "none"} if api is Api.MESSAGES else "none", {"tools": tools}),
        "parallel_tool_calls": (False, calling),
        "separate_reasoning": (False, THINKING | letter),
        "stream_reasoning": (False, THINKING | STREAM | letter),
        "continue_final_message": (True, {"messages": [*ASK, {"role": "assistant", "content": "a"}]}),
    }


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its tokenizer begins a text with a special token."""
    folder, tokenizer = tmp_path_factory.mktemp("tokenizer"), Tokenizer.from_file(f"{TINY_V41}/tokenizer.json")
    first = tokenizer.id_to_token(0)
    tokenizer.post_processor = TemplateProcessing(f"{first} $A", special_tokens=[(first, 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copy(f"{TINY_V41}/tokenizer_config.json", folder)
    flags = "--tokenizer-path", folder, "--enable-return-routed-experts", "--enable-return-indexer-topk"
    with launch_server(
        TINY_V41, *flags, "--enable-priority-scheduling", command=parrot.COMMAND, env=parrot.ENV
    ) as server:
        yield server
        assert "Traceback" not in server.log()


def post(server, api, needs, name=None, value=None):
    path, body = ROUTES[api]
    body = body | needs
    if name:
        outer, _, inner = name.partition(".")
        object_ = body.get(outer) or ({"type": "enabled"} if outer == "thinking" else {})
        body[outer] = object_ | {inner: value} if inner else value
    if api is Api.SAMPLING:
        own = {key: body.pop(key) for key in ("input_ids", "stream") if key in body}
        body = GENERATE | own | {"sampling_params": body}
    return server.http.post(path, json=body)


def outcome(server, api, needs, name=None, value=None):
    reply = post(server, api, needs, name, value)
    assert reply.status_code == 200, f"{name}={value}: {reply.text}"
    sent = None if api in Api.TOKENIZE | Api.DETOKENIZE else server.state()["last"] | {"key": 0}
    return VARYING.sub("0", reply.text), sent


def rows(api, kind):
    return {name: row for name, row in ROWS[api].items() if isinstance(row, kind)}


@pytest.mark.parametrize("source", OTHERS)
def test_the_table_has_every_field_of_the_others(source):
    for api, names in OTHERS[source].items():
        known = {*ROWS[Api[api]], *(name.partition(".")[0] for name in ROWS[Api[api]])}
        assert not set(names.split()) - known


@pytest.mark.parametrize("api", Api)
def test_a_field_that_works_has_an_effect(server, api):
    cases, idle, plain = examples(api), [], outcome(server, api, {})
    for name in rows(api, Works | Alias):
        if name == "image_data":  # needs a model with a tower, as in test_image_routes.py
            continue
        if name.startswith("bootstrap_"):  # needs two servers, as in test_disaggregation.py
            continue
        if name == "external_trace_header":  # needs a collector, as in test_tracing.py
            continue
        value, needs = cases[name]
        before = outcome(server, api, needs) if needs else plain
        assert outcome(server, api, needs) == before, f"{name}: the comparison would prove nothing"
        if outcome(server, api, needs, name, value) == before:
            idle.append(name)
    idle = set(idle) - ({"rid"} if ROUTES[api][0] in ONE_REPLY else set())  # there only an abort shows it
    assert not idle


@pytest.mark.parametrize("api", Api)
def test_an_inert_field_changes_neither_the_work_nor_the_reply(server, api):
    needs = {"thinking": {"type": "enabled"}} if "thinking.display" in ROWS[api] else {}
    before = outcome(server, api, needs)
    for name in rows(api, Inert):
        text, sent = outcome(server, api, needs, name, "auto")
        if api is Api.RESPONSES and name.startswith(("reasoning.", "text.")):  # the reply repeats these settings
            assert (json.loads(text)["output"], sent) == (json.loads(before[0])["output"], before[1]), name
        else:
            assert (text, sent) == before, name


@pytest.mark.parametrize("api", Api)
def test_a_refused_field_is_named_unless_it_asks_for_nothing(server, api):
    before = outcome(server, api, {})[1]
    for name, row in rows(api, Refused).items():
        reply = post(server, api, {}, name, 7)
        assert reply.status_code == 400 and reply.json()["error"]["message"].startswith(f"{name}: finback does not")
        assert outcome(server, api, {}, name, row.off[0] if row.off else None)[1] == before


@pytest.mark.parametrize(
    ("api", "name", "needs", "harmless", "refused"),
    [
        (Api.GENERATE, "image_data", {}, [None], ["cat.png"]),
        (Api.GENERATE, "return_hidden_states", {}, "false", "true"),
        (Api.GENERATE, "bootstrap_room", {}, None, 0),
        (Api.COMPLETIONS, "best_of", {"n": 3}, 3, 4),
        (Api.COMPLETIONS, "prompt_logprobs", {}, None, 0),
        (Api.CHAT, "allowed_token_ids", {}, [], [0]),
        (Api.CHAT, "modalities", {}, ["text"], ["text", "audio"]),
        (Api.CHAT, "add_generation_prompt", {}, True, False),
        (Api.CHAT, "web_search_options", {}, None, {}),
        (Api.RESPONSES, "include", {}, ["reasoning.encrypted_content"], ["message.output_text.logprobs"]),
        (Api.RESPONSES, "truncation", {}, "disabled", "auto"),
        (
            Api.MESSAGES,
            "context_management",
            {},
            {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            {"edits": [{"type": "clear_tool_uses_20250919"}]},
        ),
    ],
)
def test_the_value_decides(server, api, name, needs, harmless, refused):
    assert outcome(server, api, needs, name, harmless) == outcome(server, api, needs)
    assert post(server, api, needs, name, refused).status_code == 400


@pytest.mark.parametrize("api", Api)
def test_numbers_and_truth_values_may_come_in_other_types(server, api):
    for name, (value, needs) in examples(api).items():
        if isinstance(value, int) and isinstance(ROWS[api].get(name), Works | Alias):
            expected = outcome(server, api, needs, name, value)
            for loose in (float(value), json.dumps(value)) if type(value) is int else (int(value), str(value)):
                if (api, name, loose) != (Api.COMPLETIONS, "logprobs", "True"):  # there it is a count
                    assert outcome(server, api, needs, name, loose) == expected, name
    assert outcome(server, api, {}, "stream", "false") == outcome(server, api, {})


def test_a_budget_applies_only_while_a_chat_thinks(server):
    (end,) = ids_of("</think>")
    for needs, expected in ((THINKING, (end, 2)), ({}, (None, None))):
        sampling = outcome(server, Api.CHAT, needs, "max_thinking_tokens", 2)[1]["sampling"]
        assert (sampling.get("thought_end_id"), sampling.get("max_thinking_tokens")) == expected


def test_a_thought_that_is_not_streamed_comes_in_one_piece(server):
    body = {"messages": ASK, "stream_reasoning": False, **THINKING, **saying(f"I think so.</think>Yes, it is.{EOS}")}
    deltas = [event["choices"][0]["delta"] for event in server.stream("/v1/chat/completions", **body)]
    assert [delta["reasoning_content"] for delta in deltas if delta["reasoning_content"]] == ["I think so."]
    assert "".join(delta.get("content") or "" for delta in deltas) == "Yes, it is."


def test_token_ids_come_back(server):
    assert post(server, Api.GENERATE, {"return_prompt_token_ids": True}).json()["prompt_token_ids"] == [50, 60]
    events = list(server.stream("/v1/completions", prompt=[50, 60], max_tokens=3, return_token_ids=True))
    choices = [event["choices"][0] for event in events]
    assert [token for choice in choices for token in choice["token_ids"]] == [50, 60, 50]
    assert [choice["prompt_token_ids"] for choice in choices if choice["prompt_token_ids"]] == [[50, 60]]


def test_a_reply_is_aborted_by_its_id(server):
    events = server.stream("/v1/completions", prompt=[50], max_tokens=2900, n=2)
    server.http.post("/abort_request", json={"rid": next(events)["id"]})
    assert [event["choices"][0]["finish_reason"] for event in events].count("abort") == 2


@pytest.mark.parametrize("path", ONE_REPLY)
def test_the_other_chat_routes_are_aborted_by_rid(server, path):
    with server.http.stream("POST", path, json=request_to(path, 2900, {"rid": "mine", "stream": True})) as reply:
        server.http.post("/abort_request", json={"rid": "mine"})
        assert "aborted" in json.dumps(events_of(reply.read())[-1])


if __name__ == "__main__":
    run_tests(__file__)
