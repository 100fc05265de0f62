"""Which lines of a batch are left. What grows with the batch is in a temporary database on disk, and not in memory."""

import sqlite3
from collections.abc import Iterator
from pathlib import Path

from finback.batch.input_file import CustomId, Line, read_lines
from finback.batch.output_file import OutputFile
from finback.errors import RequestError, StartupError

SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -512;  -- KiB
    CREATE TABLE saved (line_number INTEGER PRIMARY KEY, checksum INTEGER);
    CREATE TABLE first_uses (custom_id TEXT PRIMARY KEY, line_number INTEGER) WITHOUT ROWID;
"""


class Progress:
    """One thread at a time may use it."""

    def __init__(self, input_path: Path) -> None:
        self.num_lines = self.num_done = self.num_failed = 0
        self._input_path = input_path
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.executescript(SCHEMA)

    def close(self) -> None:
        self._database.close()

    def load(self, output: OutputFile) -> None:
        """Reads both files, and refuses results that answer other requests or came from another model."""
        for saved in output.recover():
            if self._saved_checksum(saved.line_number) is not None:
                raise StartupError(f"{output.path} has two results for line {saved.line_number}; remove one")
            self._database.execute("INSERT INTO saved VALUES (?, ?)", (saved.line_number, saved.checksum))
            self.count(has_failed=saved.has_failed)
        num_matched = 0
        for line in read_lines(self._input_path):
            self.num_lines += 1
            if (custom_id := line.custom_id()) is not None:
                self._database.execute("INSERT OR IGNORE INTO first_uses VALUES (?, ?)", (repr(custom_id), line.number))
            if (checksum := self._saved_checksum(line.number)) is None:
                continue
            if checksum != line.checksum(output.model):
                raise StartupError(
                    f"{output.path} has a result for line {line.number} of another input, or of another model than "
                    f"{output.model}; remove that result, or name another output file"
                )
            num_matched += 1
        if num_matched < self.num_done:
            raise StartupError(f"{output.path} has results for lines that {self._input_path} lacks; name another one")

    def lines_left(self) -> Iterator[Line]:
        return (line for line in read_lines(self._input_path) if self._saved_checksum(line.number) is None)

    def check_unique(self, line: Line, custom_id: CustomId) -> None:
        first = self._look_up("SELECT line_number FROM first_uses WHERE custom_id = ?", repr(custom_id))
        if first not in (None, line.number):
            raise RequestError("custom_id", f"is already that of line {first}")

    def count(self, *, has_failed: bool) -> None:
        self.num_done += 1
        self.num_failed += has_failed

    def _saved_checksum(self, line_number: int) -> int | None:
        return self._look_up("SELECT checksum FROM saved WHERE line_number = ?", line_number)

    def _look_up(self, query: str, key: int | str) -> int | None:
        row = self._database.execute(query, (key,)).fetchone()
        return row and row[0]
