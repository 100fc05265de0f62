"""Starts, watches and ends one node's child processes."""

import os
import shutil
import signal
import subprocess
import tempfile
import time

from finback.config import Config
from finback.config.layout import node_ranks
from finback.messages.child import spawn_child, write_config

MAX_TEMP_ROOT_BYTES = 64  # a socket's whole path must fit in 107


class Processes:
    """They share a folder that only this user can enter."""

    def __init__(self, config: Config, folder: str | None = None) -> None:
        """`folder` is that of earlier processes."""
        self.folder = folder or _make_folder(config)
        self.by_name: dict[str, subprocess.Popen[bytes]] = {}
        self._config = config
        self._stopped_since: dict[str, float] = {}

    def spawn(self, name: str, module: str, *arguments: str) -> None:
        """Starts a worker for each of this node's ranks, and one of anything else."""
        if name != "worker":
            self.by_name[name] = spawn_child(module, self.folder, *arguments)
            return
        for rank in node_ranks(self._config, self._config.node_rank):
            label = name if self._config.num_ranks == 1 else f"worker of rank {rank}"
            self.by_name[label] = spawn_child(module, self.folder, str(rank))

    def faults(self) -> str:
        """Says which children have ended or are frozen. Empty while all run."""
        return "; ".join(f"the {name} {fault}" for name in self.by_name if (fault := self.fault(name)))

    def close(self) -> None:
        """The children hold nothing that must be saved, and a frozen one would ignore a gentler signal."""
        for process in self.by_name.values():
            process.kill()
        for process in self.by_name.values():
            process.communicate()
        self.by_name.clear()
        shutil.rmtree(self.folder, ignore_errors=True)

    def fault(self, name: str) -> str | None:
        """Nothing else would notice a child that is stopped while the model loads."""
        process, timeout = self.by_name[name], self._config.watchdog_timeout
        if (status := process.poll()) is not None:
            return _describe(status)
        if not _is_stopped(process.pid):
            self._stopped_since.pop(name, None)
        elif time.monotonic() - self._stopped_since.setdefault(name, time.monotonic()) > timeout:
            return f"was frozen for longer than --watchdog-timeout ({timeout:g} s)"
        return None


def _make_folder(config: Config) -> str:
    root = tempfile.gettempdir()
    root = root if len(root.encode()) <= MAX_TEMP_ROOT_BYTES else "/tmp"
    folder = tempfile.mkdtemp(prefix="finback-", dir=root)
    write_config(config, folder)
    return folder


def _is_stopped(pid: int) -> bool:
    try:
        return os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:  # it has just ended
        return False


def _describe(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed (if by the system, host memory ran out: free some, or lower --max-total-tokens)"
    if status < 0:
        return f"ended on signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status} (its log above has the cause)"
