"""The op: a PyTorch twin, the GPU kernel that stands in for it, and one opaque call for graph guards to see."""

import dataclasses
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

Params = ParamSpec("Params")
Result = TypeVar("Result")


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Every tensor in a tree of tuples, lists, dicts and dataclasses."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, dict):
        yield from tensors_in(list(value.values()))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])


def _always_quantizing(launch: Callable[..., Result], place: int) -> Callable[..., Result]:
    """Gives a kernel its twin's signature, in which `quantize` is at `place`."""

    @functools.wraps(launch)
    def kernel(*args: Any, **kwargs: Any) -> Result:
        if not (args[place] if place < len(args) else kwargs.pop("quantize")):
            raise ValueError(f"the kernel of {launch.__name__} always quantises; only its twin takes quantize=False")
        return launch(*args[:place], *args[place + 1 :], **kwargs)

    return kernel


class Op(Generic[Params, Result]):
    """Calls the kernel if the first tensor argument is on a GPU and not float32, and the twin otherwise.

    An op touches no tensor but those among its arguments and its own temporaries, and its results are new tensors.
    Under a `TorchFunctionMode` the whole call arrives as one function, this object. A twin may read tensor values on
    the host; a kernel never does. Only a twin can leave its quantisers out, so a kernel has no `quantize` parameter.
    """

    def __init__(self, twin: Callable[Params, Result], *, float32_kernel: bool) -> None:
        self.twin = twin
        self.__name__ = twin.__name__
        self.__doc__ = twin.__doc__
        self._float32_kernel = float32_kernel

    @functools.cached_property
    def kernel(self) -> Callable[Params, Result]:
        """Imported on first use, so that the CPU path needs no Triton."""
        module = importlib.import_module(f"{self.twin.__module__}_gpu")
        launch, names = vars(module)[self.__name__], list(inspect.signature(self.twin).parameters)
        return _always_quantizing(launch, names.index("quantize")) if "quantize" in names else launch

    def __call__(self, *args: Params.args, **kwargs: Params.kwargs) -> Result:
        if torch._C._is_torch_function_mode_enabled():
            return handle_torch_function(self, (), *args, **kwargs)
        return (self.kernel if self.runs_kernel(args) else self.twin)(*args, **kwargs)

    def runs_kernel(self, args: tuple[Any, ...]) -> bool:
        first = next(tensors_in(args))
        return first.is_cuda and (self._float32_kernel or first.dtype != torch.float32)

    def __repr__(self) -> str:
        return f"op {self.__name__}"


def op(twin: Callable[Params, Result]) -> Op[Params, Result]:
    """Declares an op whose float32 form is the twin on every device."""
    return Op(twin, float32_kernel=False)


def any_dtype_op(twin: Callable[Params, Result]) -> Op[Params, Result]:
    """Declares an op whose kernel serves every GPU call."""
    return Op(twin, float32_kernel=True)
