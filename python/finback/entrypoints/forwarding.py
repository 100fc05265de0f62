"""Passes a request to a bulk process, and its reply back. Both go in pieces, and neither is looked into."""

import asyncio

import h11
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from finback.entrypoints.serving_base import error_response, until_disconnect
from finback.entrypoints.tracking import ID_HEADERS, metadata_of
from finback.errors import ServingError

READ_BYTES = 2**16
# Headers that concern only one of the two connections, or that this process has dealt with.
NOT_PASSED = {b"connection", b"transfer-encoding", b"x-forwarded-for", *(name.encode() for name in ID_HEADERS)}
NOT_PASSED_ON = NOT_PASSED | {b"host", b"content-length", b"expect", b"origin", b"upgrade"}
NOT_PASSED_BACK = NOT_PASSED | {b"date", b"server"}


class ForwardedResponse(Response):
    """If the client leaves, so does this process, and the bulk process cancels the job."""

    def __init__(self, path: str, body: list[bytearray]) -> None:
        super().__init__()
        self._path = path
        self._body = body
        self._connection = h11.Connection(h11.CLIENT)
        self._has_begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._forward(scope, receive, send)
        except (OSError, h11.RemoteProtocolError):
            if not self._has_begun:
                refusal = error_response(ServingError("the process that had this request has ended"), scope)
                await refusal(scope, receive, send)

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        reader, writer = await asyncio.open_unix_connection(self._path)

        async def watch_client() -> None:
            await until_disconnect(receive)
            if not self._has_begun:
                self._has_begun, metadata_of(scope).status_code = True, 408
            writer.transport.abort()

        watcher = asyncio.create_task(watch_client())
        try:
            await self._pass_on(scope, writer)
            await self._pass_back(reader, send)
        finally:
            watcher.cancel()
            writer.transport.abort()

    async def _pass_on(self, scope: Scope, writer: asyncio.StreamWriter) -> None:
        own = {
            "host": "localhost",
            "content-length": str(sum(map(len, self._body))),
            "x-forwarded-for": (scope.get("client") or [""])[0],
            ID_HEADERS[0]: metadata_of(scope).request_id,
        }
        headers = [*own.items(), *(pair for pair in scope["headers"] if pair[0] not in NOT_PASSED_ON)]
        writer.write(self._connection.send(h11.Request(method=scope["method"], target=scope["path"], headers=headers)))
        for piece in self._body:
            await writer.drain()
            if writer.is_closing():  # an abort ends that wait with no error, and uvloop would refuse the write
                raise ConnectionAbortedError
            writer.write(self._connection.send(h11.Data(data=bytes(piece))))
        self._body.clear()

    async def _pass_back(self, reader: asyncio.StreamReader, send: Send) -> None:
        is_open = True
        while is_open:
            self._connection.receive_data(await reader.read(READ_BYTES))
            body = bytearray()
            while is_open and (event := self._connection.next_event()) is not h11.NEED_DATA:
                if isinstance(event, h11.Response):
                    headers = [pair for pair in event.headers if pair[0] not in NOT_PASSED_BACK]
                    self._has_begun = True
                    await send({"type": "http.response.start", "status": event.status_code, "headers": headers})
                elif isinstance(event, h11.Data):
                    body += event.data
                else:
                    is_open = False
            if body or not is_open:
                await send({"type": "http.response.body", "body": bytes(body), "more_body": is_open})
