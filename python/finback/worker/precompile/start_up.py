"""Runs the precompiler once for a cache folder, a card and a launch's shapes."""

import logging
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import torch

from finback.config import Config
from finback.messages.processes import Processes
from finback.worker.device import describe_card
from finback.worker.self_test import store
from finback.worker.self_test.sample import sample_config

logger = logging.getLogger(__name__)

MODULE, NAME = "finback.worker.precompile", "precompiler"
TIMEOUT_SECONDS = 600


@contextmanager
def precompiling(config: Config, device: torch.device) -> Iterator[None]:
    """Precompiles beside the block, and then waits until the precompiler has given back its share of the device."""
    with ThreadPoolExecutor(1, "precompile") as thread:
        compiled = thread.submit(precompile, config, device)
        yield
        compiled.result()


def precompile(config: Config, device: torch.device) -> None:
    """The first rank to arrive compiles, and those that share its cache wait. Warm-up compiles whatever this misses."""
    if device.type != "cuda" or config.dtype == "float32":
        return
    sample = sample_config(config)
    card = {name: value for name, value in describe_card(device).items() if name != "id"}
    with store.locked("finback-precompiled", store.digest(sample, card)) as stamp:
        if stamp.tell():
            return
        began = time.perf_counter()
        with closing(Processes(sample)) as processes:
            processes.spawn(NAME, MODULE)
            with suppress(subprocess.TimeoutExpired):
                processes.by_name[NAME].wait(TIMEOUT_SECONDS)
            if processes.by_name[NAME].returncode == 0:
                logger.info("Compiled the kernels in %.1f s, for this and later launches", time.perf_counter() - began)
            else:
                logger.warning("The precompiler did not finish, so kernels will be compiled one at a time")
        stamp.write(b"done")
