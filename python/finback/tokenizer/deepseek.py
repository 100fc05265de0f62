"""The adapter to `deepseek-recipe`: DeepSeek's own prompts for V4 and V4.1.

The library's conversion of requests is not used: it applies the hosted API's policy, which overrides sampling.
"""

from functools import cached_property
from types import ModuleType
from typing import Any, Literal

from msgspec.structs import replace

from finback.errors import RequestError, ServingError
from finback.tokenizer.codec import Codec
from finback.tokenizer.conversation import Chat, Effort, Prompt, Turn, reading_of
from finback.tokenizer.fields import read_value

ENCODINGS = ("deepseek_v41", "deepseek_v4")  # the families that the library covers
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

    def __init__(self, codec: Codec, family: str) -> None:
        self._codec = codec
        self._family = family

    @cached_property
    def _encoding(self) -> Any:
        recipe = _recipe()
        encoding = recipe.DeepseekV4Encoding() if self._family == "deepseek_v4" else recipe.DeepseekV41Encoding()
        return encoding.with_tokenizer(recipe.Tokenizer.from_str(self._codec.tokenizer.to_str()))

    def encode(self, chat: Chat) -> Prompt:
        recipe, encoding = _recipe(), self._encoding
        *earlier, last = chat.turns if chat.thinking else [replace(turn, reasoning="") for turn in chat.turns]
        conversation = recipe.Conversation(
            [*(_message(turn, is_open=False) for turn in earlier), _message(last, is_open=chat.continues)],
            thinking_mode=chat.thinking,
            tools=[_tool(tool) for tool in chat.tools],
            reasoning_effort=_effort(chat),
        )
        try:
            return Prompt(encoding.encode(conversation), reading_of(chat))
        except (RuntimeError, ValueError) as error:
            raise RequestError("messages", f"DeepSeek's encoding refused them: {error}") from None


def _effort(chat: Chat) -> str | None:
    effort = read_value("reasoning_effort", chat.variables.get("reasoning_effort", "none"), Effort | Literal["none"])
    return None if effort == "none" else NEAREST_EFFORT.get(effort, effort)


def _tool(tool: dict[str, Any]) -> Any:
    try:
        return _recipe().ToolDefinition(tool["name"], tool.get("description"), tool.get("parameters") or {})
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise RequestError("tools", f"DeepSeek's encoding refused {tool['name']}: {error}") from None


def _message(turn: Turn, *, is_open: bool) -> Any:
    recipe = _recipe()
    if turn.role == "assistant":
        calls = [recipe.ToolCall(call.id, call.name, call.arguments or "{}") for call in turn.calls]
        return recipe.AssistantMessage(turn.content, turn.reasoning or None, calls or None, prefix=is_open)
    if turn.role == "tool":
        return recipe.ToolMessage(turn.content, turn.call_id)
    return recipe.UserMessage(turn.content) if turn.role == "user" else recipe.SystemMessage(turn.content)
