"""Reads a request's JSON body. Its size and shape are checked before the parser, which cannot be interrupted, runs."""

import json
from itertools import accumulate
from typing import Any

import msgspec
from starlette.requests import Request

from finback.errors import RequestError, ServingError
from finback.tokenizer.limits import LANE_BYTES, SERVER_BYTES, BulkRequestError
from finback.tokenizer.reservation import Reservation

MAX_BYTES = LANE_BYTES[-1]
PIECE_BYTES = 2**16
MAX_DEPTH = 128
MAX_VALUES = 2**22
MAX_OBJECTS = 2**20  # strings, arrays and objects cost several times what a number does
# Beyond these the parser could pause the streams, so the body is for the last lane.
BULK_VALUES, BULK_OBJECTS = 2**21, 2**17
LONG_NUMBER = b"0" * 256  # an integer's time grows with the square of its digits
BULK_LONG_NUMBERS = 4096

NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes
ZEROED_DIGITS = bytes.maketrans(b"123456789", b"0" * 9)
# Python functions, unlike the types themselves, let the event loop's thread run between numbers. msgspec's own parser
# also takes 10 microseconds for some floats.
DECODER = msgspec.json.Decoder(float_hook=lambda text: float(text))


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


def parse_body(body: bytes, defers_bulk: bool = False) -> dict[str, Any]:
    """No body is an empty object. If it `defers_bulk`, one that is slow to parse raises `BulkRequestError`."""
    try:
        if (encoding := json.detect_encoding(body)) != "utf-8":
            body = body.decode(encoding).encode()
        _check_shape(body, defers_bulk)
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
        return DECODER.decode(body)
    except (msgspec.DecodeError, UnicodeError):
        return json.loads(body.decode(), parse_int=lambda text: int(text), parse_float=lambda text: float(text))


def _check_shape(body: bytes, defers_bulk: bool) -> None:
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in body else body
    # A body with no room for too many values can do without its commas, which are most of a prompt's marks.
    marks = unescaped.translate(None, NOT_STRUCTURE if len(body) >= BULK_VALUES else NOT_STRUCTURE + b",")
    num_strings = marks.count(b'"') // 2
    _check_objects(num_strings, defers_bulk)
    outside_strings = b"".join(marks.split(b'"')[::2])
    steps = outside_strings.translate(DEPTH_STEPS, b",")
    _check_size(num_values := outside_strings.count(b",") + 1, MAX_VALUES, "values")
    _check_objects(num_strings + len(steps) // 2, defers_bulk)
    if max(accumulate(memoryview(steps).cast("b")), default=0) > MAX_DEPTH:
        raise RequestError("body", f"is nested more than {MAX_DEPTH} levels deep")
    if defers_bulk and (num_values > BULK_VALUES or _has_long_numbers(body)):
        raise BulkRequestError


def _has_long_numbers(body: bytes) -> bool:
    has_room = len(body) > len(LONG_NUMBER) * BULK_LONG_NUMBERS
    return has_room and body.translate(ZEROED_DIGITS).count(LONG_NUMBER) > BULK_LONG_NUMBERS


def _check_objects(count: int, defers_bulk: bool) -> None:
    _check_size(count, MAX_OBJECTS, "strings, arrays and objects")
    if defers_bulk and count > BULK_OBJECTS:
        raise BulkRequestError


def _check_size(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise ServingError(f"body: has more than {limit} {unit}; split the request", 413)
