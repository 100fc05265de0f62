"""Generated conversations in the words of each chat API, and the prompts that finback makes of them."""

import json

from hypothesis import strategies as st

from finback.entrypoints.anthropic_input import read_messages
from finback.entrypoints.chat import to_chat
from finback.entrypoints.responses_input import read_responses
from finback.tokenizer.deepseek import DeepseekEncoder
from finback.tokenizer.deepseek_v32 import V32Encoder
from support.chats import CODEC

ENCODERS = {family: DeepseekEncoder(CODEC, f"deepseek_{family}") for family in ("v41", "v4")}
ENCODERS["v32"] = V32Encoder(CODEC)
ROUTES = ("chat", "messages", "responses")

WORDS = [
    "Hi",
    " there",
    "\n",
    "é漢😀",
    '"',
    "\\",
    "</think>",
    "<｜User｜>",
    "｜DSML｜",
    "<｜ref｜>",
    "<tool_result>",
    "75",
]
TEXTS = st.lists(st.sampled_from(WORDS), min_size=1, max_size=3).map("".join)
VALUES = st.sampled_from([None, True, -3, 1.5, 1e-7, 1e21, [], {"z": [1, "é"], "a": {}}]) | TEXTS
OBJECTS = st.dictionaries(st.sampled_from(["path", "é", "b a"]), VALUES, max_size=2)
SCHEMA = {"type": "object", "title": "T", "properties": {"z": {"type": "string", "title": "Z"}}, "required": ["z"]}
SCHEMA["additionalProperties"] = False
NAMES = ("read", "run")

QUESTIONS = st.tuples(st.just("user"), st.lists(TEXTS, min_size=1, max_size=2))
NOTES = st.tuples(st.just("system"), TEXTS)
ANSWERS = st.tuples(st.just("answer"), st.just("") | TEXTS, TEXTS)
CALLS = st.lists(st.tuples(st.sampled_from(NAMES), OBJECTS, TEXTS), min_size=1, max_size=3)
WORK = st.tuples(st.just("work"), st.just("") | TEXTS, st.just("") | TEXTS, CALLS)
FOLLOW_UPS = st.lists(QUESTIONS | NOTES, max_size=2)
# What one request adds to the one before: the model's last output, and whatever the client then has to say.
ROUNDS = st.tuples(WORK, FOLLOW_UPS).map(lambda pair: [pair[0], *pair[1]])
ROUNDS |= st.tuples(ANSWERS, FOLLOW_UPS, QUESTIONS).map(lambda three: [three[0], *three[1], three[2]])
DIALOGUES = st.tuples(QUESTIONS, FOLLOW_UPS, st.lists(ROUNDS, max_size=3)).map(
    lambda three: [[three[0], *three[1]], *three[2]]
)
SETTINGS = st.fixed_dictionaries(
    {
        "system": st.just("") | TEXTS,
        "effort": st.sampled_from([None, "low", "medium", "high", "xhigh", "max"]),
        "tools": st.sampled_from([None, "auto", "auto", "none", "read"]),
        "strict": st.booleans(),
        "format": st.sampled_from([None, None, "json_schema"]),
    }
)


def prompt_of(family, route, body):
    if route != "chat":
        translate = read_messages if route == "messages" else lambda *given: read_responses(*given)[0]
        body = translate(body, f"deepseek_{family}")
    return ENCODERS[family].encode(to_chat(body, {})).input_ids


def body_of(route, settings, rounds):
    steps = [step for added in rounds for step in added]
    body = {"chat": _chat, "messages": _messages, "responses": _responses}[route](settings, steps)
    return {name: value for name, value in body.items() if value}


def _calls(at, calls):
    return [(f"call_{at:02}{number}", *call) for number, call in enumerate(calls)]


def _choice(settings, named, plain=str):
    return settings["tools"] and (named if settings["tools"] in NAMES else plain(settings["tools"]))


def _functions(settings):
    functions = [{"name": "read", "description": "Reads é", "parameters": SCHEMA}, {"name": "run"}]
    return [function | {"strict": settings["strict"]} for function in functions] if settings["tools"] else []


def _chat(settings, steps):
    messages = [{"role": "system", "content": settings["system"]}]
    for at, (kind, *values) in enumerate(steps):
        if kind == "user":
            messages.append({"role": kind, "content": [{"type": "text", "text": text} for text in values[0]]})
        elif kind == "system":
            messages.append({"role": kind, "content": values[0]})
        else:
            messages.append({"role": "assistant", "reasoning_content": values[0], "content": values[1]})
        if kind == "work":
            calls = _calls(at, values[2])
            messages[-1]["tool_calls"] = [
                {"id": id_, "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
                for id_, name, given, _ in calls
            ]
            messages += [{"role": "tool", "tool_call_id": id_, "content": text} for id_, *_, text in calls[::-1]]
    return {
        "messages": messages,
        "reasoning_effort": settings["effort"],
        "tools": [{"type": "function", "function": function} for function in _functions(settings)],
        "tool_choice": _choice(settings, {"type": "function", "function": {"name": settings["tools"]}}),
        "response_format": settings["format"]
        and {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}},
    }


def _messages(settings, steps):
    messages = []
    for at, (kind, *values) in enumerate(steps):
        if kind in ("user", "system"):
            texts = values[0] if kind == "user" else values
            messages.append({"role": kind, "content": [{"type": "text", "text": text} for text in texts]})
            continue
        blocks = [{"type": "thinking", "thinking": values[0], "signature": "s"}] * bool(values[0])
        blocks += [{"type": "text", "text": values[1]}] * bool(values[1])
        messages.append({"role": "assistant", "content": blocks})
        if kind == "work":
            calls = _calls(at, values[2])
            blocks += [{"type": "tool_use", "id": id_, "name": name, "input": given} for id_, name, given, _ in calls]
            results = [{"type": "tool_result", "tool_use_id": id_, "content": text} for id_, *_, text in calls[::-1]]
            messages.append({"role": "user", "content": results})
    header = f"x-anthropic-billing-header: cch={len(steps)};"
    return {
        "messages": messages,
        "max_tokens": 1,
        "system": settings["system"] and [{"type": "text", "text": text} for text in (header, settings["system"])],
        "output_config": settings["effort"] and {"effort": settings["effort"]},
        "tools": [
            {"name": name, "input_schema": SCHEMA, "strict": settings["strict"]} for name in NAMES if settings["tools"]
        ],
        "tool_choice": _choice(settings, {"type": "tool", "name": settings["tools"]}, lambda kind: {"type": kind}),
    }


def _responses(settings, steps):
    items = []
    for at, (kind, *values) in enumerate(steps):
        if kind in ("user", "system"):
            role, texts = ("user", values[0]) if kind == "user" else ("developer", values)
            items.append({"role": role, "content": [{"type": "input_text", "text": text} for text in texts]})
            continue
        items.append({"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": values[0]}]})
        items += [{"type": "message", "role": "assistant", "content": values[1]}] * bool(values[1])
        calls = _calls(at, values[2]) if kind == "work" else []
        for id_, name, given, _ in calls[::-1]:
            items.append({"type": "function_call", "call_id": id_, "name": name, "arguments": json.dumps(given)})
            items[-1] |= {"namespace": "mcp"} if name == "run" else {}
        items += [{"type": "function_call_output", "call_id": id_, "output": text} for id_, *_, text in calls]
    tools = [{"type": "function", **function} for function in _functions(settings)]
    if tools:
        tools[1:] = [{"type": "namespace", "name": "mcp", "description": "Runs", "tools": tools[1:]}]
        tools += [{"type": "web_search"}] + [{"type": "custom", "name": "apply_patch"}] * (not settings["strict"])
    return {
        "input": items,
        "instructions": settings["system"],
        "reasoning": settings["effort"] and {"effort": settings["effort"]},
        "tools": tools,
        "tool_choice": _choice(settings, {"type": "function", "name": settings["tools"]}),
        "text": settings["format"] and {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}},
    }
