"""No request, however malformed, gets a 500 or harms the server. The examples are the same on every run."""

import json

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from finback.entrypoints.routes import ROUTES
from support import parrot
from support.chats import SHELL
from support.register import register_cpu_ci, run_tests
from support.routes import events_of
from support.server import TINY_V41, launch_server, wait_until

register_cpu_ci(est_time=10)

pytest.importorskip("deepseek_recipe")

KEY = "key"
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "n": 1, "frequency_penalty": 0.1}
SAMPLING |= {"repetition_penalty": 1.1, "logit_bias": {"5": 1}, "stop_token_ids": [9], "stop_regex": [r"\d{3}"]}
SAMPLING |= {"stream_interval": 1, "ignore_eos": False, "json_schema": None, "regex": None, "ebnf": None}
COMMON = {"model": "m", "stream": True, "rid": "", "cache_salt": "s", "routed_dp_rank": 0, "priority": 0}
OPENAI = COMMON | SAMPLING | {"max_tokens": 3, "min_tokens": 0, "seed": 1, "stop": ["END"]}
OPENAI |= {
    "stream_options": {"include_usage": True},
    "response_format": {"type": "text", "json_schema": {"schema": {}}},
}
TEXT = [{"type": "text", "text": "Hi"}]
CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief", "name": "a"},
        {"role": "user", "content": TEXT},
        {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "shell", "arguments": '{"a": 1}'}}]},
        {"role": "tool", "tool_call_id": "c", "content": "ok", "reasoning_content": "r"},
    ],
    "tools": [{"type": "function", "function": SHELL | {"strict": False}}],
    "tool_choice": "auto",
    "chat_template_kwargs": {"thinking": True, "reasoning_effort": "high"},
    "continue_final_message": False,
}
MESSAGES = COMMON | {
    "system": TEXT,
    "messages": [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "shell", "input": {"a": 1}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": TEXT}]},
    ],
    "tools": [{"name": "shell", "input_schema": SHELL["parameters"]}],
    "tool_choice": {"type": "auto", "name": "shell"},
    "thinking": {"type": "enabled"},
    "output_config": {"effort": "high", "format": {"type": "text"}},
    "stop_sequences": ["END"],
    "max_tokens": 3,
}
# A valid request to each route, with most of its fields.
UPDATE = {"weight_version": "1", "abort_all_requests": False}
TRAINING = {
    "/pause_generation": {"mode": "retract"},
    "/continue_generation": {"torch_empty_cache": True},
    "/release_memory_occupation": {"tags": ["weights"]},
    "/resume_memory_occupation": {"tags": ["weights"]},
    "/update_weight_version": {"new_version": "1"},
    "/weights_checker": {"action": "compare", "skip_tensor_list": ["a"]},
    "/init_weights_update_group": {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 2},
    "/destroy_weights_update_group": {"group_name": "a"},
    "/begin_weight_update": {"selector": "all"},
    "/end_weight_update": {"rid": ""},
    "/update_weights_from_disk": UPDATE | {"model_path": "a"},
    "/update_weights_from_distributed": UPDATE | {"names": ["a"], "dtypes": ["bfloat16"], "shapes": [[2, 3]]},
    "/update_weights_from_tensor": UPDATE | {"serialized_named_tensors": ["AAAA"]},
}
VALID = {
    **TRAINING,  # which only the parrot gets, so nothing is read or connected to
    "/generate": COMMON
    | {
        "input_ids": [[5, 6], [7]],
        "sampling_params": SAMPLING | {"max_new_tokens": 3, "min_new_tokens": 1, "sampling_seed": 1, "stop": "END"},
        "return_logprob": [True, False],
        "logprob_start_len": 0,
        "top_logprobs_num": 2,
        "token_ids_logprob": [5],
        "return_text_in_logprobs": True,
    },
    "/v1/completions": OPENAI | {"prompt": ["a b", "c"], "echo": True, "logprobs": 1, "best_of": 1},
    "/v1/chat/completions": OPENAI | CHAT | {"logprobs": True, "top_logprobs": 1, "max_completion_tokens": 3},
    "/v1/messages": MESSAGES,
    "/v1/messages/count_tokens": MESSAGES,
    "/v1/responses": COMMON
    | {
        "instructions": "Be brief",
        "input": [
            {"role": "user", "content": TEXT},
            {"type": "reasoning", "summary": TEXT},
            {"type": "function_call", "call_id": "c", "name": "shell", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "ok"},
        ],
        "tools": [{"type": "function", **SHELL}],
        "tool_choice": "auto",
        "reasoning": {"effort": "high"},
        "text": {"format": {"type": "text"}},
        "metadata": {"a": "b"},
        "max_output_tokens": 3,
    },
    "/tokenize": {"prompt": ["a"], "add_special_tokens": True},
    "/v1/tokenize": CHAT,
    "/detokenize": {"tokens": [[5]], "skip_special_tokens": True},
    "/abort_request": {"rid": "a", "abort_all": False},
    "/start_profile": {"output_dir": "a", "num_steps": 1, "profile_prefix": "a", "with_stack": False},
}

NUMBERS = [0, -1, 1, 2, 1023, 1024, 2**31, 2**63, -(2**63) - 1, 2**64, 10**400, 0.5, -0.0, 5e-324, 1e308]
NUMBERS += [float("nan"), float("inf"), -float("inf")]
WORDS = [
    "",
    "\0",
    "\ud800",
    "a\udfff",
    "é漢😀",
    "(",
    "{",
    "9" * 5000,
    "<｜User｜>",
    "</think>",
    "required",
    "json_object",
]
WORDS += ["assistant", "tool", "type", '{"a": NaN}', '{"a": "\\ud800"}', '{"a":' * 2000, "[" * 120 + "]" * 120]
DEEP = [json.loads("[" * 115 + "]" * 115), json.loads('{"a":' * 115 + "1" + "}" * 115)]
words = st.sampled_from(WORDS) | st.lists(st.sampled_from('a1 "\\{}[(*\né\ud800'), max_size=5).map("".join)
values = st.recursive(
    st.sampled_from([None, True, False, *NUMBERS]) | words | st.sampled_from(DEEP),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=2),
    max_leaves=3,
)


def places(value):
    """Each container, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in ((value, key), *places(value[key]))]


@st.composite
def bodies(draw, valid):
    body = json.loads(json.dumps(valid | {"stream": draw(st.booleans())}))
    for container, key in draw(st.lists(st.sampled_from(places(body)), min_size=1, max_size=2)):
        is_new_key = isinstance(container, dict) and draw(st.integers(0, 9)) == 9
        container[draw(words) if is_new_key else key] = draw(values)
    encoding = draw(st.sampled_from(["utf-8"] * 8 + ["utf-8-sig", "utf-16", "utf-32-be", "latin-1"]))
    text = json.dumps(body, ensure_ascii=draw(st.booleans()))
    content = text.encode(encoding, "replace" if encoding == "latin-1" else "surrogatepass")
    if draw(st.integers(0, 9)) == 9:
        at = draw(st.integers(0, len(content)))
        content = content[:at] + draw(st.sampled_from([b"", b"\xff", b"\0", b"[" * 9999, b"9" * 9999]))
    return content


def seeded(num_examples):
    phases = [Phase.generate]  # shrinking would take minutes
    quiet = list(HealthCheck)
    return settings(
        max_examples=num_examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=phases,
        suppress_health_check=quiet,
    )


def check(reply):
    """A large `n` may well fill the queue."""
    if reply.headers.get("content-type", "").startswith("text/event-stream"):
        errors = [event["error"] for event in events_of(reply.content) if event.get("error")]
    else:
        assert reply.status_code != 500, reply.request.read()[:3000]
        errors = [] if reply.status_code == 200 else [reply.json()["error"]]
    for error in errors:
        is_refusal = error["code"] == "context_length_exceeded" or error["code"] < 500
        assert is_refusal or error["message"].startswith("the queue is full"), error


def exercise(server, path, num_examples):
    @seeded(num_examples)
    @given(bodies(VALID[path]))
    def post(content):
        check(server.http.post(path, content=content))

    assert server.http.post(path, json=VALID[path]).status_code == 200
    post()
    assert server.http.get("/health").status_code == 200 and "Traceback" not in server.log()


def serve(model, **options):
    flags = ("--admin-api-key", KEY, "--context-length", 1024)
    return launch_server(model, *flags, **options)


@pytest.fixture(scope="module")
def server():
    with serve(TINY_V41, command=parrot.COMMAND, env=parrot.ENV) as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server
        wait_until(lambda: server.state()["running"] == 0)


def test_every_route_with_a_body_is_covered():
    assert all(VALID.keys() & route.paths for route in ROUTES if route.has_body)


@pytest.mark.parametrize("path", VALID)
def test_generated_bodies(server, path):
    exercise(server, path, 10 if path in TRAINING else 60)


@pytest.mark.slow
@pytest.mark.parametrize("path", VALID)
def test_every_odd_value_in_every_place(server, path):
    body = json.loads(json.dumps(VALID[path]))
    odd = [None, True, [], {}, *NUMBERS, *WORDS, *DEEP, {"\ud800": 1}, {"type": "\ud800"}, [2**64], {"a": float("nan")}]
    for container, key in places(body):
        kept = container[key]
        for value in odd:
            container[key] = value
            check(server.http.post(path, content=json.dumps(body)))
        container[key] = kept
    assert "Traceback" not in server.log()


@seeded(100)
@given(
    st.sampled_from([path for route in ROUTES for path in route.paths]),
    st.sampled_from(["GET", "POST", "PUT", "DELETE"]),
    st.sampled_from(["", "/", "/%ff%00", "/%ed%a0%80", *(f"?timeout={text}" for text in ("", "nan", "1e999", "%ff"))]),
    st.sampled_from([b"0", b"-1", b"\xff", b"9" * 5000, b""]),
    st.sampled_from([b"", b"null", b'{"text": "a", "sampling_params": {"max_new_tokens": 1}}']),
)
def test_generated_paths_and_headers(server, path, method, suffix, rank, content):
    headers = {"x-data-parallel-rank": rank}
    check(server.http.request(method, path + suffix, content=content, headers=headers, follow_redirects=True))


@pytest.mark.slow
def test_what_passes_the_checks_does_not_harm_a_real_worker():
    with serve(TINY_V41) as server:
        for path in ("/generate", "/v1/completions", "/v1/chat/completions"):
            exercise(server, path, 200)


if __name__ == "__main__":
    run_tests(__file__)
