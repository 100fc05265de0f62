"""The routes through which a trainer drives the server."""

from dataclasses import dataclass
from functools import partial

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from finback.entrypoints.dispatcher import Dispatcher, Endpoint, Route
from finback.entrypoints.serving_base import RequestContext, json_response
from finback.entrypoints.tracking import metadata_of
from finback.tokenizer.control import COMMANDS, UPDATES, fail_update, read_command, run_command

_ALSO_BY_GET = ("release_memory_occupation", "resume_memory_occupation", "weights_checker")
_WAS_PASSED_ON = "finback.was_passed_on"  # in the scope of a call that has reached `run_command`
_NOT_LET_IN = (401, 403)


async def _control(name: str, context: RequestContext) -> Response:
    command = await context.run(partial(read_command, name), context.body)
    context.http.scope[_WAS_PASSED_ON] = True
    reply = await run_command(context.manager.client, command)
    response = json_response(reply)
    if not reply["success"]:
        response.status_code, metadata_of(context.http.scope).failure = 400, (400, reply["message"])
    return response


async def _weight_version(context: RequestContext) -> Response:
    return json_response({"weight_version": context.manager.client.status.weight_version})


@dataclass(frozen=True)
class _UpdateEndpoint(Endpoint):
    """Fails the update if a call of it gets no further than this process, as with a body that is too large or cut off.

    The ranks know before the trainer does. A caller who was not let in has no such effect.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_answered = False

        async def send_once_known(message: Message) -> None:
            nonlocal has_answered
            if message["type"] == "http.response.start":
                has_answered = True
                if metadata_of(scope).failure and message["status"] not in _NOT_LET_IN:
                    await self._fail(scope)
            await send(message)

        try:
            await self.dispatcher.serve(self.route, scope, receive, send_once_known)
        finally:
            if not has_answered:
                await self._fail(scope)

    async def _fail(self, scope: Scope) -> None:
        if (manager := self.dispatcher.manager) and _WAS_PASSED_ON not in scope:
            await fail_update(manager.client, COMMANDS[self.route.paths[0][1:]])


def endpoint_of(dispatcher: Dispatcher, route: Route) -> ASGIApp:
    return (_UpdateEndpoint if route.paths[0][1:] in UPDATES else Endpoint)(dispatcher, route)


# None is work: a server that stops must still be told to continue with the requests that it waits for.
CONTROL_ROUTES = [
    Route(_weight_version, ["GET"], ["/get_weight_version", "/weight_version"], has_body=False, is_work=False),
    *(
        Route(
            partial(_control, name),
            ["GET", "POST"] if name in _ALSO_BY_GET else ["POST"],
            [f"/{name}"],
            "training",
            is_work=False,
        )
        for name in COMMANDS
    ),
]
