"""OpenAI's `/v1/responses`, without stored state: a request is translated to a chat, and the reply to output items."""

import itertools
import time
import uuid
from typing import Annotated, Any, Literal

import orjson
from msgspec import Meta, Struct

from finback.entrypoints.chat import SEPARATOR, Content, as_chat, refuse_abort, text_of
from finback.entrypoints.replies import Json
from finback.errors import RequestError
from finback.tokenizer.conversation import Part
from finback.tokenizer.fields import read_fields, read_value
from finback.tokenizer.sequence import Order, Update
from finback.tokenizer.service import Service

FIELD_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning",
    "response_format": "text",
}
ECHOED: Json = {"instructions": None, "max_output_tokens": None, "metadata": {}, "parallel_tool_calls": True}
ECHOED |= {"reasoning": None, "temperature": None, "top_p": None, "tool_choice": "auto", "tools": []}
ECHOED_SCALARS = {"max_output_tokens": int, "parallel_tool_calls": bool, "temperature": float, "top_p": float}
# A kind of part -> what its text is called in events.
TEXT_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class Item(Struct, frozen=True):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    summary: Content = ""
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Content = ""

    @property
    def is_assistants(self) -> bool:
        return self.type in ("reasoning", "function_call") or (self.type, self.role) == ("message", "assistant")


class Reasoning(Struct, frozen=True):
    effort: str | None = None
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


def read_responses(body: Json) -> Json:
    """Returns the request as a chat completion's."""
    fields = read_fields(body, ResponsesFields)
    items = [Item(role="user", content=fields.input)] if isinstance(fields.input, str) else fields.input
    messages: list[Json] = [{"role": "system", "content": fields.instructions}] if fields.instructions else []
    for is_assistants, run in itertools.groupby(items, lambda item: item.is_assistants):
        group = list(run)
        messages += [_assistant_message(group)] if is_assistants else map(_other_message, group)
    # Coding tools offer web search whatever the server. Without it the model only has one tool less.
    tools = [tool for tool in fields.tools if not str(tool.get("type")).startswith("web_search")]
    choice, form = fields.tool_choice, fields.text.format
    return as_chat(body) | {
        "messages": messages,
        "tools": [_nested(tool) for tool in tools],
        "tool_choice": choice if isinstance(choice, str) else _nested(choice),
        "reasoning_effort": fields.reasoning.effort,
        "response_format": form and {"type": form.get("type"), "json_schema": form},
        "max_tokens": body.get("max_output_tokens"),
    }


def echo(body: Json) -> Json:
    """The request's settings, which the reply repeats."""
    echoed = {name: default if body.get(name) is None else body[name] for name, default in ECHOED.items()}
    echoed |= {name: read_value(name, echoed[name], kind | None) for name, kind in ECHOED_SCALARS.items()}
    for name, value in echoed.items():
        try:
            orjson.dumps(value)
        except orjson.JSONEncodeError as error:
            raise RequestError(name, f"cannot be repeated in the reply: {error}") from None
    return echoed


def _nested(tool: Json) -> Json:
    return {"type": tool.get("type"), "function": {key: value for key, value in tool.items() if key != "type"}}


def _assistant_message(items: list[Item]) -> Json:
    def joined(kind: str) -> str:
        return SEPARATOR.join(text_of("input", item.content or item.summary) for item in items if item.type == kind)

    calls = [
        {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
        for item in items
        if item.type == "function_call"
    ]
    thought = joined("reasoning")
    return {"role": "assistant", "content": joined("message"), "reasoning_content": thought, "tool_calls": calls}


def _other_message(item: Item) -> Json:
    if item.type == "function_call_output":
        return {"role": "tool", "tool_call_id": item.call_id, "content": text_of("input", item.output)}
    if item.type != "message":
        raise RequestError("input", f"finback does not support {item.type} items")
    if item.role is None or item.content is None:
        raise RequestError("input", "a message needs a role and content")
    return {"role": item.role, "content": text_of("input", item.content)}


class OpenItem:
    """The output item that is being written."""

    def __init__(self, first: Part, index: int) -> None:
        self.kind = first.kind
        self.pieces: list[str] = []
        self._name = first.text
        self._key = uuid.uuid4().hex
        self._id = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}[first.kind] + self._key
        self._index = index
        self._place = {"item_id": self._id, "output_index": index} | ({} if self.is_call else {"content_index": 0})

    @property
    def is_call(self) -> bool:
        return self.kind == "call"

    def opening_events(self) -> list[Json]:
        added = {"type": "response.output_item.added", "output_index": self._index, "item": self._item("in_progress")}
        return [added, *self._content_events("added", "")]

    def add(self, text: str) -> Json:
        self.pieces.append(text)
        return self._text_event("delta", delta=text)

    def closing_events(self, status: str) -> list[Json]:
        text = "".join(self.pieces)
        whole = {"arguments": text, "name": self._name} if self.is_call else {"text": text}
        done = {"type": "response.output_item.done", "output_index": self._index, "item": self._item(status, text)}
        return [self._text_event("done", **whole), *self._content_events("done", text), done]

    def _text_event(self, name: str, /, **fields: str) -> Json:
        logprobs: Json = {"logprobs": []} if self.kind == "text" else {}
        return {"type": f"response.{TEXT_EVENTS[self.kind]}.{name}", **self._place, **fields, **logprobs}

    def _content_events(self, name: str, text: str) -> list[Json]:
        event = {"type": f"response.content_part.{name}", **self._place, "part": self._content(text)}
        return [] if self.is_call else [event]

    def _content(self, text: str) -> Json:
        return {"type": TEXT_EVENTS[self.kind], "text": text} | ({"annotations": []} if self.kind == "text" else {})

    def _item(self, status: str, text: str | None = None) -> Json:
        head = {"id": self._id, "status": status}
        if self.is_call:
            call = {"call_id": f"call_{self._key}", "name": self._name, "arguments": text or ""}
            return {"type": "function_call", **head, **call}
        content = [] if text is None else [self._content(text)]
        if self.kind == "reasoning":
            return {"type": "reasoning", **head, "summary": [], "content": content}
        return {"type": "message", **head, "role": "assistant", "content": content}


class ResponsesRenderer:
    def __init__(self, service: Service, model: str, order: Order, echoed: Json) -> None:
        self._reports_cache = service.config.enable_cache_report
        self._num_prompt_tokens = len(order.message.input_ids)
        self._head = echoed | {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "created_at": int(time.time())}
        self._head |= {"model": model, "store": False, "error": None, "incomplete_details": None}
        self._num_events = 0
        self._output: list[Json] = []
        self._open: OpenItem | None = None

    def reply(self, finals: list[Update]) -> Json:
        return self.events(finals[0])[-1]["response"]

    def events(self, update: Update) -> list[Json]:
        events: list[Json] = []
        if not self._num_events:
            empty = self._head | {"status": "in_progress", "output": [], "usage": None}
            events += [{"type": f"response.{name}", "response": empty} for name in ("created", "in_progress")]
        for part in update.reply_parts():
            events += self._part_events(part)
        if update.ending:
            events += self._final_events(update)
        first, self._num_events = self._num_events, self._num_events + len(events)
        return [event | {"sequence_number": number} for number, event in enumerate(events, first)]

    def closing_events(self) -> list[Json]:
        return []

    def _part_events(self, part: Part) -> list[Json]:
        events: list[Json] = []
        if self._open is None or part.kind == "call" or part.kind not in ("arguments", self._open.kind):
            events += self._close_item("completed")
            self._open = OpenItem(part, len(self._output))
            events += self._open.opening_events()
        return events if part.kind == "call" else [*events, self._open.add(part.text)]

    def _close_item(self, status: str) -> list[Json]:
        if self._open is None:
            return []
        events = self._open.closing_events(status)
        self._output.append(events[-1]["item"])
        return events

    def _final_events(self, update: Update) -> list[Json]:
        is_cut = refuse_abort(update).kind == "length"
        status = "incomplete" if is_cut else "completed"
        events = self._close_item(status)
        usage = {
            "input_tokens": self._num_prompt_tokens,
            "input_tokens_details": {"cached_tokens": update.cached_tokens if self._reports_cache else 0},
            "output_tokens": update.num_output_tokens,
            "output_tokens_details": {"reasoning_tokens": update.num_reasoning_tokens},
            "total_tokens": self._num_prompt_tokens + update.num_output_tokens,
        }
        details = {"reason": "max_output_tokens"} if is_cut else None
        final = {"status": status, "incomplete_details": details, "output": self._output, "usage": usage}
        return [*events, {"type": f"response.{status}", "response": self._head | final}]
