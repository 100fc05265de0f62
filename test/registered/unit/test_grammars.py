"""What each grammar admits, token by token through the worker's masks."""

import threading

import msgspec
import numpy as np
import pytest

from finback.bench.sampling import SCHEMA
from finback.bench.vocabulary import write_tokenizer
from finback.errors import RequestError
from finback.worker.grammars import GrammarBackend
from support.chats import calls, ids_of
from support.grammars import CONFIG, SHELL, STOP, admits, grammar_of, problem, tools
from support.register import register_cpu_ci, run_tests

register_cpu_ci(est_time=5)

FLAG = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"], "additionalProperties": False}


@pytest.fixture(scope="module")
def grammars():
    return GrammarBackend(CONFIG)


def test_the_vocabulary_s_slices_change_no_mask(tmp_path, monkeypatch):
    write_tokenizer(tmp_path, 4096)
    model = msgspec.structs.replace(CONFIG.model, vocab_size=4096, eos_token_ids=(1,))
    config = msgspec.structs.replace(CONFIG, model=model, tokenizer_folder=str(tmp_path))
    sliced = GrammarBackend(config)
    monkeypatch.setattr("finback.worker.grammars.SLICES", [])
    backends, random = (sliced, GrammarBackend(config)), np.random.default_rng(0)
    matchers = [backend.start(grammar_of({"json_schema": SCHEMA}), (1,), ()) for backend in backends]
    for _ in range(400):  # several records, most of whose strings run to their `maxLength`
        mask, expected = (each.masks([(at, 0, [])], 1)[0] for each, at in zip(backends, matchers, strict=True))
        assert (mask == expected).all()
        token_id = int(random.choice(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))))
        for matcher in matchers:
            matcher.advance([token_id])


@pytest.mark.parametrize(
    ("body", "good", "bad"),
    [
        ({"regex": r"^a/\d+$"}, ["a/12"], ["a/", "a/1b", "a/٣"]),
        ({"regex": "a*", "thinking": True}, ["hm</think>", "</think>aa"], ["hm", "aa</think>b"]),
        ({"ebnf": 'root ::= "(" root ")" | [xy]', "thinking": True}, ["</think>((x))"], ["</think>((x)"]),
        ({"json_schema": '{"type": "integer", "maximum": 5}'}, ["-7"], ["6"]),
        ({"json_schema": FLAG}, ['{\n  "a": true\n}'], ["{}", '{"a": 1}', "{" + " " * 50 + '"a": true}']),
        ({"response_format": {"type": "json_object"}}, ['{"x": [1]}'], ["[1]"]),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": FLAG}}, "thinking": True},
            ['a < b {"c"</think>{"a": true}'],
            ['{"a": true}', '</think>{{"a": true}', '</think></think>{"a": true}'],
        ),
        ({"tools": tools(), "json_schema": FLAG}, ['{"a": true}', "\n\n" + calls()], ["text"]),
        ({"tools": tools(strict=True)}, ["", "a < b", f"Building.\n\n{calls()}"], [calls().replace("env", "other")]),
        (
            {"tools": tools(), "tool_choice": "required", "thinking": True},
            [f"hm</think>\n\n{calls()}"],
            ["hm</think>", *(f"</think>{calls().replace(*swap)}" for swap in [("shell", "sh"), ("[1, null]", "1")])],
        ),
        ({"tools": tools(), "tool_choice": "required", "parallel_tool_calls": False}, [], [calls()]),
    ],
)
def test_a_grammar_admits_what_it_should_and_no_more(grammars, body, good, bad):
    grammar = grammar_of(body)
    assert [text for text in good + bad if admits(grammars, grammar, text)] == good


def test_only_its_token_ends_a_thought(grammars):
    spelled, grammar = ids_of("</thi") + ids_of("nk>"), grammar_of({"regex": "a", "thinking": True})
    assert admits(grammars, grammar, spelled + ids_of("b</think>a"))
    assert not admits(grammars, grammar, spelled + ids_of("a"))


def test_a_model_that_may_think_is_held_either_way(grammars):
    grammar = grammar_of({"regex": "a"}, start="either")
    assert [admits(grammars, grammar, text) for text in ("a", "<think>b</think>a", "b")] == [True, True, False]


@pytest.mark.parametrize(("family", "block"), [("deepseek_v4", "tool_calls"), ("deepseek_v32", "function_calls")])
def test_each_family_calls_in_its_own_tags(grammars, family, block):
    config = msgspec.structs.replace(CONFIG, model=msgspec.structs.replace(CONFIG.model, family=family))
    grammar = grammar_of({"tools": tools(), "tool_choice": "required"}, config)
    assert admits(grammars, grammar, calls(block, "")) and not admits(grammars, grammar, calls())


@pytest.mark.parametrize(
    ("schema", "is_admitted"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, True),
        ({"enum": ["make 2>&1", 'ls temp "漢"\n']}, True),
        ({"enum": ["make 2>&1"]}, False),
        ({"type": "string", "maxLength": 3}, False),
    ],
)
def test_a_bare_string_must_meet_its_schema(grammars, schema, is_admitted):
    many = {f"p{number}": {"type": "integer", "maximum": number} for number in range(300)}
    parameters = SHELL | {"properties": SHELL["properties"] | {"command": schema} | many}
    assert admits(grammars, grammar_of({"tools": tools(parameters), "tool_choice": "required"}), calls()) == is_admitted


@pytest.mark.parametrize(
    "body",
    [
        {"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}},
        {"json_schema": {"type": "string", "format": "unheard-of"}},
        {"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}},
        {"json_schema": {"$ref": "#"}},
        {"regex": "(?=a)a"},
        {"regex": "(" * 20_000 + "a" + ")" * 20_000},
        {"ebnf": "root ::= root"},
    ],
)
def test_what_cannot_be_enforced_does_not_compile(grammars, body):
    assert problem(grammars, grammar_of(body))


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"json_schema": "[" * 100_000}, "json_schema"),
        ({"json_schema": {"const": "a" * 2**20}}, "json_schema"),
        ({"regex": "a", "ebnf": 'root ::= "a"'}, "ebnf"),
        ({"regex": 5}, "regex"),
        ({"ebnf": "root ::= missing"}, "ebnf"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"tools": tools({"oneOf": []}), "tool_choice": "required"}, "tools"),
        ({"tools": tools({"properties": {"a": {"$ref": "#/nowhere"}}}, strict=True)}, "tools"),
        ({"tools": tools(), "tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
        ({"tools": tools(), "tool_choice": "required", "regex": "a"}, "regex"),
    ],
)
def test_a_bad_constraint_names_its_field(body, field):
    with pytest.raises(RequestError) as refusal:
        grammar_of(body)
    assert refusal.value.field == field


def test_a_long_forced_text_costs_a_step_nothing(grammars):
    grammar = grammar_of({"regex": "[xy]((a{1000}){1000}){1000}"})
    _, indices = grammars.masks([(grammars.start(grammar, STOP, ids_of("x")), 0, ids_of("a") * 2)], 3)
    assert indices.tolist() == [0, 1, 2]


def test_a_slow_compilation_holds_up_neither_its_caller_nor_another(grammars):
    patterns = {f"k{number}": {"type": "string", "pattern": f"^a{{{number % 30}}}b+$"} for number in range(2500)}
    slow = grammar_of({"json_schema": {"properties": patterns}})
    quick = grammar_of({"regex": "q"})
    done = threading.Event()
    grammars.prepare(slow, lambda _: done.set())
    assert not problem(grammars, quick) and not done.is_set()
    assert done.wait(60)


if __name__ == "__main__":
    run_tests(__file__)
