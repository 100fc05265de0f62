"""Finds a race that Triton 3.6 can compile into a loop for Hopper.

It gives a loaded tile one buffer more if the tile's only use is a product, which stays in flight into the next turn of
the loop. With a second use that buffer is missing, and the next copy lands where the tensor cores may still be reading.
`python -m support.pipelines` prints what it finds in a loop without such a use, and in one with it.
"""

import json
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


def _found_in_example(second_use):
    signature = {"x": "*bf16", "y": "*bf16", "out": "*fp32", "SECOND_USE": "constexpr"}
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(3)}
    source = ASTSource(_example, signature, {"SECOND_USE": second_use}, aligned)
    return overwritten_operands(triton.compile(source, GPUTarget("cuda", 90, 32)).asm["ttgir"])


if __name__ == "__main__":
    print(json.dumps([_found_in_example(False), _found_in_example(True)]))
