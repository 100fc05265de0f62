"""Rewrites JSON schemas, as Zod and Pydantic write them, in the keywords that llguidance enforces.

A rewritten schema admits no value that the original forbids. What has no such form is left for llguidance to refuse.
Every reference comes to point at one of the root's definitions, so any part can be compiled alone beside them.
"""

import itertools
import json
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from finback.tokenizer.string_schemas import key_pattern, rewrite_string

Schema = dict[str, Any]

DEFINITIONS = ("$defs", "definitions")
HOLD_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
HOLD_NAMED_SCHEMAS = {"properties", "patternProperties"}
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
MAX_SET_CHOICES = 8  # each subset is spelled out
MAX_BOUND = 2**63 - 1024  # the largest float that llguidance takes
MAX_CHARACTERS = 2**22  # that are read or added in all, which bounds the work


class _TooLargeError(Exception):
    pass


def normalise(schema: Schema) -> Schema:
    """One that is too large, too deep or malformed comes back as it is, to be refused later."""
    try:
        return _Rewriter(schema).run()
    except (_TooLargeError, RecursionError, AttributeError, OverflowError, TypeError, ValueError):
        return schema


def follow(schema: Any, root: Schema) -> Any:
    """Passes through references, and `allOf`s of one schema, that say nothing else."""
    for _ in range(32):
        keywords = schema.keys() - ANNOTATIONS - {"$schema", *DEFINITIONS} if isinstance(schema, dict) else None
        if keywords == {"$ref"} and (target := _target(schema["$ref"], root)) is not None:
            schema = target
        elif keywords == {"allOf"} and isinstance(schema["allOf"], list) and len(schema["allOf"]) == 1:
            (schema,) = schema["allOf"]
        else:
            break
    return schema


def _target(reference: Any, root: Schema) -> Any:
    """`None` unless it is a JSON pointer to something in `root`."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    part: Any = root
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(part, list) and key.isdecimal() and int(key) < len(part):
            part = part[int(key)]
        else:
            part = part.get(key) if isinstance(part, dict) else None
    return part


class _Rewriter:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._room = MAX_CHARACTERS
        self._names: dict[tuple[int, str], str] = {}
        self._defined: list[tuple[Any, str]] = []  # keeps alive the schemas whose ids are in `_names`
        self._has_other_references = False
        self._has_inner_ids = False  # under which a pointer has another root

    def run(self) -> Schema:
        self._charge(self._root)
        rewritten = self._rewrite(self._root)
        definitions = {}
        for schema, tag in self._defined:  # which grows meanwhile
            self._charge(schema)
            is_optional = tag and tag not in schema.get("required", ())
            tagged = schema | {"required": [tag, *schema.get("required", ())]} if is_optional else schema
            definitions[self._names[id(schema), tag]] = self._rewrite(tagged, is_definition=True)
        if self._has_other_references or (self._has_inner_ids and definitions) or not isinstance(rewritten, dict):
            return self._root
        return rewritten | ({"$defs": definitions} if definitions else {})

    def _charge(self, value: Any, times: int = 1) -> None:
        self._room -= times * len(json.dumps(value))
        if self._room < 0:
            raise _TooLargeError

    def _follow(self, schema: Any) -> Any:
        self._charge(target := follow(schema, self._root))
        return target

    def _define(self, schema: Any, tag: str = "") -> Schema:
        """A reference to it, with the property `tag` made a required one."""
        if (key := (id(schema), tag)) not in self._names:
            self._names[key] = f"d{len(self._names)}"
            self._defined.append((schema, tag))
        return {"$ref": f"#/$defs/{self._names[key]}"}

    def _rewrite(self, given: Any, *, is_definition: bool = False) -> Any:
        if isinstance(given, list):
            return [self._rewrite(item) for item in given]
        if not isinstance(given, dict):
            return given
        if given.get("not") in ({}, True):
            return False
        self._has_inner_ids |= given.get("$id", self._root.get("$id")) != self._root.get("$id")
        dropped = {*DEFINITIONS, *(("$schema", "$id") if is_definition else ())}
        schema = {key: value for key, value in given.items() if key not in dropped}
        for key, value in schema.items():
            if key in HOLD_SCHEMAS:
                schema[key] = self._rewrite(value)
            elif key in HOLD_NAMED_SCHEMAS and isinstance(value, dict):
                schema[key] = {name: self._rewrite(part) for name, part in value.items()}
        steps: dict[str, Callable[[Schema, Schema], None]] = {
            "$ref": self._reference,
            "propertyNames": self._keys,
            "oneOf": self._tagged_union,
            "uniqueItems": self._set,
        }
        for key, step in steps.items():
            if key in schema:
                step(schema, given)
        _narrow_bounds(schema)
        schema = rewrite_string(schema)
        return {"anyOf": [schema, {"type": "null"}]} if schema.pop("nullable", None) is True else schema

    def _reference(self, schema: Schema, given: Schema) -> None:
        target = _target(given["$ref"], self._root)
        if isinstance(target, dict | bool):
            schema |= self._define(target)
        else:
            self._has_other_references = True

    def _keys(self, schema: Schema, given: Schema) -> None:
        names, values = self._follow(given["propertyNames"]), given.get("additionalProperties", True)
        if not isinstance(names := {} if names is True else names, dict) or names.get("type", "string") != "string":
            return
        rules = {key: value for key, value in names.items() if key not in (*ANNOTATIONS, "type")}
        if rules and given.keys() & HOLD_NAMED_SCHEMAS:
            return
        if (choices := _choices(rules)) is not None:
            each = self._define(values)
            schema["properties"] = {name: each for name in choices if isinstance(name, str)}
            schema["additionalProperties"] = False
        elif rules:
            if (pattern := key_pattern(rules)) is None:
                return
            schema["patternProperties"], schema["additionalProperties"] = {pattern: self._define(values)}, False
        del schema["propertyNames"]

    def _tagged_union(self, schema: Schema, given: Schema) -> None:
        """Objects that differ in a tag exclude each other, once the tag cannot be left out."""
        cases = [self._follow(case) for case in given["oneOf"]]
        if "anyOf" in given or not cases or not all(isinstance(case, dict) for case in cases):
            return
        leaves = [self._leaves(case) for case in cases]
        for tag in leaves[0][0].get("properties", ()):
            values = [self._tag_values(group, tag) for group in leaves]
            if all(values) and sum(map(len, values)) == len(set().union(*values)):
                del schema["oneOf"]
                schema.pop("discriminator", None)
                schema["anyOf"] = [self._define(case, tag) for case in cases]
                return

    def _leaves(self, case: Schema) -> list[Schema]:
        inner = [self._follow(part) for part in case.get("oneOf", ())]
        return inner if inner and all(isinstance(part, dict) for part in inner) else [case]

    def _tag_values(self, objects: list[Schema], tag: str) -> set[str]:
        """Empty unless each of them holds the tag to some constants."""
        values: set[str] = set()
        for schema in objects:
            self._charge(tag)
            properties = schema.get("properties") if schema.get("type") == "object" else None
            if not isinstance(properties, dict) or not (choices := _choices(self._follow(properties.get(tag)))):
                return set()
            values.update(json.dumps(float(value) if type(value) is int else value) for value in choices)
        return values

    def _set(self, schema: Schema, given: Schema) -> None:
        """Only a set of a few constants has a grammar. They come in the schema's order."""
        choices = _choices(self._follow(given.get("items")))
        if not given["uniqueItems"] or given.get("maxItems") in (0, 1):
            del schema["uniqueItems"]
        elif choices and len(choices) <= MAX_SET_CHOICES and not given.keys() & {"prefixItems", "anyOf"}:
            self._charge(choices, 2 ** len(choices))
            distinct = [value for index, value in enumerate(choices) if value not in choices[:index]]
            sizes = range(given.get("minItems", 0), min(given.get("maxItems", len(distinct)), len(distinct)) + 1)
            subsets = [subset for size in sizes for subset in itertools.combinations(distinct, size)]
            for key in ("uniqueItems", "items", "minItems", "maxItems"):
                schema.pop(key, None)
            schema["anyOf"] = [{"const": list(subset)} for subset in subsets]


def _choices(schema: Any) -> list[Any] | None:
    """The values that it admits, if it only lists them."""
    if not isinstance(schema, dict) or schema.keys() - ANNOTATIONS - {"type"} not in ({"enum"}, {"const"}):
        return None
    values = schema.get("enum", [schema.get("const")])
    return values if isinstance(values, list) else None


def _narrow_bounds(schema: Schema) -> None:
    """Zod gives a float the range of its type."""
    for keys, sign in ((("maximum", "exclusiveMaximum"), 1), (("minimum", "exclusiveMinimum"), -1)):
        for key in keys:
            if isinstance(bound := schema.get(key), int | float) and sign * bound > MAX_BOUND:
                schema[key] = sign * MAX_BOUND
