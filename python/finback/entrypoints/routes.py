"""The HTTP routes."""

import asyncio
import math
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec import Struct
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route as PathRoute
from starlette.types import ASGIApp

from finback.config import Config
from finback.config.keys import command_without_keys
from finback.entrypoints import anthropic, anthropic_input, chat, completions, responses, responses_input, tokens
from finback.entrypoints.chat_choices import ChatChoices
from finback.entrypoints.exchange import (
    Exchange,
    JobResponse,
    json_response,
)
from finback.entrypoints.gate import Endpoint, Gate, Route
from finback.entrypoints.openai import OpenAiRenderer, named, read_common
from finback.entrypoints.origins import Origins
from finback.entrypoints.replies import GenerateRenderer, Json
from finback.entrypoints.visits import OTHER, Visits, visit_of
from finback.errors import ContextOverflowError, RequestError, ServingError
from finback.tokenizer import profiling
from finback.tokenizer.client import Job
from finback.tokenizer.field_table import Api, check_fields
from finback.tokenizer.fields import read_fields
from finback.tokenizer.grammars import read_constraint
from finback.tokenizer.orders import read_request

RANK_HEADER = "X-Data-Parallel-Rank"


async def generate(exchange: Exchange) -> Response:
    service, request = exchange.service, await exchange.run(read_request, _routed_body(exchange))
    job = await service.submit(request, exchange.sender)
    renderer = GenerateRenderer(service, job.orders, is_batch=request.is_batch)
    return JobResponse(service, job, renderer, stream=request.stream)


async def complete(exchange: Exchange) -> Response:
    service, body = exchange.service, named(await _checked_body(exchange, Api.COMPLETIONS), "cmpl-")
    codec, common = service.desk.need_codec("prompt"), read_common(body)
    with _renaming(completions.FIELD_NAMES), completions.wording_overflow():
        fields, translated = await exchange.run(completions.read_completion, body)
        request = await exchange.run(read_request, translated)
        constraint = await asyncio.to_thread(read_constraint, body) if body.get("response_format") else None
        job = await service.submit(request, exchange.sender, constraint=constraint)
    choices = completions.CompletionChoices(fields, common, job.orders, codec)
    return JobResponse(service, job, OpenAiRenderer(service, common, job.orders, choices), stream=request.stream)


async def complete_chat(exchange: Exchange) -> Response:
    service, body = exchange.service, named(await _checked_body(exchange, Api.CHAT), "chatcmpl-")
    common = read_common(body)
    fields, job = await _submit_chat(exchange, body, chat.overflow)
    renderer = OpenAiRenderer(service, common, job.orders, ChatChoices(service, job.orders, fields))
    return JobResponse(service, job, renderer, stream=common.stream)


async def create_message(exchange: Exchange) -> Response:
    service, body = exchange.service, await _message_as_chat(exchange)
    with _renaming(anthropic_input.FIELD_NAMES):
        common = read_common(body)
        _, job = await _submit_chat(exchange, body, anthropic.overflow)
    renderer = anthropic.MessagesRenderer(service, common.model or service.config.served_model_name, job.orders[0])
    return JobResponse(service, job, renderer, stream=common.stream, names_events=True)


async def count_tokens(exchange: Exchange) -> Response:
    body = await _message_as_chat(exchange)
    with _renaming(anthropic_input.FIELD_NAMES):
        return json_response({"input_tokens": len((await chat.encode_chat(body, exchange.service)).input_ids)})


async def _message_as_chat(exchange: Exchange) -> Json:
    given = await _checked_body(exchange, Api.MESSAGES)
    return await exchange.run(anthropic_input.read_messages, given, exchange.service.config.model.family)


async def create_response(exchange: Exchange) -> Response:
    service, given = exchange.service, await _checked_body(exchange, Api.RESPONSES)
    body, toolbox = await exchange.run(responses_input.read_responses, given, service.config.model.family)
    common, echo = read_common(body), responses.echo(given)
    model = common.model or service.config.served_model_name
    with _renaming(responses_input.FIELD_NAMES):
        _, job = await _submit_chat(exchange, body, responses.overflow)
    renderer = responses.ResponsesRenderer(service, model, job.orders[0], echo, toolbox)
    return JobResponse(service, job, renderer, stream=common.stream, names_events=True)


async def _submit_chat(
    exchange: Exchange, body: Json, reword: Callable[[ContextOverflowError], RequestError]
) -> tuple[chat.ReplyFields, Job]:
    with _renaming(chat.field_names(body)):
        fields, translated, reading, constraint = await chat.read_chat(body, exchange.service)
        request = await exchange.run(read_request, translated)
        try:
            return fields, await exchange.service.submit(request, exchange.sender, reading, constraint)
        except ContextOverflowError as error:
            raise reword(error) from None


async def tokenize(exchange: Exchange) -> Response:
    return json_response(await tokens.tokenize(await _checked_body(exchange, Api.TOKENIZE), exchange.service))


async def detokenize(exchange: Exchange) -> Response:
    return json_response(await asyncio.to_thread(tokens.detokenize, exchange.body, exchange.service))


async def _checked_body(exchange: Exchange, api: Api) -> Json:
    return await exchange.run(check_fields, _routed_body(exchange), api)


def _routed_body(exchange: Exchange) -> Json:
    """A router in front of the server pins with a header, which outranks the body."""
    if (dp_rank := exchange.http.headers.get(RANK_HEADER)) is None:
        return exchange.body
    if not re.fullmatch(r"-?[0-9]{1,9}", dp_rank):
        raise RequestError(RANK_HEADER, "must be the number of an attention group")
    return exchange.body | {"routed_dp_rank": int(dp_rank)}


@contextmanager
def _renaming(names: dict[str, str]) -> Iterator[None]:
    """Makes a refusal name the field as the client spelled it, not as `/generate` does."""
    try:
        yield
    except RequestError as error:
        name = names.get(error.field, error.field)
        error.field, error.problem = name, error.problem.replace(f" at {error.field}[", f" at {name}[")
        raise


async def models(exchange: Exchange) -> Response:
    config, asked = exchange.service.config, exchange.http.path_params.get("name")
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


async def ready(exchange: Exchange) -> Response:
    return Response()


async def health(exchange: Exchange) -> Response:
    return Response(status_code=200 if await exchange.service.is_healthy() else 503)


async def server_info(exchange: Exchange) -> Response:
    info = await exchange.service.server_info(waits=False)
    return json_response(info | {"launch_command": command_without_keys(sys.orig_argv)})


async def model_info(exchange: Exchange) -> Response:
    return json_response(exchange.service.model_info())


async def metrics(exchange: Exchange) -> Response:
    service = exchange.service
    if not service.config.enable_metrics:
        raise ServingError("/metrics needs --enable-metrics", 404)
    from finback.entrypoints.metrics import CONTENT_TYPE, render_metrics  # only such a server loads Prometheus

    state = await service.states.last_known()
    return Response(render_metrics(service, exchange.counts, state), media_type=CONTENT_TYPE)


async def flush_cache(exchange: Exchange) -> Response:
    try:
        seconds = float(exchange.http.query_params.get("timeout", 0))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise RequestError("timeout", "must be a number of seconds, 0 or more")
    if await exchange.service.flush_cache(seconds):
        return PlainTextResponse("Cache flushed.\n")
    refusal = "Cache not flushed: requests are running or waiting. ?timeout=S waits for them."
    visit_of(exchange.http.scope).failure = 400, refusal
    return PlainTextResponse(refusal + "\n", 400)


class AbortFields(Struct, frozen=True):
    rid: str = ""
    abort_all: bool = False


async def abort_request(exchange: Exchange) -> Response:
    fields = read_fields(exchange.body, AbortFields)
    if not fields.rid and not fields.abort_all:
        raise RequestError("rid", "is required unless abort_all is true")
    exchange.service.client.abort(None if fields.abort_all else fields.rid)
    return Response()


async def start_profile(exchange: Exchange) -> Response:
    await profiling.start_profile(exchange.service.client, exchange.body)
    return PlainTextResponse("Start profiling.\n")


async def stop_profile(exchange: Exchange) -> Response:
    paths = await profiling.stop_profile(exchange.service.client)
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
    Route(model_info, ["GET"], ["/model_info", "/get_model_info"], has_body=False, is_work=False),
    Route(metrics, ["GET"], ["/metrics"], "open", has_body=False, is_work=False),
    Route(flush_cache, ["GET", "POST"], ["/flush_cache"], "control", has_body=False),
    Route(abort_request, ["POST"], ["/abort_request"], "control", is_work=False),
    Route(start_profile, ["GET", "POST"], ["/start_profile"], "admin"),
    Route(stop_profile, ["GET", "POST"], ["/stop_profile"], "admin", has_body=False, is_work=False),
]


def make_app(config: Config, gate: Gate) -> ASGIApp:
    routes = [PathRoute(path, Endpoint(gate, route), methods=route.methods) for route in ROUTES for path in route.paths]
    app = Starlette(routes=routes, exception_handlers={HTTPException: gate.answer_stray, Exception: gate.answer_crash})

    def name_endpoint(path: str) -> str:
        return next((route.path for route in routes if route.path_regex.match(path)), OTHER)

    return Visits(Origins(app, config.allowed_origins or []), gate.counts, name_endpoint)
