"""Refuses a launch that this machine's driver, GPUs or build tools cannot serve, before any weight is fetched."""

import logging
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from finback.config.device import DeviceProperties, driver_problem, find_driver, has_cuda
from finback.config.layout import RankInfo, node_ranks
from finback.config.server import Config
from finback.errors import StartupError

logger = logging.getLogger(__name__)

MIN_CAPABILITY = (8, 0)  # the first with BF16 tensor cores, and 99 KiB of shared memory or more for a block
PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA, DISPLAY_CLASS = "0x10de", "0x03"


def check_machine(config: Config, asked_device: str) -> None:
    """`asked_device` is the flag as given. On a machine with no GPU at all, `--device cuda` fails in the worker."""
    if asked_device == "cpu" or not (has_cuda() or _has_nvidia_card()):
        return
    problem = driver_problem()
    if config.device == "cpu":
        if problem:
            logger.warning("Serving on the CPU, though this machine has an NVIDIA GPU: %s", problem)
        return
    if problem := problem or _cards_problem(config) or _compiler_problem():
        raise StartupError(f"{problem}, or pass --device cpu")


def _has_nvidia_card() -> bool:
    return any(
        vendor.read_text().startswith(NVIDIA) and vendor.with_name("class").read_text().startswith(DISPLAY_CLASS)
        for vendor in PCI_DEVICES.glob("*/vendor")
    )


def gpu_bytes(config: Config) -> int:
    """The memory of the smallest GPU that this node's ranks use, or 0 if there is none."""
    return min((card.memory_bytes for card in _used_cards(config).values()), default=0)


def _used_cards(config: Config) -> dict[int, DeviceProperties]:
    used = {RankInfo.of(config, rank).gpu for rank in node_ranks(config, config.node_rank)}
    cards = driver.cards if (driver := find_driver()) else ()
    return {gpu: card for gpu, card in enumerate(cards) if gpu in used}


def _cards_problem(config: Config) -> str:
    cards = _used_cards(config)
    unfit = (f"GPU {gpu} ({card.name}) {why}" for gpu, card in cards.items() if (why := _unfit(card)))
    return next(unfit, "")


def _unfit(card: DeviceProperties) -> str:
    if card.capability < MIN_CAPABILITY:
        major, minor = card.capability
        return f"has compute capability {major}.{minor}, and finback's kernels need 8.0 or later; use a newer GPU"
    return ""


def _compiler_problem() -> str:
    """Triton builds its launchers as Python extensions. This looks for the compiler and the headers where it does."""
    named = os.environ.get("CC")
    compiler = shutil.which(named) if named is not None else shutil.which("gcc") or shutil.which("clang")
    if compiler is None:
        missing = "neither gcc nor clang is on PATH" if named is None else f"CC={named} names no program"
        return f"Triton needs a C compiler, and {missing}; install gcc (apt install build-essential)"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # the former is Debian's
    headers = sysconfig.get_paths(scheme)["include"]
    command = [compiler, "-fsyntax-only", f"-I{headers}", "-x", "c", "-"]
    run = subprocess.run(command, input="#include <Python.h>\n", capture_output=True, text=True, errors="replace")
    if run.returncode == 0:
        return ""
    if not Path(headers, "Python.h").exists():
        package = f"python{sys.version_info.major}.{sys.version_info.minor}-dev"
        return f"Triton needs Python.h, which is not in {headers}; install Python's headers (apt install {package})"
    cause = next((line for line in run.stderr.splitlines() if "error" in line), f"status {run.returncode}")
    return f"Triton needs a C compiler, and {compiler} fails on Python.h ({cause}); set CC to one that works"
