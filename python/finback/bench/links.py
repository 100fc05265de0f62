"""What NVLink would add to a step whose all-reduces ran on one card. It is modelled from published figures."""

from collections.abc import Sequence

HOP_SECONDS = 2.3e-6  # the best published time of a whole tiny all-reduce on eight H200s, charged for each hop
BYTES_PER_SECOND = 0.8 * 450e9  # Hopper's NVLink in one direction, less a fifth for headers and acknowledgements
# The all-reduce's own limits, whose modules import torch: of one hop, over all the ranks, and of a prefill's tensor.
ONE_SHOT_BYTES, MAX_PREFILL_BYTES = 640 * 1024, 8 * 2**20


def link_seconds(sizes: Sequence[int], num_ranks: int) -> float:
    """For all-reduces of so many bytes each, none of which overlaps any other work."""
    return sum(_seconds(size, num_ranks) for size in sizes)


def _seconds(size: int, num_ranks: int) -> float:
    if size * num_ranks <= ONE_SHOT_BYTES:  # to every peer, with as many bytes of tags
        return HOP_SECONDS + 2 * size * (num_ranks - 1) / BYTES_PER_SECOND
    return 2 * (HOP_SECONDS + size * (num_ranks - 1) / num_ranks / BYTES_PER_SECOND)
