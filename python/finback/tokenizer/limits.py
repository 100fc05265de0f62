"""Bounds on what one HTTP request, and all open ones together, may ask for. `Engine`'s caller has none of them."""

from collections import Counter
from typing import NamedTuple

from finback.errors import RequestError, ServingError
from finback.tokenizer.codec import Codec


class Limit(NamedTuple):
    size: int
    unit: str


# Each sequence carries its own copy of its prompt and settings, so `n` and a batch multiply a small body.
SEQUENCES = Limit(2**16, "sequences")
TOKEN_IDS = Limit(2**24, "token ids in its sequences' prompts and settings")
CHARACTERS = Limit(2**28, "characters in its sequences' grammars and cache salts")
LOGPROBS = Limit(2**25, "logprobs")
GRAMMARS = Limit(256, "different grammars")
TEXT_TOKENS = Limit(2**22, "tokens of text")  # the tokenizer needs hundreds of bytes for each
SLICE_CHARACTERS = 2**16

SERVER_SEQUENCES = Limit(2**17, "sequences")
SERVER_TOKENS = Limit(2**28, "prompt tokens")
SERVER_BYTES = Limit(2**31, "bytes")


class Quota:
    """What one request has asked for so far."""

    def __init__(self, *, is_limited: bool) -> None:
        self._is_limited = is_limited
        self._asked: Counter[Limit] = Counter()

    def charge(self, limit: Limit, field: str, amount: int) -> None:
        self._asked[limit] += amount
        self.check(limit, field, self._asked[limit])

    def check(self, limit: Limit, field: str, total: int) -> None:
        if self._is_limited and total > limit.size:
            raise RequestError(field, f"a request may hold {limit.size} {limit.unit}; split it")

    def check_texts(self, field: str, texts: list[str], codec: Codec) -> None:
        """Before they are encoded whole. Counts slice by slice, until the rest would fit at a token for each byte."""
        self.check(SEQUENCES, field, len(texts))
        text = "".join(texts) if self._is_limited else ""
        num_tokens, num_bytes_left, start = 0, len(text.encode()), 0
        while num_tokens + num_bytes_left > TEXT_TOKENS.size:
            piece, start = text[start : start + SLICE_CHARACTERS], start + SLICE_CHARACTERS
            num_tokens += len(codec.encode([piece], add_special_tokens=False)[0])
            num_bytes_left -= len(piece.encode())
            self.check(TEXT_TOKENS, field, num_tokens)


class Reservation:
    """One request's part of `held`, which is what all open requests hold. It belongs to the event loop."""

    def __init__(self, held: Counter[Limit]) -> None:
        self._held = held
        self._own: Counter[Limit] = Counter()

    def take(self, limit: Limit, amount: int) -> None:
        if self._held[limit] + amount > limit.size:
            raise ServingError(f"the queue is full: open requests may hold {limit.size} {limit.unit}; retry later")
        self._held[limit] += amount
        self._own[limit] += amount

    def close(self) -> None:
        self._held.subtract(self._own)
        self._own.clear()
