"""Conversions to and from E4M3 in Triton. Before capability 8.9 a card has no instructions for them."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from finback_kernels.gpu.common import INTERPRETED


@triton.constexpr_function
def has_e4m3() -> bool:
    """Whether the card converts and multiplies E4M3. Launchers may ask too."""
    return bool(INTERPRETED or cuda_capability_geq(8, 9))


@triton.jit
def encode_by_bits(x: tl.tensor) -> tl.tensor:
    """Rounds by adding a number whose last place is E4M3's step at that size."""
    size = tl.minimum(tl.abs(x), 448.0)
    binade = (size.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    shifter = tl.maximum(binade, 2.0**-6) * 2.0**20
    rounded = (size + shifter) - shifter
    codes = (rounded * 2.0**-8).to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32) >> 7
    signs = x.to(tl.int32, bitcast=True) >> 24 & 0x80
    return tl.where(x == x, codes | signs, 0x7F).to(tl.uint8)


@triton.jit
def decode_by_bits(codes: tl.tensor) -> tl.tensor:
    """E4M3's bits, placed in a float16, give its value times 2^-8."""
    sizes, signs = codes.to(tl.int32) & 0x7F, codes.to(tl.int32) & 0x80
    bits = tl.where(sizes == 0x7F, 0x7FFF, signs << 8 | sizes << 7)
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def to_e4m3(x: tl.tensor) -> tl.tensor:
    """Rounds float32 values to the nearest, with ties to even, and saturates."""
    return x.to(tl.float8e4nv) if has_e4m3() else encode_by_bits(x).to(tl.float8e4nv, bitcast=True)


@triton.jit
def from_e4m3(codes: tl.tensor, DTYPE: tl.constexpr = tl.float32) -> tl.tensor:
    """`codes` are bytes, or E4M3 values."""
    if has_e4m3():
        result = codes.to(tl.float8e4nv, bitcast=True).to(DTYPE)
    else:
        result = decode_by_bits(codes.to(tl.uint8, bitcast=True)).to(DTYPE)
    return result


@triton.jit
def as_operand(codes: tl.tensor) -> tl.tensor:
    """The same values for `tl.dot`: in E4M3 where the card multiplies that, and otherwise in BF16."""
    return codes.to(tl.float8e4nv, bitcast=True) if has_e4m3() else from_e4m3(codes, tl.bfloat16)
