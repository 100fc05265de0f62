"""Finds out whether the worker will have a GPU, and what the driver says of it, without importing torch."""

import functools
import os
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import msgspec

# Run apart, because a process that has initialised CUDA passes a broken driver state to its forks.
PROBE = """
import json
from ctypes import CDLL, byref, c_char_p, c_int, c_size_t, create_string_buffer
driver = CDLL("libcuda.so.1")
def ask(function, *arguments):
    value = c_int()
    function(byref(value), *arguments)
    return value.value
def card(gpu):
    driver.cuDeviceGetName(name := create_string_buffer(256), 256, gpu)
    major, minor = (ask(driver.cuDeviceGetAttribute, number, gpu) for number in (75, 76))
    driver.cuDeviceTotalMem_v2(byref(memory := c_size_t()), gpu)
    return {"name": name.value.decode(), "capability": [major, minor], "memory_bytes": memory.value}
error = c_char_p(b"")
if status := driver.cuInit(0):
    driver.cuGetErrorName(status, byref(error))
print(json.dumps({
    "cuda_version": divmod(ask(driver.cuDriverGetVersion) // 10, 100),
    "error": error.value.decode() if error.value else f"error {status}" if status else "",
    "cards": [card(gpu) for gpu in range(ask(driver.cuDeviceGetCount))],
}))
"""
FIRST_DRIVERS = {12: 525, 13: 580}  # for each major version of CUDA
NO_DEVICE = "CUDA_ERROR_NO_DEVICE"  # also when CUDA_VISIBLE_DEVICES hides them all


class DeviceProperties(msgspec.Struct, frozen=True):
    name: str
    capability: tuple[int, int]
    memory_bytes: int


class Driver(msgspec.Struct, frozen=True):
    cuda_version: tuple[int, int]  # the newest that it runs
    error: str
    cards: tuple[DeviceProperties, ...]


def find_driver() -> Driver | None:
    return _probe(os.environ.get("CUDA_VISIBLE_DEVICES"))


@functools.cache
def _probe(visible_devices: str | None) -> Driver | None:
    """Cached, since starting the driver takes seconds on eight GPUs."""
    run = subprocess.run([sys.executable, "-I", "-S", "-c", PROBE], capture_output=True)
    return None if run.returncode else msgspec.json.decode(run.stdout.splitlines()[-1], type=Driver)


def torch_cuda_major() -> int | None:
    """None for a build without CUDA."""
    torch = find_spec("torch")
    version = (
        runpy.run_path(str(Path(torch.origin).with_name("version.py")))["cuda"] if torch and torch.origin else None
    )
    return int(version.partition(".")[0]) if version else None


def has_cuda() -> bool:
    """Whether a CUDA build of torch meets a GPU. The driver may still be too old for it."""
    return torch_cuda_major() is not None and (driver := find_driver()) is not None and bool(driver.cards)


def driver_problem() -> str:
    """What keeps torch from the driver, with the remedy, or ""."""
    if (major := torch_cuda_major()) is None:
        return "this torch is built without CUDA; install a CUDA build"
    wanted = f"driver {FIRST_DRIVERS[major]} or later" if major in FIRST_DRIVERS else f"a driver for CUDA {major}"
    if (driver := find_driver()) is None:
        return f"NVIDIA's driver (libcuda.so.1) is missing; install {wanted} (a container needs --gpus)"
    if (0, 0) < driver.cuda_version < (major, 0):
        newest = ".".join(map(str, driver.cuda_version))
        return f"NVIDIA's driver stops at CUDA {newest}, and torch is built for CUDA {major}; install {wanted}"
    if driver.error not in ("", NO_DEVICE):
        return f"NVIDIA's driver does not start ({driver.error}); check nvidia-smi and, on NVSwitch, the fabric manager"
    return ""


def why_no_gpu() -> str:
    return driver_problem() or "the driver lists none; check nvidia-smi and CUDA_VISIBLE_DEVICES"
