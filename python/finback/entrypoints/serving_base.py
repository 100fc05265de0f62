"""What the routes share: JSON in, and JSON or server-sent events out, for as long as the client stays."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import orjson
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from finback.entrypoints.connection import ChunkWriter
from finback.entrypoints.replies import Json, Renderer, values_per_token
from finback.entrypoints.tracking import metadata_of
from finback.errors import KnownRefusalError, RequestError, ServingError
from finback.tokenizer.client import Job, Write
from finback.tokenizer.manager import Sender, TokenizerManager
from finback.tokenizer.peers import Peers
from finback.tokenizer.sequence import RequestOutput

Result = TypeVar("Result")

INLINE_SIZE = 2**14  # bytes of a body, or values of a reply, that take about as long as waking a thread
TURN_SECONDS = 0.005  # for which a stream with a backlog may keep the event loop
MAX_UPDATES_AT_ONCE = 64  # that are rendered as they arrive; more take turns
MAX_UNREAD_UPDATES = 2**16
MAX_STALL_SECONDS = 300.0
READER_CHECK_SECONDS = 0.5
MAX_MESSAGE_CHARACTERS = 2000
EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold events and heartbeats back
]
ANTHROPIC_PATH = "/v1/messages"
# A status -> its error type, and Anthropic's.
ERROR_TYPES = {
    400: ("BadRequestError", "invalid_request_error"),
    401: ("AuthenticationError", "authentication_error"),
    403: ("PermissionDeniedError", "permission_error"),
    404: ("NotFoundError", "not_found_error"),
    405: ("MethodNotAllowedError", "invalid_request_error"),
    408: ("RequestTimeoutError", "timeout_error"),
    413: ("RequestTooLargeError", "request_too_large"),
    503: ("ServiceUnavailableError", "overloaded_error"),
}
OTHER_ERROR_TYPES = ("InternalServerError", "api_error")


@dataclass(frozen=True)
class RequestContext:
    """What a route's handler works with."""

    manager: TokenizerManager
    http: Request
    body: Json
    num_bytes: int
    sender: Sender
    peers: Peers

    async def run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """For work that grows with the body."""
        return await run_by_size(self.num_bytes, work, *arguments)


async def run_by_size(size: int, work: Callable[..., Result], *arguments: Any) -> Result:
    """Large work goes to a thread, so that the streams go on."""
    return work(*arguments) if size <= INLINE_SIZE else await asyncio.to_thread(work, *arguments)


async def until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def json_response(value: Any, status_code: int = 200) -> Response:
    return Response(orjson.dumps(value), status_code, media_type="application/json")


def report(error: RequestError | ServingError, scope: Scope) -> dict[str, Any]:
    """Notes the error for the log, and describes it for the client."""
    details = describe_error(error)
    metadata_of(scope).failure = details["code"], details["message"]
    return details


def describe_error(error: RequestError | ServingError) -> dict[str, Any]:
    code = error.status_code if isinstance(error, ServingError) else 400
    return {
        "message": _presentable(str(error)),
        "type": ERROR_TYPES.get(code, OTHER_ERROR_TYPES)[0],
        "param": _presentable(error.field) if isinstance(error, RequestError) else None,
        "code": code,
        "retryable": code == 503,
    }


def _presentable(text: str) -> str:
    """An error may quote the request, at any length and with lone surrogates."""
    shown = text if len(text) <= MAX_MESSAGE_CHARACTERS else text[:MAX_MESSAGE_CHARACTERS] + "..."
    return shown.encode(errors="backslashreplace").decode()


def error_response(error: RequestError | ServingError, scope: Scope) -> Response:
    """SGLang's OpenAI routes give the error at the top level, and OpenAI's clients look for it under `error`."""
    details, path = report(error, scope), scope["path"]
    flat = {"object": "error", **details} if path.startswith("/v1/") else {}
    known = {"code": error.code} if isinstance(error, KnownRefusalError) and error.code else {}
    content = _named_error(details, path) if path.startswith(ANTHROPIC_PATH) else {**flat, "error": details | known}
    response = json_response(content, details["code"])
    if details["code"] == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _named_error(details: dict[str, Any], path: str) -> dict[str, Any]:
    if not path.startswith(ANTHROPIC_PATH):
        return {**details, "type": "error", "code": details["type"], "error": details}
    return {"type": "error", "error": details | {"type": ERROR_TYPES.get(details["code"], OTHER_ERROR_TYPES)[1]}}


class JobResponse(Response):
    """Answers with a job's results, and cancels the job however the request ends.

    With `names_events`, as in the Messages and Responses APIs, an event is named by its `type` and no `[DONE]` follows.
    """

    def __init__(
        self, manager: TokenizerManager, job: Job, renderer: Renderer, *, stream: bool, names_events: bool = False
    ) -> None:
        super().__init__()
        self._names_events = names_events
        self._client = manager.client
        self._heartbeat_seconds = manager.config.heartbeat_interval or math.inf
        self._last_sent = time.monotonic()
        self._job = job
        self._renderer = renderer
        self._is_stream = stream
        self._num_events = 0
        self._failure: ServingError | None = None  # once set, nothing more is rendered
        self._sending_since: float | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watchers = [asyncio.create_task(self._watch_connection(receive))]
        watchers += [asyncio.create_task(self._watch_reader())] if self._is_stream else []
        try:
            await (self._stream(scope, send) if self._is_stream else self._reply(scope, receive, send))
        finally:
            for watcher in watchers:
                watcher.cancel()
            self._client.cancel(self._job)

    async def _watch_connection(self, receive: Receive) -> None:
        await until_disconnect(receive)
        self._give_up("the client has gone")

    async def _watch_reader(self) -> None:
        """Generation does not wait for a reader, so what it leaves unread piles up here."""
        while not self._failure:
            await asyncio.sleep(min(READER_CHECK_SECONDS, self._heartbeat_seconds / 2))
            if self._is_heartbeat_due:
                self._job.wake()
            if self._job.num_unread > MAX_UNREAD_UPDATES:
                self._give_up(f"the client fell more than {MAX_UNREAD_UPDATES} events behind; read the stream sooner")
            elif self._sending_since and time.monotonic() - self._sending_since > MAX_STALL_SECONDS:
                self._give_up(f"the client did not read the stream for {MAX_STALL_SECONDS:g} s")
        if self._job.num_unread:
            await self._job.take()  # frees them

    @property
    def _is_heartbeat_due(self) -> bool:
        return time.monotonic() - self._last_sent >= self._heartbeat_seconds

    def _give_up(self, reason: str) -> None:
        self._failure = ServingError(reason, 408)
        self._client.cancel(self._job)

    async def _reply(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            finals = []
            while updates := await self._job.take():
                finals += updates
            finals.sort(key=lambda update: update.index)
            size = sum(map(self._size, finals))
            response = await run_by_size(size, lambda: json_response(self._renderer.reply(finals)))
        except (RequestError, ServingError) as error:
            response = error_response(self._failure or error, scope)
        await response(scope, receive, send)

    async def _stream(self, scope: Scope, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        writer = ChunkWriter.of(scope)
        shortcut = partial(self._render_at_once, writer) if writer else None
        try:
            while (updates := await self._job.poll(shortcut)) or self._job.num_open:
                await self._send_updates(updates, send)
                # Updates may be silent too, as a held tool call's are.
                if self._is_heartbeat_due and self._job.num_open:
                    beat = self._renderer.heartbeat()
                    await self._write(beat if isinstance(beat, bytes) else b"".join(map(self._frame, beat)), send)
            last = self._renderer.closing_events()
        except (RequestError, ServingError) as error:
            details = report(self._failure or error, scope)
            last = [_named_error(details, scope["path"]) if self._names_events else {"error": details}]
            if self._names_events and not scope["path"].startswith(ANTHROPIC_PATH):
                last[0]["sequence_number"] = self._num_events  # as every event of a response has
        body = b"".join(map(self._frame, last)) + (b"" if self._names_events else b"data: [DONE]\n\n")
        await send({"type": "http.response.body", "body": body})

    def _render_at_once(self, writer: ChunkWriter, updates: list[RequestOutput]) -> Write | None:
        """Takes the usual updates: a few small ones in mid-sequence, for a client that has kept up."""
        if len(updates) > MAX_UPDATES_AT_ONCE or not writer.is_clear():
            return None
        size = 0
        for update in updates:
            size += self._size(update)
            if update.finish_reason or size > INLINE_SIZE:
                return None
        body = b""
        for update in updates:
            body += self._frames(update)
        if body:
            self._last_sent = time.monotonic()
        return partial(writer.write, body)

    async def _send_updates(self, updates: list[RequestOutput], send: Send) -> None:
        """A write costs as much as rendering an event, so a backlog goes out in one for each turn.

        `send` waits only while the socket is full, so it would not give the other streams their turns.
        """
        frames: list[bytes] = []
        turn_ends = time.monotonic() + TURN_SECONDS
        for update in updates:
            try:
                frames.append(await run_by_size(self._size(update), self._frames, update))
            except ServingError:  # an abort, which must not lose what came before it
                await self._write(b"".join(frames), send)
                raise
            is_last = update is updates[-1]
            if not is_last and time.monotonic() <= turn_ends:
                continue
            if body := b"".join(frames):
                await self._write(body, send)
            if not is_last:
                await asyncio.sleep(0)
                frames, turn_ends = [], time.monotonic() + TURN_SECONDS
            if self._failure:
                raise self._failure

    async def _write(self, body: bytes, send: Send) -> None:
        self._sending_since = self._last_sent = time.monotonic()
        await send({"type": "http.response.body", "body": body, "more_body": True})
        self._sending_since = None

    def _size(self, update: RequestOutput) -> int:
        """Roughly the values that rendering it handles. The prompt counts once, as it may be echoed."""
        message, is_first = self._job.reqs[update.index].message, update.num_output_tokens == len(update.token_ids)
        if not (is_first or message.logprob_params):
            return len(update.token_ids)
        num_positions = len(update.token_ids) + len(update.prompt_logprobs)
        return num_positions * values_per_token(message) + is_first * message.num_prompt_tokens

    def _frames(self, update: RequestOutput) -> bytes:
        frames = b""
        for event in self._renderer.events(update):
            frames += self._frame(event)
        return frames

    def _frame(self, event: dict[str, Any]) -> bytes:
        self._num_events += 1
        data = b"data: %b\n\n" % orjson.dumps(event)
        return f"event: {event['type']}\n".encode() + data if self._names_events else data
