"""Thinking and tools on the three chat APIs, through OpenAI's and Anthropic's clients."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import parrot
from support.chats import ARGUMENTS, CALLING, CODEC, EOS, SHELL, TOOLS, ids_of, saying
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41, launch_server, wait_until

register_cpu_ci(est_time=20)

openai = pytest.importorskip("openai")
anthropic = pytest.importorskip("anthropic")
pytest.importorskip("deepseek_recipe")

ASK = [{"role": "user", "content": "Build it"}]
CHAT = {"model": "m", "messages": ASK, "tools": TOOLS, "reasoning_effort": "high"}
MESSAGE = {"model": "m", "messages": ASK, "thinking": {"type": "enabled", "budget_tokens": 1024}}
MESSAGE["tools"] = [{"name": "shell", "description": SHELL["description"], "input_schema": SHELL["parameters"]}]
RESPONSE = {"model": "m", "input": ASK, "tools": [{"type": "function", **SHELL}], "reasoning": {"effort": "high"}}


@pytest.fixture(scope="module")
def server():
    with launch_server(TINY_V41, command=parrot.COMMAND, env=parrot.ENV) as server:
        yield server
        assert "Traceback" not in server.log()


def openai_client(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0, http_client=server.http)


def anthropic_client(server):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, http_client=http)


@pytest.fixture(scope="module")
def gpt(server):
    return openai_client(server)


@pytest.fixture(scope="module")
def claude(server):
    with anthropic_client(server) as client:
        yield client


def last_prompt(server):
    return server.state()["last"]["input_ids"]


def assert_extends(server, first_prompt):
    """The second turn's prompt repeats the first turn token for token, which is what a prefix hit needs."""
    results = "<｜User｜><tool_result>one</tool_result>\n\n<tool_result>two</tool_result><｜Assistant｜><think>"
    assert last_prompt(server) == first_prompt + ids_of(CALLING + results)


def test_chat_calls_tools(server, gpt):
    whole = gpt.chat.completions.create(**CHAT, n=2, extra_body=saying(CALLING))
    first_prompt = last_prompt(server)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in gpt.chat.completions.create(**CHAT, n=2, extra_body=saying(CALLING), stream=True):
        state.handle_chunk(chunk)
    choices = whole.choices + state.get_final_completion().choices
    for choice in choices:
        message = choice.message
        assert (message.reasoning_content, message.content) == ("I should build.", "Building.")
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == ARGUMENTS
        assert choice.finish_reason == "tool_calls"
    assert len({call.id for choice in choices for call in choice.message.tool_calls}) == 8
    assert whole.usage.completion_tokens_details.reasoning_tokens == 2 * len(ids_of("I should build.</think>"))

    message = whole.choices[0].message
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(message.tool_calls, ["one", "two"], strict=True)
    ]
    gpt.chat.completions.create(**CHAT | {"messages": [*ASK, message, *results[::-1]]}, max_tokens=1)
    assert_extends(server, first_prompt)


def test_chat_options(gpt):
    def choice(text, extra=None, **fields):
        return gpt.chat.completions.create(**CHAT, **fields, extra_body=saying(text) | (extra or {})).choices[0]

    stopped = choice("a END b</think>c END d", stop=["END"])
    assert (stopped.message.reasoning_content, stopped.message.content, stopped.finish_reason) == (
        "a END b",
        "c ",
        "stop",
    )
    assert choice(f"a</think>b{EOS}", {"separate_reasoning": False}).message.content == "a</think>b"
    assert len(choice(CALLING, parallel_tool_calls=False).message.tool_calls) == 1
    assert choice(CALLING, tool_choice="none").message.tool_calls is None
    assert choice(CALLING, max_tokens=len(ids_of(CALLING)) - 40).finish_reason == "length"
    chunks = gpt.chat.completions.create(**CHAT, logprobs=True, stream=True, extra_body=saying(CALLING))
    scored = [token for chunk in chunks if chunk.choices[0].logprobs for token in chunk.choices[0].logprobs.content]
    assert b"".join(bytes(token.bytes) for token in scored).decode() == CALLING


def test_messages_call_tools(server, gpt, claude):
    gpt.chat.completions.create(**CHAT, max_tokens=1)
    first_prompt = last_prompt(server)
    whole = claude.messages.create(**MESSAGE, max_tokens=2000, extra_body=saying(CALLING))
    assert last_prompt(server) == first_prompt
    with claude.messages.stream(**MESSAGE, max_tokens=2000, extra_body=saying(CALLING)) as stream:
        assert sum(event.type == "input_json" for event in stream) > 10
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text, message.stop_reason) == ("I should build.", "Building.", "tool_use")
        assert [(call.name, call.input) for call in calls] == [("shell", given) for given in ARGUMENTS]
        assert (message.usage.input_tokens, message.usage.output_tokens) == (len(first_prompt), len(ids_of(CALLING)))
        assert thinking.signature
    assert claude.messages.count_tokens(**MESSAGE).input_tokens == len(first_prompt)

    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": content}
        for call, content in zip(whole.content[2:], ["one", [{"type": "text", "text": "two"}]], strict=True)
    ]
    messages = [*ASK, {"role": "assistant", "content": whole.content}, {"role": "user", "content": results}]
    claude.messages.create(**MESSAGE | {"messages": messages}, max_tokens=1)
    assert_extends(server, first_prompt)


def test_messages_stop_and_continue(server, claude):
    def create(text, **fields):
        return claude.messages.create(
            **{"model": "m", "messages": ASK, "max_tokens": 50} | fields, extra_body=saying(text)
        )

    stopped = create("a END b", stop_sequences=["END"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("a ", "stop_sequence", "END")
    assert create("a").stop_reason == "max_tokens"
    system = [{"type": "text", "text": "Be brief", "cache_control": {"type": "ephemeral"}}]
    assert create(EOS, system=system, messages=[*ASK, {"role": "assistant", "content": "So"}]).stop_reason == "end_turn"
    assert CODEC.decode(last_prompt(server)).endswith("Be brief<｜User｜>Build it<｜Assistant｜></think>So")


def test_responses_call_tools(server, gpt):
    gpt.chat.completions.create(**CHAT, max_tokens=1)
    first_prompt = last_prompt(server)
    whole = gpt.responses.create(**RESPONSE, extra_body=saying(CALLING))
    assert last_prompt(server) == first_prompt
    with gpt.responses.stream(**RESPONSE, extra_body=saying(CALLING)) as stream:
        events, streamed = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = "".join(event.delta for event in events if event.type.endswith(".delta"))
    for response in (whole, streamed):
        reasoning, _, *calls = response.output
        assert (reasoning.content[0].text, response.output_text) == ("I should build.", "Building.")
        assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
        assert deltas == "I should build.Building." + "".join(call.arguments for call in calls)
        assert (response.status, response.usage.input_tokens) == ("completed", len(first_prompt))

    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": text}
        for call, text in zip(whole.output[2:], ["one", "two"], strict=True)
    ]
    cut = gpt.responses.create(**RESPONSE | {"input": [*ASK, *whole.output, *results]}, max_output_tokens=1)
    assert_extends(server, first_prompt)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


@pytest.mark.parametrize("stream", [False, True])
def test_an_abort_is_an_error_where_no_finish_reason_fits(server, gpt, claude, stream):
    fields = {"model": "m", "stream": stream, "extra_body": saying("a")}
    for error, create in [
        (anthropic.APIError, lambda: claude.messages.create(messages=ASK, max_tokens=2900, **fields)),
        (openai.APIError, lambda: gpt.responses.create(input="Hi", **fields)),
    ]:
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(lambda create=create: list(create()))
            wait_until(lambda: server.state()["running"])
            assert server.http.post("/abort_request", json={"abort_all": True}).status_code == 200
            with pytest.raises(error, match="aborted"):
                reply.result()


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
BAD_MESSAGES = [
    {"messages": [{"role": "user", "content": [IMAGE]}]},
    {"messages": [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}]}]},
    {"messages": [{"role": "user", "content": "x " * 5000}]},
    {"system": [IMAGE]},
    {"max_tokens": -1},
    {"stop_sequences": [1]},
    {"messages": [{"role": "user", "content": [IMAGE | {"type": "document"}]}]},
    {"tools": [{"input_schema": {}}]},
    {"tool_choice": {"type": "tool", "name": "absent"}},
    {"thinking": {"type": "deep"}},
    {"output_config": {"effort": "huge"}},
    {"output_config": {"format": {"type": "json_schema", "schema": 1}}},
]
BAD_RESPONSES = [
    {"input": None},
    {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "cat.png"}]}]},
    {"input": [{"type": "item_reference", "id": "a"}]},
    {"input": "x " * 5000},
    {"max_output_tokens": -1},
    {"previous_response_id": "resp_1"},
    {"tools": [{"type": "file_search"}]},
    {"tool_choice": {"type": "function", "name": "absent"}},
    {"reasoning": {"effort": "huge"}},
    {"text": {"format": {"type": "xml"}}},
]
BAD_ANYWHERE = [{"temperature": float("nan")}, {"top_p": 10**30}, {"n": 2}, {"stream": "maybe"}, {"model": "\ud800"}]


@pytest.mark.parametrize(
    ("path", "good", "cases"),
    [
        ("/v1/messages", MESSAGE, BAD_MESSAGES + BAD_ANYWHERE),
        ("/v1/responses", RESPONSE, BAD_RESPONSES + BAD_ANYWHERE),
        ("/tokenize", {}, [{"prompt": bad} for bad in (None, 1, [1], "\ud800")]),
        ("/detokenize", {}, [{"tokens": bad} for bad in (None, [-1], [[1024]], [1, [1]], [10**30], "a")]),
    ],
)
def test_bad_values_are_named_as_the_route_spells_them(server, path, good, cases):
    for bad in cases:
        reply = server.http.post(path, content=json.dumps(good | bad))
        assert reply.status_code == 400, ascii(bad)[:80]
        assert [reply.json()["error"]["param"]] == list(bad), reply.text


def test_anthropics_client_reads_an_error(claude):
    with pytest.raises(anthropic.BadRequestError, match="image content") as caught:
        claude.messages.create(model="m", max_tokens=1, messages=[{"role": "user", "content": [IMAGE]}])
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_tokenize_and_back(server, gpt):
    texts = ["é漢" + EOS, ""]
    rows = [ids_of(text) for text in texts]
    assert server.post("/tokenize", prompt=texts) == {"tokens": rows, "count": [len(rows[0]), 0], "max_model_len": 4096}
    assert server.post("/v1/tokenize", prompt=texts[0])["tokens"] == rows[0]
    assert server.post("/detokenize", tokens=rows, skip_special_tokens=False) == {"text": texts}
    assert server.post("/v1/detokenize", tokens=rows[0]) == {"text": "é漢"}
    gpt.chat.completions.create(**CHAT, max_tokens=1)
    assert server.post("/tokenize", **CHAT)["tokens"] == last_prompt(server)


def test_the_turn_with_a_tools_result_hits_the_prefix_cache():
    flags = ("--page-size", 16, "--enable-cache-report", "--default-chat-template-kwargs", '{"thinking": true}')
    with launch_server(TINY_V41, *flags) as server, anthropic_client(server) as claude:
        create = openai_client(server).chat.completions.create
        first = create(model="m", messages=ASK, tools=TOOLS, max_tokens=2, temperature=0)
        assert first.usage.completion_tokens_details.reasoning_tokens == 2
        call = {"type": "tool_use", "id": "a", "name": "shell", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": "<｜deepseek_image｜>"}
        messages = [*ASK, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        second = claude.messages.create(model="m", messages=messages, tools=MESSAGE["tools"], max_tokens=1)
        assert second.usage.cache_read_input_tokens >= first.usage.prompt_tokens // 16 * 16 > 0


if __name__ == "__main__":
    run_tests(__file__)
