"""RoPE and the block quantisers, on rows held as two float32 halves [rows, pairs]: the even and the odd channels.

A pair is what RoPE turns and what an E2M1 byte holds. Tiles are padded to a power of two with zeros.
"""

import triton
import triton.language as tl

from finback_kernels.gpu.common import inverse_of_power, q8_scale, round_bf16
from finback_kernels.gpu.e4m3 import from_e4m3, to_e4m3


@triton.jit
def split_pairs(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))


@triton.jit
def turn(even: tl.tensor, odd: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return round_bf16(even * cos - odd * sin), round_bf16(even * sin + odd * cos)


@triton.jit
def load_angles(
    rope: tl.tensor, PADDED_WIDTH: tl.constexpr, WIDTH: tl.constexpr, ANGLES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One token's cosine and sine for every pair of a row. Only the last ANGLES pairs turn."""
    angle = tl.arange(0, PADDED_WIDTH // 2)[None, :] - (WIDTH // 2 - ANGLES)
    turns = (angle >= 0) & (angle < ANGLES)
    return tl.load(rope + angle, turns, other=1.0), tl.load(rope + ANGLES + angle, turns, other=0.0)


@triton.jit
def _block_largest(even: tl.tensor, odd: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    sizes = tl.maximum(tl.abs(even), tl.abs(odd))
    return tl.max(tl.reshape(sizes, [even.shape[0], even.shape[1] * 2 // BLOCK, BLOCK // 2]), 2)


@triton.jit
def spread(x: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Repeats the value of each block of BLOCK channels for all of its pairs."""
    repeated = tl.broadcast_to(x[:, :, None], [x.shape[0], x.shape[1], BLOCK // 2])
    return tl.reshape(repeated, [x.shape[0], x.shape[1] * BLOCK // 2])


@triton.jit
def to_e8m0(power: tl.tensor) -> tl.tensor:
    return (power.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)


@triton.jit
def from_e8m0(codes: tl.tensor) -> tl.tensor:
    return tl.maximum(codes.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)


@triton.jit
def round_e2m1(x: tl.tensor) -> tl.tensor:
    """Rounds values within [-6, 6] by adding a number whose last place is E2M1's step at that size."""
    binade = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    shifter = tl.maximum(binade, 1.0) * (1.5 * 2**22)
    return (x + shifter) - shifter


@triton.jit
def _e2m1_code(x: tl.tensor) -> tl.tensor:
    size = round_e2m1(tl.minimum(tl.abs(x), 6.0))
    code = tl.where(size < 1.0, (size > 0.0).to(tl.int32), (size.to(tl.int32, bitcast=True) >> 22) - 252)
    return tl.where(x < 0.0, code + 8, code)


@triton.jit
def _pack_e2m1(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    return (_e2m1_code(even) | (_e2m1_code(odd) << 4)).to(tl.uint8)


@triton.jit
def q4i_scale(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    """Q4I's power-of-two scale for each block, as float32."""
    bits = (tl.maximum(_block_largest(even, odd, 32), 6 * 2.0**-126) * (1.0 / 6.0)).to(tl.int32, bitcast=True)
    return ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def encode_q8(even: tl.tensor, odd: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the bytes of codes and scales, as do the other two encoders."""
    scale = q8_scale(_block_largest(even, odd, 32))
    inverse = spread(inverse_of_power(scale), 32)
    return to_e4m3(tl.interleave(even * inverse, odd * inverse)).to(tl.uint8, bitcast=True), to_e8m0(scale)


@triton.jit
def encode_q4i(even: tl.tensor, odd: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    scale = q4i_scale(even, odd)
    inverse = spread(inverse_of_power(scale), 32)
    return _pack_e2m1(even * inverse, odd * inverse), to_e8m0(scale)


@triton.jit
def encode_q4c(even: tl.tensor, odd: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    # Triton's `/` is approximate, which would move ties.
    scale = to_e4m3(tl.div_rn(tl.maximum(_block_largest(even, odd, 16), 6 * 2.0**-9), 6.0))
    divisor = spread(from_e4m3(scale), 16)
    return _pack_e2m1(tl.div_rn(even, divisor), tl.div_rn(odd, divisor)), scale.to(tl.uint8, bitcast=True)


@triton.jit
def unpack_e2m1(codes: tl.tensor) -> tl.tensor:
    """Two float32 values for each byte along the last axis, low nibble first."""
    wide = codes.to(tl.uint16)
    nibbles = tl.interleave(wide & 15, wide >> 4)
    # E2M1's bits, placed in a float16, give its value times 2^-14.
    bits = ((nibbles & 7) << 9 | (nibbles & 8) << 12).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
