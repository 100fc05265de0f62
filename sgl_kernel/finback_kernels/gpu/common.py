"""What the Triton kernels share: programmatic dependent launch (PDL) and the row quantiser.

Kernels are launched with `launch_pdl=True`, so one may start while its predecessor still runs. Each must call
`pdl_wait_and_trigger` in every program before it touches anything but weights, and before it returns.
"""

import os

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# Results were checked with fused multiply-adds. From 3.10 on, Triton makes none by default.
os.environ.update(TRITON_DEFAULT_FP_FUSION="1", TRITON_FORCE_DISABLE_FP_FUSION="0")

# Triton's interpreter, which checks kernel logic without a GPU, runs no PTX.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def pdl_wait_and_trigger() -> None:
    """Waits until the kernels before this one have finished, then lets the next one start its prologue."""
    if not INTERPRETED:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def q8_scale(largest: tl.tensor) -> tl.tensor:
    """Q8's power-of-two scale for float32 values whose largest magnitude is `largest`."""
    bits = (tl.maximum(largest, 1e-4) * (1.0 / 448.0)).to(tl.int32, bitcast=True)
    return ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def inverse_of_power(power: tl.tensor) -> tl.tensor:
    """The exact reciprocal of a float32 power of two."""
    return (0x7F000000 - power.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def round_bf16(x: tl.tensor) -> tl.tensor:
    """Rounds float32 values to BF16's precision, as the reference does between operations."""
    return x.to(tl.bfloat16).to(tl.float32)


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Starts loading each address's 128-byte line into L2. Weights may be prefetched before `pdl_wait_and_trigger`."""
    if not INTERPRETED:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers.to(tl.int64)], tl.int32, is_pure=False, pack=1
        )
