"""`/tokenize` and `/detokenize`."""

import asyncio

from msgspec import Struct

from finback.entrypoints.chat import encode_chat
from finback.entrypoints.replies import Json
from finback.errors import RequestError
from finback.tokenizer.fields import check_token_ids, in_batch, read_fields, read_value
from finback.tokenizer.limits import Quota
from finback.tokenizer.manager import Sender, TokenizerManager


class TokenizeFields(Struct, frozen=True):
    prompt: str | list[str] | None = None
    add_special_tokens: bool = True


class DetokenizeFields(Struct, frozen=True):
    tokens: list[int | list[int]]
    skip_special_tokens: bool = True


async def tokenize(body: Json, manager: TokenizerManager, sender: Sender) -> Json:
    codec, fields = manager.processor.need_codec("prompt"), read_fields(body, TokenizeFields)
    if (fields.prompt is None) == (body.get("messages") is None):
        raise RequestError("prompt", "give either prompt or messages")
    limit = {"max_model_len": manager.config.context_length}
    if fields.prompt is None:
        rows = [await encode_chat(body, manager, sender)]
    else:
        texts = [fields.prompt] if isinstance(fields.prompt, str) else fields.prompt
        await asyncio.to_thread(Quota(is_limited=True).check_texts, "prompt", texts, codec)
        rows = await asyncio.to_thread(codec.encode, texts, add_special_tokens=fields.add_special_tokens)
    if isinstance(fields.prompt, list):
        return {"tokens": rows, "count": [len(row) for row in rows], **limit}
    return {"tokens": rows[0], "count": len(rows[0]), **limit}


def detokenize(body: Json, manager: TokenizerManager) -> Json:
    codec, fields = manager.processor.need_codec("tokens"), read_fields(body, DetokenizeFields)
    is_batch = bool(fields.tokens) and isinstance(fields.tokens[0], list)
    rows = []
    for index, row in enumerate(fields.tokens if is_batch else [fields.tokens]):
        with in_batch(index if is_batch else None):
            rows.append(read_value("tokens", row, list[int]))
            check_token_ids("tokens", rows[-1], manager.config.model.vocab_size)
    texts = codec.tokenizer.decode_batch(rows, skip_special_tokens=fields.skip_special_tokens)
    return {"text": texts if is_batch else texts[0]}
