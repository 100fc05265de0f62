"""The replies of Anthropic's `/v1/messages`, whose parts are content blocks."""

import uuid

from finback.entrypoints.chat import as_object, refuse_abort
from finback.entrypoints.replies import Json
from finback.errors import ContextOverflowError, KnownRefusalError
from finback.tokenizer.conversation import Part
from finback.tokenizer.manager import TokenizerManager
from finback.tokenizer.sequence import RequestOutput, TokenizedRequest

DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "arguments": ("input_json_delta", "partial_json"),
}


def overflow(error: ContextOverflowError) -> KnownRefusalError:
    """Claude Code compacts its history on the first of these, and lowers `max_tokens` on the second."""
    num_prompt, num_new, limit = error.num_prompt_tokens, error.num_new_tokens, error.limit
    words = f"prompt is too long: {num_prompt} tokens > {limit} maximum"
    if num_new:
        words = (
            f"input length and `max_tokens` exceed context limit: {num_prompt} + {num_new} > {limit}, "
            "decrease input length or `max_tokens` and try again"
        )
    return KnownRefusalError(error.field, words)


class MessagesRenderer:
    def __init__(self, manager: TokenizerManager, model: str, req: TokenizedRequest) -> None:
        self._reports_cache = manager.config.enable_cache_report
        self._num_prompt_tokens = req.message.num_prompt_tokens
        self._id = f"msg_{uuid.uuid4().hex}"
        self._head = {"id": self._id, "type": "message", "role": "assistant", "model": model}
        self._has_begun = False
        self._kinds: list[str] = []  # of the blocks so far; the last is open

    def reply(self, finals: list[RequestOutput]) -> Json:
        (update,) = finals
        content: list[Json] = []
        for part in update.reply_parts():
            if part.kind == "arguments":
                content[-1]["input"] = as_object(part.text)
            else:
                content.append(self._block(part))
        return self._head | {"content": content, **_stop(update), **self._facts(update)}

    def events(self, update: RequestOutput) -> list[Json]:
        events: list[Json] = []
        if not self._has_begun:
            self._has_begun = True
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, **self._facts(update)}
            events.append({"type": "message_start", "message": self._head | empty})
        for part in update.reply_parts():
            events += self._part_events(part)
        if update.finish_reason:
            last = {"type": "message_delta", "delta": _stop(update), **self._facts(update)}
            events += [*self._close_block(), last]
        return events

    def heartbeat(self) -> list[Json]:
        return [{"type": "ping"}]

    def closing_events(self) -> list[Json]:
        return [{"type": "message_stop"}]

    def _part_events(self, part: Part) -> list[Json]:
        events: list[Json] = []
        if part.kind == "call" or (part.kind != "arguments" and self._kinds[-1:] != [part.kind]):
            events += self._close_block()
            self._kinds.append(part.kind)
            events.append(self._block_event("start", content_block=self._block(part, is_whole=False)))
        if part.kind in DELTAS:
            kind, key = DELTAS[part.kind]
            events.append(self._block_event("delta", delta={"type": kind, key: part.text}))
        return events

    def _close_block(self) -> list[Json]:
        if self._kinds[-1:] == ["reasoning"]:
            signature = self._block_event("delta", delta={"type": "signature_delta", "signature": self._id})
            return [signature, self._block_event("stop")]
        return [self._block_event("stop")] if self._kinds else []

    def _block_event(self, name: str, **fields: Json) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._kinds) - 1, **fields}

    def _block(self, part: Part, *, is_whole: bool = True) -> Json:
        """Clients drop thinking that has no signature, so the message's id stands in for one."""
        if part.kind == "call":
            return {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex}", "name": part.text, "input": {}}
        text, signature = (part.text, self._id) if is_whole else ("", "")
        if part.kind == "reasoning":
            return {"type": "thinking", "thinking": text, "signature": signature}
        return {"type": "text", "text": text}

    def _facts(self, update: RequestOutput) -> Json:
        return {"usage": self._usage(update), "metadata": {"weight_version": update.weight_version}}

    def _usage(self, update: RequestOutput) -> Json:
        """Unlike OpenAI's count of the input, this one leaves out what the cache served."""
        cached = update.cached_tokens if self._reports_cache else 0
        return {
            "input_tokens": self._num_prompt_tokens - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": update.num_output_tokens,
        }


def _stop(update: RequestOutput) -> Json:
    finish_reason = refuse_abort(update)
    if isinstance(finish_reason.matched, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": finish_reason.matched}
    reason = "max_tokens" if finish_reason.kind == "length" else "tool_use" if finish_reason.has_calls else "end_turn"
    return {"stop_reason": reason, "stop_sequence": None}
