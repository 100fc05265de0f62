"""Chats become the prompts that DeepSeek's models were trained on, and what they quote stays text."""

import json
import shutil
from pathlib import Path

import pytest

from finback.config import resolve_config
from finback.entrypoints.chat import to_chat
from finback.errors import RequestError
from finback.tokenizer.chat import load_chat_encoder
from finback.tokenizer.codec import Codec
from finback.tokenizer.deepseek_v32 import TOOL_GUIDE
from support.chats import ARGUMENTS, CODEC, EOS, SHELL, TOOLS, calls, ids_of
from support.dialogues import ENCODERS
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41

register_cpu_ci(est_time=5)

pytest.importorskip("deepseek_recipe")

HELLO = [{"role": "user", "content": "Hello"}]
START = "<｜begin▁of▁sentence｜>"


def history(text=""):
    tool_calls = [
        {"id": id_, "type": "function", "function": {"name": "shell", "arguments": json.dumps(arguments | extra)}}
        for id_, arguments, extra in zip("ab", ARGUMENTS, [{}, {text: text} if text else {}], strict=True)
    ]
    return [
        {"role": "system", "content": f"Be brief{text}"},
        {"role": "user", "content": f"Hi{text}"},
        {"role": "assistant", "content": f"Hello{text}", "reasoning_content": "Old"},
        {"role": "user", "content": [{"type": "text", "text": "Build"}, {"type": "text", "text": "it"}]},
        {"role": "assistant", "content": "Yes", "reasoning_content": f"New{text}", "tool_calls": tool_calls},
        {"role": "tool", "tool_call_id": "b", "content": f"two{text}"},
        {"role": "tool", "tool_call_id": "a", "content": "one"},
    ]


def encode(encoder, defaults=None, **body):
    return encoder.encode(to_chat(body, defaults or {}))


@pytest.mark.parametrize("thinking", [False, True])
def test_v32_prompt(thinking):
    thought, last = ("<think>New</think>", "<think>") if thinking else ("</think>", "</think>")
    expected = (
        f"{START}Be brief\n\n{TOOL_GUIDE}<functions>\n{json.dumps(SHELL, ensure_ascii=False)}\n</functions>\n"
        f"<｜User｜>Hi<｜Assistant｜></think>Hello{EOS}<｜User｜>Build\n\nit<｜Assistant｜>{thought}Yes\n\n"
        f"{calls('function_calls', '')}{EOS}"
        f"\n\n<function_results>\n<result>one</result>\n<result>two</result>\n</function_results>\n\n{last}"
    )
    assert encode(ENCODERS["v32"], messages=history(), tools=TOOLS, thinking=thinking).input_ids == ids_of(expected)


def test_v32_needs_a_result_for_each_call():
    with pytest.raises(RequestError, match="1 tool results follow 2 calls"):
        encode(ENCODERS["v32"], messages=history()[:-1])


@pytest.mark.parametrize("family", ENCODERS)
def test_quoted_control_tokens_stay_text(family):
    """In the assistant's own words, DeepSeek's library restores the tokens that point into an image, from id 1015."""
    added = CODEC.tokenizer.get_added_tokens_decoder()
    quoted = "".join(token.content for id_, token in added.items() if id_ < 1015) + "｜DSML｜DSML｜"
    pointing = "".join(token.content for id_, token in added.items() if id_ >= 1015)

    def ids(text, question):
        tools, messages = [{"function": SHELL | {"description": text}}], history(text)
        messages[3]["content"] = question
        return encode(ENCODERS[family], messages=messages, tools=tools, thinking=True).input_ids

    quoting, plain = ids(quoted, pointing), ids("PLAIN", "QUESTION")
    assert [id_ for id_ in quoting if id_ in added] == [id_ for id_ in plain if id_ in added]
    assert CODEC.decode(quoting) == CODEC.decode(plain).replace("PLAIN", quoted).replace("QUESTION", pointing)


@pytest.mark.parametrize("family", ENCODERS)
@pytest.mark.parametrize(
    ("last", "ending", "start"),
    [
        ({"content": "So", "reasoning_content": "Hm"}, "<think>Hm</think>So", None),
        ({"reasoning_content": "Hm"}, "<think>Hm", "more_reasoning"),
        ({"content": ""}, "<think>", "reasoning"),
    ],
)
def test_a_continued_message_is_read_from_where_it_ends(family, last, ending, start):
    messages = [*HELLO, {"role": "assistant", **last}]
    prompt = encode(ENCODERS[family], messages=messages, thinking=True, continue_final_message=True)
    assert CODEC.decode(prompt.input_ids).endswith(f"Hello<｜Assistant｜>{ending}")
    assert (prompt.parser_config and prompt.parser_config.start) == start


@pytest.mark.parametrize(
    ("defaults", "fields", "thinks"),
    [
        ({}, {}, False),
        ({}, {"thinking": {"type": "enabled"}}, True),
        ({}, {"chat_template_kwargs": {"enable_thinking": True}}, True),
        ({}, {"chat_template_kwargs": {"reasoning_effort": "low"}}, True),
        ({}, {"reasoning_effort": "high", "chat_template_kwargs": {"thinking": False}}, False),
        ({}, {"reasoning": {"effort": "minimal"}}, True),
        ({}, {"reasoning": {"enabled": True}}, True),
        ({"thinking": True}, {"reasoning": {"effort": "none"}}, False),
        ({"thinking": True}, {"reasoning_effort": "off"}, False),
        ({"thinking": True}, {}, True),
        ({"thinking": True}, {"reasoning_effort": "none"}, False),
        ({"thinking": True}, {"chat_template_kwargs": {"enable_thinking": False}}, False),
        ({"thinking": False}, {"reasoning_effort": "low"}, True),
    ],
)
def test_who_decides_on_thinking(defaults, fields, thinks):
    prompt = encode(ENCODERS["v41"], defaults, messages=HELLO, **fields)
    assert CODEC.token_text(prompt.input_ids[-1]) == ("<think>" if thinks else "</think>")


def test_tool_choice_none_hides_the_tools():
    assert encode(ENCODERS["v41"], messages=HELLO, tools=TOOLS, tool_choice="none") == encode(
        ENCODERS["v41"], messages=HELLO
    )


@pytest.mark.parametrize("place", ["chat_template.jinja", "tokenizer_config.json"])
def test_a_template_in_the_models_folder_is_not_used(place, tmp_path):
    shutil.copy(Path(TINY_V41, "tokenizer.json"), tmp_path)
    (tmp_path / place).write_text('{"chat_template": "{{ messages }}"}')
    encoder = load_chat_encoder(resolve_config(model_path=TINY_V41), Codec(tmp_path))
    for fields in ({}, {"reasoning_effort": "none"}):
        assert encode(encoder, messages=HELLO, **fields).input_ids == ids_of(
            f"{START}<｜User｜>Hello<｜Assistant｜></think>"
        )


def test_a_template_is_read_as_its_text_suggests(tmp_path):
    def encoder(source):
        (tmp_path / "mine").write_text("{% set _ = messages %}" + source)
        return load_chat_encoder(resolve_config(model_path=TINY_V41, chat_template=tmp_path / "mine"), CODEC)

    assert encode(encoder("{# </think> #}<think>\n"), messages=HELLO).parser_config.start == "reasoning"
    assert encode(encoder("{# </think> #}A:"), messages=HELLO).parser_config.start == "either"
    assert encode(encoder("A:</think>"), messages=HELLO).parser_config is None
    source = "{# ｜DSML｜ #}{{ tools[0].function.name }} {{ messages[4].tool_calls[0].function.arguments.command }}"
    prompt = encode(encoder(source), messages=history(), tools=TOOLS)
    assert (CODEC.decode(prompt.input_ids), prompt.parser_config.has_tools) == ("shell make 2>&1", True)
    with pytest.raises(RequestError, match="tool-call-parser"):
        encode(encoder("A:"), messages=HELLO, tools=TOOLS)


def test_a_template_gets_the_format_and_need_not_know_the_level_none(tmp_path):
    refusal = "{% if reasoning_effort is defined %}{{ raise_exception('no') }}{% endif %}"
    (tmp_path / "mine").write_text(refusal + "{{ messages[0].response_format | tojson }} {{ thinking }}")
    encoder = load_chat_encoder(resolve_config(model_path=TINY_V41, chat_template=tmp_path / "mine"), CODEC)
    prompt = encode(encoder, messages=HELLO, reasoning_effort="none", response_format={"type": "json_object"})
    assert CODEC.decode(prompt.input_ids) == '{"type": "json_object"} False'


def test_history_may_come_in_the_forms_that_sglang_takes():
    loose = history()
    loose[4]["reasoning"] = loose[4].pop("reasoning_content")
    for call in loose[4]["tool_calls"]:
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    loose[0] |= {"role": "System", "tools": TOOLS}
    loose[2] = {
        "role": "assistant",
        "content": [{"type": "thinking", "thinking": "Old"}, {"type": "text", "text": "Hello"}],
    }
    assert encode(ENCODERS["v41"], messages=loose, thinking=True) == encode(
        ENCODERS["v41"], messages=history(), tools=TOOLS, thinking=True
    )


if __name__ == "__main__":
    run_tests(__file__)
