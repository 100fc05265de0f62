"""Translates `json_schema`, `regex`, `ebnf` and `response_format` to llguidance's grammars. Workers compile them."""

import json
from types import ModuleType
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from finback.errors import RequestError, ServingError
from finback.tokenizer.fields import read_fields, read_value
from finback.tokenizer.schemas import normalise

GRAMMAR_FIELDS = ("json_schema", "regex", "ebnf")
MAX_GRAMMAR_CHARACTERS = 2**20
MAX_EBNF_CHARACTERS, MAX_EBNF_RULES = 2**16, 512  # Python translates it, in time that is quadratic in the rules
# These replace a schema's own options, which could turn checks off. Unbounded white space would let a model loop.
JSON_OPTIONS = {"whitespace_pattern": r"[ \t\r\n]{1,40}"}
# The library would otherwise spell out all the text that a grammar forces, however long, in one step.
ENTRY = {"lark_grammar": '%llguidance {"no_forcing": true}\nstart: @whole'}

Grammar = dict[str, Any]  # one of llguidance's `grammars`


class Constraint(NamedTuple):
    field: str  # the one to blame
    grammars: list[Grammar]  # the first may refer to the others by name

    def encode(self) -> str:
        first, *others = self.grammars
        try:
            text = json.dumps({"grammars": [ENTRY, first | {"name": "whole"}, *others]}, separators=(",", ":"))
        except (RecursionError, TypeError, ValueError) as error:
            raise RequestError(self.field, f"is not plain JSON: {error}") from None
        check_size(self.field, text, MAX_GRAMMAR_CHARACTERS)
        return text

    def after_thought(self, end_id: int) -> "Constraint":
        """Leaves the output free until the token that ends its thought."""
        first, *others = self.grammars
        thought = {"lark_grammar": f"start: THOUGHT? <[{end_id}]> @answer\nTHOUGHT: /(?s:.+)/"}
        return Constraint(self.field, [thought, first | {"name": "answer"}, *others])


class GrammarFields(Struct, frozen=True, kw_only=True):
    json_schema: str | dict[str, Any] = ""
    regex: str = ""
    ebnf: str = ""


class NamedSchema(Struct, frozen=True):
    schema: dict[str, Any]


class ResponseFormat(Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Any = None
    schema: Any = None  # SGLang's shorter form


def read_format(given: dict[str, Any]) -> dict[str, Any] | Literal["json_object"] | None:
    """The schema that `response_format` holds, or its wish for any object."""
    form = read_value("response_format", given.get("response_format") or {}, ResponseFormat)
    if form.type == "json_schema":
        return read_value("response_format", form.json_schema or {"schema": form.schema}, NamedSchema).schema
    return None if form.type == "text" else form.type


def read_constraint(given: dict[str, Any]) -> Constraint | None:
    """Takes sampling parameters, or the body of one of OpenAI's routes."""
    fields = read_fields(given, GrammarFields)
    form = read_format(given)
    asked = [name for name in GRAMMAR_FIELDS if given.get(name) not in (None, "")]
    asked += ["response_format"] if form is not None else []
    if not asked:
        return None
    if len(asked) > 1:
        raise RequestError(asked[1], f"cannot be combined with {asked[0]}")
    if fields.regex:
        check_size("regex", fields.regex, MAX_GRAMMAR_CHARACTERS)
        grammar = {"lark_grammar": f"start: /{_library().regex_to_lark(fields.regex, 'dw')}/"}
    elif fields.ebnf:
        grammar = {"lark_grammar": _ebnf_to_lark(fields.ebnf)}
    elif form is not None:
        grammar = json_grammar({"type": "object"} if form == "json_object" else normalise(form))
    else:
        grammar = json_grammar(normalise(_parsed(fields.json_schema)))
    return Constraint(asked[0], [grammar])


def json_grammar(schema: dict[str, Any]) -> Grammar:
    return {"json_schema": schema | {"x-guidance": JSON_OPTIONS}}


def check_size(field: str, text: str, limit: int) -> None:
    if len(text) > limit:
        raise RequestError(field, f"is too large: its grammar has {len(text)} characters, and the limit is {limit}")


def _parsed(schema: str | dict[str, Any]) -> dict[str, Any]:
    if isinstance(schema, dict):
        return schema
    check_size("json_schema", schema, MAX_GRAMMAR_CHARACTERS)
    try:
        parsed = json.loads(schema)
    except (ValueError, RecursionError) as error:
        raise RequestError("json_schema", f"is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise RequestError("json_schema", "must be a JSON object")
    return parsed


def _ebnf_to_lark(text: str) -> str:
    check_size("ebnf", text, MAX_EBNF_CHARACTERS)
    if text.count("::=") > MAX_EBNF_RULES:
        raise RequestError("ebnf", f"has more than {MAX_EBNF_RULES} rules")
    translate = _library().gbnf_to_lark.gbnf_to_lark
    try:
        return translate(text)
    except Exception as error:  # the library raises nothing narrower
        raise RequestError("ebnf", f"is not a GBNF grammar: {str(error)[:300]}") from None


def _library() -> ModuleType:
    try:
        import llguidance.gbnf_to_lark
    except ImportError:
        raise ServingError("grammars need the llguidance package; install it", 501) from None
    return llguidance
