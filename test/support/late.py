"""A kernel that exposes a successor which reads its inputs before it waits for them."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, globaltimer

DELAY_NS = 20_000_000  # time enough for the host to launch the successor
BLOCK = 16384


@triton.jit
def _copy_late_kernel(target, source, count, DELAY_NS: tl.constexpr, BLOCK: tl.constexpr):
    gdc_launch_dependents()
    end = globaltimer() + DELAY_NS
    while globaltimer() < end:
        pass
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, at < count), at < count)


def copy_late(target, source):
    """Lets the next kernel start, and copies only long after."""
    target, source = (tensor.view(torch.uint8) for tensor in (target, source))
    _copy_late_kernel[(triton.cdiv(target.numel(), BLOCK),)](target, source, target.numel(), DELAY_NS, BLOCK)
