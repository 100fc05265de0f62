"""Second checkpoints of the tiny models, in which every tensor differs from the first's."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from finback_kernels.formats import from_e2m1
from finback_kernels.gemm.tiles import MAX_FOLDED_SHIFT


def _changed(name, tensor):
    """Rows move, and some of a row's scales fall so far that tiles must rescale it."""
    if tensor.itemsize == 1:
        changed = tensor.view(torch.uint8).roll(1, 0)
        if tensor.dtype == torch.float8_e8m0fnu:
            changed[::3, 1::2] -= MAX_FOLDED_SHIFT + 4
        return changed.view(tensor.dtype)
    changed = tensor.roll(1, 0)
    if name.endswith("_scale_inv"):
        changed[::3, 1::2] /= 2 ** (MAX_FOLDED_SHIFT + 4)
        return changed
    return changed * 1.125 if tensor.is_floating_point() else changed


def read_tensors(folder):
    return {name: each for path in sorted(Path(folder).glob("*.safetensors")) for name, each in load_file(path).items()}


def unquantized(tensors):
    """As a trainer holds them: in BF16, and without scales."""
    plain = dict(tensors)
    for name in [name for name in tensors if name.endswith((".scale", ".weight_scale_inv"))]:
        scales, weight = plain.pop(name).float(), f"{name.rpartition('.')[0]}.weight"
        codes = tensors[weight]
        values = from_e2m1(codes.view(torch.uint8)) if codes.dtype == torch.int8 else codes.float()
        for axis, size in enumerate(values.shape):
            block = next(block for block in (1, 32, 128) if -(-size // block) == scales.shape[axis])
            scales = scales.repeat_interleave(block, axis).narrow(axis, 0, size)
        plain[weight] = (values * scales).bfloat16()
    return plain


def write_changed(source, folder, edit=lambda tensors: tensors):
    """`edit` takes and returns the new tensors by name."""
    shutil.copytree(
        source,
        folder,
        ignore=shutil.ignore_patterns("*.safetensors*"),
        copy_function=shutil.copyfile,
        dirs_exist_ok=True,
    )
    tensors = {name: _changed(name, tensor) for name, tensor in read_tensors(source).items()}
    save_file(edit(tensors), Path(folder, "model.safetensors"))
    return str(folder)
