"""The formats and patterns of strings, for `schemas`."""

from typing import Any

Schema = dict[str, Any]

_HEX, _OCTET = "[0-9a-f]", "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_UUID = f"^{_HEX}{{8}}-{_HEX}{{4}}-%s{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}$"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_BASE64 = "^([{0}]{{4}})*([{0}]{{2}}==|[{0}]{{3}}=)?$"

LIBRARY_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
# llguidance lacks most of these formats, and applies none to an object's keys.
FORMAT_PATTERNS = {f"uuid{version}": _UUID % version for version in range(1, 9)} | {
    "uuid": _UUID % "[1-8]",
    "date": f"^([0-9]{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)$",
    "ipv4": rf"^({_OCTET}\.){{3}}{_OCTET}$",
    "base64": _BASE64.format("A-Za-z0-9+/"),
    "byte": _BASE64.format("A-Za-z0-9+/"),
    "base64url": _BASE64.format("A-Za-z0-9_-"),
    "jwt": r"^[A-Za-z0-9_-]+\.[A-Za-z0-9_-]+\.[A-Za-z0-9_-]*$",
}
NARROWER_FORMATS = {
    "url": ["uri"],
    "multi-host-uri": ["uri"],
    "name-email": ["email"],
    "ipvanyaddress": ["ipv4", "ipv6"],
}
# Pydantic's and OpenAPI's names for a use of a value, which no JSON Schema validator checks.
NOTED_FORMATS = {
    *("path", "file-path", "directory-path", "binary", "password", "json-string", "regex", "zoneinfo", "fraction"),
    *(f"ip{version}{kind}" for version in ("v4", "v6", "vany") for kind in ("interface", "network")),
    *("color", "phone", "int32", "int64", "float", "double"),
}
# llguidance can intersect patterns but not negate one. These say the same as the look-aheads of Zod's emails.
NEGATIONS = {r"\.": r"^([^.]|$)", r".*\.\.": r"^\.?([^.]+\.)*[^.]*$"}
ZOD_DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
PYDANTIC_DECIMAL = "^(?!^[-+.]*$)"


def rewrite_string(schema: Schema) -> Schema:
    schema = dict(schema)
    parts: list[Schema] = []
    kind, pattern, others = schema.get("format"), schema.get("pattern"), schema.get("allOf", [])
    if isinstance(kind, str) and kind not in LIBRARY_FORMATS:
        has_pattern = pattern or any(isinstance(part, dict) and "pattern" in part for part in others)
        if kind in FORMAT_PATTERNS and not has_pattern:
            parts.append({"pattern": FORMAT_PATTERNS[kind]})
        elif kind in NARROWER_FORMATS:
            parts.append({"anyOf": [{"format": narrower} for narrower in NARROWER_FORMATS[kind]]})
        if parts or has_pattern or kind in NOTED_FORMATS:  # Zod spells out each format of its own as a pattern
            del schema["format"]
    if (kind, pattern) == ("duration", ZOD_DURATION):
        del schema["pattern"]
    elif isinstance(pattern, str) and (patterns := _without_look_aheads(pattern)):
        del schema["pattern"]
        parts += [{"pattern": each} for each in patterns]
    if isinstance(cases := schema.get("anyOf"), list) and any(_has(case, "type", "number") for case in cases):
        schema["anyOf"] = [case for case in cases if not _has(case, "pattern", PYDANTIC_DECIMAL)]
    return schema | {"allOf": [*others, *parts]} if parts else schema


def key_pattern(rules: Schema) -> str | None:
    """One pattern for the strings that meet `rules`, if there is one."""
    if rules.keys() <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    if rules.keys() == {"format"}:
        return "^.*$" if rules["format"] in NOTED_FORMATS else FORMAT_PATTERNS.get(rules["format"])
    return rules["pattern"] if rules.keys() - {"format"} == {"pattern"} else None


def _has(schema: Any, keyword: str, prefix: str) -> bool:
    return isinstance(schema, dict) and isinstance(value := schema.get(keyword), str) and value.startswith(prefix)


def _without_look_aheads(pattern: str) -> list[str]:
    """The patterns that a string must all match, if `pattern` begins with look-aheads that can be taken out."""
    if not pattern.startswith(("^(?=", "^(?!")) or (ends := _group_ends(pattern)) is None:
        return []
    patterns, start = [], 1
    for end in ends:
        if not pattern.startswith(("(?=", "(?!"), start):
            break
        body = pattern[start + 3 : end]
        if pattern[start + 2] == "!" and body not in NEGATIONS:
            return []
        patterns.append(f"^(?:{body})" if pattern[start + 2] == "=" else NEGATIONS[body])
        start = end + 1
    return [*patterns, "^" + pattern[start:]] if patterns and not pattern.startswith(tuple("?*+{"), start) else []


def _group_ends(pattern: str) -> list[int] | None:
    """Where its outermost groups close. `None` if it has alternatives outside them."""
    ends, depth, in_class, characters = [], 0, False, enumerate(pattern)
    for index, character in characters:
        if character == "\\":
            next(characters, None)
        elif in_class or character == "[":
            in_class = character != "]"
        elif character == "|" and not depth:
            return None
        elif character in "()":
            depth += 1 if character == "(" else -1
            ends += [] if depth else [index]
    return ends
