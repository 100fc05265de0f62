"""How the scheduler and the worker are started, and how they end with their parent."""

import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import msgspec

from finback.config import Config
from finback.messages.log import set_up_logging

CONFIG_FILE = "config.msgpack"
PARENT_POLL_SECONDS = 0.5
PR_SET_PDEATHSIG = 1


def write_config(config: Config, folder: str) -> None:
    Path(folder, CONFIG_FILE).write_bytes(msgspec.msgpack.encode(config))


def spawn_child(module: str, folder: str, *arguments: str) -> subprocess.Popen[bytes]:
    """Runs `python -m module folder ...` with this process's import path. It exits when its stdin is closed.

    A child has its own process group, so a signal sent to the terminal's group leaves the ending to the parent.
    """
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, folder, *arguments],
        stdin=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        process_group=0,
    )


def start_worker() -> tuple[Config, str, int]:
    """`start_child` for `python -m finback.worker <folder> <rank>`. Also returns the rank."""
    rank = int(sys.argv[2])
    config, folder = start_child(f"worker {rank}" if rank else "worker")
    return config, folder, rank


def start_child(name: str) -> tuple[Config, str]:
    """A child's first call, before any slow import. Returns the config and this node's folder of sockets."""
    # systemd and Slurm signal every process of a job, and the parent needs its children while it drains.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGCONT)  # a stopped child must wake to find its parent gone
    folder = sys.argv[1]
    threading.Thread(target=_exit_with_parent, args=(os.getppid(), folder), daemon=True).start()
    try:
        config = msgspec.msgpack.decode(Path(folder, CONFIG_FILE).read_bytes(), type=Config)
    except FileNotFoundError:
        sys.exit(0)  # the parent has already shut down
    set_up_logging(name, config.log_level)
    return config, folder


def _exit_with_parent(parent_pid: int, folder: str) -> None:
    # A fork of the parent keeps the pipe open, so the parent's id is watched as well.
    while os.getppid() == parent_pid:
        if select.select([0], [], [], PARENT_POLL_SECONDS)[0] and not os.read(0, 1):
            break
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)
