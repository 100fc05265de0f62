"""What the commands that measure a running server share: its address, a session with it, and a pool of clients."""

import argparse
import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from io import BytesIO
from typing import Any, TypeVar

import aiohttp
import orjson

from finback.config.flags import ServerArgs

Json = dict[str, Any]
Item = TypeVar("Item")
Result = TypeVar("Result")

JSON_TYPE = "application/json"
CONNECT_SECONDS = 30.0
SILENT_SECONDS = 3600.0  # an unstreamed reply is silent while it queues and generates


class ServerError(RuntimeError):
    """The server could not be reached, or did not serve a request."""


class Remote:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self._url = url

    async def call(self, path: str, body: Json | None = None) -> Json:
        """Posts the body, or gets the path if there is none."""
        async with self._open(path, body) as reply:
            return orjson.loads(await reply.read())

    async def post(self, path: str, body: Json) -> None:
        """For a route whose reply says nothing."""
        async with self._open(path, body):
            pass

    async def stream(self, path: str, body: Json) -> AsyncIterator[Json]:
        async with self._open(path, body) as reply:
            rest, is_done = b"", False
            async for chunk in reply.content.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                    if is_done := data == b"[DONE]":
                        continue
                    if "error" in (event := orjson.loads(data)):
                        raise ServerError(f"{path} failed in mid-stream: {event['error']}")
                    yield event
        if not is_done:
            raise ServerError(f"{path} ended its stream without [DONE]")

    async def model_name(self) -> str:
        match await self.call("/v1/models"):
            case {"data": [{"id": str(name)}, *_]}:
                return name
        raise ServerError(f"{self._url}/v1/models lists no model; check --base-url")

    @asynccontextmanager
    async def _open(self, path: str, body: Json | None) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self._url + path
        # The standard library would take 8 ms of a long prompt's TTFT to encode it.
        data = None if body is None else aiohttp.BytesIOPayload(BytesIO(orjson.dumps(body)), content_type=JSON_TYPE)
        try:
            async with self._session.request("GET" if body is None else "POST", url, data=data) as reply:
                if reply.status != 200:
                    raise ServerError(f"{url} answered {reply.status}: {(await reply.text(errors='replace'))[:500]}")
                yield reply
        except (aiohttp.ClientError, TimeoutError, orjson.JSONDecodeError) as error:
            cause = str(error) or "it timed out"
            raise ServerError(f"no valid reply from {url} ({cause}); start a server, or check --base-url") from None


@asynccontextmanager
async def connect(url: str, api_key: str | None = None) -> AsyncIterator[Remote]:
    """Takes the address with or without its scheme, and with or without the `/v1` that OpenAI's clients need."""
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=SILENT_SECONDS)
    # A server closes an idle connection after 5 s, and a request sent at that moment would be lost.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    async with aiohttp.ClientSession(connector=connector, timeout=timeout, headers=headers) as session:
        yield Remote(session, url)


async def map_concurrently(
    function: Callable[[Item], Awaitable[Result]], items: Sequence[Item], concurrency: int
) -> list[Result]:
    """Each of `concurrency` clients takes the next item when it is free. The first failure ends them all."""
    queue, results = enumerate(items), {}

    async def client() -> None:
        for index, item in queue:
            results[index] = await function(item)

    try:
        async with asyncio.TaskGroup() as clients:
            for _ in range(min(concurrency, len(items))):
                clients.create_task(client())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [results[index] for index in range(len(items))]


def add_address(parser: argparse.ArgumentParser) -> None:
    default = f"http://{ServerArgs().host}:{ServerArgs().port}"
    parser.add_argument("--base-url", default=default, metavar="URL", help=f"the server (default: {default})")
    parser.add_argument("--api-key", type=str.strip, metavar="KEY", help="the server's, if it has one")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)
