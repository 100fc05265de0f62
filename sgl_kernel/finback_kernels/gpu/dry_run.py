"""Lets launchers run on `meta` tensors, so that they ask for their kernels and launch none.

This changes torch and Triton for good, so it is for a process that will never compute anything.
"""

from concurrent.futures import Executor, Future
from typing import Any

import torch
import triton

from finback_kernels.gpu import cards, nvrtc

_patch = setattr  # type checkers refuse to assign to a function


class _Unloaded:
    def __init__(self, cubin: bytes, name: str) -> None:
        pass

    def max_clusters(self, threads: int, shared_bytes: int, cluster: int) -> int:
        return 120 // cluster  # it sizes a grid, and chooses no variant

    def launch(self, *args: Any, **kwargs: Any) -> None:
        pass


def stop_launching(capability: tuple[int, int], num_sms: int) -> None:
    """From now on every device is such a card, `meta` tensors are on it, and a launch only compiles its kernel."""
    plain_run = triton.JITFunction.run

    def run(self: Any, *args: Any, warmup: bool, **kwargs: Any) -> Any:
        return plain_run(self, *args, warmup=True, **kwargs)

    _patch(triton.JITFunction, "run", run)
    _patch(nvrtc, "Kernel", _Unloaded)
    _patch(nvrtc, "num_sms", lambda device: num_sms)
    _patch(cards, "capability", lambda device: capability)
    _patch(torch.Tensor, "is_cuda", property(lambda tensor: tensor.is_meta))


def compile_in_background(threads: Executor) -> list[Future[Any]]:
    """After `stop_launching`, makes a launch hand its compilation to `threads`. The list grows by each new variant."""
    compile_triton, compile_cubin = triton.compiler.compile, nvrtc.compile_cubin
    started: list[Future[Any]] = []

    def build_triton(*args: Any, **kwargs: Any) -> None:
        kernel = compile_triton(*args, **kwargs)
        triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)  # Triton 3.6 builds one with gcc

    def start_triton(*args: Any, **kwargs: Any) -> Future[Any]:
        started.append(threads.submit(build_triton, *args, **kwargs))
        return started[-1]  # Triton keeps it in the kernel's place, and so asks once

    def start_cubin(file: str, constants: dict[str, int]) -> tuple[bytes, str]:
        started.append(threads.submit(compile_cubin, file, constants))
        return b"", ""

    _patch(triton.compiler, "compile", start_triton)
    _patch(nvrtc, "compile_cubin", start_cubin)
    return started
