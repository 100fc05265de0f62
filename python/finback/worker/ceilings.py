"""`python -m finback.worker.ceilings <device>` prints the device's copy and GEMM rates as JSON.

`finback bench` runs it as a process of its own, so that it holds no GPU memory once the engine starts.
"""

import sys
import time
from collections.abc import Callable

import msgspec
import torch

from finback.roofline import Ceilings

COPY_BYTES = {"cuda": 2**31, "cpu": 2**26}
GEMM_SIZE = {"cuda": 8192, "cpu": 256}
ROUNDS, CALLS_PER_ROUND = 5, 4


def measure_ceilings(device: torch.device) -> Ceilings:
    source = torch.ones(COPY_BYTES[device.type] // 4, device=device)
    target = torch.empty_like(source)
    copy_rate = 2 * source.nbytes / _best_seconds(lambda: target.copy_(source), device)

    size = GEMM_SIZE[device.type]
    left, right = torch.randn(2, size, size, device=device, dtype=torch.bfloat16)
    bf16_rate = 2 * size**3 / _best_seconds(lambda: left @ right.T, device)
    if device.type == "cpu":
        return Ceilings("cpu", copy_rate, bf16_rate, bf16_rate)
    if torch.cuda.get_device_capability(device) < (8, 9):  # it multiplies no FP8
        return Ceilings(torch.cuda.get_device_name(device), copy_rate, bf16_rate, bf16_rate)

    left8, right8, one = left.to(torch.float8_e4m3fn), right.to(torch.float8_e4m3fn), torch.ones((), device=device)
    seconds = _best_seconds(lambda: torch._scaled_mm(left8, right8.T, one, one, out_dtype=torch.bfloat16), device)
    return Ceilings(torch.cuda.get_device_name(device), copy_rate, bf16_rate, 2 * size**3 / seconds)


def _best_seconds(call: Callable[[], object], device: torch.device) -> float:
    seconds = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        for _ in range(CALLS_PER_ROUND):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        seconds.append(time.perf_counter() - began)
    return min(seconds) / CALLS_PER_ROUND


if __name__ == "__main__":
    print(msgspec.json.encode(measure_ceilings(torch.device(sys.argv[1]))).decode())
