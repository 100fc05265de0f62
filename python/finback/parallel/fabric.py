"""Whether GPUs on several nodes share one NVLink fabric, as in a GB200 or GB300 rack, and so can map each other."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from finback.parallel.collectives import share_integers
from finback.parallel.groups import Group

IMEX_CHANNELS = Path("/dev/nvidia-caps-imex-channels")  # without one, a process can export no memory to another node
_NO_CLIQUE = (0,) * 5


def clique_of(gpu: int) -> tuple[int, ...]:
    """The fabric's id in four words, then the partition of it that this GPU is in. Zeros if it is in none."""
    from cuda.bindings import nvml

    try:
        nvml.init_v2()
        handle = nvml.device_get_handle_by_uuid(f"GPU-{torch.cuda.get_device_properties(gpu).uuid}")
        info = nvml.device_get_gpu_fabric_info_v(handle)
    except nvml.NvmlError:
        return _NO_CLIQUE
    fabric = np.array(info.cluster_uuid).view(np.int32).tolist()
    # A node with NVSwitches of its own also completes its registration, under an id of zeros.
    has_joined = info.state == nvml.GpuFabricState.COMPLETED and info.status == 0 and any(fabric)
    return (*fabric, info.clique_id % 2**31) if has_joined else _NO_CLIQUE


def gap_in(group: Group, gpu: int) -> str:
    """Why the group's GPUs cannot map each other's memory across nodes, or "". Each of its ranks must call this."""
    has_channel = any(IMEX_CHANNELS.glob("channel*"))
    has_nvml = bool(find_spec("cuda.bindings.nvml"))
    answers = share_integers(
        [has_channel, has_nvml, *(clique_of(gpu) if has_channel and has_nvml else _NO_CLIQUE)], group
    )
    if not all(answer[0] for answer in answers):
        return "one has no IMEX channel to an NVLink fabric"
    if not all(answer[1] for answer in answers):
        return "cuda-bindings is too old to name their NVLink fabric; install finback's `blackwell` extra"
    cliques = {tuple(answer[2:]) for answer in answers}
    return "they are not on one NVLink fabric" if len(cliques) > 1 or _NO_CLIQUE in cliques else ""
