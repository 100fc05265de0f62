"""Which web pages may call the server."""

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from finback.entrypoints.serving_base import error_response
from finback.entrypoints.tracking import ID_HEADERS
from finback.errors import ServingError

LOOPBACK = r"https?://(([a-z0-9-]+\.)*localhost|127(\.[0-9]{1,3}){3}|\[::1\])(:[0-9]+)?"


class OriginMiddleware:
    """CORS alone would only hide the reply: a browser sends a plain POST for any page. So others are refused."""

    def __init__(self, app: ASGIApp, allowed: list[str]) -> None:
        self._app = app
        self._cors = CORSMiddleware(
            app,
            allow_origins=[_as_browsers_write(origin) for origin in allowed],
            allow_origin_regex=LOOPBACK,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_credentials=True,
            allow_private_network=True,
            expose_headers=ID_HEADERS,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        origin = headers.get("origin")
        app: ASGIApp
        if origin is not None and self._cors.is_allowed_origin(origin):
            app = self._cors
        elif origin is None or origin.partition("://")[2] == headers.get("host"):  # a proxy serves the page too
            app = self._app
        else:
            refusal = f"pages from {origin} may not call this server; add that origin to --allowed-origins"
            app = error_response(ServingError(refusal, 403), scope)
        await app(scope, receive, send)


def _as_browsers_write(origin: str) -> str:
    origin = origin.lower().removesuffix("/")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))
