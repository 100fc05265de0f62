"""Chats to token ids, by the checkpoint's Jinja template or by DeepSeek's own encoding."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox
from msgspec.structs import replace

from finback.config import Config
from finback.errors import RequestError, StartupError
from finback.tokenizer.codec import Codec
from finback.tokenizer.conversation import (
    DSML,
    THINK_END,
    THINK_START,
    Chat,
    ChatEncoder,
    Prompt,
    Start,
    Turn,
    parser_config_of,
)
from finback.tokenizer.deepseek import ENCODINGS, DeepseekEncoder
from finback.tokenizer.deepseek_v32 import V32Encoder
from finback.tokenizer.quoting import Quoter

# Stands at the end of a message to continue, to find that place whatever the template does to the text around it.
CONTINUE_MARK = "\ue000continue\ue000"
UNREAD_CALLS = "finback reads tool calls only in DeepSeek's format; see --tool-call-parser"


def load_chat_encoder(config: Config, codec: Codec) -> ChatEncoder | None:
    family = config.model.family
    is_deepseek = family in (*ENCODINGS, "deepseek_v32")
    # V4.1's release holds a template, but one that differs from DeepSeek's own encoding, and from its defaults.
    if family in ENCODINGS and not config.chat_template:
        return DeepseekEncoder(codec, family, config.vision.image_token_id if config.vision else None)
    source = _template_source(config, codec)
    if not source:
        return V32Encoder(codec) if is_deepseek else None

    def parses(flag: str | None, sign: str) -> bool:
        return sign in source if flag == "auto" or (flag is None and is_deepseek) else flag is not None

    # Most of DeepSeek's control tokens are not marked special.
    quoter = Quoter(codec, codec.tokenizer.get_added_tokens_decoder() if is_deepseek else codec.special_ids)
    thinks, calls = parses(config.reasoning_parser, THINK_END), parses(config.tool_call_parser, DSML)
    return TemplateEncoder(source, codec, quoter, reads_reasoning=thinks, reads_calls=calls)


def _template_source(config: Config, codec: Codec) -> str | None:
    path = Path(config.chat_template or codec.folder / "chat_template.jinja").expanduser()
    if config.chat_template or path.exists():
        try:
            source = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise StartupError(f"cannot read the chat template ({error}); give --chat-template a UTF-8 file") from None
        if config.chat_template and ("messages" not in source or path.suffix == ".json"):
            raise StartupError(f"{path} is not a template that reads `messages`; give --chat-template a Jinja file")
        return source
    stored = codec.settings.get("chat_template")
    if isinstance(stored, list):
        return next((entry["template"] for entry in stored if entry["name"] == "default"), None)
    return stored


class TemplateEncoder:
    """Renders as Transformers does, in a sandbox: a template is code from whoever made the checkpoint."""

    reads_images = False

    def __init__(self, source: str, codec: Codec, quoter: Quoter, *, reads_reasoning: bool, reads_calls: bool) -> None:
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"line {error.lineno} of the chat template is invalid ({error.message}); give --chat-template another"
            ) from None
        self._codec = codec
        self._quoter = quoter
        self._reads_format = "response_format" in source
        self.reads_reasoning = reads_reasoning
        self.reads_calls = reads_calls

    def encode(self, chat: Chat) -> Prompt:
        if chat.tools and not self.reads_calls:
            raise RequestError("tools", UNREAD_CALLS)
        try:
            text = self._render(chat)
        except RequestError:
            if chat.variables.get("reasoning_effort") != "none":
                raise
            # Few templates know this level, and the switches say the same.
            variables = {name: value for name, value in chat.variables.items() if name != "reasoning_effort"}
            text = self._render(replace(chat, variables=variables))
        start: Start = "answer"
        if self.reads_reasoning and not chat.continues and not text.rstrip().endswith(THINK_END):
            start = "reasoning" if text.rstrip().endswith(THINK_START) else "either"
        return Prompt(self._quoter.encode(text), parser_config_of(chat, start))

    def _render(self, chat: Chat) -> str:
        messages = [self._quoter.quote(_template_message(turn)) for turn in chat.turns]
        if chat.continues:
            messages[-1]["content"] += CONTINUE_MARK
        if self._reads_format and chat.response_format is not None:  # DeepSeek's templates look for it here
            messages[:0] = [] if messages[0]["role"] == "system" else [{"role": "system", "content": ""}]
            messages[0]["response_format"] = self._quoter.quote(chat.response_format)
        tools = [{"type": "function", "function": self._quoter.quote(tool)} for tool in chat.head_tools]
        defaults = {**self._codec.named_tokens(), "tools": tools or None, "documents": None}
        try:
            text = self._template.render(
                defaults | {"add_generation_prompt": not chat.continues} | chat.variables | {"messages": messages}
            )
        except Exception as error:  # a template can raise whatever its expressions do
            raise RequestError("messages", f"the chat template refused them: {error}") from None
        if chat.continues:
            text, mark, _ = text.rpartition(CONTINUE_MARK)
            if not mark:
                raise RequestError("continue_final_message", "the chat template leaves out the last message")
        return text


def _template_message(turn: Turn) -> dict[str, Any]:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.parameters()}}
        for call in turn.calls
    ]
    given = {"name": turn.name, "reasoning_content": turn.reasoning, "tool_calls": calls, "tool_call_id": turn.call_id}
    return {"role": turn.role, "content": turn.text()} | {key: value for key, value in given.items() if value}


class GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only has to render its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which changes the prompt."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
