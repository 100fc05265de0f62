"""The adapter to `deepseek-recipe`: DeepSeek's own prompts for V4 and V4.1.

Requests do not go through the library's conversion, which applies the hosted API's policy and refuses much that
clients send. Tests hold the prompts to it.
"""

import math
from functools import cached_property
from types import ModuleType
from typing import Any

import msgspec
from msgspec.structs import replace
from tokenizers import Tokenizer

from finback.errors import RequestError, ServingError
from finback.tokenizer.codec import Codec
from finback.tokenizer.conversation import ANY_OBJECT, IMAGE_PLACE, Chat, Prompt, Turn, parser_config_of, split_head
from finback.tokenizer.thinking import read_effort

V41, V4 = "deepseek_v41", "deepseek_v4"
ENCODINGS = {V41: "DeepSeek-V4.1-Flash", V4: "DeepSeek-V4-Pro"}  # the library's names of the families that it covers
EFFORT_LINE, HIGH_EFFORT = "Reasoning Effort: {} (range", 75
MAX_DEPTH = 100  # of a schema in a prompt; the library takes little more
NEAREST_EFFORT = {"minimal": "low", "medium": "high"}  # as DeepSeek's API maps the levels that its models lack


def _recipe() -> ModuleType:
    """Imported at the first chat, so that a server used only for completions never loads the library."""
    try:
        import deepseek_recipe
    except ImportError:
        raise ServingError("chats with this model need the deepseek-recipe package; install it", 501) from None
    return deepseek_recipe


class DeepseekEncoder:
    """Control tokens quoted in a message stay text, which rendering to a string and tokenising that would not give."""

    reads_reasoning = reads_calls = True

    def __init__(self, codec: Codec, family: str, image_token_id: int | None = None) -> None:
        self._codec = codec
        self._family = family
        self._image_token_id = image_token_id
        self.reads_images = image_token_id is not None

    @cached_property
    def _encoding(self) -> Any:
        recipe = _recipe()
        encoding = recipe.DeepseekV4Encoding() if self._family == V4 else recipe.DeepseekV41Encoding()
        return encoding.with_tokenizer(recipe.Tokenizer.from_str(self._codec.tokenizer.to_str()))

    @cached_property
    def _image_encoding(self) -> tuple[Any, int | None]:
        """One that has `IMAGE_PLACE` for its placeholder, and the id that it gives it.

        With the real one, the library would take a quoted placeholder for the message's image.
        """
        recipe, tokenizer = _recipe(), Tokenizer.from_str(self._codec.tokenizer.to_str())
        tokenizer.add_special_tokens([IMAGE_PLACE])
        encoding = recipe.DeepseekV41Encoding().with_special_tokens(recipe.SpecialTokens(image=IMAGE_PLACE))
        return encoding.with_tokenizer(recipe.Tokenizer.from_str(tokenizer.to_str())), tokenizer.token_to_id(
            IMAGE_PLACE
        )

    def encode(self, chat: Chat) -> Prompt:
        recipe, effort = _recipe(), self._effort(chat)
        *earlier, last = self._turns(chat)
        tools = chat.tools if self._family == V41 else chat.head_tools
        wants_object = chat.response_format == ANY_OBJECT
        conversation = recipe.Conversation(
            [
                *(_message(turn, chat) for turn in earlier),
                _message(last, chat, is_open=chat.continues),
            ],
            thinking_mode=chat.thinking,
            tools=[_tool(tool, chat, is_late=tool["name"] in chat.late_tools) for tool in tools],
            reasoning_effort="high" if isinstance(effort, int) else effort,
            response_format="json_object" if wants_object else "text",
            response_schema=None if wants_object else _representable("response_format", chat.response_format),
        )
        try:
            has_images = any(turn.images for turn in chat.turns)
            input_ids, images = (
                self._with_images(conversation) if has_images else (self._encoding.encode(conversation), ())
            )
        except (RuntimeError, ValueError) as error:
            raise RequestError("messages", f"DeepSeek's encoding refused them: {error}") from None
        if isinstance(effort, int) and chat.thinking:
            input_ids = self._with_effort(input_ids, effort)
        return Prompt(input_ids, parser_config_of(chat), images)

    def _with_images(self, conversation: Any) -> tuple[list[int], tuple[str, ...]]:
        """The library puts tool results in the order of their calls, and their images with them."""
        assert self._image_token_id is not None
        encoding, place_id = self._image_encoding
        input_ids = [self._image_token_id if each == place_id else each for each in encoding.encode(conversation)]
        return input_ids, tuple(source.url for source in encoding.render_conversation(conversation).image_sources)

    def _turns(self, chat: Chat) -> list[Turn]:
        if self._family == V41:
            return chat.turns
        head, rest = split_head(chat.turns)
        return head + [replace(turn, role="user") if turn.role == "system" else turn for turn in rest]

    def _effort(self, chat: Chat) -> str | int | None:
        effort = read_effort("reasoning_effort", chat.variables.get("reasoning_effort", "none"))
        if isinstance(effort, str):
            return None if effort == "none" else NEAREST_EFFORT.get(effort, effort)
        if self._family != V41:
            raise RequestError("reasoning_effort", "only DeepSeek-V4.1 takes a number; give a level such as high")
        return effort

    def _with_effort(self, input_ids: list[int], effort: int) -> list[int]:
        """The library writes only the levels' numbers. The line follows the prompt's two opening tokens."""
        old, new = self._codec.encode([EFFORT_LINE.format(n) for n in (HIGH_EFFORT, effort)], add_special_tokens=False)
        if input_ids[2 : 2 + len(old)] != old:
            raise RequestError("reasoning_effort", "this tokenizer cannot take a number; give a level such as high")
        return input_ids[:2] + new + input_ids[2 + len(old) :]


def patch_tool(family: str) -> dict[str, Any]:
    """The function that stands for Codex's `apply_patch` in DeepSeek's API."""
    recipe = _recipe()
    body = {"model": ENCODINGS[family], "input": "", "tools": [{"type": "custom", "name": "apply_patch"}]}
    (tool,) = recipe.ResponsesRequest(body).convert(recipe.ConversionOptions()).conversation.tools
    return {"name": tool.name, "description": tool.description, "parameters": tool.parameters}


def _tool(tool: dict[str, Any], chat: Chat, *, is_late: bool = False) -> Any:
    parameters = _representable("tools", tool.get("parameters"))
    shown = _strict_form(parameters) if tool.get("strict") and chat.tidies_schemas else parameters
    return _recipe().ToolDefinition(tool["name"], tool.get("description"), shown or {}, defer_loading=is_late)


def _strict_form(parameters: Any) -> Any:
    """DeepSeek's API tidies a strict schema. It refuses many that can be enforced here, and it loses definitions."""
    if b'"$ref"' in msgspec.json.encode(parameters):
        return parameters
    recipe, function = _recipe(), {"name": "f", "strict": True, "parameters": parameters}
    body = {"model": ENCODINGS[V41], "messages": [{"role": "user", "content": ""}]}
    try:
        request = recipe.ChatCompletionRequest(body | {"tools": [{"type": "function", "function": function}]})
        return request.convert(recipe.ConversionOptions()).conversation.tools[0].parameters
    except recipe.ConversionError:
        return parameters


def _representable(field: str, value: Any, depth: int = 0) -> Any:
    """The library's JSON has 64-bit numbers and a limited depth. What lies beyond is shown as text."""
    if isinstance(value, dict) and depth < MAX_DEPTH:
        return {key: _representable(field, item, depth + 1) for key, item in value.items()}
    if isinstance(value, list) and depth < MAX_DEPTH:
        return [_representable(field, item, depth + 1) for item in value]
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return float(value) if value.bit_length() < 1024 else str(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise RequestError(field, f"holds {value}, which is not JSON")
    return msgspec.json.encode(value).decode() if isinstance(value, dict | list) else value


def _message(turn: Turn, chat: Chat, *, is_open: bool = False) -> Any:
    recipe = _recipe()
    if turn.role == "assistant":
        calls = [recipe.ToolCall(call.id, call.name, call.arguments or "{}") for call in turn.calls]
        return recipe.AssistantMessage(
            turn.content, turn.reasoning if chat.thinking else None, calls or None, prefix=is_open
        )
    images: dict[str, Any] = {}
    if turn.images:
        images = {"image_sources": list(map(recipe.UrlImageSource, turn.images)), "image_token": IMAGE_PLACE}
    if turn.role == "tool":
        return recipe.ToolMessage(turn.content, turn.call_id, **images)
    if turn.role == "system":
        return recipe.SystemMessage(turn.content, tools=[_tool(tool, chat) for tool in turn.tools] or None, **images)
    if turn.role == "user":
        return recipe.UserMessage(turn.content, **images)
    return recipe.LatestReminderMessage(turn.content)
