"""Whether a chat thinks and how hard, from the many fields that can say so."""

from typing import Any, Literal, get_args

from msgspec import Struct

from finback.errors import RequestError
from finback.tokenizer.fields import read_fields, read_value

Json = dict[str, Any]
Level = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Given = bool | str | int | float | None  # a boolean is refused, not taken for 0 or 1

SWITCHES = ("thinking", "enable_thinking")
NO_EFFORT = ("none", "off", "disabled")  # as OpenAI, SGLang and Codex say it


class Thinking(Struct, frozen=True):
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    effort: Given = None


class Reasoning(Struct, frozen=True):
    effort: Given = None
    reasoning_effort: Given = None
    enabled: bool | None = None
    enable: bool | None = None


class ThinkingFields(Struct, frozen=True, kw_only=True):
    chat_template_kwargs: Json = {}
    reasoning_effort: Given = None
    reasoning: Reasoning = Reasoning()
    thinking: bool | Thinking | None = None


def template_variables(body: Json, defaults: Json) -> Json:
    """The request outranks the server's defaults, and within each a switch outranks what the effort implies."""
    variables: Json = {}
    for given in (defaults, _own_variables(read_fields(body, ThinkingFields))):
        layer = {name: value for name, value in given.items() if value is not None}
        votes = [layer[name] for name in SWITCHES if name in layer]
        votes += [layer["reasoning_effort"] not in NO_EFFORT] if "reasoning_effort" in layer else []
        variables |= layer | (dict.fromkeys(SWITCHES, votes[0]) if votes else {})
    return variables


def _own_variables(fields: ThinkingFields) -> Json:
    own, thinking, reasoning = dict(fields.chat_template_kwargs), fields.thinking, fields.reasoning
    efforts = [
        ("reasoning_effort", fields.reasoning_effort),
        ("reasoning", reasoning.reasoning_effort),
        ("reasoning", reasoning.effort),
        ("thinking", thinking.effort if isinstance(thinking, Thinking) else None),
    ]
    for field, effort in efforts:  # the last that is given counts
        if effort is not None:
            own["reasoning_effort"] = read_effort(field, effort)
    if isinstance(thinking, Thinking):
        thinking = thinking.type != "disabled" if thinking.type else own.get("reasoning_effort") != "none"
    switches = [switch for switch in (thinking, reasoning.enabled, reasoning.enable) if switch is not None]
    return own | ({"thinking": switches[0]} if switches else {})


def read_effort(field: str, given: Any) -> str | int:
    """A level, or a number from 1 to 100. As in SGLang, a fraction stands for that share of 100."""
    if given in (*get_args(Level), *NO_EFFORT, "ultra"):  # DeepSeek's API takes that for `max`
        return "none" if given in NO_EFFORT else "max" if given == "ultra" else given
    try:
        number = -1.0 if isinstance(given, bool) else read_value(field, given, float)
    except RequestError:
        number = -1.0
    if 1 <= number <= 100 and number.is_integer():
        return int(number)
    if 0 <= number <= 0.99 and "." in str(given):
        return max(1, round(number * 100))
    raise RequestError(field, f"an effort is {', '.join(get_args(Level))}, 1 to 100, or a fraction up to 0.99")
