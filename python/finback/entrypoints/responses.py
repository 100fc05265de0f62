"""The replies of OpenAI's `/v1/responses`, whose parts are output items."""

import time
import uuid

import orjson

from finback.entrypoints import chat
from finback.entrypoints.replies import Json
from finback.entrypoints.responses_tools import Target, Toolbox, custom_input
from finback.errors import ContextOverflowError, KnownRefusalError, RequestError
from finback.tokenizer.conversation import Part
from finback.tokenizer.fields import read_value
from finback.tokenizer.manager import TokenizerManager
from finback.tokenizer.sequence import RequestOutput, TokenizedRequest

ECHOED: Json = {"instructions": None, "max_output_tokens": None, "metadata": {}, "parallel_tool_calls": True}
ECHOED |= {"reasoning": None, "temperature": None, "top_p": None, "tool_choice": "auto", "tools": []}
ECHOED_SCALARS = {"max_output_tokens": int, "parallel_tool_calls": bool, "temperature": float, "top_p": float}
TEXT_EVENTS = {"reasoning": "reasoning_text", "text": "output_text"}  # a kind of part -> its text's name in events
CALL_PREFIXES = {"function": "fc_", "custom": "ctc_", "tool_search": "tsc_"}


def overflow(error: ContextOverflowError) -> KnownRefusalError:
    """This API's words, then those of chats, which give the numbers."""
    words = "Your input exceeds the context window of this model. Please adjust your input and try again."
    return KnownRefusalError(error.field, f"{words} {chat.overflow(error).problem}", chat.OVERFLOW_CODE)


def echo(body: Json) -> Json:
    """The request's settings, which the reply repeats."""
    echoed = {name: default if body.get(name) is None else body[name] for name, default in ECHOED.items()}
    echoed |= {name: read_value(name, echoed[name], kind | None) for name, kind in ECHOED_SCALARS.items()}
    for name, value in echoed.items():
        try:
            orjson.dumps(value)
        except orjson.JSONEncodeError as error:
            raise RequestError(name, f"cannot be repeated in the reply: {error}") from None
    return echoed


class OpenText:
    """The reasoning or the message that is being written."""

    def __init__(self, kind: str, key: str, index: int) -> None:
        self.kind = kind
        self._pieces: list[str] = []
        self._id = ("rs_" if kind == "reasoning" else "msg_") + key
        self._place = {"item_id": self._id, "output_index": index, "content_index": 0}

    def opening_events(self) -> list[Json]:
        return [self._content_event("added")]

    def add(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return [self._text_event("delta", delta=text)]

    def closing_events(self) -> list[Json]:
        return [self._text_event("done", text="".join(self._pieces)), self._content_event("done")]

    def item(self, status: str) -> Json:
        head = {"id": self._id, "status": status, "content": [self._content()] if self._pieces else []}
        if self.kind == "reasoning":
            return {"type": "reasoning", **head, "summary": []}
        return {"type": "message", **head, "role": "assistant"}

    def _text_event(self, name: str, /, **fields: str) -> Json:
        logprobs: Json = {"logprobs": []} if self.kind == "text" else {}
        return {"type": f"response.{TEXT_EVENTS[self.kind]}.{name}", **self._place, **fields, **logprobs}

    def _content_event(self, name: str) -> Json:
        return {"type": f"response.content_part.{name}", **self._place, "part": self._content()}

    def _content(self) -> Json:
        annotations: Json = {"annotations": []} if self.kind == "text" else {}
        return {"type": TEXT_EVENTS[self.kind], "text": "".join(self._pieces), **annotations}


class OpenCall:
    """The call that is being written. A function's arguments stream, and the other tools get theirs whole."""

    kind = "arguments"

    def __init__(self, target: Target, key: str, index: int) -> None:
        self._target = target
        self._pieces: list[str] = []
        self._ids = {"id": CALL_PREFIXES[target.kind] + key, "call_id": f"call_{key}"}
        self._place = {"item_id": self._ids["id"], "output_index": index}

    def opening_events(self) -> list[Json]:
        return []

    def add(self, text: str) -> list[Json]:
        self._pieces.append(text)
        delta = {"type": "response.function_call_arguments.delta", **self._place, "delta": text}
        return [delta] if self._target.kind == "function" else []

    def closing_events(self) -> list[Json]:
        arguments = "".join(self._pieces)
        if self._target.kind == "function":
            whole = {"arguments": arguments, "name": self._target.name}
            return [{"type": "response.function_call_arguments.done", **self._place, **whole}]
        if self._target.kind == "tool_search":
            return []
        return [
            {"type": f"response.custom_tool_call_input.{name}", **self._place, key: custom_input(arguments)}
            for name, key in (("delta", "delta"), ("done", "input"))
        ]

    def item(self, status: str) -> Json:
        (kind, name, namespace), arguments = self._target, "".join(self._pieces)
        head = {**self._ids, "status": status}
        if kind == "tool_search":
            return {"type": "tool_search_call", **head, "execution": "client", "arguments": chat.as_object(arguments)}
        head |= {"name": name} | ({"namespace": namespace} if namespace else {})
        if kind == "custom":
            return {"type": "custom_tool_call", **head, "input": custom_input(arguments)}
        return {"type": "function_call", **head, "arguments": arguments}


def _head(model: str, echoed: Json) -> Json:
    own = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "created_at": int(time.time()), "model": model}
    return echoed | own | {"store": False, "error": None, "incomplete_details": None, "output": [], "usage": None}


def _opening_events(head: Json) -> list[Json]:
    empty = head | {"status": "in_progress"}
    return [{"type": f"response.{name}", "response": empty} for name in ("created", "in_progress")]


def _numbered(events: list[Json], first: int) -> list[Json]:
    return [event | {"sequence_number": number} for number, event in enumerate(events, first)]


class ResponsesRenderer:
    def __init__(
        self, manager: TokenizerManager, model: str, req: TokenizedRequest, echoed: Json, toolbox: Toolbox
    ) -> None:
        self._reports_cache = manager.config.enable_cache_report
        self._num_prompt_tokens = req.message.num_prompt_tokens
        self._head = _head(model, echoed)
        self._toolbox = toolbox
        self._num_events = 0
        self._output: list[Json] = []
        self._open: OpenText | OpenCall | None = None

    def reply(self, finals: list[RequestOutput]) -> Json:
        return self.events(finals[0])[-1]["response"]

    def events(self, update: RequestOutput) -> list[Json]:
        events = [] if self._num_events else _opening_events(self._head)
        for part in update.reply_parts():
            events += self._part_events(part)
        if update.finish_reason:
            events += self._final_events(update)
        return self._counted(events)

    def heartbeat(self) -> list[Json]:
        """A real event, since Codex's idle timer overlooks comments. Some clients take it for the state so far."""
        if not self._num_events:
            return self._counted(_opening_events(self._head))
        output = [*self._output, self._open.item("in_progress")] if self._open else self._output.copy()
        so_far = self._head | {"status": "in_progress", "output": output}
        return self._counted([{"type": "response.in_progress", "response": so_far}])

    def _counted(self, events: list[Json]) -> list[Json]:
        first, self._num_events = self._num_events, self._num_events + len(events)
        return _numbered(events, first)

    def closing_events(self) -> list[Json]:
        return []

    def _part_events(self, part: Part) -> list[Json]:
        if self._open and part.kind == self._open.kind:
            return self._open.add(part.text)
        events = self._close_item("completed")
        index = len(self._output)
        key = f"{self._head['id'][-26:]}{index:06x}"  # calls go back into a prompt in the order of their ids
        if part.kind == "call":
            self._open = OpenCall(self._toolbox.target(part.text), key, index)
        else:
            self._open = OpenText(part.kind, key, index)
        added = {"type": "response.output_item.added", "output_index": index, "item": self._open.item("in_progress")}
        events += [added, *self._open.opening_events()]
        return events if part.kind == "call" else events + self._open.add(part.text)

    def _close_item(self, status: str) -> list[Json]:
        if self._open is None:
            return []
        done = {"type": "response.output_item.done", "output_index": len(self._output)}
        self._output.append(self._open.item(status))
        return [*self._open.closing_events(), done | {"item": self._output[-1]}]

    def _final_events(self, update: RequestOutput) -> list[Json]:
        is_cut = chat.refuse_abort(update).kind == "length"
        status = "incomplete" if is_cut else "completed"
        events = self._close_item(status)
        cached = update.cached_tokens if self._reports_cache else 0
        usage = {
            "input_tokens": self._num_prompt_tokens,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": update.num_output_tokens,
            "output_tokens_details": {"reasoning_tokens": update.num_reasoning_tokens},
            "total_tokens": self._num_prompt_tokens + update.num_output_tokens,
        }
        details = {"reason": "max_output_tokens"} if is_cut else None
        final = {"status": status, "incomplete_details": details, "output": self._output, "usage": usage}
        final["weight_version"] = update.weight_version  # `metadata` is the client's own here
        return [*events, {"type": f"response.{status}", "response": self._head | final}]
