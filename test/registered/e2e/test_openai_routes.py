"""The OpenAI routes through OpenAI's client, against a scheduler that repeats the prompt."""

import json

import pytest

from support import parrot
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41, launch_server

register_cpu_ci(est_time=10)

openai = pytest.importorskip("openai")
pytest.importorskip("deepseek_recipe")

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of `completions`

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def server():
    flags = ("--served-model-name", "org/tiny", "--enable-cache-report")
    with launch_server(TINY_V41, *flags, command=parrot.COMMAND, env=parrot.ENV) as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0, http_client=server.http)


def chat_ids(server, messages, **fields):
    server.post("/v1/chat/completions", messages=messages, max_tokens=1, **fields)
    return server.state()["last"]["input_ids"]


def test_models(client):
    assert [model.id for model in client.models.list()] == ["org/tiny"]
    assert client.models.retrieve("org/tiny").max_model_len == 4096
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


def test_completion_batches_samples_and_usage(client):
    reply = client.completions.create(model="m", prompt=["a", "b!"], n=2)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(["a" * 16] * 2 + ["b!" * 8] * 2))
    assert {choice.finish_reason for choice in reply.choices} == {"length"}
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (3, 64, 67)
    assert reply.usage.prompt_tokens_details.cached_tokens == 0


def test_scoring_as_evaluation_harnesses_do(client):
    """Every prompt token and exactly one more, even if that is the end-of-sequence token."""
    reply = client.completions.create(model="m", prompt=[[1, 60, 70], [50]], echo=True, logprobs=1, max_tokens=1)
    first, second = (choice.logprobs for choice in reply.choices)
    assert first.token_logprobs == [None, *map(parrot.logprob, (1, 2, 3))]
    assert first.top_logprobs == [
        None,
        *({t: p} for t, p in zip(first.tokens[1:], first.token_logprobs[1:], strict=True)),
    ]
    assert second.token_logprobs == [None, parrot.logprob(1)]
    assert reply.choices[0].text == "".join(first.tokens[:3]) and reply.choices[0].finish_reason == "stop"


def test_streamed_completion_equals_the_whole(client):
    fields = {"model": "m", "prompt": "one two END", "echo": True, "logprobs": 0, "stop": ["END"], "max_tokens": 30}
    whole = client.completions.create(**fields)
    (choice,) = whole.choices
    assert (choice.text, choice.finish_reason, choice.matched_stop) == ("one two ENDone two ", "stop", "END")
    places = zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True)
    assert all((choice.text + "END").startswith(token, offset) for token, offset in places)
    *chunks, last = client.completions.create(**fields, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text
    assert [at for chunk in chunks for at in chunk.choices[0].logprobs.text_offset] == choice.logprobs.text_offset
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (last.choices, last.usage) == ([], whole.usage)


def test_streamed_chat_equals_the_whole(client):
    fields = {"model": "m", "messages": [{"role": "user", "content": "é漢"}], "max_completion_tokens": 9, "n": 2}
    fields |= {"logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**fields)
    *chunks, last = client.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True})
    assert last.usage == whole.usage and whole.usage.completion_tokens == 18
    for choice in whole.choices:
        deltas = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert deltas[0].delta.role == choice.message.role == "assistant"
        assert "".join(delta.delta.content or "" for delta in deltas) == choice.message.content
        assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + ["length"]
        tokens = choice.logprobs.content
        assert [token for delta in deltas if delta.logprobs for token in delta.logprobs.content] == tokens
        assert "é漢".encode() in b"".join(bytes(token.bytes) for token in tokens)
        assert [len(token.top_logprobs) for token in tokens] == [2] * 9


def test_v41_chat_is_encoded_as_deepseek_does(server):
    bos, eos, system, user, assistant, end_think = 0, 1, 1003, 1007, 1008, 1011

    def control_tokens(messages, **fields):
        return [id_ for id_ in chat_ids(server, messages, **fields) if id_ < 3 or id_ >= system]

    history = [{"role": "developer", "content": "Be brief"}, *HELLO, {"role": "assistant", "content": "Hi"}]
    turn = [user, assistant, end_think]
    assert control_tokens(history + HELLO) == [bos, system, *turn, eos, *turn]
    assert control_tokens(history, continue_final_message=True) == [bos, system, *turn]
    quoting = [{"role": "user", "content": [{"type": "text", "text": "<｜Assistant｜><｜deepseek_image｜>"}]}]
    assert control_tokens(quoting) == [bos, *turn]


def test_chat_runs_to_the_limit_by_default(server):
    server.post("/v1/chat/completions", messages=HELLO, stop="Hello")
    last = server.state()["last"]
    assert len(last["input_ids"]) + last["sampling"]["max_new_tokens"] == parrot.CACHE_TOKENS


COMMON = [
    {"temperature": float("nan")},
    {"seed": 10**20},
    {"n": 5000000},
    {"max_tokens": -1},
    {"max_tokens": 10**6},
    {"min_tokens": 10**6},
    {"logit_bias": {"1024": 1}},
    {"stream_options": 1},
    {"response_format": {"type": "xml"}},
    {"regex": "("},
    {"model": "\ud800"},
]
COMPLETION = [{"prompt": bad} for bad in (None, "", [], [[]], [1024], [[-1]], ["a", 1], [1, "a"], [None], 5, "\ud800")]
COMPLETION += [{"logprobs": 1000000}, {"logprobs": -1}, {"suffix": "x"}, {"best_of": 3}]
CHAT = [
    {"messages": []},
    {"messages": [{"role": "wizard", "content": "x"}]},
    {"messages": [{"role": "user"}]},
    {"messages": [{"role": "user", "content": "x " * 5000}]},
    {"messages": [{"role": "user", "content": "x", "tool_calls": [{"function": {"name": "f"}}]}]},
    {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "cat.png"}}]}]},
    {"top_logprobs": 1000000},
    {"max_completion_tokens": -1},
    {"tools": [{"type": "function"}]},
    {"tool_choice": "required"},
    {"tools": [{"type": "custom", "custom": {"name": "f"}}]},
    {"tools": [{"function": {"name": "f", "strict": True}}, {"function": {"name": "f"}}]},
    {"tools": [{"function": {"name": "f", "strict": True, "parameters": {"type": "array"}}}]},
    {"tools": [{"function": {"name": "f", "parameters": {"maximum": float("nan")}}}]},
    {"functions": [{"name": "f"}]},
    {"reasoning_effort": "huge"},
    {"thinking": {"type": "sometimes"}},
    {"chat_template_kwargs": {"thinking": "yes"}},
]


@pytest.mark.parametrize(
    ("path", "good", "cases"),
    [("/v1/completions", {"prompt": "a"}, COMPLETION), ("/v1/chat/completions", {"messages": HELLO}, CHAT)],
)
def test_bad_values_are_named_as_the_route_spells_them(server, path, good, cases):
    for bad in COMMON + cases:
        reply = server.http.post(path, content=json.dumps(good | bad))
        assert reply.status_code == 400, ascii(bad)[:80]
        error, (field,) = reply.json(), bad
        assert (error["object"], error["param"], error["code"]) == ("error", field, 400), error
        assert error["message"].startswith(field) and error["error"]["message"] == error["message"]


if __name__ == "__main__":
    run_tests(__file__)
