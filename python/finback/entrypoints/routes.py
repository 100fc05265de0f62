"""The HTTP routes."""

import asyncio
import math
import re
import time
from typing import TYPE_CHECKING

from msgspec import Struct
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route as PathRoute
from starlette.types import ASGIApp

from finback.config import Config
from finback.entrypoints import anthropic_input, chat, loads, tokens
from finback.entrypoints.control_routes import CONTROL_ROUTES, endpoint_of
from finback.entrypoints.cors import OriginMiddleware
from finback.entrypoints.dispatcher import Dispatcher, Route
from finback.entrypoints.replies import GenerateRenderer, Json
from finback.entrypoints.serving_base import (
    JobResponse,
    RequestContext,
    json_response,
)
from finback.entrypoints.submission import Submission, Submitter, renaming
from finback.entrypoints.tally import Tallies
from finback.entrypoints.tracking import OTHER, TrackingMiddleware, metadata_of
from finback.errors import RequestError, ServingError
from finback.messages.peers import AbortRid, GetTally
from finback.tokenizer import profiling
from finback.tokenizer.field_table import Api, check_fields
from finback.tokenizer.fields import read_fields
from finback.tokenizer.health import do_all_answer
from finback.tokenizer.input_processor import read_request

if TYPE_CHECKING:
    from finback.tokenizer.tracing import Tracing

RANK_HEADER = "X-Data-Parallel-Rank"


async def generate(context: RequestContext) -> Response:
    manager, request = context.manager, await context.run(read_request, _routed_body(context))
    sender = context.sender._replace(is_cumulative=not manager.config.incremental_streaming_output)
    job = await manager.submit(request, sender)
    renderer = GenerateRenderer(manager, job.reqs, is_batch=request.is_batch, is_for_http=True)
    return JobResponse(manager, job, renderer, stream=request.stream)


async def complete(context: RequestContext) -> Response:
    return _answer(context, await _submitter(context).completion(_routed_body(context)))


async def complete_chat(context: RequestContext) -> Response:
    return _answer(context, await _submitter(context).chat_completion(_routed_body(context)))


async def create_message(context: RequestContext) -> Response:
    return _answer(context, await _submitter(context).message(_routed_body(context)), names_events=True)


async def create_response(context: RequestContext) -> Response:
    return _answer(context, await _submitter(context).response(_routed_body(context)), names_events=True)


async def count_tokens(context: RequestContext) -> Response:
    body = await _submitter(context).message_as_chat(_routed_body(context))
    with renaming(anthropic_input.FIELD_NAMES):
        return json_response({"input_tokens": len(await chat.encode_chat(body, context.manager, context.sender))})


def _submitter(context: RequestContext) -> Submitter:
    return Submitter(context.manager, context.num_bytes, context.sender)


def _answer(context: RequestContext, submission: Submission, *, names_events: bool = False) -> Response:
    job, renderer, is_stream = submission
    return JobResponse(context.manager, job, renderer, stream=is_stream, names_events=names_events)


async def tokenize(context: RequestContext) -> Response:
    body = await context.run(check_fields, _routed_body(context), Api.TOKENIZE)
    return json_response(await tokens.tokenize(body, context.manager, context.sender))


async def detokenize(context: RequestContext) -> Response:
    return json_response(await asyncio.to_thread(tokens.detokenize, context.body, context.manager))


def _routed_body(context: RequestContext) -> Json:
    """A router in front of the server pins with a header, which outranks the body."""
    if (dp_rank := context.http.headers.get(RANK_HEADER)) is None:
        return context.body
    if not re.fullmatch(r"-?[0-9]{1,9}", dp_rank):
        raise RequestError(RANK_HEADER, "must be the number of an attention group")
    return context.body | {"routed_dp_rank": int(dp_rank)}


async def models(context: RequestContext) -> Response:
    config, asked = context.manager.config, context.http.path_params.get("name")
    name = config.served_model_name
    card = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "finback",
        "root": name,
        "parent": None,
        "max_model_len": config.context_length,
    }
    if asked is None:
        return json_response({"object": "list", "data": [card]})
    if asked != name:
        raise ServingError(f"the only model here is {name}", 404)
    return json_response(card)


async def ready(context: RequestContext) -> Response:
    return Response()


async def health(context: RequestContext) -> Response:
    checks = await asyncio.gather(context.manager.is_healthy(), do_all_answer(context.peers))
    return Response(status_code=200 if all(checks) else 503)


async def server_info(context: RequestContext) -> Response:
    info = await context.manager.server_info(waits=False)
    return json_response(info | {"launch_command": context.peers.listen.launch_command})


async def model_info(context: RequestContext) -> Response:
    return json_response(context.manager.model_info())


async def metrics(context: RequestContext) -> Response:
    manager = context.manager
    if not manager.config.enable_metrics:
        raise ServingError("/metrics needs --enable-metrics", 404)
    from finback.entrypoints.metrics import CONTENT_TYPE, render_metrics  # only such a server loads Prometheus

    state, tallies = await asyncio.gather(manager.state_cache.last_known(), context.peers.ask_all(GetTally()))
    return Response(render_metrics(manager, Tallies(tallies), state), media_type=CONTENT_TYPE)


async def flush_cache(context: RequestContext) -> Response:
    try:
        seconds = float(context.http.query_params.get("timeout", 0))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise RequestError("timeout", "must be a number of seconds, 0 or more")
    if await context.manager.flush_cache(seconds, context.peers):
        return PlainTextResponse("Cache flushed.\n")
    refusal = "Cache not flushed: requests are running or waiting. ?timeout=S waits for them."
    metadata_of(context.http.scope).failure = 400, refusal
    return PlainTextResponse(refusal + "\n", 400)


class AbortFields(Struct, frozen=True):
    rid: str = ""
    abort_all: bool = False


async def abort_request(context: RequestContext) -> Response:
    fields = read_fields(context.body, AbortFields)
    if not fields.rid and not fields.abort_all:
        raise RequestError("rid", "is required unless abort_all is true")
    await context.peers.ask_all(AbortRid(None if fields.abort_all else fields.rid))
    return Response()


async def start_profile(context: RequestContext) -> Response:
    await profiling.start_profile(context.manager.client, context.body)
    return PlainTextResponse("Start profiling.\n")


async def stop_profile(context: RequestContext) -> Response:
    paths = await profiling.stop_profile(context.manager.client)
    return PlainTextResponse("\n".join(["Stop profiling.", *paths, ""]))


ROUTES = [
    Route(generate, ["POST", "PUT"], ["/generate"]),
    Route(complete, ["POST"], ["/v1/completions"]),
    Route(complete_chat, ["POST"], ["/v1/chat/completions"]),
    Route(create_message, ["POST"], ["/v1/messages"]),
    Route(count_tokens, ["POST"], ["/v1/messages/count_tokens"]),
    Route(create_response, ["POST"], ["/v1/responses"]),
    Route(tokenize, ["POST"], ["/tokenize", "/v1/tokenize"]),
    Route(detokenize, ["POST"], ["/detokenize", "/v1/detokenize"]),
    Route(models, ["GET"], ["/v1/models", "/v1/models/{name:path}"], has_body=False),
    Route(ready, ["GET"], ["/ready"], "open", has_body=False),
    Route(health, ["GET"], ["/health", "/health_generate"], "open", has_body=False),
    Route(server_info, ["GET"], ["/server_info", "/get_server_info"], has_body=False, is_work=False),
    Route(loads.loads, ["GET"], ["/v1/loads"], has_body=False, is_work=False),
    Route(loads.get_load, ["GET"], ["/get_load"], has_body=False, is_work=False),
    Route(model_info, ["GET"], ["/model_info", "/get_model_info"], has_body=False, is_work=False),
    Route(metrics, ["GET"], ["/metrics"], "open", has_body=False, is_work=False),
    Route(flush_cache, ["GET", "POST"], ["/flush_cache"], "control", has_body=False),
    Route(abort_request, ["POST"], ["/abort_request"], "control", is_work=False),
    Route(start_profile, ["GET", "POST"], ["/start_profile"], "admin"),
    Route(stop_profile, ["GET", "POST"], ["/stop_profile"], "admin", has_body=False, is_work=False),
    *CONTROL_ROUTES,
]


def make_app(config: Config, dispatcher: Dispatcher, tracing: "Tracing | None" = None) -> ASGIApp:
    routes = [
        PathRoute(path, endpoint_of(dispatcher, route), methods=route.methods)
        for route in ROUTES
        for path in route.paths
    ]
    app = Starlette(
        routes=routes, exception_handlers={HTTPException: dispatcher.answer_stray, Exception: dispatcher.answer_crash}
    )

    def name_endpoint(path: str) -> str:
        return next((route.path for route in routes if route.path_regex.match(path)), OTHER)

    inner: ASGIApp = OriginMiddleware(app, config.allowed_origins or [])
    if tracing:
        from finback.entrypoints.tracing import TracingMiddleware

        inner = TracingMiddleware(inner, tracing, name_endpoint)
    return TrackingMiddleware(inner, dispatcher.counts, name_endpoint)
