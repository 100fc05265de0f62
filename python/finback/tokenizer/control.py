"""Reads a trainer's calls, and words their replies as SGLang does. The scheduler does the rest."""

import base64
import binascii
import os
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from finback.errors import RequestError, ServingError
from finback.messages import control
from finback.messages.control import Command, Control, digest
from finback.tokenizer.client import SchedulerClient
from finback.tokenizer.fields import read_fields, refuse_unsupported

Json = dict[str, Any]

# By the name of their route, and of their method of `Engine`.
COMMANDS: dict[str, type[Command]] = {
    "pause_generation": control.Pause,
    "continue_generation": control.Continue,
    "release_memory_occupation": control.Release,
    "resume_memory_occupation": control.Resume,
    "update_weight_version": control.SetVersion,
    "weights_checker": control.CheckWeights,
    "init_weights_update_group": control.JoinGroup,
    "destroy_weights_update_group": control.LeaveGroup,
    "begin_weight_update": control.BeginUpdate,
    "end_weight_update": control.EndUpdate,
    "update_weights_from_disk": control.UpdateFromDisk,
    "update_weights_from_distributed": control.UpdateFromGroup,
    "update_weights_from_tensor": control.UpdateFromTensors,
}
UNSUPPORTED = {
    control.CheckWeights: {"names": "checking chosen names alone"},
    control.UpdateFromDisk: {
        "keep_pause": "pausing through an update; call /pause_generation first",
        "manifest": "manifests",
    },
}
PAYLOADS = "serialized_named_tensors"
CHECKSUM_FIELDS = ("checksums", "per_gpu_checksum", "parallelism_info")  # of each rank
UPDATES = tuple(name for name, kind in COMMANDS.items() if issubclass(kind, control.Update))


def read_command(name: str, given: Json) -> Command:
    """Other fields, such as `flush_cache`, are passed over: an update always empties the cache."""
    refuse_unsupported(given, UNSUPPORTED.get(COMMANDS[name], {}))
    command = read_fields(given | {"payloads": None}, COMMANDS[name])
    if isinstance(command, control.UpdateFromTensors):
        return replace(command, payloads=_read_payloads(given.get(PAYLOADS)))
    if isinstance(command, control.JoinGroup):
        return replace(command, master_address=command.master_address.strip("[]"))  # of IPv6, as in a URL
    if isinstance(command, control.UpdateFromDisk):
        if "\0" in command.model_path:
            raise RequestError("model_path", "must not hold a null character")
        return replace(command, model_path=os.path.abspath(command.model_path))
    return command


async def run_command(client: SchedulerClient, command: Command) -> Json:
    try:
        answer = await client.call(partial(Control, command=command))
    except RequestError:  # it was not sent
        if isinstance(command, control.Update):
            await fail_update(client, type(command))
        raise
    reply = {"success": not answer["problem"], "message": answer["problem"] or "Success"}
    match command:
        case control.Pause() | control.Continue():
            reply["status"] = "ok"
        case control.SetVersion():
            reply["new_version"] = command.new_version
        case control.UpdateFromDisk():
            reply["num_paused_requests"] = answer["num_paused_requests"]
        case control.CheckWeights(action="checksum") if not answer["problem"]:
            reply["ranks"] = [{key: rank[key] for key in CHECKSUM_FIELDS} for rank in answer["ranks"]]
            reply["per_engine_checksum"] = digest(rank["per_gpu_checksum"] for rank in answer["ranks"])
    return reply


async def fail_update(client: SchedulerClient, kind: type[Command]) -> None:
    """Tells the ranks of a call that has not reached them, so that they do not serve the calls before it alone."""
    with suppress(ServingError):  # the server is ending
        await run_command(client, control.FailUpdate(leaves_groups=kind is control.UpdateFromGroup))


def _read_payloads(given: Any) -> tuple[bytes, ...]:
    if not (given and isinstance(given, list) and all(isinstance(each, str | bytes) for each in given)):
        raise RequestError(PAYLOADS, "must be a list of pickles in base64")
    try:
        return tuple(each if isinstance(each, bytes) else base64.b64decode(each, validate=True) for each in given)
    except (binascii.Error, ValueError):
        raise RequestError(PAYLOADS, "must be in base64") from None
