"""A rank's parts of pages, as a store holds them: each under a key that says all that it depends on, with a checksum.

Ranks that hold the same part, in any server, have the same key for it.
"""

import logging
from hashlib import sha256

import msgspec
import numpy as np

from finback.config.window import Pool
from finback.messages.hashes import split_hashes
from finback.messages.identity import Column, page_bytes
from finback.worker.storage.store import FORMAT_VERSION, Store

logger = logging.getLogger(__name__)


class Entries:
    """Those of one pool. An entry is the packed page, and then the SHA-256 of its key and those bytes."""

    def __init__(self, store: Store, columns: list[Column], pool: Pool) -> None:
        self.page_bytes = page_bytes(columns, pool)  # 0 on a pipeline stage that has nothing in the pool
        self._store = store
        self._part = msgspec.msgpack.encode([FORMAT_VERSION, [column for column in columns if column.pool == pool]])

    def keys(self, identity: bytes, hashes: bytes) -> list[str]:
        prefix = sha256(identity + self._part).digest()
        return [sha256(prefix + page_hash).hexdigest() for page_hash in split_hashes(bytearray(hashes))]

    def find(self, keys: list[str]) -> list[bool]:
        return self._store.has(keys) if self.page_bytes else [True] * len(keys)

    def read(self, keys: list[str]) -> list[np.ndarray | None]:
        """None for an entry that is missing or damaged. A damaged one is removed, so that it is written again."""
        pages: list[np.ndarray | None] = []
        for key, entry in zip(keys, self._store.get(keys), strict=True):
            page = memoryview(entry)[: self.page_bytes]
            is_sound = len(page) == self.page_bytes and entry[self.page_bytes :] == _checksum(key, page)
            pages.append(np.frombuffer(page, np.uint8) if is_sound else None)
            if not is_sound:
                self._store.remove(key)
        if num_lost := sum(page is None for page in pages):
            logger.warning("%d entries of the store were damaged or had gone, and count as misses", num_lost)
        return pages

    def write(self, keys: list[str], pages: np.ndarray) -> None:
        """Leaves those that the store has as they are."""
        new = {key: page.data for key, page, is_there in zip(keys, pages, self.find(keys), strict=True) if not is_there}
        if new:
            self._store.put(list(new), [b"".join((page, _checksum(key, page))) for key, page in new.items()])


def _checksum(key: str, page: memoryview) -> bytes:
    digest = sha256(key.encode())
    digest.update(page)
    return digest.digest()
