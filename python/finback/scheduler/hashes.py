"""Chained content hashes: a page's hash stands for everything that its KV depends on, from the first token on."""

from array import array
from collections.abc import Sequence
from hashlib import sha256

import msgspec

from finback.config import Config
from finback.messages.requests import ExtraKey


class PageHashes:
    """Those of one sequence, whose `tokens` may only grow. They are the same in every process."""

    def __init__(self, config: Config, tokens: "array[int]", salt: str, extra_keys: Sequence[ExtraKey]) -> None:
        self._page_size = config.page_size
        # An MTP layer's KV entry depends on the token after its own.
        self._span = config.page_size + (config.speculation.lookahead if config.speculation else 0)
        self._tokens = tokens
        self._extra_keys = extra_keys
        self._chain = [sha256(b"salt" + sha256(salt.encode()).digest()).digest()]  # then one for each complete page

    def of_page(self, index: int) -> bytes:
        """Empty until the page is complete."""
        chain = self._chain
        while len(chain) <= index + 1:
            start = (len(chain) - 1) * self._page_size
            stop = start + self._span
            if stop > len(self._tokens):
                return b""
            content = chain[-1] + self._tokens[start:stop].tobytes()
            for key in self._extra_keys:
                if key.start < stop and start < key.stop:
                    content += msgspec.msgpack.encode(key)
            chain.append(sha256(content).digest())
        return chain[index + 1]
