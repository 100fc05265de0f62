"""Reads the requests of a batch, a line at a time."""

import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from finback.entrypoints.body import MAX_BYTES, parse_body
from finback.errors import RequestError, ServingError, StartupError
from finback.tokenizer.fields import read_fields, read_value

CustomId = str | int


class BatchRequest(Struct, frozen=True):
    custom_id: CustomId
    url: Literal["/v1/chat/completions", "/v1/completions", "/v1/responses"]
    body: dict[str, Any]
    method: Literal["POST"] = "POST"


class Line(NamedTuple):
    number: int  # from 1, as an editor counts
    data: bytes  # UTF-8. Of a line that is too long, only enough to tell

    def checksum(self, model: str) -> int:
        """Ties a result to the text that asked for it and the model that gave it."""
        return zlib.crc32(self.data, zlib.crc32(model.encode(errors="surrogateescape")))

    def request(self) -> BatchRequest:
        request = read_fields(self._parse(), BatchRequest)
        if request.body.get("stream"):
            raise RequestError("stream", "must be false in a batch")
        return request

    def custom_id(self) -> CustomId | None:
        """Also of a line whose other fields are bad."""
        try:
            return read_value("custom_id", self._parse().get("custom_id"), CustomId)
        except (RequestError, ServingError):
            return None

    def _parse(self) -> dict[str, Any]:
        if len(self.data) > MAX_BYTES:
            raise ServingError(f"the line has more than {MAX_BYTES} bytes", 413)
        try:
            return parse_body(self.data)
        except RequestError as error:
            raise RequestError("request", error.problem) from None  # `body` is one of its fields


def read_lines(path: Path) -> Iterator[Line]:
    """Leaves out the blank ones. Bytes that are not text spoil only their own line."""
    if path.exists() and not path.is_file():
        raise StartupError(f"{path} is not a regular file, and the requests are read twice; save them to one")
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        try:
            for number, text in enumerate(iter(lambda: file.readline(MAX_BYTES + 1), ""), 1):
                rest = text
                while rest and not rest.endswith("\n"):
                    rest = file.readline(MAX_BYTES)
                if not text.isspace():
                    yield Line(number, text.removesuffix("\n").encode(errors="surrogateescape"))
        except UnicodeError as error:
            raise StartupError(f"{path} is not text: {error}; save it as UTF-8") from None


def check_is_batch(path: Path) -> None:
    """A file with no request at all is of another kind, and is not worth loading a model for."""
    first_problem = None
    for line in read_lines(path):
        try:
            line.request()
            return
        except (RequestError, ServingError) as error:
            first_problem = first_problem or f"line {line.number}: {error}"
    raise StartupError(
        f"{path} has no valid request ({first_problem or 'it is empty'}); "
        "each line must be one JSON object with custom_id, url and body"
    )
