"""Runs GPU kernels with or without a GPU.

Without one, Triton kernels run in Triton's interpreter. With `pytest --compile-only`, Triton and CUDA C++ kernels are
compiled for Hopper instead of run, and their registers and spills are printed.
"""

import dataclasses
import re
import subprocess

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from finback_kernels.formats import Format, Records


def to_device(tree, device):
    """Copies every tensor of a tree of tuples, so that a kernel and its twin each get their own."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), tree)


def relative_errors(actual, expected):
    """The error of each row (last axis) over the row's norm. Rows that should be zero are held to the mean norm."""
    actual, expected = actual.float().cpu(), expected.float().cpu()
    assert actual.shape == expected.shape
    norms = expected.norm(dim=-1)
    return (actual - expected).norm(dim=-1) / torch.where(norms > 0, norms, norms.mean() + 1e-30)


def assert_rows_close(actual, expected, tolerance):
    errors = relative_errors(actual, expected).nan_to_num(torch.inf).flatten()
    bad = (errors > tolerance).nonzero().flatten()
    assert not len(bad), (
        f"{len(bad)} of {len(errors)} rows are off by more than {tolerance}: "
        f"worst {errors.max():.3g}, median {errors.median():.3g}, first rows {bad[:8].tolist()}"
    )


def mend_interpreter():
    """Gives the interpreter the GPU's rounding: it truncates casts to BF16 and FP8, and multiplies BF16 as integers."""
    import triton.language as tl
    from triton.runtime import interpreter

    types = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}

    def convert(data, source, target, rounding_mode=None):
        raw = torch.from_numpy(np.array(data).reshape(-1).view(np.uint8))
        values = raw.view(types[source.scalar.name]).float()
        values = values.clamp(-448, 448) if target.scalar.name == "fp8e4nv" else values
        result = values.to(types[target.scalar.name]).view(torch.uint8).numpy()
        return result.view(f"uint{target.scalar.primitive_bitwidth}").reshape(np.shape(data))

    def widen(handle):
        return convert(handle.data, handle.dtype, tl.float32).view(np.float32)

    def dot(self, a, b, total, *_):
        if not a.dtype.scalar.is_floating():
            return plain_dot(self, a, b, total, *_)
        return interpreter.TensorHandle((widen(a) @ widen(b) + total.data).astype(total.data.dtype), total.dtype.scalar)

    def decode(codes, scales, format):
        records = Records(torch.tensor(codes), torch.tensor(scales.handle.data))
        return (Format.Q8 if format == "e4m3" else Format.Q4I).decode(records).numpy()

    def dot_scaled(
        left, scales, format, right, right_scales, right_format, total=None, fast_math=False
    ):  # 3.6 lacks it
        is_plain = right_scales is None
        inputs = widen(right.handle) if is_plain else decode(right.handle.data.T, right_scales, right_format).T
        sums = decode(left.handle.data, scales, format) @ inputs + (0 if total is None else total.handle.data)
        return tl.tensor(interpreter.TensorHandle(sums, tl.float32), tl.block_type(tl.float32, list(sums.shape)))

    def binary(self, left, right, operation):
        if left.dtype.scalar != tl.bfloat16:
            return plain_binary(self, left, right, operation)
        result = operation(widen(left), widen(right))
        if result.dtype == np.bool_:
            return interpreter.TensorHandle(result, tl.int1)
        return interpreter.TensorHandle(convert(result, tl.float32, tl.bfloat16), tl.bfloat16)

    def patch_tensor(tensor, scope):  # NumPy 2 refuses the interpreter's own conversion of loop bounds
        plain_patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    plain_patch, interpreter._patch_lang_tensor = interpreter._patch_lang_tensor, patch_tensor
    builder = interpreter.InterpreterBuilder
    plain_dot, plain_binary = builder.create_dot, builder.binary_op
    interpreter._convert_float, builder.create_dot, builder.binary_op = convert, dot, binary
    tl.dot_scaled = dot_scaled


def hasten_interpreter():
    """Spares it half its time, which goes on work without effect."""
    from triton.runtime import interpreter

    def patch_language(function):  # it would do so anew at every call of a device function
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return plain_patch(function)

    def launch(self, *args, **kwargs):
        patched.clear()
        return plain_launch(self, *args, **kwargs)

    patched, plain_patch, plain_launch = set(), interpreter._patch_lang, interpreter.GridExecutor.__call__
    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_language, launch
    # It works out whether each integer operation overflows, for an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def pretend_hopper():
    from finback_kernels.gpu import cards, dry_run

    dry_run.stop_launching(cards.H100)
    dry_run.simulate(cards.H100)


def compile_instead_of_launching():
    import triton

    from finback_kernels.gpu import nvrtc

    seen = set()

    def run(self, *args, **kwargs):
        kernel = plain_run(self, *args, **kwargs)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", kernel.metadata_group[f"{kernel.name}.cubin"]]
            usage = re.search(r"REG:\d+ STACK:\d+", subprocess.check_output(command, text=True))[0]
            print(f"\n{kernel.name}: {usage} SHARED:{kernel.metadata.shared}", end="")
            if kernel.metadata.shared > 227 * 1024:
                raise MemoryError(f"{kernel.name} needs more shared memory than Hopper has")

    def compile_cubin(file, constants):
        cubin, log = plain_compile(file, constants)
        print(f"\n{file} {constants}:", *re.findall(r"Used \d+ registers|\d+ bytes spill stores|.*Loss.*|.*C75.*", log))
        return cubin, log

    pretend_hopper()
    plain_run, plain_compile = triton.JITFunction.run, nvrtc.compile_cubin
    triton.JITFunction.run, nvrtc.compile_cubin = run, compile_cubin
