"""`--enable-trace`: a span for each HTTP request, which continues its `traceparent`."""

from collections.abc import Callable
from dataclasses import dataclass

from opentelemetry.trace import SpanKind, StatusCode
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Receive, Scope, Send

from finback.entrypoints.tracking import metadata_of
from finback.tokenizer.tracing import W3C, Tracing

TRACED_METHODS = ("POST", "PUT")  # the others are mostly probes, which would drown the rest


@dataclass(frozen=True)
class TracingMiddleware:
    app: ASGIApp
    tracing: Tracing
    name_endpoint: Callable[[str], str]  # from a path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] not in TRACED_METHODS:
            return await self.app(scope, receive, send)
        method = scope["method"]
        route = self.name_endpoint(scope["path"])
        metadata = metadata_of(scope)
        parent = W3C.extract(Headers(scope=scope))
        attributes = {"http.request.method": method, "http.route": route, "finback.request_id": metadata.request_id}
        with self.tracing.tracer.start_as_current_span(
            f"{method} {route}",
            parent,
            SpanKind.SERVER,
            attributes,
            record_exception=False,  # an error's message may quote the prompt, so only the log has that
            set_status_on_exception=False,
        ) as span:
            W3C.inject(MutableHeaders(scope=scope))  # for a bulk process, if the request goes on to one
            try:
                await self.app(scope, receive, send)
            except Exception:
                span.set_status(StatusCode.ERROR)
                raise
            finally:
                span.set_attribute("http.response.status_code", metadata.status_code)
                # An error may come in mid-stream.
                if (code := metadata.failure[0] if metadata.failure else metadata.status_code) >= 400:
                    span.set_attribute("error.type", str(code))
                if code >= 500:
                    span.set_status(StatusCode.ERROR)
