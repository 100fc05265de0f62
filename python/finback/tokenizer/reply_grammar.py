"""The grammar of a whole chat reply: a free thought, then an answer or DSML tool calls.

The end of the thought is part of the grammar, so nothing has to watch for it, wherever in a run of drafts it falls.
"""

import json
from typing import Any, NamedTuple

from finback.config import Config
from finback.errors import RequestError
from finback.tokenizer.codec import Codec
from finback.tokenizer.conversation import DSML, THINK_END, THINK_START, Chat, ParserConfig
from finback.tokenizer.grammars import MAX_GRAMMAR_CHARACTERS, Constraint, Grammar, json_grammar
from finback.tokenizer.schemas import ANNOTATIONS, DEFINITIONS, Schema, normalise
from finback.tokenizer.tool_schemas import argument_forms

# Text may spell markup out of smaller tokens, since the output parser goes by token ids too.
LEXEMES = r"""TEXT: /(?s:.*)/
TEXT_THEN_OPEN: TEXT "<"
TEXT_THEN_CLOSE: TEXT "</"
NAME: /[^"<>\n]+/"""
NOTES = {*ANNOTATIONS, "$schema", *DEFINITIONS}
MAX_UNION_DEPTH = 3


class Tags(NamedTuple):
    calls: str
    invoke: str = "invoke"
    parameter: str = "parameter"


TAGS = {
    "deepseekv41": Tags(" calls", " invoke", " parameter"),
    "deepseekv4": Tags("tool_calls"),
    "deepseekv32": Tags("function_calls"),
}


def constrain_reply(
    answer: Constraint | None, chat: Chat, parser_config: ParserConfig | None, config: Config, codec: Codec
) -> Constraint | None:
    holds_calls = chat.must_call or any(tool.get("strict") for tool in chat.tools)
    if parser_config is None or not (answer or holds_calls):
        return answer
    if answer and chat.must_call:
        raise RequestError(answer.field, "cannot be combined with a tool_choice that forces a call")
    rules = _Rules(answer.field if answer else "tools", codec)
    endings = [] if chat.must_call else [rules.refer(answer.grammars[0]) if answer else "TEXT?"]
    if chat.tools:
        opening = '("\\n\\n<" | "<")' if answer or chat.must_call else "TEXT_THEN_OPEN"
        endings.append(f"{opening} {_Calls(rules, _tags(config)).block(chat)}")
    return rules.finish(f"{_thought(rules, parser_config)} ({' | '.join(endings)})")


def _tags(config: Config) -> Tags:
    """DeepSeek's models write their own format whatever the flag says."""
    own = TAGS.get(config.model.family.replace("_", ""))
    return own or TAGS.get(config.tool_call_parser or "", TAGS["deepseekv4"])


def _thought(rules: "_Rules", parser_config: ParserConfig) -> str:
    if parser_config.start == "answer":
        return ""
    rest = f"TEXT? {rules.token(THINK_END)}"
    return f"({rules.token(THINK_START)} {rest})?" if parser_config.start == "either" else rest


class _Rules:
    """A Lark grammar in the making, with the grammars that it refers to."""

    def __init__(self, field: str, codec: Codec) -> None:
        self._field = field
        self._codec = codec
        self._referred: dict[str, Grammar] = {}
        self._num_characters = 0

    def token(self, spelling: str) -> str:
        if (token_id := self._codec.tokenizer.token_to_id(spelling)) is None:
            raise RequestError(self._field, f"cannot be enforced in this chat: the tokenizer has no {spelling} token")
        return f"<[{token_id}]>"

    def refer(self, grammar: Grammar) -> str:
        if (key := Constraint(self._field, [grammar]).encode()) not in self._referred:
            self._referred[key] = grammar | {"name": f"part{len(self._referred)}"}
        self._num_characters += len(key)
        if self._num_characters > 4 * MAX_GRAMMAR_CHARACTERS:  # each parameter repeats its tool's definitions
            raise RequestError(self._field, "is too large for a grammar")
        return f"@{self._referred[key]['name']}"

    def finish(self, start: str) -> Constraint:
        return Constraint(self._field, [{"lark_grammar": f"start: {start}\n{LEXEMES}"}, *self._referred.values()])


class _Calls:
    """Each method returns a Lark expression."""

    def __init__(self, rules: _Rules, tags: Tags) -> None:
        self._rules = rules
        self._tags = tags
        self._dsml = rules.token(DSML)

    def block(self, chat: Chat) -> str:
        """From after its first `<`."""
        tools = [tool for tool in chat.tools if chat.called_tool in ("", tool["name"])]
        calls = " | ".join(self._call(tool, is_checked=chat.must_call or bool(tool.get("strict"))) for tool in tools)
        repeat, tag = "" if chat.single_call or chat.called_tool else "+", self._tags.calls
        return f'{self._tag(tag, ">", newline=True)} ({calls}){repeat} "</" {self._tag(tag, ">")}'

    def _tag(self, name: str, rest: str, *, newline: bool = False) -> str:
        return self._dsml + " " + _literal(name + rest + "\n" * newline)

    def _call(self, tool: dict[str, Any], *, is_checked: bool) -> str:
        schema, tag = tool.get("parameters") or {}, self._tags.invoke
        parameters = self._parameters(tool["name"], schema) if is_checked else self._any_parameters()
        name = _checked_name(tool["name"]) if tool.get("strict") else tool["name"]
        opening = self._tag(tag, f' name="{name}">', newline=True)
        return f'"<" {opening} {parameters} "\\n"? "</" {self._tag(tag, ">", newline=True)}'

    def _parameters(self, tool_name: str, schema: Schema) -> str:
        root = normalise(schema)
        definitions = {key: root[key] for key in DEFINITIONS if key in root}
        _check_references(tool_name, [root])
        forms = [self._form(tool_name, form, definitions) for form in argument_forms(tool_name, root)]
        return f"({' | '.join(filter(None, forms))}){'' if all(forms) else '?'}" if any(forms) else ""

    def _form(self, tool_name: str, schema: Schema, definitions: Schema) -> str:
        """In the schema's order. Parameters that it does not name are left out, unless it names none."""
        properties, required = schema.get("properties", {}), schema.get("required", [])
        others = schema.get("additionalProperties")
        if (others is True or isinstance(others, dict)) and not properties and not required:
            return f"({self._parameter('NAME', {} if others is True else others | definitions)})*"
        needed, parts = dict.fromkeys(required), []
        for name in properties | needed:
            value = properties.get(name, True if others is None else others)
            if value is False and name not in needed:
                continue
            if not isinstance(value := {} if value is True else value, dict):
                raise RequestError("tools", f"the parameter {name} of {tool_name} needs a schema that a value can meet")
            parameter = self._parameter(_literal(_checked_name(name)), value | definitions)
            parts.append(parameter if name in needed else f"({parameter})?")
        return " ".join(parts)

    def _any_parameters(self) -> str:
        return f"({self._parameter('NAME', {})})*"

    def _parameter(self, name: str, schema: Schema) -> str:
        """Any value may be written as JSON. A string may also stand bare, if its schema is simple enough."""
        as_json, as_text = (_literal(f'" string="{flag}">') for flag in ("false", "true"))
        forms = [f'{as_json} {self._rules.refer(json_grammar(schema))} "</"']
        forms += [f"{as_text} {text}" for text in _bare_strings(schema, schema, MAX_UNION_DEPTH)]
        opening, closing = (
            self._tag(self._tags.parameter, ' name="'),
            self._tag(self._tags.parameter, ">", newline=True),
        )
        return f'"<" {opening} {name} ({" | ".join(forms)}) {closing}'


def _bare_strings(schema: Any, root: Schema, depth: int) -> list[str]:
    """Lexemes for strings that surely meet the schema, each with the `</` after it."""
    if not isinstance(schema, dict) or not depth:
        return []
    keywords, kinds = schema.keys() - NOTES, schema.get("type", "string")
    if keywords == {"anyOf"} and isinstance(schema["anyOf"], list):
        return list(dict.fromkeys(text for case in schema["anyOf"] for text in _bare_strings(case, root, depth - 1)))
    if keywords == {"$ref"} and len(path := str(schema["$ref"]).split("/")) == 3:
        definitions = root.get(path[1]) if path[2].isidentifier() else None
        return _bare_strings(definitions.get(path[2]), root, depth - 1) if isinstance(definitions, dict) else []
    if "string" not in (kinds if isinstance(kinds, list) else [kinds]):
        return []
    values = schema.get("enum", [schema.get("const")])
    if keywords - {"type"} in ({"enum"}, {"const"}) and isinstance(values, list):
        return [_literal(f"{value}</") for value in values if isinstance(value, str)]
    return [] if keywords - {"type"} else ["TEXT_THEN_CLOSE"]


def _check_references(tool_name: str, values: list[Any]) -> None:
    """A parameter's schema is compiled alone, so a reference to anything but a definition would change its meaning."""
    allowed = tuple(f"#/{key}/" for key in DEFINITIONS)
    while values:
        value = values.pop()
        if isinstance(value, dict):
            if isinstance(target := value.get("$ref"), str) and not target.startswith(allowed):
                raise RequestError("tools", f"{tool_name} refers to {target}, which cannot be followed")
            values += value.values()
        elif isinstance(value, list):
            values += value


def _checked_name(name: str) -> str:
    if not name or set(name) & set('"<>\n'):
        raise RequestError("tools", f"the name {name!r} cannot be written in a call")
    return name


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
