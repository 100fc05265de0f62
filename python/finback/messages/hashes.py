"""Chained content hashes: a page's hash stands for everything that its KV depends on, from the first token on."""

from array import array
from collections.abc import Sequence
from hashlib import sha256

import msgspec
import numpy as np

from finback.config import Config
from finback.messages.requests import ExtraKey

HASH_BYTES = 32


class PageHashes:
    """Those of one sequence, whose `tokens` may only grow. They are the same in every process.

    `known` has those of the first pages, if another process has computed them.
    """

    def __init__(
        self, config: Config, tokens: "array[int]", salt: str, extra_keys: Sequence[ExtraKey], known: bytes = b""
    ) -> None:
        self._page_size = config.page_size
        # An MTP layer's KV entry depends on the token after its own.
        self._lookahead = config.speculation.lookahead if config.speculation else 0
        self._tokens = tokens
        self._extra_keys = extra_keys
        self._hashes = bytearray(known)
        # With no salt the chain starts from nothing, as that of routers which hash prompts for themselves does.
        seed = sha256(b"salt" + sha256(salt.encode()).digest()).digest() if salt else b""
        self._last = known[-HASH_BYTES:] or seed

    def of_page(self, index: int) -> bytes:
        """Empty until the page is complete."""
        offset = index * HASH_BYTES
        hashes = self._hashes if offset < len(self._hashes) else self.up_to(index + 1)
        return bytes(hashes[offset : offset + HASH_BYTES])

    def up_to(self, num_pages: int) -> bytearray:
        """Those of at least this many pages if they are complete, side by side. The caller must not change them."""
        if num_pages * HASH_BYTES > len(self._hashes):
            self._compute(min(num_pages, (len(self._tokens) - self._lookahead) // self._page_size))
        return self._hashes

    def _compute(self, num_pages: int) -> None:
        page_size, width = self._page_size, self._page_size + self._lookahead
        tokens, hashes, last = self._tokens, self._hashes, self._last
        for start in range(len(hashes) // HASH_BYTES * page_size, num_pages * page_size, page_size):
            content = last + tokens[start : start + width]
            for key in self._extra_keys:
                if key.start < start + width and start < key.stop:
                    content += msgspec.msgpack.encode(key)
            last = sha256(content).digest()
            hashes += last
        self._last = last


def join_salts(cache_salt: str, extra_key: str) -> str:
    """One for each pair. A plain `cache_salt` alone stays as it is, since routers look for it in KV cache events."""
    is_plain = not extra_key and cache_salt.isprintable() and not cache_salt.startswith("(")
    return cache_salt if is_plain else repr((cache_salt, extra_key))


def hash_pages(config: Config, tokens: "array[int]", salt: str, extra_keys: Sequence[ExtraKey]) -> bytes:
    """The hashes of a prompt's complete pages."""
    return bytes(PageHashes(config, tokens, salt, extra_keys).up_to(len(tokens) // config.page_size))


def split_hashes(hashes: bytearray) -> list[bytes]:
    if len(hashes) == HASH_BYTES:  # as for each page that a decode step evicts
        return [bytes(hashes)]
    return np.frombuffer(hashes, f"V{HASH_BYTES}").tolist()
