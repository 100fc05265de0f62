"""The choices in a reply of `/v1/chat/completions`."""

import math
import uuid
from collections import Counter, defaultdict

from finback.entrypoints.chat import ReplyFields
from finback.entrypoints.replies import GenerateRenderer, Json
from finback.tokenizer.conversation import THINK_END, Part, join_parts
from finback.tokenizer.manager import TokenizerManager
from finback.tokenizer.sequence import RequestOutput, TokenizedRequest

IMPOSSIBLE_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity


class ChatChoices:
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, manager: TokenizerManager, reqs: list[TokenizedRequest], fields: ReplyFields) -> None:
        self._codec = manager.processor.need_codec("messages")
        self._reqs = reqs
        self._native = GenerateRenderer(manager, reqs, is_batch=True)
        self._fields = fields
        self._begun: set[int] = set()
        self._thinking: set[int] = set()  # the choices whose content ends in reasoning
        self._held: defaultdict[int, list[Part]] = defaultdict(list)
        self._num_calls: Counter[int] = Counter()

    def choice(self, update: RequestOutput) -> Json:
        texts = {"text": "", "reasoning": ""}
        calls: list[Json] = []
        for kind, text in self._parts(update):
            if kind == "call":
                calls.append(_call(text))
            elif kind == "arguments":
                calls[-1]["function"]["arguments"] += text
            else:
                texts[kind] += text
        message = {
            "role": "assistant",
            "content": texts["text"] or (None if calls else ""),
            "reasoning_content": texts["reasoning"] or None,
            "tool_calls": calls or None,
        }
        return {"message": message, "logprobs": self._logprobs(update)} | self._extras(update)

    def _extras(self, update: RequestOutput) -> Json:
        extras: Json = {}
        if self._fields.return_token_ids or self._fields.return_prompt_token_ids:
            extras["prompt_token_ids"] = self._reqs[update.index].message.prompt_ids()
        if self._fields.return_token_ids:  # under SGLang's name and vLLM's
            extras |= dict.fromkeys(("response_token_ids", "token_ids"), update.token_ids)
        if self._fields.return_meta_info:
            extras["meta_info"] = self._native.meta_info(update)
        return extras

    def deltas(self, update: RequestOutput) -> list[Json]:
        deltas: list[Json] = []
        for part in self._parts(update):
            deltas.append({"delta": self._delta(update.index, part)})
        if self._fields.logprobs and update.output_logprobs:
            deltas = deltas or [{"delta": {"content": "", "reasoning_content": None}}]
            deltas[-1]["logprobs"] = self._logprobs(update)
        if update.index not in self._begun:
            self._begun.add(update.index)
            deltas.insert(0, {"delta": {"role": "assistant", "content": "", "reasoning_content": None}})
        if update.finish_reason:
            deltas.append({"delta": {"reasoning_content": None}})
        return deltas

    def _delta(self, index: int, part: Part) -> Json:
        """OpenAI's client has the attribute `reasoning_content` only if the key is there, so every delta has it."""
        if part.kind == "text":
            return {"content": part.text, "reasoning_content": None}
        if part.kind == "reasoning":
            return {"reasoning_content": part.text}
        self._num_calls[index] += part.kind == "call"
        call = _call(part.text) if part.kind == "call" else {"function": {"arguments": part.text}}
        return {"tool_calls": [{"index": self._num_calls[index] - 1, **call}], "reasoning_content": None}

    def _parts(self, update: RequestOutput) -> list[Part]:
        if self._fields.separate_reasoning:
            return update.reply_parts() if self._fields.stream_reasoning else self._whole_thought(update)
        parts = []
        for part in update.reply_parts():
            if part.kind == "reasoning":
                self._thinking.add(update.index)
            elif update.index in self._thinking:
                self._thinking.remove(update.index)
                parts.append(Part("text", THINK_END))
            parts.append(Part("text", part.text) if part.kind == "reasoning" else part)
        return parts

    def _whole_thought(self, update: RequestOutput) -> list[Part]:
        """Holds the reasoning back until something follows it."""
        parts = update.reply_parts()
        self._held[update.index] += parts
        is_over = update.finish_reason or any(part.kind != "reasoning" for part in parts)
        return join_parts(self._held.pop(update.index)) if is_over else []

    def _logprobs(self, update: RequestOutput) -> Json | None:
        if not self._fields.logprobs:
            return None
        content = [
            self._token(token_id, entry.logprob)
            | {"top_logprobs": list(map(self._token, entry.top_ids, entry.top_logprobs))}
            for token_id, entry in zip(update.token_ids, update.output_logprobs, strict=True)
        ]
        return {"content": content}

    def _token(self, token_id: int, logprob: float) -> Json:
        return {
            "token": self._codec.token_text(token_id),
            "bytes": list(self._codec.token_bytes(token_id)),
            "logprob": logprob if math.isfinite(logprob) else IMPOSSIBLE_LOGPROB,
        }


def _call(name: str) -> Json:
    return {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": {"name": name, "arguments": ""}}
