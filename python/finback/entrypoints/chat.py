"""Reads a request of `/v1/chat/completions`, to which the other chat APIs are translated."""

import asyncio
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from finback.entrypoints.openai import RENAMED, generate_fields, read_common, thinking_budget
from finback.entrypoints.replies import Json
from finback.errors import RequestError, ServingError
from finback.tokenizer.conversation import Call, Chat, Effort, Prompt, Reading, Turn
from finback.tokenizer.fields import read_fields, read_value
from finback.tokenizer.grammars import Constraint, read_constraint
from finback.tokenizer.limits import Allowance
from finback.tokenizer.reply_grammar import constrain_reply
from finback.tokenizer.sequence import Ending, Update
from finback.tokenizer.service import Service

FIELD_NAMES = RENAMED | {"input_ids": "messages", "top_logprobs_num": "top_logprobs"}
SEPARATOR = "\n\n"  # between the parts of a message, as DeepSeek's API joins them
TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
THINKING_SWITCHES = ("thinking", "enable_thinking")
ABORTED = 499  # not a status that clients retry


class ContentPart(Struct, frozen=True):
    type: str
    text: str = ""


Content = str | list[ContentPart]


class FunctionCall(Struct, frozen=True):
    name: str
    arguments: str = ""


class ToolCall(Struct, frozen=True):
    function: FunctionCall
    id: str | None = None


class Message(Struct, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class Function(Struct, frozen=True):
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct, frozen=True):
    type: str | None = "function"
    function: dict[str, Any] = {}


class ToolName(Struct, frozen=True):
    name: Annotated[str, Meta(min_length=1)]


class NamedChoice(Struct, frozen=True):
    type: Literal["function"]
    function: ToolName


class Thinking(Struct, frozen=True):
    type: Literal["enabled", "adaptive", "disabled"]


class ChatFields(Struct, frozen=True, kw_only=True):
    """What the prompt depends on."""

    messages: Annotated[list[Message], Meta(min_length=1)]
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Effort | Literal["none"] | None = None
    thinking: bool | Thinking | None = None
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True


class ReplyFields(Struct, frozen=True, kw_only=True):
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0)] = 0
    separate_reasoning: bool = True


async def read_chat(body: Json, service: Service) -> tuple[ReplyFields, Json, Reading | None, Constraint | None]:
    """The second value is the request as `/generate`'s fields."""
    fields = read_fields(body, ReplyFields)
    chat, prompt = await _encode(body, service)
    codec = service.desk.need_codec("messages")
    constraint = await asyncio.to_thread(
        lambda: constrain_reply(read_constraint(body), chat, prompt.reading, service.config, codec)
    )
    if fields.max_completion_tokens is not None:
        body = body | {"max_tokens": fields.max_completion_tokens}
    defaults = service.config.model.sampling_defaults if service.config.sampling_defaults == "model" else {}
    own = {"input_ids": prompt.input_ids, "return_logprob": fields.logprobs, "top_logprobs_num": fields.top_logprobs}
    own |= thinking_budget(body, prompt.reading)
    return fields, generate_fields(body, defaults | {"max_new_tokens": None}) | own, prompt.reading, constraint


async def encode_chat(body: Json, service: Service) -> Prompt:
    return (await _encode(body, service))[1]


async def _encode(body: Json, service: Service) -> tuple[Chat, Prompt]:
    codec = service.desk.need_codec("messages")
    if (encoder := service.chat_encoder) is None:
        raise RequestError("messages", "the model has no chat template; use /v1/completions or --chat-template")

    def encode() -> tuple[Chat, Prompt]:
        chat = to_chat(body, service.config.default_chat_template_kwargs)
        Allowance(is_limited=True).check_texts("messages", [msgspec.json.encode(chat).decode()], codec)
        return chat, encoder.encode(chat)

    return await asyncio.to_thread(encode)


def field_names(body: Json) -> dict[str, str]:
    uses_new_name = body.get("max_completion_tokens") is not None
    return FIELD_NAMES | {"max_new_tokens": "max_completion_tokens"} if uses_new_name else FIELD_NAMES


def to_chat(body: Json, default_variables: Json) -> Chat:
    fields = read_fields(body, ChatFields)
    turns = [_turn(message) for message in fields.messages]
    continues = fields.continue_final_message and turns[-1].role == "assistant"
    if continues and turns[-1].calls:
        raise RequestError("messages", "the last one has tool calls, so it cannot be continued; add their results")
    variables = _variables(fields, default_variables)
    thinking = read_value("chat_template_kwargs", variables.get("thinking", False), bool)
    if continues and len(turns) > 1 and not turns[-1].content and not (thinking and turns[-1].reasoning):
        turns, continues = turns[:-1], False
    return Chat(
        turns=turns,
        tools=_tools(fields),
        thinking=thinking,
        continues=continues,
        variables=variables,
        single_call=not fields.parallel_tool_calls,
        must_call=fields.tool_choice not in ("auto", "none"),
        called_tool=fields.tool_choice.function.name if isinstance(fields.tool_choice, NamedChoice) else "",
    )


def _variables(fields: ChatFields, defaults: Json) -> Json:
    """The request outranks the server's defaults, and within each a switch outranks what the effort implies."""
    own = fields.chat_template_kwargs | ({"reasoning_effort": effort} if (effort := fields.reasoning_effort) else {})
    if fields.thinking is not None:
        own["thinking"] = (
            fields.thinking.type != "disabled" if isinstance(fields.thinking, Thinking) else fields.thinking
        )
    variables: Json = {}
    for given in (defaults, own):
        layer = {name: value for name, value in given.items() if value is not None}
        votes = [layer[name] for name in THINKING_SWITCHES if name in layer]
        votes += [layer["reasoning_effort"] != "none"] if "reasoning_effort" in layer else []
        variables |= layer | (dict.fromkeys(THINKING_SWITCHES, votes[0]) if votes else {})
    return variables


def _turn(message: Message) -> Turn:
    if message.content is None and message.role != "assistant":
        raise RequestError("messages", f"a {message.role} message needs content")
    if message.tool_calls and message.role != "assistant":
        raise RequestError("messages", f"a {message.role} message cannot have tool calls")
    return Turn(
        role="system" if message.role == "developer" else message.role,
        content=text_of("messages", message.content or ""),
        reasoning=message.reasoning_content or "",
        calls=tuple(Call(c.id or "", c.function.name, c.function.arguments) for c in message.tool_calls or ()),
        call_id=message.tool_call_id or "",
        name=message.name or "",
    )


def _tools(fields: ChatFields) -> list[Json]:
    names = set()
    for tool in fields.tools:
        if tool.type != "function":
            raise RequestError("tools", f"finback does not support {tool.type} tools, only functions")
        function = read_value("tools", tool.function, Function)
        if function.name in names:
            raise RequestError("tools", f"two are named {function.name}")
        names.add(function.name)
    if isinstance(fields.tool_choice, NamedChoice) and fields.tool_choice.function.name not in names:
        raise RequestError("tool_choice", f"{fields.tool_choice.function.name} is not among the tools")
    if fields.tool_choice == "required" and not names:
        raise RequestError("tool_choice", "requires a call, but there are no tools")
    return [] if fields.tool_choice == "none" else [tool.function for tool in fields.tools]


def text_of(field: str, content: Content) -> str:
    if isinstance(content, str):
        return content
    if others := [part.type for part in content if part.type not in TEXT_TYPES]:
        raise RequestError(field, f"finback does not support {others[0]} content, only text")
    return SEPARATOR.join(part.text for part in content)


def as_chat(body: Json) -> Json:
    """Another API's request keeps the extensions of chats, but has one reply and no logprobs."""
    if read_common(body).n != 1:
        raise RequestError("n", "this route gives one reply; use /v1/chat/completions")
    return body | dict.fromkeys(("stream_options", *ReplyFields.__struct_fields__))


def refuse_abort(update: Update) -> Ending:
    """For the APIs that have no finish reason for it."""
    assert update.ending
    if update.ending.kind == "abort":
        raise ServingError("the request was aborted", ABORTED)
    return update.ending
