"""The results of a batch, which are also its record of progress: a result's id names its line of the input."""

import fcntl
import json
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import orjson

from finback.batch.input_file import CustomId, Line
from finback.entrypoints.replies import Json
from finback.entrypoints.serving_base import describe_error
from finback.errors import KnownRefusalError, RequestError, ServingError, StartupError

ID_PREFIX = "batch_req_v1_"
ID = re.compile(ID_PREFIX + r"([0-9]{1,18})_([0-9a-f]{8})")
OPENING = b'{"id":"' + ID_PREFIX.encode()  # of every result


class SavedResult(NamedTuple):
    line_number: int
    checksum: int
    has_failed: bool


class _ResultFields(msgspec.Struct):
    id: str
    error: Any


class OutputFile:
    """Holds a lock until it is closed, since two runs would repeat each other's lines."""

    def __init__(self, path: Path, model: str) -> None:
        if path.exists() and not path.is_file():
            raise StartupError(f"{path} is not a regular file, which a run needs to resume from; name one")
        self.path = path
        self.model = model
        self._file = path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise StartupError(f"another `finback batch` is writing to {path}; wait for it, or end it") from None

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def recover(self) -> Iterator[SavedResult]:
        """The results of earlier runs. Removes a last one that a kill cut short."""
        self._file.seek(0)
        for number, data in enumerate(self._file, 1):
            if not data.endswith(b"\n") and OPENING.startswith(data[: len(OPENING)]):
                self._file.truncate(self._file.tell() - len(data))
            elif saved := _read_result(data):
                yield saved
            elif not data.isspace():
                raise StartupError(
                    f"line {number} of {self.path} is not a result of `finback batch`; name another output file"
                )

    def write_reply(self, line: Line, custom_id: CustomId, reply: Json) -> None:
        self._write(line, custom_id, 200, reply, None)

    def write_failure(self, line: Line, error: RequestError | ServingError) -> None:
        """Fills both `response` and `error`, as readers look for a failure in one or the other."""
        details = describe_error(error)
        code = (isinstance(error, KnownRefusalError) and error.code) or details["type"]
        summary = {"code": code, "message": details["message"], "param": details["param"], "line": line.number}
        self._write(line, line.custom_id(), details["code"], {"error": details}, summary)

    def _write(self, line: Line, custom_id: CustomId | None, status_code: int, body: Json, error: Json | None) -> None:
        result = {
            "id": f"{ID_PREFIX}{line.number}_{line.checksum(self.model):08x}",
            "custom_id": orjson.Fragment(json.dumps(custom_id)),  # which takes any integer, and lone surrogates
            "response": {"status_code": status_code, "request_id": uuid.uuid4().hex, "body": body},
            "error": error,
        }
        self._file.write(orjson.dumps(result, option=orjson.OPT_APPEND_NEWLINE))
        self._file.flush()


def _read_result(data: bytes) -> SavedResult | None:
    try:
        fields = msgspec.convert(json.loads(data), _ResultFields)
    except (ValueError, RecursionError):
        return None
    match = ID.fullmatch(fields.id)
    if not match or not data.endswith(b"\n"):
        return None
    return SavedResult(int(match[1]), int(match[2], 16), fields.error is not None)
