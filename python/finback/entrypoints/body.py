"""Reads a request's JSON body. Its size and shape are checked before the parser, which cannot be interrupted, runs."""

import json
from itertools import accumulate
from typing import Any

import msgspec
from starlette.requests import Request

from finback.errors import RequestError, ServingError
from finback.tokenizer.limits import LANE_BYTES, SERVER_BYTES
from finback.tokenizer.reservation import Reservation

MAX_BYTES = LANE_BYTES[-1]
PIECE_BYTES = 2**16
MAX_DEPTH = 128
MAX_VALUES = 2**22
MAX_OBJECTS = 2**20  # strings, arrays and objects cost several times what a number does

NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes


async def receive_body(http: Request, reservation: Reservation | None) -> list[bytearray]:
    """In pieces, since even joining the largest takes a while."""
    _check_size(int(http.headers.get("content-length", 0)), MAX_BYTES, "bytes")
    pieces, num_bytes = [bytearray()], 0
    async for chunk in http.stream():
        num_bytes += len(chunk)
        _check_size(num_bytes, MAX_BYTES, "bytes")
        if reservation:
            reservation.take(SERVER_BYTES, len(chunk))
        if len(pieces[-1]) >= PIECE_BYTES:
            pieces.append(bytearray())
        pieces[-1] += chunk
    return pieces


def parse_body(body: bytes) -> dict[str, Any]:
    """No body is an empty object."""
    try:
        if (encoding := json.detect_encoding(body)) != "utf-8":
            body = body.decode(encoding).encode()
        _check_shape(body)
        value = _parse(body) if body else {}
    except RequestError:
        raise
    except ValueError as error:
        raise RequestError("body", f"is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise RequestError("body", "must be a JSON object")
    return value


def _parse(body: bytes) -> Any:
    """The standard parser is slower, but takes NaN and lone surrogates, so that their refusal can name the field."""
    try:
        return msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeError):
        # Python functions, unlike the types themselves, let the event loop's thread run between numbers.
        return json.loads(body.decode(), parse_int=lambda text: int(text), parse_float=lambda text: float(text))


def _check_shape(body: bytes) -> None:
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in body else body
    # A body with no room for too many values can do without its commas, which are most of a prompt's marks.
    marks = unescaped.translate(None, NOT_STRUCTURE if len(body) >= MAX_VALUES else NOT_STRUCTURE + b",")
    num_strings = marks.count(b'"') // 2
    _check_size(num_strings, MAX_OBJECTS, "strings, arrays and objects")
    outside_strings = b"".join(marks.split(b'"')[::2])
    steps = outside_strings.translate(DEPTH_STEPS, b",")
    _check_size(outside_strings.count(b",") + 1, MAX_VALUES, "values")
    _check_size(num_strings + len(steps) // 2, MAX_OBJECTS, "strings, arrays and objects")
    if max(accumulate(memoryview(steps).cast("b")), default=0) > MAX_DEPTH:
        raise RequestError("body", f"is nested more than {MAX_DEPTH} levels deep")


def _check_size(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise ServingError(f"body: has more than {limit} {unit}; split the request", 413)
