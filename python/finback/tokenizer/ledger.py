"""The counts that a server's tokenizer processes keep together, in a file that all of them map."""

import mmap
from pathlib import Path

from finback.tokenizer.limits import SERVER_BYTES, SERVER_IMAGE_BYTES, SERVER_SEQUENCES, SERVER_TOKENS

WORKING, DRAINING = "open requests that are work", "draining"
NAMES = (SERVER_SEQUENCES.unit, SERVER_TOKENS.unit, SERVER_BYTES.unit, SERVER_IMAGE_BYTES.unit, WORKING, DRAINING)
COUNT_BYTES = 8


class Ledger:
    """A process writes only its own share of a count, so none needs a lock or waits for another."""

    def __init__(self, folder: str, index: int, num_processes: int) -> None:
        with Path(folder, "ledger").open("a+b") as file:
            file.truncate(len(NAMES) * num_processes * COUNT_BYTES)
            shares = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self._shares = {name: shares[row * num_processes :][:num_processes] for row, name in enumerate(NAMES)}
        self._index = index

    def add(self, name: str, amount: int) -> None:
        self._shares[name][self._index] += amount

    def total(self, name: str) -> int:
        return sum(self._shares[name])
