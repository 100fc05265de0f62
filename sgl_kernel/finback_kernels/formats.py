"""DeepSeek's number formats: the quantisers, and the containers for weights, activations and cache rows."""

from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

SCALE_BLOCK = 32  # channels under one E8M0 scale
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def from_e8m0(codes: Tensor) -> Tensor:
    return torch.where(codes == 0, 2.0**-127, (codes.int() << 23).view(torch.float32))


def from_e4m3(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


def from_e2m1(pairs: Tensor) -> Tensor:
    """Unpacks bytes into two values each, low nibble first."""
    values = torch.tensor([*E2M1_VALUES, *(-value for value in E2M1_VALUES)], device=pairs.device)
    return values[torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).int()]


def to_e4m3(x: Tensor) -> Tensor:
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)


def to_e2m1(x: Tensor) -> Tensor:
    """Rounds to the nearest value, ties to the even code, and packs pairs."""
    size = x.abs()
    codes = (x < 0).to(torch.uint8) << 3
    for code in range(7):
        middle = (E2M1_VALUES[code] + E2M1_VALUES[code + 1]) / 2
        codes += size >= middle if code % 2 else size > middle
    return codes[..., 0::2] | codes[..., 1::2] << 4


def e8m0_above(y: Tensor) -> Tensor:
    """The code of the least power of two that is at least `y`."""
    return ((y.view(torch.int32) + 0x7FFFFF) >> 23).to(torch.uint8)


def hadamard(width: int) -> Tensor:
    """Sylvester's matrix of 1 and -1, for a width that is a power of two."""
    matrix = torch.ones(1, 1)
    while len(matrix) < width:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix


class Records(NamedTuple):
    """Rows of a cache or table: uint8 codes and block scales, or float32 values and no scales (width 0)."""

    codes: Tensor  # [rows, bytes or values]
    scales: Tensor  # [rows, blocks]


class Format(Enum):
    """A block quantiser over the last axis."""

    Q8 = "E4M3 codes, an E8M0 scale per 32"
    Q8R = "E4M3 codes, an E8M0 scale per row"
    Q4I = "E2M1 codes, an E8M0 scale per 32"
    Q4C = "E2M1 codes, an E4M3 scale per 16"

    @property
    def is_fp8(self) -> bool:
        return self in (Format.Q8, Format.Q8R)

    def num_blocks(self, width: int) -> int:
        return 1 if self is Format.Q8R else width // (16 if self is Format.Q4C else SCALE_BLOCK)

    def encode(self, x: Tensor) -> Records:
        blocks = x.float().unflatten(-1, (self.num_blocks(x.shape[-1]), -1))
        largest = blocks.abs().amax(-1)
        if self.is_fp8:
            scales = e8m0_above(largest.clamp(min=1e-4) * (1 / 448))
        elif self is Format.Q4I:
            scales = e8m0_above(largest.clamp(min=6 * 2.0**-126) * (1 / 6))
        else:  # a tensor divisor, because CUDA turns division by a scalar into a product, which rounds differently
            scales = to_e4m3(largest.clamp(min=6 * 2.0**-9) / torch.full_like(largest, 6))
        scaled = (blocks / self._scale_values(scales)[..., None]).flatten(-2)
        return Records(to_e4m3(scaled) if self.is_fp8 else to_e2m1(scaled), scales)

    def decode(self, records: Records) -> Tensor:
        """Returns float32 values."""
        values = from_e4m3(records.codes) if self.is_fp8 else from_e2m1(records.codes)
        blocks = values.unflatten(-1, (records.scales.shape[-1], -1))
        return (blocks * self._scale_values(records.scales)[..., None]).flatten(-2)

    def round(self, x: Tensor, quantize: bool = True) -> Tensor:
        return self.decode(self.encode(x)).to(x.dtype) if quantize else x

    def allocate(self, num_rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Records:
        """Zeroed rows: packed, unless `dtype` is float32."""
        if dtype == torch.float32:
            return Records(torch.zeros(num_rows, width, device=device), torch.zeros(num_rows, 0, device=device))
        widths = (width if self.is_fp8 else width // 2, self.num_blocks(width))
        return Records(*(torch.zeros(num_rows, size, dtype=torch.uint8, device=device) for size in widths))

    def read(self, cache: Records, slots: Tensor) -> Tensor:
        """The float32 rows at `slots`, of any shape."""
        if cache.codes.dtype == torch.float32:
            return cache.codes[slots]
        return self.decode(Records(cache.codes[slots], cache.scales[slots]))

    def write(self, cache: Records, slots: Tensor, x: Tensor, quantize: bool) -> None:
        """Stores the rows of `x` whose slot is not negative."""
        slots, x = slots[slots >= 0], x[slots >= 0]
        if cache.codes.dtype == torch.float32:
            cache.codes[slots] = self.round(x, quantize)
        else:
            cache.codes[slots], cache.scales[slots] = self.encode(x)

    def _scale_values(self, scales: Tensor) -> Tensor:
        if scales.dtype == torch.float32:
            return scales
        return from_e4m3(scales) if self is Format.Q4C else from_e8m0(scales)


class Rows(NamedTuple):
    """The input of a quantised linear layer: `values`, each of a row's G equal groups times its scale.

    A twin gives Q8's values in the activation dtype, with scales of 1. A kernel gives E4M3 values and one power of two
    for each group, which is Q8's scale for the group's largest block. E4M3 is a floating-point format, so these are
    Q8's values too, except for elements below 2^-14 of the group's largest, which are off by at most 2^-17 of it.
    """

    values: Tensor  # [T, G * K]
    scales: Tensor  # [T, G] float32

    @property
    def dtype(self) -> torch.dtype:
        """The activation dtype."""
        return torch.float32 if self.values.dtype == torch.float32 else torch.bfloat16

    def dequantize(self) -> Tensor:
        """Returns float32 [T, G, K]."""
        return self.values.float().unflatten(-1, (self.scales.shape[1], -1)) * self.scales[..., None]


def empty_rows(like: Tensor, num_groups: int = 1) -> Rows:
    scales = like.new_empty(len(like), num_groups, dtype=torch.float32)
    return Rows(torch.empty_like(like, dtype=torch.float8_e4m3fn), scales)


class Layout(Enum):
    VALUES = "dequantised: data [B, N, K]"
    BLOCKS = "as released: data [B, N, K or K / 2] uint8, scales [B, N, K / 32] E8M0 or float32, or as in Q4C"
    TILES = "in the order of Hopper's matrix fragments (`gemm.tiles`), with a float32 scale per output"
    MEGA = "in the order of DeepGEMM's MegaMoE (`libraries.mega_layout`)"


class Matrix(NamedTuple):
    """B weights of N outputs and K inputs: experts, output groups, or just one."""

    data: Tensor
    scales: Tensor
    layout: Layout
    format: Format  # Q8 for FP8 weights, Q4I for MXFP4, Q4C for NVFP4
    num_outputs: int
    num_inputs: int
    gated: bool = False  # in tiles, the rows of the two halves are interleaved
    shifts: Tensor | None = None  # of FP8 tiles: [B, units, K / 32 or K / 128, 128]
    global_scales: Tensor | None = None  # of NVFP4: float32 [B, N]. The rest of a value is exact in BF16

    def dequantize(self, index: int) -> Tensor:
        """Weight `index` as float32 [N, K]."""
        values = self._decode(index)
        return values if self.global_scales is None else values * self.global_scales[index, :, None]

    def _decode(self, index: int) -> Tensor:
        if self.layout is Layout.VALUES:
            return self.data[index].float()
        if self.layout is Layout.TILES:
            from finback_kernels.gemm.tiles import from_tiles  # which imports this module

            return from_tiles(self, index)
        if self.layout is Layout.MEGA:
            from finback_kernels.libraries.mega_layout import read_rows  # likewise

            return self.format.decode(read_rows(self, index))
        return self.format.decode(Records(self.data[index], self.scales[index]))
