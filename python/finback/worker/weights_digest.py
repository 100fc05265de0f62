"""A name for a server's weights, made from their content: equal in every layout of ranks, and on every machine.

It covers every byte of the checkpoint's files, and every tensor that a trainer has sent since. Rank 0 keeps it.
"""

import hashlib
import logging
import re
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from finback.config import Config
from finback.config.files import cache_folder
from finback.errors import StartupError
from finback.messages.identity import short_digest
from finback.messages.tensors import NamedTensors
from finback.worker.checksums import checksum, make_factors
from finback.worker.shards import shard_paths

logger = logging.getLogger(__name__)

NUM_THREADS = 16
SHA256 = re.compile(r"[0-9a-f]{64}")


class WeightsDigest:
    """It stands for dummy weights until a checkpoint is loaded."""

    def __init__(self, config: Config) -> None:
        self._base = f"dummy {config.random_seed}"
        self._updated: dict[str, str] = {}  # by tensor

    @property
    def value(self) -> str:
        return short_digest([self._base, self._updated])

    @contextmanager
    def loading(self, folder: Path) -> Iterator[None]:
        """The files are hashed after the block has loaded them, by when a trainer may have saved others there."""
        as_loaded = _shard_versions(folder)
        yield
        self._updated.clear()
        with suppress(OSError), ThreadPoolExecutor(NUM_THREADS) as threads:
            self._base = short_digest(sorted(threads.map(file_digest, as_loaded)))
            if as_loaded and _shard_versions(folder) == as_loaded:
                return
        logger.warning("%s changed while it was loaded; load it again to share pages with other servers", folder)
        self._base = uuid.uuid4().hex

    def note_tensors(self, digests: dict[str, str]) -> None:
        """Neither their order nor how they are dealt into calls and among ranks matters."""
        self._updated |= digests


def tensor_digests(tensors: NamedTensors, device: torch.device) -> dict[str, str]:
    factors = make_factors(device)
    return {name: f"{tensor.dtype} {checksum([tensor], factors)}" for name, tensor in tensors}


def file_digest(path: Path) -> str:
    """The file's SHA-256. It is read once, unless Hugging Face's cache has named it so, and then remembered."""
    path = path.resolve()
    if path.parent.name == "blobs" and SHA256.fullmatch(path.name):
        return path.name
    note = cache_folder() / "digests" / _version(path)
    with suppress(OSError, UnicodeDecodeError):
        if SHA256.fullmatch(known := note.read_text()):
            return known
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest)
    return digest


def _version(path: Path) -> str:
    """It changes whenever the file does."""
    status = path.stat()
    return short_digest([str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns])


def _shard_versions(folder: Path) -> dict[Path, str]:
    """Empty if the folder is at fault, which the loader will explain."""
    try:
        return {path: _version(path) for path in shard_paths(folder)}
    except (OSError, StartupError):
        return {}
