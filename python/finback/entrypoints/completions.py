"""`/v1/completions`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from msgspec import Meta, Struct

from finback.entrypoints.openai import RENAMED, CommonFields, generate_fields
from finback.entrypoints.replies import Json, prompt_part
from finback.errors import ContextOverflowError
from finback.messages.requests import Logprobs
from finback.tokenizer.codec import Codec, Detokenizer
from finback.tokenizer.fields import read_fields
from finback.tokenizer.sequence import RequestOutput, TokenizedRequest

DEFAULT_MAX_TOKENS = 16
FIELD_NAMES = RENAMED | {"text": "prompt", "input_ids": "prompt", "top_logprobs_num": "logprobs"}


class CompletionFields(Struct, frozen=True, kw_only=True):
    prompt: str | Annotated[list, Meta(min_length=1)]
    echo: bool = False
    logprobs: Annotated[int, Meta(ge=0)] | None = None
    return_token_ids: bool = False


def read_completion(body: Json) -> tuple[CompletionFields, Json]:
    """Also returns the request as `/generate`'s fields."""
    fields = read_fields(body, CompletionFields)
    is_text = isinstance(fields.prompt, str) or isinstance(fields.prompt[0], str)
    return fields, generate_fields(body, {"max_new_tokens": DEFAULT_MAX_TOKENS}) | {
        "text" if is_text else "input_ids": fields.prompt,
        "add_special_tokens": body.get("add_special_tokens"),
        "return_logprob": fields.logprobs is not None,
        "top_logprobs_num": fields.logprobs,
        "logprob_start_len": 0 if fields.echo else -1,
    }


@contextmanager
def wording_overflow() -> Iterator[None]:
    """Clients know a prompt that is too long by the words of OpenAI's completions."""
    try:
        yield
    except ContextOverflowError as error:
        num_prompt, num_new = error.num_prompt_tokens, error.num_new_tokens
        error.problem = (
            f"This model's maximum context length is {error.limit} tokens, however you requested "
            f"{num_prompt + num_new} tokens ({num_prompt} in your prompt; {num_new} for the completion). "
            "Please reduce your prompt; or completion length."
        )
        raise


class CompletionChoices:
    reply_object = chunk_object = "text_completion"

    def __init__(
        self, fields: CompletionFields, common: CommonFields, reqs: list[TokenizedRequest], codec: Codec
    ) -> None:
        self._fields = fields
        self._n = common.n
        self._reqs = reqs
        self._codec = codec
        self._cursors: dict[int, TextCursor] = {}

    def deltas(self, update: RequestOutput) -> list[Json]:
        return [self.choice(update)]

    def choice(self, update: RequestOutput) -> Json:
        req, is_first = self._reqs[update.index], update.index not in self._cursors
        if is_first:
            self._cursors[update.index] = TextCursor(self._codec, skip_special_tokens=req.skip_special_tokens)
        cursor = self._cursors[update.index]
        echo = self._prompt_text(req, update.index) if is_first and self._fields.echo else ""
        choice: Json = {"text": echo + update.text}
        if self._fields.return_token_ids:
            choice["token_ids"] = update.token_ids
            choice["prompt_token_ids"] = req.message.prompt_ids() if is_first else None
        if self._fields.logprobs is None:
            return choice
        prompt_ids, prompt_logprobs = prompt_part(req, update) if is_first else ([], [])
        offsets = self._prompt_offsets(prompt_ids, echo)
        cursor.offset += len(echo)
        entries = [*prompt_logprobs, *update.output_logprobs]
        logprobs = {
            "tokens": [self._codec.token_text(token_id) for token_id in prompt_ids + update.token_ids],
            "token_logprobs": [entry and entry.logprob for entry in entries],
            "top_logprobs": [entry and self._alternatives(entry) for entry in entries],
            "text_offset": offsets + [cursor.advance(token_id) for token_id in update.token_ids],
        }
        return choice | {"logprobs": logprobs}

    def _prompt_text(self, req: TokenizedRequest, index: int) -> str:
        given = self._fields.prompt
        prompt = given if isinstance(given, str) else given[0 if isinstance(given[0], int) else index // self._n]
        return prompt if isinstance(prompt, str) else self._codec.decode(req.message.prompt_ids())

    def _prompt_offsets(self, prompt_ids: list[int], echo: str) -> list[int]:
        """Counts back from the end, since the tokenizer may have put a token or a space before the text."""
        cursor = TextCursor(self._codec, skip_special_tokens=False)
        offsets = [cursor.advance(token_id) for token_id in prompt_ids]
        added = max(0, cursor.offset - len(echo))
        return [max(0, offset - added) for offset in offsets]

    def _alternatives(self, entry: Logprobs) -> dict[str, float]:
        """Tokens that hold part of a character share one spelling; the likeliest keeps it."""
        alternatives: dict[str, float] = {}
        for token_id, logprob in zip(entry.top_ids, entry.top_logprobs, strict=True):
            alternatives.setdefault(self._codec.token_text(token_id), logprob)
        return alternatives


class TextCursor:
    """Tells where in the decoded text each token begins."""

    def __init__(self, codec: Codec, *, skip_special_tokens: bool) -> None:
        self._detokenizer = Detokenizer(codec, skip_special_tokens=skip_special_tokens)
        self.offset = 0

    def advance(self, token_id: int) -> int:
        offset = self.offset
        self.offset += len(self._detokenizer.add(token_id))
        return offset
