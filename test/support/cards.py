"""A card of each capability that finback has kernels for, and a way to run its kernels on Hopper."""

import os
from pathlib import Path

from finback_kernels.gpu import cards
from finback_kernels.gpu.cards import H100, Card

KIB = 1024
CARDS = {
    80: Card((8, 0), 108, 163 * KIB),  # A100
    86: Card((8, 6), 84, 99 * KIB),  # RTX A6000
    89: Card((8, 9), 142, 99 * KIB),  # L40S
    90: H100,
    100: Card((10, 0), 148, 227 * KIB),  # B200
    103: Card((10, 3), 152, 227 * KIB),  # GB300
    120: Card((12, 0), 188, 99 * KIB),  # RTX PRO 6000
    121: Card((12, 1), 48, 99 * KIB),  # DGX Spark
}
WITHOUT_WGMMA = {
    "advance_streams.cu",
    "all_reduce.cu",
    "dispatch.cu",
    "few_plain.cu",
    "indexer_select.cu",
    "route_few.cu",
    "sparse_attention_few.cu",
}


def stand_in_for(number):
    """Makes this process's Hopper card run another's kernels and tiles, within that card's shared memory.

    An older card's PTX is assembled for Hopper. A newer card's cannot be, so its source is compiled with `mma.sync`.
    """
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import CUDABackend

    from finback_kernels import providers

    card, own_card, assemble = CARDS[number], cards.card_of, CUDABackend.make_cubin
    cards.card_of = lambda device: card if device.type == "cuda" else own_card(device)
    triton.compiler.compiler.max_shared_mem = lambda device: card.shared_bytes
    if number > 90:
        os.environ["DISABLE_MMA_V3"] = "1"
        providers.TRUSTS_TCGEN05 = True  # none is made for Hopper
    elif number < 90:
        os.environ["TRITON_CACHE_DIR"] = str(Path(triton.knobs.cache.dir, "assembled-for-hopper"))
        triton.runtime.driver.active.get_current_target = lambda: GPUTarget("cuda", number, 32)
        CUDABackend.make_cubin = lambda self, ptx, metadata, options, _: assemble(self, ptx, metadata, options, 90)
