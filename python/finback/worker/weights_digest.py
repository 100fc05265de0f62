"""A name for a server's weights, made from their content: equal in every layout of ranks, and on every machine.

It covers every byte of the checkpoint's files, and every tensor that a trainer has sent since. Rank 0 keeps it.
"""

import hashlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch

from finback.config import Config
from finback.messages.identity import short_digest
from finback.messages.tensors import NamedTensors
from finback.worker.checksums import checksum, make_factors
from finback.worker.shards import shard_paths

NUM_THREADS = 16
SHA256 = re.compile(r"[0-9a-f]{64}")


class WeightsDigest:
    def __init__(self, config: Config) -> None:
        self._updated: dict[str, str] = {}  # by tensor
        if config.load_format == "dummy":
            self._base = f"dummy {config.random_seed}"
        else:
            self.note_checkpoint(Path(config.model.folder))

    @property
    def value(self) -> str:
        return short_digest([self._base, self._updated])

    def note_checkpoint(self, folder: Path) -> None:
        with ThreadPoolExecutor(NUM_THREADS) as threads:
            self._base = short_digest(sorted(threads.map(file_digest, shard_paths(folder))))
        self._updated.clear()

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
    status = path.stat()
    version = short_digest([str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    note = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "finback", "digests", version)
    with suppress(OSError, UnicodeDecodeError):
        if SHA256.fullmatch(known := note.read_text()):
            return known
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest)
    return digest
