"""A chat as every API hands it to an encoder, and the parts that its reply is read into."""

import itertools
import json
import uuid
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, Protocol

import msgspec
from msgspec import Struct
from msgspec.structs import replace

THINK_START, THINK_END, DSML = "<think>", "</think>", "｜DSML｜"
SEPARATOR = "\n\n"  # between the parts of a message, as DeepSeek's API joins them
# Stands for an image in a turn's content. No client can know it, so a placeholder that a message quotes stays text.
IMAGE_PLACE = f"<{uuid.uuid4().hex}>"
ANY_OBJECT = {"type": "json_object"}  # the response format that has no schema

Role = Literal["system", "user", "assistant", "tool", "latest_reminder"]
Start = Literal["reasoning", "more_reasoning", "answer", "either"]  # with `either`, the model may open a thought


class Call(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # a JSON object, unless the model wrote it badly

    def parameters(self) -> dict[str, Any]:
        """Arguments that are no JSON object become one string, as in DeepSeek's own encoders."""
        try:
            return msgspec.json.decode(self.arguments or "{}", type=dict)
        except (msgspec.DecodeError, RecursionError):
            return {"arguments": self.arguments}


class Turn(Struct, frozen=True):
    role: Role
    content: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""  # the call that a tool's turn answers
    name: str = ""
    tools: tuple[dict[str, Any], ...] = ()  # that a later system turn declares
    images: tuple[str, ...] = ()  # the source for each `IMAGE_PLACE`

    def text(self) -> str:
        """For the formats that cannot declare tools in a turn. The heading is V4.1's."""
        schemas = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in self.tools)
        return SEPARATOR.join(filter(None, [self.content, schemas and f"### Updated Tool Schemas\n\n{schemas}"]))


class Chat(Struct, frozen=True, kw_only=True):
    turns: list[Turn]
    tools: list[dict[str, Any]] = []  # OpenAI's function definitions, with their keys in the client's order
    late_tools: frozenset[str] = frozenset()  # the names of those that only a turn declares
    tidies_schemas: bool = True  # of strict tools, as DeepSeek's API does on OpenAI's routes
    response_format: dict[str, Any] | None = None  # a schema, or `ANY_OBJECT`
    thinking: bool = False
    continues: bool = False  # the reply extends the last turn, which is the assistant's
    variables: dict[str, Any] = {}  # `chat_template_kwargs`, with the request's `reasoning_effort`
    single_call: bool = False
    must_call: bool = False
    called_tool: str = ""  # the one that it must call, if it has no choice

    @property
    def head_tools(self) -> list[dict[str, Any]]:
        return [tool for tool in self.tools if tool["name"] not in self.late_tools]


def reminder(text: str) -> str:
    """How DeepSeek's API gives a system message to a model that has no place for one."""
    return f"<system-reminder>\n{text}\n</system-reminder>"


def split_head(turns: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    """The leading system turns, and the rest. Moving a later one to the head would leave the cache nothing to serve."""
    head = list(itertools.takewhile(lambda turn: turn.role == "system", turns))
    rest = turns[len(head) :]
    return head, [replace(t, content=reminder(t.text()), tools=()) if t.role == "system" else t for t in rest]


class ParserConfig(Struct, frozen=True, kw_only=True):
    """How to find the reasoning and the tool calls in an output."""

    start: Start
    has_tools: bool
    single_call: bool
    schemas: dict[str, Any] = {}  # of each tool's parameters, by its name


def parser_config_of(chat: Chat, start: Start | None = None) -> ParserConfig | None:
    """Nothing if the output is only an answer. `start` defaults to where DeepSeek's own prompts end."""
    if start is None:
        resumed: Start = "answer" if chat.turns[-1].content else "more_reasoning"
        start = "answer" if not chat.thinking else resumed if chat.continues else "reasoning"
    if start == "answer" and not chat.tools:
        return None
    schemas = {tool["name"]: tool.get("parameters") or {} for tool in chat.tools}
    return ParserConfig(start=start, has_tools=bool(chat.tools), single_call=chat.single_call, schemas=schemas)


def start_of(input_ids: list[int], chat: Chat, marks: list[int | None]) -> Start:
    """For a prompt that the client encoded. `marks` are the ids that open a thought, close one and end a turn."""
    last = next((token_id for token_id in reversed(input_ids) if token_id in marks), None)
    if last is None or last == marks[2]:
        return "reasoning" if chat.thinking else "answer"
    return "answer" if last == marks[1] else "reasoning" if last == input_ids[-1] else "more_reasoning"


class Prompt(NamedTuple):
    input_ids: list[int]
    parser_config: ParserConfig | None
    images: tuple[str, ...] = ()  # the source for each placeholder among the ids


class ChatEncoder(Protocol):
    reads_reasoning: bool
    reads_calls: bool
    reads_images: bool

    def encode(self, chat: Chat) -> Prompt:
        """May be called from any thread."""


class Part(NamedTuple):
    """A stretch of a reply. The text of a `call` is the tool's name, and its `arguments` follow it."""

    kind: Literal["reasoning", "text", "call", "arguments"]
    text: str


def join_parts(parts: Iterable[Part]) -> list[Part]:
    """Drops empty parts and joins neighbours of one kind, except calls."""
    joined: list[Part] = []
    for kind, run in itertools.groupby((part for part in parts if part.text), lambda part: part.kind):
        group = list(run)
        joined += group if kind == "call" else [Part(kind, "".join(part.text for part in group))]
    return joined
