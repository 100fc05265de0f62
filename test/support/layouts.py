"""Has the compiler check a launch's arguments against the kernel's parameters: names, offsets, kinds and sizes."""

import ctypes
import functools
import re

from finback_kernels.gpu import nvrtc
from finback_kernels.gpu.arguments import c_type, to_c

KINDS = {ctypes.c_void_p: 1, ctypes.c_int: 2, ctypes.c_float: 3}  # and 0 for a struct
PRELUDE = """
namespace layout {
template <class T> constexpr int kind = 0;
template <class T> constexpr int kind<T*> = 1;
template <> constexpr int kind<int> = 2;
template <> constexpr int kind<float> = 3;
template <int I, class T, class... Rest> struct At : At<I - 1, Rest...> {};
template <class T, class... Rest> struct At<0, T, Rest...> { using Type = T; };
template <class F> struct Parameters;
template <class... T> struct Parameters<void(T...)> {
  static constexpr int count = sizeof...(T);
  template <int I> using Type = typename At<I, T...>::Type;
};
}
"""


def assertions(kernel, arguments):
    """C++ that compiles after the kernel's source only if the arguments suit it."""
    return _assertions(kernel, tuple(map(_type_of, arguments)))


def _type_of(argument):
    if isinstance(argument, nvrtc.TensorMap):
        return ctypes.c_char * 128
    return c_type(type(argument)) if isinstance(argument, tuple) else type(to_c(argument))


@functools.cache
def _assertions(kernel, types):
    parameters = f"layout::Parameters<decltype({kernel})>"
    checks = [(f"{parameters}::count == {len(types)}", "number of arguments")]
    for place, own in enumerate(types):
        checks += _checks(own, f"{parameters}::Type<{place}>", place)
    return PRELUDE + "".join(f'static_assert({condition}, "{what}");\n' for condition, what in checks)


def _checks(own, theirs, path):
    yield f"sizeof({theirs}) == {ctypes.sizeof(own)}", f"size of {path}"
    yield f"layout::kind<{theirs}> == {KINDS.get(own, 0)}", f"kind of {path}"
    for name, field in own._fields_ if issubclass(own, ctypes.Structure) else ():
        offset = f"__INTADDR__(&(({theirs}*)0)->{name})"  # NVRTC's `offsetof`
        yield f"{offset} == {getattr(own, name).offset}", f"offset of {path}.{name}"
        yield from _checks(field, f"decltype((({theirs}*)0)->{name})", f"{path}.{name}")


def layout_fault(file, constants, text):
    """The compiler's complaints, if it has any."""
    program = nvrtc._Program(file, constants)
    for name in re.findall(rb"^namespace (\w+)", program._source, re.MULTILINE):  # the kernel may be in one
        program._source += b"using namespace %s;\n" % name
    program._source += text.encode()
    program._options.append("--fdevice-syntax-only")
    try:
        program.compile()
    except RuntimeError as error:
        return "\n".join(line for line in str(error).splitlines() if "error" in line) or str(error)
    return None
