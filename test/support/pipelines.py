"""Finds the code that Triton is known to compile wrongly.

For Hopper, Triton 3.6 gives a loaded tile one buffer more if the tile's only use is a product, which stays in flight
into the next turn of the loop. With a second use that buffer is missing, and the next copy lands where the tensor cores
may still be reading. For Blackwell, no `tcgen05` product of Triton 3.6 or 3.7 is trusted.

`python -m support.pipelines` prints what it finds in a small loop, with and without each cause.
"""

import json
import os
import re
from collections import Counter

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

VALUE = r"%[\w#]+"


def overwritten_operands(ttgir):
    """The tiles that a product may be reading when they are refilled."""
    num_buffers, roots, num_early_copies, in_flight = {}, {}, Counter(), set()
    indents = {}  # a copy that is no deeper than its buffers' allocation fills the pipeline before the loop
    for line in ttgir.splitlines():
        indent = len(line) - len(line.lstrip())
        if found := re.search(rf"({VALUE}) = ttg.local_alloc : \(\) -> !ttg.memdesc<(\d+)x", line):
            name = f"{found[1]}, allocation {len(num_buffers)}"
            roots[found[1]], num_buffers[name], indents[name] = name, int(found[2]), indent
        elif found := re.search(rf"({VALUE}) = ttg.memdesc_\w+ ({VALUE})", line):
            roots[found[1]] = roots.get(found[2])
        elif found := re.search(rf"ttg.async_copy_global_to_local {VALUE}, ({VALUE})", line):
            num_early_copies[roots[found[1]]] += indent == indents[roots[found[1]]]
        elif found := re.search(r"ttng.warp_group_dot_wait (.*) \{pendings = [1-9]", line):
            in_flight |= {roots.get(value) for value in re.findall(VALUE, found[1])}
    return sorted(name for name in in_flight - {None} if num_buffers[name] <= num_early_copies[name])


def lowering_fault(kernel):
    if racing := overwritten_operands(kernel.asm["ttgir"]):
        return f"refills {racing} while a product reads it; see support/pipelines.py"
    if "tcgen05" in kernel.asm["ptx"] and triton.__version__.startswith(("3.6.", "3.7.")):
        return f"uses tcgen05, which Triton {triton.__version__} can compile wrongly"
    return None


@triton.jit
def _example(x, y, out, SECOND_USE: tl.constexpr):
    cells = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    sums, totals = tl.zeros((64, 64), tl.float32), tl.zeros((64, 64), tl.float32)
    for start in range(0, 2**16, 2**12):
        tile = tl.load(x + start + cells)
        sums = tl.dot(tile, tl.load(y + start + cells), sums)
        if SECOND_USE:
            totals += tile
    tl.store(out + cells, sums + totals)


def _found_in_example(capability, second_use=False):
    signature = {"x": "*bf16", "y": "*bf16", "out": "*fp32", "SECOND_USE": "constexpr"}
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(3)}
    source = ASTSource(_example, signature, {"SECOND_USE": second_use}, aligned)
    return lowering_fault(triton.compile(source, GPUTarget("cuda", capability, 32)))


if __name__ == "__main__":
    os.environ["DISABLE_MMA_V5"] = "0"
    found = {"one use": _found_in_example(90), "two uses": _found_in_example(90, True)}
    found["Triton's defaults"] = _found_in_example(100)
    import finback_kernels.gpu.common  # noqa: F401

    print(json.dumps(found | {"our settings": _found_in_example(100)}))
