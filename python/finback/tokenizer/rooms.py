"""Gives each sequence of a request its room, in which its prefill half and its decode half meet."""

from itertools import islice
from typing import Annotated, Any, TypeVar

from msgspec import Meta, ValidationError, convert
from msgspec.structs import replace

from finback.config import Config
from finback.config.flags import DEFAULT_BOOTSTRAP_PORT
from finback.config.hosts import is_loopback
from finback.config.secret import SECRET_VARIABLE, has_secret
from finback.errors import RequestError
from finback.messages.requests import Room
from finback.tokenizer.sequence import TokenizedRequest

Host = Annotated[
    str, Meta(max_length=255, pattern=r"^(|[A-Za-z0-9][A-Za-z0-9_.-]*|\[?[0-9a-fA-F]*:[0-9a-fA-F:.]+\]?)\Z")
]
Port = Annotated[int, Meta(ge=1, le=65535)]
Number = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Value = TypeVar("Value")

MAX_REFUSED_ROOMS = 1024  # of one request. Once one of its sequences ends with an error, all do


def assign_rooms(
    config: Config,
    reqs: list[TokenizedRequest],
    hosts: str | list[str | None] | None,
    ports: int | list[int | None] | None,
    numbers: int | list[int | None] | None,
) -> list[TokenizedRequest]:
    """A field has one value, one for each prompt, or one for each sequence. A request with none is served whole."""
    fields = {"bootstrap_host": hosts, "bootstrap_port": ports, "bootstrap_room": numbers}
    given = [name for name, value in fields.items() if _is_given(value)]
    if not given:
        return reqs
    if config.disaggregation_mode == "null":
        raise RequestError(given[0], "needs a server that was started with --disaggregation-mode")
    columns = (
        _each("bootstrap_host", hosts, reqs),
        _each("bootstrap_port", ports, reqs),
        _each("bootstrap_room", numbers, reqs),
    )
    placed = []
    for sequence, (req, host, port, number) in enumerate(zip(reqs, *columns, strict=True)):
        if number is None:
            raise RequestError("bootstrap_room", f"is required with {given[0]}, for every prompt")
        if config.disaggregation_mode == "decode":
            _check_host(host)
        else:
            req = replace(req, logprob_start=None)  # the decode side's reply has the prompt's logprobs
        room = _room(host, port, number, sequence)
        placed.append(replace(req, message=replace(req.message, room=room)))
    return placed


def rooms_in(config: Config, body: dict[str, Any]) -> list[Room]:
    """Of a request that may be at fault anywhere, so that its sequences are unknown. None if its rooms are."""
    given = [body.get(field) for field in ("bootstrap_host", "bootstrap_port", "bootstrap_room")]
    columns = [value if isinstance(value, list) else [value] * MAX_REFUSED_ROOMS for value in given]
    rooms: dict[int, Room] = {}
    try:
        for row in islice(zip(*columns, strict=False), MAX_REFUSED_ROOMS if list in map(type, given) else 1):
            host, port, number = convert(row, tuple[Host | None, Port | None, Number])
            if config.disaggregation_mode == "decode":
                _check_host(host)
            rooms[number] = _room(host, port, number, 0)
    except (ValidationError, UnicodeError, RequestError):
        return []
    return list(rooms.values())


def _room(host: str | None, port: int | None, number: int, sequence: int) -> Room:
    return Room((host or "").strip("[]"), port or DEFAULT_BOOTSTRAP_PORT, number, sequence)


def _is_given(value: object) -> bool:
    return any(map(_is_given, value)) if isinstance(value, list) else value not in (None, "")


def _each(field: str, given: Value | list[Value], reqs: list[TokenizedRequest]) -> list[Value]:
    if not isinstance(given, list):
        return [given] * len(reqs)
    num_prompts = (reqs[-1].batch_index or 0) + 1
    if len(given) == num_prompts:
        return [given[req.batch_index or 0] for req in reqs]
    if len(given) != len(reqs):
        raise RequestError(field, f"has {len(given)} entries for {num_prompts} prompts")
    return given


def _check_host(host: str | None) -> None:
    if not host:
        raise RequestError("bootstrap_host", "is required with bootstrap_room")
    if not (has_secret() or is_loopback(host)):
        raise RequestError("bootstrap_host", f"must be a loopback address, unless both servers have {SECRET_VARIABLE}")
