"""On every chat route, prompts equal those of DeepSeek's API and grow only at their ends."""

import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings

from finback.errors import RequestError
from finback.tokenizer.field_table import Api, check_fields
from support.chats import CODEC, EOS, ids_of
from support.dialogues import DIALOGUES, ENCODERS, ROUTES, SCHEMA, SETTINGS, body_of, prompt_of
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41

register_cpu_ci(est_time=15)

recipe = pytest.importorskip("deepseek_recipe")

TOKENIZER = recipe.Tokenizer.from_file(str(Path(TINY_V41, "tokenizer.json")))
REFERENCES = {
    "v41": ("DeepSeek-V4.1-Flash", recipe.DeepseekV41Encoding().with_tokenizer(TOKENIZER)),
    "v4": ("DeepSeek-V4-Pro", recipe.DeepseekV4Encoding().with_tokenizer(TOKENIZER)),
}
REQUESTS = dict(
    zip(ROUTES, [recipe.ChatCompletionRequest, recipe.MessagesRequest, recipe.ResponsesRequest], strict=True)
)
OPTIONS = recipe.ConversionOptions(default_thinking_mode=False, messages_web_search=recipe.WebSearchBehavior.Drop)
RUNS = json.loads((Path(__file__).parents[2] / "data/agent_requests.json").read_text())
EXAMPLES = settings(max_examples=40, deadline=None, derandomize=True, database=None, suppress_health_check=HealthCheck)
ASK = [{"role": "user", "content": "Hi"}]


def assert_is_deepseeks(family, route, body, ending=""):
    model, encoding = REFERENCES[family]
    expected = encoding.encode(REQUESTS[route](body | {"model": model}).convert(OPTIONS).conversation)
    found = prompt_of(family, route, body) + ids_of(ending)
    assert CODEC.decode(found) == CODEC.decode(expected)
    assert found == expected


def text_of(family, route, **body):
    return CODEC.decode(prompt_of(family, route, body))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("family", REFERENCES)
@EXAMPLES
@given(SETTINGS, DIALOGUES)
def test_prompts_equal_those_of_deepseeks_api(family, route, chosen, rounds):
    is_forced = chosen["tools"] == "read"
    # DeepSeek's API refuses a forced call after a thought, and a format beside any other constraint.
    chosen = chosen | ({"effort": None} if is_forced else {})
    chosen |= {"format": None} if chosen["tools"] and (is_forced or chosen["strict"] or route == "chat") else {}
    if (family, route) == ("v4", "chat"):  # only here does it move a later system message to the head
        rounds = [[step for step in added if step[0] != "system"] for added in rounds]
    # It writes the opening of a forced call into the prompt. Here, as in SGLang, a grammar makes the model write it.
    opening = f"\n\n<｜DSML｜{' calls' if family == 'v41' else 'tool_calls'}>\n" * is_forced
    assert_is_deepseeks(family, route, body_of(route, chosen, rounds), opening)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("family", ENCODERS)
@settings(EXAMPLES, max_examples=25)
@given(SETTINGS, DIALOGUES)
def test_a_new_turn_leaves_the_earlier_tokens_alone(family, route, chosen, rounds):
    """Only a format that hides old reasoning may change them: from the first thought since the last question on."""
    prompts = [prompt_of(family, route, body_of(route, chosen, rounds[: at + 1])) for at in range(len(rounds))]
    keeps_thoughts = not chosen["effort"] or (family != "v32" and chosen["tools"] not in (None, "none"))
    (think,), (assistant,) = ids_of("<think>"), ids_of("<｜Assistant｜>")
    for before, after, added in zip(prompts, prompts[1:], rounds[1:], strict=False):
        asks = any(step[0] == "user" for step in added)
        if keeps_thoughts or (family == "v32" and not asks):
            assert after[: len(before)] == before
        else:
            first_thought = before.index(think, before.index(assistant))
            assert after[:first_thought] == before[:first_thought]


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("family", ENCODERS)
def test_an_agents_requests_are_served_and_extend_each_other(family, run):
    route, api = ("messages", Api.MESSAGES) if run == "claude code" else ("responses", Api.RESPONSES)
    bodies = [check_fields(body, api) for body in RUNS[run]]
    if route == "messages" and family != "v41":  # these formats have every tool at the head, deferred or not
        bodies[0] = bodies[0] | {"tools": bodies[1]["tools"]}
    first, last = (prompt_of(family, route, body) for body in (bodies[0], bodies[-1]))
    assert last[: len(first) - 1] == first[:-1] and "billing" not in CODEC.decode(last)


@pytest.mark.parametrize("run", ["codex with an unknown model", "codex with tool search", "claude code"])
def test_an_agents_prompts_equal_those_of_deepseeks_api(run):
    for body in RUNS[run]:
        assert_is_deepseeks("v41", "messages" if run == "claude code" else "responses", body)


@pytest.mark.parametrize("family", ["v4", "v32"])
def test_a_format_without_later_system_turns_gets_found_tools_in_a_reminder(family):
    head, _, rest = text_of(family, "responses", **RUNS["codex with tool search"][-1]).partition("<｜Assistant｜>")
    assert "forecast" not in head
    assert '<system-reminder>\n### Updated Tool Schemas\n\n{"name": "mcp__weather__forecast"' in rest


@pytest.mark.parametrize("family", ["v4", "v32"])
def test_a_later_system_message_stays_in_its_place(family):
    answer, note = {"role": "assistant", "content": "Yes"}, {"role": "system", "content": "Be brief"}
    shown = "<system-reminder>\nBe brief\n</system-reminder>"
    assert text_of(family, "chat", messages=[*ASK, note, answer, note, *ASK]).endswith(
        f"｜><｜User｜>Hi\n\n{shown}<｜Assistant｜></think>Yes{EOS}<｜User｜>{shown}\n\nHi<｜Assistant｜></think>"
    )


@pytest.mark.parametrize("family", REFERENCES)
@pytest.mark.parametrize(
    "body",
    [
        {"messages": [{"role": "user", "content": "JSON"}], "response_format": {"type": "json_object"}},
        {"messages": [{"role": "system", "content": "x-anthropic-billing-header: a;You are kind"}, *ASK]},
        {"messages": [{"role": "system", "content": "x-anthropic-billing-header: a;"}, *ASK]},
        {"messages": [*ASK, {"role": "latest_reminder", "content": "It is May"}]},
        {"messages": [*ASK, {"role": "assistant", "content": "So", "prefix": True}]},
        {"messages": [*ASK, {"role": "assistant", "content": "So"}]},
    ],
)
def test_deepseeks_own_extensions(family, body):
    assert_is_deepseeks(family, "chat", body)


@pytest.mark.parametrize("family", ENCODERS)
def test_the_model_sees_the_schema_that_it_is_held_to(family):
    form = {"type": "json_schema", "schema": SCHEMA}
    shown = {
        text_of(family, "chat", messages=ASK, response_format={"type": "json_schema", "json_schema": form}),
        text_of(family, "chat", messages=ASK, response_format=form),
        text_of(family, "messages", messages=ASK, output_config={"format": form}),
        text_of(family, "responses", input=ASK, text={"format": form}),
    }
    assert len(shown) == 1 and f"following schema to reply:\n{json.dumps(SCHEMA)}<｜User｜>" in shown.pop()


@pytest.mark.parametrize(
    ("effort", "number"), [(1, 1), (30, 30), (100, 100), ("42", 42), (7.0, 7), (0.3, 30), (0.0, 1)]
)
def test_v41_takes_a_number_for_its_effort(effort, number):
    ask = [{"role": "user", "content": "Reasoning Effort: 75 (range"}]
    expected = text_of("v41", "chat", messages=ask, reasoning_effort="high").replace("75", str(number), 1)
    for route, body in [
        ("chat", {"messages": ask, "reasoning_effort": effort}),
        ("chat", {"messages": ask, "reasoning": {"effort": effort}, "reasoning_effort": "low"}),
        ("chat", {"messages": ask, "thinking": {"effort": effort}}),
        ("chat", {"messages": ask, "chat_template_kwargs": {"reasoning_effort": effort}}),
        ("messages", {"messages": ask, "output_config": {"effort": effort}}),
        ("responses", {"input": ask, "reasoning": {"effort": effort}}),
    ]:
        assert prompt_of("v41", route, body) == ids_of(expected)


@pytest.mark.parametrize(("family", "effort"), [("v4", 30), *(("v41", bad) for bad in (0, 101, 1.5, -1, True, "nan"))])
def test_an_effort_that_the_model_lacks_is_refused(family, effort):
    with pytest.raises(RequestError, match=r"^reasoning_effort: "):
        text_of(family, "chat", messages=ASK, reasoning_effort=effort)


def declared(**function):
    return {"type": "function", "function": {"name": "f", **function}}


def answered(call, **result):
    return [*ASK, {"role": "assistant", **call}, {"role": "tool", "content": "f"} | result]


CALL = {"name": "f", "arguments": '{"a": 1}'}
CALLED = {"tool_calls": [{"function": CALL}]}
BILLED = [{"type": "text", "text": text} for text in ("Be brief", "x-anthropic-billing-header: cch=1f;")]


@pytest.mark.parametrize("family", ENCODERS)
@pytest.mark.parametrize(
    ("loose", "plain"),
    [
        ({"reasoning_effort": "ultra"}, {"reasoning_effort": "max"}),
        ({"tools": [declared(), declared(description="New")]}, {"tools": [declared(description="New")]}),
        *(({"tools": [declared(parameters=empty)]}, {"tools": [declared(parameters={})]}) for empty in (True, [])),
        ({"tools": [declared()], "tool_choice": {"function": {"name": "f"}}}, {"tools": [declared()]}),
        ({"messages": answered({"function_call": CALL}, role="function")}, {"messages": answered(CALLED)}),
        (
            {"messages": answered(CALLED, content=[{"type": "tool_reference", "name": "f", "text": None}])},
            {"messages": answered(CALLED)},
        ),
        (
            {"messages": [{"role": "system", "content": BILLED}, *ASK]},
            {"messages": [{"role": "system", "content": "Be brief"}, *ASK]},
        ),
    ],
)
def test_other_spellings_give_the_same_prompt(family, loose, plain):
    first, second = (text_of(family, "chat", **{"messages": ASK} | body) for body in (loose, plain))
    assert first == second


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"tools": [declared(strict=True), declared()]}, "tools: two are named f"),
        ({"tools": [declared(description=5)]}, "tools: .* at description"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "n"}}}, "format: schema is required"),
    ],
)
def test_a_refusal_names_the_part_at_fault(body, words):
    with pytest.raises(RequestError, match=words):
        text_of("v41", "chat", messages=ASK, **body)


def test_a_later_message_can_change_the_effort_or_last_one_turn():
    note = {"role": "system", "content": "Once", "clear_at": "next_user_message"}
    change = {"role": "system", "content": [], "output_config": {"effort": "max"}}
    messages = [*ASK, change, note]
    text = text_of("v41", "messages", messages=messages, output_config={"effort": "low"})
    assert "Effort: 100" in text and "Once" in text
    assert "Once" not in text_of("v41", "messages", messages=[*messages, {"role": "assistant", "content": "A"}, *ASK])


def test_documents_and_search_results_are_text():
    text = {"type": "text", "text": "Body"}
    blocks = [
        {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "Body"}},
        {"type": "document", "source": {"type": "content", "content": [text, text]}},
        {"type": "search_result", "title": "T", "source": "wiki", "content": [text]},
    ]
    shown = "Title: T\n\nBody\n\nBody\n\nBody\n\nTitle: T\nSource: wiki\nContent: Body"
    for content in (blocks, [{"type": "tool_result", "tool_use_id": "a", "content": blocks}]):
        assert shown in text_of("v41", "messages", messages=[{"role": "user", "content": content}])


def test_anthropics_own_tools_are_left_out():
    hosted = [{"type": "web_search_20250305", "name": "web_search"}, {"type": "bash_20250124", "name": "bash"}]
    used = [{"type": "server_tool_use", "id": "a", "name": "web_search", "input": {}}]
    used += [{"type": "web_search_tool_result", "tool_use_id": "a", "content": {"error_code": "unavailable"}}]
    plain, answer = {"role": "assistant", "content": "A"}, [{"type": "text", "text": "A"}]
    for choice in ({"type": "any"}, {"type": "tool", "name": "web_search"}):
        messages = [*ASK, plain | {"content": used + answer}, *ASK]
        assert text_of("v41", "messages", messages=messages, tools=hosted, tool_choice=choice) == text_of(
            "v41", "messages", messages=[*ASK, plain, *ASK]
        )


def test_a_deferred_tool_is_hidden_only_while_something_can_find_it():
    search, hidden = {"name": "search", "input_schema": {}}, {"name": "rare", "input_schema": {}, "defer_loading": True}
    hosted = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    addition = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "rare"}}
    assert "rare" not in text_of("v41", "messages", messages=ASK, tools=[search, hidden])
    for body in (
        {"tools": [search, hidden, hosted]},
        {"tools": [hidden]},
        {"tools": [search, hidden], "tool_choice": {"type": "tool", "name": "rare"}},
        {"tools": [search, hidden], "messages": [*ASK, {"role": "system", "content": [addition]}]},
    ):
        assert "rare" in text_of("v41", "messages", **{"messages": ASK} | body)


if __name__ == "__main__":
    run_tests(__file__)
