"""Reads a request of `/v1/chat/completions`, to which the other chat APIs are translated."""

import asyncio
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
import orjson
from msgspec import Meta, Struct
from msgspec.structs import replace

from finback.entrypoints.openai import RENAMED, generate_fields, read_common, thinking_budget
from finback.entrypoints.replies import Json
from finback.errors import ContextOverflowError, KnownRefusalError, RequestError, ServingError
from finback.tokenizer.chat import UNREAD_CALLS
from finback.tokenizer.conversation import (
    ANY_OBJECT,
    IMAGE_PLACE,
    SEPARATOR,
    THINK_END,
    THINK_START,
    Call,
    Chat,
    ParserConfig,
    Prompt,
    Role,
    Turn,
    parser_config_of,
    start_of,
)
from finback.tokenizer.fields import pack_token_ids, read_fields, read_value
from finback.tokenizer.grammars import Constraint, read_constraint, read_format
from finback.tokenizer.images.loader import need_vision
from finback.tokenizer.images.spans import expand
from finback.tokenizer.limits import Quota
from finback.tokenizer.loose_tools import loosened
from finback.tokenizer.manager import Sender, TokenizerManager
from finback.tokenizer.reply_grammar import constrain_reply
from finback.tokenizer.sequence import FinishReason, RequestOutput
from finback.tokenizer.thinking import template_variables

FIELD_NAMES = RENAMED | {"top_logprobs_num": "top_logprobs", "image_data": "messages"}
TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal", "tool_reference")
IMAGE_TYPES = ("image_url", "input_image")
IMAGE_ROLES = ("system", "user", "tool")
MISPLACED_IMAGE = (
    "an image cannot stand here: an assistant's message, a document and Anthropic's system field hold only text. "
    "Put it in a user's message or a tool's result, as this route spells an image"
)
UNSTREAMED = ("return_token_ids", "return_prompt_token_ids", "return_meta_info")
THOUGHT_TYPES = ("thinking", "reasoning")
ROLES = {"developer": "system", "function": "tool"}
ABORTED = 499  # not a status that clients retry
OVERFLOW_CODE = "context_length_exceeded"
# Claude Code opens its system prompt with a line for Anthropic's accounts, which changes from request to request.
BILLING_HEADER = re.compile(r"\A(?i:x-anthropic-billing-header).*?(?=\n|You are|\Z)\s*")


class ImageUrl(Struct, frozen=True):
    url: str


class ContentPart(Struct, frozen=True):
    type: str
    text: str | None = None
    name: str | None = None  # of the tool that it refers to
    thinking: str | None = None
    refusal: str | None = None
    encrypted_content: str | None = None
    image_url: str | ImageUrl | None = None

    def image_source(self, field: str) -> str:
        if not (source := self.image_url.url if isinstance(self.image_url, ImageUrl) else self.image_url):
            raise RequestError(field, f"{self.type} content needs an image_url; finback stores no files")
        return source


Content = str | list[ContentPart]


class FunctionCall(Struct, frozen=True):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct, frozen=True):
    function: FunctionCall
    id: str | None = None


class Function(Struct, frozen=True):
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct, frozen=True):
    type: str | None = "function"
    function: dict[str, Any] = {}


class Message(Struct, frozen=True):
    role: str  # in any case
    content: Content | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # vLLM's name for it
    tool_calls: list[ToolCall] | None = None
    function_call: FunctionCall | None = None  # the older form of one call
    tool_call_id: str | None = None
    tools: list[Tool] | None = None
    prefix: bool | None = None  # DeepSeek's way to ask for `continue_final_message`

    @property
    def calls(self) -> list[ToolCall]:
        return self.tool_calls or ([ToolCall(self.function_call)] if self.function_call else [])


class ToolName(Struct, frozen=True):
    name: Annotated[str, Meta(min_length=1)]


class NamedChoice(Struct, frozen=True):
    function: ToolName
    type: Literal["function"] = "function"


class ChatFields(Struct, frozen=True, kw_only=True):
    """What the prompt depends on, apart from thinking and `response_format`."""

    messages: list[Message] = []
    input_ids: list[int] | None = None
    continue_final_message: bool = False
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    tidies_schemas: bool = True  # for the translation of Anthropic's requests


class ReplyFields(Struct, frozen=True, kw_only=True):
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0)] = 0
    separate_reasoning: bool = True
    stream_reasoning: bool = True
    return_token_ids: bool = False
    return_prompt_token_ids: bool = False
    return_meta_info: bool = False
    return_sampling_mask: bool = False
    return_indexer_topk: bool = False


async def read_chat(
    body: Json, manager: TokenizerManager
) -> tuple[ReplyFields, Json, ParserConfig | None, Constraint | None]:
    """The second value is the request as `/generate`'s fields."""
    fields = read_fields(body, ReplyFields)
    for name, value in msgspec.structs.asdict(fields).items():
        if value and name in UNSTREAMED and read_common(body).stream:
            raise RequestError(name, "needs a reply that is not streamed; set stream to false")
    chat, prompt = await _encode(body, manager)
    constraint = await _constrain(body, chat, prompt.parser_config, manager)
    if fields.max_completion_tokens is not None:
        body = body | {"max_tokens": fields.max_completion_tokens}
    defaults = manager.config.model.sampling_defaults if manager.config.sampling_defaults == "model" else {}
    own = {"input_ids": prompt.input_ids, "return_logprob": fields.logprobs, "top_logprobs_num": fields.top_logprobs}
    extras = {"return_sampling_mask": fields.return_sampling_mask, "return_indexer_topk": fields.return_indexer_topk}
    for name, is_asked in extras.items():
        if is_asked and not fields.return_meta_info:
            raise RequestError(name, "comes back in meta_info; set return_meta_info too")
    own |= {"image_data": list(prompt.images), **extras}
    own |= {"return_text_in_logprobs": fields.return_meta_info} | thinking_budget(body, prompt.parser_config)
    return fields, generate_fields(body, defaults | {"max_new_tokens": None}) | own, prompt.parser_config, constraint


async def _constrain(
    body: Json, chat: Chat, parser_config: ParserConfig | None, manager: TokenizerManager
) -> Constraint | None:
    """The tightest grammar that can be enforced. The loosest is tried when the request is submitted."""
    codec = manager.processor.need_codec("messages")

    def constrain(version: Chat) -> Constraint | None:
        return constrain_reply(read_constraint(body), version, parser_config, manager.config, codec)

    *tighter, loosest = await asyncio.to_thread(list, loosened(chat)) if chat.must_call else [chat]
    for version in tighter:
        with suppress(RequestError):
            constraint = await asyncio.to_thread(constrain, version)
            if constraint and not await manager.grammar_problem(await asyncio.to_thread(constraint.encode)):
                return constraint
    return await asyncio.to_thread(constrain, loosest)


async def encode_chat(body: Json, manager: TokenizerManager, sender: Sender) -> list[int]:
    """The ids that the model would run, with the whole span of each image."""
    _, prompt = await _encode(body, manager)
    if not prompt.images:
        return prompt.input_ids
    try:
        (canvases,) = await manager.load_images([prompt.images], sender.new_quota(), sender)
        input_ids = pack_token_ids("input_ids", prompt.input_ids, manager.config.model.vocab_size)
        return expand(input_ids, canvases, need_vision(manager.config, "messages"))[0].tolist()
    except RequestError as error:
        error.field = FIELD_NAMES.get(error.field, error.field)
        raise


async def _encode(body: Json, manager: TokenizerManager) -> tuple[Chat, Prompt]:
    codec, encoder = manager.processor.need_codec("messages"), manager.chat_encoder

    def encode() -> tuple[Chat, Prompt]:
        chat = to_chat(body, manager.config.default_chat_template_kwargs)
        if has_images := any(turn.images for turn in chat.turns):
            need_vision(manager.config, "messages")
            if not (encoder and encoder.reads_images):
                raise RequestError("messages", "image content needs DeepSeek's own encoding, not a --chat-template")
        if body.get("input_ids") is None:
            return chat, render(chat)
        given = _given_prompt(read_value("input_ids", body["input_ids"], list[int]), chat, manager)
        return chat, given._replace(images=render(chat).images) if has_images else given

    def render(chat: Chat) -> Prompt:
        if encoder is None:
            raise RequestError("messages", "the model has no chat template; use /v1/completions or --chat-template")
        texts = replace(chat, turns=[replace(turn, images=()) if turn.images else turn for turn in chat.turns])
        Quota(is_limited=True).check_texts("messages", [msgspec.json.encode(texts).decode()], codec)
        return encoder.encode(chat)

    return await asyncio.to_thread(encode)


def _given_prompt(input_ids: list[int], chat: Chat, manager: TokenizerManager) -> Prompt:
    codec, encoder = manager.processor.need_codec("input_ids"), manager.chat_encoder
    if chat.tools and not (encoder and encoder.reads_calls):
        raise RequestError("tools", UNREAD_CALLS)
    marks = [*map(codec.tokenizer.token_to_id, (THINK_START, THINK_END)), codec.eos_token_id()]
    start = start_of(input_ids, chat, marks) if encoder and encoder.reads_reasoning else "answer"
    return Prompt(input_ids, parser_config_of(chat, start))


def field_names(body: Json) -> dict[str, str]:
    names = FIELD_NAMES | ({"input_ids": "messages"} if body.get("input_ids") is None else {})
    return names | ({} if body.get("max_completion_tokens") is None else {"max_new_tokens": "max_completion_tokens"})


def overflow(error: ContextOverflowError) -> KnownRefusalError:
    """In the words of OpenAI's chats."""
    num_prompt, num_new = error.num_prompt_tokens, error.num_new_tokens
    excess = f"your messages resulted in {num_prompt} tokens. Please reduce the length of the messages."
    if num_new:
        excess = (
            f"you requested {num_prompt + num_new} tokens ({num_prompt} in the messages, {num_new} in the completion). "
            "Please reduce the length of the messages or completion."
        )
    words = f"This model's maximum context length is {error.limit} tokens. However, {excess}"
    return KnownRefusalError(error.field, words, OVERFLOW_CODE)


def to_chat(body: Json, default_variables: Json) -> Chat:
    fields = read_fields(body, ChatFields)
    if not fields.messages and fields.input_ids is None:
        raise RequestError("messages", "at least one is required")
    variables = template_variables(body, default_variables)
    thinking = read_value("chat_template_kwargs", variables.get("thinking", False), bool)
    turns, continues = [_turn(message) for message in fields.messages], _continues(fields)
    if continues and len(turns) > 1 and not turns[-1].content and not (thinking and turns[-1].reasoning):
        turns, continues = turns[:-1], False
    called = fields.tool_choice.function.name if isinstance(fields.tool_choice, NamedChoice) else ""
    head, turns = _place_tools(fields, turns, called)
    late = {tool["name"]: tool for turn in turns for tool in turn.tools if tool["name"] not in head}
    if called and not head:
        raise RequestError("tool_choice", f"{called} is not among the tools")
    if fields.tool_choice == "required" and not head:
        raise RequestError("tool_choice", "requires a call, but there are no tools")
    return Chat(
        turns=[turn for turn in turns if turn.role != "system" or turn.content or turn.tools] or turns,
        tools=[*head.values(), *late.values()],
        late_tools=frozenset(late),
        tidies_schemas=fields.tidies_schemas,
        response_format=ANY_OBJECT if (form := read_format(body)) == "json_object" else form,
        thinking=thinking,
        continues=continues,
        variables=variables,
        single_call=not fields.parallel_tool_calls,
        must_call=fields.tool_choice not in ("auto", "none"),
        called_tool=called,
    )


def _continues(fields: ChatFields) -> bool:
    if not fields.messages:
        return False
    *earlier, last = fields.messages
    is_assistants = last.role.lower() == "assistant"
    if any(message.prefix for message in earlier) or (last.prefix and not is_assistants):
        raise RequestError("messages", "only the last can be a prefix, and only if it is the assistant's")
    continues = bool(last.prefix) or (fields.continue_final_message and is_assistants)
    if continues and last.calls:
        raise RequestError("messages", "the last one has tool calls, so it cannot be continued; add their results")
    return continues


def _turn(message: Message) -> Turn:
    role = read_value("messages", ROLES.get(message.role.lower(), message.role.lower()), Role)
    if message.content is None and role == "user":
        raise RequestError("messages", "a user message needs content")
    if message.calls and role != "assistant":
        raise RequestError("messages", f"a {message.role} message cannot have tool calls")
    if message.tools and role != "system":
        raise RequestError("messages", f"a {message.role} message cannot declare tools")
    given, thought = message.content or "", message.reasoning if isinstance(message.reasoning, str) else ""
    if role == "assistant" and isinstance(given, list):
        thought = thought or SEPARATOR.join(p.thinking or p.text or "" for p in given if p.type in THOUGHT_TYPES)
        given = [part for part in given if part.type not in THOUGHT_TYPES]
    images: tuple[str, ...] = ()
    if role in IMAGE_ROLES and isinstance(given, list):
        images = tuple(part.image_source("messages") for part in given if part.type in IMAGE_TYPES)
        given = [ContentPart("text", IMAGE_PLACE) if part.type in IMAGE_TYPES else part for part in given]
    return Turn(
        role=role,
        content=system_text("messages", given) if role == "system" else text_of("messages", given),
        reasoning=message.reasoning_content or thought,
        calls=tuple(map(_call, message.calls)),
        call_id=message.tool_call_id or "",
        name=message.name or "",
        tools=tuple(map(_function, message.tools or ())),
        images=images,
    )


def _call(call: ToolCall) -> Call:
    given = call.function.arguments
    text = msgspec.json.encode(given).decode() if isinstance(given, dict) else given or ""
    return Call(call.id or "", call.function.name, text)


def _function(tool: Tool) -> Json:
    if tool.type != "function":
        raise RequestError("tools", f"finback does not support {tool.type} tools, only functions")
    function = tool.function
    if function.get("parameters") in (True, []):  # the schema of anything, and PHP's empty object
        function = function | {"parameters": {}}
    strict = read_value("tools", function, Function).strict
    return function if strict is None else function | {"strict": strict}


def _place_tools(fields: ChatFields, turns: list[Turn], called: str) -> tuple[dict[str, Json], list[Turn]]:
    """The tools at the head of the prompt, by name, and the turns with those that they still declare.

    The first tools of a chat go to the head wherever they are declared, since it explains how to call them.
    """

    def offered(tools: Iterable[Json]) -> dict[str, Json]:
        return {tool["name"]: tool for tool in tools if fields.tool_choice != "none" and called in ("", tool["name"])}

    functions = [_function(tool) for tool in fields.tools]
    latest = {function["name"]: function for function in functions}  # agents merge the lists of several MCP servers
    for function in functions:
        if function.get("strict") and function != latest[function["name"]]:
            raise RequestError("tools", f"two are named {function['name']}, and one is strict")
    head, placed, is_leading = offered(functions), [], True
    for turn in turns:
        is_leading &= turn.role == "system"
        own = offered(turn.tools)
        if own and (is_leading or not head):
            head, own = head | own, {}
        placed.append(replace(turn, tools=tuple(own.values())) if turn.tools else turn)
    return head, placed


def text_of(field: str, content: Content) -> str:
    if isinstance(content, str):
        return content
    if others := [part.type for part in content if part.type not in TEXT_TYPES]:
        if others[0] in (*IMAGE_TYPES, "image"):
            raise RequestError(field, MISPLACED_IMAGE)
        raise RequestError(field, f"finback does not support {others[0]} content, only text")
    return SEPARATOR.join(part.text or part.refusal or part.name or "" for part in content)


def content_of(field: str, content: Content) -> str | list[Json]:
    """For a message that is translated from another API, and may have images."""
    if isinstance(content, str) or not any(part.type in IMAGE_TYPES for part in content):
        return text_of(field, content)
    return [
        {"type": "image_url", "image_url": part.image_source(field)}
        if part.type in IMAGE_TYPES
        else {"type": "text", "text": text_of(field, [part])}
        for part in content
    ]


def system_text(field: str, content: Content) -> str:
    texts = [content] if isinstance(content, str) else [text_of(field, [part]) for part in content]
    return SEPARATOR.join(rest for text in texts if (rest := BILLING_HEADER.sub("", text)) or not text)


def as_chat(body: Json) -> Json:
    """Another API's request keeps the extensions of chats, but has one reply and no logprobs."""
    if read_common(body).n != 1:
        raise RequestError("n", "this route gives one reply; use /v1/chat/completions")
    return body | dict.fromkeys(("stream_options", "input_ids", *ReplyFields.__struct_fields__))


def as_object(arguments: str) -> Json | orjson.Fragment:
    """For a reply. Valid arguments go as they were written, since not every number or depth can be written again."""
    values = Call("", "", arguments).parameters()
    return orjson.Fragment(arguments) if values and values != {"arguments": arguments} else values


def refuse_abort(update: RequestOutput) -> FinishReason:
    """For the APIs that have no finish reason for it."""
    assert update.finish_reason
    if update.finish_reason.kind == "abort":
        raise ServingError("the request was aborted", ABORTED)
    return update.finish_reason
