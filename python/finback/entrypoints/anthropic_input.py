"""Translates a request of Anthropic's `/v1/messages` to a chat."""

import itertools
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from finback.entrypoints.chat import Content, ContentPart, as_chat, content_of, system_text, text_of
from finback.entrypoints.replies import Json
from finback.errors import RequestError
from finback.tokenizer.conversation import SEPARATOR, reminder
from finback.tokenizer.deepseek import V4, V41
from finback.tokenizer.fields import read_fields, read_value

FIELD_NAMES = {"stop": "stop_sequences", "reasoning_effort": "output_config", "response_format": "output_config"}
TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required"}


class Tool(Struct, frozen=True):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    @property
    def is_anthropics(self) -> bool:
        """Anthropic runs it, or has trained its models on a schema that the request does not hold."""
        return self.type not in (None, "custom")


class Addition(Struct, frozen=True):
    name: str = ""
    definition: Tool | None = None


class Block(Struct, frozen=True):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: Any = None  # its shape depends on the type
    source: Any = None
    title: str | None = None
    context: str | None = None
    tool_name: str = ""
    tool: Addition = Addition()

    def inner(self) -> list["Block"]:
        return _blocks(read_value("messages", self.content, str | list[Block] | None) or "")


class Source(Struct, frozen=True):
    type: str
    data: str = ""
    url: str = ""
    content: Content = ""


class OutputConfig(Struct, frozen=True):
    effort: Any = None
    format: dict[str, Any] | None = None


class Message(Struct, frozen=True):
    role: Literal["system", "user", "assistant"]
    content: str | list[Block]
    clear_at: Literal["never", "next_user_message"] | None = None
    output_config: OutputConfig | None = None  # it changes the effort from here on


class ToolChoice(Struct, frozen=True):
    type: Literal["auto", "none", "any", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class MessagesFields(Struct, frozen=True, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    system: Content = ""
    tools: list[Tool] = []
    tool_choice: ToolChoice = ToolChoice("auto")
    output_config: OutputConfig = OutputConfig()


def read_messages(body: Json, family: str) -> Json:
    """Returns the request as a chat completion's."""
    fields = read_fields(body, MessagesFields)
    choice, output = fields.tool_choice, fields.output_config
    tools = [tool for tool in fields.tools if not tool.is_anthropics]
    # Only V4.1 was trained to meet a tool in mid-chat, and without Anthropic's own search none would be found.
    defers = family == V41 and not any(str(tool.type).startswith("tool_search") for tool in fields.tools)
    shown = [tool for tool in tools if not (defers and tool.defer_loading) or tool.name == choice.name] or tools
    history = History({tool.name: tool for tool in tools} if family == V41 else {}, family)
    last_question = max((at for at, message in enumerate(fields.messages) if message.role == "user"), default=0)
    kept = [m for at, m in enumerate(fields.messages) if m.clear_at != "next_user_message" or at >= last_question]
    head = [{"role": "system", "content": system}] if (system := system_text("system", fields.system)) else []
    efforts = [own.effort for message in kept if (own := message.output_config) and own.effort is not None]
    return as_chat(body) | {
        "messages": head + [turn for message in kept for turn in history.turns(message)],
        "continue_final_message": True,
        "tidies_schemas": False,
        "tools": [_chat_tool(tool) for tool in shown],
        "tool_choice": _choice(choice, fields.tools),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "reasoning_effort": efforts[-1] if efforts else output.effort,
        "response_format": output.format and {"type": output.format.get("type"), "json_schema": output.format},
        "stop": body.get("stop_sequences"),
    }


def _choice(choice: ToolChoice, tools: list[Tool]) -> str | Json:
    """A choice among tools that are all left out leaves the model free."""
    chosen = [tool for tool in tools if choice.type == "any" or tool.name == choice.name]
    if choice.type in ("any", "tool") and chosen and all(tool.is_anthropics for tool in chosen):
        return "auto"
    return TOOL_CHOICES.get(choice.type, {"type": "function", "function": {"name": choice.name}})


def _chat_tool(tool: Tool) -> Json:
    given = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema, "strict": tool.strict}
    return {"type": "function", "function": {key: value for key, value in given.items() if value is not None}}


class History:
    """`loadable` are the tools, by name, that a reference declares anew."""

    def __init__(self, loadable: dict[str, Tool], family: str) -> None:
        self._loadable = loadable
        self._family = family

    def turns(self, message: Message) -> list[Json]:
        blocks = _blocks(message.content)
        if message.role == "assistant":
            return [_assistant_turn(blocks)]
        return self._system_turns(blocks) if message.role == "system" else self._user_turns(blocks)

    def _system_turns(self, blocks: list[Block]) -> list[Json]:
        text = _text([block for block in blocks if block.type != "tool_addition"])
        added = [block.tool for block in blocks if block.type == "tool_addition"]
        tools = self._declared([one.definition or self._loadable.get(one.name) for one in added])
        if self._family == V4 and text and not tools:  # even a leading one, as in DeepSeek's API
            return [{"role": "user", "content": reminder(text)}]
        return [{"role": "system", "content": text, "tools": tools}]

    def _user_turns(self, blocks: list[Block]) -> list[Json]:
        turns: list[Json] = []
        every_block = list(blocks)
        for are_results, run in itertools.groupby(blocks, lambda block: block.type == "tool_result"):
            if not are_results:
                turns.append({"role": "user", "content": _content(list(run))})
                continue
            for block in run:
                every_block += (inner := block.inner())
                turns.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": _content(inner)})
        tools = self._declared([self._loadable.get(one.tool_name) for one in every_block if one.tool_name])
        return (turns or [{"role": "user", "content": ""}]) + ([{"role": "system", "tools": tools}] if tools else [])

    def _declared(self, tools: list[Tool | None]) -> list[Json]:
        return [_chat_tool(tool) for tool in tools if tool and not tool.is_anthropics]


def _assistant_turn(blocks: list[Block]) -> Json:
    """What Anthropic's own tools did, in a chat that began there, is left out."""
    calls = [{"id": b.id, "function": {"name": b.name, "arguments": b.input}} for b in blocks if b.type == "tool_use"]
    others = [block for block in blocks if not block.type.endswith(("tool_use", "_tool_result", "thinking"))]
    reasoning = SEPARATOR.join(block.thinking for block in blocks if block.type == "thinking")
    text = SEPARATOR.join(itertools.dropwhile(lambda text: not text, map(_block_text, others)))
    return {"role": "assistant", "content": text, "reasoning_content": reasoning, "tool_calls": calls}


def _blocks(content: str | list[Block]) -> list[Block]:
    return [Block("text", content)] if isinstance(content, str) else content


def _text(blocks: list[Block]) -> str:
    return SEPARATOR.join(map(_block_text, blocks))


def _content(blocks: list[Block]) -> str | list[Json]:
    return content_of(
        "messages", [_image(b) if b.type == "image" else ContentPart("text", _block_text(b)) for b in blocks]
    )


def _image(block: Block) -> ContentPart:
    source = read_value("messages", block.source, Source)
    if source.type not in ("base64", "url"):
        raise RequestError("messages", f"finback does not support image content from a {source.type} source")
    return ContentPart("image_url", image_url=source.url if source.type == "url" else f"data:;base64,{source.data}")


def _block_text(block: Block) -> str:
    if block.type == "tool_reference":
        return block.tool_name
    if block.type == "search_result":
        content = text_of("messages", read_value("messages", block.content, Content))
        return _labelled(Title=block.title, Source=read_value("messages", block.source, str | None), Content=content)
    if block.type != "document":
        return text_of("messages", [ContentPart(block.type, block.text)])
    source = read_value("messages", block.source, Source)
    if source.type not in ("text", "content"):
        raise RequestError("messages", f"finback does not support a document from a {source.type} source, only text")
    text = source.data if source.type == "text" else text_of("messages", source.content)
    return SEPARATOR.join(filter(None, [_labelled(Title=block.title, Context=block.context), text]))


def _labelled(**values: str | None) -> str:
    return "\n".join(f"{label}: {value}" for label, value in values.items() if value)
