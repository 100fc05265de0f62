"""Translates a request of OpenAI's `/v1/responses` to a chat. No state is stored, so `input` holds every turn."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from finback.entrypoints.chat import Content, ContentPart, as_chat, content_of, text_of
from finback.entrypoints.replies import Json
from finback.entrypoints.responses_tools import SEARCH, Toolbox, is_hosted, search_result
from finback.errors import RequestError
from finback.tokenizer.deepseek import V4
from finback.tokenizer.fields import read_fields

FIELD_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning",
    "response_format": "text",
}
CALLS = ("function_call", "custom_tool_call", "tool_search_call")
RESULTS = ("function_call_output", "custom_tool_call_output")
HOSTED_CALLS = ("web_search_call", "image_generation_call")


class Item(Struct, frozen=True):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] = ""
    input: str = ""
    output: Content | None = None
    execution: str | None = None
    tools: list[dict[str, Any]] = []


class Reasoning(Struct, frozen=True):
    """Chats read the effort. The reply repeats both."""

    effort: Any = None
    summary: str | None = None


class TextOptions(Struct, frozen=True):
    format: dict[str, Any] | None = None


class ResponsesFields(Struct, frozen=True, kw_only=True):
    input: str | Annotated[list[Item], Meta(min_length=1)]
    instructions: str = ""
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    metadata: dict[str, str] = {}


def read_responses(body: Json, family: str) -> tuple[Json, Toolbox]:
    """Returns the request as a chat completion's, and what the names of its functions stand for."""
    fields, toolbox = read_fields(body, ResponsesFields), Toolbox(family)
    tools, history = toolbox.declare("tools", fields.tools), History(toolbox, family)
    for item in [Item(role="user", content=fields.input)] if isinstance(fields.input, str) else fields.input:
        history.add(item)
    head = [{"role": "system", "content": fields.instructions}] if fields.instructions else []
    form = fields.text.format
    translated = {
        "messages": head + history.finish(),
        "tools": tools,
        "tool_choice": _choice(fields.tool_choice, toolbox),
        "response_format": form and {"type": form.get("type"), "json_schema": form},
        "max_tokens": body.get("max_output_tokens"),
    }
    return as_chat(body) | translated, toolbox


def _choice(choice: str | Json, toolbox: Toolbox) -> str | Json:
    if isinstance(choice, str):
        return choice
    if is_hosted(choice):
        return "auto"
    name, namespace = choice.get("name"), choice.get("namespace")
    if choice.get("type") not in ("function", "custom") or not isinstance(name, str):
        raise RequestError("tool_choice", "must be auto, none, required, or name a function or a custom tool")
    return {"type": "function", "function": {"name": toolbox.name_of(str(namespace) if namespace else None, name)}}


def _agent_text(content: Content) -> str:
    """Codex passes on what one agent wrote to another as if it were encrypted, which only OpenAI's server does."""
    if isinstance(content, str):
        return content
    return text_of("input", [ContentPart("text", p.encrypted_content) if p.encrypted_content else p for p in content])


class History:
    """Gathers items into a chat's messages."""

    def __init__(self, toolbox: Toolbox, family: str) -> None:
        self._toolbox = toolbox
        self._family = family
        self._messages: list[Json] = []
        self._found: list[Json] = []  # messages that declare tools; they follow the last result of their turn

    def add(self, item: Item) -> None:
        if item.type in HOSTED_CALLS or (item.type.startswith(SEARCH) and item.execution == "server"):
            return
        if item.type in RESULTS:
            self._add_result(item, content_of("input", item.output or ""))
        elif item.type == "tool_search_output":
            self._found.append({"role": "system", "tools": self._toolbox.declare("input", item.tools)})
            self._add_result(item, search_result(item.tools))
        else:
            self._messages += self._found
            self._found.clear()
            self._add_other(item)

    def finish(self) -> list[Json]:
        """DeepSeek's API orders a turn's calls by their ids. Those given out here are in order already."""
        for message in self._messages:
            message.get("tool_calls", []).sort(key=lambda call: call["id"])
        return self._messages + self._found

    def _add_result(self, item: Item, content: str | list[Json]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})

    def _add_other(self, item: Item) -> None:
        if item.type in CALLS:
            self._assistant()["tool_calls"].append({"id": item.call_id or "", "function": self._function(item)})
        elif item.type == "reasoning":
            self._add_thought(item.content or "")
        elif item.type == "additional_tools":
            self._messages.append({"role": "system", "tools": self._toolbox.declare("input", item.tools)})
        elif item.type == "agent_message":
            self._messages.append({"role": "user", "content": _agent_text(item.content or "")})
        elif item.type != "message":
            raise RequestError("input", f"finback does not support {item.type} items")
        elif item.role is None or item.content is None:
            raise RequestError("input", "a message needs a role and content")
        elif item.role == "assistant":
            message, text = self._assistant(), text_of("input", item.content)
            message["content"] += [{"type": "text", "text": text}] if text else []
        else:
            role = "user" if (item.role, self._family) == ("developer", V4) else item.role
            self._messages.append({"role": role, "content": content_of("input", item.content)})

    def _function(self, item: Item) -> Json:
        if not (name := SEARCH if item.type == "tool_search_call" else item.name):
            raise RequestError("input", f"a {item.type} needs a name")
        arguments = {"input": item.input} if item.type == "custom_tool_call" else item.arguments
        return {"name": self._toolbox.name_of(item.namespace, name), "arguments": arguments}

    def _add_thought(self, content: Content) -> None:
        """A summary is not the model's thought, so only `content` counts. A thought after an answer opens a turn."""
        parts = [content] if isinstance(content, str) else [text_of("input", [part]) for part in content]
        if text := "\n".join(parts):
            message = self._assistant()
            if message["content"] and not message["tool_calls"]:
                message = self._open_assistant()
            message["reasoning_content"] += "\n" * bool(message["reasoning_content"]) + text

    def _assistant(self) -> Json:
        is_open = self._messages and self._messages[-1]["role"] == "assistant"
        return self._messages[-1] if is_open else self._open_assistant()

    def _open_assistant(self) -> Json:
        self._messages.append({"role": "assistant", "content": [], "reasoning_content": "", "tool_calls": []})
        return self._messages[-1]
