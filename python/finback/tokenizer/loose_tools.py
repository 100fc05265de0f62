"""Simpler schemas for the tools that are not strict, which must never fail a request."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from finback.tokenizer.conversation import Chat
from finback.tokenizer.schemas import Schema, follow

JSON_TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")


def loosened(chat: Chat) -> Iterator[Chat]:
    """The chat, then versions whose forced call is ever easier to enforce. Strict tools stay as they are."""
    yield chat
    if chat.must_call and not all(tool.get("strict") for tool in chat.tools):
        for simplify in (_outline, _anything):
            tools = [
                tool if tool.get("strict") else tool | {"parameters": simplify(tool.get("parameters") or {})}
                for tool in chat.tools
            ]
            yield replace(chat, tools=tools)


def _outline(root: Schema) -> Schema:
    """The parameters' names and types, and which of them are required."""
    schema = follow(root, root)
    if not isinstance(schema, dict) or not isinstance(properties := schema.get("properties"), dict):
        return _anything(root)
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    return {
        "properties": {name: _kind(follow(value, root)) for name, value in properties.items()},
        "required": [name for name in required if isinstance(name, str)],
    }


def _kind(schema: Any) -> Schema:
    return {"type": schema["type"]} if isinstance(schema, dict) and schema.get("type") in JSON_TYPES else {}


def _anything(root: Schema) -> Schema:
    return {"additionalProperties": True}
