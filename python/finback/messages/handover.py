"""How a prompt's pages get from a prefill server to a decode server. docs/disaggregation.md walks through it.

The two schedulers agree on what moves. Pages go in *parcels*: the prefill ranks pack them into a *slot* of host memory,
from which the decode ranks read them. So the network never touches a pool.
"""

from hashlib import sha256

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from finback.config.window import Pool
from finback.messages.identity import CacheIdentity, Column
from finback.messages.requests import Finish, Generate, Logprobs

NUM_SLOTS = 16  # of each prefill rank
SLOT_BYTES = 16 * 2**20  # or one page, if that is more

RoomId = tuple[int, int]  # a `Room`'s number and sequence


# Between a scheduler and its ranks.


class Describe(Struct, frozen=True, tag=True):
    """Asks a rank for its `Description`, at start-up."""


class Slots(Struct, frozen=True):
    """Where a prefill rank's slots can be read."""

    agent: bytes  # NIXL's metadata
    address: int
    slot_bytes: int


class Description(Struct, frozen=True, tag=True):
    columns: list[Column]  # in the order of a packed page
    weights: str = ""  # rank 0's digest of them
    slots: Slots | None = None


class Pack(Struct, frozen=True, tag=True):
    """Has a prefill rank copy pages into a slot, after the steps so far. Answered with `Moved`."""

    number: int
    pool: Pool
    pages: bytes  # int32
    slot: int


class Connect(Struct, frozen=True, tag=True):
    """Tells a decode rank of a prefill server, before the first `Fetch` from it."""

    link: int
    groups: list[list[Description]]


class Fetch(Struct, frozen=True, tag=True):
    """Has a decode rank read a slot of a prefill group into pages. Answered with `Moved`, within the timeout."""

    number: int
    pool: Pool
    pages: bytes
    slot: int
    link: int
    dp_rank: int
    steps_in_flight: int  # the newest steps, which touch none of the pages


class Disconnect(Struct, frozen=True, tag=True):
    link: int


class Moved(Struct, frozen=True, tag=True):
    """The rank will not touch those pages again."""

    number: int
    problem: str = ""


ToCourier = Pack | Connect | Fetch | Disconnect


# Between the two schedulers. A link's messages come first, and then a request's, in the order in which they are sent.


class Hello(Struct, frozen=True, tag=True):
    """A decode server's first message. It and `Bye` must read the same in every version."""

    version: str


class Welcome(Struct, frozen=True, tag=True):
    groups: list[list[Description]]  # the ranks of each attention group


class Beat(Struct, frozen=True, tag=True):
    """Either side is alive."""


class Bye(Struct, frozen=True, tag=True):
    """The prefill server has given up the link, and all its requests."""

    finish: Finish


class Open(Struct, frozen=True, tag=True):
    """The decode half has arrived. From here on it is known by its `key`, which unlike a room is never used again."""

    key: int
    room: RoomId
    identity: CacheIdentity
    prompt: bytes  # from `prompt_digest`


class Met(Struct, frozen=True, tag=True):
    """The prefill half is there too, and agrees with it."""

    key: int


class Want(Struct, frozen=True, tag=True):
    """The decode half is admitted, and lacks the sequence's pages from these indices on. The prefill may begin."""

    key: int
    first_page: int
    first_window_page: int


class Parcel(Struct, frozen=True, tag=True):
    """The sequence's pages `start:stop` of one pool are in a slot, on every rank of a group."""

    number: int
    key: int
    pool: Pool
    start: int
    stop: int
    dp_rank: int
    slot: int


class Taken(Struct, frozen=True, tag=True):
    """Answers every `Parcel`: its slot may be used again."""

    number: int


class Done(Struct, frozen=True, tag=True):
    """Every parcel was taken while its slot still held it. Only this makes the pages valid."""

    key: int
    identity: CacheIdentity  # of the pages; weights may have been updated since `Open`
    cached_tokens: int
    prompt_logprobs: list[Logprobs]


class Leave(Struct, frozen=True, tag=True):
    """One half takes no more part. The other ends with `finish`."""

    key: int
    finish: Finish


class Absent(Struct, frozen=True, tag=True):
    """In place of `Open`: the decode server has refused the request with this room number."""

    number: int
    finish: Finish


ToPrefill = Hello | Beat | Open | Want | Taken | Leave | Absent
ToDecode = Welcome | Beat | Bye | Met | Parcel | Done | Leave


def prompt_digest(message: Generate) -> bytes:
    """Of all that the two halves of a request must agree in. The decode side alone makes a trainer's extras."""
    logprob_params = message.logprob_params and replace(message.logprob_params, extras=None)
    parts = message.input_ids, message.extra_keys, message.cache_salt, logprob_params
    return sha256(msgspec.msgpack.encode(parts)).digest()
