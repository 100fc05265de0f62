"""The Responses API's kinds of tools, each shown to the model as a function, in the way of DeepSeek's API."""

import itertools
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from finback.entrypoints.replies import Json
from finback.errors import RequestError
from finback.tokenizer.conversation import SEPARATOR, Call
from finback.tokenizer.deepseek import ENCODINGS, V41, patch_tool
from finback.tokenizer.fields import read_value

SEARCH = "tool_search"
# Coding agents offer these whatever the server. Without them the model only has a tool less.
HOSTED = ("web_search", "image_generation")
FREE_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}

Name = Annotated[str, Meta(min_length=1)]


class Format(Struct, frozen=True):
    syntax: str = ""
    definition: str = ""


class Tool(Struct, frozen=True):
    name: Name = SEARCH
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: Format | None = None
    tools: list[dict[str, Any]] = []


class Target(NamedTuple):
    """What the client calls a function of the prompt."""

    kind: Literal["function", "custom", "tool_search"]
    name: str
    namespace: str | None = None


class Toolbox:
    def __init__(self, family: str) -> None:
        self._family = family
        self._targets: dict[str, Target] = {}
        self._names: dict[tuple[str | None, str], str] = {}

    def declare(self, field: str, tools: list[Json]) -> list[Json]:
        """Returns them as a chat's tools."""
        for tool in tools:
            if tool.get("type") == "function" and isinstance(name := tool.get("name"), str):
                self.name_of(None, name)  # so that no namespace's member takes it
        functions = [function for tool in tools for function in self._functions(field, tool, None)]
        return [{"type": "function", "function": function} for function in functions]

    def name_of(self, namespace: str | None, name: str) -> str:
        """In the prompt."""
        if (namespace, name) not in self._names:
            base = self._joined(namespace, name) if namespace else name
            spellings = (f"{base}_{number}" if number else base for number in itertools.count())
            free = self._names[namespace, name] = next(one for one in spellings if one not in self._targets)
            self._targets[free] = Target("function", name, namespace)
        return self._names[namespace, name]

    def target(self, name: str) -> Target:
        return self._targets.get(name, Target("function", name))

    def _joined(self, namespace: str, name: str) -> str:
        has_gap = namespace.endswith("_") or name.startswith("_")
        return namespace + ("::" if self._family == V41 else "" if has_gap else "__") + name

    def _functions(self, field: str, given: Json, namespace: Tool | None) -> list[Json]:
        kind = given.get("type")
        if is_hosted(given) or (kind == SEARCH and given.get("execution") != "client"):
            return []
        if kind not in ("function", "custom", SEARCH, "namespace") or (namespace and kind == "namespace"):
            raise RequestError(field, f"finback does not support {kind} tools{' in a namespace' * bool(namespace)}")
        if kind != SEARCH and "name" not in given:
            raise RequestError(field, f"a {kind} tool needs a name")
        tool = read_value(field, given, Tool)
        if kind == "namespace":
            return [function for member in tool.tools for function in self._functions(field, member, tool)]
        name = self.name_of(namespace.name if namespace else None, tool.name)
        self._targets[name] = self._targets[name]._replace(kind=kind)
        own = {key: value for key, value in given.items() if key in ("name", "description", "parameters", "strict")}
        function = {"name": name} | (self._custom(tool) if kind == "custom" else own) | {"name": name}
        if namespace and namespace.description and self._family == V41:
            function["description"] = f"{namespace.description}\n{function.get('description') or ''}"
        return [function]

    def _custom(self, tool: Tool) -> Json:
        if tool.name == "apply_patch" and self._family in ENCODINGS:
            return patch_tool(self._family)
        form = tool.format or Format()
        grammar = form.definition and f"`input` must match this {form.syntax} grammar:\n{form.definition}"
        return {"description": SEPARATOR.join(filter(None, [tool.description, grammar])), "parameters": FREE_INPUT}


def is_hosted(tool: Json) -> bool:
    return str(tool.get("type")).startswith(HOSTED)


def search_result(tools: list[Json]) -> str:
    """For tools that `Toolbox.declare` has taken."""
    listed = []
    for tool in tools:
        if tool["type"] == "namespace":
            namespace = {"name": tool["name"], "description": tool.get("description") or ""}
            listed += [_listed(member) | {"namespace": namespace} for member in tool.get("tools", ())]
        else:
            listed.append(_listed(tool))
    return msgspec.json.encode(listed).decode()


def _listed(tool: Json) -> Json:
    details = ("description", "parameters", "strict") if tool["type"] == "function" else ()
    return {key: tool.get(key) for key in ("type", "name", *details)}


def custom_input(arguments: str) -> str:
    """The text in a custom tool's arguments, which the token limit may have cut, or the model have named otherwise."""
    for ending in ("", "}", '"}'):
        if (values := Call("", "", arguments + ending).parameters()) != {"arguments": arguments + ending}:
            value = values.get("input", next(iter(values.values()), "") if len(values) < 2 else values)
            return value if isinstance(value, str) else msgspec.json.encode(value).decode()
    return arguments
