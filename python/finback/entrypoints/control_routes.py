"""The routes through which a trainer drives the server."""

from functools import partial

from starlette.responses import Response

from finback.entrypoints.dispatcher import Route
from finback.entrypoints.serving_base import RequestContext, json_response
from finback.entrypoints.tracking import metadata_of
from finback.tokenizer.control import COMMANDS, read_command, run_command

_ALSO_BY_GET = ("release_memory_occupation", "resume_memory_occupation", "weights_checker")


async def _control(name: str, context: RequestContext) -> Response:
    command = await context.run(partial(read_command, name), context.body)
    reply = await run_command(context.manager.client, command)
    response = json_response(reply)
    if not reply["success"]:
        response.status_code, metadata_of(context.http.scope).failure = 400, (400, reply["message"])
    return response


async def _weight_version(context: RequestContext) -> Response:
    return json_response({"weight_version": context.manager.client.status.weight_version})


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
