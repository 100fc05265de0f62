"""Opens the worker's device and measures its memory."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from finback.config import Config
from finback.config.choices import ChoiceShape
from finback.config.device import why_no_gpu
from finback.config.layout import RankInfo
from finback.config.window import Pool
from finback.errors import StartupError
from finback.models.kv_cache import KVCache
from finback.models.model import Model
from finback.worker.sizing import Memory, PageBytes
from finback_kernels.gpu import cards
from finback_kernels.op import tensors_in


def open_device(config: Config, rank: int = 0) -> torch.device:
    torch.set_float32_matmul_precision("highest")  # no TF32
    if config.device == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise StartupError(f"torch {torch.__version__} finds no CUDA device: {why_no_gpu()}, or pass --device cpu")
    gpu, count = RankInfo.of(config, rank).gpu, torch.cuda.device_count()
    if config.base_gpu_id >= count:
        raise StartupError(f"--base-gpu-id {config.base_gpu_id} names no GPU; choose one below {count}")
    if (last := RankInfo.of(config, config.num_ranks - 1).gpu) >= count:
        raise StartupError(
            f"{config.ranks_per_node} ranks need GPUs up to number {last}, but this node has {count}; "
            "use fewer ranks, or let them share a GPU with --gpu-id-step 0"
        )
    torch.cuda.set_device(gpu)
    device = torch.device("cuda", gpu)
    cards.set_deterministic(device, config.enable_deterministic_inference)
    return device


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def describe_card(device: torch.device) -> dict[str, str]:
    if device.type != "cuda":
        return {"name": "cpu"}
    from cuda.bindings import driver

    card, cuda = torch.cuda.get_device_properties(device), driver.cuDriverGetVersion()[1]
    module = Path("/proc/driver/nvidia/version")
    release = re.search(r"\d+\.\d+(\.\d+)?", module.read_text()) if module.is_file() else None
    return {
        "name": card.name,
        "capability": f"{card.major}.{card.minor}",
        "multiprocessors": str(card.multi_processor_count),
        "memory": f"{card.total_memory / 2**30:.1f} GiB",
        "driver": f"{release[0] if release else 'unknown'} for CUDA {cuda // 1000}.{cuda % 1000 // 10}",
        "id": str(card.uuid),
    }


def storage_bytes(tree: Any, device_type: str) -> int:
    """The memory behind a tree's tensors on one kind of device, counting shared storage once."""
    storages = (tensor.untyped_storage() for tensor in tensors_in(tree) if tensor.device.type == device_type)
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


def measure_pages(model: Model, page_size: int, recorded: ChoiceShape | None = None) -> PageBytes:
    cache = KVCache.describe(model.declare_cache, page_size, recorded)
    return PageBytes(main=cache.page_bytes(Pool.MAIN), window=cache.page_bytes(Pool.WINDOW))


def available_bytes(device: torch.device) -> int:
    """As it is now, with torch's cache counted as taken."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available


def available_host_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Within a container's limit, where it has one."""
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):  # no cgroup v2, or a limit of "max"
        used = dict(map(str.split, (cgroup / "memory.stat").read_text().splitlines()))
        return min(available, int((cgroup / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"]))
    return available


def settled_free_bytes() -> int:
    """The current GPU's free memory, once torch has given back what it only caches."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def measure_memory(device: torch.device, num_sharing: int = 1) -> Memory:
    """One rank's part of a device that `num_sharing` ranks have loaded their weights on."""
    if device.type == "cuda":
        total_bytes, free_bytes = torch.cuda.mem_get_info()[1], settled_free_bytes()
    else:
        host = psutil.virtual_memory()
        total_bytes, free_bytes = host.total, host.available
    return Memory(total_bytes // num_sharing, free_bytes // num_sharing)


def is_out_of_memory(error: BaseException) -> bool:
    """torch reports a failed host allocation, and CUDA a failed call, as a plain `RuntimeError`."""
    signs = ("can't allocate memory", "out of memory", "ALLOC_FAILED", "OUT_OF_MEMORY")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)
