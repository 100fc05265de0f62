"""What the Triton kernels share: programmatic dependent launch (PDL) and the row quantiser.

Kernels are launched with `**launch_options()`, so one may start while its predecessor still runs. Each must call
`pdl_wait_and_trigger` in every program before it touches anything but weights, and before it returns.
"""

import functools
import os
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

# Results were checked with fused multiply-adds. From 3.10 on, Triton makes none by default.
os.environ.update(TRITON_DEFAULT_FP_FUSION="1", TRITON_FORCE_DISABLE_FP_FUSION="0")
# Before 3.8, products that are lowered to Blackwell's `tcgen05` can be wrong (triton #9871, #10590 and #10821). This
# makes them `mma.sync`, and changes nothing for other cards.
TRUSTS_TCGEN05 = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 8)
if not TRUSTS_TCGEN05:
    os.environ["DISABLE_MMA_V5"] = "1"

# Triton's interpreter, which checks kernel logic without a GPU, runs no PTX.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@functools.cache
def launch_options() -> dict[str, Any]:
    """Cards before Hopper have no PDL. Those without E4M3 may still load and store it; `gpu.e4m3` converts it."""
    return {"launch_pdl": True} if cuda_capability_geq(9, 0) else {"supported_fp8_dtypes": ("fp8e4nv",)}


@triton.jit
def pdl_wait_and_trigger() -> None:
    """Waits until the kernels before this one have finished, then lets the next one start its prologue."""
    if not INTERPRETED and cuda_capability_geq(9, 0):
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
