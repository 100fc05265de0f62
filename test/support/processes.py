"""Finds a server's child processes, and checks that they end with it."""

import os
import pickle
from contextlib import contextmanager
from pathlib import Path
from random import Random

import psutil

from support.server import wait_until


def children_of(process):
    """By module name and rank, and the folder of their sockets."""
    children = {}
    for child in psutil.Process(process.pid).children():
        module, folder, *rank = child.cmdline()[child.cmdline().index("-m") + 1 :]
        children[" ".join([module, *rank])] = child
    return children, Path(folder)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def strange_messages(marker):
    """What no process sends: random bytes, endless nesting, and a pickle that would make the folder `marker`."""

    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    nested = b"\x81\xa1x" + b"\x91" * 100_000
    return [b"", *(Random(size).randbytes(size) for size in (1, 9, 4096)), nested, pickle.dumps(Marker())]


def assert_nothing_left(children, folder):
    wait_until(lambda: all(map(is_gone, children.values())) and not folder.exists())


@contextmanager
def frozen(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()
