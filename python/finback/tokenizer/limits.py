"""Bounds on what one HTTP request, and all open ones together, may ask for. `Engine`'s caller has none of them."""

import math
from collections import Counter
from typing import NamedTuple

from finback.errors import RequestError
from finback.tokenizer.codec import Codec


class Limit(NamedTuple):
    size: float
    unit: str
    bulk_size: float = math.inf  # beyond which the request would pause the streams, and goes to a bulk process


# Each sequence carries its own copy of its prompt and settings, so `n` and a batch multiply a small body.
SEQUENCES = Limit(2**16, "sequences", 2**9)
TOKEN_IDS = Limit(2**24, "token ids in its sequences' prompts and settings", 2**20)
CHARACTERS = Limit(2**28, "characters in its sequences' grammars and cache salts", 2**24)
LOGPROBS = Limit(2**25, "logprobs")
EXTRAS = Limit(2**31, "bytes of its prompts' experts and selected entries", 2**24)
GRAMMARS = Limit(256, "different grammars")
IMAGES = Limit(2**12, "images")
IMAGE_BYTES = Limit(2**30, "bytes of images, as files and as pixels")
PIXEL_BYTES = Limit(2**30, "bytes of pixels in its sequences", 2**26)
TEXT_TOKENS = Limit(2**22, "tokens of text")  # the tokenizer needs hundreds of bytes for each
SLICE_CHARACTERS = 2**16
# What may have to be rendered at once.
REPLY_TOKENS = Limit(math.inf, "tokens in its reply", 2**21)
REPLY_LOGPROBS = Limit(math.inf, "logprobs in its reply", 2**16)

# The largest body of each lane of tokenizer processes. The middle one keeps long prompts apart from the costliest.
LANE_BYTES = (2**20, 2**23, 2**25)

SERVER_SEQUENCES = Limit(2**17, "sequences")
SERVER_TOKENS = Limit(2**28, "prompt tokens")
SERVER_IMAGE_BYTES = Limit(2**33, "bytes of images")
SERVER_BYTES = Limit(2**31, "bytes")


class BulkRequestError(Exception):
    """The request is legal so far, but is for the last lane."""


class Quota:
    """What one request has asked for so far."""

    def __init__(self, *, is_limited: bool, defers_bulk: bool = False) -> None:
        self._defers_bulk = defers_bulk
        self.is_limited = is_limited
        self._asked: Counter[Limit] = Counter()

    def charge(self, limit: Limit, field: str, amount: int) -> None:
        self._asked[limit] += amount
        self.check(limit, field, self._asked[limit])

    def check(self, limit: Limit, field: str, total: int) -> None:
        if self.is_limited and total > limit.size:
            raise RequestError(field, f"a request may hold {limit.size} {limit.unit}; split it")
        self.foresee(limit, total)

    def foresee(self, limit: Limit, total: int) -> None:
        """Passes the request on to the last lane if it may come to so much."""
        if self._defers_bulk and total > limit.bulk_size:
            raise BulkRequestError

    def check_texts(self, field: str, texts: list[str], codec: Codec) -> None:
        """Before they are encoded whole. Counts slice by slice, until the rest would fit at a token for each byte."""
        self.check(SEQUENCES, field, len(texts))
        text = "".join(texts) if self.is_limited else ""
        num_tokens, num_bytes_left, start = 0, len(text.encode()), 0
        while num_tokens + num_bytes_left > TEXT_TOKENS.size:
            piece, start = text[start : start + SLICE_CHARACTERS], start + SLICE_CHARACTERS
            num_tokens += len(codec.encode([piece], add_special_tokens=False)[0])
            num_bytes_left -= len(piece.encode())
            self.check(TEXT_TOKENS, field, num_tokens)
