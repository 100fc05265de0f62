"""Thinking and tools on the three chat APIs, through OpenAI's and Anthropic's clients."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest

from support import parrot
from support.chats import ARGUMENTS, CALLING, CODEC, EOS, SHELL, TOOLS, ids_of, saying
from support.register import register_cpu_ci, run_tests
from support.routes import events_of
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


def call_of(name, parameter, value, string="true"):
    body = f'<｜DSML｜ parameter name="{parameter}" string="{string}">{value}</｜DSML｜ parameter>'
    return f'<｜DSML｜ invoke name="{name}">\n{body}\n</｜DSML｜ invoke>\n'


PATCH = '*** Begin Patch\n+"é"\\\n*** End Patch'
FREE = {"type": "custom", "name": "exec", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}}
CODEX = RESPONSE | {
    "tools": [
        {"type": "custom", "name": "apply_patch"},
        {"type": "namespace", "name": "mcp", "description": "Mine", "tools": [{"type": "function", **SHELL}, FREE]},
        {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}},
        {"type": "web_search"},
    ]
}
CODEX_CALLS = [("apply_patch", "input", PATCH), ("mcp::shell", "command", "ls"), ("mcp::exec", "input", "aa")]
CODEX_CALLS += [("tool_search", "query", "sun")]
CODEX_CALLING = (
    f"Hm</think>\n\n<｜DSML｜ calls>\n{''.join(call_of(*call) for call in CODEX_CALLS)}</｜DSML｜ calls>{EOS}"
)


def test_codexs_tools_are_called_in_their_own_items(server, gpt):
    whole = gpt.responses.create(**CODEX, extra_body=saying(CODEX_CALLING))
    first_prompt = last_prompt(server)
    assert "`input` must match this regex grammar:\\na+" in CODEC.decode(first_prompt)
    with gpt.responses.stream(**CODEX, extra_body=saying(CODEX_CALLING)) as stream:
        inputs = [event.delta for event in stream if event.type == "response.custom_tool_call_input.delta"]
        streamed = stream.get_final_response()
    assert inputs == [PATCH, "aa"]
    for response in (whole, streamed):
        _, patch, shell, free, search = response.output
        assert (patch.type, patch.name, patch.namespace, patch.input) == (
            "custom_tool_call",
            "apply_patch",
            None,
            PATCH,
        )
        assert (shell.name, shell.namespace, shell.arguments) == ("shell", "mcp", '{"command": "ls"}')
        assert (free.name, free.namespace, free.input) == ("exec", "mcp", "aa")
        assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"query": "sun"})

    results = [{"type": f"{call.type}_output", "call_id": call.call_id, "output": "ok"} for call in whole.output[1:4]]
    results += [{"type": "tool_search_output", "call_id": whole.output[4].call_id, "tools": []}]
    gpt.responses.create(**CODEX | {"input": [*ASK, *whole.output, *results]}, max_output_tokens=1)
    expected = first_prompt + ids_of(CODEX_CALLING)
    assert last_prompt(server)[: len(expected)] == expected

    length = len(ids_of(CODEX_CALLING.partition("*** End")[0]))
    cut = gpt.responses.create(**CODEX, max_output_tokens=length, extra_body=saying(CODEX_CALLING)).output[1]
    assert (cut.status, cut.input) == ("incomplete", '*** Begin Patch\n+"é"\\\n')


def test_arguments_keep_any_number(server):
    output = f"</think>{call_of('shell', 'n', 10**30, 'false')}{EOS}"
    assert server.post("/v1/messages", **MESSAGE, **saying(output))["content"][0]["input"] == {"n": 10**30}


@pytest.mark.parametrize("limit", [1000, 40])
def test_replies_validate_against_the_clients_types(server, limit):
    chats, items = openai.types.chat, openai.types.responses
    chat = CHAT | {"max_tokens": limit, "logprobs": True, "top_logprobs": 1, "n": 2}
    for path, body, whole, event in [
        (
            "/v1/chat/completions",
            chat | {"stream_options": {"include_usage": True}},
            chats.ChatCompletion,
            chats.ChatCompletionChunk,
        ),
        (
            "/v1/messages",
            MESSAGE | {"max_tokens": limit},
            anthropic.types.Message,
            anthropic.types.RawMessageStreamEvent,
        ),
        (
            "/v1/responses",
            RESPONSE | {"max_output_tokens": limit, "tool_choice": "auto"},
            items.Response,
            items.ResponseStreamEvent,
        ),
        ("/v1/responses", CODEX | {"max_output_tokens": limit}, items.Response, items.ResponseStreamEvent),
    ]:
        body = body | saying(CODEX_CALLING if body["tools"] is CODEX["tools"] else CALLING)
        whole.model_validate_json(server.http.post(path, json=body).content, strict=True)
        events, adapter = (
            events_of(server.http.post(path, json=body | {"stream": True}).content),
            pydantic.TypeAdapter(event),
        )
        assert len([adapter.validate_json(json.dumps(one), strict=True) for one in events]) > 10


@pytest.mark.parametrize("route", ["chat/completions", "completions", "messages", "responses"])
def test_every_reply_names_its_weights(server, route):
    prompt = {"completions": {"prompt": "Hi"}, "responses": {"input": "Hi", "max_output_tokens": 20}}
    body = prompt.get(route, {"messages": [{"role": "user", "content": "Hi"}]})
    body |= {"model": "m"} | ({} if route == "responses" else {"max_tokens": 3})
    text = server.http.post(f"/v1/{route}", json=body | {"stream": True}).text
    events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
    last = events[-2 if route == "messages" else -1]
    for reply in (server.post(f"/v1/{route}", **body), last.get("response", last)):
        assert (reply if route == "responses" else reply["metadata"])["weight_version"] == "default"


def test_every_delta_has_reasoning_content(gpt):
    for fields in (CHAT, {"model": "m", "messages": ASK}):
        chunks = gpt.chat.completions.create(**fields, stream=True, extra_body=saying(CALLING))
        thoughts = [chunk.choices[0].delta.reasoning_content for chunk in chunks]
        assert "".join(filter(None, thoughts)) == "I should build." * (fields is CHAT) and "" not in thoughts


def test_a_chat_takes_and_returns_token_ids(server):
    asked = {"return_token_ids": True, "return_meta_info": True, "logprobs": True} | saying(CALLING)
    (choice,) = server.post("/v1/chat/completions", **CHAT, **asked)["choices"]
    prompt, meta = choice["prompt_token_ids"], choice["meta_info"]
    assert prompt == last_prompt(server) and choice["response_token_ids"] == choice["token_ids"] == ids_of(CALLING)
    assert (meta["prompt_tokens"], meta["finish_reason"]) == (len(prompt), {"type": "stop", "matched": 1})
    assert meta["output_token_logprobs"][0][:2] == [parrot.logprob(len(prompt)), ids_of(CALLING)[0]]

    def message(input_ids, **fields):
        reply = server.post("/v1/chat/completions", input_ids=input_ids, **fields, **saying(CALLING))
        assert last_prompt(server) == input_ids and "prompt_token_ids" not in reply["choices"][0]
        return reply["choices"][0]["message"]

    resumed = message(prompt, tools=TOOLS, messages=[{"role": "user", "content": "Unused"}])
    assert (resumed["reasoning_content"], len(resumed["tool_calls"])) == ("I should build.", 2)
    assert message([*prompt, 70])["reasoning_content"] == message([70], thinking=True)["reasoning_content"] is not None
    assert message(prompt + ids_of("</think>"), thinking=True)["reasoning_content"] is None
    for bad in ({"input_ids": []}, {"input_ids": [5000]}, {"return_token_ids": True}, {"return_meta_info": True}):
        reply = server.http.post("/v1/chat/completions", json=CHAT | bad | {"stream": True})
        assert [reply.json()["error"]["param"]] == list(bad)


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_has_each_apis_own_words(gpt, claude, stream):
    long, fields = [{"role": "user", "content": "x " * 5000}], {"model": "m", "stream": stream}
    limit = parrot.CACHE_TOKENS - 1
    for create, words in [
        (lambda: gpt.chat.completions.create(messages=long, **fields), rf"is {limit} tokens. However, your messages"),
        (lambda: gpt.chat.completions.create(messages=ASK, max_tokens=5000, **fields), "5000 in the completion"),
        (lambda: gpt.responses.create(input=long, **fields), "Your input exceeds the context window of this model"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words) as caught:
            create()
        assert (caught.value.code, caught.value.response.json()["code"]) == ("context_length_exceeded", 400)
    for messages, words in [
        (long, rf"prompt is too long: \d+ tokens > {limit} maximum$"),
        (ASK, r"input length and `max_tokens` exceed context limit: \d+ \+ 5000 > 4096"),
    ]:
        with pytest.raises(anthropic.BadRequestError) as caught:
            claude.messages.create(messages=messages, max_tokens=5000, **fields)
        assert re.match(words, caught.value.body["error"]["message"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*ReadOnly")
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("model", ["openai/m", "hosted_vllm/m", "anthropic/m", "openai/responses/m"])
def test_litellm_falls_back_on_an_overflow(server, monkeypatch, model, stream):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or importing it would fetch one
    litellm = pytest.importorskip("litellm")
    small = {"model": model, "api_base": server.url + "/v1" * (model != "anthropic/m"), "api_key": "none"}
    large = {"model": "openai/m", "api_key": "none", "mock_response": "From the larger model"}
    models = [{"model_name": name, "litellm_params": own} for name, own in {"small": small, "large": large}.items()]
    router = litellm.Router(models, context_window_fallbacks=[{"small": ["large"]}], num_retries=0)
    for fields in ({"messages": [{"role": "user", "content": "x " * 5000}]}, {"messages": ASK, "max_tokens": 5000}):
        reply = router.completion("small", **fields, stream=stream)
        pieces = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
        assert "".join(piece.content or "" for piece in pieces) == "From the larger model"


class Tree(pydantic.BaseModel):
    label: str
    children: list["Tree"]


def nested(depth):
    return {"type": "object", "properties": {"a": nested(depth - 1)}} if depth else {}


ODD_SCHEMAS = [
    {"properties": {"a": {"type": "array", "uniqueItems": True}}, "required": ["a"]},
    {"properties": {"a": {"type": "string", "pattern": "(?=a)a"}, "b": {"$ref": "other.json"}}},
    {"properties": {"a": {"type": "integer", "maximum": 10**30}, "b": {"type": "text"}}, "required": True},
    {"properties": {'a"b': {}}, "if": {}},
    {"type": "array"},
    nested(58),
]


@pytest.mark.parametrize("schema", ODD_SCHEMAS, ids=range(len(ODD_SCHEMAS)))
def test_a_tool_that_is_not_strict_never_fails_a_request(server, schema):
    odd, strict = {"function": {"name": "a<b", "parameters": schema}}, {"function": SHELL | {"strict": True}}
    for fields in ({"tools": [odd]}, {"tools": [odd, strict]}, {"tools": [odd], "tool_choice": "required"}):
        server.post("/v1/chat/completions", messages=ASK, max_tokens=1, **fields)
    assert "a<b" in server.state()["last"]["sampling"]["grammar"]


def test_a_forced_call_keeps_as_much_of_its_schema_as_can_be_enforced(server):
    def ask(schema, **fields):
        tools = [{"function": {"name": "f", "parameters": schema, **fields}}]
        body = {"messages": ASK, "max_tokens": 1, "tools": tools, "tool_choice": "required"}
        return server.http.post("/v1/chat/completions", json=body), server.state()["last"]["sampling"]["grammar"]

    reply, grammar = ask(Tree.model_json_schema())
    assert reply.status_code == 200 and '"required":["label","children"]' in grammar
    reply, grammar = ask(ODD_SCHEMAS[0])
    assert reply.status_code == 200 and '"type":"array"' in grammar and "uniqueItems" not in grammar
    assert "uniqueItems" in ask(ODD_SCHEMAS[0], strict=True)[0].json()["message"]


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


def test_an_error_in_a_stream_validates_too(server):
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.http.post, "/v1/responses", json={"input": "Hi", "stream": True} | saying("a"))
        wait_until(lambda: server.state()["running"])
        server.http.post("/abort_request", json={"abort_all": True})
        *earlier, last = events_of(reply.result().content)
    assert openai.types.responses.ResponseErrorEvent.model_validate(last).sequence_number == len(earlier)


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
