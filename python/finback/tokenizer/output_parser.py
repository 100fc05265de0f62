"""Reads a chat's output, token by token, into reasoning, text and DSML tool calls.

Markup is known by its token ids: the same characters spelled in smaller tokens are text. So that one pattern can find
the tags, each markup token enters the text as a lone surrogate, which no detokenised text contains.
"""

import functools
import re

import regex

from finback.tokenizer.arguments import Arguments
from finback.tokenizer.codec import Codec
from finback.tokenizer.conversation import DSML, THINK_END, THINK_START, ParserConfig, Part

MARKS = {THINK_END: "\ud800", DSML: "\ud801"}
SPELLINGS = str.maketrans({mark: spelling for spelling, mark in MARKS.items()})
UNNAMED = "unnamed"  # stands for the empty name of a call, which clients take for a broken stream

# Every repeat is bounded, and with it the text that is held back and searched again at each token.
NEWLINES = r"(?P<newlines>\n{0,32})"
# A tag ends at the `>` after its last attribute, or else with its line.
ATTRIBUTES = r"""(?:"[^\n\ud800\ud801]{0,512}?(?:(?:"|true|false) ?/?>|(?=\n))|>|(?=\n))"""
TAG_BODY = r"""(?P<body>[^">\n\ud800\ud801]{0,128}""" + ATTRIBUTES + ")"
MAY_BEGIN_MARKUP = re.compile(r"[\n<\ud800]")
TAG_NAME = regex.compile(r"\s*(invoke|parameter|\w*calls|tool|)")
NAME_ATTRIBUTE = regex.compile(r"""name\s*=\s*["']?(.*?)["']?\s*(?:string\s*=|/?>?$)""")
STRING_ATTRIBUTE = regex.compile(r"""string\s*=\s*["']?(true|false)""")


@functools.cache
def _pattern(think_end: str, dsml: str | None, is_loose: bool) -> regex.Pattern:
    """A loose pattern also takes the tags of a call whose DSML token is spelled out or missing."""
    tag = (
        rf"|<(?P<slash>/?)(?:(?P<token>{dsml}){rf'|{DSML}|(?=invoke|parameter)' * is_loose}){TAG_BODY}" if dsml else ""
    )
    return regex.compile(f"{NEWLINES}(?:(?P<think_end>{think_end}){tag})")


class OutputParser:
    def __init__(self, parser_config: ParserConfig, codec: Codec) -> None:
        self.num_reasoning_tokens = 0  # the tags around the reasoning included
        self._schemas = parser_config.schemas
        ids = {spelling: codec.tokenizer.token_to_id(spelling) for spelling in (THINK_START, *MARKS)}
        self._spellings = {ids[spelling]: spelling for spelling in MARKS}
        # A model whose tokenizer lacks one of the tokens can only spell it.
        think_end, dsml = (spelling if ids[spelling] is None else mark for spelling, mark in MARKS.items())
        self._dsml = dsml
        self._patterns = [
            _pattern(think_end, dsml if parser_config.has_tools else None, loose) for loose in (False, True)
        ]
        self._opening_id = ids[THINK_START] if parser_config.start == "either" else None
        self._is_reasoning = parser_config.start in ("reasoning", "more_reasoning")
        self._strips_newlines = parser_config.start == "reasoning"
        self._held = ""  # it may be the beginning of a tag
        self._gap: list[str] | None = None  # the white space since a tag, which counts only if text follows
        self._has_text = False
        self._call: Arguments | None = None
        self._is_in_block = False
        self._is_loose = False
        self._parts: list[Part] = []

    def add(self, token_id: int, piece: str) -> list[Part]:
        """Takes a token and the text that it completes."""
        opens_thought, self._opening_id = token_id == self._opening_id, None if piece else self._opening_id
        if opens_thought:
            self._is_reasoning = self._strips_newlines = True
            piece = ""
        elif spelling := self._spellings.get(token_id):
            piece = piece.removesuffix(spelling) + MARKS[spelling]
        self.num_reasoning_tokens += self._is_reasoning and not self._is_in_block and not self._call
        self._scan(piece)
        return self._take()

    def finish(self, rest: str, *, is_cut: bool) -> list[Part]:
        """Releases what was held back, less an unfinished tag. A call is closed unless the output was cut."""
        self._scan(rest)
        if not (self._dsml in self._held or (is_cut and "<" in self._held)):
            self._add_text(self._held)
        if self._call and is_cut:
            self._add_arguments(self._call.cut())
        else:
            self._close_call()
        return self._take()

    def _take(self) -> list[Part]:
        parts, self._parts = self._parts, []
        return parts

    def _scan(self, piece: str) -> None:
        text = self._held + piece
        if not MAY_BEGIN_MARKUP.search(text):  # the usual case, found in a fraction of the time
            self._add_text(text)
            return
        while (found := self._patterns[self._is_loose].search(text, partial=True, concurrent=False)) and found[0]:
            self._add_text(text[: found.start()])
            if found.partial:
                self._held = found[0]
                return
            self._end_thought(found[0]) if found["think_end"] else self._read_tag(found)
            text = text[found.end() :]
        self._add_text(text)
        self._held = ""

    def _end_thought(self, written: str) -> None:
        """In a value or amid the answer it is text. One that only repeats the end of the thought is dropped."""
        if self._call and self._call.is_in_value:
            self._add_text(written)
        elif self._is_reasoning:
            self._close_call()
            self._is_in_block = self._is_loose = False
            self._is_reasoning, self._strips_newlines = False, True
        elif self._has_text and not self._call and not self._is_in_block:
            self._add_text(written)
        else:
            self._add_text(written[: len(written) - len(written.lstrip("\n"))])

    def _read_tag(self, tag: regex.Match) -> None:
        kind = TAG_NAME.match(tag["body"])[1]  # type: ignore[index]
        is_in_value = self._call is not None and self._call.is_in_value
        if not (is_in_value and tag["slash"]) and (not kind or (kind == "parameter" and not self._call)):
            self._add_text(tag[0])
            return
        if self._call and is_in_value:
            self._add_text(tag["newlines"] if tag["slash"] and kind in ("parameter", "") else "")
            self._add_arguments(self._call.close_value())
        if kind not in ("parameter", ""):
            self._close_call()
            self._gap = []
            self._is_in_block = self._is_in_block if kind == "invoke" else not tag["slash"]
        if kind in ("invoke", "parameter") and not tag["slash"]:
            self._open(kind, tag["body"])
        # Only its own kind of tag ends a value, so that a value can quote the other kind.
        is_in_value = self._call is not None and self._call.is_in_value
        self._is_loose = not tag["token"] if is_in_value else self._is_in_block or self._call is not None

    def _open(self, kind: str, body: str) -> None:
        name = found[1] if (found := NAME_ATTRIBUTE.search(body)) else ""
        if kind == "invoke":
            self._call = Arguments(self._schemas.get(name, {}))
            self._parts.append(Part("call", name or UNNAMED))
        elif self._call:
            string = STRING_ATTRIBUTE.search(body)
            self._add_arguments(self._call.open_value(name, string[1] if string else None))
        if self._call and body.endswith("/>"):
            self._close_call() if kind == "invoke" else self._add_arguments(self._call.close_value())

    def _close_call(self) -> None:
        if self._call:
            self._add_arguments(self._call.close())
        self._call = None

    def _add_arguments(self, text: str) -> None:
        if text:
            self._parts.append(Part("arguments", text))

    def _add_text(self, text: str) -> None:
        text = text if text.isascii() else text.translate(SPELLINGS)
        if self._call:
            self._add_arguments(self._call.add(text))
            return
        if self._gap is not None:
            self._gap.append(text)
            if not text.strip():
                return
            text, self._gap = "".join(self._gap), None
            self._strips_newlines = not self._has_text
        if text := text.lstrip("\n") if self._strips_newlines else text:
            self._strips_newlines = False
            self._has_text |= not self._is_reasoning
            self._parts.append(Part("reasoning" if self._is_reasoning else "text", text))
