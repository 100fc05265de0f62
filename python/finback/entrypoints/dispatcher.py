"""What a request passes before its route's handler: the key, the body's limits and a place in the queue."""

import asyncio
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, NoReturn

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from finback.entrypoints.access import Access, check_access, training_access
from finback.entrypoints.body import parse_body, receive_body
from finback.entrypoints.forwarding import ForwardedResponse
from finback.entrypoints.replies import Json
from finback.entrypoints.serving_base import (
    ANTHROPIC_PATH,
    RequestContext,
    describe_error,
    error_response,
    run_by_size,
    until_disconnect,
)
from finback.entrypoints.tracking import HttpCounts, metadata_of
from finback.errors import RequestError, ServingError
from finback.messages.requests import Finish, Refused
from finback.tokenizer.ledger import DRAINING, WORKING
from finback.tokenizer.limits import LANE_BYTES, BulkRequestError
from finback.tokenizer.manager import Sender, TokenizerManager
from finback.tokenizer.peers import Peers
from finback.tokenizer.reservation import Reservation
from finback.tokenizer.rooms import rooms_in

# Large bodies take turns, which bounds the tokenizer's memory and leaves threads for the small ones.
NUM_LARGE_AT_ONCE = 4
LAST_LANE = len(LANE_BYTES) - 1
MAX_ROUTING_KEY = 256  # characters that are told apart


class Route(NamedTuple):
    handler: Callable[[RequestContext], Awaitable[Response]]
    methods: list[str]
    paths: list[str]
    access: Access = "user"
    has_body: bool = True
    is_work: bool = True  # which a draining server refuses, and waits for


class Dispatcher:
    """Every route answers 503 while there is no `manager`: before the model is loaded, and at the very end."""

    def __init__(self, peers: Peers) -> None:
        self.manager: TokenizerManager | None = None
        self.counts = HttpCounts()
        self._peers = peers
        self._large = asyncio.Semaphore(NUM_LARGE_AT_ONCE)

    @property
    def num_working(self) -> int:
        """The whole server's open requests to routes that are work."""
        return self._peers.ledger.total(WORKING)

    def drain(self) -> None:
        """Makes every process refuse new work."""
        self._peers.ledger.add(DRAINING, 1)

    async def serve(self, route: Route, scope: Scope, receive: Receive, send: Send) -> None:
        """A request keeps its reservation until the whole reply has been sent."""
        ledger = self._peers.ledger
        is_new_work = route.is_work and not self._peers.lane  # a bulk process's was let in where it arrived
        ledger.add(WORKING, is_new_work)
        try:
            with closing(Reservation(self._peers)) as reservation:
                is_late = is_new_work and ledger.total(DRAINING) > 0
                response = await self._answer(route, Request(scope, receive), reservation, is_late=is_late)
                if is_new_work and ledger.total(DRAINING):
                    response.headers["Connection"] = "close"  # so that the retry may reach another server
                await response(scope, receive, send)
        finally:
            ledger.add(WORKING, -is_new_work)

    async def _answer(self, route: Route, http: Request, reservation: Reservation, *, is_late: bool) -> Response:
        metadata = metadata_of(http.scope)
        try:
            manager = self._admit(http, route.access)
            if is_late:
                await _refuse_late(manager, http, reservation)
            pieces = await receive_body(http, None if self._peers.lane else reservation) if route.has_body else []
            if (lane := bisect_left(LANE_BYTES, sum(map(len, pieces)))) <= self._peers.lane:
                try:
                    return await self._handle(route, manager, http, b"".join(pieces), reservation)
                except BulkRequestError:
                    lane = LAST_LANE
            return ForwardedResponse(await self._peers.start_bulk(lane), pieces)
        except (RequestError, ServingError) as error:
            response = error_response(error, http.scope)
            if route.access == "open" and response.status_code == 503:
                metadata.failure = None  # for a probe of a server that starts or stops, this is the answer
            return response
        except ClientDisconnect:
            return error_response(ServingError("the client left before its body had arrived", 400), http.scope)

    async def _handle(
        self, route: Route, manager: TokenizerManager, http: Request, data: bytes, reservation: Reservation
    ) -> Response:
        metadata = metadata_of(http.scope)
        async with self._large if len(data) > LANE_BYTES[0] else nullcontext():
            defers_bulk = self._peers.lane < LAST_LANE
            until_gone = partial(until_disconnect, http.receive)
            body = await run_by_size(len(data), parse_body, data, defers_bulk)
            routing_key = metadata.routing_key or body.get("routing_key")
            routing_key = ascii(routing_key[:MAX_ROUTING_KEY]) if routing_key and isinstance(routing_key, str) else ""
            sender = Sender(reservation, metadata.request_id, routing_key, defers_bulk, until_gone)
            with _telling_other_half(manager, body):
                return await route.handler(RequestContext(manager, http, body, len(data), sender, self._peers))

    async def answer_stray(self, http: Request, miss: Exception) -> Response:
        """For an unknown path or method, which only the holder of the key learns of."""
        assert isinstance(miss, HTTPException)
        try:
            self._admit(http, "user")
        except ServingError as error:
            return error_response(error, http.scope)
        refusal = ServingError(f"there is no route {http.method} {http.scope['path']}", miss.status_code)
        response = error_response(refusal, http.scope)
        response.headers.update(miss.headers or {})
        return response

    async def answer_crash(self, http: Request, crash: Exception) -> Response:
        return error_response(ServingError(f"{type(crash).__name__} in finback; its log has more", 500), http.scope)

    def _admit(self, http: Request, access: Access) -> TokenizerManager:
        if self.manager is None:
            raise ServingError("the server is starting or stopping")
        is_anthropic = http.scope["path"].startswith(ANTHROPIC_PATH)
        access = training_access(self.manager.config, http.headers) if access == "training" else access
        check_access(self.manager.config.keys, access, http.headers, takes_x_api_key=is_anthropic)
        return self.manager


async def _refuse_late(manager: TokenizerManager, http: Request, reservation: Reservation) -> NoReturn:
    """Only a prefill or a decode server reads the body, for its rooms."""
    body: Json = {}
    if manager.config.disaggregation_mode != "null":
        with suppress(RequestError, ServingError, BulkRequestError):
            data = b"".join(await receive_body(http, reservation))
            body = await run_by_size(len(data), parse_body, data, True) if len(data) <= LANE_BYTES[1] else {}
    with _telling_other_half(manager, body):
        raise ServingError("the server is stopping, and takes no new requests")


@contextmanager
def _telling_other_half(manager: TokenizerManager, body: Json) -> Iterator[None]:
    """If this half of a request is refused, the other would wait out its timeout, and a router for that."""
    try:
        yield
    except (RequestError, ServingError) as error:
        if (mode := manager.config.disaggregation_mode) != "null" and (rooms := rooms_in(manager.config, body)):
            details = describe_error(error)
            reason = f"The {mode} server has refused the request: {details['message']}"
            manager.client.pass_on(Refused(rooms, Finish("abort", reason, details["code"])))
        raise


@dataclass(frozen=True)
class Endpoint:
    """A route as an ASGI application. Starlette would call a plain function with a request, and send its result."""

    dispatcher: Dispatcher
    route: Route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.dispatcher.serve(self.route, scope, receive, send)
