"""Sees each op that is called, and the kernels that it launches."""

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from finback_kernels.op import Op


class OpWatch(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.kernels: dict[str, set[str]] = {}  # by op: CUDA C++ files and Triton functions, or none for PyTorch's
        self.launched: list[tuple[str, Hashable]] = []  # by the last call, each with its variant

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.device.type == "cuda":
                from finback_kernels.gpu import launches  # imports Triton

                stack.enter_context(launches.watching(self.on_launch))
            stack.enter_context(self)
            yield

    def on_launch(self, kernel: str, variant: Hashable) -> None:
        if variant is not None:
            self.launched.append((kernel, variant))

    def on_call(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.launched = []
        result = op(*args, **kwargs)
        if has_kernel(op, args):
            self.kernels.setdefault(op.__name__, set()).update(kernel for kernel, _ in self.launched)
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.on_call(func, args, kwargs or {}) if isinstance(func, Op) else func(*args, **kwargs or {})


def has_kernel(op: Op[..., Any], args: tuple[Any, ...]) -> bool:
    """Whether this call runs anything but the twin. A collective of NCCL's is its own twin."""
    return op.runs_kernel(args) and op.kernel is not op.twin
