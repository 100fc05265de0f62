"""Reduces the top of a tool's schema to plain objects, since a call writes each parameter by itself."""

from typing import Any

from finback.errors import RequestError
from finback.tokenizer.schemas import Schema, follow

PLAIN = {"properties", "required", "additionalProperties"}
# The other keywords that can forbid an object.
INTRICATE = {"$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const", "patternProperties"}
INTRICATE |= {"propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"}
INTRICATE |= {"dependencies", "dependentRequired", "dependentSchemas"}
MAX_STEPS, MAX_MERGED = 256, 64  # they bound the work


def argument_forms(tool_name: str, root: Schema) -> list[Schema]:
    """Schemas with `PLAIN` keywords only. Arguments that meet one of them meet `root`, which is normalised."""
    forms: list[Schema] = []
    pending: list[Any] = [root]
    num_merged = 0
    for _ in range(MAX_STEPS):
        rules = _rules(tool_name, pending.pop(), root)
        if rules.keys() <= PLAIN:
            forms.append(rules)
        elif isinstance(cases := rules.pop("anyOf", None), list) and cases:
            pending += [{"allOf": [rules, case]} if rules else case for case in reversed(cases)]
        elif cases is None and isinstance(parts := rules.pop("allOf", None), list):
            if (num_merged := num_merged + len(parts)) > MAX_MERGED:
                break
            pending.append(_merge(tool_name, [rules, *(_rules(tool_name, part, root) for part in parts)]))
        elif cases is None and "$ref" in rules and len(rules) > 1:
            pending.append({"allOf": [{"$ref": rules.pop("$ref")}, rules]})
        else:
            keyword = min(rules.keys() - PLAIN, default="this combination")
            raise RequestError("tools", f"{keyword} cannot be enforced at the top of {tool_name}'s parameters")
        if not pending:
            return forms
    raise RequestError("tools", f"the parameters of {tool_name} have too many parts")


def _rules(tool_name: str, schema: Any, root: Schema) -> Schema:
    """What it says of an object, with a bare reference followed."""
    return _own_rules(tool_name, follow(_own_rules(tool_name, schema), root))


def _own_rules(tool_name: str, schema: Any) -> Schema:
    if isinstance(schema, dict):
        kind, required = schema.get("type", "object"), schema.get("required", [])
        is_named = isinstance(required, list) and all(isinstance(name, str) for name in required)
        is_object = kind == "object" or (isinstance(kind, list) and "object" in kind)
        if is_object and is_named and isinstance(schema.get("properties", {}), dict):
            return {key: schema[key] for key in PLAIN | INTRICATE if key in schema}
    raise RequestError("tools", f"the parameters of {tool_name} must be the schema of an object")


def _merge(tool_name: str, parts: list[Schema]) -> Schema:
    """One schema for what meets them all."""
    merged: Schema = {}
    for part in parts:
        if shared := (merged.keys() & part.keys()) - PLAIN:
            raise RequestError(
                "tools", f"{min(shared)} cannot be enforced twice at the top of {tool_name}'s parameters"
            )
        merged |= {key: value for key, value in part.items() if key not in PLAIN}
    merged["required"] = list(dict.fromkeys(name for part in parts for name in part.get("required", ())))
    names = [name for part in parts for name in part.get("properties", ())] + merged["required"]
    merged["properties"] = {
        name: _all_of([_of_property(part, name) for part in parts]) for name in dict.fromkeys(names)
    }
    if others := [part["additionalProperties"] for part in parts if "additionalProperties" in part]:
        merged["additionalProperties"] = _all_of(others)
    return merged


def _of_property(schema: Schema, name: str) -> Any:
    return schema.get("properties", {}).get(name, schema.get("additionalProperties", True))


def _all_of(schemas: list[Any]) -> Any:
    rules = [schema for schema in schemas if schema not in (True, {})]
    return False if False in rules else {"allOf": rules} if len(rules) > 1 else rules[0] if rules else True
