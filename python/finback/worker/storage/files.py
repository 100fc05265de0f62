"""A store in a folder, which any number of servers may share: a file for each entry, under a cap on their sum.

Writers take turns under a lock, and keep the sum in a file. It is raised before they write, so a crash leaves it too
high at worst. Each eviction counts the files afresh. Readers take no lock, since an entry appears by a rename.
"""

import fcntl
import os
import shutil
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from finback.config.storage import StorageConfig
from finback.worker.storage.store import FORMAT_VERSION

BLOCK_BYTES = 4096  # a file counts as whole blocks
KEPT_SHARE = 0.9  # of the cap, by an eviction
SUM_DIGITS = 20


class FileStore:
    def __init__(self, config: StorageConfig) -> None:
        self._config = config
        self.folder = Path(config.file_storage_path, f"pages-v{FORMAT_VERSION}")
        self._make_folder()

    def has(self, keys: list[str]) -> list[bool]:
        return [_touch(self._path(key)) for key in keys]

    def get(self, keys: list[str]) -> list[bytes]:
        return [_read(self._path(key)) for key in keys]

    def put(self, keys: list[str], entries: list[bytes]) -> None:
        """Keeps the first of them, if not all fit."""
        sizes = np.cumsum([_whole_blocks(len(entry)) for entry in entries])
        with self._turn() as sum_file:
            recorded = os.pread(sum_file, SUM_DIGITS, 0)
            used = int(recorded) if len(recorded) == SUM_DIGITS and recorded.isdigit() else None
            if used is None or used + sizes[-1] > self._cap(used):
                used = self._evict(int(sizes[-1]))
            count = int(sizes.searchsorted(self._cap(used) - used, side="right"))
            os.pwrite(sum_file, b"%0*d" % (SUM_DIGITS, used + (sizes[count - 1] if count else 0)), 0)
            if not count:
                raise OSError(f"{self.folder} has no room for a page within max_size and min_free_space")
            for key, entry in zip(keys[:count], entries, strict=False):
                self._write(self._path(key), entry)

    def remove(self, key: str) -> None:
        self._path(key).unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / key

    def _make_folder(self) -> None:
        """Pages give their prompts away, so only the owner may enter one that is made here."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    @contextmanager
    def _turn(self) -> Iterator[int]:
        """Holds the lock, and yields the descriptor of the file with the sum."""
        self._make_folder()  # again, since deleting it is the way to empty the store
        descriptor = os.open(self.folder / "size", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            os.close(descriptor)

    def _cap(self, used: int) -> int:
        return min(self._config.max_size, used + shutil.disk_usage(self.folder).free - self._config.min_free_space)

    def _write(self, path: Path, entry: bytes) -> None:
        partial = self.folder / "partial"
        partial.write_bytes(entry)
        path.parent.mkdir(exist_ok=True)
        partial.replace(path)

    def _evict(self, wanted: int) -> int:
        """Removes the least recently used entries until there is room to spare. Returns the sum of the rest."""
        paths, times, sizes = [], array("q"), array("q")
        for shard in self.folder.glob("[0-9a-f][0-9a-f]"):
            for file in os.scandir(shard):
                with suppress(FileNotFoundError):
                    status = file.stat()
                    paths.append(file.path)
                    times.append(status.st_mtime_ns)
                    sizes.append(_whole_blocks(status.st_size))
        used = sum(sizes)
        most = KEPT_SHARE * self._cap(used) - wanted
        for index in np.argsort(times):
            if used <= most:
                break
            Path(paths[index]).unlink(missing_ok=True)
            used -= sizes[index]
        return used


def _whole_blocks(size: int) -> int:
    return -(-size // BLOCK_BYTES) * BLOCK_BYTES


def _touch(path: Path) -> bool:
    try:
        os.utime(path)
    except FileNotFoundError:
        return False
    except OSError:  # a folder that may only be read still gives hits
        return path.exists()
    return True


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""
