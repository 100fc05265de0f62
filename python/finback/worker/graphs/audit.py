"""Refuses, during capture, whatever a replay would not repeat."""

import sys
import traceback
from pathlib import Path
from types import FunctionType, MethodDescriptorType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from finback.errors import StartupError
from finback.worker.graphs.calls import HOST_READS, address_of
from finback_kernels import op
from finback_kernels.op import tensors_in

aten = torch.ops.aten
_MASK_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)
_SYNC_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_PLUMBING = (str(Path(torch.__file__).parent), str(Path(__file__).parent), op.__file__)


class CaptureError(StartupError):
    def __init__(self, subject: str, fault: str) -> None:
        super().__init__(
            f"the {subject} graph is unsafe: {fault}; "
            "until that is fixed, pass --cuda-graph-backend-decode disabled --cuda-graph-backend-prefill disabled"
        )


def addresses_in(tree: Any) -> frozenset[int]:
    return frozenset(map(address_of, tensors_in(tree)))


def name_of(function: Any) -> str:
    if isinstance(function, FunctionType | MethodType | MethodDescriptorType):
        return function.__qualname__.replace("TensorBase", "Tensor")
    return str(function)


def call_site() -> str:
    """The innermost line of the forward pass."""
    places = ((frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe()))
    code, line = next(place for place in places if not place[0].co_filename.startswith(_PLUMBING))
    return f"{Path(code.co_filename).name}:{line} in {code.co_name}"


class Audit:
    """A captured call may read weights, caches, static buffers and this capture's results, and may not sync."""

    def __init__(self, subject: str, static_addresses: frozenset[int]) -> None:
        self._subject = subject
        self._known = {0, *static_addresses}

    def refusal(self, fault: str) -> CaptureError:
        return CaptureError(self._subject, f"{fault} ({call_site()})")

    def check_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if _reads_on_host(function, args, kwargs):
            raise self.refusal(f"{name_of(function)} reads a tensor's values on the host inside a segment")
        if function is aten.lift_fresh.default and args[0].dim() == 0:
            return  # how torch passes the number in `x[i] = 0`
        self.check_reads(function, (args, kwargs))

    def check_reads(self, function: Any, arguments: Any) -> None:
        for tensor in tensors_in(arguments):
            if address_of(tensor) not in self._known:
                raise self.refusal(
                    f"{name_of(function)} reads a tensor bound at capture ({tensor.dtype}, {list(tensor.shape)}) "
                    "that is no weight, cache, static buffer or result of this capture"
                )

    def add_results(self, results: Any) -> None:
        self._known.update(map(address_of, tensors_in(results)))


def _reads_on_host(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not isinstance(function, OpOverload):
        return function in HOST_READS
    if function in _MASK_INDEXING:
        return any(isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return not _SYNC_TAGS.isdisjoint(function.tags) and kwargs.get("output_size") is None
