"""Launches `few_gemm.cu` and `few_down.cu`."""

from typing import NamedTuple

from torch import Tensor
from triton import cdiv, next_power_of_2

from finback_kernels.formats import Format, Layout, Matrix, Rows
from finback_kernels.gemm.tiled_gemm_structs import Problem, Window
from finback_kernels.gemm.tilings import Lists
from finback_kernels.gpu import nvrtc
from finback_kernels.gpu.arguments import absent

SOURCE, DOWN_SOURCE = "few_gemm.cu", "few_down.cu"
_MAX_TOKENS = 8
_MAX_DENSE_BYTES = 9 * 2**20  # beyond this, a ring's steady stream beats one burst
_MAX_HELD_PIECES = 20  # of 16 bytes, in a lane's registers
_MAX_QUANTIZED_STEPS = 8  # a lane has one chunk of a BF16 row
_DOWN_UNITS = 2  # of a block
_MAX_DOWN_INPUTS = 288  # all that registers hold, once widened


class Call(NamedTuple):
    """The arguments of `gemm.linear_gpu.gemm`."""

    x: Rows | Tensor
    weight: Matrix
    lists: Lists | None = None
    limit: float | None = None

    @property
    def quantizes(self) -> bool:
        return isinstance(self.x, Tensor)

    @property
    def values(self) -> Tensor:
        return self.x if isinstance(self.x, Tensor) else self.x.values

    @property
    def num_tokens(self) -> int:
        return len(self.values if self.lists is None else self.lists.factors)

    @property
    def num_weights(self) -> int:
        """For routed experts, the most that can have tokens."""
        batch = len(self.weight.data)
        return batch if self.lists is None else min(batch, self.lists.factors.numel())

    def problem(self, out: Tensor) -> Problem:
        return Problem.of(self.x, self.weight, out, self.lists, self.limit)


class Slabs(NamedTuple):
    """How `few_gemm.cu` cuts a weight."""

    num_slabs: int
    products: int  # of 16 outputs, in each
    warps: int
    steps: int  # records, for each warp

    @classmethod
    def of(cls, call: Call) -> "Slabs":
        weight, warps = call.weight, 4 if call.weight.num_inputs <= 512 else 8
        num_quarters = cdiv(weight.num_outputs, 32)
        is_narrow = 2 * num_quarters * call.num_weights <= nvrtc.num_sms(weight.data.device)
        products = 1 if is_narrow and weight.format is Format.Q8 else 2
        return cls(2 * num_quarters // products, products, warps, cdiv(weight.num_inputs, 32 * warps))


def fits(call: Call) -> bool:
    """A small FP8 weight, or as many FP4 experts' gate and up as can all be in flight."""
    weight = call.weight
    if weight.layout is not Layout.TILES or call.num_tokens > _MAX_TOKENS:
        return False
    slabs, gated = Slabs.of(call), call.limit is not None
    if call.lists is not None:
        is_one_wave = slabs.num_slabs * call.num_weights <= 2 * nvrtc.num_sms(weight.data.device)
        return weight.format is Format.Q4I and gated and is_one_wave and slabs.steps <= _MAX_HELD_PIECES
    is_small = weight.data.nbytes <= _MAX_DENSE_BYTES and slabs.steps * slabs.products <= _MAX_HELD_PIECES
    return weight.format is Format.Q8 and is_small and (not call.quantizes or slabs.steps <= _MAX_QUANTIZED_STEPS)


def fits_down(call: Call) -> bool:
    weight = call.weight
    is_down = call.lists is not None and call.quantizes and weight.format is Format.Q4I
    is_short = weight.layout is Layout.TILES and weight.num_inputs <= _MAX_DOWN_INPUTS
    return is_down and is_short and call.num_tokens <= _MAX_TOKENS


def few_gemm(call: Call, out: Tensor, window: Window | None = None) -> None:
    slabs, tokens, routed = Slabs.of(call), max(next_power_of_2(call.num_tokens), 2), call.lists is not None
    kernel = nvrtc.load_kernel(
        SOURCE,
        "few_experts" if routed else "few_gemm",
        GATED=call.limit is not None,
        LANE_EXPERTS=cdiv(len(call.weight.data), 32) if routed else 0,
        NORMS=window is not None,
        QUANTIZES=call.quantizes,
        TOKENS=tokens,
        PRODUCTS=slabs.products,
        WARPS=slabs.warps,
        K=call.weight.num_inputs,
    )
    token_bytes = 128 * cdiv(slabs.steps, 4) + 8 + 64 * slabs.products
    shared_bytes = slabs.warps * (tokens * token_bytes + 32 * slabs.steps)  # `struct Shared`
    grid = slabs.num_slabs + (window is not None), call.num_weights
    kernel.launch(grid, 32 * slabs.warps, shared_bytes, call.problem(out), window or absent(Window))


def few_down(call: Call, out: Tensor) -> None:
    batch, num_units, num_records, _ = call.weight.data.shape
    kernel = nvrtc.load_kernel(DOWN_SOURCE, "few_down", LANE_EXPERTS=cdiv(batch, 32), RECORDS=num_records)
    kernel.launch((cdiv(num_units, _DOWN_UNITS), call.num_weights), 128 * _DOWN_UNITS, 0, call.problem(out))
