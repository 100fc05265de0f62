"""What surrounds every HTTP request: its id, its counts, and a log line if it fails."""

import logging
import re
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger(__name__)

SCOPE_KEY = "finback.request"
USABLE_ID = re.compile(r"[!-~]{1,256}")
ROUTING_KEY_HEADER = "x-smg-routing-key"
ID_HEADERS = ("x-request-id", "request-id")  # where OpenAI's clients look, and Anthropic's
METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
OTHER = "other"  # stands for all unknown paths or methods, so that a client cannot add series


@dataclass
class RequestMetadata:
    request_id: str
    routing_key: str  # by which a router keeps a session's requests together
    status_code: int = 500  # of the reply's head
    failure: tuple[int, str] | None = None  # the code and message of an error, which may come in mid-stream


def metadata_of(scope: Scope) -> RequestMetadata:
    return scope[SCOPE_KEY]


@dataclass(frozen=True)
class HttpCounts:
    """By endpoint and method; `responses` also by status."""

    requests: Counter[tuple[str, ...]] = field(default_factory=Counter)
    active: Counter[tuple[str, ...]] = field(default_factory=Counter)
    responses: Counter[tuple[str, ...]] = field(default_factory=Counter)
    routing_keys: Counter[str] = field(default_factory=Counter)  # of the active requests


@dataclass(frozen=True)
class TrackingMiddleware:
    """The outermost ASGI application."""

    app: ASGIApp
    counts: HttpCounts
    name_endpoint: Callable[[str], str]  # from a path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, counts = Headers(scope=scope), self.counts
        given = headers.get(ID_HEADERS[0], "")
        metadata = RequestMetadata(
            given if USABLE_ID.fullmatch(given) else uuid.uuid4().hex, headers.get(ROUTING_KEY_HEADER, "")
        )
        labels = self.name_endpoint(scope["path"]), scope["method"] if scope["method"] in METHODS else OTHER

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                metadata.status_code = message["status"]
                ids = [(name.encode(), metadata.request_id.encode()) for name in ID_HEADERS]
                message["headers"] = [*message["headers"], *ids]
            await send(message)

        counts.requests[labels] += 1
        counts.active[labels] += 1
        counts.routing_keys[metadata.routing_key] += 1
        try:
            await self.app({**scope, SCOPE_KEY: metadata}, receive, send_with_id)
        finally:
            counts.active[labels] -= 1
            counts.responses[*labels, str(metadata.status_code)] += 1
            counts.routing_keys[metadata.routing_key] -= 1
            if not counts.routing_keys[metadata.routing_key]:
                del counts.routing_keys[metadata.routing_key]
            if metadata.failure:
                _log_failure(scope, metadata.request_id, *metadata.failure)


def _log_failure(scope: Scope, request_id: str, code: int, message: str) -> None:
    """The path and the message may quote the client, and must still make one line."""
    level = logging.ERROR if code >= 500 and code != 503 else logging.WARNING
    client = (scope.get("client") or ["an unknown address"])[0]
    line = f"{scope['method']} {scope['path'][:256]} from {client} failed with {code} (request {request_id}): {message}"
    logger.log(level, "%s", "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line))
