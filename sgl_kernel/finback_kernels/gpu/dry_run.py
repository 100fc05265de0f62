"""Lets launchers run on `meta` tensors, so that they ask for their kernels and launch none.

This changes torch and Triton for good, so it is for a process that will never compute anything.
"""

from collections.abc import Hashable
from concurrent.futures import Executor, Future
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from finback_kernels import providers
from finback_kernels.gpu import cards, nvrtc
from finback_kernels.gpu.common import launch_options
from finback_kernels.gpu.launches import Watcher, short_name
from finback_kernels.libraries import entries

_patch = setattr  # type checkers refuse to assign to a function


class _Unloaded:
    def __init__(self, cubin: bytes, name: str) -> None:
        pass

    def max_clusters(self, threads: int, shared_bytes: int, cluster: int) -> int:
        return 120 // cluster  # it sizes a grid, and chooses no variant

    def launch(self, *args: Any, **kwargs: Any) -> None:
        pass


class _AbsentDriver:
    """What Triton asks of its driver before it compiles."""

    def __init__(self, card: cards.Card) -> None:
        self._card = card

    def get_current_target(self) -> GPUTarget:
        major, minor = self._card.capability
        return GPUTarget("cuda", 10 * major + minor, 32)

    def get_current_device(self) -> Hashable:
        return self._card  # Triton keeps each device's kernels apart

    def get_current_stream(self, device: Hashable) -> int:
        return 0


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _buffer_views(group: Any, *geometry: int, base: Any) -> SimpleNamespace:
    dtypes = {"x": torch.float8_e4m3fn, "x_sf": torch.int32, "topk_idx": torch.int64, "topk_weights": torch.float32}
    return SimpleNamespace(**{name: base.buffer.view(dtype) for name, dtype in dtypes.items()})


# Every library's functions, with results of the right types and nothing computed.
_IDLE_LIBRARY = SimpleNamespace(
    get_mla_metadata=lambda: (None, None),
    flash_mla_with_kvcache=lambda q, *args, **kwargs: (q.new_empty(*q.shape[:-1], 512), None),
    tf32_hc_prenorm_gemm=_nothing,
    fp8_fp4_mqa_logits=lambda q, kv, weights, starts, ends, width: weights.new_empty(len(weights), width),
    mm_mxfp8=_nothing,
    fp8_fp4_mega_moe=_nothing,
    SymmBuffer=_buffer_views,
    _C=SimpleNamespace(
        get_token_alignment_for_mega_moe=lambda: 1, get_symm_buffer_size_for_mega_moe=lambda *sizes: 256
    ),
)


def assume_libraries() -> None:
    """After `stop_launching`, kernels are chosen as if Blackwell's libraries were installed."""
    _patch(entries, "is_installed", lambda entry: True)


def assume_blackwell_extra() -> None:
    """It also brings a newer Triton, so nothing may be compiled afterwards."""
    assume_libraries()
    _patch(providers, "TRUSTS_TCGEN05", True)


def simulate(card: cards.Card) -> None:
    """After `stop_launching`, kernels are chosen and compiled for a card that this machine need not have."""
    triton.runtime.driver.set_active(_AbsentDriver(card))
    _patch(cards, "card_of", lambda device: card)
    launch_options.cache_clear()
    nvrtc.load_kernel.cache_clear()


def stop_launching(card: cards.Card) -> None:
    """From now on every device is such a card, `meta` tensors are on it, and a launch only compiles its kernel."""
    plain_run = triton.JITFunction.run

    def run(self: Any, *args: Any, warmup: bool, **kwargs: Any) -> Any:
        return plain_run(self, *args, warmup=True, **kwargs)

    _patch(triton.JITFunction, "run", run)
    _patch(nvrtc, "Kernel", _Unloaded)
    _patch(entries, "_import", lambda name: _IDLE_LIBRARY)
    _patch(cards, "card_of", lambda device: card)
    _patch(torch.Tensor, "is_cuda", property(lambda tensor: tensor.is_meta))


def only_name_kernels(watcher: Watcher) -> None:
    """After `stop_launching`, makes a launch compile nothing and tell `watcher` its kernel."""
    _patch(triton.JITFunction, "run", lambda self, *args, **kwargs: watcher(short_name(self.__name__), ()))
    _patch(nvrtc, "compile_cubin", lambda file, constants: (b"", ""))
    _patch(_Unloaded, "launch", lambda self, *args, **kwargs: watcher(self.file, ()))
    nvrtc.watchers.append(watcher)  # which the libraries' entries tell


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
