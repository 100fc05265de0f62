"""Reading a chat's output: the result never depends on how the tokens arrive."""

import json
import re
import time
from pathlib import Path

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from finback.config import resolve_config
from finback.messages.requests import Finish, Output
from finback.tokenizer.codec import Codec
from finback.tokenizer.conversation import ParserConfig, join_parts
from finback.tokenizer.input_processor import InputProcessor, read_request
from finback.tokenizer.output_parser import OutputParser
from finback.tokenizer.sequence import Sequence
from support.chats import ARGUMENTS, CALLING, CODEC, EOS, calls, ids_of, spelled
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41

register_cpu_ci(est_time=10)

PROCESSOR = InputProcessor(resolve_config(model_path=TINY_V41), CODEC, 4096)
BYTE_IDS = {own[0]: id_ for id_ in range(1003) if len(own := CODEC.token_bytes(id_)) == 1}
THINKING = ParserConfig(start="reasoning", has_tools=True, single_call=False)
FORMS = [(" calls", " "), ("tool_calls", ""), ("function_calls", ""), (None, " "), (None, "")]


def run(token_ids, parser_config=THINKING, step=1, **params):
    """The updates of a stream that gets `step` tokens at a time."""
    (req,) = PROCESSOR.process(read_request({"input_ids": [5], "stream": True, "sampling_params": params}))
    sequence, updates = Sequence(replace(req, parser_config=parser_config), 0, CODEC), []
    finish = Finish("stop" if token_ids[-1] == 1 else "length")
    for at in range(0, len(token_ids), step):
        if not sequence.finish_reason:
            is_last = at + step >= len(token_ids)
            updates.append(
                sequence.absorb(Output(0, token_ids[at : at + step], 0, 0, finish=finish if is_last else None))
            )
    return updates


def parts(updates):
    return join_parts(part for update in updates for part in update.reply_parts())


def smallest_tokens(text):
    """A token for each character, except for markup."""
    pieces = re.split("(</think>|｜DSML｜)", text)
    return [token_id for at, piece in enumerate(pieces) for token_id in (ids_of if at % 2 else spelled)(piece)]


WHOLE = [("reasoning", "a < b"), ("text", "Run <it>")]
WHOLE += [
    part for values in ARGUMENTS for part in [("call", "shell"), ("arguments", json.dumps(values, ensure_ascii=False))]
]


@pytest.mark.parametrize("form", FORMS)
def test_every_split_gives_the_same_calls(form):
    text = f"a < b</think>Run <it>\n\n{calls(*form)}"
    assert parts(run(smallest_tokens(text) + ids_of(EOS))) == WHOLE
    for step in (1, 2, 6, 1000):
        assert parts(run(ids_of(text + EOS), step=step)) == WHOLE


@pytest.mark.parametrize("form", FORMS)
def test_every_cut_gives_a_beginning_of_the_whole_without_markup(form):
    token_ids = smallest_tokens(f"a < b</think>Run <it>\n\n{calls(*form)}".replace("漢", ""))
    whole = parts(run(token_ids + ids_of(EOS)))
    for at in range(2, len(token_ids)):
        *closed, (kind, last) = parts(run(token_ids[:at], step=1000))
        assert closed == whole[: len(closed)] and kind == whole[len(closed)][0], at
        assert whole[len(closed)][1].startswith(last.rstrip("\n")), at


FRAGMENTS = [
    "<think>",
    "</think>",
    "a",
    "\n\n",
    '"',
    ">",
    "<",
    "\\",
    "<｜DSML｜",
    "</｜DSML｜",
    '<｜DSML｜invoke name="',
]
FRAGMENTS += ["<｜DSML｜ calls>", "</｜DSML｜ calls>", '<｜DSML｜ invoke name="f">', "</｜DSML｜ invoke>"]
FRAGMENTS += ['<｜DSML｜ parameter name="p" string="true">', '<｜DSML｜ parameter name="', "</｜DSML｜ parameter>"]
FRAGMENTS += ['<｜DSML｜ parameter name="q" string="false">', '{"p": ', "[1", "}", "NaN", '"\\ud83d"', "<parameter>"]


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12), st.sampled_from(["reasoning", "answer", "either"]))
def test_broken_markup_still_gives_calls_with_valid_arguments(fragments, start):
    for opening in ("", '<｜DSML｜ invoke name="f">'):
        reply = parts(run(ids_of(opening + "".join(fragments) + EOS), replace(THINKING, start=start)))
        for before, part in zip([("", ""), *reply], [*reply, ("", "")], strict=True):
            assert (before[0] == "call") == (part[0] == "arguments")
            assert part[0] != "arguments" or isinstance(orjson.loads(part[1]), dict)


@pytest.mark.parametrize("quoted", ['s.split("</think>")', "<think>", calls(), calls("function_calls", "")])
def test_markup_that_is_spelled_out_is_text(quoted):
    before, after = calls().split("make")
    token_ids = [*spelled(quoted), *ids_of("</think>"), *spelled(quoted), *ids_of(before), *spelled(quoted)]
    reasoning, text, _, first, *second = parts(run(token_ids + ids_of(after + EOS)))
    assert (reasoning, text, second) == (("reasoning", quoted), ("text", quoted), WHOLE[-2:])
    assert json.loads(first.text) == ARGUMENTS[0] | {"command": f"{quoted} 2>&1"}


def test_an_answer_keeps_the_token_that_ends_a_thought():
    answer = 's.split("</think>")'
    for closing in ("</think>", "</think>\n</think>"):
        assert parts(run(ids_of(f"Hm{closing}{answer}{EOS}"))) == [("reasoning", "Hm"), ("text", answer)]


def test_a_model_without_the_tokens_spells_its_markup(tmp_path):
    stored = json.loads(Path(TINY_V41, "tokenizer.json").read_text())
    stored["added_tokens"] = stored["added_tokens"][:3]
    stored["model"]["vocab"] = {token: id_ for token, id_ in stored["model"]["vocab"].items() if id_ < 1003}
    (tmp_path / "tokenizer.json").write_text(json.dumps(stored))
    parser, text = OutputParser(THINKING, Codec(tmp_path)), f"a < b</think>Run <it>\n\n{calls()}"
    assert join_parts(part for character in text for part in parser.add(5, character)) == WHOLE


def parameter(name, string, value):
    attribute = "" if string is None else f' string="{string}"'
    return f'<｜DSML｜ parameter name="{name}"{attribute}>{value}</｜DSML｜ parameter>\n'


PROPERTIES = {"city": {"type": "string"}, "days": {"anyOf": [{"$ref": "#/$defs/Days"}, {"type": "null"}]}, "any": {}}
WEATHER = replace(THINKING, schemas={"f": {"properties": PROPERTIES, "$defs": {"Days": {"type": "integer"}}}})


@pytest.mark.parametrize(
    ("body", "meant"),
    [
        ("", {}),
        ('{"city": "Oslo"}\n', {"city": "Oslo"}),
        ('```json\n{"arguments": {"city": "<b>\n"}}\n```', {"city": "<b>\n"}),
        (parameter("days", "false", "2") + '{"city": "Oslo"}', {"days": 2, "city": "Oslo"}),
        ("Oslo", {"arguments": "Oslo"}),
        ('{"name": "f", "arguments": {"city": "Oslo"}}', {"city": "Oslo"}),
        (json.dumps({"name": "f", "arguments": '{"city": "Oslo"}'}), {"city": "Oslo"}),
        ('{"name": "Ann", "city": "Oslo"}', {"name": "Ann", "city": "Oslo"}),
        (parameter("arguments", "false", json.dumps('{"city": "Oslo"}')), {"city": "Oslo"}),
        (parameter("days", "false", '"5"') + parameter("any", "false", '"5"'), {"days": 5, "any": "5"}),
        (parameter("any", "false", "```json\n[1]\n```"), {"any": [1]}),
        (parameter("city", "false", '```json\n"a"\n```'), {"city": '```json\n"a"\n```'}),
        (parameter("city", "false", "Oslo"), {"city": "Oslo"}),
        (parameter("city", "false", '"Oslo"'), {"city": "Oslo"}),
        (parameter("city", "false", "90210"), {"city": "90210"}),
        (parameter("city", "false", ""), {"city": ""}),
        (parameter("city", "true", ' "a"\\\n</think>\x01\n'), {"city": ' "a"\\\n</think>\x01\n'}),
        (parameter("city", None, "5") + parameter("days", None, "5"), {"city": "5", "days": 5}),
        (parameter("days", "true", "5") + parameter("any", "true", "5"), {"days": 5, "any": "5"}),
        (parameter("days", "true", "five"), {"days": "five"}),
        (parameter("any", "false", "NaN"), {"any": "NaN"}),
        (parameter("any", "false", "1, 2"), {"any": "1, 2"}),
        (parameter("any", "false", "True"), {"any": True}),
        (parameter("any", "false", str(10**30)), {"any": 10**30}),
        (parameter("any", "false", "{'a': [None, true,]}"), {"any": {"a": [None, True]}}),
        (parameter("any", "false", "[" * 2000), {"any": "[" * 2000}),
        (parameter("a->b c\\", "true", "x"), {"a->b c\\": "x"}),
        (parameter("arguments", "true", '{"city": "Oslo"}'), {"city": "Oslo"}),
        (
            '<｜DSML｜ parameter name="city" string="true">Oslo\n' + parameter("days", "false", "2"),
            {"city": "Oslo", "days": 2},
        ),
        ('<parameter name="city" string="true">Oslo</parameter>\n', {"city": "Oslo"}),
        (parameter("city", "true", "<parameter>a</parameter>"), {"city": "<parameter>a</parameter>"}),
    ],
    ids=lambda value: str(value)[:60],
)
@pytest.mark.parametrize("closing", ["</｜DSML｜ invoke>\n</｜DSML｜ calls>", ""])
def test_arguments_are_the_json_that_the_model_meant(body, meant, closing):
    text = f'</think><｜DSML｜ calls>\n<｜DSML｜ invoke name="f">\n{body}{closing}'
    for token_ids in (ids_of(text), smallest_tokens(text)):
        call, arguments = parts(run(token_ids + ids_of(EOS), WEATHER))
        assert (call.text, json.loads(arguments.text)) == ("f", meant)


def test_every_block_of_calls_counts_and_so_does_the_text_between():
    once = WHOLE[2:]
    assert parts(run(ids_of(f"</think>{calls()}\n\n{calls()}\n{EOS}"))) == once * 2
    reply = parts(run(ids_of(f"</think>One.\n\n{calls()}\nTwo.\n\n{calls()}{EOS}")))
    assert reply == [("text", "One."), *once, ("text", "\nTwo."), *once]
    empty = '<｜DSML｜ invoke name="f"/>'
    assert parts(run(ids_of(f"</think>{empty}{empty}{EOS}"))) == [("call", "f"), ("arguments", "{}")] * 2


def test_a_cut_call_finishes_with_length():
    token_ids = ids_of(CALLING)[:-1]
    assert {run(token_ids[:count], step=1000)[-1].finish_reason.kind for count in range(1, len(token_ids))} == {
        "length"
    }


def test_arguments_arrive_as_they_are_written():
    token_ids = ids_of("</think>" + calls().replace("make", "x y " * 200) + EOS)
    pieces = [part.text for update in run(token_ids) for part in update.parts if part.kind == "arguments"]
    assert len(pieces) > 400 and max(map(len, pieces[:400])) < 20


@pytest.mark.parametrize("step", [1, 3, 100])
@pytest.mark.parametrize("stop", [{"stop": "END"}, {"stop_regex": "EN+D"}])
def test_stops_apply_to_the_answer_alone(step, stop):
    token_ids = ids_of("a END b</think>c END d" + EOS)
    updates = run(token_ids, step=step, **stop)
    assert (parts(updates), updates[-1].finish_reason.kind) == ([("reasoning", "a END b"), ("text", "c ")], "stop")
    assert updates[-1].num_reasoning_tokens == len(ids_of("a END b</think>"))
    assert parts(run(token_ids, None, step, **stop)) == [("text", "a ")]


def test_stops_leave_calls_whole():
    whole = parts(run(ids_of(CALLING)))
    assert parts(run(ids_of(CALLING), stop=["make", "\n\n", "Building. And"])) == whole and len(whole) == 6


def test_a_single_call_ends_at_the_second():
    updates = run(ids_of(CALLING), replace(THINKING, single_call=True))
    assert parts(updates) == parts(run(ids_of(CALLING)))[:4]
    assert updates[-1].finish_reason.kind == "stop" and updates[-1].finish_reason.has_calls


def test_the_model_may_open_its_own_thought():
    either = replace(THINKING, start="either")
    assert parts(run(ids_of(f"<think>\nHm</think>\n\nSo{EOS}"), either)) == [("reasoning", "Hm"), ("text", "So")]
    assert parts(run(ids_of(f"So <think>{EOS}"), either)) == [("text", "So <think>")]


def test_markup_is_read_even_if_its_tokens_are_special(monkeypatch):
    whole = parts(run(ids_of(CALLING)))
    monkeypatch.setattr(CODEC, "special_ids", set(CODEC.tokenizer.get_added_tokens_decoder()))
    assert parts(run(ids_of(CALLING))) == whole


@pytest.mark.parametrize("parser_config", [None, THINKING])
def test_single_bytes_join_to_the_text(parser_config):
    text = "a漢😀 é字👍🏽z"
    for step in range(1, 7):
        assert [part.text for part in parts(run([BYTE_IDS[byte] for byte in text.encode()], parser_config, step))] == [
            text
        ]


@pytest.mark.parametrize("parser_config", [None, THINKING])
@pytest.mark.parametrize("byte", [0x80, 0xF0])
def test_invalid_bytes_stream_in_linear_time(parser_config, byte):
    started = time.process_time()
    updates = run([BYTE_IDS[byte]] * 8000, parser_config)
    assert time.process_time() - started < 2
    assert parts(updates)[0].text == "\ufffd" * 8000
    assert all(update.reply_parts() for update in updates[1:])


if __name__ == "__main__":
    run_tests(__file__)
