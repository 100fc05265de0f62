"""Messages between the tokenizer processes of one server. Process 0 is the primary."""

from typing import Any

from msgspec import Struct


class Listen(Struct, frozen=True, tag=True):
    """Answered once the process takes requests: at the server's address, or if it is for bulk, at its own."""

    host: str
    port: int
    launch_command: str  # the server's, without keys


class AbortRid(Struct, frozen=True, tag=True):
    rid: str | None  # `None` stands for all


class IsBusy(Struct, frozen=True, tag=True):
    """Answered with whether a client's sequence is open."""


class GetTally(Struct, frozen=True, tag=True):
    """Answered with what the process has counted for `/metrics`."""


class Retire(Struct, frozen=True, tag=True):
    """Answered once the last replies have left their sockets."""


class Close(Struct, frozen=True, tag=True):
    """Answered once open requests have had their errors. Sent to the primary, it ends the server."""

    failure: str | None


ToPeer = Listen | AbortRid | IsBusy | GetTally | Retire | Close


class AskAll(Struct, frozen=True, tag=True):
    """Answered with a list of every process's answer."""

    question: ToPeer


class ClaimRids(Struct, frozen=True, tag=True):
    """Answered with whether all were free. If so, they are now taken."""

    digests: list[bytes]


class ReleaseRids(Struct, frozen=True, tag=True):
    digests: list[bytes]


class Start(Struct, frozen=True, tag=True):
    """Answered once that process listens."""

    index: int


ToPrimary = AskAll | ClaimRids | ReleaseRids | Start | Close


class Question(Struct, frozen=True, tag=True):
    key: int | None  # `None` wants no answer
    content: ToPeer | ToPrimary


class Answer(Struct, frozen=True, tag=True):
    key: int
    value: Any = None
    error: str | None = None
