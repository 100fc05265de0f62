"""The arguments of CUDA C++ kernels, as bytes.

A C struct is a `NamedTuple` with the same field names, in the same order. Its annotations give its layout: `int` and
`bool` are `int`, `float` is `float`, a tensor or None is a pointer, and a `NamedTuple` is a struct. A test has the
compiler check each name, offset, kind and size against the kernel's own parameter.
"""

import ctypes
import functools
from typing import Any, get_type_hints

from torch import Tensor

Pointer = Tensor | None
Argument = Pointer | int | float | tuple[Any, ...] | ctypes.Structure

_SCALARS = {
    int: ctypes.c_int,
    bool: ctypes.c_int,
    float: ctypes.c_float,
    Tensor: ctypes.c_void_p,
    Pointer: ctypes.c_void_p,
}


@functools.cache
def c_type(kind: Any) -> Any:
    """The ctypes type of an annotation."""
    if kind in _SCALARS:
        return _SCALARS[kind]
    fields = [(name, c_type(annotation)) for name, annotation in get_type_hints(kind).items()]
    if not fields:
        raise TypeError(f"{kind} has no layout in C; a struct must be a NamedTuple")
    return type(kind.__name__, (ctypes.Structure,), {"_fields_": fields})


def absent(struct: type) -> ctypes.Structure:
    """Zeros in the place of a struct that this variant of the kernel does not read."""
    return c_type(struct)()


def to_c(value: Argument) -> Any:
    """The ctypes object of one argument."""
    if isinstance(value, ctypes.Structure):
        return value
    if value is None or isinstance(value, Tensor):
        return ctypes.c_void_p(_field(value))
    kind: type = type(value)
    return c_type(kind)(*map(_field, value if isinstance(value, tuple) else [value]))


def _field(value: Any) -> Any:
    if isinstance(value, tuple):
        return to_c(value)
    if isinstance(value, int) and not -(2**31) <= value < 2**31:
        raise OverflowError(f"{value} does not fit a kernel's int")  # ctypes would truncate it
    return value.data_ptr() if isinstance(value, Tensor) else value
