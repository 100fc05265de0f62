"""Outputs and conversations in DeepSeek's formats."""

from pathlib import Path

from finback.tokenizer.codec import Codec
from support import parrot
from support.server import TINY_V41

CODEC = Codec(Path(TINY_V41))
EOS = "<｜end▁of▁sentence｜>"

SHELL = {"name": "shell", "description": "Runs é", "parameters": {"type": "object", "required": ["command"]}}
TOOLS = [{"type": "function", "function": SHELL}]
ARGUMENTS = [{"command": "make 2>&1", "env": {"A": [1, None]}}, {"command": 'ls temp "漢"\n'}]


def calls(block=" calls", gap=" "):
    """Two calls with `ARGUMENTS`, by default as V4.1 writes them. Without `block` they have no wrapper."""

    def tag(name, attributes, body):
        return f"<｜DSML｜{name}{attributes}>{body}</｜DSML｜{name}>"

    def parameter(name, is_string, value):
        return tag(gap + "parameter", f' name="{name}" string="{is_string}"', value) + "\n"

    first = parameter("command", "true", "make 2>&1") + parameter("env", "false", '{"A": [1, null]}')
    second = parameter("command", "true", ARGUMENTS[1]["command"])
    invokes = "\n".join(tag(gap + "invoke", ' name="shell"', "\n" + body) for body in (first, second))
    return tag(block, "", f"\n{invokes}\n") if block else invokes


CALLING = f"I should build.</think>Building.\n\n{calls()}{EOS}"


def ids_of(text):
    return CODEC.encode([text], add_special_tokens=False)[0]


def spelled(text):
    """The ids of `text` without any added token."""
    return [token_id for character in text for token_id in ids_of(character)]


def saying(text):
    """The fields with which the parrot's output is `text`."""
    return parrot.say(ids_of(text))
