"""What a store must do. Any call may take for ever, or raise `OSError`, and what it returns is not trusted."""

from typing import Protocol

FORMAT_VERSION = 1  # of keys, entries and the file store's folder


class Store(Protocol):
    """Keys are hexadecimal. Several threads call it at once."""

    def has(self, keys: list[str]) -> list[bool]:
        """Also marks them as just used."""

    def get(self, keys: list[str]) -> list[bytes]:
        """Empty for a missing one."""

    def put(self, keys: list[str], entries: list[bytes]) -> None: ...

    def remove(self, key: str) -> None: ...
