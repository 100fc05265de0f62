"""Anthropic's `/v1/messages`: a request is translated to a chat, and the reply's parts become content blocks."""

import itertools
import json
import uuid
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from finback.entrypoints.chat import SEPARATOR, Content, ContentPart, as_chat, refuse_abort, text_of
from finback.entrypoints.replies import Json
from finback.errors import RequestError
from finback.tokenizer.conversation import Call, Part
from finback.tokenizer.fields import read_fields
from finback.tokenizer.sequence import Order, Update
from finback.tokenizer.service import Service

FIELD_NAMES = {"stop": "stop_sequences", "reasoning_effort": "output_config", "response_format": "output_config"}
TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required"}
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "arguments": ("input_json_delta", "partial_json"),
}


class Block(Struct, frozen=True):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: Content | None = None


class Message(Struct, frozen=True):
    role: Literal["system", "user", "assistant"]
    content: str | list[Block]


class Tool(Struct, frozen=True):
    name: str
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class ToolChoice(Struct, frozen=True):
    type: Literal["auto", "none", "any", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class OutputConfig(Struct, frozen=True):
    effort: str | None = None
    format: dict[str, Any] | None = None


class MessagesFields(Struct, frozen=True, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    system: Content = ""
    tools: list[Tool] = []
    tool_choice: ToolChoice = ToolChoice("auto")
    output_config: OutputConfig = OutputConfig()


def read_messages(body: Json) -> Json:
    """Returns the request as a chat completion's."""
    fields = read_fields(body, MessagesFields)
    system, choice, output = text_of("system", fields.system), fields.tool_choice, fields.output_config
    messages = [{"role": "system", "content": system}] if system else []
    return as_chat(body) | {
        "messages": messages + [turn for message in fields.messages for turn in _chat_messages(message)],
        "continue_final_message": True,
        "tools": [_chat_tool(tool) for tool in fields.tools],
        "tool_choice": TOOL_CHOICES.get(choice.type, {"type": "function", "function": {"name": choice.name}}),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "reasoning_effort": output.effort,
        "response_format": output.format and {"type": output.format.get("type"), "json_schema": output.format},
        "stop": body.get("stop_sequences"),
    }


def _chat_messages(message: Message) -> list[Json]:
    blocks = [Block("text", message.content)] if isinstance(message.content, str) else message.content
    if message.role == "assistant":
        return [_assistant_message(blocks)]
    messages: list[Json] = []
    for are_results, run in itertools.groupby(blocks, lambda block: block.type == "tool_result"):
        if not are_results:
            messages.append({"role": message.role, "content": _text(list(run))})
            continue
        for block in run:
            content = text_of("messages", block.content or "")
            messages.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": content})
    return messages or [{"role": message.role, "content": ""}]


def _assistant_message(blocks: list[Block]) -> Json:
    calls = [
        {"id": block.id, "function": {"name": block.name, "arguments": json.dumps(block.input, ensure_ascii=False)}}
        for block in blocks
        if block.type == "tool_use"
    ]
    others = [block for block in blocks if block.type not in ("tool_use", "thinking", "redacted_thinking")]
    reasoning = SEPARATOR.join(block.thinking for block in blocks if block.type == "thinking")
    return {"role": "assistant", "content": _text(others), "reasoning_content": reasoning, "tool_calls": calls}


def _text(blocks: list[Block]) -> str:
    return text_of("messages", [ContentPart(block.type, block.text) for block in blocks])


def _chat_tool(tool: Tool) -> Json:
    if tool.type not in (None, "custom"):
        raise RequestError("tools", f"finback does not support {tool.type}, only tools with an input_schema")
    given = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema, "strict": tool.strict}
    return {"type": "function", "function": {key: value for key, value in given.items() if value is not None}}


class MessagesRenderer:
    def __init__(self, service: Service, model: str, order: Order) -> None:
        self._reports_cache = service.config.enable_cache_report
        self._num_prompt_tokens = len(order.message.input_ids)
        self._id = f"msg_{uuid.uuid4().hex}"
        self._head = {"id": self._id, "type": "message", "role": "assistant", "model": model}
        self._has_begun = False
        self._kinds: list[str] = []  # of the blocks so far; the last is open

    def reply(self, finals: list[Update]) -> Json:
        (update,) = finals
        content: list[Json] = []
        for part in update.reply_parts():
            if part.kind == "arguments":
                content[-1]["input"] = Call("", "", part.text).parameters()
            else:
                content.append(self._block(part))
        return self._head | {"content": content, **_stop(update), "usage": self._usage(update)}

    def events(self, update: Update) -> list[Json]:
        events: list[Json] = []
        if not self._has_begun:
            self._has_begun = True
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage(update)}
            events.append({"type": "message_start", "message": self._head | empty})
        for part in update.reply_parts():
            events += self._part_events(part)
        if update.ending:
            last = {"type": "message_delta", "delta": _stop(update), "usage": self._usage(update)}
            events += [*self._close_block(), last]
        return events

    def closing_events(self) -> list[Json]:
        return [{"type": "message_stop"}]

    def _part_events(self, part: Part) -> list[Json]:
        events: list[Json] = []
        if part.kind == "call" or (part.kind != "arguments" and self._kinds[-1:] != [part.kind]):
            events += self._close_block()
            self._kinds.append(part.kind)
            events.append(self._block_event("start", content_block=self._block(part, is_whole=False)))
        if part.kind in DELTAS:
            kind, key = DELTAS[part.kind]
            events.append(self._block_event("delta", delta={"type": kind, key: part.text}))
        return events

    def _close_block(self) -> list[Json]:
        if self._kinds[-1:] == ["reasoning"]:
            signature = self._block_event("delta", delta={"type": "signature_delta", "signature": self._id})
            return [signature, self._block_event("stop")]
        return [self._block_event("stop")] if self._kinds else []

    def _block_event(self, name: str, **fields: Json) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._kinds) - 1, **fields}

    def _block(self, part: Part, *, is_whole: bool = True) -> Json:
        """Clients drop thinking that has no signature, so the message's id stands in for one."""
        if part.kind == "call":
            return {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex}", "name": part.text, "input": {}}
        text, signature = (part.text, self._id) if is_whole else ("", "")
        if part.kind == "reasoning":
            return {"type": "thinking", "thinking": text, "signature": signature}
        return {"type": "text", "text": text}

    def _usage(self, update: Update) -> Json:
        """Unlike OpenAI's count of the input, this one leaves out what the cache served."""
        cached = update.cached_tokens if self._reports_cache else 0
        return {
            "input_tokens": self._num_prompt_tokens - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": update.num_output_tokens,
        }


def _stop(update: Update) -> Json:
    ending = refuse_abort(update)
    if isinstance(ending.matched, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": ending.matched}
    reason = "max_tokens" if ending.kind == "length" else "tool_use" if ending.has_calls else "end_turn"
    return {"stop_reason": reason, "stop_sequence": None}
