"""Turns the parameters of one DSML call into a JSON object, which is valid however the model wrote them."""

import ast
import json
from typing import Any

import msgspec

Schema = dict[str, Any]

WRAPPERS = ("arguments", "input", "parameters")  # models sometimes put the whole object in a parameter of this name
JSON_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
MAX_SCHEMAS = 64  # that are visited to find a parameter's types


class Arguments:
    """Each method returns the next stretch of the JSON text. Strings stream; other values wait until they are whole."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._properties: Schema = {}
        for case in _cases(schema, schema):
            self._properties |= case["properties"] if isinstance(case.get("properties"), dict) else {}
        self._separator = "{"
        self._name: str | None = None  # of the open parameter
        self._is_marked_string = self._streams = False
        self._value: list[str] = []
        self._outside: list[str] = []  # what stands between the parameters

    @property
    def is_in_value(self) -> bool:
        return self._name is not None

    def open_value(self, name: str, string: str | None) -> str:
        """`string` is the tag's attribute of that name."""
        self._name, self._is_marked_string = name, string == "true"
        types = self._types(name)
        is_text = (not types or "string" in types) if self._is_marked_string else not string and types == {"string"}
        self._streams = is_text and not self._is_wrapper(name)
        return self._member(name, '"') if self._streams else ""

    def add(self, text: str) -> str:
        if self._streams:
            return _dump(text)[1:-1]
        (self._value if self.is_in_value else self._outside).append(text)
        return ""

    def close_value(self) -> str:
        name, text, streamed = self._name, "".join(self._value), self._streams
        self._name, self._value, self._streams = None, [], False
        if name is None or streamed:
            return '"' * streamed
        if self._is_wrapper(name) and (members := _members(text)) is not None:
            return self._spread(members)
        return self._member(name, self._typed(name, text, self._is_marked_string))

    def close(self) -> str:
        ending, text = self.close_value(), "".join(self._outside).strip()
        if (members := _members(text)) is not None:
            ending += self._spread(members)
        elif text and self._separator == "{":
            name = next(iter(self._properties)) if len(self._properties) == 1 else WRAPPERS[0]
            ending += self._member(name, self._typed(name, text, is_marked_string=True))
        return ending + ("{}" if self._separator == "{" else "}")

    def cut(self) -> str:
        """What was held back, as it was written: a call that the token limit cut must not pass for a whole one."""
        if self._name is None:
            return "".join(self._outside).strip() if self._separator == "{" else ""
        return "" if self._streams else self._member(self._name, "".join(self._value))

    def _member(self, name: str, value: str) -> str:
        separator, self._separator = self._separator, ", "
        return f"{separator}{_dump(name)}: {value}"

    def _spread(self, members: dict[str, str]) -> str:
        # Some write the whole call, name and all, as other models' formats have it.
        own = [name for name in members if name != "name" or name in self._properties]
        if len(own) == 1 and self._is_wrapper(own[0]) and (inner := _members(members[own[0]])) is not None:
            members = inner
        return "".join(self._member(name, value) for name, value in members.items())

    def _is_wrapper(self, name: str) -> bool:
        return name in WRAPPERS and bool(self._properties) and name not in self._properties

    def _typed(self, name: str, text: str, is_marked_string: bool) -> str:
        """The schema decides between a string and another type. Where it allows both or neither, the tag does."""
        if (written := _as_json(text)) is None:
            return _dump(text)
        types, kind = self._types(name), _type_of(msgspec.json.decode(written))
        if kind != "string" and _fits(kind, types):
            return written
        inner = _as_json(msgspec.json.decode(written)) if kind == "string" and "string" not in types else None
        if inner and _fits(_type_of(msgspec.json.decode(inner)), types):  # it was encoded twice
            return inner
        return _dump(text) if is_marked_string or ("string" in types and kind not in ("string", "null")) else written

    def _types(self, name: str) -> set[str]:
        """Empty if the schema does not say."""
        types: set[str] = set()
        for case in _cases(self._properties.get(name), self._schema):
            named, values = case.get("type", []), [case["const"]] if "const" in case else case.get("enum")
            types |= {kind for kind in (named if isinstance(named, list) else [named]) if isinstance(kind, str)}
            types |= set(map(_type_of, values)) if isinstance(values, list) else set()
        return types


def _cases(schema: Any, root: Schema) -> list[Schema]:
    """A schema, with those that it refers to or combines. It comes from a client, and may have any shape."""
    cases = [schema] if isinstance(schema, dict) else []
    for case in cases:
        inner = [one for key in ("anyOf", "oneOf", "allOf") if isinstance(case.get(key), list) for one in case[key]]
        if isinstance(path := case.get("$ref"), str):
            target: Any = root
            for step in path.split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            inner.append(target)
        cases += [one for one in inner if isinstance(one, dict)][: MAX_SCHEMAS - len(cases)]
    return cases


def _type_of(value: Any) -> str:
    return JSON_TYPES.get(type(value), "object")


def _fits(kind: str, types: set[str]) -> bool:
    return kind in types or (kind == "integer" and "number" in types)


def _members(text: str) -> dict[str, str] | None:
    """The names and JSON texts in an object, or nothing for any other text."""
    if (written := _as_json(text) or "").startswith('"'):  # it may have been encoded twice
        written = _as_json(msgspec.json.decode(written)) or ""
    if not written.startswith("{"):
        return None
    members = msgspec.json.decode(written, type=dict[str, msgspec.Raw])
    return {name: bytes(value).decode() for name, value in members.items()}


def _as_json(text: str) -> str | None:
    """The text itself if it is JSON, the JSON that it nearly is, or nothing."""
    text = text.strip()
    if text.startswith("```") and (fenced := text.strip("`").removeprefix("json").strip()).startswith(("[", "{")):
        text = fenced
    for mend in (str, _with_raw_newlines, _from_python):
        try:
            msgspec.json.decode(written := mend(text))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return written
    return None


def _with_raw_newlines(text: str) -> str:
    return _dump(json.loads(text, strict=False))


def _from_python(text: str) -> str:
    """Single quotes, trailing commas and `True`."""
    if text not in CONSTANTS and not text.startswith(("[", "{")):
        raise ValueError(text)
    return _dump(ast.literal_eval(_Constants().visit(ast.parse(text, mode="eval"))))


class _Constants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(CONSTANTS[node.id]) if node.id in CONSTANTS else node


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
