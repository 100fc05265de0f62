"""What a trainer asks of a server. The commands have SGLang's field names, so a request's body is read into one."""

import hashlib
from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta, Struct

Tag = Literal["weights", "kv_cache", "cuda_graph"]
TAGS: tuple[Tag, ...] = ("weights", "kv_cache", "cuda_graph")
Selector = Literal["all", "target", "draft"]
Name = Annotated[str, Meta(min_length=1, max_length=4096)]
Size = Annotated[int, Meta(ge=0, lt=2**31)]
DEFAULT_GROUP = "weight_update_group"


def digest(checksums: Iterable[str | int]) -> str:
    """One checksum for many."""
    return hashlib.blake2b(" ".join(map(str, checksums)).encode(), digest_size=16).hexdigest()


class _Command(Struct, frozen=True, kw_only=True, tag=True):
    pass


class Pause(_Command, frozen=True, kw_only=True):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class Continue(_Command, frozen=True, kw_only=True):
    pass


class SetVersion(_Command, frozen=True, kw_only=True):
    new_version: Name
    abort_all_requests: bool = True


class Release(_Command, frozen=True, kw_only=True):
    tags: tuple[Tag, ...] = ()  # none means all


class Resume(_Command, frozen=True, kw_only=True):
    tags: tuple[Tag, ...] = ()


class CheckWeights(_Command, frozen=True, kw_only=True):
    action: Literal["checksum", "snapshot", "reset_tensors", "compare"] = "checksum"
    skip_tensor_list: tuple[Name, ...] = ()  # parts of names
    selector: Selector = "all"


class JoinGroup(_Command, frozen=True, kw_only=True):
    master_address: Name
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    rank_offset: Annotated[int, Meta(ge=1, lt=2**31)]  # the trainer is rank 0
    world_size: Size
    group_name: Name = DEFAULT_GROUP
    backend: Literal["nccl", "gloo"] = "nccl"
    pp_rank: Size | None = None  # only this pipeline stage's ranks join


class LeaveGroup(_Command, frozen=True, kw_only=True):
    group_name: Name = DEFAULT_GROUP


class BeginUpdate(_Command, frozen=True, kw_only=True):
    pass


class EndUpdate(_Command, frozen=True, kw_only=True):
    """The scheduler also sends it unasked before it serves changed weights. Its problem says why they may not serve."""


class FailUpdate(_Command, frozen=True, kw_only=True):
    """Stands for a call of an update that was refused or lost before it could reach the ranks."""

    leaves_groups: bool = False  # it may have announced broadcasts, which nobody will receive


class Update(_Command, frozen=True, kw_only=True):
    weight_version: Name | None = None
    abort_all_requests: bool = False


class UpdateFromDisk(Update, frozen=True, kw_only=True):
    model_path: Name
    load_format: Literal["auto", "safetensors"] = "auto"


class UpdateFromGroup(Update, frozen=True, kw_only=True):
    names: list[Name]
    dtypes: list[Name]
    shapes: list[list[Size]]
    group_name: Name = DEFAULT_GROUP
    load_format: Literal["flattened_bucket"] | None = None
    selector: Selector = "all"


class UpdateFromTensors(Update, frozen=True, kw_only=True):
    payloads: tuple[bytes, ...] = ()  # pickles: one for all ranks, or one for each rank of a replica or of the server
    load_format: Literal["flattened_bucket"] | None = None
    selector: Selector = "all"


Command = (
    Pause
    | Continue
    | SetVersion
    | Release
    | Resume
    | CheckWeights
    | JoinGroup
    | LeaveGroup
    | BeginUpdate
    | EndUpdate
    | FailUpdate
    | UpdateFromDisk
    | UpdateFromGroup
    | UpdateFromTensors
)


class Control(Struct, frozen=True, tag=True):
    """To the scheduler, and from there to every rank. Each answer has a `problem`, which is empty on success."""

    key: int
    command: Command


class Status(Struct, frozen=True, tag=True):
    """To every tokenizer process, which starts from these defaults, whenever it changes."""

    weight_version: str = "default"
    is_stopped: bool = False  # no step runs, on purpose
