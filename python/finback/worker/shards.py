"""Finds a checkpoint's safetensors files, checks that they are whole, and lists where each tensor lies."""

import json
from contextlib import ExitStack
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from finback.config.files import ANY_SHARD, INDEX, SINGLE_SHARD, read_index
from finback.errors import StartupError

_LFS_POINTER = b"version https://git-lfs"


class Entry(NamedTuple):
    file: FileIO
    offset: int
    num_bytes: int
    dtype: str  # safetensors' name for it
    shape: tuple[int, ...]


def open_shards(folder: Path, stack: ExitStack) -> dict[str, Entry]:
    """Every tensor by name. The files stay open as long as `stack`."""
    entries: dict[str, Entry] = {}
    for path in shard_paths(folder):
        own = _read_header(path, stack.enter_context(_open_downloaded(path)))
        if repeated := entries.keys() & own:
            raise StartupError(f"tensor {min(repeated)} is in two files of {folder}; keep one checkpoint in the folder")
        entries |= own
    return entries


def shard_paths(folder: Path) -> list[Path]:
    if (folder / INDEX).exists():
        _open_downloaded(folder / INDEX).close()  # a large one is kept in Git LFS too
    if (index := read_index(folder)) is not None:
        return [folder / name for name in sorted(set(index.values()))]
    if (folder / SINGLE_SHARD).exists():
        return [folder / SINGLE_SHARD]
    if paths := sorted(folder.glob(ANY_SHARD)):
        return paths
    raise StartupError(
        f"{folder} holds no safetensors files; download the weights in that format, "
        "or pass --load-format dummy for random ones"
    )


def _read_header(path: Path, file: FileIO) -> dict[str, Entry]:
    """The library checks the header against the file, but does not tell the offsets."""
    try:
        with safe_open(path, framework="numpy"):
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except SafetensorError as error:
        raise StartupError(f"{path} is truncated or damaged ({error}); download it again") from error
    except (OSError, MemoryError) as error:
        raise StartupError(f"cannot read {path} ({error}); check the file and its file system") from error
    header.pop("__metadata__", None)
    entries = {}
    for name, fields in header.items():
        start, stop = fields["data_offsets"]
        entries[name] = Entry(file, 8 + length + start, stop - start, fields["dtype"], tuple(fields["shape"]))
    return entries


def _open_downloaded(path: Path) -> FileIO:
    try:
        file = FileIO(path)
    except FileNotFoundError as error:
        raise StartupError(f"checkpoint file {path} is missing; finish the download") from error
    except OSError as error:
        raise StartupError(f"cannot read {path} ({error.strerror}); check the file and its permissions") from error
    if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
        file.close()
        raise StartupError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull` in {path.parent}")
    file.seek(0)
    return file
