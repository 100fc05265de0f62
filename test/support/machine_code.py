"""Judges the native block-scaled kernels by their machine code, for want of a card that runs them."""

import re
import subprocess

import triton

# 80% of a B200's 7.7 TB/s, for each of its 148 SMs and each cycle at 1.8 GHz.
BYTES_PER_CYCLE = 0.8 * 7.7e12 / 148 / 1.8e9
SCORES_BYTES_PER_CYCLE = BYTES_PER_CYCLE / 2  # each head of each key also takes a ReLU and a sum
ISSUES_PER_CYCLE = 2  # half of what an SM can


def output_of(tool, option, kernel):
    return subprocess.check_output([tool.path, option, kernel.metadata_group[f"{kernel.name}.cubin"]], text=True)


def product_loop(kernel):
    """The instructions of the innermost loop that multiplies."""
    instructions, labels, loops = [], {}, []
    for line in output_of(triton.knobs.nvidia.nvdisasm, "-c", kernel).splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(instructions)
        elif instruction := re.match(r"\s+/\*[0-9a-f]+\*/\s+(.*);", line):
            instructions.append(instruction[1])
            if (target := re.search(r"BRA.*(\.L_x_\d+)", line)) and target[1] in labels:
                loops.append(instructions[labels[target[1]] :])
    return min((loop for loop in loops if any("MMA" in each for each in loop)), key=len)


def native_gemm_fault(kernel, config):
    if not re.search(r"tcgen05\.mma\S*block_scale", kernel.asm["ptx"]) or "mma.sync" in kernel.asm["ptx"]:
        return "is widened, though the card multiplies block scales natively"
    if "STACK:0 " not in output_of(triton.knobs.nvidia.cuobjdump, "-res-usage", kernel):
        return "spills registers"
    if config.num_inputs % config.depth == 0 and any(re.search(r"\bLDG\.", each) for each in product_loop(kernel)):
        return "waits for a load in every step"
    cycles = len(product_loop(kernel)) * kernel.metadata.num_warps / ISSUES_PER_CYCLE
    if config.tokens == 16 and (rate := config.rows * config.depth / config.packing / cycles) < BYTES_PER_CYCLE:
        return f"can issue loads of only {rate:.1f} bytes of weights a cycle"
    return None


def native_scores_fault(kernel, config):
    instruction = r"tcgen05\.mma\S*f8f6f4" if config.fp8 else r"tcgen05\.mma\S*mxf4\.block_scale"
    if not re.search(instruction, kernel.asm["ptx"]) or "mma.sync" in kernel.asm["ptx"]:
        return "is widened, though the card multiplies its codes natively"
    if "STACK:0 " not in output_of(triton.knobs.nvidia.cuobjdump, "-res-usage", kernel):
        return "spills registers"
    key_bytes = config.width + 1 if config.fp8 else config.width // 2 + config.width // 32
    cycles = len(product_loop(kernel)) * kernel.metadata.num_warps / ISSUES_PER_CYCLE
    if (rate := config.tile * key_bytes / cycles) < SCORES_BYTES_PER_CYCLE:
        return f"can issue loads of only {rate:.1f} bytes of keys a cycle"
    return None
