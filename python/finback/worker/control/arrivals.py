"""Checks a tensor that a trainer sends, and turns it into the released form. A trainer may hold it unquantised."""

import math
from collections.abc import Iterator
from functools import cache, partial

import torch
from torch import Tensor

from finback.models.quantized import NVFP4
from finback.models.weights import FIXED_DTYPES, Encoding, Part, Stored
from finback_kernels.formats import SCALE_BLOCK, Format, Records, e8m0_above, from_e8m0, to_e2m1, to_e4m3

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_TYPES = {
    Stored.E4M3: (torch.float8_e4m3fn,),
    Stored.E2M1_PAIRS: (torch.int8, torch.uint8, torch.float4_e2m1fn_x2),
    Stored.E8M0: (torch.float8_e8m0fnu, torch.uint8),
    Stored.CHOICES: (torch.int64, torch.int32),
}
_CHUNK_ELEMENTS = 2**26  # quantised at a time, to bound the temporaries


class ControlError(Exception):
    """A command was refused or has failed. The server lives on."""


def is_unquantized(part: Part, tensor: Tensor) -> bool:
    return part.encoding is not None and tensor.dtype in _FLOATS


def scales_name(codes: Part) -> str:
    assert codes.encoding is not None
    return f"{codes.name.removesuffix('weight')}{codes.encoding.scales_name}"


def check_form(part: Part, tensor: Tensor) -> None:
    types, shape = _TYPES.get(part.stored, _FLOATS), list(part.shape)
    if is_unquantized(part, tensor):
        if part.encoding == NVFP4:
            raise ControlError(
                f"tensor {part.name} is NVFP4, which is not quantised on arrival; send its codes, "
                "with weight_scale and weight_scale_2"
            )
        shape[-1] *= 2 if part.stored is Stored.E2M1_PAIRS else 1
    elif tensor.dtype not in types:
        names = (str(dtype).removeprefix("torch.") for dtype in (*types, *(_FLOATS if part.encoding else ())))
        raise ControlError(f"tensor {part.name} has type {tensor.dtype}, not one of {', '.join(names)}")
    if list(tensor.shape) != shape:
        raise ControlError(f"tensor {part.name} has shape {list(tensor.shape)}, not {shape}; send whole tensors")


def check_finite(tensors: dict[str, Tensor], device: torch.device) -> None:
    """Of those that are to be quantised, where a NaN could become a zero."""
    if tensors:
        ends = torch.stack([end.to(device) for tensor in tensors.values() for end in tensor.aminmax()])
        for name, is_finite in zip(tensors, ends.isfinite().view(-1, 2).all(1).tolist(), strict=True):
            if not is_finite:
                raise ControlError(f"tensor {name} holds a NaN or an infinity")


def released_form(part: Part, tensor: Tensor, device: torch.device) -> dict[str, Tensor]:
    """Whole tensors by name, as `Weights.read` would give them."""
    if part.encoding is not None and is_unquantized(part, tensor):
        return dict(zip((part.name, scales_name(part)), quantize(tensor, part.encoding, device), strict=True))
    return {part.name: tensor.view(torch.uint8) if FIXED_DTYPES.get(part.stored) == torch.uint8 else tensor}


def quantize(weight: Tensor, encoding: Encoding, device: torch.device) -> Records:
    """By DeepSeek's rule: a block's scale is the least power of two under which its largest value is in range."""
    parts = list(quantized_runs(weight, encoding, device))
    return parts[0] if len(parts) == 1 else Records(*map(torch.cat, zip(*parts, strict=True)))


def quantized_runs(weight: Tensor, encoding: Encoding, device: torch.device) -> Iterator[Records]:
    """`quantize`, for one run of rows after another."""
    height = encoding.block[0]
    chunks = weight.split(math.ceil(_CHUNK_ELEMENTS / weight.shape[1] / height) * height)
    encode = _fp4_blocks if encoding.format is Format.Q4I else partial(_fp8_blocks, encoding=encoding)
    return (encode(chunk.to(device)) for chunk in chunks)


@cache
def _e2m1_codes(device: torch.device) -> Tensor:
    """Of every BF16 value, by its bits."""
    values = torch.arange(2**16).to(torch.int16).view(torch.bfloat16).float()
    return to_e2m1(torch.stack([values, torch.zeros_like(values)], 1))[:, 0].to(device)


def _fp4_blocks(rows: Tensor) -> Records:
    """`Format.Q4I.encode` in a quarter of the memory traffic, since BF16 stays exact under a power of two."""
    if rows.dtype != torch.bfloat16:
        return Format.Q4I.encode(rows)
    blocks = rows.unflatten(1, (-1, SCALE_BLOCK))
    exponents = e8m0_above(blocks.abs().amax(2).float().clamp(min=6 * 2.0**-126) * (1 / 6))
    scaled = blocks * from_e8m0(254 - exponents).bfloat16()[..., None]
    bits = scaled.flatten().view(torch.int16).int().bitwise_and_(0xFFFF)
    codes = _e2m1_codes(rows.device).index_select(0, bits).view(rows.shape)
    return Records(codes[:, 0::2] | codes[:, 1::2] << 4, exponents)


def _fp8_blocks(rows: Tensor, encoding: Encoding) -> Records:
    (height, width), (num_rows, num_columns) = encoding.block, rows.shape
    padded = torch.nn.functional.pad(rows.float(), (0, -num_columns % width, 0, -num_rows % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    exponents = e8m0_above(blocks.abs().amax((1, 3)).clamp(min=1e-4) * (1 / 448))
    scales = from_e8m0(exponents)
    codes = to_e4m3(blocks / scales[:, None, :, None]).reshape(padded.shape)[:num_rows, :num_columns]
    return Records(codes, exponents if encoding.scales is Stored.E8M0 else scales)
