"""What the scheduler asks of a group's ranks about the store behind the host tier.

A rank keeps its own part of a page there. `identity` is the digest of a `CacheIdentity`, `hashes` are those of pages,
side by side, and pages are int32.
"""

from msgspec import Struct

from finback.config.window import Pool


class Save(Struct, frozen=True, tag=True):
    """Writes device pages to the store, as the steps so far leave them, unless it has fallen behind. Not answered."""

    identity: bytes
    pool: Pool
    hashes: bytes
    pages: bytes


class Find(Struct, frozen=True, tag=True):
    """Asks which of a sequence's pages the store has. Answered with `Found`."""

    number: int
    identity: bytes
    hashes: bytes
    window_hashes: bytes  # none, or those of the same pages and of some before them


class Read(Struct, frozen=True, tag=True):
    """Reads pages from the store into host pages, after the copies so far. Answered with `Found`."""

    number: int
    identity: bytes
    hashes: bytes
    window_hashes: bytes
    host_pages: bytes
    host_window_pages: bytes


class CancelRead(Struct, frozen=True, tag=True):
    """From here on, that read touches no host page. It is still answered."""

    number: int


class Found(Struct, frozen=True, tag=True):
    number: int
    num_pages: int = 0  # from the first on, with no gap
    window: bytes = b""  # a byte for each window page, as far as they matter: 1 if it is there
    has_failed: bool = False  # the store could not be asked


ToStore = Save | Find | Read | CancelRead
