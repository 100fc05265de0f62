"""What a checking process leaves for its parent: its checks so far, and the call that it is in.

Both outlast the process, so a kernel that crashes or hangs it still has a name.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from finback.worker.self_test.verdicts import Check, Run

NOTE_BYTES = 1024


class Note(msgspec.Struct, frozen=True):
    time: float = 0.0  # by the monotonic clock, which processes share
    call: Check | None = None  # None unless an op's kernels are being compiled or run
    compile_seconds: float = 0.0
    has_ended: bool = False
    is_complete: bool = False
    problem: str = ""


class Journal:
    def __init__(self, folder: str, name: str) -> None:
        self._checks = Path(folder, f"{name}.checks")
        self._descriptor = os.open(Path(folder, f"{name}.note"), os.O_RDWR | os.O_CREAT)
        self._checks.touch()
        self._last = Note()
        self.compile_seconds = 0.0

    def close(self) -> None:
        os.close(self._descriptor)

    def note(self, call: Check | None) -> None:
        self._write(Note(time.monotonic(), call, self.compile_seconds))

    def end(self, *, is_complete: bool, problem: str = "") -> None:
        self._write(Note(time.monotonic(), None, self.compile_seconds, True, is_complete, problem[:600]))

    def add(self, check: Check) -> None:
        with self._checks.open("ab") as file:
            file.write(msgspec.json.encode(check) + b"\n")

    def last_note(self) -> Note:
        with suppress(msgspec.DecodeError):  # there is none yet, or it is being replaced
            self._last = msgspec.json.decode(os.pread(self._descriptor, 8 * NOTE_BYTES, 0), type=Note)
        return self._last

    def read(self, fault: str = "", *, blames_call: bool = True) -> Run:
        """`fault` says how the process ended, if not by itself. The call that it was in is then to blame."""
        whole_lines = self._checks.read_bytes().rpartition(b"\n")[0]
        note, checks = self.last_note(), msgspec.json.Decoder(Check).decode_lines(whole_lines)
        problem = note.problem if note.has_ended else fault
        if note.call is not None and blames_call:
            checks, problem = [*checks, msgspec.structs.replace(note.call, crash=fault)], ""
        return Run(checks=checks, problem=problem, is_complete=note.is_complete, compile_seconds=note.compile_seconds)

    def _write(self, note: Note) -> None:
        os.pwrite(self._descriptor, msgspec.json.encode(note).ljust(NOTE_BYTES), 0)
